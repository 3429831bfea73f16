import numpy as np
import pytest
import tensorflow as tf

import graphopt
from tests.harness import WORKER, model, ps, session_config, v1

ONLY = ["pipeline=[fuse_transfers]"]
GRAPPLER = pytest.mark.parametrize("grappler", [True, False])


def stored(value, task=0, name=None):
    """A value read from a ps task, which Grappler cannot fold."""
    with ps(task):
        return tf.identity(v1.Variable(value, name=name))


def unchanged(tensor):
    """The same value, from an op that runs where it is placed."""
    return tf.raw_ops.SelectV2(condition=tf.size(tensor) >= 0, t=tensor, e=tensor)


def round_trip(tensors):
    """Sends the tensors to a ps task and back."""
    with ps():
        there = [unchanged(tensor) for tensor in tensors]
    back = [unchanged(tensor) for tensor in there]
    with tf.control_dependencies(back):
        return tf.identity_n(back)


def dense_network(layers=6):
    x = v1.placeholder(tf.float32, [None, 4], name="x")
    hidden = x
    for i in range(layers):
        hidden = tf.tanh(hidden @ v1.get_variable(f"w{i}", [4, 4]) + v1.get_variable(f"b{i}", [4]))
    loss = tf.reduce_mean(hidden**2)
    return x, loss, v1.train.AdamOptimizer(0.1).minimize(loss, v1.train.create_global_step())


@pytest.mark.parametrize("resource", [True, False])
def test_training_takes_a_few_transfers(compare, resource):
    with model(2) as graph, v1.variable_scope("", use_resource=resource):
        x, loss, train = dense_network()
    with compare(graph, [loss, train]) as both:
        for step in range(3):
            both.run({x: np.full([step + 1, 4], 0.5)})
        before, after = both.transfers({x: np.ones([2, 4])})
    assert len(before) > 24
    assert len(after) <= 10


@pytest.mark.every(3)
@GRAPPLER
@pytest.mark.parametrize("declared", ["static", "rows", "dims", "rank"])
def test_every_dtype_and_shape_arrives_bit_for_bit(compare, declared, grappler):
    rng = np.random.default_rng(0)
    dtypes = ["uint8", "int16", "float16", "float32", "int64", "float64", "complex64", "bool", "S"]
    values = [
        (rng.normal(size=shape) * 100 + np.zeros(shape)).astype(dtype)
        for dtype in dtypes
        for shape in [(), (), (3,), (5,), (0, 2), (3, 2), (2, 0), (1, 2, 3)]
    ]
    declare = {
        "static": lambda shape: shape,
        "rows": lambda shape: (None, *shape[1:])[: len(shape)],
        "dims": lambda shape: [None] * len(shape),
        "rank": lambda shape: None,
    }[declared]
    with model() as graph:
        inputs = [v1.placeholder(tf.as_dtype(v.dtype), declare(v.shape)) for v in values]
        outputs = round_trip(inputs)
    with compare(graph, outputs, ONLY, grappler=grappler) as both:
        feed = {tensor.name: value for tensor, value in zip(inputs, values, strict=True)}
        for value, result in zip(values, both.optimized.run(both.fetches, feed), strict=True):
            np.testing.assert_array_equal(np.asarray(result, value.dtype), value, strict=True)
        assert len(both.transfers(feed)[1]) == 6  # numbers, booleans and strings, each way


@GRAPPLER
def test_an_untaken_branch_does_not_stop_an_update(compare, v1_control_flow, grappler):
    with model(1) as graph:
        taken, x = v1.placeholder(tf.bool, []), v1.placeholder(tf.float32, [])
        a, b, c, d = (v1.Variable(0.0) for _ in range(4))
        branch = tf.cond(
            taken, lambda: tf.group(a.assign_add(x + 1), b.assign_add(x + 2)), tf.no_op
        )
        train = tf.group(branch, c.assign_add(x + 3), d.assign_add(x + 4))
    with compare(graph, train, grappler=grappler) as both:
        for choice in (False, True, False):
            both.run({taken: choice, x: 1})
        assert len(both.rewrites("fuse_transfers")) >= 2


def test_an_evaluation_needs_no_more_than_before(compare):
    with model(1) as graph:
        x, labels = v1.placeholder(tf.float32, []), v1.placeholder(tf.float32, [])
        counter = v1.Variable(0.0)
        item = v1.data.make_one_shot_iterator(tf.data.Dataset.range(9)).get_next()
        empty_queue = tf.queue.FIFOQueue(1, tf.float32, [[]])
        sources = [x + 1, x + 2, labels + 1, tf.cast(item, tf.float32), empty_queue.dequeue()]
        with ps():
            there = [tf.square(source) for source in sources]
        evaluation = there[0] + there[1]
        train = counter.assign_add(tf.add_n(there))
    with compare(graph, [evaluation, train], ONLY) as both:
        both.run({x: 1}, evaluation)
        assert both.run({}, item) == 0
        assert both.rewrites("fuse_transfers")


