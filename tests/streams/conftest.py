import pytest

from graphopt.cluster.local import LocalCluster
from tests.streams.support import HAS_GPU, OnStreams


@pytest.fixture(scope="package")
def eight_devices():
    if HAS_GPU:
        pytest.skip("these tests use CPUs in place of GPUs; test_real_gpus.py uses the GPUs")
    with LocalCluster({"ps": 2, "worker": 1}, gpus=2, streams=4) as cluster:
        yield cluster


@pytest.fixture
def emulated(eight_devices):
    """As `compare`, for a graph on up to eight logical GPUs."""
    return lambda *args, **kwargs: OnStreams(eight_devices.target, *args, **kwargs)
