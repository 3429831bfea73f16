"""The benchmark's models, made small, on workers with GPUs."""

import functools
from dataclasses import replace
from pathlib import Path

import pytest

from graphopt import optimize_graph
from graphopt.analysis.gpus import gpus
from graphopt.config.loading import load_run_config
from graphopt.graph.graph import Graph
from graphopt.workloads import Target, load_workload
from scripts.benchmarks.placer import Machines, place
from tests.gpus.support import EVERY_SETUP, on_gpu, placed_both

MODELS = Path(__file__).parents[2] / "scripts" / "models"


def model(file, function="build", **arguments):
    words = (f"+workload.args.{key}={value}" for key, value in arguments.items())
    return "workload=python", f"workload.factory='{MODELS / file}.py:{function}'", *words


def tables(workload, count):
    return f"workload={workload}", f"workload.tables={count}", "workload.hidden=[16]"


CASES = {
    "keras_tables": tables("keras_tables", 4),
    "many_features": tables("many_features", 4),
    "wide_deep": tables("wide_deep", 4),
    "bags": model("tables", "bags", distinct=1000, parts=2),
    "fm": model("library", "fm"),
    "convolutions": ("workload=python", f"workload.factory='{__file__}:convolutions'"),
    **{
        name: model(name)
        for name in ("feature_columns", "two_tower", "hash_tables", "deepfm", "attention", "rnn")
    },
    "inference": model("inference"),
}


@functools.cache
def workload_of(words):
    return load_workload(load_run_config(words).workload, Target())


@functools.cache
def rewritten(words, gpus):
    workload, told = workload_of(words), [f"cluster.gpus={gpus}"] if gpus else []
    step = workload.fetches, workload.feeds
    return optimize_graph(workload.graph, *step, told, keep=workload.setup_ops)


def convolutions(depth=3):
    import keras
    import tensorflow as tf

    net = tf.compat.v1.placeholder(tf.float32, [None, 16, 16, 8])
    for _ in range(depth):
        net = keras.layers.Conv2D(8, 3, padding="same")(net)
        net = tf.nn.relu(keras.layers.BatchNormalization()(net, training=True))
    loss = tf.reduce_mean(net)
    return [tf.compat.v1.train.MomentumOptimizer(0.1, 0.9).minimize(loss), loss]


@functools.cache
def placed(words, gpus, machines):
    workload, graph_def = workload_of(words), rewritten(words, gpus).graph_def
    return placed_both(workload.graph_def, graph_def, machines, workload.fetches, workload.feeds)


def counted_on(name):
    """Counting takes Grappler's time, so the models take the setups in turn."""
    machines = EVERY_SETUP[list(CASES).index(name) % len(EVERY_SETUP)]
    return replace(machines, soft=True) if name == "hash_tables" else machines


@pytest.mark.every(2)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("told", [True, False])
def test_it_is_placed_wherever_the_original_is_and_copies_do_not_rise(name, told):
    words, gpus = CASES[name], counted_on(name).gpus if told else None
    graphs = workload_of(words).graph_def, rewritten(words, gpus).graph_def
    for machines in (*EVERY_SETUP, Machines(ps_gpus=1)):
        placed_both(*graphs, machines)
    stock, ours = placed(words, gpus, counted_on(name))
    assert len(ours.copies) <= len(stock.copies)
    heavy = [node.name for node in on_gpu(stock, "MatMul", "Conv2D")]
    assert all("GPU" in ours.devices.get(name, "GPU") for name in heavy)


@pytest.mark.parametrize("name", CASES)
def test_the_estimate_is_near_the_placers_count(name):
    machines = counted_on(name)
    report = rewritten(CASES[name], machines.gpus).report
    both = placed(CASES[name], machines.gpus, machines)
    for estimate, counted in zip((report.before, report.after), both, strict=True):
        count = len(counted.copies)
        assert count / 1.5 - 5 <= estimate.gpu_copies <= count * 1.5 + 5


@pytest.mark.parametrize("name", ["feature_columns", "two_tower", "convolutions"])
def test_the_analysis_agrees_with_the_placer(name):
    workload = workload_of(CASES[name])
    graph = Graph(workload.graph_def)
    graph.gpus = 1
    stock = place(workload.graph_def, Machines())
    computed = [node for node in graph if node.inputs]
    assert not [n for n in computed if gpus(graph).runs(n) != ("GPU" in stock.devices[n.name])]


@pytest.mark.parametrize(
    ("name", "larger", "goal"),
    [
        ("keras_tables", tables("keras_tables", 26), 30),
        ("many_features", tables("many_features", 12), 40),
        ("wide_deep", tables("wide_deep", 7), 40),
        ("convolutions", (*CASES["convolutions"], "+workload.args.depth=8"), 40),
    ],
)
def test_copies_do_not_grow_with_the_model(name, larger, goal):
    machines = counted_on(name)
    (few, small), (many, large) = (
        placed(w, machines.gpus, machines) for w in (CASES[name], larger)
    )
    assert len(many.copies) > 1.3 * len(few.copies)
    assert len(large.copies) <= min(goal, len(small.copies) + 4)


def test_retrieval_meets_its_goal_with_a_gpu_on_each_ps_task():
    assert len(placed(CASES["two_tower"], 1, Machines(ps_gpus=1))[1].copies) <= 60
