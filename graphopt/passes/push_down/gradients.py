"""Sends a pooled lookup's gradient as one row a bag, and spreads it over the ids on the ps."""

from collections.abc import Callable
from dataclasses import dataclass, field

from graphopt.analysis.effects import needs, step_nodes
from graphopt.analysis.frames import TOP, frames
from graphopt.analysis.joining import sums_in_any_order
from graphopt.analysis.lookups import idle_mask, picks_rows, splits_positions
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import shapes
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.pass_report import PassReport
from graphopt.passes.push_down.bags import Bag
from graphopt.passes.push_down.rows import (
    INDEX_BYTES,
    Builders,
    Path,
    Refused,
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

_SPARSE_GRADIENTS = ("SparseSegmentSumGrad", "SparseSegmentMeanGrad", "SparseSegmentSqrtNGrad")


@dataclass(eq=False)
class _Branch:
    """One part's rows of the gradient: a gather of them, a mask, reshapes. Empty if it is whole."""

    nodes: list[Node]
    receiver: Node  # a node on the ps that takes them


@dataclass(eq=False)
class Expansion:
    trunk: list[Node]  # the op that repeats each bag's gradient, then reshapes and a division
    width: int
    branches: list[_Branch] = field(default_factory=list)


def find_expansions(graph: Graph, bags: list[Bag], report: PassReport) -> list[Expansion]:
    known = shapes(graph)
    reduced = {known.of(bag.pool.inputs[0]): bag.width for bag in bags if bag.axes}
    indexed = {bag.pool.inputs[1]: bag.width for bag in bags if bag.picker is bag.pool}
    found = []
    for node in step_nodes(graph):
        if node.op in _SPARSE_GRADIENTS:
            width = indexed.get(node.inputs[1])
        elif node.op in ("BroadcastTo", "Tile"):
            width = reduced.get(known.of(node.output()))
        else:
            continue
        if width and sums_in_any_order(node.output().dtype):
            try:
                found.append(_trace(graph, node, width))
            except Refused as reason:
                report.skip(node.output().name, f"the gradient is sent row by row: {reason}")
    return found


def _trace(graph: Graph, start: Node, width: int) -> Expansion:
    known, where, needed = shapes(graph), placement(graph), needs(graph)

    def users(node: Node) -> list[Node]:
        return [user for user in graph.consumers(node.output()) if needed[user]]

    def follow(node: Node, also: Callable[[Node], bool]) -> list[Node]:
        """The node and those after it that keep its rows and their order."""
        nodes = [node]
        while len(after := users(nodes[-1])) == 1 and after[0].inputs[0].node is nodes[-1]:
            user = after[0]
            keeps_rows = user.op in ("Identity", "Reshape") or also(user)
            if not keeps_rows or (known.of(user.output()) or (None,))[-1] != width:
                break
            nodes.append(user)
        if known.rank(nodes[-1].output()) != 2:
            raise Refused("it is changed on the worker first")
        return nodes

    def divides_all(node: Node) -> bool:
        is_local = where.host(node) == where.host(start)
        return node.op == "RealDiv" and is_local and known.of(node.inputs[1]) == ()

    def masks_nothing(node: Node) -> bool:
        mask = idle_mask(graph, node.inputs[1]) if node.op == "Mul" else []
        return bool(mask) and not any(step.controls for step in mask[:-1])

    def receiver(last: Node) -> Node:
        hosts = {where.host(user) for user in users(last)}
        if len(hosts) != 1 or where.host(start) in hosts:
            raise Refused("it is changed on the worker first")
        return users(last)[0]

    source = known.of(start.inputs[0])
    if not source or (start.op == "Tile" and source[-1] != width):
        raise Refused("its shape is unknown")
    expansion = Expansion(follow(start, divides_all), width)
    parts = users(expansion.trunk[-1])
    if all(picks_rows(graph, n) and splits_positions(graph, n.inputs[1].node) for n in parts):
        for nodes in (follow(part, masks_nothing) for part in parts):
            expansion.branches.append(_Branch(nodes, receiver(nodes[-1])))
    else:
        expansion.branches.append(_Branch([], receiver(expansion.trunk[-1])))
    nodes = [*expansion.trunk, *(node for branch in expansion.branches for node in branch.nodes)]
    if not parts or any(node in graph.pinned or frames(graph).of(node) != TOP for node in nodes):
        raise Refused("it is fetched, or computed in a loop or a branch")
    return expansion


def expand_on_ps(
    graph: Graph, expansions: list[Expansion], builders: Builders, report: PassReport
) -> None:
    for expansion in expansions:
        report.rewrote("gradient expanded on the ps", expansion.trunk[0].name)
        build = builders.beside(expansion.trunk[0], on_cpu=True)
        compact = _compact(build, expansion)
        replacements, controls = {}, {}
        for branch in expansion.branches:
            path = [*expansion.trunk, *branch.nodes]
            ps = builders.beside(branch.receiver)
            replacements[path[-1]] = _expand(build, ps, compact, expansion, branch)
            masks = [mul.inputs[1].node for mul in branch.nodes if mul.op == "Mul"]
            # Optimizers make each part's gradient wait for the others', which need not be made.
            for end, node in enumerate(path[:-1], 1):
                controls[node] = outside_sources(path[:end], without=masks)
        orphans = [source for last in replacements for source in last.sources()]
        graph.redirect({}, controls)
        graph.replace(replacements)
        retire(graph, controls, orphans)


@dataclass(frozen=True)
class _Compact:
    """Row `i` of the gradient is `values[bags[i]]`; or, with `rows`, that adds to `rows[i]`."""

    values: Tensor
    bags: Tensor
    count: Tensor
    rows: Tensor | None = None


def _compact(build: Builder, expansion: Expansion) -> _Compact:
    start, *rest = expansion.trunk
    values = start.inputs[0]
    shape = leading(build, build("Shape", values))
    if start.op in _SPARSE_GRADIENTS:
        rows, bags = (narrowed(build, tensor) for tensor in start.inputs[1:3])
        ones = build("Fill", build("Shape", bags), build.constant(1, values.dtype))
        sizes = build("UnsortedSegmentSum", ones, bags, build("Prod", shape, 0))
        if divisor := mean_divisor(build, sizes, start.op):
            values = build("RealDiv", values, divisor)
        count = start.inputs[3]
    else:
        values = build("BroadcastTo", values, build.concat([shape, [expansion.width]]))
        bags = flat(build, build(start.op, numbered(build, shape), leading(build, start.inputs[1])))
        rows, count = None, build("Size", bags)
    for node in rest:
        if node.op == "RealDiv":
            values = build("RealDiv", values, node.inputs[1])
    return _Compact(build.reshape_rows(values, [expansion.width]), bags, count, rows)


def _expand(
    build: Builder, ps: Builder, whole: _Compact, expansion: Expansion, branch: _Branch
) -> Node:
    bags, rows, count = whole.bags, whole.rows, whole.count
    if branch.nodes:
        positions = branch.nodes[0].inputs[1]
        count = build("Size", positions)
        if whole.rows:
            which, rows = members_of(build, positions, whole.count, whole.rows)
            bags = build.gather(bags, which)
        else:
            bags = build.gather(bags, positions)
    waits = [control for node in (*expansion.trunk, *branch.nodes) for control in node.controls]
    bags = build.node("Identity", bags, after=waits).output()

    def spread(on: Builder, path: Path, values: Tensor) -> Tensor:
        if rows:
            return on(
                "SparseSegmentSumGrad", values, path.rows(rows), path.rows(bags), path.count(count)
            )
        return on.gather(values, path.rows(bags))

    row_bytes = expansion.width * whole.values.dtype.size
    bag_count = build("Prod", leading(build, build("Shape", whole.values)), 0)
    by_bag = [(bag_count, row_bytes), (build("Size", bags), INDEX_BYTES * (2 if rows else 1))]
    far, near = cheaper_path(build, by_bag, [(count, row_bytes)])
    spread_far = spread(ps, far, far.rows(whole.values))
    return ps.node("ConcatV2", [spread_far, spread(build, near, whole.values)], 0, fresh=True)
