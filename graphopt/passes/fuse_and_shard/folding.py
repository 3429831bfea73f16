"""Folds the arithmetic on shapes that lookups and their gradients leave for each feature.

With a dynamic batch Grappler keeps all of it, and it is about half of such a worker's ops.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphopt.analysis.dims import MEASURES, Dim, Sizes, all_same, same, same_rows
from graphopt.analysis.effects import Needs, Nodes, needs, step_nodes, union
from graphopt.analysis.frames import TOP, frames
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import constant, shapes, variable_of
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.graph.order import propagate
from graphopt.pass_report import PassReport
from graphopt.passes.fuse_and_shard.units import Unit
from graphopt.rewrite.builder import Builder
from graphopt.rewrite.cleanup import retire

# The input of each op that describes a shape. The op's data is its input 0.
_SHAPE_INPUT = {"Reshape": 1, "Tile": 1, "SplitV": 1, "SparseReshape": 2}


class Folds:
    """Found while the lookups are as TensorFlow wrote them, and made once they are rewritten."""

    def __init__(self, graph: Graph, units: list[Unit]) -> None:
        self._graph, step, context = graph, step_nodes(graph), frames(graph)
        rows_of = {unit.output: unit.ids[0] for unit in units if unit.kind == "stitch"}
        self._sizes = Sizes(graph, step, {node: ids for node, ids in rows_of.items() if node})
        self._needs, self._earlier = needs(graph), _must_follow(graph, self._may_let_go)
        self._surely_needed = Needs(graph, lambda source, user: not self._may_let_go(source, user))
        self.reshapes: set[Node] = set()  # those that will change nothing, or have -1 rows
        self._simpler: dict[Node, Any] = {}  # a shape input's value, or the other input it equals
        self._chains: dict[Node, list[Node]] = {}
        for node in graph:
            if node.op in _SHAPE_INPUT and node in step and context.of(node) == TOP:
                self._examine(node)

    def apply(self, report: PassReport) -> None:
        graph, where, swaps = self._graph, placement(self._graph), {}
        left = [node for node in self._chains if node in graph]
        for node in left:
            build, inputs = Builder(graph, node.name, where[node]), list(node.inputs)
            if node not in self._simpler:  # an Identity of the same name, which Grappler removes
                swaps[node] = build.node("Identity", inputs[0], after=node.controls)
                continue
            port, value = _SHAPE_INPUT[node.op], self._simpler[node]
            inputs[port] = inputs[1] if value is None else build.constant(value, inputs[port].dtype)
            graph.rewire(node, inputs)
        graph.replace(swaps)
        sharper = [node for node in left if node in self._simpler]
        for node in sharper:  # more is now known of their shapes
            sharper += [
                u for u in graph.users(node) if u.op == "Identity" and u.inputs[0].node is node
            ]
        shapes(graph).forget(sharper)
        retire(graph, [link for node in left for link in self._chains[node] if link in graph])
        for node in left:
            report.rewrote("folded shape", node.name)

    def _examine(self, node: Node) -> None:
        sizes, data, shape = self._sizes, node.inputs[0], node.inputs[_SHAPE_INPUT[node.op]]
        value, dims = sizes.value(shape), sizes.dims(data)
        if value is None or value.ndim != 1 or dims is None or self._graph.is_fed(node):
            return
        if node.op == "SplitV" and constant(self._graph, node.inputs[2]) is None:
            return  # TensorFlow checks known sizes against the last axis if it knows no other
        given = sizes.value(node.inputs[1])
        # A SparseReshape to its own shape stays, since it also checks that shape.
        is_own = node.op == "SparseReshape" and given is not None and all_same(given.flat, value)
        numbers = sizes.numbers(shape)
        is_idle = False
        if node.op == "Reshape":
            numbers = numbers or _with_free_rows(dims, list(value))
            is_idle = all_same(dims, value) or (numbers or [0]) == _with_free_rows(dims, dims)
        is_simpler = shape.node in sizes.arithmetic and (is_own or numbers is not None)
        if (is_idle or is_simpler) and (chain := self._droppable(node, shape)):
            if is_own and any(link.op == "Cast" for link in chain):
                return  # a sparse tensor's sizes need not fit in 32 bits
            self._chains[node] = chain
            if not is_idle:
                self._simpler[node] = None if is_own else np.array(numbers)
            if node.op == "Reshape" and (is_idle or numbers[:1] == [-1]):
                self.reshapes.add(node)

    def _droppable(self, node: Node, shape: Tensor) -> list[Node]:
        """The nodes that work out the shape, if every fetch runs as much without them."""
        chain, measured = {shape.node: None}, []
        pending = [shape.node]
        for link in pending:
            if link in self._graph.pinned or (
                link.op != "Const" and link not in self._sizes.arithmetic
            ):
                return []
            for source in link.sources():
                if link.op in MEASURES or not self._is_link(source):
                    measured.append(source)
                elif source not in chain:
                    chain[source] = None
                    pending.append(source)
        stays = all(self._needs[node] <= self._still_needed_by(source) for source in measured)
        # A later write may follow a read or a check by way of this shape alone.
        ordered = not self._earlier[shape.node] & ~self._earlier[node.inputs[0].node]
        return list(chain) if stays and ordered and not shape.node.controls else []

    def _still_needed_by(self, node: Node) -> Nodes:
        if not (node.inputs and self._graph.is_fed(node)):
            return self._surely_needed[node]
        users = (user for user in self._graph.users(node) if not self._may_let_go(node, user))
        return union(self._surely_needed[user] for user in users)

    def _is_link(self, node: Node) -> bool:
        return node in self._sizes.arithmetic or (node.op == "Const" and not node.controls)

    def _may_let_go(self, source: Node, user: Node) -> bool:
        """Whether a fold may cut this edge."""
        if source not in self._sizes.arithmetic or user.op not in _SHAPE_INPUT:
            return False
        return user.inputs[0].node is not source and source not in user.controls


def _must_follow(graph: Graph, may_cut: Callable[[Node, Node], bool]) -> dict[Node, int]:
    """For each node, a bit for each side effect up to it, and for each such read or assertion
    that some use of state follows only along edges that may be cut."""

    def uses_state(node: Node) -> bool:
        reads = node.op not in MEASURES and any(t.is_handle or variable_of(t) for t in node.inputs)
        return reads or ops.has_effect(node.op) or node.op == "Assert"

    step, users = step_nodes(graph), list(filter(uses_state, graph))
    own = {node: 1 << number for number, node in enumerate(n for n in users if n in step)}

    def gathered(node: Node, known: dict[Node, int], cut: bool = False) -> int:
        sources = (each for each in node.sources() if not (cut and may_cut(each, node)))
        parts = [own.get(node, 0), *map(known.__getitem__, sources)]
        bits = functools.reduce(operator.or_, parts)
        return next((part for part in parts if part == bits), bits)  # long chains share one number

    earlier = propagate(graph, 0, gathered)
    surely = propagate(graph, 0, functools.partial(gathered, cut=True))
    at_risk = 0
    for node in users:
        at_risk |= earlier[node] & ~surely[node]
        at_risk |= own.get(node, 0) if ops.has_effect(node.op) else 0
    return {node: earlier[node] & at_risk for node in step}


def _with_free_rows(dims: Sequence[Dim], wanted: Sequence[Dim]) -> list[Dim] | None:
    """`wanted` with -1 for its first size, if it only lays out each row of `dims` anew."""
    return [-1, *wanted[1:]] if same_rows(dims, wanted) and same(dims[0], wanted[0]) else None
