"""Where columns were only just cut from one tensor, both the cut and the model's join can go."""

import itertools
import math
from collections.abc import Container, Iterator

from graphopt.analysis.effects import needs, step_nodes
from graphopt.analysis.frames import frames
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import shapes, static
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.pass_report import PassReport
from graphopt.passes.fuse_and_shard.stages import Stage
from graphopt.passes.fuse_and_shard.units import Unit
from graphopt.rewrite.builder import Builder
from graphopt.rewrite.cleanup import retire, swap
from graphopt.rewrite.columns import (
    CUTS,
    FEWEST_COLUMNS,
    Column,
    column_axis,
    column_of,
    cut_of,
    piece_of,
    waits_of,
)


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
            if len(set(outputs)) == len(outputs) >= FEWEST_COLUMNS:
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
        numbered = itertools.groupby(enumerate(columns), lambda at: cut_of(graph, *at))
        for key, run in ((key, list(run)) for key, run in numbered):
            taken = [join.inputs[index] for index, _ in run]
            found = [column for _, column in run if column]
            passed = [node for column in found for node in column.passed]
            whole = join.op == "ConcatV2" or len(run) == len(columns)
            piece = None
            if key and whole and len(run) >= FEWEST_COLUMNS:
                cut = found[0].origin.node
                if where.host(cut) == where.host(join) and context.of(cut) == context.of(join):
                    piece = piece_of(build, cut, found)
            if piece is None:
                inputs += taken
                continue
            row = _joined_row(graph, join, [static((known.of(t) or ())[1:]) or () for t in taken])
            inputs.append(build("Reshape", piece, [-1, *row], after=waits_of(found)))
            bypassed += [cut, *passed]
            report.rewrote("rejoined columns", join.name, f"{len(run)} columns")
        if len(inputs) < len(columns):
            operands = [inputs, join.inputs[-1]] if len(inputs) > 1 else inputs
            op = "ConcatV2" if len(inputs) > 1 else "Identity"
            swaps[join] = build.node(op, *operands, after=join.controls, fresh=True)
    swap(graph, swaps, bypassed)
    # A gradient waits for its whole split, which would keep that running.
    idle = [n for n in dict.fromkeys(bypassed) if n in graph and n.op in CUTS]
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
        if node.op in ("ConcatV2", "Pack") and len(node.inputs) >= FEWEST_COLUMNS and node in step:
            is_concat = node.op == "ConcatV2"
            if column_axis(graph, node, node.output()) and not graph.is_fed(node):
                inputs = node.inputs[:-1] if is_concat else node.inputs
                yield node, [column_of(graph, tensor, safe, stops) for tensor in inputs]


def _joined_row(graph: Graph, join: Node, rows: list[tuple[int, ...]]) -> list[int]:
    axis, row = (column_axis(graph, join, join.output()) or 1) - 1, list(rows[0])
    if join.op == "Pack":
        return [*row[:axis], len(rows), *row[axis:]]
    return [*row[:axis], sum(each[axis] for each in rows), *row[axis + 1 :]]