def test_an_undeclared_fetch_runs_no_other_effect(compare):
    with model(1) as graph:
        counter = v1.Variable(0.0)
        quiet = tf.square(stored(2.0))
        total = quiet + tf.square(counter.assign_add(1.0)) + stored(3.0)
    with compare(graph, total, ONLY) as both:
        both.run({}, quiet)
        both.run()


@GRAPPLER
def test_packs_stay_inside_their_loop(compare, v1_control_flow, grappler):
    def body(i, total):
        with ps():
            parts = [tf.square(total) * 0.1, tf.fill([i], total), tf.fill([2, i], 1.0)]
        return i + 1, tf.add_n([tf.reduce_sum(part) for part in parts]) * 0.1 + outside

    with model() as graph:
        outside = stored(0.5)
        start = v1.placeholder(tf.float32, [])
        _, total = tf.while_loop(lambda i, _: i < 4, body, [0, start])
        result = total + stored(2.0)
    with compare(graph, result, ONLY, grappler=grappler) as both:
        both.run({start: 1})
        assert any(n.op == "Enter" and "graphopt" in n.name for n in both.nodes.values())


def test_two_packs_do_not_form_a_cycle(compare):
    with model() as graph:
        x = v1.placeholder(tf.float32, [2])
        with ps():
            first_there = tf.exp(x + 0)
        from_ps = tf.sin(stored([1.0, 2.0]))
        with ps():
            second_there = tf.cos(from_ps)
        result = tf.tan(first_there) + second_there
    with compare(graph, result, ONLY) as both:
        both.run({x: [0.1, 0.2]})


def test_a_wrong_shape_hint_moves_no_values(compare):
    with model() as graph:
        inputs = [v1.placeholder(tf.float32, [None]) for _ in range(2)]
        hinted = [tf.square(tensor) for tensor in inputs]
        for tensor in hinted:
            tensor.set_shape([2])
        outputs = round_trip(hinted)
    with compare(graph, outputs, ONLY, grappler=False) as both:
        both.run({inputs[0]: [1], inputs[1]: [2, 3, 4]})
        assert len(both.rewrites("fuse_transfers")) == 2


def test_integers_survive_bfloat16_on_the_wire(four_ps):
    with model() as graph:
        ids, x = v1.placeholder(tf.int32, [None]), v1.placeholder(tf.float32, [None])
        outputs = round_trip([ids, x])
    result = graphopt.optimize_graph(graph, outputs)
    config = session_config()
    config.graph_options.enable_bfloat16_sendrecv = True
    with tf.Graph().as_default():
        tf.import_graph_def(result.graph_def, name="")
        with v1.Session(four_ps.target, config=config) as session:
            assert session.run(outputs[0].name, {ids.name: [123458], x.name: [1]}) == [123458]


def test_what_is_not_a_plain_value_travels_alone(compare):
    with model() as graph:
        with ps():
            ref = v1.Variable(1.0, use_resource=False).assign_add(1.0)
            quantized = tf.bitcast(stored(np.int8(3)), tf.qint8)
        result = tf.square(ref) + tf.cast(tf.bitcast(quantized, tf.int8), tf.float32)
    with compare(graph, result, ONLY) as both:
        both.run()
        assert "qint8 tensors cannot be packed" in both.reasons()
        assert "not a value" in both.reasons()


def test_gradients_taken_before_the_rewrite_survive_it(compare):
    with model() as graph:
        x, ids = v1.placeholder(tf.float32, [3]), v1.placeholder(tf.int64, [2])
        with ps():
            picked = tf.gather(tf.square(x), ids + 0)
        gradient = tf.convert_to_tensor(tf.gradients(tf.exp(picked), x)[0])
    with compare(graph, gradient, ONLY) as both:
        assert both.run({x: [0.1, 0.2, 0.3], ids: [0, 2]})[0] > 0
        assert any(node.op == "Bitcast" for node in both.nodes.values())


@GRAPPLER
def test_a_copied_constant_keeps_its_branch(compare, v1_control_flow, grappler):
    def branch(value):
        constant = tf.constant(value)
        with ps():
            there = tf.square(constant)
        return there + constant

    with model() as graph:
        taken = v1.placeholder(tf.bool, [])
        result = tf.cond(taken, lambda: branch(2.0), lambda: branch(3.0))
    with compare(graph, result, ONLY, grappler=grappler) as both:
        assert [both.run({taken: choice}) for choice in (True, False)] == [6, 12]
        assert both.rewrites("fuse_transfers")


