import numpy as np
import pytest
import tensorflow as tf

import graphopt
from graphopt import stream
from graphopt.errors import ConfigError
from graphopt.graph.library import Library
from tests.harness import model, ps
from tests.streams.support import assign, gpu, gpus_of, settings

v1 = tf.compat.v1
ROWS = np.arange(8, dtype=np.float32).reshape(2, 4) / 8


def rows():
    return v1.placeholder(tf.float32, [None, 4], name="x")


def marks(operations):
    marked = (op for op in operations if "_stream_id" in op.node_def.attr)
    return {op.name: op.get_attr("_stream_id") for op in marked}


def test_scopes_nest_in_graphs_and_functions():
    def body(x):
        with stream(1):
            x = tf.sin(x, name="outer")
            with stream(np.int64(2)):
                x = tf.sin(x, name="inner")
            x = tf.sin(x, name="outer_again")
        return tf.sin(x, name="unmarked")

    with tf.Graph().as_default() as graph:
        body(tf.constant(1.0))
    traced = tf.function(body).get_concrete_function(tf.constant(1.0)).graph
    for each in (graph, traced):
        assert marks(each.get_operations()) == {"outer": 1, "inner": 2, "outer_again": 1}
    assert body(tf.constant(0.0)) == 0  # eagerly, it marks nothing


@pytest.mark.parametrize("index", [-1, 1.5, "1", None])
def test_a_stream_is_a_whole_number(index):
    with pytest.raises(graphopt.GraphOptError, match="whole number"), stream(index):
        pass


def two_gpus():
    x, parts = rows(), []
    for index in range(2):
        with gpu(index):
            parts.append(tf.sin(x * (index + 2.0), name=f"unmarked_{index}"))
            with stream(2):
                parts.append(tf.cos(x * (index + 2.0), name=f"marked_{index}"))
    with v1.device("/device:CPU:0"), stream(1):
        return x, tf.concat(parts, 1, name="on_cpu")


def test_each_node_runs_on_its_stream_of_its_gpu(emulated):
    with model() as graph:
        x, out = two_gpus()
    with emulated(graph, [out], settings(3)) as both:
        both.run({x: ROWS})
        ran = both.ran_on({x: ROWS})
    expected = {"unmarked_0": 0, "marked_0": 2, "unmarked_1": 3, "marked_1": 5}
    assert {name: ran[name] for name in expected} == expected
    assert both.nodes["on_cpu"].device == out.device
    options = both.result.session_config.gpu_options.experimental
    assert both.result.streams_per_gpu == options.num_virtual_devices_per_gpu == 3


@pytest.mark.parametrize("again", [1, 3, 4])
def test_an_optimized_graph_is_not_renumbered(again):
    with model() as graph:
        _, out = two_gpus()
    once = assign(graph, [out], 3)
    twice = assign(once.graph_def, [out], again)
    assert twice.graph_def == once.graph_def and twice.streams_per_gpu == 3


def test_one_stream_changes_nothing_and_too_few_name_the_node():
    with model() as graph:
        _, out = two_gpus()
    result = assign(graph.as_graph_def(), [out], 1)
    assert result.graph_def == graph.as_graph_def()
    assert result.session_config == v1.ConfigProto()
    with pytest.raises(ConfigError, match=r"'mul_1/y' is marked for stream 2.*num_streams=2"):
        assign(graph, [out], 2)


def test_marks_in_a_file_and_colocation_cycles():
    with model() as graph, gpu(1):
        out = tf.sin(tf.sin(tf.sin(rows(), name="a"), name="b"), name="c")
    graph_def = graph.as_graph_def()
    nodes = {node.name: node for node in graph_def.node}
    nodes["a"].attr["_class"].list.s.append(b"loc:@b")
    nodes["b"].attr["_class"].list.s.append(b"loc:@a")
    nodes["b"].attr["_stream_id"].i = 1
    placed = gpus_of(assign(graph_def, [out]))
    assert [placed[name] for name in "abc"] == [3, 3, 2]
    nodes["b"].attr["_stream_id"].s = b"one"
    with pytest.raises(ConfigError, match=r"'b'.*not an integer"):
        assign(graph_def, [out])


