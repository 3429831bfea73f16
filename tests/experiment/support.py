import time
from pathlib import Path

import psutil
import tensorflow as tf

from graphopt.config.loading import load_run_config

ROOT = Path(__file__).parents[2]
MODELS = Path(__file__).with_name("models.py")
QUICK = ["timing.blocks=6", "timing.block_steps=2", "timing.warmup_steps=1"]


def words_for(model, *words):
    return ["workload=python", f"workload.factory='{MODELS}:{model}'", *QUICK, *words]


def config_for(model, *words, spec=None):
    config = load_run_config(words_for(model, *(["cluster=remote"] if spec else []), *words))
    config.cluster.spec = spec
    return config


def assert_cut_was_estimated(result):
    """`mode=optimize` shows the report's figures, and this run counted them too."""
    counted = len(result.baseline.transfers) / len(result.optimized.transfers)
    estimated = len(result.report.before.transfers) / len(result.report.after.transfers)
    assert result.optimized.counted and 1 / 1.5 <= estimated / counted <= 1.5


def node_of(graph_def, name):
    return next(node for node in graph_def.node if name in (node.name, node.op))


def splice(graph_def, consumer, port, change):
    """Passes one input of the node `consumer` (a name or an op) through `change`."""
    source = node_of(graph_def, consumer).input[port]
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
        with tf.name_scope("planted"):
            changed = change(graph.get_tensor_by_name(source if ":" in source else f"{source}:0"))
    graph_def.CopyFrom(graph.as_graph_def())
    node_of(graph_def, consumer).input[port] = changed.name


def survivors(processes, seconds=10):
    """Those still alive after a while. An orphan that nobody has reaped is not."""

    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while (processes := list(filter(alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return processes
