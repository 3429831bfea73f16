"""Tensors that a model lays side by side, a column of values for each example, and the tensor
that such columns were cut from."""

import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from graphopt.analysis.shapes import constant, constant_sources, shapes, static, variable_of
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.rewrite.builder import Builder

FEWEST_COLUMNS = 4
CUTS = ("SplitV", "Unpack")


class Column(NamedTuple):
    """An input of a join, traced back past the ops that leave each example's values as they are."""

    origin: Tensor
    width: int  # values an example
    passed: list[Node]


def column_axis(graph: Graph, node: Node, whole: Tensor) -> int | None:
    """The op's axis, if it is the first of `whole` that an example has several places along."""
    is_attribute = node.op in ("Pack", "Unpack")
    given = node.attr("axis").i if is_attribute else _setting(graph, node.inputs[-1])
    shape = shapes(graph).of(whole)
    if given is None or not shape or static(shape[1:]) is None:
        return None
    axis = int(given) % len(shape)
    return axis if axis and all(size == 1 for size in shape[1:axis]) else None


def _setting(graph: Graph, tensor: Tensor) -> Any:
    """A constant's value, unless it waits: an op's control inputs often sit on its constants."""
    value = constant(graph, tensor)
    return None if value is None or any(n.controls for n in constant_sources(tensor)) else value


def _width(graph: Graph, tensor: Tensor) -> int | None:
    shape = shapes(graph).of(tensor)
    row = static(shape[1:]) if shape else None
    return None if row is None else math.prod(row)


def column_of(
    graph: Graph, tensor: Tensor, safe: Container[Node], stops: Container[Node | None]
) -> Column | None:
    width, passed = _width(graph, tensor), []

    def keeps_rows(node: Node) -> bool:
        if node.op == "Identity":
            return True
        if node.op not in ops.VIEWS or _width(graph, node.output()) != width:
            return False
        if node in safe:
            return True
        if node.op == "Squeeze":  # of a dynamic batch, it checks the size
            before, after = (shapes(graph).of(t) or () for t in (node.inputs[0], node.output()))
            return before[:1] == after[:1]
        wanted = _setting(graph, node.inputs[1])
        if wanted is None or node.op == "ExpandDims":
            return wanted is not None
        is_static = shapes(graph).size(node.inputs[0]) is not None
        return wanted.ndim == 1 and (is_static or wanted[0] == -1) and -1 not in wanted[1:]

    if not width:
        return None
    while (node := tensor.node) not in stops and node not in graph.pinned and keeps_rows(node):
        passed.append(node)
        tensor = node.inputs[0]
    return Column(tensor, width, passed)


def cut_of(graph: Graph, index: int, column: Column | None) -> tuple[Node, int] | None:
    """Equal for neighbouring columns that were neighbours in the same cut."""
    if column is None or (cut := column.origin.node) in graph.pinned:
        return None
    return (cut, column.origin.port - index) if cut.op in CUTS else None


def piece_of(build: Builder, cut: Node, columns: list[Column]) -> Tensor | None:
    """The part of the cut's input that these columns make up."""
    graph, whole, count = build.graph, cut.inputs[0], len(cut.dtypes)
    axis, total = column_axis(graph, cut, whole), _width(graph, whole)
    sizes = _setting(graph, cut.inputs[1]) if cut.op == "SplitV" else [1] * count
    if not axis or not total or sizes is None or _is_variable(whole):
        return None
    length = (shapes(graph).of(whole) or ())[axis]
    first, end = columns[0].origin.port, columns[-1].origin.port + 1
    widths = [size * total // length for size in sizes[first:end]]  # type: ignore[operator]
    if min(sizes) < 0 or sum(sizes) != length or widths != [column.width for column in columns]:
        return None
    if len(columns) == count:
        return whole
    coarse = [int(sum(part)) for part in (sizes[:first], sizes[first:end], sizes[end:])]
    split = build.node("SplitV", whole, coarse, axis, num_split=3, after=cut.controls)
    if cut.op == "SplitV":  # a lone neighbour comes with it, so that the old cut can go
        lone = {0: 0} if first == 1 else {}
        lone |= {end: 2} if end == count - 1 else {}
        graph.redirect({cut.output(old): split.output(new) for old, new in lone.items()})
    return split.output(1)


def waits_of(columns: Sequence[Column]) -> list[Node]:
    """The control inputs that their piece must take over."""
    skipped = [columns[0].origin.node, *(node for column in columns for node in column.passed)]
    return list(dict.fromkeys(control for node in skipped for control in node.controls))


def _is_variable(tensor: Tensor) -> bool:
    """Whether it is a ref variable's own buffer, which later writes change."""
    while tensor.node.op in ops.VIEWS:
        tensor = tensor.node.inputs[0]
    return tensor.is_ref or variable_of(tensor) is not None
