import pytest

from graphopt.cluster.local import LocalCluster
from tests.streams.support import HAS_GPU


@pytest.fixture(scope="package")
def target():
    """Three ps tasks, and a worker whose CPUs stand in for two GPUs of three streams."""
    if HAS_GPU:
        pytest.skip("needs CPUs in place of GPUs: run it with CUDA_VISIBLE_DEVICES=")
    with LocalCluster({"ps": 3, "worker": 1}, gpus=2, streams=3) as cluster:
        yield cluster.target
