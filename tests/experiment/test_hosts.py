"""Tasks on separate hosts, which are network namespaces of these tests' own."""

import subprocess
import sys

import pytest

from graphopt.cluster.health import wait_for_tasks
from graphopt.cluster.local import LocalCluster
from graphopt.cluster.tasks import Cluster, split_address
from graphopt.errors import ClusterError
from graphopt.experiment.runner import Runner
from scripts.namespaces import PORT, Network, spec_of, why_unavailable
from tests.experiment.support import config_for


@pytest.fixture
def network():
    if reason := why_unavailable():
        pytest.skip(reason)
    with Network() as hosts:
        yield hosts


def run_lookup(hosts, words, cut=None):
    """`cut` is a host and an `ip` command to give it once steps are being timed."""

    def progress(stage, done, total):
        if cut and (stage, done) == ("time", 0):
            cut[0].ip(cut[1])

    wait_until_up(hosts)
    with Runner() as runner:
        return runner.run(config_for("lookup", *words, spec=spec_of(hosts)), progress)


def wait_until_up(hosts):
    cluster = Cluster(spec_of(hosts))
    wait_for_tasks(cluster, cluster.tasks, 60)


def test_two_workers_and_two_ps_tasks_on_hosts_of_their_own(network):
    hosts = network.serve(ps=2, workers=2)
    result = network.add_host().call(run_lookup, hosts, ["cluster.workers=2"])
    assert result.verification and len(result.optimized.times.by_worker_ms) == 2
    assert 0 < len(result.optimized.transfers) <= len(result.baseline.transfers)


@pytest.mark.parametrize("from_all", [True, False], ids=["from all", "from the worker"])
def test_a_task_that_is_cut_off(network, from_all):
    hosts = network.serve(ps=2, workers=1)
    ps, worker = hosts["ps"][1], hosts["worker"][0]
    cut = ps, "link set eth0 down" if from_all else f"route add blackhole {worker.address}"
    ailment = "(does not answer|cannot be reached)" if from_all else "is cut off from /job:worker"
    with pytest.raises(ClusterError, match=f"/job:ps/task:1 at {ps.address}:{PORT} {ailment}"):
        network.add_host().call(run_lookup, hosts, ["cluster.timeout_s=3"], cut)


def connects(host, address, port):
    code = f"import socket; socket.create_connection(({address!r}, {port}), 5)"
    command = ["ip", "netns", "exec", host.namespace, sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True).returncode == 0


def reach_of_a_local_cluster(home, other):
    with LocalCluster({"ps": 1, "worker": 1}) as cluster:
        ports = [split_address(cluster.address(task))[1] for task in cluster.tasks]
        inside = [connects(home, "127.0.0.1", port) for port in ports]
        return inside, [connects(other, home.address, port) for port in ports]


def test_another_host_cannot_reach_a_local_cluster(network):
    hosts = network.serve(ps=1, workers=0)
    home, other = hosts["ps"][0], network.add_host()
    home.call(wait_until_up, hosts)
    assert connects(other, home.address, PORT)  # a plain server is open to it
    assert home.call(reach_of_a_local_cluster, home, other) == ([True, True], [False, False])
