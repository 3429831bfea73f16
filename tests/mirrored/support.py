from pathlib import Path

from graphopt.config.loading import load_run_config
from graphopt.experiment.runner import Runner
from tests.experiment.support import QUICK

MODELS = Path(__file__).with_name("models.py")
TWO = ["cluster.strategy=mirrored", "cluster.workers=2"]


def factory(name="build"):
    return ["workload=python", f"workload.factory='{MODELS}:{name}'"]


def run(*words, **options):
    with Runner() as runner:
        return runner.run(load_run_config([*QUICK, *words]), **options)
