"""Calls, loops and branches inside graphs that run in sessions."""

import numpy as np
import pytest
import tensorflow as tf

import graphopt
from graphopt.cluster.staging import seed_random_ops
from tests.harness import WORKER, model, v1

X = np.arange(4, dtype=np.float32)


def weights(count=6):
    return [v1.get_variable(f"w{n}", [4], use_resource=True) for n in range(count)]


def descend(variables, x):
    total = tf.add_n([w * x for w in variables])
    updates = [
        w.assign_sub(0.01 * n * tf.tanh(total), read_value=False) for n, w in enumerate(variables)
    ]
    with tf.control_dependencies(updates):
        return tf.reduce_sum(total)


def call(variables, x):
    return tf.function(lambda: descend(variables, x))()


def loop(variables, x):
    def body(count, total):
        with tf.control_dependencies([total]):  # a graph's iterations would overlap
            return count + 1, total + descend(variables, x)

    return tf.while_loop(lambda count, _: count < 3, body, [0, 0.0])[1]


def branch(variables, x):
    return tf.cond(x[1] > 0, lambda: descend(variables, x), lambda: 1.0)


@pytest.mark.parametrize("form", [call, loop, branch])
def test_they_give_the_same_with_fewer_transfers(compare, form):
    with model(2) as graph:
        x = v1.placeholder(tf.float32, [4])
        result = form(weights(), x)
    with compare(graph, [result]) as both:
        for value in (X, -X, X):
            both.run({x: value})
        before, after = both.transfers({x: X})
    assert len(after) < len(before)
    again = graphopt.optimize_graph(graph, [result])
    assert again.graph_def == both.result.graph_def
    assert graphopt.optimize_graph(again.meta_graph_def, [result]).graph_def.node


def test_an_inlined_call_keeps_its_name_its_effects_and_its_place_in_line(compare):
    with model(2) as graph:
        variables, x = weights(), v1.placeholder(tf.float32, [4])
        with tf.control_dependencies([variables[0].assign(x)]):
            first = tf.function(lambda: (descend(variables, x), tf.constant(1.0)))()
        with tf.control_dependencies([first[0].op]):
            second = call(variables, 2 * x)
        shifted = first[0] + 1
    with compare(graph, [second]) as both:
        assert len(both.rewrites("inline_calls")) == 2
        for fetch in (second, first[1], first[0].op):
            both.run({x: X}, [fetch])
        assert both.run({first[0]: 5.0}, [shifted]) == [6.0]


def test_a_call_in_an_untaken_branch_of_a_switch_stays_dead(compare, v1_control_flow):
    with model(2) as graph:
        x, total = v1.placeholder(tf.float32, [4]), tf.add_n(weights())
        fail = tf.function(lambda: tf.debugging.check_numerics(tf.constant(np.inf), "it ran"))
        # After the reads: if a call fails while they are in flight, stock TensorFlow too
        # reports Cancelled some of the time.
        result = tf.cond(x[1] + 0 * total[0] > 0, fail, lambda: 1.0)
    with compare(graph, [result]) as both:
        assert both.run({x: -X}) == [1.0]
        both.fails(tf.errors.InvalidArgumentError, {x: X})


def test_a_loop_may_change_the_shape_of_what_it_carries(compare):
    with model(2) as graph:
        tables = [v1.get_variable(f"t{n}", [9, 2], use_resource=True) for n in range(6)]

        def body(ids, total):
            rows = [tf.gather(table, ids + n) for n, table in enumerate(tables)]
            return tf.concat([ids, [1]], 0), total + tf.reduce_sum(tf.add_n(rows))

        shapes = [tf.TensorShape([None]), tf.TensorShape([])]
        start = [tf.constant([0]), 0.0]
        _, result = tf.while_loop(lambda ids, _: tf.size(ids) < 4, body, start, shapes)
    with compare(graph, [result]) as both:
        both.run()
        assert both.report.changed


def test_a_graph_that_cannot_be_improved_comes_out_unchanged():
    with tf.Graph().as_default() as graph, v1.device(WORKER):
        variables, x = weights(), v1.placeholder(tf.float32, [4])
        results = [form(variables, x) for form in (call, loop, branch)]
    words = ["passes.fuse_updates.enabled=false"]  # it gains on one host too
    result = graphopt.optimize_graph(graph.as_graph_def(), results, overrides=words)
    assert not result.report.changed
    assert result.graph_def == graph.as_graph_def()


def test_an_xla_call_is_left_whole():
    with model(2) as graph:
        total = tf.add_n(weights())
        result = tf.function(lambda x: x * 2, jit_compile=True)(total)
    optimized = graphopt.optimize_graph(graph.as_graph_def(), [result])
    assert optimized.report.changed
    assert optimized.graph_def.library == graph.as_graph_def().library
    assert "XLA" in optimized.report.why_left()[result.op.name].reason


def test_the_runner_seeds_a_random_op_alike_whether_inlined_or_not():
    with model(2) as graph:
        graph.seed, variables = None, weights()
        result = tf.function(lambda: descend(variables, tf.random.uniform([4], name="noise")))()
    stock = graph.as_graph_def()
    optimized = graphopt.optimize_graph(stock, [result]).graph_def
    seeds = []
    for graph_def, nodes in (
        (stock, stock.library.function[0].node_def),
        (optimized, optimized.node),
    ):
        seed_random_ops(graph_def)
        seeds += [n.attr["seed2"].i for n in nodes if n.name.endswith("noise/RandomUniform")]
    assert seeds[0] == seeds[1] != 0


def test_feeding_an_argument_of_an_inlined_call_cuts_off_the_write_before_it(compare):
    with model(2) as graph:
        variables, x = weights(), v1.placeholder(tf.float32, [4])
        with tf.control_dependencies([variables[0].assign_add(x)]):
            argument = 2 * x
        result = tf.function(descend)(variables, argument)
    with compare(graph, [result], grappler=False) as both:
        assert both.rewrites("inline_calls")
        both.run({x: X, argument: -X})
