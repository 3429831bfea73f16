"""Finds subgraphs to shard that have no table: by a rule, or as the largest that may be remote."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from graphopt.analysis.effects import step_nodes
from graphopt.analysis.frames import TOP, frames, run_order
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import shapes
from graphopt.errors import ConfigError
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.pass_report import PassReport
from graphopt.rewrite.matching import Matcher
from graphopt.rewrite.rules import Partition, Rule, Sharding

SHARD_SCOPE = "graphopt/shard"
BY_ID = ("mod", "range")


@dataclass
class Subgraph:
    how: Sharding
    nodes: list[Node]  # in running order
    splits: Mapping[tuple[Node, int], str]  # by node and input number; others are broadcast
    merges: Mapping[Tensor, str]


def matched(graph: Graph, rule: Rule, report: PassReport) -> Iterator[Subgraph]:
    """The rule's matches, which never overlap."""
    matcher, anchors = Matcher(graph, placement(graph), rule.pattern), rule.pattern.anchor_ops()
    step, claimed = step_nodes(graph), set[Node]()
    position = {node: index for index, node in enumerate(run_order(graph))}
    for anchor in position:
        fresh = anchor.op in anchors and anchor in step and not anchor.name.startswith(SHARD_SCOPE)
        if not (fresh and (match := matcher.at(anchor.output()))):
            continue
        nodes = sorted(
            (node for node in match.nodes if node.op != "Const"), key=position.__getitem__
        )
        kinds = {
            match.tensors[name]: kind for name, kind in rule.split.items() if name in match.tensors
        }
        merges = {match.tensors[n]: kind for n, kind in rule.merge.items() if n in match.tensors}
        splits = {(n, i): kinds[t] for n in nodes for i, t in enumerate(n.inputs) if t in kinds}
        subgraph = Subgraph(rule, nodes, splits, merges)
        reason = "it overlaps another match" if claimed.intersection(nodes) else None
        if reason := reason or _objection(graph, subgraph, position):
            report.skip(anchor.name, f"{rule.name}: {reason}")
        else:
            claimed.update(nodes)
            yield subgraph


def partitioned(graph: Graph, partition: Partition, report: PassReport) -> Iterator[Subgraph]:
    """The largest convex set of ops that may run remotely."""
    step, context, where = step_nodes(graph), frames(graph), placement(graph)
    order = [node for node in run_order(graph) if node in step]

    def may_move(node: Node) -> bool:
        return bool(
            (ops.is_pure(node.op) and node.op != "Const" and node.op not in partition.local_ops)
            and where.host(node) == where.client
            and context.of(node) == TOP
            and re.search(partition.scope, node.name)
            and not node.name.startswith(SHARD_SCOPE)
            and not graph.is_fed(node)
        )

    remote = {node for node in order if may_move(node)}
    layers = (
        _layers(order, remote, context.prerequisites),
        _layers(order[::-1], remote, lambda node: (u for u in graph.users(node) if u in step)),
    )
    nodes = max((layer for found in layers for layer in found), key=len, default=[])
    if not nodes:
        report.skip(partition.name, "no op of the partition may run remotely")
        return

    def entry(kind: str, table: Mapping[str, str], node: Node, port: int) -> str:
        if (key := f"{node.op}:{port}") not in table:
            raise ConfigError(
                f"partition {partition.name!r}, field {kind}: no entry {key} for node {node.name!r}"
            )
        return table[key]

    inside = set(nodes)
    nodes = [node for node in order if node in inside]
    splits = {
        (node, index): entry("split", partition.split, node, index)
        for node in nodes
        for index, tensor in enumerate(node.inputs)
        if tensor.node not in inside
    }
    merges = {
        tensor: entry("merge", partition.merge, node, tensor.port)
        for node in nodes
        for tensor in node.outputs
        if node in graph.pinned or not inside.issuperset(graph.consumers(tensor))
    }
    subgraph = Subgraph(partition, nodes, splits, merges)
    if reason := _objection(graph, subgraph, {n: i for i, n in enumerate(run_order(graph))}):
        report.skip(nodes[-1].name, f"{partition.name}: {reason}")
    else:
        yield subgraph


def _layers(
    order: list[Node], remote: set[Node], before: Callable[[Node], Iterable[Node]]
) -> Iterable[list[Node]]:
    """Remote nodes by how often a path to them has left the remote ones. Each layer is convex."""
    depth: dict[Node, int] = {}
    layers: dict[int, list[Node]] = {}
    for node in order:
        steps = (depth.get(s, 0) + (s in remote and node not in remote) for s in before(node))
        depth[node] = max(steps, default=0)
        if node in remote:
            layers.setdefault(depth[node], []).append(node)
    return layers.values()


def _objection(graph: Graph, subgraph: Subgraph, position: Mapping[Node, int]) -> str | None:
    inside, context = set(subgraph.nodes), frames(graph)
    for node in subgraph.nodes:
        if ops.has_effect(node.op) or node.op in ops.CONTROL_FLOW:
            return f"a {node.op} cannot be copied"
        hidden = [tensor for tensor in node.outputs if tensor not in subgraph.merges]
        leaks = any(not inside.issuperset(graph.consumers(tensor)) for tensor in hidden)
        if leaks or graph.is_fed(node) or (node in graph.pinned and hidden):
            return "a value inside the match is used outside it"
    # Only nodes that run between the subgraph's first and last can lead out of it and back.
    pending = [source for node in inside for source in node.sources() if source not in inside]
    seen, first = set(pending), position[subgraph.nodes[0]]
    for node in pending:
        for source in context.prerequisites(node) if position[node] > first else ():
            if source in inside:
                return "fusing it would make a cycle"
            pending += [source] * (source not in seen)
            seen.add(source)
    kinds = Counter((kind, node.inputs[i]) for (node, i), kind in subgraph.splits.items())
    keys = [tensor for kind, tensor in kinds if kind in BY_ID]
    if len(keys) > 1 or not any(kind != "broadcast" for kind, _ in kinds):
        return "it needs one input split by id, or some by row"
    if keys and "concat" in subgraph.merges.values():
        return "rows that were split by id must be stitched"
    if subgraph.how.dedup and any(kind == "row" for kind, _ in kinds):
        return "dedup cannot drop the rows of other inputs"
    if keys and shapes(graph).rank(keys[0]) != 1:
        return "its ids are not known to be a vector"
    return None
