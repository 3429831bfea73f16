import pytest
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef

import graphopt
from graphopt.analysis.effects import effects, needs
from graphopt.analysis.frames import frames
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import shapes
from graphopt.errors import GraphError
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.rewrite.builder import Builder
from graphopt.rewrite.cleanup import retire
from tests.harness import model, ps, session_config, v1


def test_a_meta_graph_round_trips():
    with model(2) as graph:
        x = v1.placeholder(tf.float32, [None, 2], name="x")
        y = tf.function(lambda a: a * 2)(x @ v1.get_variable("w", [2, 2]))
        v1.train.Saver()
        meta = v1.train.export_meta_graph()
    meta.signature_def["serve"].outputs["y"].name = y.name
    meta.graph_def.node[0].attr["_unknown"].s = b"\xff"
    result = graphopt.optimize_graph(meta, [y], overrides=["pipeline=[]"])
    assert result.meta_graph_def == meta
    assert len(graph.get_operations()) == len(result.graph_def.node)


def test_a_chain_of_100_000_nodes():
    graph_def = GraphDef()
    graph_def.node.add(name="n0", op="NoOp", device="/job:ps/task:0")
    for i in range(1, 100_000):
        graph_def.node.add(name=f"n{i}", op="NoOp", input=[f"^n{i - 1}"], device="/job:worker")
    result = graphopt.optimize_graph(graph_def, ["n99999"])
    assert [t.tensor for t in result.report.after.transfers] == ["^n0"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda g: g.node[1].input.append("^lost"), "no node named 'lost'"),
        (lambda g: g.node[0].input.append("^y"), "cycle"),
        (lambda g: setattr(g.node[0], "name", "y"), "two nodes"),
        (lambda g: setattr(g.node[1], "device", "nonsense"), "not a device name"),
        (lambda g: setattr(g.node[1].attr["T"], "type", 3), "TensorFlow rejects"),
        (lambda g: setattr(g.node[1], "name", "z"), "fetches: the graph has no node named 'y'"),
    ],
)
def test_a_broken_graph_is_refused(damage, message):
    with model() as graph:
        tf.square(v1.placeholder(tf.float32, name="x"), name="y")
    graph_def = graph.as_graph_def()
    damage(graph_def)
    with pytest.raises(GraphError, match=message):
        graphopt.optimize_graph(graph_def, ["y"])


def test_edits_keep_the_graph_valid():
    with model() as source:
        x = v1.placeholder(tf.float32, [3], name="x")
        with ps(1):
            doubled = tf.add(x, x, name="doubled")
        with v1.colocate_with(doubled):
            tf.square(doubled, name="y")
    graph = Graph(source.as_graph_def())
    graph.declare(["y"])
    old = graph.node("doubled")
    with pytest.raises(ValueError, match="still in use"):
        graph.remove(old)
    new = Builder(graph, "new", Device("worker")).node("Mul", graph.tensor("x"), 2.0)
    graph.replace({old: new})
    assert graph.node("y").inputs == (graph.tensor("doubled"),)
    assert placement(graph).host(graph.node("y")) == Device("ps", None, 1)
    assert shapes(graph).of(new.output()) == (3,)
    retire(graph, [new])
    assert graph.find("doubled") is None
    with tf.Graph().as_default():
        tf.import_graph_def(graph.to_graph_def())


def test_placement_matches_the_partition_graphs(four_ps):
    with tf.Graph().as_default() as source:
        with ps(1):
            ref = v1.get_variable("ref", [4], use_resource=False)
        with ps(2):
            resource = v1.get_variable("resource", [4])
        with v1.device("/job:worker"):
            gathered = tf.raw_ops.ResourceGather(
                resource=resource.handle, indices=[0], dtype=tf.float32
            )
            assigned = tf.raw_ops.AssignAdd(ref=ref, value=tf.ones([4]))
            with v1.colocate_with(ref):
                tied = tf.exp(gathered)
        with v1.device("/job:ps"):
            first = tf.sin(tied)
        with ps(3):
            last = tf.cos(first) + assigned
        out = tf.cast(tf.shape(tf.unique(last).y)[0], tf.float32) + tf.tan(last)
        init = v1.global_variables_initializer()
    graph = Graph(source.as_graph_def())
    with tf.Graph().as_default():
        tf.import_graph_def(source.as_graph_def(), name="")
        with v1.Session(four_ps.target, config=session_config(grappler=False)) as session:
            session.run(init.name)
            metadata = v1.RunMetadata()
            session.run(out.name, None, v1.RunOptions(output_partition_graphs=True), metadata)
    ran = {
        n.name: n.device for p in metadata.partition_graphs for n in p.node if graph.find(n.name)
    }
    assert len(ran) > 15
    predicted = {name: placement(graph).host(graph.node(name)) for name in ran}
    assert predicted == {n: Device.parse(d).host._replace(replica=None) for n, d in ran.items()}


def test_shape_hints_are_not_trusted():
    with model() as source:
        x = v1.placeholder(tf.float32, [None, 2])
        tf.identity(x, name="hinted").set_shape([5, 2])
    graph = Graph(source.as_graph_def(add_shapes=True))
    assert shapes(graph).of(graph.tensor("hinted")) == (None, 2)


def test_frames_needs_and_effects(v1_control_flow):
    with model() as source:
        noise = tf.random.uniform([], name="noise")
        taken = tf.cond(noise > 0, lambda: tf.exp(noise, "yes"), lambda: tf.sin(noise, "no"))
        _, total = tf.while_loop(lambda i, _: i < 3, lambda i, t: (i + 1, t + taken), [0, 0.0])
        tf.identity(total, name="out")
        tf.square(noise, name="other")
    graph = Graph(source.as_graph_def())
    graph.declare(["out", "other"])
    context, node = frames(graph).of, graph.node
    assert context(node("cond/yes")) != context(node("cond/no"))
    assert context(node("cond/Merge")) == context(node("out")) == context(node("other"))
    assert len(context(node("while/add_1")).frame) == 1
    assert needs(graph)[node("noise/RandomUniform")] == {node("out"), node("other")}
    assert needs(graph)[node("cond/yes")] == {node("out")}
    assert effects(graph)[node("out")] == {node("noise/RandomUniform")}


def test_a_users_collection_is_not_taken_for_variables():
    with model(1) as graph:
        result = v1.get_variable("a", [3]) * 2
        v1.add_to_collection("frozen_variables", "dense/kernel")
    collections = graphopt.optimize_graph(graph, [result]).meta_graph_def.collection_def
    assert collections["frozen_variables"].bytes_list.value == [b"dense/kernel"]
