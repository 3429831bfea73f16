"""Adds up each bag's rows on the ps tasks, in steps where that sends less than distinct rows do.

The ops between the lookup and the sum are replayed on the rows' positions instead of the rows.
That tells which rows go into which bag, and fails wherever the original would have.
"""

from dataclasses import dataclass

import numpy as np

from graphopt.analysis.shapes import controls_of
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.pass_report import PassReport
from graphopt.passes.push_down.bags import Bag
from graphopt.passes.push_down.rows import (
    INDEX_BYTES,
    Builders,
    cheaper_path,
    flat,
    leading,
    mean_divisor,
    members_of,
    narrowed,
    numbered,
    outside_sources,
)
from graphopt.rewrite.builder import Builder
from graphopt.rewrite.cleanup import retire

_COPIES_PER_SEND = 4  # a rough figure: sending a row takes as long as copying it this many times


@dataclass(frozen=True)
class _Members:
    """For each row that goes into a bag: its position in a lookup, its bag, and its weight."""

    positions: Tensor
    segments: Tensor
    weights: Tensor | None


@dataclass(frozen=True)
class _Bags:
    segments: Tensor
    count: Tensor
    is_sorted: bool
    divisor: Tensor | None = None
    shape: Tensor | None = None  # of the result, unless that is a row for each bag


def pool_on_ps(graph: Graph, bags: list[Bag], builders: Builders, report: PassReport) -> None:
    for bag in bags:
        report.rewrote("pool on the ps", bag.pool.name, f"in {len(bag.gathers)} part(s)")
        _pool(graph, bag, builders)


def _pool(graph: Graph, bag: Bag, builders: Builders) -> None:
    build = builders.beside(bag.pool, on_cpu=True)
    positions, weights = _replay(build, bag)
    last = positions[bag.pool.inputs[0].node]
    bags = _reduced_bags(build, bag, last) if bag.axes else _segment_bags(build, bag, last)
    last = build.gather(last, bag.pool.inputs[1]) if bag.picker is bag.pool else last
    everyone = _Members(flat(build, last), bags.segments, weights)

    sums, lookups = [], {}
    for part, gather in enumerate(bag.gathers):
        members = everyone
        if stitch := bag.stitch:
            total = build("Size", positions[stitch])
            which, where = members_of(build, stitch.inputs[part], total, everyone.positions)
            own_weights = weights and build.gather(weights, which)
            members = _Members(where, build.gather(bags.segments, which), own_weights)
        ps = builders.beside(gather)
        partial, lookups[gather] = _sum_part(build, ps, bag, gather, members, bags)
        sums.append(partial)
    result = sums[0] if len(sums) == 1 else build("AddN", sums)
    if bags.divisor:
        result = build("RealDiv", result, bags.divisor)
    if bags.shape:
        result = build("Reshape", result, bags.shape)
    pooled = builders.beside(bag.pool).node(
        "EnsureShape", result, shape=bag.shape, after=controls_of(bag.pool), fresh=True
    )

    replacements = {bag.pool: pooled}
    for user in bag.shape_users:
        shape = build.concat([build("Shape", positions[user.inputs[0].node]), [bag.width]])
        shape = build.cast(shape, user.output().dtype)
        after = [result.node, *user.controls]  # a write that waited for it must still wait
        replacements[user] = build.node("Identity", shape, after=after, fresh=True)
    waits = [result.node, *outside_sources(bag.unused, without=bag.nodes)]
    controls = {node: [result.node] for node in bag.chain} | dict.fromkeys(bag.unused, waits)
    graph.redirect({}, controls | lookups)
    orphans = [tensor.node for tensor in bag.pool.inputs]
    graph.replace(replacements)
    ends = [user for node in bag.unused for user in graph.users(node) if not graph.users(user)]
    retire(graph, [*bag.nodes, *bag.unused], [*orphans, *(n for n in ends if n.op == "Identity")])


