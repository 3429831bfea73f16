import pytest

from graphopt.cluster.child import Child


@pytest.fixture(scope="session")
def child():
    """The process in which `support.on_coordinator` tests run."""
    with Child() as process:
        yield process
