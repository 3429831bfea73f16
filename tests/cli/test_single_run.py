import json
import shutil
import socket
from pathlib import Path

import pytest
import yaml

from graphopt.config.loading import load_run_config
from graphopt.config.run import TrackingConfig
from graphopt.errors import OutputError
from graphopt.tracking.store import Store

FIGURES = ["step_ms", "step_ms_p95", "first_step_s", "transfers", "bytes", "nodes", "control_edges"]
METRICS = {"speedup", "speedup_low", "speedup_high", "verify/max_abs_diff"} | {
    f"{side}/{figure}" for side in ("baseline", "optimized") for figure in FIGURES
}


def test_the_main_job_from_a_new_folder(command):
    Path("mlflow.db").unlink()
    small = ["workload.tables=4", "workload.row_scale=0.01", "workload.batch=32"]
    done = command.process(*small, "timing.seconds=0.5", "timing.trace=true", "output=out/")

    assert done.status == 0, done.err
    assert all(line.endswith("...") for line in done.err.splitlines()), "only progress"
    (run,) = command.runs()
    metrics, tags = run.data.metrics, run.data.tags
    assert run.info.status == "FINISHED"
    assert metrics.keys() >= METRICS | {"passes/fuse_transfers/rewrites"}
    assert metrics["optimized/transfers"] < metrics["baseline/transfers"]
    assert f"{metrics['speedup']:.2f}x" in done.out
    assert "Verified" in done.out
    assert run.data.params["workload.tables"] == "4"
    assert (tags["workload"], tags["cluster"]) == ("criteo", "2 ps, 1 worker")
    assert tags.keys() >= {"input_hash", "version.tensorflow", "version.graphopt"}
    assert command.artifacts(run) >= {"config.yaml", "optimized.meta", "report.html"}
    assert json.loads(command.file("mlruns/**/trace_optimized.json").read_text())["traceEvents"]
    assert command.file("out/*").stat().st_size
    again = load_run_config([f"experiment={command.file('outputs/*/*/config.yaml')}"])
    assert (again.workload.tables, again.timing.seconds) == (4, 0.5)


def test_optimize_mode_says_that_nothing_ran(command):
    done = command("mode=optimize", "tracking.enabled=false")
    assert done.status == 0, done.err
    assert "(estimated)" in done.out
    assert "Not verified" in done.out
    assert command.mlflow.get_experiment_by_name("graphopt") is None


def test_a_failed_run_is_marked_and_explained(command):
    done = command("+workload.args.fault=error")
    assert done.status == 1
    assert done.err.splitlines()[-1].endswith("ValueError: no [bold]model[/] today")
    assert "Traceback" not in done.err
    (run,) = command.runs()
    assert run.info.status == "FAILED"
    assert "no [bold]model[/] today" in run.data.tags["error"]


def test_ctrl_c_closes_the_run(command):
    assert command("+workload.args.fault=interrupt").status == 130
    assert [run.info.status for run in command.runs()] == ["KILLED"]


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        (["--help"], 0, "max_bytes="),
        (["--cfg", "job", "workload=towers"], 0, "name: towers"),
        (["+passes.fuse_transfer.max_bytes=1"], 2, "did you mean 'passes.fuse_transfers'"),
        (["-m", "cluster.ps=0", "verify.steps=1,2"], 2, "cluster.ps must be from 1"),
    ],
)
def test_help_and_mistakes_need_no_heavy_import(command, words, status, text):
    done = command.process(*words, python=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in done.err.splitlines()}
    assert done.status == status
    assert text in done.out + done.err
    assert not imported & {"tensorflow", "mlflow", "matplotlib", "numpy"}
    assert [path.name for path in command.folder.iterdir()] == ["mlflow.db"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--nope"], "--nope"),
        (["mode=fast"], "mode must be one of benchmark, optimize"),
        (["cluster=null"], "cluster=null"),
        (["-m", "verify.steps=range(1,5,0)"], "must not be zero"),
        (["verify.steps=1,2"], "add -m"),
        (["-m", "+verify.step=1,2"], "did you mean 'verify.steps'"),
        (["-m", "cluster=local,far"], "unknown cluster 'far'"),
        (["-m", "verify.steps=range(1,1000000000)"], "more than 10,000 points"),
        (["-m", "verify.steps=interval(1,9)"], "hydra/sweeper=optuna"),
        (["-m", "hydra/launcher=nope"], "unknown hydra/launcher 'nope'"),
    ],
)
def test_a_mistake_is_one_line(command, words, cause):
    done = command(*words)
    (line,) = done.err.splitlines()
    assert done.status == 2
    assert cause in line


