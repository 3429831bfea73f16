"""`num_shards` on dense variables, and on variables too large for a message."""

from collections import Counter

import numpy as np
import pytest
import tensorflow as tf

import graphopt
from graphopt.errors import ConfigError
from tests.harness import model, ps, v1
from tests.passes.test_embeddings import KEY, OPTIMIZERS

SHARDED = [KEY + "num_shards=2", KEY + "min_bytes=10000"]


def network(resource=True, penalty=None):
    x = v1.placeholder(tf.float32, [None, 201])
    first = v1.get_variable("first", [201, 32], use_resource=resource, regularizer=penalty)
    scores = tf.nn.relu(x @ first) @ v1.get_variable("second", [32, 4], use_resource=resource)
    loss = tf.reduce_mean(tf.square(scores)) + v1.losses.get_regularization_loss()
    return loss, {x: np.random.default_rng(0).random([3, 201])}


def busiest_share(transfers):
    load = Counter()
    for transfer in transfers:
        end = transfer.source if "ps" in transfer.source else transfer.destination
        load[end] += transfer.bytes
    return max(load.values()) / load.total()


@pytest.mark.parametrize(("optimizer", "resource"), [("adagrad", True), ("adam", False)])
def test_a_large_kernel_is_spread_over_the_tasks(compare, tmp_path, optimizer, resource):
    with model(2) as graph:
        loss, feed = network(resource)
        step = [loss, OPTIMIZERS[optimizer]().minimize(loss)]
        saver = v1.train.Saver(sharded=True).as_saver_def()
    with compare(graph, step, SHARDED) as both:
        (done,) = both.rewrites("fuse_and_shard")
        assert done.subject == "first" and "/job:ps/task:0 carried 9" in done.detail
        both.run(feed)
        before, after = map(busiest_share, both.transfers(feed))
        assert before > 0.9 and after < 0.55
        for writer, reader in (both.stock, both.optimized), (both.optimized, both.stock):
            writer.run(both.fetches, {key.name: value for key, value in feed.items()})
            path = {saver.filename_tensor_name: str(tmp_path / "model")}
            writer.run(saver.save_tensor_name, path)
            reader.run(saver.restore_op_name, path)
            both.run(feed)


def test_kernels_that_already_share_the_traffic_stay():
    with model(2) as graph:
        x = v1.placeholder(tf.float32, [None, 100])
        result = x @ v1.get_variable("first", [100, 100]) @ v1.get_variable("second", [100, 100])
    assert not graphopt.optimize_graph(graph, [result], overrides=SHARDED).report.layouts


def test_a_kernel_that_cannot_be_split_is_named_with_its_task(compare):
    with model(2) as graph:
        loss, _ = network(penalty=tf.nn.l2_loss)
    with compare(graph, loss, ["pipeline=[fuse_and_shard]", *SHARDED]) as both:
        assert not both.report.layouts
        assert "/job:ps/task:0 carried" in both.reasons()
        assert "L2Loss uses all of it on its own task" in both.reasons()


def test_a_shard_must_fit_in_a_message():
    with model(2) as graph:
        table = v1.get_variable("table", [5 << 22, 64], initializer=v1.zeros_initializer())
        rows = tf.gather(table, v1.placeholder(tf.int64, [None]))
        with ps(1):
            v1.Variable(0.0)
    with pytest.raises(ConfigError, match=r"table shards of 2\.5 GiB.*at least 3"):
        graphopt.optimize_graph(graph, [rows], overrides=SHARDED)
    assert graphopt.optimize_graph(graph, [rows], overrides=[KEY + "num_shards=3"]).report.layouts
