import json
from pathlib import Path

import pytest

from graphopt.cli.space import Space, point_name, readable
from graphopt.config.composer import Composer
from graphopt.config.files import DATA_DIR
from graphopt.config.loading import load_optimizer_config, load_run_config
from graphopt.config.run import to_run_config

MAX_BYTES = "passes.fuse_transfers.max_bytes"


def family(command):
    """The parent run, and its children by name."""
    parent, *children = command.runs()
    assert all(run.data.tags["mlflow.parentRunId"] == parent.info.run_id for run in children)
    return parent, {run.info.run_name: run for run in children}


def test_a_sweep_ranks_its_points_and_keeps_the_winner(command):
    done = command(
        "-m",
        f"{MAX_BYTES}=-1,big,65536,131072",
        "pipeline=[fuse_transfers]",
        "output=out/",
    )

    assert done.status == 0, done.err
    parent, points = family(command)
    assert {name: run.info.status for name, run in points.items()} == {
        "max_bytes=-1": "FAILED",
        "max_bytes=big": "FAILED",
        "max_bytes=65536": "FINISHED",
        "max_bytes=131072": "FINISHED",
    }
    assert points["max_bytes=big"].data.params[MAX_BYTES] == "big"
    assert points["max_bytes=131072"].data.tags["same_graph_as"] == "max_bytes=65536"
    assert points["max_bytes=65536"].data.tags["shared_machine"] == "false"
    assert "report.html" in command.artifacts(points["max_bytes=65536"])
    assert done.out.count("1 (tie)") == 2
    assert "invalid: " in done.out
    assert parent.data.tags["mlflow.note.content"].count("tie between") == 1
    assert points["max_bytes=65536"].data.tags["tied_for_best"] == "true"
    page = command.file("multirun/*/*/report.html").read_text()
    assert '<a href="2/report.html">#2 max_bytes=65536</a>' in page
    assert '<a href="winner/report.html">' in page
    assert '<a href="../report.html">' in command.file("multirun/*/*/2/report.html").read_text()

    fresh = json.loads(command.file("multirun/*/*/winner/result.json").read_text())["metrics"]
    leader = points[parent.data.tags["best"]]
    assert parent.info.status == "FINISHED"
    assert parent.data.metrics["speedup"] == fresh["speedup"] != leader.data.metrics["speedup"]
    assert f"{fresh['speedup']:.2f}x" in done.out
    assert command.artifacts(parent) == {"best.yaml", "report.html", "winner"}
    assert command.file("out/*").read_bytes() == command.file("multirun/*/*/w*/*.meta").read_bytes()

    best = command.file("multirun/*/*/best.yaml")
    reloaded = load_run_config([f"experiment={best}"])
    assert str(reloaded.passes.fuse_transfers.max_bytes) == leader.data.params[MAX_BYTES]
    assert reloaded.workload.factory.endswith("model.py:build")
    assert load_optimizer_config(config=best).passes == reloaded.passes


def test_a_sweep_says_when_nothing_beats_stock(command):
    done = command("-m", "pipeline=[push_down],[assign_streams]", "tracking.enabled=false")
    assert done.status == 0, done.err
    assert "Nothing beats stock" in done.out
    assert load_optimizer_config(config=command.file("multirun/*/*/best.yaml")).pipeline == []


def test_a_failure_spoils_one_point_and_ctrl_c_keeps_the_finished_ones(command):
    done = command("-m", "+workload.args.fault=error,none,interrupt,never")
    parent, points = family(command)
    assert (done.status, parent.info.status) == (130, "KILLED")
    assert {name: run.info.status for name, run in points.items()} == {
        "fault=error": "FAILED",
        "fault=none": "FINISHED",
        "fault=interrupt": "KILLED",
    }
    assert "not timed afresh" in done.out
    assert command.artifacts(parent) == {"best.yaml", "report.html"}


def test_a_sweep_with_no_finished_point_fails(command):
    done = command("-m", "+workload.args.fault=error", f"{MAX_BYTES}=1,2")
    parent, _ = family(command)
    assert (done.status, parent.info.status) == (1, "FAILED")
    assert command.artifacts(parent) == {"report.html"}


def test_optuna_seeks_the_best_point(command):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "hydra.sweeper.sampler.seed=1"]
    done = command("-m", *search, "mode=optimize", f"{MAX_BYTES}=int(interval(0,511))")
    assert done.status == 0, done.err
    parent, points = family(command)
    transfers = {run.data.metrics["optimized/transfers"] for run in points.values()}
    assert len(transfers) > 1
    assert parent.data.metrics["optimized/transfers"] == min(transfers)
    found = command.file("multirun/*/*/optimization_results.yaml").read_text()
    assert f"{MAX_BYTES}: {parent.data.params[MAX_BYTES]}" in found


@pytest.mark.every(2)
@pytest.mark.parametrize(
    "launcher",
    [["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], ["hydra/launcher=submitit_local"]],
    ids=["joblib", "submitit"],
)
def test_launchers_run_points_in_parallel_on_a_new_store(command, launcher):
    Path("mlflow.db").unlink()
    try:
        done = command("-m", *launcher, "mode=optimize", f"{MAX_BYTES}=0,65536")
    finally:
        from joblib.externals.loky import get_reusable_executor

        get_reusable_executor().shutdown()
    assert done.status == 0, done.err
    parent, points = family(command)
    assert parent.data.tags["best"] == "max_bytes=65536"
    assert [run.info.status for run in points.values()] == ["FINISHED"] * 2
    assert [run.data.tags["shared_machine"] for run in points.values()] == ["true"] * 2


@pytest.mark.parametrize("name", [path.stem for path in (DATA_DIR / "experiments").glob("*.yaml")])
def test_every_experiment_composes(name):
    composer = Composer([f"experiment={name}"])
    space = Space.of(composer, composer.compose(sweep=True))
    assert space.size > 1
    for words in space.swept.values():
        configs = [to_run_config(composer.compose([*composer.words, word])) for word in words]
        assert len(set(map(repr, configs))) == len(words)


def test_the_search_suits_a_function_too():
    from graphopt.experiment.function_trial import check_settings

    composer = Composer(["experiment=optuna_search", "workload=criteo_tf2"])
    swept = Space.of(composer, composer.compose(sweep=True)).swept
    assert len(swept) == 4
    for word in (word for words in swept.values() for word in words):
        check_settings(to_run_config(composer.compose([*composer.words, word])))


def test_leave_one_out_covers_the_whole_pipeline():
    composer = Composer(["experiment=leave_one_out"])
    space = Space.of(composer, composer.compose(sweep=True))
    names = [readable([word])["pipeline"] for word in space.swept["pipeline"]]
    assert names == ["all passes", *(f"without {n}" for n in load_optimizer_config().pipeline)]


def test_points_are_named_by_as_little_as_tells_them_apart():
    words = [f"{MAX_BYTES}=1", "passes.push_down.enabled=False", "+a.trace=x", "timing.trace=true"]
    assert point_name(readable(words)) == (
        "max_bytes=1 push_down.enabled=false a.trace=x timing.trace=true"
    )
