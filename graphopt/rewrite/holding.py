"""Keeps a variable on the CPU when a pass takes away the op that held it there.

A variable whose device type is open goes to a GPU only if every op beside it has a kernel for one.
"""

from graphopt.analysis.gpus import gpus
from graphopt.analysis.placement import placement
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node
from graphopt.rewrite.builder import Builder


def held_on_cpu(graph: Graph) -> list[Node]:
    """The variables that name no device type, and still cannot go to a GPU."""
    variables = (node for node in graph if node.op in ops.VARIABLES and not graph.closed)
    unnamed = [node for node in variables if "CPU" not in node.proto.device.upper()]
    return [node for node in unnamed if not gpus(graph).suits(node)]


def hold_on_cpu(graph: Graph, variables: list[Node]) -> None:
    """An op that never runs is enough, since the placer sees the whole graph."""
    if not variables:
        return
    where, on_gpu = placement(graph), gpus(graph)
    for variable in [node for node in variables if node in graph and on_gpu.suits(node)]:
        op = "IsVariableInitialized" if variable.output().is_ref else "VarIsInitializedOp"
        Builder(graph, f"{variable.name}/on_cpu", where[variable].cpu)(op, variable.output())