@pytest.mark.parametrize("listens", [False, True], ids=["down", "frozen"])
def test_a_dead_server_is_found_before_the_work(command, listens):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        address = f"127.0.0.1:{server.getsockname()[1]}"
        done = command(
            f"tracking.uri=http://me:hunter2@{address}",
            f"cluster.timeout_s={1 if listens else 60}",
            "+workload.args.fault=error",
        )
    assert done.status == 1
    assert address in done.err
    assert ("did not answer in 1 s" if listens else "Connection refused") in done.err
    assert "hunter2" not in done.err
    assert "today" not in done.err, "the workload was never built"


def test_results_outlive_a_store_that_fails_during_the_run(command):
    done = command("+workload.args.fault=ruin_store")
    assert done.status == 1
    assert "cannot use the MLflow store" in done.err
    speedup = json.loads(command.file("outputs/*/*/result.json").read_text())["metrics"]["speedup"]
    assert f"{speedup:.2f}x" in done.out
    assert f"{speedup:.2f}x" in command.file("outputs/*/*/report.html").read_text()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_results_outlive_a_full_disk(command):
    Path("run").mkdir()
    for name in ("result.json", "report.html", "passes.json", "optimized.meta"):
        Path(f"run/.{name}.part").symlink_to("/dev/full")
    done = command("hydra.run.dir=run")
    (run,) = command.runs()
    assert (done.status, run.info.status) == (1, "FAILED")
    assert "No space left on device" in done.err
    assert f"{run.data.metrics['speedup']:.2f}x" in done.out
    assert "report.html" not in done.out
    assert [path.name for path in Path("run").iterdir()] == ["config.yaml"]


def test_a_password_in_the_tracking_uri_is_not_recorded(command):
    done = command("mode=optimize", "tracking.enabled=false", "tracking.uri=https://me:hunter2@x")
    assert done.status == 0
    for path in command.folder.glob("outputs/*/*/*"):
        assert b"hunter2" not in path.read_bytes()
    config = yaml.safe_load(command.file("outputs/*/*/config.yaml").read_text())
    assert config["tracking"]["uri"] == "https://***@x"


def test_a_deleted_experiment_is_named(command):
    config = TrackingConfig(True, None, "old")
    command.mlflow.delete_experiment(Store.open(config, 60).experiment_id)
    with pytest.raises(OutputError, match="'old' is deleted"):
        Store.open(config, 60)


@pytest.mark.parametrize("sweep", [[], ["-m", "passes.fuse_transfers.min_tensors=2,3"]])
def test_relative_paths_hold_when_hydra_changes_folder(command, sweep):
    shutil.copy(Path(__file__).with_name("model.py"), "mine.py")
    words = ["workload.factory=mine.py:build", "output=out/fast.meta", "mode=optimize"]
    done = command(*sweep, *words, "hydra.job.chdir=true")
    assert done.status == 0, done.err
    assert command.file("**/fast.meta") == command.folder / "out" / "fast.meta"
    assert command.file("**/mlflow.db") == command.folder / "mlflow.db"
    assert {run.info.status for run in command.runs()} == {"FINISHED"}
