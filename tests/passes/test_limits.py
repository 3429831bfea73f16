"""Lookups at the limits of their types and sizes."""

import numpy as np
import pytest
import tensorflow as tf

from tests.harness import model, ps, v1


def tables(count, shape, dtype=tf.float32):
    return [v1.Variable(tf.fill(shape, tf.cast(n + 1, dtype))) for n in range(count)]


def fired(both, name="fuse_and_shard"):
    return [rewrite.kind for rewrite in both.rewrites(name)]


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_16_bit_gradients_are_scaled_before_they_are_added(compare, dtype):
    with model(2) as graph:
        ids, state = v1.placeholder(tf.int64, [None, 4]), tables(4, [50, 8], dtype)
        rows = tf.concat([tf.gather(t, ids[:, n]) for n, t in enumerate(state)], 1)
        loss = 128 * tf.reduce_sum(tf.cast(rows, tf.float32))
        train = v1.train.GradientDescentOptimizer(1e-4).minimize(loss)
    with compare(graph, train) as both:
        both.run({ids: np.zeros([600, 4], int)})
        assert fired(both).count("additive_update") == 4


def test_a_shared_tables_16_bit_gradients_are_summed_in_their_own_order(compare):
    with model(1) as graph:
        ids, (table,) = v1.placeholder(tf.int64, [None, 4]), tables(1, [5, 1], tf.float16)
        weights = v1.placeholder(tf.float16, [None, 4])
        rows = tf.concat([v1.nn.embedding_lookup(table, ids[:, n]) for n in range(4)], 1)
        (gradient,) = tf.gradients(rows, table, weights)
        train = v1.train.MomentumOptimizer(0.1, 0.9).apply_gradients([(gradient, table)])
    with compare(graph, [train, rows]) as both:
        both.run({ids: np.zeros([2, 4], int), weights: [[40_000] * 4, [-40_000] * 4]})
        assert np.isfinite(both.state(both.optimized)[table.op.name]).all()
        assert "summed_gradient" in fired(both)


def test_each_table_must_get_as_many_rows_as_ids(compare):
    with model(2) as graph:
        state = tables(3, [20, 2])
        ids = [v1.placeholder(tf.int32, [None]) for _ in state]
        rows = [v1.placeholder(tf.float32, [None, None]) for _ in state]
        write = tf.group(list(map(v1.scatter_add, state, ids, rows, strict=True)))

    def feed(*shapes):
        return dict.fromkeys(ids, (0, 1)) | dict(zip(rows, map(np.ones, shapes), strict=True))

    with compare(graph, write) as both:
        both.run(feed((2, 2), (2, 2), (2, 2)))
        both.fails(tf.errors.InvalidArgumentError, feed((3, 2), (2, 2), (1, 2)))
        both.fails(tf.errors.InvalidArgumentError, feed((4, 1), (2, 2), (2, 2)))
        assert fired(both).count("additive_update") == 3


def test_a_bag_past_32_bits_does_not_wrap(compare):
    with model(1) as graph:
        ids, bags = (v1.placeholder(tf.int64, [None]) for _ in range(2))
        pooled = tf.math.unsorted_segment_sum(tf.gather(tables(1, [300, 128])[0], ids), bags, 3)
    with compare(graph, pooled) as both:
        assert list(both.run({ids: [4, 5, 6], bags: [0, 1, 2 - 2**33]})[:, 0]) == [1, 1, 0]
        both.fails(tf.errors.InvalidArgumentError, {ids: [4, 5, 6], bags: [0, 1, 2 + 2**33]})
        assert "pool on the ps" in fired(both, "push_down")


def test_16_bit_ids_do_not_wrap_in_a_merged_table(compare):
    with model(1) as graph:
        ids = v1.placeholder(tf.int16, [None])
        state = [v1.Variable(tf.range(n, n + 30_000.0)) for n in range(2)]
        with ps():
            rows = [tf.raw_ops.GatherV2(params=t.value(), indices=ids, axis=0) for t in state]
        total = tf.stack(rows)
    with compare(graph, total, ["passes.fuse_and_shard.merge_tables=true"]) as both:
        assert both.run({ids: [29_999]}).tolist() == [[29_999], [30_000]]
        assert "too narrow" in both.reasons()


@pytest.mark.parametrize("rows", [800, 8], ids=["gathered", "read whole"])
@pytest.mark.parametrize("parts", [1, 2])
def test_a_table_may_be_longer_than_it_is_declared(compare, parts, rows):
    with model(2) as graph:
        ids, state = v1.placeholder(tf.int64, [None, 4]), tables(4 * parts, [rows, 8])
        longer = v1.placeholder(tf.float32)
        grow = [tf.raw_ops.AssignVariableOp(resource=t.handle, value=longer) for t in state]
        if rows == 8 and parts == 1:  # as Keras 3 does it
            found = [tf.gather(table.value(), ids[:, n]) for n, table in enumerate(state)]
        else:
            found = [v1.nn.embedding_lookup(state[n::4], ids[:, n]) for n in range(4)]
        joined = tf.concat(found, 1)
    with compare(graph, joined) as both:
        both.run({longer: np.arange(7200).reshape(900, 8)}, grow)
        assert both.run({ids: [[850 * parts] * 4]})[0, 0] == 6800
        both.fails(tf.errors.InvalidArgumentError, {ids: [[0, 900 * parts, 0, 0]]})
        assert both.report.changed
