"""Variables that a loop only reads."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf

import graphopt
from tests.harness import model, ps, v1


def hoisted(both):
    return [each.detail for each in both.rewrites("hoist_reads") if each.kind == "hoisted read"]


def recur(step, start, goes_on=lambda turn, _: turn < 5):
    return tf.while_loop(goes_on, lambda turn, x: (turn + 1, step(x)), [0, start])[1]


@pytest.mark.parametrize("grappler", [True, False])
def test_a_recurrent_layer_reads_its_weights_once(compare, grappler):
    with model(2) as graph:
        x, turns = v1.placeholder(tf.float32, [None, 3]), v1.placeholder(tf.int32, [])
        kernel, bias = v1.get_variable("kernel", [3, 3]), v1.get_variable("bias", [3])
        last = recur(lambda h: tf.tanh(h @ kernel + bias), x, lambda turn, _: turn < turns)
        loss = tf.nn.l2_loss(last)
        train = v1.train.MomentumOptimizer(0.1, 0.9).minimize(loss)
    with compare(graph, [train, loss], grappler=grappler) as both:
        for count in (4, 0, 1):
            both.run({x: [[1, 2, 3]], turns: count})
        assert hoisted(both)[0] == "2 variables"
        few, many = (both.transfers({x: [[1, 2, 3]], turns: count}) for count in (1, 9))
        assert not [each for each in many[1] if "/body/" in each.tensor]
        assert len(few[1]) == len(many[1]) < len(many[0])


def written_inside(weight):
    return recur(lambda x: x + weight.assign_add(1.0), 0.0)


def written_on_the_way_in(weight):
    def step(x):
        with tf.control_dependencies([x]):
            return x + weight.read_value()

    return recur(step, weight.assign_add(1.0) * 2)


def waited_for(weight):
    return recur(lambda x: x + weight + 2, 0.0, lambda _, x: x < 9)


@pytest.mark.parametrize("form", [written_inside, written_on_the_way_in, waited_for])
def test_a_read_that_could_see_a_change_stays_in_its_loop(compare, form):
    with model(1) as graph:
        result = tf.identity(form(v1.get_variable("weight", initializer=1.0)))
    with compare(graph, [result]) as both:
        assert not hoisted(both)
        if form is not written_inside:  # whose iterations overlap
            both.run()


def test_a_write_in_a_switch_case_keeps_the_read_in_its_loop(compare):
    with model(1) as graph:
        weight = v1.get_variable("weight", initializer=1.0)
        with ps():
            alias = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="weight")

        def write():
            with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=alias, value=5.0)]):
                return tf.constant(0.0)

        def step(x):
            with tf.control_dependencies([tf.switch_case(tf.cast(x, tf.int32), [write] * 3)]):
                return x + weight.read_value()

        result = tf.identity(recur(step, 0.0))
    with compare(graph, [result]) as both:
        both.run()


def test_a_read_waits_for_the_token_that_starts_its_loop(compare):
    with model(1) as graph:
        weight, tokens = v1.get_variable("weight", initializer=1.0), v1.FIFOQueue(1, tf.int32, [[]])
        turns = tokens.dequeue()
        result = tf.identity(recur(lambda x: x + weight, 0.0, lambda turn, _: turn < turns))
        with tf.control_dependencies([weight.assign(2.0)]):
            release = tokens.enqueue(3)
    with compare(graph, [result]) as both, ThreadPoolExecutor(1) as pool:
        assert hoisted(both)
        for session in (both.stock, both.optimized):
            waiting = pool.submit(session.run, result.name)
            time.sleep(0.3)  # an early read would be over by now
            session.run(release.name)
            assert waiting.result() == 6


def test_a_variable_that_the_loop_only_carries_is_not_read(compare):
    with model(1) as graph:
        unset = v1.Variable(1.0, collections=[])
        loop = tf.while_loop(lambda x, _: x < 3, lambda x, h: (x + 1, h), [0, unset.handle])
        result = tf.identity(loop[0])
    with compare(graph, [result]) as both:
        both.run()


def test_a_variable_that_is_used_on_its_own_task_stays_there(compare):
    with model(1) as graph:
        kernel = v1.get_variable("kernel", [64, 64])

        def step(x):
            with ps():
                return x @ kernel

        result = tf.identity(recur(step, tf.ones([1, 64])))
    with compare(graph, [result]) as both:
        assert not hoisted(both)


def identities(function):
    return [node for node in function.node_def if node.op == "Identity"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda function: function.signature.input_arg.pop(),
        lambda function: function.signature.output_arg.pop(),
        lambda function: function.node_def[0].input.append(""),
        lambda function: [node.ClearField("input") for node in identities(function)],
        lambda function: [node.ClearField("attr") for node in identities(function)],
    ],
)
@pytest.mark.parametrize("which", ["body", "cond"])
def test_a_damaged_function_is_refused_or_left_to_tensorflow(which, damage):
    with model(1) as graph:
        weight = v1.get_variable("weight", initializer=1.0)
        result = tf.identity(recur(lambda x: x + weight, 0.0))
    graph_def = graph.as_graph_def()
    damage(next(each for each in graph_def.library.function if which in each.signature.name))
    with contextlib.suppress(graphopt.GraphOptError):
        graphopt.optimize_graph(graph_def, [result])