def test_the_feed_of_a_constant_is_never_ignored(compare):
    with model() as graph:
        declared, moved, copied = (tf.constant(2.0, name=name) for name in "abc")
        with ps():
            there = stored(1.0) * declared * moved * copied
        result = there + declared + copied
    with compare(graph, result, ONLY, feeds=[declared]) as both:
        both.run({declared: 5, moved: 7})
        with pytest.raises(TypeError, match="does not exist"):
            both.optimized.run(result.name, {copied.name: 1})


def test_a_random_op_is_drawn_once(compare):
    with model() as graph:
        noise = tf.random.uniform([])
        with ps(0):
            first = noise * stored(1.0)
        with ps(1):
            second = noise * stored(1.0, 1)
        difference = first - second
    with compare(graph, difference, ONLY) as both:
        assert both.run() == 0


def test_slack_lets_an_early_tensor_join_a_later_pack(compare):
    with model() as graph:
        x = v1.placeholder(tf.float32, [])
        with ps():
            answer = tf.square(x + 0)
        result = tf.exp(answer) * stored(3.0)
    with compare(graph, result, ONLY) as both:
        assert len(both.transfers({x: 1})[1]) == 2


def test_an_urgent_tensor_does_not_wait_for_a_slow_one():
    def slow(tensor):
        big = tf.fill([2000, 2000], tensor)
        return tf.reduce_sum(big @ big)

    with model() as graph:
        x = v1.placeholder(tf.float32, [])
        urgent, late = tf.exp(x), slow(x)
        with ps():
            result = slow(urgent) + late
    report = graphopt.optimize_graph(graph, [result], overrides=ONLY).report
    assert {urgent.name, late.name} <= {transfer.tensor for transfer in report.after.transfers}


def test_a_control_edge_rides_on_a_pack(compare):
    with model() as graph:
        x = v1.placeholder(tf.float32, [])
        checked, value = tf.raw_ops.Assert(condition=x > 0, data=[x]), tf.exp(x)
        with ps(), tf.control_dependencies([checked]):
            result = tf.square(value)
        with v1.device(WORKER):
            result = tf.sin(result)
    with compare(graph, result, ONLY, grappler=False) as both:
        both.fails(tf.errors.InvalidArgumentError, {x: -1})
        assert [len(made) for made in both.transfers({x: 1})] == [3, 2]


@pytest.mark.parametrize(
    ("setting", "packs", "reason"),
    [("max_bytes=8", 0, "too large"), ("min_tensors=5", 0, "too few"), ("bucket_bytes=32", 2, "")],
)
def test_thresholds(compare, setting, packs, reason):
    with model() as graph:
        result = tf.add_n([stored(np.full(4, i, "float32")) for i in range(4)])
    with compare(graph, result, [*ONLY, f"passes.fuse_transfers.{setting}"]) as both:
        both.run()
        assert len(both.rewrites("fuse_transfers")) == packs
        assert reason in both.reasons()


@pytest.mark.parametrize("cast", ["bfloat16", "float16"])
def test_cast_rounds_floats_only(compare, cast):
    with model() as graph:
        outputs = tf.identity_n([stored([1.2345678, 2.0]), stored(123458)])
    with compare(graph, outputs, [*ONLY, f"passes.fuse_transfers.cast={cast}"]) as both:
        floats, integer = both.optimized.run(both.fetches)
    assert integer == 123458
    assert 1e-5 < abs(floats[0] - 1.2345678) < 1e-2


def test_the_output_is_reproducible_and_can_be_optimized_again(compare):
    with model(2) as graph:
        x, loss, train = dense_network()
    first, second = (graphopt.optimize_graph(graph, [loss, train]) for _ in range(2))
    assert first.graph_def == second.graph_def
    with tf.Graph().as_default() as again:
        v1.train.import_meta_graph(first.meta_graph_def)
    with compare(again, [loss, train]) as both:
        both.run({x: np.ones([2, 4])})


@pytest.mark.parametrize("seed", [None, 1])
def test_only_a_seeded_draw_keeps_tensors_apart(compare, seed):
    with model() as graph:
        graph.seed, x = None, v1.placeholder(tf.float32, [])
        sent = [x + 1, tf.floor(tf.random.uniform([], seed=seed))]
        with ps():
            total = tf.add_n([tf.square(each) for each in sent])
    with compare(graph, total, ONLY) as both:
        assert both.run({x: 2}) == 9
        assert bool(both.rewrites("fuse_transfers")) == (seed is None)
