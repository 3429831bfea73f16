import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from graphopt.cli import run_command
from graphopt.config.run import TrackingConfig
from graphopt.tracking.store import Store

RUN_PY = Path(__file__).parents[2] / "run.py"
MODEL = Path(__file__).with_name("model.py")
QUICK = ["timing.blocks=6", "timing.block_steps=2", "timing.warmup_steps=1", "verify.steps=2"]


@dataclass
class Outcome:
    status: int
    out: str
    err: str


class Command:
    """The command, on a small model, in a folder of its own."""

    def __init__(self, folder, capsys):
        self.folder = folder
        self.capsys = capsys
        self.small = ["workload=python", f"workload.factory={MODEL}:build", *QUICK]

    def __call__(self, *words):
        """Runs in this process, which saves importing TensorFlow and MLflow again."""
        status = run_command([*self.small, *words])
        return Outcome(status, *self.capsys.readouterr())

    def process(self, *words, python=()):
        done = subprocess.run(
            [sys.executable, *python, RUN_PY, *words], capture_output=True, text=True, timeout=300
        )
        return Outcome(done.returncode, done.stdout, done.stderr)

    @property
    def mlflow(self):
        from mlflow import MlflowClient

        return MlflowClient(f"sqlite:///{self.folder}/mlflow.db")

    def runs(self):
        """MLflow's runs, oldest first."""
        experiment = self.mlflow.get_experiment_by_name("graphopt")
        return self.mlflow.search_runs([experiment.experiment_id], order_by=["start_time ASC"])

    def artifacts(self, run):
        return {file.path for file in self.mlflow.list_artifacts(run.info.run_id)}

    def file(self, pattern):
        (found,) = self.folder.glob(pattern)
        return found


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """Making a store takes seconds, and copying one does not."""
    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    Store.open(TrackingConfig(True, f"sqlite:///{path}", "Default"), timeout_s=60)
    return path


@pytest.fixture
def command(tmp_path, monkeypatch, capsys, empty_store):
    folder = tmp_path / "my work"
    folder.mkdir()
    shutil.copy(empty_store, folder)
    monkeypatch.chdir(folder)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    return Command(folder, capsys)
