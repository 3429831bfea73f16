"""What a lookup is: which ops pick rows, from which variable, and how a table's parts are joined.

Every op named here takes the table as its first input and the ids as its second.
"""

import re
from collections import defaultdict

import tensorflow as tf

from graphopt.analysis.effects import needs
from graphopt.analysis.frames import frames
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import constant, shapes, variable_of
from graphopt.graph import ops
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph, analysis
from graphopt.graph.node import Node, Tensor

AXIS_GATHERS = frozenset({"Gather", "GatherV2", "ResourceGather"})
GATHERS = AXIS_GATHERS | {"GatherNd", "ResourceGatherNd"}
SPARSE_POOL = re.compile(r"SparseSegment(Sum|Mean|SqrtN)(WithNumSegments)?")
STITCHES = frozenset({"DynamicStitch", "ParallelDynamicStitch"})
_KEEP_IDS = frozenset({"Identity", "Reshape", "ExpandDims", "ConcatV2"})
_READS = ("Identity", "ReadVariableOp")


def picks(op: str) -> bool:
    """Whether the op reads only the part of its first input that its second input names."""
    return op in GATHERS or bool(SPARSE_POOL.fullmatch(op))


def picks_rows(graph: Graph, node: Node) -> bool:
    """A gather along the first axis, so its result has one row for each id."""
    if node.op not in AXIS_GATHERS:
        return False
    axis = constant(graph, node.inputs[2]) if node.op == "GatherV2" else 0
    batched = node.op != "Gather" and node.attr("batch_dims").i
    return not batched and axis is not None and int(axis) == 0


def ids_of(graph: Graph, node: Node) -> Tensor | None:
    """The numbers of the rows that a gather or a sparse pool reads. None for any other node."""
    by_row = picks_rows(graph, node) or SPARSE_POOL.fullmatch(node.op)
    return node.inputs[1] if by_row and node.inputs[1].dtype in (tf.int32, tf.int64) else None


def table_of(node: Node) -> Node | None:
    """The variable, constant or resource argument that the node picks from, past any reads."""
    if not picks(node.op):
        return None
    table = node.inputs[0]
    while table.node.op in _READS:
        table = table.node.inputs[0]
    is_stored = table.is_handle or table.node.op == "Const"
    return variable_of(table) or (table.node if is_stored else None)


def table_filled_by(graph: Graph, node: Node, host: Device | None = None) -> Tensor | None:
    """For a node that spreads rows by id: a table of its shape, on `host` if that is given, in
    which all those ids are looked up.

    The lookups fail on the negative ids that a segment sum would pass over.
    """
    where, known, needed_by = placement(graph), shapes(graph), needs(graph)

    def checks(lookup: Node) -> bool:
        always = needed_by[lookup] >= needed_by[node]
        always &= frames(graph).of(lookup) == frames(graph).of(node)
        fits = known.stored(lookup.inputs[0]) == known.of(node.output())
        return (
            always and fits and host in (None, where.host(lookup)) and where[lookup].type != "GPU"
        )

    table, pending = None, list(node.inputs[1:2])
    while pending:
        ids = pending.pop()
        if found := next(filter(checks, _lookups_by_ids(graph).get(ids, ())), None):
            table = found.inputs[0]
        elif ids.node.op in _KEEP_IDS and not graph.is_fed(ids.node):
            pending += ids.node.inputs[: -1 if ids.node.op == "ConcatV2" else 1]
        else:
            return None
    return table


@analysis
def _lookups_by_ids(graph: Graph) -> dict[Tensor, list[Node]]:
    found = defaultdict(list)
    for node in graph:
        if ids := ids_of(graph, node):
            found[ids].append(node)
    return found


def is_whole_table(graph: Graph, tensor: Tensor) -> bool:
    """Whether it is the value of a variable that the graph picks rows from."""
    source = tensor.node
    while source.op in _READS:
        source = source.inputs[0].node
    views = [source] if source.op in ops.VARIABLES else []
    for view in views:
        users = graph.consumers(view.output())
        if any(picks(user.op) and user.inputs[0].node is view for user in users):
            return True
        views += [user for user in users if user.op in _READS]
    return False


def splits_positions(graph: Graph, node: Node) -> bool:
    """A DynamicPartition of 0, 1, 2..., whose outputs therefore hold each position once."""
    if node.op != "DynamicPartition" or graph.is_fed(node):
        return False
    counting = node.inputs[0].node
    if counting.op != "Range" or graph.is_fed(counting) or node.inputs[0].dtype != tf.int32:
        return False
    return [constant(graph, counting.inputs[port]) for port in (0, 2)] == [0, 1]


def stitches_a_split(graph: Graph, stitch: Node) -> bool:
    """Whether it puts each row of each part in a place of its own, and leaves no gaps."""
    positions = stitch.inputs[: len(stitch.inputs) // 2]
    split = positions[0].node
    return splits_positions(graph, split) and list(positions) == split.outputs


def idle_mask(graph: Graph, mask: Tensor) -> list[Node]:
    """The nodes that make this mask, if it is a column of ones. Else none.

    The gradient of a stitch masks out the rows that were overwritten, and a lookup's has none.
    """
    node, path = mask.node, []
    for op in ("Reshape", "Cast", "Equal", "GatherV2"):
        if node.op != op or graph.is_fed(node):
            return []
        path.append(node)
        node = node.inputs[0].node
    equal, gather = path[2:]
    if node.op not in STITCHES or not picks_rows(graph, gather) or graph.is_fed(node):
        return []
    positions, numbers = node.inputs[: len(node.inputs) // 2], node.inputs[len(node.inputs) // 2 :]
    is_own = (gather.inputs[1], equal.inputs[1]) in zip(positions, numbers, strict=True)
    is_column = set((shapes(graph).of(mask) or ())[1:]) == {1} and numbers[0].dtype.is_integer
    return [*path, node] if is_own and is_column and stitches_a_split(graph, node) else []
