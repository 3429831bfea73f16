"""Lookups whose rows lie side by side, and the shape arithmetic around lookups."""

import numpy as np
import pytest
import tensorflow as tf

from tests.harness import WORKER, model, ps, v1
from tests.passes.test_embeddings import count, fit, table

JOINS = {
    "concat": lambda rows, dense: tf.concat([*rows, dense], 1),
    "dense first": lambda rows, dense: tf.concat([dense, *rows], -1),
    "stack": lambda rows, dense: tf.stack(rows, 1),
}


def made(both, kind):
    return sum(rewrite.kind == kind for rewrite in both.rewrites("fuse_and_shard"))


def lookups(lists):
    tables = [table(f"t{n}", 11 + n, parts=1 + n % 2) for n in range(len(lists))]
    return [v1.nn.embedding_lookup(*pair) for pair in zip(tables, lists, strict=True)]


@pytest.fixture
def beside_a_rewrite(compare):
    """Like `compare`, for a graph that must stay as it is. It gets columns and a shape that are
    rewritten, which shows that the rewrites did look at it."""

    def start(graph, fetches, **options):
        with graph.as_default(), v1.variable_scope("beside"), v1.device(setter):
            ids = v1.placeholder_with_default([1, 2], [None])
            joined = tf.concat(lookups([ids] * 4), 1, name="joined")
            rows = tf.sin(tf.reshape(joined, tf.shape(joined), name="shaped"))
        both = compare(graph, [*fetches, rows], **options)
        assert {joined.op.name, "beside/shaped"} <= {
            r.subject for r in both.rewrites("fuse_and_shard")
        }
        return both

    setter = v1.train.replica_device_setter(2, worker_device=WORKER)
    return start


@pytest.mark.every(2)
@pytest.mark.parametrize("join", JOINS)
def test_rows_are_never_cut_into_one_tensor_a_table(compare, join):
    with model(2) as graph:
        ids, dense = v1.placeholder(tf.int64, [None, 17]), v1.placeholder(tf.float32, [None, 3])
        step = fit([JOINS[join](lookups(tf.unstack(ids, axis=1)), dense)])
    with compare(graph, step) as both:
        for size in (6, 0, 1):
            rng = np.random.default_rng(size)
            both.run({ids: rng.integers(0, 11, [size, 17]), dense: rng.random([size, 3])})
        assert made(both, "rejoined columns") == 3  # the ids, the rows and their gradients
        bad = {ids: np.full([2, 17], 10), dense: np.ones([2, 3])}
        ran, options = v1.RunMetadata(), v1.RunOptions(output_partition_graphs=True)
        both.optimized.run(both.fetches, {k.name: v for k, v in bad.items()}, options, ran)
        assert "Unpack" not in {node.op for part in ran.partition_graphs for node in part.node}
        bad[ids][1, 2] = 13
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)13 is not in .0, 13.*/t2"):
            both.optimized.run(both.fetches, {key.name: value for key, value in bad.items()})


def test_lists_of_unequal_length_still_fail(compare):
    with model(2) as graph:
        lists = [v1.placeholder(tf.int32, [None]) for _ in range(4)]
        joined = tf.concat(lookups(lists), 1)
    with compare(graph, [joined]) as both:
        both.run(dict.fromkeys(lists, (1, 2)))
        assert made(both, "rejoined columns") == 1
        uneven = dict(zip(lists, [[1, 2], [1], [1, 2, 3], [1, 2]], strict=True))
        both.fails(tf.errors.InvalidArgumentError, uneven)


def test_lists_that_are_fetched_without_their_join_may_differ_in_length(beside_a_rewrite):
    with model(2) as graph:
        lists = [v1.placeholder(tf.int32, [None]) for _ in range(4)]
        rows = lookups(lists)
        total, joined = tf.add_n([tf.reduce_sum(each) for each in rows]), tf.concat(rows, 1)
    with beside_a_rewrite(graph, [total, joined]) as both:
        both.run(dict(zip(lists, [[1, 2], [1], [], [1, 2]], strict=True)), [total])


def test_feature_columns_lose_their_shape_arithmetic(compare):
    with model(2) as graph:
        bags = {name: v1.sparse_placeholder(tf.int64, [None, None]) for name in "ab"}
        ids = [v1.feature_column.categorical_column_with_identity(name, 9) for name in bags]
        with v1.variable_scope("input", partitioner=v1.fixed_size_partitioner(2)):
            columns = [v1.feature_column.embedding_column(each, 3) for each in ids]
            step = fit([v1.feature_column.input_layer(bags, columns)])
    with compare(graph, step) as both:
        for where, values in ([[0, 0], [2, 0], [2, 1]], [4, -1, 8]), (np.zeros([0, 2]), []):
            parts = [(bag.indices, bag.values, bag.dense_shape) for bag in bags.values()]
            both.run({k: v for p in parts for k, v in zip(p, (where, values, [3, 2]), strict=True)})
        assert made(both, "folded shape") >= 10


