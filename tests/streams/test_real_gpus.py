"""What emulation cannot show. These need a GPU that TensorFlow can use."""

import numpy as np
import pytest
import tensorflow as tf

import graphopt
from graphopt.cluster.local import LocalCluster
from graphopt.config.loading import load_run_config
from graphopt.experiment.runner import Runner
from tests.harness import model
from tests.streams.support import HAS_GPU, OnStreams, gpu, settings
from tests.streams.test_policies import SMALL_TOWERS

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")]
v1 = tf.compat.v1


@pytest.mark.parametrize("dtype", [tf.float32, tf.float16, tf.float64, tf.int64])
def test_streams_and_packs_run_where_they_should_without_soft_placement(dtype):
    with model() as graph:
        with v1.device("/device:CPU:0"):
            x = v1.placeholder(dtype, [None])
            parts = [x + step for step in range(1, 5)]
        for index in range(2):
            with gpu(), graphopt.stream(index):
                parts = [tf.square(part, name=f"on_{index}_{k}") for k, part in enumerate(parts)]
        with v1.device("/device:CPU:0"):
            out = tf.add_n(parts)
    feed = {x: np.arange(3)}
    overrides = settings(2, pipeline="assign_streams,fuse_transfers")
    with (
        LocalCluster({"worker": 1}, gpus=1, streams=2) as cluster,
        OnStreams(cluster.target, graph, [out], overrides, grappler=False) as both,
    ):
        both.run(feed)
        ran = both.ran_on(feed)
    assert [ran[f"on_{index}_0"] for index in range(2)] == [0, 1]


@pytest.mark.parametrize("policy", ["marked", "embedding", "auto"])
def test_towers_train_to_the_same_state(policy):
    words = [*SMALL_TOWERS, *settings(2, policy)[1:], "cluster.gpus=1", "timing.enabled=false"]
    with Runner() as runner:
        result = runner.run(load_run_config(words))
    assert result.verification and not result.emulated_gpus
