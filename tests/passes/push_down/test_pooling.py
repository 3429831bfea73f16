import numpy as np
import pytest
import tensorflow as tf

from graphopt import optimize_graph
from tests.harness import WORKER, model, v1

ALONE = ["pipeline=[push_down]"]
ROWS, WIDTH, BAGS, LENGTH = 3000, 64, 6, 100
rng = np.random.default_rng(0)


def table(parts=1, resource=True, width=WIDTH, **options):
    partitioner = v1.fixed_size_partitioner(parts) if parts > 1 else None
    return v1.get_variable(
        "table", [ROWS, width], partitioner=partitioner, use_resource=resource, **options
    )


def training(pooled, optimizer="Adagrad"):
    loss = tf.nn.l2_loss(tf.sin(pooled))
    return [getattr(v1.train, f"{optimizer}Optimizer")(0.01).minimize(loss), pooled]


def cuts(both, feed):
    """By how much the bytes to the worker, and from it, have shrunk."""

    def total(transfers, end):
        return sum(each.bytes for each in transfers if getattr(each, end) == WORKER)

    before, after = both.transfers(feed)
    return [total(before, end) / total(after, end) for end in ("destination", "source")]


def kinds(both):
    return {done.kind for done in both.rewrites("push_down")}


@pytest.mark.every(3)
@pytest.mark.parametrize(
    ("reduce", "parts", "resource", "batch", "optimizer"),
    [
        (tf.reduce_sum, 1, True, None, "GradientDescent"),
        (tf.reduce_mean, 3, True, None, "Adagrad"),
        (tf.reduce_mean, 1, False, BAGS, "Adam"),
        (tf.reduce_sum, 2, False, BAGS, "Ftrl"),
    ],
)
def test_a_reduction_over_a_bag_axis(compare, reduce, parts, resource, batch, optimizer):
    with model(3) as graph:
        ids = v1.placeholder(tf.int64, [batch, LENGTH])
        weights = table(parts, resource, dtype=tf.float64)  # long sums round differently
        rows = v1.nn.embedding_lookup(weights, ids, "div" if parts == 2 else "mod")
        fetches = training(reduce(rows, 1), optimizer)
    spread = rng.integers(0, ROWS, (BAGS, LENGTH))
    with compare(graph, fetches, ALONE, grappler=resource) as both:
        for values in (spread, spread % 3, spread[: batch or 0]):
            both.run({ids: values})
        to_worker, from_worker = cuts(both, {ids: spread})
        assert to_worker > 20 and from_worker > 4
        assert cuts(both, {ids: spread * 0})[0] > 300  # one distinct row is cheaper than the sums
        both.fails(tf.errors.InvalidArgumentError, {ids: np.where(spread % 50, spread, ROWS + 9)})


@pytest.mark.parametrize(
    ("shape", "axes", "keepdims"),
    [((2, 3, 40), 2, True), ((40, 5), 0, False), ((2, 8, 9), [-2, 1], False), ((3, 0), 1, False)],
)
def test_any_axes_of_the_ids(compare, shape, axes, keepdims):
    with model(2) as graph:
        ids = v1.placeholder(tf.int32, [None] * len(shape))
        rows = v1.nn.embedding_lookup(table(2), ids)
        fetches = training(tf.reduce_mean(rows, axes, keepdims))
    with compare(graph, fetches, ALONE) as both:
        both.run({ids: rng.integers(0, ROWS, shape)})
        assert "pool on the ps" in kinds(both)


def test_weights_that_broadcast_one_history_to_many_candidates(compare):
    with model(2) as graph:
        ids = v1.placeholder(tf.int64, [None, LENGTH])
        weights = v1.placeholder(tf.float32, [None, LENGTH, 1])
        fetches = training(tf.reduce_sum(weights * v1.nn.embedding_lookup(table(2), ids), 1))
    with compare(graph, fetches, ALONE) as both:
        for histories in (1, BAGS):
            feed = {
                ids: rng.integers(0, ROWS, (histories, LENGTH)),
                weights: rng.random((BAGS, LENGTH, 1)),
            }
            both.run(feed)
        assert cuts(both, feed)[0] > 20


def sparse_feed(ids, weights, lengths, rows=ROWS):
    where = np.argwhere(np.arange(LENGTH) < np.array(lengths, int)[:, None])
    return {
        ids.indices: where,
        ids.values: rng.integers(0, rows, len(where)),
        ids.dense_shape: [len(lengths), LENGTH],
        weights: rng.random(len(where)) + 0.1,
    }


@pytest.mark.every(3)
@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("lookup", "parts"),
    [(v1.nn.embedding_lookup_sparse, 1), (v1.nn.safe_embedding_lookup_sparse, 2)],
)
def test_sparse_lookups(compare, combiner, weighted, lookup, parts):
    with model(2) as graph:
        ids = v1.sparse_placeholder(tf.int64, [None, None])
        weights = v1.placeholder(tf.float32, [None])
        sparse_weights = ids.with_values(weights) if weighted else None
        fetches = training(lookup(table(parts), ids, sparse_weights, combiner=combiner))
    long = sparse_feed(ids, weights, [100, 0, 90, 80, 100, 0])
    repeated = sparse_feed(ids, weights, [5] * 50, rows=4)
    with compare(graph, fetches, ALONE) as both:
        for feed in (long, repeated, sparse_feed(ids, weights, [0, 0])):
            both.run(feed)
        to_worker, from_worker = cuts(both, long)
        assert to_worker > 15 and from_worker > (0.85 if weighted else 4)
        assert min(cuts(both, repeated)) > 0.7  # only empty tensors were added
        both.fails(tf.errors.InvalidArgumentError, {**long, ids.values: long[ids.values] + 200})
        if parts == 1:  # the safe variant sorts them
            both.fails(
                tf.errors.InvalidArgumentError, {**long, ids.indices: long[ids.indices][::-1]}
            )