@pytest.mark.parametrize("resource", [True, False])
def test_a_variable_takes_its_whole_group_along(emulated, resource):
    with model() as graph, gpu():
        weights = v1.get_variable("w", [4, 2], use_resource=resource)
        with stream(1):
            update = v1.assign_add(weights, tf.ones([4, 2]), name="update")
    with emulated(graph, [update], settings()) as both:
        both.run()
        assert both.ran_on()["w"] == gpus_of(both.result)[update.op.name] == 1


def test_handles_with_one_shared_name_stay_one_variable(emulated):
    def handle():
        return tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="shared")

    with model() as graph, gpu():
        with stream(1):
            write = tf.raw_ops.AssignVariableOp(resource=handle(), value=7.0)
        with tf.control_dependencies([write]):
            read = tf.raw_ops.ReadVariableOp(resource=handle(), dtype=tf.float32)
    with emulated(graph, [read], settings(), grappler=False) as both:
        assert both.run() == [7]


def test_conflicting_marks_name_both_nodes_unless_the_variable_is_on_a_ps():
    def build(place):
        with model() as graph:
            with place():
                weights = v1.get_variable("w", [4], use_resource=True)
            for index in range(2):
                with stream(index):
                    tf.raw_ops.ReadVariableOp(
                        resource=weights.handle, dtype=tf.float32, name=f"read_{index}"
                    )
            with gpu():
                tf.add(*(graph.get_tensor_by_name(f"read_{i}:0") for i in range(2)), name="sum")
        return graph

    with pytest.raises(ConfigError, match=r"'read_0' .* stream 0 .* 'read_1' for stream 1"):
        assign(build(gpu), ["sum"])
    assert gpus_of(assign(build(ps), ["sum"])) == {"sum": 0}


@pytest.mark.parametrize("how", ["colocated", "open", "on the gpu"])
def test_gradients_follow_their_forward_ops(emulated, how):
    with model(2) as graph:
        x, tops = rows(), []
        for index in range(2):
            weights = v1.get_variable(f"w{index}", [4, 4]) * 1.0
            with gpu(1), stream(index), tf.name_scope(f"tower_{index}"):
                tops.append(tf.reduce_sum(tf.tanh(tf.matmul(x, weights))))
        with gpu(1) if how == "on the gpu" else tf.name_scope("optimizer"):
            gradients = v1.gradients(
                tops, v1.trainable_variables(), colocate_gradients_with_ops=how == "colocated"
            )
    with emulated(graph, gradients, settings()) as both:
        both.run({x: ROWS})
    for index in range(2):
        backward = {g for n, g in gpus_of(both.result).items() if f"gradients/tower_{index}/" in n}
        assert backward == {2 + index}


def test_a_tapes_gradients_follow_too():
    with model() as graph, gpu():
        x = rows()
        with tf.GradientTape() as tape:
            tape.watch(x)
            with stream(1), tf.name_scope("tower"):
                top = tf.tanh(tf.matmul(x, x, transpose_b=True))
            loss = tf.reduce_sum(top)
        result = assign(graph, [tape.gradient(loss, x)])
    placed = gpus_of(result)
    heavy = [n for n in result.graph_def.node if n.op in ("TanhGrad", "MatMul")]
    assert len(heavy) == 4 and {placed[node.name] for node in heavy} == {1}


def shared_constant():
    x = rows()
    with gpu():
        scale = tf.constant([1.0, 2, 3, 4], name="scale")
        parts = [x - scale]
        for index in (1, 1, 2):
            with stream(index):
                parts.append(parts[-1] * scale)
    return x, parts[-1]


def test_a_constant_is_copied_once_a_stream(emulated):
    with model() as graph:
        x, out = shared_constant()
    with emulated(graph, [out], settings(3), grappler=False) as both:
        both.run({x: ROWS})
        placed = gpus_of(both.result)
        assert sorted(placed[n] for n, node in both.nodes.items() if node.op == "Const") == [
            0,
            1,
            2,
        ]
        with pytest.raises(TypeError, match="scale"):  # the copies would ignore this feed
            both.optimized.run(out.name, {x.name: ROWS, "scale:0": [0, 0, 0, 0]})


