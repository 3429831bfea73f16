"""Drops the reshapes around a lookup that change nothing, where only the rank shows that.

With a dynamic batch Grappler keeps them, and they cost several ops for each table.
"""

import numpy as np

from graphopt.graph.builder import Builder
from graphopt.graph.cleanup import retire
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.graph.placement import placement
from graphopt.graph.shapes import constant, shapes, static
from graphopt.passes.fuse_and_shard.units import Unit


def idle_reshapes(graph: Graph, units: list[Unit]) -> list[Node]:
    found: dict[Node, None] = {}
    for unit in units:
        found.update((t.node, None) for t in unit.inputs if _keeps_shape(graph, t.node))
        for user in graph.consumers(unit.output.output()) if unit.output else ():
            if _restores_flat_ids(graph, user, unit):
                found[user] = None
    return list(found)


def drop_reshapes(graph: Graph, reshapes: list[Node]) -> None:
    """Each becomes an Identity of the same name, which Grappler removes."""
    left = [node for node in reshapes if node in graph]
    if not left:
        return
    where, swaps = placement(graph), {}
    for node in left:
        build = Builder(graph, node.name, where[node])
        swaps[node] = build.node("Identity", node.inputs[0], after=node.controls)
    graph.replace(swaps)
    retire(graph, (), [node.inputs[1].node for node in left])


def _has_rows(graph: Graph, tensor: Tensor, row: object) -> bool:
    shape = shapes(graph).of(tensor)
    known = static(shape[1:]) if shape else None
    return known is not None and row is not None and np.array_equal(known, row) and all(known)  # type: ignore[arg-type]


def _keeps_shape(graph: Graph, node: Node) -> bool:
    """Reshape(x, [-1, *row]) of an x that has such rows."""
    wanted = constant(graph, node.inputs[1]) if node.op == "Reshape" else None
    if wanted is None or wanted.ndim != 1 or not len(wanted) or wanted[0] != -1:
        return False
    return _has_rows(graph, node.inputs[0], wanted[1:]) and not node.inputs[1].node.controls


def _restores_flat_ids(graph: Graph, node: Node, unit: Unit) -> bool:
    """Reshape(rows, concat([shape(ids), row])) for ids that were flat all along."""
    flatten = unit.ids[0].node
    if node.op != "Reshape" or unit.kind != "stitch" or not _keeps_shape(graph, flatten):
        return False
    joined = node.inputs[1].node
    if joined.op != "ConcatV2" or len(joined.inputs) != 3 or joined in graph.pinned:
        return False
    outer, row = joined.inputs[0].node, constant(graph, joined.inputs[1])
    is_own = outer.op == "Shape" and outer.inputs[0] == flatten.inputs[0]
    return is_own and outer not in graph.pinned and _has_rows(graph, node.inputs[0], row)
