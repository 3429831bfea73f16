"""What the search has turned up."""

from contextlib import nullcontext

import numpy as np
import pytest
import tensorflow as tf

from tests.fuzz.cases import Case
from tests.fuzz.promise import check
from tests.harness import model, ps

v1 = tf.compat.v1
SHARDS = ["passes.fuse_and_shard.num_shards=2", "passes.fuse_and_shard.min_bytes=0"]
TWICE = "pipeline=[fuse_and_shard,fuse_and_shard]"
AUTO = ("passes.assign_streams.num_streams=3", "passes.assign_streams.policy=auto")


@pytest.mark.parametrize(("overrides", "feeds"), [([], []), (SHARDS, ["table/read:0"])])
def test_lookups_see_a_feed_of_their_tables_snapshot(compare, overrides, feeds):
    with model(2) as graph:
        ids = v1.placeholder(tf.int64, [None])
        rows = tf.nn.embedding_lookup(v1.get_variable("table", [6, 2], use_resource=False), ids)
    with compare(graph, [rows], overrides, feeds) as both:
        (got,) = both.run({ids: [5, 0, 5], "table/read:0": np.full((6, 2), 7)})
    assert (got == 7).all()


def test_a_feed_of_a_moved_tables_snapshot_fails(compare):
    with model(2) as graph:
        ids = v1.placeholder(tf.int64, [None])
        rows = tf.nn.embedding_lookup(v1.get_variable("table", [6, 2], use_resource=False), ids)
    with compare(graph, [rows], SHARDS) as both, pytest.raises(TypeError, match="table/read"):
        both.optimized.run(rows.name, {ids.name: [5], "table/read:0": np.ones((6, 2))})
    with compare(graph, [rows, "table/read:0"], SHARDS) as both:
        assert not both.report.layouts
        both.run({ids: [5], "table/read:0": np.ones((6, 2))})


@pytest.mark.parametrize(
    "case",
    [
        # Sizes that followed from constant ids met the one size that Grappler gives all parts.
        Case(
            [("train", 413), ("train", 413)], 156, ("passes.fuse_transfers.bucket_bytes=64",), True
        ),
        # Ops on stream 1 of GPU 0 were tied to a variable on GPU 1.
        Case([("loop", 4870)], 297, (AUTO[1], "passes.assign_streams.num_streams=2")),
        # A split got constant sizes, while its axis seemed to be unknown.
        Case([("features", 177), ("train", 135)], 371),
        # A second pass replaced variables that the first had made.
        Case([("lookup", 268), ("lookup", 6021), ("lookup", 697)], 5442, (*SHARDS, TWICE)),
        # A branch was put on a stream, and passed that GPU on to its ops on a ps task.
        Case([("branch", 39), ("feed", 1), ("train", 151), ("lookup", 232)], 836, AUTO, True),
    ],
)
def test_a_case_that_once_failed(target, case):
    assert check(case, target).changed


@pytest.mark.parametrize("resource", [False, True])
def test_a_gather_waits_for_what_its_axis_waits_for(compare, resource):
    """Inside `control_dependencies`, TensorFlow puts the edge on an op's constants alone."""
    with model(1) as graph:
        ids, steps = v1.placeholder(tf.int64, [None]), v1.Variable(0)
        table = tf.convert_to_tensor(v1.get_variable("table", [9000, 4], use_resource=resource))
        with (
            tf.control_dependencies([steps.assign_add(1)]),
            ps() if not resource else nullcontext(),
        ):
            rows = tf.raw_ops.GatherV2(params=table, indices=ids, axis=tf.constant(0))
        assert not rows.op.control_inputs
        total = tf.reduce_sum(rows)
    with compare(graph, [total]) as both:
        assert both.rewrites("fuse_and_shard")
        both.run({ids: [5, 0, 5]})


def test_a_gather_still_waits_when_ids_that_wait_too_are_fed(compare):
    with model(1) as graph:
        table = v1.get_variable("table", [9000, 4], use_resource=False)
        with tf.control_dependencies([tf.group(table.assign_add(tf.ones([9000, 4])))]):
            ids = tf.cast(tf.constant([5, 0, 5]), tf.int64)
            rows = v1.nn.embedding_lookup(table, ids)
    with compare(graph, [rows], ["pipeline=[fuse_and_shard]"]) as both:
        assert both.rewrites("fuse_and_shard")
        both.run({ids: [1, 2, 1]})


@pytest.mark.parametrize("declared", [False, True])
def test_a_write_is_not_lost_when_what_follows_it_is_fed(compare, declared):
    """Grappler drops a control edge that a path implies, even if a feed cuts that path."""
    with model() as graph:
        x, steps = v1.placeholder(tf.float32, []), v1.Variable(0.0)
        written = tf.square(steps.assign_add(x))
        with tf.control_dependencies([written]):
            middle = x + 1
        with ps():
            answer, stored = tf.square(middle), v1.Variable(2.0).read_value()
            with tf.control_dependencies([written]):
                other = tf.square(stored)
            total = answer + other
    with compare(graph, [total], feeds=[middle.name] if declared else []) as both:
        both.run({x: 1, middle: 5})


def test_an_update_of_fewer_rows_loses_its_old_shape(compare):
    with model(1) as graph:
        rows = tf.gather(v1.get_variable("table", [9, 2]), [6, 0, 6])
        train = v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(rows**2))
    with compare(graph, [train]) as both:
        assert both.rewrites("fuse_and_shard")
        both.run()
