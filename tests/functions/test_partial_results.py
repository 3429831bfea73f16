"""A session may compute one result of a branch or a loop without the others."""

import numpy as np
import pytest
import tensorflow as tf

from tests.harness import model, ps, v1

X = np.arange(4, dtype=np.float32)


def vector():
    return v1.placeholder(tf.float32, [4])


def variable(name):
    return v1.get_variable(name, [4], use_resource=True)


def after_a_write(name, x):
    with tf.init_scope():
        counter = variable(name)
    with tf.control_dependencies([counter.assign_add(tf.ones([4]), read_value=False)]):
        return x + 1


def on_ps(*values):
    with ps():
        sent = [tf.sin(value) for value in values]
    return [2 * value for value in sent]


def something_to_pack(x):
    """A graph with no rewrite comes back as it was, with its calls."""
    return tf.add_n(on_ps(x + 5, x + 6))


def branch(step, x, *values):
    return tf.cond(x[1] > 0, lambda: step(*values), lambda: list(values))


def case(step, x, *values):
    return tf.switch_case(tf.cast(x[1], tf.int32), [lambda: list(values), lambda: step(*values)])


def loop(step, x, *values):
    def body(turn, *carried):
        return turn + 1, *step(*carried)

    return tf.while_loop(lambda turn, *_: turn < 2, body, [0, *values], parallel_iterations=1)[1:]


def nested(step, x, *values):
    return loop(lambda *carried: branch(step, x, *carried), x, *values)


FORMS = [branch, case, loop, nested]


def adding(form, make, x):
    """Two results, each of which adds its own one of the values that `make` gives."""
    return form(lambda *carried: list(map(tf.add, carried, make(), strict=False)), x, x, x)


def assert_runs_alone(compare, graph, x, quiet, total):
    """Fetching `quiet`, which is not declared, leaves the variables as stock does."""
    with compare(graph, [total], grappler=False) as both:
        both.run({x: X})
        both.run({x: X}, [quiet])


@pytest.mark.parametrize("grappler", [False, True])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("form", [branch, loop])
def test_one_result_needs_only_its_own_feeds(compare, form, inside, grappler):
    with model(1) as graph:
        x, label = vector(), vector()
        sent = on_ps(x, 2 * x, label) if not inside else None

        def make():
            first, second, third = sent or on_ps(x, 2 * x, label)
            return [first + second, third]

        score, loss = map(tf.identity, adding(form, make, x))
    with compare(graph, [score, loss], grappler=grappler) as both:
        both.run({x: X}, [score])
        both.run({x: X, label: -X})
        assert both.report.changed


@pytest.mark.parametrize("form", [branch, loop])
def test_one_result_runs_only_its_own_writes(compare, form):
    with model(1) as graph:
        x = vector()
        results = adding(form, lambda: on_ps(x + 2, after_a_write("counter", x)), x)
        quiet, writing = on_ps(*results)
        total = quiet + writing
    assert_runs_alone(compare, graph, x, quiet, total)


@pytest.mark.parametrize("form", FORMS)
def test_a_pack_inside_does_not_run_the_write_before_another_argument(compare, form):
    with model(1) as graph:
        x = vector()
        quiet, *others = form(on_ps, x, x + 2, x + 3, after_a_write("counter", x))
        total = tf.add_n([quiet, *others])
    with compare(graph, [total], grappler=False) as both:
        both.run({x: X})
        both.run({x: X}, [quiet])
        assert both.rewrites("fuse_transfers")


def test_a_pack_does_not_run_the_write_of_an_earlier_turn(compare):
    def step(first, second):
        first, second = on_ps(first, second)
        return first, after_a_write("counter", second)

    with model(1) as graph:
        x = vector()
        quiet, writing = loop(step, x, x + 2, x + 3)
        total = quiet + writing
    assert_runs_alone(compare, graph, x, quiet, total)


def test_a_second_branch_keeps_the_writes_of_the_first_apart(compare):
    with model(1) as graph:
        x = vector()
        written = branch(lambda a, b: [after_a_write("a", a), after_a_write("b", b)], x, x, 2 * x)
        written = written[0].op.inputs[0].op.outputs[:2]  # past tf.cond's Identities
        first, second = on_ps(*branch(lambda a, b: [a + 1, b + 1], x, *written))
        total = first + second
    assert_runs_alone(compare, graph, x, first, total)


@pytest.mark.parametrize("form", FORMS)
def test_a_call_inside_writes_only_for_the_results_that_use_it(compare, form):
    with model(1) as graph:
        x, label, counter = vector(), vector(), variable("counter")

        @tf.function
        def count(given):
            return counter.assign_add(given) + 0

        score, loss = form(lambda a, b: [something_to_pack(a), count(b)], x, x, label)
    with compare(graph, [score, loss], grappler=False) as both:
        both.run({x: X}, [score])
        both.run({x: X, label: X})
        assert "inlined call" in {done.kind for done in both.rewrites("inline_calls")}


@pytest.mark.parametrize("form", FORMS)
def test_a_call_inside_runs_the_write_before_an_argument_of_its_other_result(compare, form):
    def step(value):
        first, _ = tf.function(lambda a, b: (a + 1, b + 1))(value, after_a_write("counter", value))
        return [something_to_pack(first)]

    with model(1) as graph:
        x = vector()
        result = form(step, x, x)
    with compare(graph, result, grappler=False) as both:
        both.run({x: X})
        assert both.report.changed


@pytest.mark.parametrize("form", FORMS)
def test_a_call_runs_the_write_before_an_argument_that_only_an_unused_result_takes(compare, form):
    with model(1) as graph:
        x = vector()
        first = tf.function(lambda a, b: form(lambda c, d: [c + 1, d + 1], a, a, b)[0])
        result = something_to_pack(first(x, after_a_write("counter", x)))
    with compare(graph, [result], grappler=False) as both:
        both.run({x: X})
        assert both.rewrites("inline_calls")


def test_a_read_before_a_loop_does_not_wait_for_the_input_of_another_result(compare):
    with model(1) as graph:
        x, label, weight = vector(), vector(), variable("weight")
        slow = tf.ensure_shape(tf.queue.FIFOQueue(1, tf.float32).size(), [])
        start = label + tf.cast(slow, tf.float32)
        score, loss = loop(lambda a, b: [a * weight, b + 1], x, x, start)
    with compare(graph, [score, loss], grappler=False) as both:
        both.run({x: X}, [score])
        both.run({x: X, label: X})


def test_an_argument_that_a_branch_ignores_needs_no_feed(compare):
    with model(1) as graph:
        x = vector()
        with ps():
            used, ignored = tf.sin(x), tf.sin(vector())
        result = tf.cond(x[1] > 0, lambda: [ignored + 1, used + 1][1], lambda: x)
        total = result + something_to_pack(x)
    with compare(graph, [total], grappler=False) as both:
        both.run({x: X})


def test_lookups_by_two_results_of_a_branch_keep_their_own_writes(compare):
    with model(1) as graph:
        x = vector()

        def ids(second):
            return [tf.cast(x, tf.int32), tf.cast(second, tf.int32)]

        results = tf.cond(x[1] > 0, lambda: ids(after_a_write("counter", x)), lambda: ids(x))
        direct = [result.op.inputs[0] for result in results]
        tables = [v1.get_variable(f"t{n}", [90, 4], use_resource=True) for n in range(2)]
        quiet, writing = (2 * tf.gather(*pair) for pair in zip(tables, direct, strict=True))
        total = quiet + writing
    assert_runs_alone(compare, graph, x, quiet, total)
