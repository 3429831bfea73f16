"""What the rewrites share: building ops that pick rows and add them up."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graphopt.analysis.frames import frames
from graphopt.analysis.gpus import gpus
from graphopt.analysis.placement import placement
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.rewrite.builder import Builder

SCOPE = "graphopt/push_down"
INDEX_BYTES = 4


class Refused(Exception):
    """Why a rewrite that applies is not made."""


class Builders:
    """A Builder beside any node of the graph as it is now, however it is edited later."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._where, self._frames = graph, placement(graph), frames(graph)
        self._gpus = gpus(graph)

    def beside(self, node: Node, on_cpu: bool = False, in_frame_of: Node | None = None) -> Builder:
        """`on_cpu` is for ids and sizes, which would otherwise go to a GPU and back."""
        is_open = self._where[node].type in (None, "GPU")
        device = self._where[node].cpu if on_cpu and is_open else self._gpus.beside(node)
        return Builder(self._graph, SCOPE, device, self._frames.of(in_frame_of or node).frame)


def outside_sources(nodes: Iterable[Node], without: Iterable[Node] = ()) -> list[Node]:
    """What these nodes wait for, other than one another and constants."""
    inside = dict.fromkeys(nodes)
    left_out = {*inside, *without}
    sources = (source for node in inside for source in node.sources() if source not in left_out)
    return [node for node in dict.fromkeys(sources) if node.op != "Const" or node.controls]


def flat(build: Builder, tensor: Tensor) -> Tensor:
    return build("Reshape", tensor, [-1])


def narrowed(build: Builder, indices: Tensor) -> Tensor:
    """As int32. An index that does not fit stays out of range, instead of wrapping into it."""
    if indices.dtype == tf.int64:
        indices = build("ClipByValue", indices, -1, tf.int32.max)
    return build.cast(indices, tf.int32)


def leading(build: Builder, shape: Tensor) -> Tensor:
    """A shape without its last dimension, the width of a row."""
    return build("StridedSlice", shape, [0], [-1], [1])


def numbered(build: Builder, shape: Tensor) -> Tensor:
    """0, 1, 2... in this shape."""
    return build("Reshape", build("Range", 0, build("Prod", shape, 0), 1), shape)


def members_of(
    build: Builder, positions: Tensor, total: Tensor, members: Tensor
) -> tuple[Tensor, Tensor]:
    """Which `members` are among one part's `positions` (of `total`), and where in them."""
    ranks = build("Range", 1, build("AddV2", build("Size", positions), 1), 1)
    found = build.gather(build("UnsortedSegmentSum", ranks, positions, total), members)
    which = flat(build, build("Where", build("Greater", found, 0)))
    return which, build("Sub", build.gather(found, which), 1)


def mean_divisor(build: Builder, counts: Tensor, op: str) -> Tensor | None:
    """The column by which a SparseSegment op or its gradient divides, for bags of these sizes."""
    if "Sum" in op:
        return None
    divisor = build("Reshape", build("Maximum", counts, 1), [-1, 1])
    return build("Sqrt", divisor) if "SqrtN" in op else divisor


class Path:
    """One of two ways to compute some rows. The one not taken gets no input and gives no rows.

    That needs no Switch, so the tensors of both can still be packed and fused with others.
    """

    def __init__(self, build: Builder, taken: Tensor) -> None:
        self._build, self._taken = build, build.cast(taken, tf.int32)
        self._end = build("Mul", self._taken, [np.iinfo(np.int32).max])

    def rows(self, tensor: Tensor) -> Tensor:
        return self._build("StridedSlice", tensor, [0], self._end, [1])

    def count(self, count: Tensor) -> Tensor:
        return self._build("Mul", count, self._taken)


Cost = Sequence[tuple[Tensor, int]]  # terms of a count and the bytes of each


def cheaper_path(build: Builder, first: Cost, second: Cost) -> tuple[Path, Path]:
    """Takes the first only in steps where it costs less."""

    def total(cost: Cost) -> Any:
        terms = [build("Mul", build.cast(count, tf.int64), size) for count, size in cost]
        return build("AddN", terms)

    is_first = build("Less", total(first), total(second))
    return Path(build, is_first), Path(build, build("LogicalNot", is_first))
