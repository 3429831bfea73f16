"""Each fault ends the run soon after cluster.timeout_s, names its cause, and leaves nothing."""

import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager

import psutil
import pytest

from graphopt.cluster.local import LocalCluster
from graphopt.cluster.tasks import Task, split_address
from graphopt.errors import ClusterError
from graphopt.experiment.result import UnwrittenOutput
from graphopt.experiment.runner import Runner
from tests.experiment.support import ROOT, config_for, survivors, words_for

PS, WORKER = Task("ps", 1), Task("worker", 0)
TIMEOUT = "cluster.timeout_s=3"
ENDLESS = "timing.block_steps=1000000"


def mid_step(fault):
    """A progress callback that lets `fault` strike once steps are being timed."""

    def progress(stage, done, total):
        if stage == "time":
            threading.Timer(0.1, fault).start()

    return progress


@contextmanager
def blames(cluster, task, ailment):
    start = time.monotonic()
    with pytest.raises(ClusterError, match=re.escape(f"{cluster.describe(task)} {ailment}")):
        yield
    assert time.monotonic() - start < 30  # loose, for a busy machine; a hang has no end


def test_an_absent_task(run, cluster):
    cluster.kill(PS)
    with blames(cluster, PS, "is not running"):
        run("lookup", "cluster.timeout_s=1", spec=cluster.spec)


def test_another_program_on_a_tasks_port(run, cluster):
    cluster.kill(PS)
    with socket.create_server(split_address(cluster.address(PS))):
        with blames(cluster, PS, "does not answer"):
            run("lookup", "cluster.timeout_s=1", spec=cluster.spec)
        with blames(cluster, PS, "failed: cannot serve"):
            cluster.start(PS)


@pytest.mark.every(2)
@pytest.mark.parametrize(("task", "workers"), [(PS, 1), (WORKER, 1), (Task("worker", 1), 2)])
def test_a_task_killed_mid_step(run, cluster, task, workers):
    kill = mid_step(lambda: cluster.kill(task))
    with blames(cluster, task, "is not running"):
        run(
            "lookup",
            TIMEOUT,
            ENDLESS,
            f"cluster.workers={workers}",
            spec=cluster.spec,
            progress=kill,
        )


@pytest.mark.every(2)
@pytest.mark.parametrize("task", [PS, WORKER])
def test_a_frozen_task(run, cluster, task):
    freeze = mid_step(lambda: os.kill(cluster.pid(task), signal.SIGSTOP))
    with blames(cluster, task, "does not answer"):
        run("lookup", TIMEOUT, ENDLESS, spec=cluster.spec, progress=freeze)


def test_a_restarted_task(run, cluster):
    def restart(stage, done, total):
        if stage == "time":
            cluster.kill(PS)
            cluster.start(PS)

    with blames(cluster, PS, "was restarted"):
        run("lookup", TIMEOUT, spec=cluster.spec, progress=restart)


def test_a_step_that_never_ends_and_the_run_after_it():
    with Runner() as runner:
        with pytest.raises(
            ClusterError, match=r"more than cluster\.timeout_s=3, though every task"
        ):
            runner.run(config_for("spins", TIMEOUT))
        assert runner.run(config_for("lookup")).speedup


def test_a_full_disk_keeps_the_result_and_leaves_no_part_of_a_file(run, tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=4k", "tmpfs", tmp_path]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("a small file system cannot be mounted here")
    try:
        with pytest.raises(UnwrittenOutput, match="No space left") as caught:
            run("lookup", f"output='{tmp_path}/'")
        assert caught.value.result.speedup and not list(tmp_path.iterdir())
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_leaving_a_cluster_ends_its_tasks():
    with LocalCluster({"chief": 1, "ps": 3}) as cluster:
        tasks = [psutil.Process(cluster.pid(task)) for task in cluster.tasks]
        tasks[0].suspend()
    assert len(tasks) == 4 and not survivors(tasks)


OWNER = """
import sys
from graphopt.cluster.local import LocalCluster
with LocalCluster({"ps": 1, "worker": 1}) as cluster:
    print("tensorflow" in sys.modules, flush=True)
    input()
"""


def test_a_killed_owner_leaves_no_process():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OWNER], cwd=ROOT, **pipes) as owner:
        assert owner.stdout.readline() == b"False\n"
        family = psutil.Process(owner.pid).children(recursive=True)
        family[-1].suspend()
        owner.kill()
    assert len(family) == 3 and not survivors(family)


@pytest.mark.parametrize(
    ("fault", "message", "status"),
    [
        ("freeze", r"/job:ps/task:0 at 127\.0\.0\.1:\d+ does not", "FAILED"),
        ("ctrl-c", "", "KILLED"),
    ],
)
def test_the_command_ends_cleanly(fault, message, status, tmp_path):
    words = words_for("lookup", "cluster.timeout_s=5", ENDLESS, "tracking.uri=sqlite:///mlflow.db")
    command = [sys.executable, ROOT / "run.py", *words]
    with psutil.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            family = stepping(process)
            if fault == "freeze":
                min(family[1:], key=lambda task: task.pid).suspend()
            else:
                process.send_signal(signal.SIGINT)
            errors = process.communicate(timeout=30)[1]
        finally:
            if process.poll() is None:
                process.kill()
    assert process.returncode > 0 and not survivors(family)
    assert re.search(message, " ".join(errors.split())) and "Traceback" not in errors
    with closing(sqlite3.connect(tmp_path / "mlflow.db")) as store:
        assert store.execute("select status from runs").fetchall() == [(status,)]


def stepping(command):
    """The launcher and its three tasks, once the worker is busy."""
    deadline = time.monotonic() + 300
    while command.poll() is None and time.monotonic() < deadline:
        for launcher in command.children():
            tasks = launcher.children()
            if len(tasks) == 3 and max(task.cpu_times().user for task in tasks) > 1:
                return [launcher, *tasks]
        time.sleep(0.1)
    pytest.fail("the command never began to step")
