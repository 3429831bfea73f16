from functools import partial
from pathlib import Path
from unittest import mock

import graphopt
from graphopt.config.loading import load_run_config
from graphopt.config.measuring import TimingConfig
from graphopt.experiment.runner import Runner
from tests.experiment.support import QUICK

MODELS = Path(__file__).with_name("models.py")
TWO = ["cluster.strategy=mirrored", "cluster.workers=2"]


def factory(name="build"):
    return ["workload=python", f"workload.factory='{MODELS}:{name}'"]


def run(*words, **options):
    with Runner() as runner:
        return runner.run(load_run_config([*QUICK, *words]), **options)


def compare(*args, **options):
    """With as few steps as give an interval."""
    brief = partial(TimingConfig, blocks=6, warmup_steps=1)
    with mock.patch("graphopt.comparison.run.TimingConfig", brief):
        return graphopt.compare(*args, seconds=0, **options)
