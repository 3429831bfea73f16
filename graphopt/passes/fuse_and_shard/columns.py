"""Tensors that a model lays side by side, a column of values for each example.

Where such columns were only just cut from one tensor, both the cut and the join can go.
"""

import itertools
import math
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from graphopt.analysis.effects import needs, step_nodes
from graphopt.analysis.frames import frames
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import constant, constant_sources, shapes, static, variable_of
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.pass_report import PassReport
from graphopt.passes.fuse_and_shard.stages import Stage
from graphopt.passes.fuse_and_shard.units import Unit
from graphopt.rewrite.builder import Builder
from graphopt.rewrite.cleanup import retire, swap

_FEWEST_COLUMNS = 4
_CUTS = ("SplitV", "Unpack")
_VIEWS = ("Identity", "Reshape", "Squeeze", "ExpandDims")  # their output is their input's buffer


class Column(NamedTuple):
    """An input of a join, traced back past the ops that leave each example's values as they are."""

    origin: Tensor
    width: int  # values an example
    passed: list[Node]


def side_by_side(graph: Graph, stages: list[Stage], safe: Container[Node]) -> None:
    """Tells each stage which of its lookups are joined, one row an example.

    `safe` are reshapes that are known not to fail.
    """
    waiting = {u.output: (s, u) for s in stages if s.kind == "stitch" for u in s.units}
    needed_by, context = needs(graph), frames(graph)
    for join, columns in _joins(graph, safe, waiting):

        def block(column: Column | None, join: Node = join) -> object:
            stage, unit = waiting.get(column.origin.node if column else None, (None, None))
            if not (stage and unit and column and column.width == math.prod(_row(unit))):
                return None
            # The join is what makes sure that the lists are equally long.
            always_runs = needed_by[join] == stage.needed_by and context.of(join) == stage.context
            return (stage, _row(unit)) if always_runs else None

        for key, run in itertools.groupby(columns, block):
            outputs = [column.origin.node for column in run if key and column]
            if len(set(outputs)) == len(outputs) >= _FEWEST_COLUMNS:
                stage = waiting[outputs[0]][0]
                stage.blocks.append([waiting.pop(output)[1] for output in outputs])


def _row(unit: Unit) -> tuple[int, ...]:
    return unit.parts[0].shape[1:]


def rejoin(graph: Graph, report: PassReport) -> None:
    """Each join takes its columns in one piece, from the tensor that they were cut from."""
    where, context, known = placement(graph), frames(graph), shapes(graph)
    swaps: dict[Node, Node] = {}
    bypassed: list[Node] = []
    for join, columns in list(_joins(graph, ())):
        build = Builder(graph, join.name, where[join], context.of(join).frame)
        inputs: list[Tensor] = []
        numbered = itertools.groupby(enumerate(columns), lambda at: _cut_of(graph, *at))
        for key, run in ((key, list(run)) for key, run in numbered):
            taken = [join.inputs[index] for index, _ in run]
            found = [column for _, column in run if column]
            passed = [node for column in found for node in column.passed]
            whole = join.op == "ConcatV2" or len(run) == len(columns)
            piece = None
            if key and whole and len(run) >= _FEWEST_COLUMNS:
                cut = found[0].origin.node
                if where.host(cut) == where.host(join) and context.of(cut) == context.of(join):
                    piece = _piece(build, cut, found)
            if piece is None:
                inputs += taken
                continue
            row = _joined_row(graph, join, [static((known.of(t) or ())[1:]) or () for t in taken])
            waits = [control for node in (cut, *passed) for control in node.controls]
            inputs.append(build("Reshape", piece, [-1, *row], after=dict.fromkeys(waits)))
            bypassed += [cut, *passed]
            report.rewrote("rejoined columns", join.name, f"{len(run)} columns")
        if len(inputs) < len(columns):
            operands = [inputs, join.inputs[-1]] if len(inputs) > 1 else inputs
            op = "ConcatV2" if len(inputs) > 1 else "Identity"
            swaps[join] = build.node(op, *operands, after=join.controls, fresh=True)
    swap(graph, swaps, bypassed)
    # A gradient waits for its whole split, which would keep that running.
    idle = [n for n in dict.fromkeys(bypassed) if n in graph and n.op in _CUTS]
    idle = [n for n in idle if all(t.node is not n for u in graph.users(n) for t in u.inputs)]
    # A control edge from a Switch would not carry its branch.
    idle = [n for n in idle if not any(source.op in ops.SWITCH for source in n.sources())]
    graph.redirect({}, {node: list(node.sources()) for node in idle})
    retire(graph, idle)


def _joins(
    graph: Graph, safe: Container[Node], stops: Container[Node | None] = ()
) -> Iterator[tuple[Node, list[Column | None]]]:
    step = step_nodes(graph)
    for node in graph:
        if node.op in ("ConcatV2", "Pack") and len(node.inputs) >= _FEWEST_COLUMNS and node in step:
            is_concat = node.op == "ConcatV2"
            if _axis(graph, node, node.output()) and not graph.is_fed(node):
                inputs = node.inputs[:-1] if is_concat else node.inputs
                yield node, [_column(graph, tensor, safe, stops) for tensor in inputs]


def _axis(graph: Graph, node: Node, whole: Tensor) -> int | None:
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


def _column(
    graph: Graph, tensor: Tensor, safe: Container[Node], stops: Container[Node | None]
) -> Column | None:
    width, passed = _width(graph, tensor), []

    def keeps_rows(node: Node) -> bool:
        if node.op == "Identity":
            return True
        if node.op not in _VIEWS or _width(graph, node.output()) != width:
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


def _cut_of(graph: Graph, index: int, column: Column | None) -> tuple[Node, int] | None:
    """Equal for neighbouring columns that were neighbours in the same cut."""
    if column is None or (cut := column.origin.node) in graph.pinned:
        return None
    return (cut, column.origin.port - index) if cut.op in _CUTS else None


def _piece(build: Builder, cut: Node, columns: list[Column]) -> Tensor | None:
    """The part of the cut's input that these columns make up."""
    graph, whole, count = build.graph, cut.inputs[0], len(cut.dtypes)
    axis, total = _axis(graph, cut, whole), _width(graph, whole)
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


def _is_variable(tensor: Tensor) -> bool:
    """Whether it is a ref variable's own buffer, which later writes change."""
    while tensor.node.op in _VIEWS:
        tensor = tensor.node.inputs[0]
    return tensor.is_ref or variable_of(tensor) is not None


def _joined_row(graph: Graph, join: Node, rows: list[tuple[int, ...]]) -> list[int]:
    axis, row = (_axis(graph, join, join.output()) or 1) - 1, list(rows[0])
    if join.op == "Pack":
        return [*row[:axis], len(rows), *row[axis:]]
    return [*row[:axis], sum(each[axis] for each in rows), *row[axis + 1 :]]
