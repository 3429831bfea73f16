"""Small graphs that each set one trap of placement."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import graphopt
from graphopt.graph.graph import Graph
from graphopt.rewrite.holding import held_on_cpu, hold_on_cpu
from scripts.benchmarks.placer import Machines, place
from tests.gpus.support import on_gpu, rewrite_and_place
from tests.harness import model, ps, v1
from tests.streams.support import gpu, gpus_of, settings

ONE_GPU = "cluster.gpus=1"


def training(rows):
    return v1.train.AdagradOptimizer(0.1).minimize(tf.reduce_sum(tf.concat(rows, 1) ** 2))


def test_a_call_on_a_gpu_may_hold_ops_for_the_cpu():
    with model(1) as graph:
        weights = [v1.get_variable(f"w{index}", [4]) + 0 for index in range(2)]
        spelled = tf.function(lambda a, b: tf.strings.length(tf.as_string(a * b)))
        with gpu():
            out = spelled(*weights)
    _, _, ours = rewrite_and_place(graph, [out], Machines())
    assert ["CPU" in d for name, d in ours.devices.items() if name.endswith("AsString")] == [True]


@pytest.mark.parametrize("dtype", [tf.int64, tf.bool])
def test_columns_that_a_gpu_unpacks_but_cannot_split(dtype):
    with model() as graph:
        x = v1.placeholder(dtype, [None, 6])
        ids = v1.placeholder(tf.int64, [None])
        with ps():
            rows = [tf.gather(v1.get_variable(f"t{i}", [50, 4]), ids) for i in range(2)]
        with gpu():
            out = tf.stack(tf.unstack(x, axis=1)[1:5], axis=1)
        total = tf.add_n(rows)
    _, _, ours = rewrite_and_place(graph, [out, total], Machines())
    assert not [n for n in on_gpu(ours, "SplitV") if n.attr["T"].type == dtype.as_datatype_enum]


@pytest.mark.parametrize("resource", [True, False])
@pytest.mark.parametrize("known", [[], [ONE_GPU]])
def test_tables_stay_on_the_gpu_of_a_ps_task_and_are_read_there(resource, known):
    with model(2) as graph:
        ids = v1.placeholder(tf.int64, [None])
        tables = [v1.get_variable(f"t{i}", [5000, 2], use_resource=resource) for i in range(4)]
        train = training([tf.nn.embedding_lookup(table, ids) for table in tables])
    _, _, ours = rewrite_and_place(graph, [train], Machines(ps_gpus=1), *known)
    assert "GPU" in ours.devices["t0"]
    assert not [name for name in ours.copies if name.endswith(("t0", "t0/read"))]


def test_a_table_stays_on_the_cpu_without_the_op_that_held_it_there():
    with model(1) as graph:
        table = v1.get_variable("table", [4])
        with v1.colocate_with(table):
            tf.as_string(1, name="label")
    edited = Graph(graph.as_graph_def())
    held = held_on_cpu(edited)
    edited.remove(edited.node("label"))

    def device():
        return place(edited.to_graph_def(), Machines(ps_gpus=1)).devices["table"]

    assert "GPU" in device()
    hold_on_cpu(edited, held)
    assert "CPU" in device()


def test_a_pack_is_copied_once_and_split_on_the_gpu_in_both_directions(compare):
    with model(1) as graph:
        net = x = v1.placeholder(tf.float32, [8, 4])
        for index in range(8):
            net = tf.tanh(net @ v1.get_variable(f"w{index}", [4, 4]))
        train = training([net])
    _, stock, ours = rewrite_and_place(graph, [train], Machines(), ONE_GPU)
    assert len(stock.copies) > 16 and len(ours.copies) <= 5
    assert on_gpu(ours, "SplitV") and on_gpu(ours, "ConcatV2")
    with compare(graph, train, [ONE_GPU]) as both:  # the same graph still runs without a GPU
        both.run({x: np.ones((8, 4))})


def test_sizes_go_into_a_gpus_memory_together(compare):
    with model(1) as graph:
        x = v1.placeholder(tf.float32, [None, None, 64])
        nets = [x]
        for index in range(6):
            nets.append(nets[-1][1:] @ v1.get_variable(f"w{index}", [64, 64]))
        train = training([tf.reduce_mean(net, [0, 1])[None] for net in nets[1:]])
    _, _, ours = rewrite_and_place(graph, [train], Machines(), ONE_GPU)
    assert not [name for name in ours.copies if name.endswith("grad/Shape")]
    with compare(graph, train, [ONE_GPU]) as both:
        both.run({x: np.random.default_rng(0).random((9, 3, 64))})


def marked_towers():
    with model() as graph:
        x = v1.placeholder(tf.float32, [None, 4])
        with graphopt.stream(1):
            side = tf.sin(x, name="side")
        return graph, side + tf.cos(x)


def test_marks_need_no_named_gpu_if_the_worker_is_known_to_have_one():
    graph, out = marked_towers()
    result = graphopt.optimize_graph(graph, [out], overrides=[*settings(), ONE_GPU])
    assert place(result.graph_def, Machines(gpus=2)).devices["side"].endswith("GPU:1")


def test_marks_name_no_gpu_that_may_not_exist():
    graph, out = marked_towers()
    result = graphopt.optimize_graph(graph, [out], overrides=settings())
    assert not gpus_of(result) and "cluster.gpus" in str(result.report)


@pytest.mark.parametrize("optimizer", ["SGD", "Adagrad", "Adam"])
@pytest.mark.parametrize("ps_tasks", [0, 2])
def test_fused_updates_add_no_copies(optimizer, ps_tasks):
    with model(ps_tasks) as graph:
        ids = v1.placeholder(tf.int64, [None])
        layers = [keras.layers.Embedding(40_000, 8) for _ in range(3)]
        loss = tf.reduce_sum(tf.concat([layer(ids) for layer in layers], 1) ** 2)
        weights = [layer.embeddings for layer in layers]
        gradients = tf.gradients(loss, [weight.value for weight in weights])
        stepper, built = getattr(keras.optimizers, optimizer)(), len(graph.get_operations())
        stepper.apply(gradients, weights)
        writes = (
            "AssignAddVariableOp",
            "AssignSubVariableOp",
            "AssignVariableOp",
            "ResourceScatter",
        )
        made = graph.get_operations()[built:]
        train = tf.group(
            [op for op in made if op.type.startswith(writes) and op.name[-7:] != "/Assign"]
        )
    machines = Machines(soft=True)
    _, stock, ours = rewrite_and_place(graph, [train], machines, ONE_GPU)
    assert len(ours.copies) <= len(stock.copies)
