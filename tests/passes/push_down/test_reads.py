import keras
import numpy as np
import pytest
import tensorflow as tf

from graphopt import optimize_graph
from tests.harness import WORKER, model, ps, v1

ALONE = ["pipeline=[push_down]"]
ROWS, WIDTH = 2000, 8
TABLE_BYTES = ROWS * WIDTH * 4


def table(resource=True, rows=ROWS):
    return v1.get_variable("table", [rows, WIDTH], use_resource=resource)


def largest(transfers):
    return max(transfer.bytes for transfer in transfers)


def gathers(both):
    return [done.detail for done in both.rewrites("push_down") if done.kind == "gather on the ps"]


def ops_of(both):
    return {node.op for node in both.nodes.values()}


@pytest.mark.parametrize("overrides", [ALONE, []])
@pytest.mark.parametrize("optimizer", ["GradientDescent", "Adagrad", "Adam"])
def test_a_keras_embedding_stays_on_its_ps(compare, optimizer, overrides):
    with model(2) as graph:
        keras.utils.set_random_seed(0)
        ids = v1.placeholder(tf.int32, [None, 3])
        loss = tf.nn.l2_loss(keras.layers.Embedding(ROWS, WIDTH)(ids))
        train = getattr(v1.train, f"{optimizer}Optimizer")(0.1).minimize(loss)
    with compare(graph, [train, loss], overrides) as both:
        for batch in ([[1, 1, -1], [5, 1999, 1]], np.zeros((0, 3))):
            both.run({ids: batch})
        before, after = both.transfers({ids: [[1, 2, 3]]})
        assert largest(before) >= TABLE_BYTES and largest(after) < 1000
        assert "ResourceGather" in ops_of(both)
        both.fails(tf.errors.InvalidArgumentError, {ids: [[1, 2, ROWS]]})


@pytest.mark.parametrize("resource", [True, False])
@pytest.mark.parametrize(
    "pick",
    [
        lambda value, ids: tf.raw_ops.GatherV2(params=value, indices=ids, axis=0),
        lambda value, ids: tf.raw_ops.GatherV2(params=value, indices=ids % WIDTH, axis=1)[:2],
        lambda value, ids: tf.raw_ops.GatherNd(params=value, indices=ids[:, None]),
        lambda value, ids: tf.sparse.segment_mean(value, ids, [0, 2]),
    ],
)
def test_each_kind_of_gather_and_shape_moves(compare, resource, pick):
    with model(1) as graph:
        ids = v1.placeholder(tf.int64, [2])
        value = tf.identity(tf.convert_to_tensor(table(resource)))
        fetches = [pick(value, ids), tf.raw_ops.Shape(input=value), tf.raw_ops.Size(input=value)]
    with compare(graph, fetches, ALONE, grappler=False) as both:
        both.run({ids: [7, 1999]})
        before, after = both.transfers({ids: [7, 1999]})
        assert largest(before) >= TABLE_BYTES > 2 * largest(after)


def test_a_write_after_the_read_is_not_seen(compare):
    with model(1) as graph:
        weights = table()
        value = weights.read_value()
        with tf.control_dependencies([value]):
            write = weights.assign_add(tf.ones([ROWS, WIDTH]), read_value=False)
        with tf.control_dependencies([write]):
            rows = tf.gather(value, tf.identity([3, 4]))
    with compare(graph, rows, ALONE) as both:
        both.run()
        both.run()
        assert gathers(both) == ["from its read"]


def test_a_write_before_the_read_is_seen(compare):
    with model(1) as graph:
        weights = table()
        with tf.control_dependencies(
            [weights.assign_add(tf.ones([ROWS, WIDTH]), read_value=False)]
        ):
            value = weights.read_value()
        rows = tf.gather(value, [3, 4])
    with compare(graph, rows, ALONE) as both:
        both.run()
        both.run()
        assert gathers(both) == ["from the variable"]