def test_a_reshape_to_another_tensors_size_keeps_its_error(beside_a_rewrite):
    with model(2) as graph:
        ids, other = v1.placeholder(tf.int32, [None]), v1.placeholder(tf.float32, [None])
        rows = lookups([ids, ids])[1]
        result = tf.reshape(rows, [tf.shape(other)[0], 4]) * tf.reduce_sum(other)
    with beside_a_rewrite(graph, [result], grappler=False) as both:  # which would drop it
        both.run({ids: [1, 2], other: [1, 1]})
        both.fails(tf.errors.InvalidArgumentError, {ids: [1, 2], other: [1]})


def test_a_tensor_that_is_only_measured_still_runs(beside_a_rewrite):
    with model(2) as graph:
        ids = v1.placeholder(tf.int32, [None])
        unused = tf.gather(tf.ones([3, 4]), ids)
        result = tf.reshape(lookups([ids, ids])[1], tf.shape(unused))
    with beside_a_rewrite(graph, [result], grappler=False) as both:
        both.run({ids: [1, 2]})
        both.fails(tf.errors.InvalidArgumentError, {ids: [5]})


def test_a_write_still_follows_a_read_that_was_only_measured(beside_a_rewrite):
    with model(2) as graph:
        x, weight = v1.placeholder(tf.float32, [None]), v1.get_variable("weight", initializer=1.0)
        slow = tf.ones([500, 500]) * tf.reduce_sum(x)
        with tf.control_dependencies([slow @ slow @ slow]):
            scaled = x * weight.read_value()
        with tf.control_dependencies([tf.reshape(x, tf.shape(scaled))]):
            result = scaled + weight.assign_add(1.0)
    with beside_a_rewrite(graph, [result]) as both:
        both.run({x: [1]}, [result])


def test_two_optimizers_share_the_lookups_route(compare):
    with model(2) as graph:
        ids = v1.placeholder(tf.int64, [None])
        wide, deep = table("wide", width=1, parts=2), table("deep", parts=2)
        loss = tf.reduce_sum(
            tf.sin(tf.add(*(v1.nn.embedding_lookup(t, ids) for t in (wide, deep))))
        )
        train = tf.group(
            v1.train.FtrlOptimizer(0.1).minimize(loss, var_list=list(wide)),
            v1.train.AdagradOptimizer(0.1).minimize(loss, var_list=list(deep)),
        )
    with compare(graph, [train, loss]) as both:
        both.run({ids: [3, 10, 3]})
        assert count(both, "Unique") == 1


def waiting_join(x, tick):
    columns = tf.split(x, [1] * 6, 1)
    with tf.control_dependencies([tick]):  # which lands on the axis alone
        return [tf.concat(columns, 1)]


def waiting_shape(x, tick):
    columns = tf.unstack(x, axis=1)
    with tf.control_dependencies([tick]):
        shape = tf.constant([-1, 1]) + 0
    return [tf.concat([tf.reshape(column, shape) for column in columns], 1)]


def waiting_cut(x, tick):
    sizes, axis = tf.constant([1] * 6), tf.constant(1)
    with tf.control_dependencies([tick]):
        lone, *columns = tf.split(x, sizes, axis)
    return [tf.concat(columns, 1), -lone]


@pytest.mark.parametrize("form", [waiting_join, waiting_shape, waiting_cut])
def test_rejoined_columns_keep_their_side_effects(beside_a_rewrite, form):
    with model(2) as graph:
        x = v1.placeholder(tf.float32, [None, 6])
        results = form(x, v1.get_variable("ticks", initializer=0).assign_add(1))
    with beside_a_rewrite(graph, results) as both:
        for result in results:
            both.run({x: np.ones([2, 6])}, [result])


def test_a_squeezed_batch_must_still_be_one_example(beside_a_rewrite):
    with model(2) as graph:
        lists = [v1.placeholder(tf.int32, [None]) for _ in range(4)]
        joined = tf.concat([tf.squeeze(tf.expand_dims(rows, 1), 0) for rows in lookups(lists)], 1)
    with beside_a_rewrite(graph, [joined]) as both:
        both.run(dict.fromkeys(lists, (1,)))
        both.fails(tf.errors.InvalidArgumentError, dict.fromkeys(lists, (1, 2)))


@pytest.mark.usefixtures("v1_control_flow")
def test_what_waits_for_a_cut_stays_in_its_branch(beside_a_rewrite):
    with model(2) as graph:
        x = v1.placeholder(tf.float32, [None, 4])
        taken = v1.placeholder(tf.bool, [])

        def branch():
            columns = tf.unstack(x, axis=1)
            with tf.control_dependencies(columns[:1]):
                never = tf.raw_ops.Assert(condition=False, data=["the branch ran"])
            with tf.control_dependencies([never]):
                return -tf.stack(columns, 1)

        results = [tf.cond(taken, branch, lambda: x)]
    with beside_a_rewrite(graph, results, grappler=False) as both:
        both.run({x: np.ones([2, 4]), taken: False})


def test_a_ref_variables_columns_are_still_copied(beside_a_rewrite):
    with model(2) as graph, ps():
        weights = v1.get_variable("weights", [2, 4], use_resource=False)
        before = tf.stack(tf.unstack(weights, axis=1), 1)
        with tf.control_dependencies([before]):
            change = v1.assign_add(weights, tf.ones([2, 4])) - before
    with beside_a_rewrite(graph, [change], grappler=False) as both:
        both.run(fetches=[change])
