"""Puts a fused op in the place of several writes, where nothing can tell them apart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import networkx as nx

from graphopt.analysis.shapes import controls_of
from graphopt.analysis.updates import DENSE_ADDS, READ
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.graph.order import ancestors
from graphopt.pass_report import PassReport
from graphopt.passes.fuse_updates import Settings
from graphopt.passes.fuse_updates.expressions import DENSIFY, Expressions, is_real, steps_with
from graphopt.passes.fuse_updates.guards import Guards
from graphopt.rewrite.builder import Builder
from graphopt.rewrite.cleanup import retire


class Unfit(Exception):
    """Why a chain that has an optimizer's form stays as it is."""


@dataclass(eq=False)
class Fusion:
    kind: str
    writes: list[Node]  # the last one follows all the others
    operands: Sequence[Tensor | None]  # where the chain ends: the gradient and the scalars
    # Adds the new nodes, to run after those given. Returns the one that runs last.
    build: Callable[[Builder, list[Node], Guards], Node]
    assumed: list[Node] = field(default_factory=list)  # constants whose values it relies on
    chain: dict[Node, None] = field(default_factory=dict)  # the writes and all up to the operands
    stateful: dict[Node, None] = field(default_factory=dict)  # those that come from a slot's value
    early: list[Node] = field(default_factory=list)  # other nodes that wait for only part of it


type Matcher = Callable[[Expressions, Node, Settings], Fusion | None]


def fuse(graph: Graph, matchers: Sequence[Matcher], settings: Settings, report: PassReport) -> None:
    anchors = [node for node in steps_with(graph, *DENSE_ADDS) if is_real(node.inputs[1])]
    if not anchors:
        return
    known, fusions, claimed = Expressions(graph), list[Fusion](), set[Node]()
    for matcher in matchers:
        for write in anchors:
            if write in claimed or not known.is_plain(write):
                continue
            try:
                fusion = matcher(known, write, settings)
                if fusion and claimed.isdisjoint(fusion.writes):
                    _trace(known, fusion)
                    fusions.append(fusion)
                    claimed.update(fusion.stateful)
            except Unfit as reason:
                report.skip(write.name, str(reason))
    tangled = _tangled(graph, fusions)
    guards, retired, orphans = Guards(graph), list[Node](), list[Node]()
    for fusion in fusions:
        final = fusion.writes[-1]
        if fusion in tangled:
            report.skip(final.name, "other work comes between its writes")
            continue
        report.rewrote(fusion.kind, final.name)
        waits = [c for node in fusion.chain for c in controls_of(node) if c not in fusion.stateful]
        done = fusion.build(known.beside(final.inputs[0].node), waits, guards)
        for node in fusion.stateful:
            graph.rewire(node, controls=())
        graph.redirect({}, {node: [done] for node in fusion.stateful})
        retired += [*fusion.chain, *fusion.assumed, *fusion.early]
        orphans += [tensor.node for tensor in fusion.operands if tensor]
    retire(graph, retired, orphans)
    guards.finish()


def _trace(known: Expressions, fusion: Fusion) -> None:
    """Finds the nodes that the fusion replaces, and checks that nothing else relies on them."""
    graph, operands = known.graph, set(fusion.operands)

    def visit(node: Node) -> bool:
        if node not in fusion.chain:
            fusion.chain[node] = None
            taken = node.inputs[:2] if node.op == DENSIFY else node.inputs
            inner = [visit(t.node) for t in taken if t not in operands and not t.is_handle]
            if any(inner) or node.op == READ or node in fusion.writes:
                fusion.stateful[node] = None
        return node in fusion.stateful

    for write in fusion.writes:
        visit(write)
    variables = [node.inputs[0].node for node in fusion.writes]
    if len({known.where.device(variable) for variable in variables}) > 1:
        raise Unfit("its slots are not on its variable's device")
    if not all(map(known.is_plain, fusion.chain)):
        raise Unfit("part of it is fetched or fed")
    if len({known.needs[write] for write in fusion.writes}) > 1:
        raise Unfit("one of its writes may run without the others")
    users = (u for node in fusion.stateful for t in node.outputs for u in graph.consumers(t))
    if any(u not in fusion.stateful and (known.needs[u] or not graph.closed) for u in users):
        raise Unfit("a value inside it is used elsewhere")
    if not graph.closed and len(fusion.writes) > 1:
        late = nx.descendants(graph.dag, fusion.writes[-1])
        waiters = (user for node in fusion.stateful for user in graph.users(node))
        fusion.early = [
            node
            for layer in nx.bfs_layers(graph.dag, list(dict.fromkeys(waiters)))
            for node in layer
            if node not in late and node not in fusion.stateful
        ]
        if any(node in graph.pinned for node in fusion.early):
            raise Unfit("one of its writes may run without the others")


def _tangled(graph: Graph, fusions: list[Fusion]) -> set[Fusion]:
    """Those that would have to wait for themselves, were each a single node."""
    owner = {node: fusion for fusion in fusions for node in fusion.stateful}
    before = ancestors(owner)
    if not any(
        user in before and owner.get(user) is not fusion
        for node, fusion in owner.items()
        for user in graph.users(node)
    ):
        return set()
    merged: nx.DiGraph[Node | Fusion] = nx.DiGraph()
    merged.add_edges_from(
        (owner.get(source, source), owner.get(node, node))
        for node in before
        for source in node.sources()
    )
    loops = (group for group in nx.strongly_connected_components(merged) if len(group) > 1)
    return {each for group in loops for each in group if isinstance(each, Fusion)}