def _replay(build: Builder, bag: Bag) -> tuple[dict[Node, Tensor], Tensor | None]:
    """For each node's rows, their positions in the lookup; and the column of weights."""
    positions = {node: numbered(build, build("Shape", node.inputs[1])) for node in bag.gathers}
    current, weights = positions[bag.gathers[0]], None
    for node in bag.chain:
        if node is bag.stitch:
            total = build("AddN", [build("Size", gather.inputs[1]) for gather in bag.gathers])
            current = build("Range", 0, total, 1)
        elif node.op == "Reshape":
            current = build("Reshape", current, leading(build, node.inputs[1]))
        elif node is bag.picker:
            current = build.gather(current, node.inputs[1])
        elif node.op == "Mul":
            weights = build("Squeeze", bag.weights(node), squeeze_dims=[-1])
            shape = build("BroadcastArgs", build("Shape", current), build("Shape", weights))
            current = build("BroadcastTo", current, shape)
            weights = build("Reshape", build("BroadcastTo", weights, shape), [-1, 1])
        positions[node] = current
    return positions, weights


def _reduced_bags(build: Builder, bag: Bag, positions: Tensor) -> _Bags:
    """The bags of a Sum or a Mean."""
    assert bag.shape is not None
    keep_dims = bag.pool.attr("keep_dims").b
    rank = len(bag.shape) - 1 + (0 if keep_dims else len(bag.axes))
    kept = np.setdiff1d(np.arange(rank), bag.axes).tolist()
    shape = build("Shape", positions)
    one_each = build("SelectV2", np.isin(np.arange(rank), kept), shape, 1)
    divisor = build.cast(build("Prod", build.gather(shape, bag.axes), 0), bag.pool.output().dtype)
    return _Bags(
        segments=flat(build, build("BroadcastTo", numbered(build, one_each), shape)),
        count=build("Prod", one_each, 0),
        is_sorted=kept == list(range(len(kept))),
        divisor=divisor if bag.pool.op == "Mean" else None,
        shape=build.concat([one_each if keep_dims else build.gather(shape, kept), [bag.width]]),
    )


def _segment_bags(build: Builder, bag: Bag, positions: Tensor) -> _Bags:
    """Counting with the pool's own kind of op also rejects the segments that it would."""
    pool = bag.pool
    ones = build("Fill", build("Shape", positions), build.constant(1, pool.output().dtype))
    counts = build(pool.op.replace("Mean", "Sum").replace("SqrtN", "Sum"), ones, *pool.inputs[1:])
    return _Bags(
        segments=narrowed(build, flat(build, pool.inputs[2 if bag.picker is pool else 1])),
        count=build("Size", counts),
        is_sorted=pool.op != "UnsortedSegmentSum",
        divisor=mean_divisor(build, counts, pool.op),
    )


def _sum_part(
    build: Builder, ps: Builder, bag: Bag, gather: Node, members: _Members, bags: _Bags
) -> tuple[Tensor, list[Node]]:
    """One part's share of every bag, and the two lookups that stand in for `gather`."""
    table, ids, *axis = gather.inputs
    ids, index, weights = flat(build, ids), members.positions, members.weights
    if not bag.picker:
        ids, repeats = build.node("Unique", ids).outputs
        index = build.gather(repeats, index)
    row_bytes = bag.width * gather.output().dtype.size
    member_bytes = ids.dtype.size + INDEX_BYTES + (weights.dtype.size if weights else 0)
    member_bytes += row_bytes // _COPIES_PER_SEND  # the ps copies a row each time it is used
    pooling, sending = cheaper_path(
        build,
        [(bags.count, row_bytes), (build("Size", index), member_bytes)],
        [(build("Size", ids), row_bytes + ids.dtype.size)],
    )
    far, near = (
        ps.copy(gather, [table, wanted, *axis], gather.controls)
        for wanted in (build.gather(ids, pooling.rows(index)), sending.rows(ids))
    )
    # Exactly this form is one that fuse_and_shard can split over a table's shards.
    rows = ps("Mul", far.output(), pooling.rows(weights)) if weights else far.output()
    segments, count = pooling.rows(members.segments), pooling.count(bags.count)
    pooled = ps("UnsortedSegmentSum", rows, segments, count)

    index, segments = sending.rows(index), sending.rows(members.segments)
    count = sending.count(bags.count)
    if bags.is_sorted and not weights:
        sent = build("SparseSegmentSumWithNumSegments", near.output(), index, segments, count)
    else:
        rows = build.gather(near.output(), index)
        rows = build("Mul", rows, sending.rows(weights)) if weights else rows
        sent = build("UnsortedSegmentSum", rows, segments, count)
    return build.concat([pooled, sent]), [far, near]
