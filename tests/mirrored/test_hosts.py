"""The same run on each of several hosts, which are network namespaces of these tests' own."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from graphopt.cluster.remote import find_cluster, find_workers, leads
from graphopt.cluster.tasks import Task
from graphopt.config.cluster import ClusterConfig
from graphopt.errors import ConfigError, GraphOptError
from scripts.namespaces import PORT, Network, why_unavailable
from tests.mirrored.models import TABLES
from tests.mirrored.support import factory, run

DELAY_MS = 5
REMOTE = ClusterConfig(kind="remote", strategy="mirrored")


def tf_config(job, index=0, **cluster):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})}


def slurm(nodes, per_node, rank, **others):
    named = {"STEP_NODELIST": nodes, "STEP_TASKS_PER_NODE": per_node, "PROCID": rank, **others}
    return {f"SLURM_{name}": str(value) for name, value in named.items()}


def run_each(host, runs):
    """Gives each run's result or error. `cut` takes this host off the network mid-run."""
    outcomes = {}
    for name, (environment, *words) in runs.items():

        def progress(stage, done, total, cut=name == "cut" and "chief" not in runs):
            if cut and (stage, done) == ("time", 0):
                host.ip("link set eth0 down")

        os.environ.update(environment)
        try:
            common = [*factory(), "cluster=remote", "cluster.strategy=mirrored"]
            outcomes[name] = run(*common, *words, progress=progress)
        except GraphOptError as error:
            outcomes[name] = error
    return outcomes


@pytest.fixture(scope="module")
def outcomes():
    """Of runs that follow one another as a sweep's do: the first host's, and its partners'."""
    if reason := why_unavailable():
        pytest.skip(reason)
    with Network() as network, ThreadPoolExecutor() as threads:
        first, near, far = network.add_host(), network.add_host(), network.add_host(DELAY_MS)
        cluster = {"chief": [f"{first.address}:{PORT}"], "worker": [f"{near.address}:{PORT}"]}
        chief, worker = tf_config("chief", **cluster), tf_config("worker", **cluster)
        by_slurm = ["cluster.spec=slurm", f"cluster.port={PORT + 1}"]
        impatient = ["cluster.timeout_s=10", "verify.enabled=false", "timing.one_host=false"]
        plans = {
            first: {
                "far": [slurm("10.0.0.[1,3]", "1(x2)", 0), *by_slurm],
                "chief": [chief],
                "unlike": [chief],
                "cut": [chief, *impatient],
            },
            near: {
                "worker": [worker],
                "unlike": [worker, "verify.steps=2"],
                "cut": [worker, *impatient],
            },
            far: {"far": [slurm("10.0.0.[1,3]", "1(x2)", 1), *by_slurm]},
        }
        calls = [threads.submit(host.call, run_each, host, runs) for host, runs in plans.items()]
        ours, *theirs = (call.result() for call in calls)
    return ours, theirs[0] | theirs[1]


def test_both_hosts_of_a_tf_config_get_the_same_figures(outcomes):
    chief, worker = outcomes[0]["chief"], outcomes[1]["worker"]
    assert chief.cluster == {"chief": 1, "worker": 1} and chief.speedup == worker.speedup
    assert chief.verification and worker.verification
    assert len(worker.optimized.transfers) < len(worker.baseline.transfers) == 3 * TABLES


def test_a_slurm_job_with_latency(outcomes):
    for host in outcomes:
        result = host["far"]
        assert result.verification and result.cluster == {"worker": 2}
        assert len(result.optimized.transfers) < len(result.baseline.transfers)
        # Not a matter of speed: each collective has to cross the delay line.
        assert min(result.baseline.times.all_ms) > TABLES * DELAY_MS


def test_hosts_with_different_settings_are_told_so(outcomes):
    for host in outcomes:
        assert str(host["unlike"]).startswith("the workers differ in verify.steps")


def test_a_host_that_is_cut_off_is_named(outcomes):
    assert f"/job:worker/task:0 at 10.0.0.2:{PORT} " in str(outcomes[0]["cut"])
    assert f"/job:chief/task:0 at 10.0.0.1:{PORT} " in str(outcomes[1]["cut"])


@pytest.fixture
def environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    return lambda variables: [monkeypatch.setenv(*each) for each in variables.items()]


@pytest.mark.parametrize(
    ("nodes", "per_node", "hosts"),
    [
        ("node[8-11]", "1(x4)", ["node8", "node9", "node10", "node11"]),
        ("z,a[098-100]", "1(x4)", ["z", "a098", "a099", "a100"]),
        ("r[9-10]-g[2,11]", "1,1(x3)", ["r9-g2", "r9-g11", "r10-g2", "r10-g11"]),
    ],
)
def test_slurm_tasks_keep_the_order_of_its_list(environment, nodes, per_node, hosts):
    for rank, host in enumerate(hosts):
        environment(slurm(nodes, per_node, rank))
        cluster, own = find_cluster(ClusterConfig(kind="remote", spec="slurm"))
        assert cluster.address(own) == f"{host}:2222" and own == cluster.tasks[rank]


def test_slurm_tasks_that_are_dealt_out_in_turn(environment):
    environment(slurm("n[9-10]", "2(x2)", 1, NODEID=1, LOCALID=0))
    cluster, own = find_workers(ClusterConfig(kind="remote", strategy="mirrored", spec="slurm"))
    assert cluster.shape == {"worker": 4} and cluster.address(own) == "n10:2222"


@pytest.mark.parametrize(
    ("nodes", "per_node", "rank"),
    [("n[1-x]", "1", 0), ("n[1-3]", "1(x2)", 0), ("n[1-9999999999]", "1", 0), ("n", "3", 3)],
)
def test_a_slurm_job_that_makes_no_sense(environment, nodes, per_node, rank):
    environment(slurm(nodes, per_node, rank))
    with pytest.raises(ConfigError, match=r"cluster\.spec=slurm"):
        find_cluster(ClusterConfig(kind="remote", spec="slurm"))


def test_only_the_first_worker_records_and_an_evaluator_takes_no_part(environment):
    cluster = {"worker": ["a:1"], "evaluator": ["b:1"], "chief": ["c:1"]}
    environment(tf_config("worker", **cluster))
    assert find_workers(REMOTE)[0].tasks == [Task("chief", 0), Task("worker", 0)]
    assert not leads(REMOTE)
    environment(tf_config("chief", **cluster))
    assert leads(REMOTE)


@pytest.mark.parametrize(
    ("variables", "workers", "message"),
    [
        (tf_config("worker", worker=["a:1"], ps=["b:1"]), 1, "no ps tasks"),
        (tf_config("worker", 1, worker=["a:1"]), 1, "is /job:worker/task:1"),
        (tf_config("worker", worker=["a:1", "b:1"]), 3, "the cluster has 2"),
    ],
)
def test_a_tf_config_that_does_not_fit(environment, variables, workers, message):
    environment(variables)
    with pytest.raises(ConfigError, match=message):
        find_workers(ClusterConfig(kind="remote", strategy="mirrored", workers=workers))
