import pytest

from graphopt.cluster.mirrored import MirroredWorkers


@pytest.fixture(scope="session")
def two_workers():
    with MirroredWorkers(2) as workers:
        yield workers
