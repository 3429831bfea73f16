import pytest

from graphopt.runtime.child import Child


@pytest.fixture(scope="session")
def child():
    """The process in which `support.on_coordinator` tests run."""
    with Child() as process:
        yield process
