"""The command against a real `mlflow server` on loopback."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient
from playwright.sync_api import expect

NEVER_BUILT = "+workload.args.fault=error"  # its message would show that the work began


@dataclass
class Server:
    uri: str
    database: Path
    artifacts: Path

    def experiment(self, name, location=None):
        """The word that selects a new experiment, and the experiment's id."""
        return f"tracking.experiment={name}", MlflowClient(self.uri).create_experiment(
            name, location
        )


@pytest.fixture(scope="module")
def server(tmp_path_factory, empty_store):
    folder = tmp_path_factory.mktemp("server")
    database, artifacts = Path(shutil.copy(empty_store, folder)), folder / "artifacts"
    artifacts.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [f"--backend-store-uri=sqlite:///{database}", f"--artifacts-destination={artifacts}"]
    words += ["--host=127.0.0.1", f"--port={port}", "--workers=1"]
    quick = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    with (folder / "log").open("w") as log:
        process = psutil.Popen(
            [sys.executable, "-m", "mlflow", "server", *words],
            env=os.environ | quick,
            cwd=folder,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
    try:
        deadline = time.monotonic() + 180
        while not listens(port):
            assert process.poll() is None, (folder / "log").read_text()
            assert time.monotonic() < deadline, "the server did not start"
            time.sleep(0.2)
        yield Server(f"http://127.0.0.1:{port}", database, artifacts)
    finally:
        for each in [*process.children(recursive=True), process]:
            each.kill()
        process.wait()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def refusal(done):
    """The error, once it is seen to have come before the work."""
    assert done.status == 1
    assert "today" not in done.err + done.out
    assert "mlflow ui" not in done.err + done.out
    return done.err


@pytest.mark.every(2)
@pytest.mark.parametrize("sweep", [[], ["-m", "verify.steps=1,2"]], ids=["run", "sweep"])
def test_a_server_that_cannot_write_artifacts_stops_the_command_first(command, server, sweep):
    word, number = server.experiment(f"blocked{len(sweep)}")
    (server.artifacts / number).write_text("a file, where the experiment's folder should be")
    error = refusal(command(f"tracking.uri={server.uri}", word, NEVER_BUILT, *sweep))
    assert f"artifact store mlflow-artifacts:/{number}/" in error
    assert "500" in error
    assert "--artifacts-destination" in error


def test_a_folder_that_the_client_cannot_write_is_named(command, server, tmp_path):
    (tmp_path / "file").touch()
    word, _ = server.experiment("direct", str(tmp_path / "file" / "artifacts"))
    error = refusal(command(f"tracking.uri={server.uri}", word, NEVER_BUILT))
    assert f"Not a directory: {tmp_path / 'file'}" in error
    assert "--serve-artifacts" in error


def test_a_missing_package_for_the_artifact_store_is_named(command, server, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    word, _ = server.experiment("bucket", "s3://bucket/runs")
    error = refusal(command(f"tracking.uri={server.uri}", word, NEVER_BUILT))
    assert "boto3" in error
    assert "Install the package that MLflow needs for s3://" in error


def test_a_servers_experiment_opened_through_its_database_gets_the_whole_error(command, server):
    word, _ = server.experiment("served")
    error = refusal(command(f"tracking.uri=sqlite:///{server.database}", word, NEVER_BUILT))
    assert "mlflow.set_tracking_uri('http://localhost:5000')" in error, "its last line"
    assert "Set tracking.uri to that server" in error


def test_the_link_of_a_sweep_opens_on_each_points_speedup(command, server, browser):
    word, number = server.experiment("sweep")
    swept = "passes.fuse_transfers.max_bytes=0,65536"
    done = command("-m", f"tracking.uri={server.uri}", word, swept)
    assert done.status == 0, done.err
    points = MlflowClient(server.uri).search_runs([number], "tags.mlflow.parentRunId != ''")
    assert len(points) == 2
    assert len(list((server.artifacts / number).glob("*/artifacts/report.html"))) == 3

    page = browser.new_page(viewport={"width": 1366, "height": 700})
    # The UI's assistant would have the server look for language models on this machine.
    page.route(re.compile(rf"^(?!{re.escape(server.uri)}/)|/assistant/"), lambda r: r.abort())
    page.goto(done.out.rpartition("MLflow: ")[2].strip(), timeout=120_000)
    for point in points:
        row = page.locator(f"[row-id*='{point.info.run_id}']")
        row.get_by_text(point.info.run_name).wait_for(timeout=120_000)
        cell = row.locator("[col-id='metrics.`speedup`']")
        assert float(cell.inner_text()) == pytest.approx(point.data.metrics["speedup"], abs=0.01)
        expect(cell).to_be_in_viewport(ratio=1)
