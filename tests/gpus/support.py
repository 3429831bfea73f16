"""Holds a graph's rewrite against the graph, as TensorFlow's placer sees them."""

import graphopt
from graphopt.graph import ops
from scripts.benchmarks.placer import Machines, PlacementError, place
from tests.harness import names

EVERY_SETUP = [Machines(gpus, soft=soft) for gpus in (1, 2) for soft in (False, True)]


def placed_both(original, rewritten, machines, fetches=(), feeds=()):
    """Checks that the rewrite can be placed and moves no variable. None if the original cannot."""
    try:
        stock = place(original, machines, fetches, feeds)
    except PlacementError:
        return None
    ours = place(rewritten, machines, fetches, feeds)
    variables = [node.name for node in original.node if node.op in ops.VARIABLES]
    assert {n: ours.devices[n] for n in variables} == {n: stock.devices[n] for n in variables}
    return stock, ours


def rewrite_and_place(graph, fetches, machines, *overrides):
    """The result, and the stock and the optimized graph as they are placed."""
    feeds = [op.outputs[0].name for op in graph.get_operations() if op.type == "Placeholder"]
    result = graphopt.optimize_graph(graph, fetches, overrides=overrides)
    assert result.report.changed
    both = placed_both(graph.as_graph_def(), result.graph_def, machines, names(fetches), feeds)
    return result, *both


def on_gpu(placed, *kinds):
    return [node for node in placed.step if node.op in kinds and "GPU" in node.device]
