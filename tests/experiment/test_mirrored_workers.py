"""Local mirrored workers take calls, stay on loopback, and never leave a caller waiting."""

import os
import socket
import time

import psutil
import pytest
import tensorflow as tf

from graphopt import tf_private
from graphopt.cluster.mirrored import MirroredWorkers
from graphopt.cluster.tasks import split_address
from graphopt.errors import ClusterError, WorkloadError
from tests.experiment.support import survivors


@pytest.fixture(scope="module")
def workers():
    with MirroredWorkers(2, gpus=2) as started:
        yield started


def sum_of_replica_ids(strategy):
    def replica():
        context = tf.distribute.get_replica_context()
        return context.all_reduce("sum", tf.cast(context.replica_id_in_sync_group, tf.float32))

    results = tf.function(lambda: strategy.run(replica))()
    return [float(each) for each in strategy.experimental_local_results(results)]


def test_every_device_of_every_worker_is_a_replica(workers):
    assert workers.call(sum_of_replica_ids) == [[6, 6], [6, 6]]


def test_a_step_can_be_traced_without_its_exchange(workers):
    def alone(strategy):
        with tf_private.sending_nothing():
            return sum_of_replica_ids(strategy)

    assert workers.call(alone) == [[0, 1], [2, 3]]


def test_the_servers_are_bound_to_loopback(workers):
    def interfaces(strategy):
        found = []
        for each in psutil.Process().net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN:
                with socket.socket(fileno=os.dup(each.fd)) as listener:
                    bound = listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16)
                    found.append((each.laddr.port, bound))
        return found

    ports = [split_address(address)[1] for address in workers.spec["worker"]]
    assert workers.call(interfaces) == [[(port, b"lo\0")] for port in ports]


def test_a_worker_that_fails_or_is_late_leaves_none_waiting(workers):
    def fail_on_one(strategy):
        if strategy.cluster_resolver.task_id:
            raise WorkloadError("no data")
        sum_of_replica_ids(strategy)

    processes = [psutil.Process(workers.pid(task)) for task in workers.tasks]
    with pytest.raises(WorkloadError, match="no data"):
        workers.call(fail_on_one)
    assert not survivors(processes)
    with pytest.raises(ClusterError, match=r"task:1 at \S+ took more than 1 s"):
        workers.call(
            lambda strategy: time.sleep(99 * strategy.cluster_resolver.task_id), timeout_s=1
        )


@pytest.mark.parametrize(("gpus", "kind"), [(0, "_DefaultDistribution"), (2, "Mirrored")])
def test_a_lone_worker_uses_what_a_program_for_one_host_would(gpus, kind):
    with MirroredWorkers(1, gpus) as alone:
        assert alone.call(lambda strategy: type(strategy).__name__) == [f"{kind}Strategy"]