@pytest.mark.parametrize("trains", [True, False])
def test_a_whole_table_read_then_pooled_through_every_pass(compare, trains):
    with model(2) as graph:
        ids = v1.placeholder(tf.int64, [None, LENGTH])
        pooled = tf.reduce_mean(tf.gather(table().read_value(), ids), 1)
        fetches = training(pooled) if trains else [pooled]
    feed = {ids: rng.integers(0, ROWS, (BAGS, LENGTH))}
    with compare(graph, fetches) as both:
        both.run(feed)
        both.run({ids: feed[ids] % 2})
        assert {"gather on the ps", "pool on the ps"} <= kinds(both)
        assert cuts(both, feed)[0] > 100
        again = optimize_graph(both.result.meta_graph_def, both.fetches, overrides=ALONE)
        assert not again.report.changed


def shared_table(ids):
    weights = table(2)
    return sum(tf.reduce_mean(v1.nn.embedding_lookup(weights, bag), 1) for bag in (ids, ids // 2))


def ragged_mean(ids):
    bags = tf.ragged.boolean_mask(ids, ids % 7 > 0)
    return tf.reduce_mean(v1.nn.embedding_lookup(table(), bags), 1)


def unsorted_segments(ids):
    return tf.math.unsorted_segment_sum(v1.nn.embedding_lookup(table(2), ids), ids % 5 - 1, 4) / 99


def counted_segments(ids):
    segments = tf.range(tf.size(ids)) // LENGTH
    return tf.sparse.segment_sqrt_n(table().read_value(), tf.reshape(ids, [-1]), segments, 9)


def feature_column(ids):
    columns = v1.feature_column
    column = columns.embedding_column(columns.categorical_column_with_identity("ids", ROWS), 64)
    return columns.input_layer({"ids": ids}, [column])


def in_a_branch(ids):
    weights = table(resource=False)
    pool = lambda: tf.reduce_mean(v1.nn.embedding_lookup(weights, ids), 1)  # noqa: E731
    return tf.cond(ids[0, 0] > 0, pool, lambda: tf.zeros([BAGS, WIDTH]))


@pytest.mark.parametrize(
    "build",
    [shared_table, ragged_mean, unsorted_segments, counted_segments, feature_column, in_a_branch],
)
def test_other_ways_to_pool_through_every_pass(compare, v1_control_flow, build):
    with model(2) as graph:
        ids = v1.placeholder(tf.int64, [None, LENGTH])
        pooled = build(ids)
        optimizer = v1.train.MomentumOptimizer(0.01, 0.9)
        train = optimizer.minimize(tf.nn.l2_loss(pooled), colocate_gradients_with_ops=True)
    values = rng.integers(1, ROWS, (BAGS, LENGTH))
    with compare(graph, [train, pooled]) as both:
        assert "pool on the ps" in kinds(both), both.reasons()
        both.run({ids: values})
        both.run({ids: np.where(values == values[0, 0], 0, values % 3)})
        both.run({ids: values}, pooled)


def test_the_rows_can_no_longer_be_fed(compare):
    with model(1) as graph:
        rows = v1.nn.embedding_lookup(table(), v1.placeholder(tf.int64, [None, LENGTH]))
        pooled, unasked = tf.reduce_sum(rows, 1), tf.reduce_max(rows)
    with compare(graph, pooled, ALONE) as both:
        assert unasked.op.name in both.nodes
        with pytest.raises(TypeError, match="does not exist"):
            both.optimized.run(pooled.name, {rows.name: np.ones((1, LENGTH, WIDTH))})


def summed(length=LENGTH, **options):
    rows = v1.nn.embedding_lookup(table(**options), v1.placeholder(tf.int64, [None, length]))
    return rows, tf.reduce_sum(rows, 1)


def one_id_column():
    column = v1.feature_column.categorical_column_with_hash_bucket("word", ROWS)
    features = {"word": v1.placeholder(tf.string, [None, 1])}
    return v1.feature_column.input_layer(
        features, [v1.feature_column.embedding_column(column, 256)]
    )


def learned_weights():
    weights = v1.get_variable("weights", [1, LENGTH, 1])
    return training(tf.reduce_sum(summed()[0] * weights, 1))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: summed(length=2)[1], "bags are short"),
        (one_id_column, "bags are short"),
        (lambda: summed(width=16)[1], "rows are narrow"),
        (lambda: summed(width=2)[1], "table is small"),
        (lambda: summed(dtype=tf.float16)[1], "lose precision"),
        (lambda: (lambda r, s: tf.group(s, tf.reduce_sum(r, 0)))(*summed()), "before a sum"),
        (summed, "fetched or fed"),
        (learned_weights, "also uses the single rows"),
        (lambda: tf.reduce_sum(summed()[0], [1, 2]), "not over ids alone"),
        (lambda: tf.reduce_sum(summed()[0] * tf.ones([WIDTH]), 1), "one number for each row"),
        (lambda: tf.reduce_sum(tf.gather(summed()[0], [0]), 1), "in no bag"),
        (lambda: (lambda rows, total: [tf.shape(rows), total])(*summed()), "another fetch"),
    ],
)
def test_what_is_left_has_a_reason(build, reason):
    with model(1) as graph:
        fetches = build()
    (done,) = optimize_graph(graph, [fetches], overrides=ALONE).report.passes
    assert not done.rewrites and reason in done.skipped[0].reason
