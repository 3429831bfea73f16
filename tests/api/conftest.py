import pytest

from graphopt.config import plugins
from graphopt.config.registry import registered


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    """A pass stays registered for as long as its process lives, which other tests share."""
    before = dict(registered())
    monkeypatch.setattr(plugins, "_loaded", set())
    yield
    registered().clear()
    registered().update(before)
