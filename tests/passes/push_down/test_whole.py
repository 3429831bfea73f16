"""Work on whole variables: penalties, norms, decay, averages and clipping."""

import numpy as np
import pytest
import tensorflow as tf

from graphopt import optimize_graph
from tests.harness import WORKER, model, ps, v1

ALONE = ["pipeline=[push_down]"]
ROWS, WIDTH = 8000, 16
TABLE_BYTES = ROWS * WIDTH * 4
IDS = [[1, 7, 1, 7999], [], [5]]

PENALTIES = {
    "l2": tf.nn.l2_loss,
    "squares": lambda table: tf.reduce_sum(tf.square(table)),
    "l1": lambda table: tf.reduce_mean(tf.abs(table)),
    "norm": tf.norm,
}


def table(name="table", resource=True, parts=1):
    partitioner = v1.fixed_size_partitioner(parts) if parts > 1 else None
    return v1.get_variable(name, [ROWS, WIDTH], use_resource=resource, partitioner=partitioner)


def penalized(tables, penalty=tf.nn.l2_loss):
    ids = v1.placeholder(tf.int64, [None])
    rows = [v1.nn.embedding_lookup(each, ids) for each in tables]
    loss = tf.reduce_sum(tf.sin(tf.add_n(rows) + 1))
    return ids, loss + 0.01 * tf.add_n([penalty(tf.convert_to_tensor(each)) for each in tables])


def assert_only_rows_cross(both, feed=None):
    before, after = (sum(each.bytes for each in made) for made in both.transfers(feed))
    assert before >= TABLE_BYTES and after < 4000


def kinds(both):
    return {done.kind for each in both.report.passes for done in each.rewrites}


@pytest.mark.parametrize(
    ("penalty", "optimizer", "resource", "parts", "overrides"),
    [
        ("l2", "Adagrad", True, 1, ALONE),
        ("l2", "Adam", False, 1, []),
        ("squares", "Momentum", True, 1, []),
        ("l1", "GradientDescent", False, 1, ALONE),
        ("norm", "Adagrad", True, 1, []),
        ("l2", "Adagrad", True, 3, []),
        ("squares", "Adagrad", False, 2, []),
        ("l1", "GradientDescent", True, 3, ALONE),
    ],
)
def test_a_penalty_and_its_gradient_stay_beside_the_table(
    compare, penalty, optimizer, resource, parts, overrides
):
    with model(2) as graph:
        ids, loss = penalized([table(name, resource, parts) for name in "ab"], PENALTIES[penalty])
        rate = (0.1, 0.9) if optimizer == "Momentum" else (0.1,)
        train = getattr(v1.train, f"{optimizer}Optimizer")(*rate).minimize(loss)
    with compare(graph, [train, loss], overrides) as both:
        for batch in IDS:
            both.run({ids: batch})
        assert ("work by parts" in kinds(both)) == (parts > 1), both.reasons()
        assert_only_rows_cross(both, {ids: IDS[0]})
        assert "whole table" not in both.reasons()
        both.fails(tf.errors.InvalidArgumentError, {ids: [-1]})


def test_the_gradients_of_repeated_ids_cross_once(compare):
    with model(2) as graph:
        ids, loss = penalized([table("a"), table("b")])
        train = v1.train.GradientDescentOptimizer(1e-4).minimize(loss)
    with compare(graph, [train, loss]) as both:
        assert_only_rows_cross(both, {ids: [3, 4] * 500})
        both.assert_same_state()


def test_a_sum_of_rows_that_were_not_looked_up_still_ignores_negative_ids(compare):
    with model(1) as graph:
        ids, weights = v1.placeholder(tf.int64, [None]), table()
        dense = tf.math.unsorted_segment_sum(tf.ones([tf.size(ids), WIDTH]), ids, ROWS)
        step = weights.assign_sub(0.1 * weights + dense, read_value=False)
    with compare(graph, step) as both:
        both.run({ids: [-1, 2, 2]})
        assert_only_rows_cross(both, {ids: [-1, 2, 2]})


@pytest.mark.parametrize(
    "clip",
    [
        lambda gradients: [tf.clip_by_norm(each, 0.5) for each in gradients],
        lambda gradients: tf.clip_by_global_norm(gradients, 0.5)[0],
        lambda gradients: [tf.clip_by_value(each, -0.1, 0.1) for each in gradients],
    ],
)
def test_clipping_stays_beside_the_table(compare, clip):
    with model(2) as graph:
        ids, loss = penalized(tables := [table("a"), table("b")])
        pairs = zip(clip(tf.gradients(loss, tables)), tables, strict=True)
        train = v1.train.GradientDescentOptimizer(0.1).apply_gradients(pairs)
    with compare(graph, [train, loss]) as both:
        both.run({ids: IDS[0]})
        assert_only_rows_cross(both, {ids: IDS[0]})


