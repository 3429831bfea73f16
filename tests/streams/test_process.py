"""What a tf.function's rewrite takes from the devices that its process knows of."""

from unittest import mock

import pytest
import tensorflow as tf

import graphopt
from tests.streams.support import settings


@pytest.fixture
def worker_gpus(monkeypatch):
    def pretend(count):
        names = ["CPU:0", *(f"GPU:{index}" for index in range(count))]
        devices = [tf.config.LogicalDevice(f"/job:worker/task:0/device:{n}", n[:3]) for n in names]
        monkeypatch.setattr(tf.config, "list_logical_devices", lambda: devices)

    return pretend


def gpus_used(replicas):
    @graphopt.optimize(overrides=settings(2))
    def step(x):
        results = []
        for device in [f"/device:GPU:{index}" for index in range(replicas)] or [""]:
            with tf.device(device), graphopt.stream(1):
                results.append(tf.sin(x))
        return results

    library = step.get_concrete_function(tf.ones(3)).graph.as_graph_def().library
    named = {node.device for function in library.function for node in function.node_def}
    return {int(name[-1]) for name in named if "GPU" in name}, str(step.report)


def test_marks_are_followed_on_the_gpus_that_the_workers_have(worker_gpus):
    worker_gpus(2)
    assert gpus_used(replicas=0)[0] == {1}


@pytest.mark.parametrize("count", [0, 2])
def test_no_gpu_is_named_that_the_workers_lack(worker_gpus, count):
    worker_gpus(count)
    used, report = gpus_used(replicas=count)
    assert used == set(range(count)) and "reserve_streams" in report


def test_a_strategy_with_reserved_streams_has_a_replica_for_each_gpu(worker_gpus):
    from tensorflow.python.distribute.parameter_server_strategy_v2 import (
        ParameterServerStrategyV2Extended as Extended,
    )

    worker_gpus(4)
    # A real one would bind this process to a cluster for good.
    strategy = mock.Mock(tf.distribute.ParameterServerStrategy, extended=Extended.__new__(Extended))
    graphopt.reserve_streams(strategy, 2)
    assert strategy.extended._num_replicas_in_sync == 2
    with pytest.raises(graphopt.GraphOptError, match="4 logical GPUs are not 3 for each"):
        graphopt.reserve_streams(strategy, 3)
