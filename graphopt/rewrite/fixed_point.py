"""Applies the rules that have no table until none matches, and then the partitions."""

from collections.abc import Iterable

from graphopt.analysis.frames import frames
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import controls_of, shapes
from graphopt.errors import ConfigError, GraphError
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node
from graphopt.pass_report import PassReport
from graphopt.rewrite.builder import Builder
from graphopt.rewrite.cleanup import swap
from graphopt.rewrite.partitions import partitioned
from graphopt.rewrite.patterns import Call, Literal, Name, Term
from graphopt.rewrite.rules import Partition, Rule
from graphopt.rewrite.sharding import shard_all
from graphopt.rewrite.subgraphs import Subgraph, matched

_MOST_ROUNDS = 8  # of those that leave the graph no smaller
_MOST_MATCHES_A_NODE = 4


def apply_rules(
    graph: Graph, rules: list[Rule], partitions: Iterable[Partition], report: PassReport
) -> None:
    rounds, matches = _MOST_ROUNDS, _MOST_MATCHES_A_NODE * len(graph)
    while rules:
        size, refusals, fired = len(graph), PassReport(report.name), []
        for rule in rules:
            found = list(matched(graph, rule, refusals))
            if not (made := (shard_all if rule.split else _fuse_all)(graph, found, report)):
                continue
            fired.append(rule.name)
            if (matches := matches - made) < 0 or not rounds:
                raise ConfigError(f"rule {rule.name!r} never ends: it matches what the rules make")
        if not fired:
            report.skipped += refusals.skipped  # those of earlier rounds may have been overcome
            break
        rounds -= len(graph) >= size
    for partition in partitions:
        shard_all(graph, list(partitioned(graph, partition, report)), report)


def _fuse_all(graph: Graph, subgraphs: list[Subgraph], report: PassReport) -> int:
    """Puts each match on one task, and swaps it for its rule's `into`. Gives how many changed."""
    where, context, count = placement(graph), frames(graph), 0
    swaps: dict[Node, Node] = {}
    replaced: list[Node] = []
    for subgraph in subgraphs:
        rule, nodes, anchor = subgraph.how, subgraph.nodes, subgraph.nodes[-1]
        assert isinstance(rule, Rule)
        home = next((node for node in nodes if node.handles()), anchor)
        if rule.into:
            build = Builder(graph, anchor.name, where[anchor], context.of(anchor).frame)
            swaps[anchor] = _built(build, rule, subgraph)
            replaced += nodes
        elif away := [n for n in nodes if where.host(n) != where.host(home) and not n.handles()]:
            for node in away:
                graph.move(node, where[home].cpu)
        else:
            continue
        report.rewrote(rule.name, anchor.name, f"{len(nodes)} ops fused")
        count += 1
    swap(graph, swaps, replaced)
    return count


def _built(build: Builder, rule: Rule, subgraph: Subgraph) -> Node:
    def value(term: Term) -> object:
        if isinstance(term, Call):
            return build(term.op, *map(value, term.args or ()))
        assert isinstance(term, Name | Literal)
        return subgraph.inputs[term.name] if isinstance(term, Name) else term.value

    assert rule.into
    top, anchor = rule.into, subgraph.nodes[-1]
    op, args = (top.op, top.args or ()) if isinstance(top, Call) else ("Identity", (top,))
    waits = [c for node in subgraph.nodes for c in controls_of(node) if c not in subgraph.nodes]
    try:
        new = build.node(op, *map(value, args), after=waits, fresh=True)
        if new.dtypes != anchor.dtypes:
            raise ValueError("its result is of another type")
        shapes(build.graph).infer()
    except (ValueError, TypeError, KeyError, OverflowError, GraphError) as error:
        raise ConfigError(
            f"rule {rule.name!r}, field into: it cannot replace node {anchor.name!r}: {error}"
        ) from None
    return new
