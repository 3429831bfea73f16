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
        made = both.transfers({x: [[1, 2, 3]], turns: 9})
        assert [any("/body/" in each.tensor for each in own) for own in made] == [True, False]


def weight(name="weight"):
    return v1.get_variable(name, initializer=[1.0, 1.0])


def only_read(weight):
    return recur(lambda x: x * weight, tf.ones([2]))


def written_inside(weight):
    return recur(lambda x: x * weight.assign_add([1.0, 1.0]), tf.ones([2]))


def written_on_the_way_in(weight):
    def step(x):
        with tf.control_dependencies([x]):
            return x * weight.read_value()

    return recur(step, weight.assign_add([1.0, 1.0]) * 2)


def written_in_a_branch(weight):
    with ps():
        alias = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[2], shared_name=weight.op.name)

    def write():
        with tf.control_dependencies(
            [tf.raw_ops.AssignVariableOp(resource=alias, value=[5.0] * 2)]
        ):
            return tf.constant(0.0)

    def step(x):
        with tf.control_dependencies([tf.switch_case(tf.cast(x[0], tf.int32), [write] * 3)]):
            return x * weight.read_value()

    return recur(step, tf.ones([2]))


def waited_for(weight):
    return recur(lambda x: x * weight + 2, tf.ones([2]), lambda _, x: x[0] < 9)


def only_carried(weight):
    return tf.while_loop(lambda x, _: x < 3, lambda x, h: (x + 1, h), [0, weight.handle])[0]


def used_on_its_own_task(weight):
    def step(x):
        with ps():
            return x * weight

    return recur(step, tf.ones([2]))


@pytest.mark.parametrize(
    "form",
    [
        written_inside,
        written_on_the_way_in,
        written_in_a_branch,
        waited_for,
        only_carried,
        used_on_its_own_task,
    ],
)
def test_a_read_stays_in_its_loop(compare, form):
    with model(1) as graph:
        results = [tf.identity(only_read(weight("other"))), tf.identity(form(weight()))]
    with compare(graph, results) as both:
        assert hoisted(both) == ["1 variables"]  # of the other loop
        if form is not written_inside:  # whose iterations overlap
            both.run()


@pytest.mark.parametrize(
    ("start", "watch"),
    [
        (False, lambda flag: tf.cast(flag, tf.float32)),
        (0, lambda count: tf.cast(count, tf.float32)),
        (0.0, lambda count: count * 2),
        ([0.0], lambda count: count[0] * 100),
        ([0.0, 0.0], lambda counts: tf.reduce_max(counts * 2)),
        ([0.0, 0.0], tf.reduce_max),
        ([0.0, 0.0], lambda flags: stop_unless(tf.reduce_max(flags * 2) < 1)),
    ],
)
def test_a_loop_sees_what_another_worker_writes(compare, start, watch):
    """It does, as long as it reads that variable in every turn."""
    with model(1) as graph:
        watched, kernel = v1.Variable(start), weight()

        def turn(count, x, _):
            with tf.control_dependencies([x]):
                return count + 1, x * kernel, watch(watched.read_value())

        start = [0, tf.ones([2]), 0.0]
        results = tf.identity_n(tf.while_loop(lambda n, *_: n < 3, turn, start)[1:])
    with compare(graph, results) as both:
        assert hoisted(both) == ["1 variables"]
        options = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE)
        both.optimized.run(both.fetches, options=options, run_metadata=(ran := v1.RunMetadata()))
        timed = [node for device in ran.step_stats.dev_stats for node in device.node_stats]
        assert sum("ReadVariableOp(" in node.timeline_label for node in timed) == 3 + 1


def stop_unless(goes_on):
    with tf.control_dependencies([tf.raw_ops.Assert(condition=goes_on, data=["stopped"])]):
        return tf.constant(0.0)


@pytest.mark.parametrize("grappler", [True, False])
def test_a_loop_with_no_turn_needs_no_value(compare, grappler):
    with model(1) as graph:
        turns, unset = v1.placeholder(tf.int32, []), v1.Variable(tf.eye(2), collections=[])
        result = tf.identity(recur(lambda x: x @ unset, tf.ones([1, 2]), lambda n, _: n < turns))
    with compare(graph, [result], grappler=grappler) as both:
        assert hoisted(both)
        both.run({turns: 0})
        both.fails(tf.errors.FailedPreconditionError, {turns: 1})


def test_a_sequence_of_fixed_length_needs_no_guard(compare):
    with model(1) as graph:
        result = tf.identity(only_read(weight()))
    with compare(graph, [result]) as both:
        assert hoisted(both)
        assert "Switch" not in {node.op for node in both.nodes.values()}


@pytest.mark.parametrize("shape", [tf.TensorShape(None), [None]])
def test_a_variable_of_unknown_shape(compare, shape):
    with model(1) as graph:
        unknown, known = v1.Variable([2.0, 3.0], shape=shape), weight()
        result = tf.identity(recur(lambda x: x * known * tf.reduce_sum(unknown), tf.ones([2])))
    with compare(graph, [result]) as both:
        assert hoisted(both) == ["1 variables"]
        both.run()


@pytest.mark.parametrize("counts_turns", [True, False])
def test_a_read_waits_for_the_token_that_starts_its_loop(compare, counts_turns):
    with model(1) as graph:
        kernel, tokens = weight(), v1.FIFOQueue(1, tf.float32, [[2]])
        token = tokens.dequeue()
        turns = tf.cast(token[0], tf.int32) * 5 if counts_turns else 5

        def step(x):
            with tf.control_dependencies([x]):
                return x * kernel.read_value()

        result = tf.identity(recur(step, token, lambda turn, _: turn < turns))
        with tf.control_dependencies([kernel.assign([2.0, 2.0])]):
            release = tokens.enqueue([[1.0, 1.0]])
    with compare(graph, [result]) as both, ThreadPoolExecutor(1) as pool:
        assert bool(hoisted(both)) == counts_turns  # else the loop's counter needs no token
        for session in (both.stock, both.optimized):
            waiting = pool.submit(session.run, result.name)
            time.sleep(0.3)  # an early read would be over by now
            session.run(release.name)
            assert waiting.result()[0] == 32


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
        result = tf.identity(only_read(weight()))
    graph_def = graph.as_graph_def()
    damage(next(each for each in graph_def.library.function if which in each.signature.name))
    with contextlib.suppress(graphopt.GraphOptError):
        graphopt.optimize_graph(graph_def, [result])
