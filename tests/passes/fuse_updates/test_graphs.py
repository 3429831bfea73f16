"""Updates written by hand in a session's graph, on a ps task."""

import numpy as np
import pytest
import tensorflow as tf

import graphopt
from graphopt.graph import kernels
from graphopt.graph.node import Node
from tests.fuzz import updates
from tests.harness import model, v1
from tests.passes.fuse_updates.support import ANY_SIZE, kinds, reasons

ROWS, IDS = 600, [3, 5, 3, 3]


def spread(form, dtype=tf.float32):
    """A step that applies rows of ones, at ids that no lookup checks."""
    ids, rate = v1.placeholder(tf.int32, [None]), v1.placeholder(dtype, [])
    table = v1.Variable(tf.ones([ROWS, 2], dtype), use_resource=True)
    gradient = tf.IndexedSlices(tf.ones([tf.size(ids), 2], dtype), ids, tf.constant([ROWS, 2]))

    def slot(value):
        return v1.Variable(tf.fill([ROWS, 2], tf.constant(value, dtype)), use_resource=True)

    return ids, rate, tf.group(form(table, gradient, rate, slot))


@pytest.mark.parametrize(
    ("form", "kind"),
    [
        (updates.clipped_descent, "sparse write"),
        (updates.adagrad, "sparse write"),
        (updates.momentum, "fused momentum"),
        (updates.adam, "fused Adam"),
        (updates.decayed_descent, "rows added in place"),
    ],
)
def test_odd_ids_and_rates_do_what_they_did(compare, form, kind):
    with model(ps_tasks=1) as graph:
        ids, rate, train = spread(form)
    with compare(graph, [train], ANY_SIZE) as both:
        assert kinds(both.report)[kind], str(both.report)
        for rows in (IDS, [-1, 4, -7], [], IDS):  # a negative id adds nothing
            both.run({ids: rows, rate: 0.125})
        both.run({ids: IDS, rate: np.inf})  # which reaches the untouched rows too
        assert not np.isfinite(next(iter(both.state(both.optimized).values()))).any()
        both.fails(tf.errors.InvalidArgumentError, {ids: [ROWS], rate: 0.125})


def test_a_chain_stays_if_a_part_of_it_can_be_run_alone(compare):
    with model(ps_tasks=1) as graph:
        ids, rate, train = spread(updates.adam)
        (root,) = (2 * op.outputs[0] for op in graph.get_operations() if op.type == "Sqrt")
    with compare(graph, [train, root], ANY_SIZE) as both:
        both.run({ids: IDS, rate: 0.125})
        assert (
            not kinds(both.report)["fused Adam"] and "may run without the others" in both.reasons()
        )


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_sixteen_bit_sums_keep_their_order(dtype):
    with model() as graph:
        steps = [spread(form, dtype)[-1].name for form in updates.FORMS]
    assert not kinds(graphopt.optimize_graph(graph, steps, overrides=ANY_SIZE).report)


def in_a_branch():
    with model() as graph:
        table = v1.Variable(tf.ones([ROWS, 2]), use_resource=True)

        def step():
            with tf.control_dependencies([table.scatter_add(tf.IndexedSlices(1.0, IDS))]):
                dense = tf.math.unsorted_segment_sum(tf.ones([4, 2]), IDS, ROWS)
                return table.assign_add(table * 0.5 + dense)[0, 0]

        return graph, tf.cond(v1.placeholder(tf.bool, []), step, lambda: 0.0).name


@pytest.mark.parametrize(
    ("producer", "expected"),
    [
        (tf.version.GRAPH_DEF_VERSION, {"DisableCopyOnRead", "TensorScatterAdd"}),
        (1205, {"TensorScatterAdd"}),  # TensorFlow 2.10
        (26, set()),  # 1.12
    ],
)
def test_nothing_is_newer_than_the_graph(producer, expected):
    graph, fetch = in_a_branch()
    graph_def = graph.as_graph_def()
    graph_def.versions.producer = producer
    result = graphopt.optimize_graph(graph_def, [fetch], overrides=ANY_SIZE)
    nodes = [node for each in result.graph_def.library.function for node in each.node_def]
    assert {node.op for node in nodes} & {"DisableCopyOnRead", "TensorScatterAdd"} == expected
    assert not any("bad_indices_policy" in node.attr for node in nodes)
    assert ("lacks the ops" in reasons(result.report)) == (not expected)


@pytest.mark.parametrize("kind", ["CPU", "GPU"])
def test_on_a_worker_with_a_gpu_the_new_ops_stay_with_their_table(kind):
    def tables_pinned(op):
        return f"/device:{kind}:0" if op.type == "VarHandleOp" else op.device

    with model() as graph, v1.device(tables_pinned):
        forms = updates.clipped_descent, updates.adagrad, updates.momentum, updates.adam
        steps = [spread(form)[-1].name for form in forms]
    overrides = [*ANY_SIZE, "cluster.gpus=1", "pipeline=[fuse_updates]"]
    result = graphopt.optimize_graph(graph, steps, overrides=overrides)
    nodes = [Node(n) for n in result.graph_def.node if n.name.startswith("graphopt/fuse_updates")]
    placed = [node for node in nodes if node.op in ("Unique", "StatelessIf", "Min", "All", "Fill")]
    assert len(placed) > 8 and all(n.proto.device.endswith(f"{kind}:0") for n in placed)
    if kernels.find("ResourceApplyAdam", kind, T=tf.float32):  # not in a build for CPUs alone
        assert [node for node in nodes if not kernels.runs_on(node, kind)] == []


def test_each_lookup_of_a_shared_table_adds_its_rows_to_the_penalty_in_place(compare):
    with model(ps_tasks=1) as graph:
        ids, table = v1.placeholder(tf.int32, [None]), v1.get_variable("table", [ROWS, 2])
        rows = [tf.IndexedSlices(tf.gather(table, ids + n), ids + n, [ROWS, 2]) for n in range(2)]
        dense = [tf.math.unsorted_segment_sum(each.values, each.indices, ROWS) for each in rows]
        train = table.assign_sub(tf.add_n([dense[0], table / 8, dense[1]]), read_value=False)
    with compare(graph, [train], [*ANY_SIZE, "pipeline=[fuse_updates]"]) as both:
        both.run({ids: IDS})
        assert sum(node.op == "TensorScatterAdd" for node in both.nodes.values()) == 2