def test_a_fed_constant_is_not_copied(emulated):
    with model() as graph:
        x, out = shared_constant()
    with emulated(graph, [out], settings(3), feeds=["scale:0"]) as both:
        both.run({x: ROWS, "scale:0": [5, 6, 7, 8]})
    assert "may be fed" in both.reasons()


def test_a_copy_keeps_the_control_inputs_that_choose_its_branch(emulated, v1_control_flow):
    def branch(value):
        constant = tf.constant(value)
        with stream(1):
            return tf.sin(constant)

    with model() as graph, gpu():
        flag = v1.placeholder(tf.bool, [])
        out = tf.cond(flag, lambda: branch(1.0), lambda: branch(2.0))
    with emulated(graph, [out], settings(), grappler=False) as both:
        assert both.run({flag: True}) != both.run({flag: False})
    assert sum(r.kind == "constant copied" for r in both.rewrites("assign_streams")) == 2


@pytest.mark.parametrize("style", ["frames", "functions"])
def test_loops_and_their_gradients(emulated, request, style):
    def body(turn, value):
        with stream(1):
            return turn + 1, tf.sin(value, name="marked") + tf.constant(0.5)

    if style == "frames":
        request.getfixturevalue("v1_control_flow")
    with model(1) as graph, gpu(1):
        x = rows()
        out = tf.while_loop(lambda turn, _: turn < 3, body, [0, x])[1]
        fetches = [out, *tf.gradients(out, x)]
    with emulated(graph, fetches, settings(), grappler=False) as both:
        both.run({x: ROWS})
        ran = both.ran_on({x: ROWS})
    assert {number for name, number in ran.items() if name.endswith("/marked")} == {3}
    assert set(ran.values()) == {2, 3}
    assert assign(both.result.graph_def, fetches).graph_def == both.result.graph_def


@pytest.mark.parametrize("how", ["inlined", "kept whole", "in a branch"])
def test_a_function_follows_its_caller_and_its_own_marks(emulated, how):
    def layer(x):
        with gpu(1):
            x = tf.sin(x, name="unmarked")
        with stream(2):
            return -tf.cos(x, name="own_mark")

    with model() as graph, gpu(1), stream(1):
        x = rows()
        if how == "in a branch":
            out = tf.cond(tf.size(x) > 0, lambda: layer(x), lambda: x)
        else:
            whole = {"_noinline": True} if how == "kept whole" else None
            out = tf.function(layer, experimental_attributes=whole)(x)
    with emulated(graph, [out], settings(3), grappler=False) as both:
        both.run({x: ROWS})
    new = both.result.graph_def
    bodies = (f.node_def for f in Library(new.library.function).used_by(new.node))
    devices = {n.name.rpartition("/")[2]: n.device for nodes in (new.node, *bodies) for n in nodes}
    assert devices["unmarked"].endswith("GPU:4") and devices["own_mark"].endswith("GPU:5")
    assert assign(new, [out], 4).graph_def == new


def test_marks_inside_an_optimized_tf_function():
    def step(x):
        with tf.device("/device:GPU:1"), stream(1):
            return tf.sin(x, name="marked")

    optimized = graphopt.optimize(step, overrides=settings())
    traced = optimized.get_concrete_function(tf.TensorSpec([2])).graph.as_graph_def()
    (body,) = Library(traced.library.function).used_by(traced.node)
    assert [node.device for node in body.node_def if node.name == "marked"] == ["/device:GPU:3"]


def test_an_op_without_a_device_type_moves_only_if_a_gpu_can_take_it():
    with model() as graph:
        x = rows()
        with stream(1):
            out = [tf.sin(x, name="math"), tf.strings.as_string(x, name="text")]
        assert "names a GPU" in str(assign(graph, out).report)
        with gpu():
            out.append(tf.cos(x, name="named"))
    assert gpus_of(assign(graph, out)) == {"math": 1, "named": 0}


def test_every_worker_is_renumbered_and_no_ps():
    with tf.Graph().as_default() as graph:
        value = tf.constant(1.0)
        for job, task in [("worker", 0), ("worker", 1), ("ps", 0)]:
            with v1.device(f"/job:{job}/task:{task}/device:GPU:1"), stream(1):
                value = tf.sin(value, name=f"{job}_{task}")
    assert gpus_of(assign(graph, [value])) == {"worker_0": 3, "worker_1": 3, "ps_0": 1}