@pytest.mark.parametrize("resource", [True, False])
def test_decay_and_a_moving_average_stay_beside_their_variables(compare, resource):
    with model() as graph:
        with ps(1):
            weights, average = table(resource=resource), table("average", resource)
        rate = v1.placeholder(tf.float32, [])
        averaged = v1.assign(average, 0.9 * average + 0.1 * weights)
        with tf.control_dependencies([averaged]):
            step = tf.group(v1.assign_sub(weights, rate * weights))
    with compare(graph, step) as both:
        both.run({rate: 0.5})
        assert_only_rows_cross(both, {rate: 0.25})


def test_rows_are_picked_beside_a_table_that_is_used_whole(compare):
    with model(1) as graph:
        ids, value = v1.placeholder(tf.int32, [None]), table().read_value()
        fetches = [tf.gather(tf.math.l2_normalize(value, 1), ids) + 1, tf.reduce_max(value) + 1]
    with compare(graph, fetches, ALONE) as both:
        both.run({ids: IDS[0]})
        assert_only_rows_cross(both, {ids: IDS[0]})
        both.fails(tf.errors.InvalidArgumentError, {ids: [ROWS]})


@pytest.mark.parametrize("grappler", [True, False])
@pytest.mark.parametrize("resource", [True, False])
def test_a_late_user_of_a_read_does_not_see_the_write_that_came_between(
    compare, resource, grappler
):
    with model(1) as graph:
        weights = table(resource=resource)
        value = weights.value()
        write = v1.assign_add(weights, tf.abs(value) + 1)
        with tf.control_dependencies([write]):
            total = tf.reduce_max(value * tf.identity(2.0)) + 0.5
    with compare(graph, total, ALONE, grappler=grappler) as both:
        assert both.run() < 1
        assert_only_rows_cross(both)


@pytest.mark.parametrize("loop", [False, True])
def test_the_bodies_of_loops_and_branches(compare, loop):
    with model(2) as graph:
        weights, turns = table(), v1.placeholder(tf.int32, [])

        def decay():
            with tf.control_dependencies([weights.assign_sub(0.1 * weights, read_value=False)]):
                return tf.reduce_max(weights) + 1

        if loop:
            _, size = tf.while_loop(
                lambda turn, _: turn < turns, lambda turn, _: (turn + 1, decay()), [0, 0.0], None, 1
            )
        else:
            size = tf.cond(turns > 0, decay, lambda: 0.0)
    with compare(graph, size) as both:
        both.run({turns: 0})
        both.run({turns: 3})
        assert "work beside its variable" in kinds(both)
        assert max(each.bytes for each in both.report.after.transfers) < 100


def long_chain(value):
    for _ in range(12):
        value = tf.tanh(value)
    return tf.reduce_sum(value)


@pytest.mark.parametrize(
    "use",
    [
        lambda value: tf.reduce_sum(value @ tf.ones([WIDTH, 1])),
        lambda value: tf.reduce_sum(value[None] * v1.placeholder(tf.float32, [64, 1, WIDTH])),
        lambda value: tf.reduce_sum(value * v1.placeholder(tf.float32)),
        lambda value: tf.nn.l2_loss(value) + tf.reduce_sum(value @ tf.ones([WIDTH, 1])),
        long_chain,
    ],
)
def test_a_ps_task_takes_no_work_that_costs_it_more_than_sending(use):
    with model(1) as graph:
        result = use(table().read_value()) + 1
    assert not optimize_graph(graph, [result], overrides=ALONE).report.changed


def test_a_small_saving_does_not_pay_for_a_round_trip():
    with model(2) as graph:
        value = v1.get_variable("small", [2000, WIDTH]).read_value()
        result = tf.reduce_max(value * tf.sin(tf.nn.l2_loss(value))) + 1
    report = optimize_graph(graph, [result], overrides=ALONE).report
    assert not report.changed and "round trip" in report.passes[-1].skipped[0].reason


def test_a_fed_value_is_not_passed_by(compare):
    with model(2) as graph, v1.device(WORKER):
        joined = tf.convert_to_tensor(table(parts=2))
        penalty = tf.nn.l2_loss(joined) + 1
    with compare(graph, penalty, feeds=[joined]) as both:
        assert both.run({joined: np.ones((ROWS, WIDTH))}) == ROWS * WIDTH / 2 + 1


def test_a_ref_that_is_read_after_a_write_has_the_new_value(compare):
    with model(1) as graph:
        weights = table(resource=False)
        halved = tf.group(weights.assign_sub(weights.read_value() / 2))
        with tf.control_dependencies([halved]):
            size = tf.reduce_max(tf.square(weights.read_value()))
    with compare(graph, [size]) as both:
        both.run()
        assert "work beside its variable" in kinds(both), both.reasons()


def test_a_split_table_is_averaged_over_one_axis(compare):
    with model(2) as graph:
        mean = tf.reduce_mean(tf.square(tf.convert_to_tensor(table(parts=2))), 0)
        total = tf.reduce_sum(mean)
    with compare(graph, [total]) as both:
        both.run()
        assert "work by parts" in kinds(both), both.reasons()
