"""Keras's optimizers on two mirrored workers, each of which the runner verifies."""

from pathlib import Path

import pytest

from graphopt.config.loading import load_run_config
from graphopt.experiment.runner import Runner
from tests.passes.fuse_updates.support import ANY_SIZE, kinds

FACTORY = Path(__file__).parents[2] / "scripts/models/keras_embeddings.py"


@pytest.mark.every(2)
@pytest.mark.parametrize(("name", "kind"), [("Adagrad", "division by row"), ("Adam", "fused Adam")])
def test_updates_are_fused_after_the_exchange(name, kind):
    model = [f"optimizer={name}", "tables=2", "scale=0.03", "batch=16"]
    words = ["workload=python", f"workload.factory='{FACTORY}:build'", "timing.enabled=false"]
    words += ["cluster.strategy=mirrored", "cluster.workers=2", *ANY_SIZE]
    with Runner() as runner:
        result = runner.run(load_run_config([*words, *(f"+workload.args.{w}" for w in model)]))
    assert result.verification.tensors > 20
    assert kinds(result.report)[kind] == {"Adagrad": 2, "Adam": 10}[name], result.report