def test_a_ref_variable_written_between_two_gathers_is_left(compare):
    with model(1) as graph:
        weights = table(resource=False)
        first = tf.raw_ops.GatherV2(params=weights.value(), indices=[1], axis=0)
        with tf.control_dependencies([v1.scatter_add(weights, [2], first)]):
            second = tf.raw_ops.GatherV2(params=weights.value(), indices=[2], axis=0)
    with compare(graph, second, ALONE) as both:
        both.run()
        assert "a write to the ref variable" in both.reasons()


def test_the_replaced_read_cannot_be_fed_unless_declared(compare):
    with model(1) as graph:
        value = table().read_value()
        rows = tf.gather(value, [3])
    feed = {value.name: np.ones((ROWS, WIDTH))}
    with compare(graph, rows, ALONE) as both, pytest.raises(TypeError, match="does not exist"):
        both.optimized.run(rows.name, feed)
    with compare(graph, rows, ALONE, feeds=[value]) as both:
        assert both.run(feed).sum() == WIDTH


def test_more_ids_than_rows_are_sent_once_each(compare):
    with model(1) as graph:
        ids = v1.placeholder(tf.int64, [None, 500])
        rows = tf.gather(table(rows=4000).read_value(), ids)
    feed = {ids: np.arange(20 * 500).reshape(20, 500) % 10}
    with compare(graph, rows, ALONE) as both:
        both.run(feed)
        assert largest(both.transfers(feed)[1]) < 1000


def test_a_gather_in_a_loop_moves(compare, v1_control_flow):
    with model(1) as graph:
        weights = table()

        def body(step, total):
            return step + 1, total + tf.gather(weights.read_value(), step)

        _, total = tf.while_loop(lambda step, _: step < 3, body, [0, tf.zeros([WIDTH])])
    with compare(graph, total, ALONE, grappler=False) as both:
        both.run()
        assert "ResourceGather" in ops_of(both)


@pytest.mark.parametrize(
    ("rows", "device", "use", "reason"),
    [
        (4, WORKER, lambda value: [], "smaller than the rows taken"),
        (
            ROWS,
            WORKER,
            lambda value: value @ tf.ones([WIDTH, 1]),
            "needs the whole table there anyway",
        ),
    ],
)
def test_a_gather_that_gains_nothing_or_would_change_is_left(rows, device, use, reason):
    with model() as graph:
        with ps():
            value = table(rows=rows).read_value()
        with v1.device(device):
            step = tf.group(tf.gather(value, v1.placeholder(tf.int32, [None])), use(value))
    (done,) = optimize_graph(graph, [step], overrides=ALONE).report.passes
    assert not done.rewrites and reason in done.skipped[0].reason


def test_a_write_inside_a_branch_does_not_overtake_the_gather(compare):
    with model(1) as graph:
        params, taken = table(), v1.placeholder(tf.bool, [])
        ids, delay = v1.placeholder(tf.int32, [2]), v1.placeholder(tf.float32, [500, 500])
        with ps():
            read = tf.raw_ops.ReadVariableOp(resource=params.handle, dtype=tf.float32)
        rows = tf.gather(read, ids + tf.cast(tf.reduce_sum(delay @ delay), tf.int32))

        def overwrite():
            with tf.control_dependencies([params.assign(tf.zeros([ROWS, WIDTH]))]):
                return rows * 2

        with tf.control_dependencies([read]):
            result = tf.cond(taken, overwrite, lambda: rows)
    with compare(graph, result, ALONE) as both:
        assert both.run({ids: [1, 2], taken: True, delay: np.zeros([500, 500])}).any()


def test_a_gather_from_a_computed_table_moves_to_it(compare):
    with model(1) as graph:
        ids, params = v1.placeholder(tf.int32, [2]), table(rows=10 * ROWS)
        with ps():
            roots = tf.sqrt(tf.abs(params))
        rows = tf.gather(roots, ids)
    with compare(graph, rows, ALONE) as both:
        both.run({ids: [1, 7]})
        both.fails(tf.errors.InvalidArgumentError, {ids: [1, -1]})
        assert largest(both.transfers({ids: [1, 7]})[1]) == 2 * WIDTH * 4
