import pytest

from scripts.benchmarks.placer import why_unavailable


@pytest.fixture(autouse=True)
def _needs_the_placer():
    if reason := why_unavailable():
        pytest.skip(reason)
