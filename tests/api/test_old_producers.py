"""Graphs that an older TensorFlow wrote must still load there."""

import pytest
import tensorflow as tf

from graphopt import optimize_graph
from graphopt.graph.history import Vocabulary
from tests.harness import assert_same, model, session_config, v1

TF_1_4, TF_1_15, TF_2_15, TF_2_18 = 24, 134, 1645, 1994
NEWER = """\
import dataclasses, graphopt

@graphopt.register_pass("newer", dataclasses.make_dataclass("Settings", []))
def run(graph, settings, report):
    from graphopt.graph.devices import Device
    from graphopt.rewrite.builder import Builder

    result = graph.node("result")
    build = Builder(graph, "newer", Device())
    graph.rewire(result, [build("EnsureShape", result.inputs[0], shape=())])
"""


def written_by(producer, graph):
    """Old graphs lack the newer attributes, as this one does without any default."""
    with graph.as_default():
        meta = v1.train.export_meta_graph(strip_default_attrs=True)
    meta.graph_def.versions.producer = producer
    return meta.graph_def


def ranker():
    with model(2) as graph:
        ids = tf.constant([[1, 2, 3, 4], [1, 5, 3, 7]])
        tables = [v1.get_variable(f"t{n}", [10, 4]) for n in range(4)]
        rows = [tf.gather(table, ids[:, n]) for n, table in enumerate(tables)]
        loss = tf.identity(tf.reduce_sum(tf.square(tf.concat(rows, 1))), "result")
        v1.train.AdagradOptimizer(0.1).minimize(loss, name="train")
        v1.global_variables_initializer()
    return graph


def losses(cluster, graph_def):
    with tf.Graph().as_default(), v1.Session(cluster.target, config=session_config()) as session:
        tf.graph_util.import_graph_def(graph_def, name="")
        session.run("init")
        return [session.run(["result:0", "train"])[0] for _ in range(3)]


def attributes(graph_def, op):
    return {name for node in graph_def.node if node.op == op for name in node.attr}


@pytest.mark.parametrize(("producer", "known"), [(TF_1_4, False), (TF_1_15, True)])
def test_new_nodes_carry_only_attributes_that_the_producer_knows(four_ps, producer, known):
    stock = written_by(producer, ranker())
    result = optimize_graph(stock, ["train", "result:0"], keep=["init"])
    assert len(result.report.after.transfers) < len(result.report.before.transfers)
    assert ("batch_dims" in attributes(result.graph_def, "GatherV2")) == known
    assert_same(losses(four_ps, stock), losses(four_ps, result.graph_def))


@pytest.mark.parametrize(("producer", "runs"), [(TF_1_4, False), (TF_1_15, True), (0, True)])
def test_a_pass_that_needs_a_newer_op_is_left_out_alone(tmp_path_factory, producer, runs):
    (plugin := tmp_path_factory.getbasetemp() / "newer.py").write_text(NEWER)
    words = [f"plugins=['{plugin}']", "pipeline=[newer,fuse_transfers]"]
    result = optimize_graph(written_by(producer, ranker()), ["train", "result:0"], overrides=words)
    assert any(node.op == "EnsureShape" for node in result.graph_def.node) == runs
    assert ("it would add the op EnsureShape" in str(result.report)) != runs
    assert result.report.passes[-1].rewrites


def test_a_newer_attribute_is_too_new_once_it_is_set():
    with tf.Graph().as_default() as graph:
        tf.raw_ops.GatherNd(params=[1.0], indices=[[0]], bad_indices_policy="IGNORE")
        tf.raw_ops.AddV2(x=1, y=2)

    def vocabulary(producer):
        return Vocabulary(v1.GraphDef(versions={"producer": producer}))

    graph_def = graph.as_graph_def()
    assert vocabulary(TF_2_18).too_new(graph_def.node) is None
    too_new = vocabulary(TF_2_15).too_new(graph_def.node)
    assert too_new == "the attribute bad_indices_policy of GatherNd"
    vocabulary(TF_1_4).translate(graph_def)
    assert graph_def.node[-1].op == "Add"
    assert attributes(graph_def, "GatherNd") >= {"bad_indices_policy"}
