import json
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import tensorflow as tf

from graphopt.cli import serve
from graphopt.cluster.remote import find_cluster
from graphopt.cluster.tasks import Task
from graphopt.config.cluster import ClusterConfig
from graphopt.errors import ClusterError, ConfigError
from tests.experiment import models
from tests.experiment.support import ROOT, words_for

v1 = tf.compat.v1


def find(spec=None, **settings):
    return find_cluster(ClusterConfig(kind="remote", spec=spec, **settings))


def test_a_live_job_keeps_its_state_and_its_session(run, cluster):
    setter = v1.train.replica_device_setter(2, worker_device="/job:worker/task:0")
    with tf.Graph().as_default(), v1.device(setter), v1.Session(cluster.target) as live:
        train = models.counter()
        state = [*v1.global_variables(), "size:0", "entries:0"]
        live.run([v1.global_variables_initializer(), v1.tables_initializer()])
        for _ in range(100):
            live.run(train)
        assert run("counter", "cluster.workers=2", spec=cluster.spec).verification
        live.run(train)
        assert live.run(state) == [101, 101, 1, 101]


def test_a_run_frees_its_variables(run, cluster):
    ps, sizes = psutil.Process(cluster.pid(Task("ps", 0))), []
    for _ in range(5):  # each leaves 128 MB, unless it is freed
        run("ballast", "verify.enabled=false", "timing.enabled=false", spec=cluster.spec)
        sizes.append(ps.memory_info().rss >> 20)
    assert sizes[-1] - sizes[0] < 200


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_command_that_is_stopped_frees_its_variables(run, cluster, ending, tmp_path):
    """After SIGKILL that takes a restart of the first worker, and a new session through it."""
    ps = psutil.Process(cluster.pid(Task("ps", 0)))
    words = ["verify.enabled=false", "tracking.enabled=false", "timing.block_steps=1000000"]
    words = words_for("ballast", "cluster=remote", spec_word(cluster), *words)
    pipe = {"stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, ROOT / "run.py", *words], cwd=tmp_path, **pipe) as job:
        try:
            assert "time...\n" in job.stderr
            held = ps.memory_info().rss
            job.send_signal(ending)
            assert job.wait(30) == (-ending if ending == signal.SIGKILL else 130)
        finally:
            job.kill()
    if ending == signal.SIGKILL:
        cluster.kill(Task("worker", 0))
        cluster.start(Task("worker", 0))
        run("lookup", spec=cluster.spec)
    # Some allocators keep what is freed, so it shows only in what the next run adds.
    sizes = []

    def measure(stage, *_):
        if stage == "time":
            sizes.append(ps.memory_info().rss)

    run("ballast", "verify.enabled=false", spec=cluster.spec, progress=measure)
    assert sizes[0] - held < 100e6  # a run holds 128 MiB


def test_tasks_that_the_graph_does_not_use_may_be_absent(run, cluster, monkeypatch):
    cluster.kill(Task("worker", 1))
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster.spec}))
    assert run("lookup", "cluster=remote").cluster == {"ps": 2, "worker": 1}


def test_a_cluster_that_does_not_fit_is_refused(run, cluster):
    with pytest.raises(ClusterError, match=r"needs /job:worker/task:2, .* are 2 ps, 2 worker"):
        run("lookup", "cluster.workers=3", spec=cluster.spec)
    ps, workers = cluster.spec.values()
    with pytest.raises(ClusterError, match="does not know of /job:ps/task:2"):
        run("third_ps", spec={"ps": [*ps, workers[1]], "worker": workers[:1]})


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (None, "needs cluster.spec, or TF_CONFIG"),
        ("slurn", "must give each job's addresses"),
        ({"ps": "a:1"}, "must be a list"),
        ({"ps": ["a"]}, "'a' in ps is not a host:port"),
        ({"ps": ["a:70000"]}, "not a host:port"),
        ({"ps": ["a:1"], "worker": ["a:1"]}, "two tasks have the address a:1"),
        ("slurm", "SLURM_JOB_NODELIST is not set"),
    ],
)
def test_bad_addresses(spec, message, monkeypatch):
    for name in ("TF_CONFIG", "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ConfigError, match=message):
        find(spec)


@pytest.mark.parametrize("text", ["{", "[]", '{"task": {"index": 1}}', "{}"])
def test_bad_tf_config(text, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(ConfigError, match="TF_CONFIG"):
        find()


@pytest.mark.parametrize(
    "names",
    [
        ("STEP_NODELIST", "STEP_TASKS_PER_NODE", "STEP_NUM_TASKS"),
        ("JOB_NODELIST", "TASKS_PER_NODE", "NTASKS"),
    ],
    ids=["in a step", "in the batch script"],
)
def test_slurm(names, monkeypatch):
    for name, value in zip((*names, "PROCID"), ("n[1-2]", "2(x2)", "4", "3"), strict=True):
        monkeypatch.setenv(f"SLURM_{name}", value)
    cluster, own = find("slurm", ps=3)
    assert cluster.spec == {"ps": ["n1:2222", "n1:2223", "n2:2222"], "worker": ["n2:2223"]}
    assert own == Task("worker", 0)


def test_kubernetes_waits_for_its_pods(monkeypatch):
    phases = ["Pending"]

    def pods(label_selector):
        status = SimpleNamespace(
            phase=phases.pop() if phases else "Running", host_ip=label_selector
        )
        pod = SimpleNamespace(metadata=SimpleNamespace(name="pod"), status=status)
        return SimpleNamespace(items=[] if label_selector == "typo" else [pod])

    api = SimpleNamespace(list_pod_for_all_namespaces=pods)
    client = SimpleNamespace(
        config=SimpleNamespace(load_config=lambda: None),
        client=SimpleNamespace(CoreV1Api=lambda: api),
    )
    monkeypatch.setitem(sys.modules, "kubernetes", client)
    cluster, _ = find("kubernetes", labels={"ps": "a", "worker": "b"}, port=7)
    assert cluster.spec == {"ps": ["a:7"], "worker": ["b:7"]}
    with pytest.raises(ClusterError, match="no pod has the label typo"):
        find("kubernetes", labels={"ps": "typo"}, timeout_s=1)


def spec_word(cluster):
    jobs = ",".join(f"{job}:[{','.join(addresses)}]" for job, addresses in cluster.spec.items())
    return f"cluster.spec={{{jobs}}}"


def serve_words(cluster, task):
    return [sys.executable, "-m", "graphopt.cli.serve", "--task", task, spec_word(cluster)]


def test_a_late_task_from_the_serve_command_is_waited_for(run, cluster):
    worker = Task("worker", 0)
    cluster.kill(worker)
    command = [*serve_words(cluster, "worker:0"), "cluster.gpus=2"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert run("two_gpus", spec=cluster.spec).verification
            server.send_signal(signal.SIGINT)
            assert server.wait(10) == 130
        finally:
            server.kill()
        assert "loopback only. Anyone who can reach this port can run code" in server.stdout.read()


def test_serving_on_a_port_that_is_taken(cluster):
    ended = subprocess.run(
        serve_words(cluster, "ps:1"), cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    assert ended.returncode == 1
    address = cluster.spec["ps"][1]
    assert ended.stderr == f"error: cannot serve /job:ps/task:1 at {address}: the port is taken\n"


@pytest.mark.parametrize(
    ("words", "message"), [([], "say which task"), (["--task", "ps:1"], "no task ps:1")]
)
def test_serving_needs_a_task_of_the_cluster(words, message):
    with pytest.raises(SystemExit, match=message):
        serve.main(["cluster.spec={ps:[localhost:1]}", *words])
