"""The runner on local mirrored workers, and with Keras models."""

import os
import signal
import threading

import psutil
import pytest

from graphopt.cluster.mirrored import MirroredWorkers
from graphopt.cluster.tasks import Task
from graphopt.errors import ClusterError, ConfigError, VerificationError
from graphopt.experiment import summary
from tests.experiment.support import survivors
from tests.mirrored.models import BATCH, TABLES, WIDTH
from tests.mirrored.support import TWO, factory, run

BRIEF = "timing.one_host=false"


def test_two_workers_verify_count_and_time():
    result = run(*factory(), *TWO, "+workload.args.dropout=0.25")
    assert result.verification.tensors == 1 + TABLES and result.speedup
    assert result.cluster == {"worker": 2} and result.report.changed
    assert result.metrics()["one_host/step_ms"] > 0
    # For each table: how many rows, the rows, and their ids. The other branch does not run.
    sizes = sorted(each.bytes for each in result.baseline.transfers)
    assert sizes == sorted([4, BATCH * WIDTH * 4, BATCH * 8] * TABLES)
    assert 0 < result.metrics()["optimized/collectives"] < result.metrics()["baseline/collectives"]
    assert ("Collectives a step", f"{3 * TABLES}") in [r[:2] for r in summary.comparison(result)]


def test_the_built_in_workload_in_a_loop_on_two_devices_of_each_worker():
    small = ["tables=2", "row_scale=0.01", "batch=16", "hidden=[8]", "steps_per_call=2"]
    result = run(
        "workload=criteo_tf2", *(f"workload.{w}" for w in small), *TWO, "cluster.gpus=2", BRIEF
    )
    assert result.emulated_gpus and result.verification.tensors == 1 + 2 * 2 * (2 + 4)
    rows = [each for each in result.baseline.transfers if each.bytes == 16 * 16 * 4]
    assert len(rows) == 2 * 2  # one replica's, for each table and each turn of the loop


def test_one_worker_with_one_device_exchanges_nothing():
    result = run(*factory("without_strategy"), "cluster.strategy=mirrored")
    assert result.verification and result.speedup and not result.baseline.transfers
    assert result.baseline.stored_bytes == {"/job:worker/task:0": 3072}


def test_an_update_lost_on_one_worker_alone_is_caught():
    with pytest.raises(VerificationError, match="the update was lost"):
        run(*factory(), *TWO, "+workload.args.fault='lost update'")


def test_a_worker_killed_while_the_model_is_built():
    with pytest.raises(ClusterError, match=r"task:1 at \S+ is not running"):
        run(*factory(), *TWO, "+workload.args.fault=killed")


@pytest.mark.parametrize(
    ("number", "fault", "ailment"),
    [(1, signal.SIGKILL, "is not running"), (0, signal.SIGSTOP, "does not answer")],
)
def test_a_worker_lost_mid_step(number, fault, ailment, monkeypatch):
    started, enter, family = [], MirroredWorkers.__enter__, []
    monkeypatch.setattr(MirroredWorkers, "__enter__", lambda w: started.append(w) or enter(w))

    def progress(stage, done, total):
        if stage == "time":
            family.extend(psutil.Process(started[0].pid(task)) for task in started[0].tasks)
            threading.Timer(0.1, os.kill, [started[0].pid(Task("worker", number)), fault]).start()

    endless = ["timing.block_steps=1000000", "verify.enabled=false", "cluster.timeout_s=10"]
    with pytest.raises(ClusterError, match=rf"task:{number} at \S+ {ailment}"):
        run(*factory(), *TWO, *endless, progress=progress)
    assert family and not survivors(family)


@pytest.mark.parametrize(
    ("library", "words", "tensors"),
    [
        ("keras", [*TWO, "+workload.args.steps_per_execution=2"], 13),
        ("tf_keras", ["+workload.args.as_function=true"], 13),
    ],
    ids=["Keras 3, two workers", "tf_keras, ps"],
)
def test_a_compiled_keras_model(library, words, tensors):
    result = run(*factory("compiled"), f"+workload.args.library={library}", *words, BRIEF)
    assert result.verification.tensors == tensors and result.report.changed and result.speedup


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["workload=towers"], "workload=towers is a graph"),
        ([*factory(), "workload.shard_bytes=64"], "hold every variable"),
        ([*factory(), "mode=optimize"], "not written to a file"),
        ([*factory(), "cluster=remote", "cluster.spec={worker:['a:1']}"], "must know which it is"),
    ],
)
def test_what_mirrored_workers_cannot_do_is_refused(words, message):
    with pytest.raises(ConfigError, match=message):
        run(*words, "cluster.strategy=mirrored")
