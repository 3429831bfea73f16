"""What a sparse gradient looks like on the wire, and whether its repeated ids may be summed."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from graphopt.analysis.collectives import SparseAllReduce
from graphopt.analysis.effects import step_nodes
from graphopt.analysis.joining import sums_in_any_order
from graphopt.analysis.shapes import constant, shapes, static
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.passes.fuse_collectives.rows import MOST_ROWS, Row

# Ops that add rows up by id, with the positions of the ids and of the rows.
_ADDERS = {
    "ResourceScatterAdd": (1, 2),
    "ResourceScatterSub": (1, 2),
    "UnsortedSegmentSum": (1, 0),
}


class Format(NamedTuple):
    id_dtype: str
    dtype: str
    row: Row
    is_summed: bool


def format_of(graph: Graph, replicas: Sequence[SparseAllReduce], sum_repeats: bool) -> Format:
    gradient = replicas[0]
    dense = _dense_shape(graph, gradient)
    is_summed = (
        sum_repeats
        and dense is not None
        and dense[0] <= MOST_ROWS
        and sums_in_any_order(gradient.rows.dtype)
        and all(_adders(graph, each) is not None for each in replicas)
    )
    return Format(gradient.ids.dtype.name, gradient.rows.dtype.name, dense and dense[1:], is_summed)


def needless_sums(graph: Graph, gradient: SparseAllReduce) -> dict[Tensor, Tensor]:
    """An optimizer's own sum of repeats, with what gives the same once no id is repeated."""
    same = {}
    for adder in _adders(graph, gradient) or ():
        unique = adder.inputs[1].node
        if unique.op == "Unique" and not (unique.controls or adder.controls):
            same[unique.output()] = unique.inputs[0]
            if _is_length(adder.inputs[2], unique.output()):
                same[adder.output()] = adder.inputs[0]
    return same


def _dense_shape(graph: Graph, gradient: SparseAllReduce) -> tuple[int, ...] | None:
    """The table's shape. Unlike that of the rows, every worker knows it alike."""
    if (tensor := gradient.dense_shape) is None:
        return None
    while tensor.node.op in ("Identity", "Cast"):
        tensor = tensor.node.inputs[0]
    dims = None
    if tensor.node.op in ("Shape", "VariableShape"):
        dims = static(shapes(graph).stored(tensor.node.inputs[0]))
    elif (value := constant(graph, tensor)) is not None and value.ndim == 1:
        dims = tuple(value.tolist())
    if not dims or min(dims) < 1:
        return None
    fits = tf.TensorShape([None, *dims[1:]]).is_compatible_with(shapes(graph).of(gradient.rows))
    return dims if fits else None


def _adders(graph: Graph, gradient: SparseAllReduce) -> list[Node] | None:
    """The ops that add its rows up by id, if nothing else sees its rows or its ids."""
    step = step_nodes(graph)
    rows, ids = {gradient.branch.output(0)}, {gradient.branch.output(1)}
    adders: dict[Node, None] = {}
    pending = [gradient.branch.output(0), gradient.branch.output(1)]
    while pending:
        tensor = pending.pop()
        for user in graph.consumers(tensor):
            if user not in step:
                continue
            if user in graph.pinned:
                return None
            if user.op in _ADDERS:
                adders[user] = None
            elif tensor in rows and _scales(graph, user, tensor):
                rows.add(user.output())
                pending.append(user.output())
            elif tensor in ids and (renamed := _renames(user, tensor)):
                ids.add(renamed)
                pending.append(renamed)
            else:
                return None
    for adder in adders:
        by, added = (adder.inputs[port] for port in _ADDERS[adder.op])
        if by not in ids or added not in rows:
            return None
    return list(adders)


def _scales(graph: Graph, node: Node, rows: Tensor) -> bool:
    """Whether it multiplies every row by the same number."""
    if node.op in ("Identity", "Neg"):
        return True
    others = [tensor for tensor in node.inputs if tensor != rows]
    is_linear = node.op == "Mul" or (node.op == "RealDiv" and node.inputs[0] == rows)
    return is_linear and len(others) == 1 and shapes(graph).rank(others[0]) == 0


def _renames(node: Node, ids: Tensor) -> Tensor | None:
    """Its output that is equal just where the ids are."""
    if node.op == "Unique":
        return node.output(1)
    is_wider = node.op == "Cast" and node.output().dtype in (ids.dtype, tf.int64)
    return node.output() if node.op == "Identity" or is_wider else None


def _is_length(count: Tensor, vector: Tensor) -> bool:
    node = count.node
    if node.op == "StridedSlice" and node.attr("shrink_axis_mask").i == 1:
        node = node.inputs[0].node
        return node.op == "Shape" and node.inputs[0] == vector
    return node.op == "Size" and node.inputs[0] == vector
