import dataclasses

import pytest

from graphopt.cluster.local import LocalCluster
from graphopt.experiment import graph_trial
from graphopt.experiment.runner import Runner
from graphopt.graph.protos import copy_of
from tests.experiment.support import config_for


@pytest.fixture(scope="package")
def runner():
    with Runner() as shared:
        yield shared


@pytest.fixture
def run(runner):
    """Runs a factory of models.py on the shared runner."""

    def run(*words, spec=None, **options):
        return runner.run(config_for(*words, spec=spec), **options)

    return run


@pytest.fixture
def cluster():
    """Tasks that a run did not start itself, for `cluster=remote`."""
    with LocalCluster({"ps": 2, "worker": 2}) as tasks:
        yield tasks


@pytest.fixture
def plant(monkeypatch):
    """Makes `edit(graph_def)` the last rewrite. Keywords replace fields of the result."""
    optimize = graph_trial.optimize_graph

    def plant(edit, layouts=None, **fields):
        def planted(*arguments, **options):
            result = optimize(*arguments, **options)
            meta = copy_of(result.meta_graph_def)
            edit(meta.graph_def)
            result.report.layouts.update(layouts or {})
            changes = {"graph_def": meta.graph_def, "meta_graph_def": meta, **fields}
            return dataclasses.replace(result, **changes)

        monkeypatch.setattr(graph_trial, "optimize_graph", planted)

    return plant
