"""Finds lookups whose rows are only added up in bags, and decides which are worth pooling."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import tensorflow as tf

from graphopt.analysis.effects import effects, needs, step_nodes, union
from graphopt.analysis.frames import frames
from graphopt.analysis.lookups import GATHERS, SPARSE_POOL, STITCHES, picks_rows, stitches_a_split
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import constant, shapes
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.graph.order import ancestors
from graphopt.graph.protos import Shape
from graphopt.pass_report import PassReport
from graphopt.passes.push_down.rows import Refused

REDUCTIONS = ("Sum", "Mean")
_SEGMENT_SUMS = ("SegmentSum", "UnsortedSegmentSum")
# What `embedding_lookup` applies to ids on their way to a part. Every id gets through.
_ROUTING = (
    *("DynamicPartition", "FloorDiv", "FloorMod", "Sub", "Select", "SelectV2"),
    *("Reshape", "Identity", "Cast"),
)
_WEIGHT_GRADIENT = ("Mul", "Sum", "Reshape", "Identity")
_LONGEST_CHAIN = 16

# Pooling adds a few dozen small ops for each part, which these savings pay for.
_LEAST_SAVED_A_BAG = 2048  # bytes, for each part
_LEAST_ROW_BYTES = 256  # routing an id takes about as long as sending a narrower row
_LEAST_TABLE_BYTES = 1 << 16


@dataclass(eq=False)
class Bag:
    pool: Node
    gathers: list[Node]  # on the ps tasks, one for each part of the table
    chain: list[Node]  # from them to the pool: a stitch, reshapes, a gather, a Mul by weights
    width: int = 0
    axes: list[int] = field(default_factory=list)  # that a Sum or Mean reduces
    shape: Shape = None  # of the result
    shape_users: list[Node] = field(default_factory=list)
    unused: list[Node] = field(default_factory=list)  # computed from the rows, only waited for

    @property
    def nodes(self) -> list[Node]:
        return [*self.gathers, *self.chain]

    @property
    def stitch(self) -> Node | None:
        return next((node for node in self.chain if node.op in STITCHES), None)

    @property
    def picker(self) -> Node | None:
        """The op that repeats the rows of distinct ids, if the ids were made distinct."""
        if SPARSE_POOL.fullmatch(self.pool.op):
            return self.pool
        return next((node for node in self.chain if node.op in GATHERS), None)

    def weights(self, product: Node) -> Tensor:
        return product.inputs[product.inputs[0].node in self.nodes]


def find_bags(graph: Graph, report: PassReport) -> list[Bag]:
    candidates = [
        bag
        for node in step_nodes(graph)
        if node.op in REDUCTIONS or node.op in _SEGMENT_SUMS or SPARSE_POOL.fullmatch(node.op)
        if (bag := _match(graph, node))
    ]
    reasons: dict[Node, Refused] = {}

    def passing(bags: list[Bag], check: Callable[[Graph, Bag], None]) -> list[Bag]:
        passed = []
        for bag in bags:
            try:
                check(graph, bag)
                passed.append(bag)
            except Refused as reason:
                reasons.update(dict.fromkeys(bag.gathers, reason))
        return passed

    bags = passing(passing(candidates, _check_form), _check_gain)
    bags = passing(bags, partial(_check_other_users, before_pools=ancestors(b.pool for b in bags)))
    pooled = {gather for bag in bags for gather in bag.gathers}
    for gather, reason in reasons.items():
        if gather not in pooled:
            report.skip(gather.output().name, f"not pooled: {reason}")
    return bags


def _match(graph: Graph, pool: Node) -> Bag | None:
    where = placement(graph)

    def is_lookup(node: Node) -> bool:
        if not picks_rows(graph, node):
            return False
        return where.host(node) == where.host(node.inputs[0].node) != where.host(pool)

    def trace(node: Node, below: list[Node]) -> Bag | None:
        if is_lookup(node):
            return Bag(pool, [node], below)
        if node.op in STITCHES:
            parts = [tensor.node for tensor in node.inputs[len(node.inputs) // 2 :]]
            return Bag(pool, parts, [node, *below]) if all(map(is_lookup, parts)) else None
        if len(below) == _LONGEST_CHAIN:
            return None
        if node.op == "Mul" and all(other.op == "Identity" for other in below):
            return trace(node.inputs[0].node, [node, *below]) or trace(
                node.inputs[1].node, [node, *below]
            )
        if node.op in ("Identity", "Reshape") or picks_rows(graph, node):
            return trace(node.inputs[0].node, [node, *below])
        return None

    return trace(pool.inputs[0].node, [])


def _check_form(graph: Graph, bag: Bag) -> None:
    known, pool = shapes(graph), bag.pool
    tables = [known.stored(gather.inputs[0]) for gather in bag.gathers]
    widths = {table[1] if table and len(table) == 2 else None for table in tables}
    widths |= {(known.of(node.output()) or (None,))[-1] for node in bag.nodes}
    if len(widths) != 1 or not (width := widths.pop()):
        raise Refused("the rows are not vectors of one known width")
    bag.width, bag.shape = width, known.of(pool.output())
    if pool.output().dtype not in (tf.float32, tf.float64):
        raise Refused("partial sums of this type would lose precision")
    if any(node in graph.pinned for node in bag.nodes):
        raise Refused("the rows are fetched or fed")
    if any(node.controls for node in bag.chain):
        raise Refused("the rows wait for another op on their way")
    if len({frames(graph).of(node) for node in (*bag.nodes, pool)}) > 1:
        raise Refused("the lookup and the sum are in different branches")

    rank = known.rank(pool.inputs[0]) or 0
    if pool.op in REDUCTIONS:
        axes = constant(graph, pool.inputs[1])
        bag.axes = [] if axes is None else sorted({int(axis) % rank for axis in axes.flat})
        if not bag.axes or bag.axes[-1] == rank - 1:
            raise Refused("the reduction is not over ids alone")
    elif known.rank(pool.inputs[2 if bag.picker is pool else 1]) != rank - 1:
        raise Refused("the segments do not number the rows one by one")
    for product in (node for node in bag.chain if node.op == "Mul"):
        shape = known.of(weights := bag.weights(product))
        if weights.node in bag.nodes or not shape or len(shape) != rank or shape[-1] != 1:
            raise Refused("the weights are not one number for each row")
    if bag.stitch and not stitches_a_split(graph, bag.stitch):
        raise Refused("the table's parts are not stitched as embedding_lookup does it")
    pickers = [node for node in (*bag.chain, pool) if node is bag.picker or picks_rows(graph, node)]
    if len(pickers) > 1 or (bag.picker and not _uses_every_row(graph, bag, bag.picker)):
        raise Refused("some rows may be in no bag, and a bad id among them must still fail")


def _uses_every_row(graph: Graph, bag: Bag, picker: Node) -> bool:
    index = picker.inputs[1]
    while index.node.op in ("Identity", "Reshape") and not graph.is_fed(index.node):
        index = index.node.inputs[0]
    if index.node.op not in ("Unique", "UniqueWithCounts") or index.port != 1:
        return False
    if graph.is_fed(index.node) or shapes(graph).rank(picker.inputs[0]) != 2:
        return False
    for gather in bag.gathers:
        sources = [gather.inputs[1]]
        for tensor in sources:
            if tensor.node.op in _ROUTING and not graph.is_fed(tensor.node):
                sources += [source for source in tensor.node.inputs if source not in sources]
        if index.node.output() not in sources:
            return False
    return True


def _check_gain(graph: Graph, bag: Bag) -> None:
    """Refuses what seldom beats sending distinct rows. For the rest, each step decides."""
    known, parts = shapes(graph), len(bag.gathers)
    row_bytes = bag.width * bag.pool.output().dtype.size
    rows = sum((known.stored(gather.inputs[0]) or (None,))[0] or math.inf for gather in bag.gathers)
    bags = (known.size(bag.pool.output()) or 0) // bag.width
    if rows * row_bytes < _LEAST_TABLE_BYTES or rows <= bags * parts:
        raise Refused("the table is small, so its distinct rows cost less")
    if row_bytes < _LEAST_ROW_BYTES:
        raise Refused("the rows are narrow, so sending the distinct ones costs little")
    longest = _longest_bag(graph, bag)
    if longest is not None and (longest - parts) * row_bytes < _LEAST_SAVED_A_BAG * parts:
        raise Refused("the bags are short, so sending distinct rows costs little")


def _longest_bag(graph: Graph, bag: Bag) -> int | None:
    known = shapes(graph)
    if bag.axes:
        dims = [(known.of(bag.pool.inputs[0]) or ())[axis] for axis in bag.axes]
        return None if None in dims else math.prod(filter(None, dims))
    # Feature columns make a sparse tensor from a dense one, whose last axis bounds a bag.
    node = bag.pool.inputs[2 if bag.picker is bag.pool else 1].node
    for _ in range(_LONGEST_CHAIN):
        if node.op == "Where":
            dense = known.of(node.inputs[0])
            return dense[-1] if dense and len(dense) > 1 else None
        if not node.inputs or node.op.startswith(("SparseCross", "Concat", "SparseConcat")):
            break
        node = node.inputs[0].node
    return None


def _check_other_users(graph: Graph, bag: Bag, before_pools: dict[Node, None]) -> None:
    """The rows will never be made. Their shape can be worked out, but nothing may need them."""
    needed, inside = needs(graph), [*bag.nodes, bag.pool]
    waiters = []
    pending = bag.nodes
    for node in pending:
        for user in graph.users(node):
            if not needed[user] or user in (*inside, *bag.unused, *bag.shape_users):
                continue
            if all(tensor.node is not node for tensor in user.inputs):
                waiters.append(user)
            elif user.op == "Shape" and node in inside:
                bag.shape_users.append(user)
            # An optimizer waits for the gradient of the weights even where nothing uses it.
            elif user.op in _WEIGHT_GRADIENT and user not in graph.pinned:
                bag.unused.append(user)
                pending.append(user)
            else:
                raise Refused("the step also uses the single rows")
    others = [*waiters, *bag.shape_users]  # these will wait for the pooled result
    if any(needed[gather] != needed[bag.pool] for gather in bag.gathers):
        raise Refused("another fetch needs the lookup and not the sum")
    if any(node in before_pools for node in (*others, *bag.unused)):
        raise Refused("the rows or their shape are needed before a sum")
    if others and effects(graph)[bag.pool] != union(effects(graph)[node] for node in bag.gathers):
        raise Refused("the sum follows a side effect that the lookup does not")
