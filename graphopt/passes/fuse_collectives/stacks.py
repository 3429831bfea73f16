"""The rows of several gradients in one tensor, with as few copies as can be.

Beside a distributed dataset, TensorFlow has freed memory given back to the system at once. Each
large tensor then costs a page fault every 4 KiB, which is more than filling it does.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from graphopt.analysis.dims import Sizes
from graphopt.analysis.shapes import constant, shapes, static
from graphopt.graph.graph import Graph
from graphopt.graph.node import Tensor
from graphopt.graph.order import ancestors
from graphopt.passes.fuse_collectives.signature import Link
from graphopt.rewrite.builder import Builder
from graphopt.rewrite.columns import FEWEST_COLUMNS, column_of, cut_of, piece_of, waits_of


class Stack(NamedTuple):
    tensor: Tensor
    picks: Tensor | None = None  # the rows that count, in their order, unless all do

    def in_order(self, build: Builder) -> Tensor:
        return build.gather(self.tensor, self.picks) if self.picks else self.tensor


def stacked(link: Link, gradients: Sequence[Tensor]) -> tuple[Stack, Tensor]:
    """Their rows, and how many each has."""
    if link.device is link.host and (found := _side_by_side(link.host, gradients)):
        return found
    dims = link.host("Pack", link.device.node("ShapeN", gradients).outputs, axis=1)
    return Stack(link.device.concat(gradients)), link.host.gather(dims, 0)


def spell_out_cuts(graph: Graph, gradients: Iterable[Tensor]) -> None:
    """A concatenation's gradient is cut by sizes that the step works out. Makes them constants."""
    sources = (rows.node.inputs[0].node for rows in gradients if rows.node.op == "Reshape")
    cuts = [node for node in dict.fromkeys(sources) if node.op == "SplitV"]
    cuts = [cut for cut in cuts if constant(graph, cut.inputs[2]) is not None]
    if not cuts:
        return
    known = Sizes(graph, ancestors(cut.inputs[1].node for cut in cuts), {})
    for cut in cuts:
        whole, sizes, axis = cut.inputs
        if (numbers := known.numbers(sizes)) is not None:
            spelled = Builder(graph, cut.name, cut.proto.device).constant(numbers, sizes.dtype)
            graph.rewire(cut, [whole, spelled, axis])
            shapes(graph).forget([cut])


def _side_by_side(build: Builder, gradients: Sequence[Tensor]) -> tuple[Stack, Tensor] | None:
    """For the lookups that a model joins: the tensor that their gradients are cut from."""
    graph, count = build.graph, len(gradients)
    shape = shapes(graph).of(gradients[0])
    if count < FEWEST_COLUMNS or not shape or (row := static(shape[1:])) is None:
        return None
    # A gradient is reshaped to the number of its ids, which the exchange checks anyway.
    reshapes = {rows.node for rows in gradients if rows.node.op == "Reshape"}
    found = [column_of(graph, rows, reshapes, ()) for rows in gradients]
    cuts = {cut_of(graph, *numbered) for numbered in enumerate(found)}
    if None in cuts or len(cuts) > 1:
        return None
    columns = [column for column in found if column]
    cut = columns[0].origin.node
    if cut.proto.device != str(build.device) or not (piece := piece_of(build, cut, columns)):
        return None
    rows = build("Reshape", piece, [-1, *row], after=waits_of(columns))
    grid = build.reshape_rows(build("Range", 0, build.gather(build("Shape", rows), 0), 1), [count])
    picks = build("Reshape", build("Transpose", grid, [1, 0]), [-1])
    return Stack(rows, picks), build("Fill", [count], build.gather(build("Shape", grid), 0))
