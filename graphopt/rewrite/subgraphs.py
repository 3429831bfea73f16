"""Finds the matches of a rule that has no table, and says whether a subgraph can be one unit."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from graphopt.analysis.effects import step_nodes
from graphopt.analysis.frames import frames, run_order
from graphopt.analysis.joining import sums_in_any_order
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import shapes
from graphopt.graph import ops
from graphopt.graph.graph import Graph, analysis
from graphopt.graph.node import Node, Tensor
from graphopt.pass_report import PassReport
from graphopt.rewrite.matching import Matcher
from graphopt.rewrite.rules import Rule, Sharding

SHARD_MARK = "_graphopt_shard"  # an attribute of the nodes that sharding made
BY_ID = ("mod", "range")


@dataclass
class Subgraph:
    how: Sharding
    nodes: list[Node]  # in running order
    splits: Mapping[tuple[Node, int], str]  # by node and input number; others are broadcast
    merges: Mapping[Tensor, str]
    inputs: Mapping[str, Tensor] = field(default_factory=dict)  # by the names of a rule


def is_sharded(node: Node) -> bool:
    return SHARD_MARK in node.proto.attr


@analysis
def _positions(graph: Graph) -> dict[Node, int]:
    return {node: index for index, node in enumerate(run_order(graph))}


def matched(graph: Graph, rule: Rule, report: PassReport) -> Iterator[Subgraph]:
    """The rule's matches, which never overlap."""
    matcher, anchors = Matcher(graph, placement(graph), rule.pattern), rule.pattern.anchor_ops()
    step, claimed = step_nodes(graph), set[Node]()
    position = _positions(graph)
    for anchor in position:
        match = matcher.at(anchor.output()) if anchor.op in anchors and anchor in step else None
        if not match or any(map(is_sharded, match.nodes)):
            continue
        nodes = sorted(
            (node for node in match.nodes if node.op != "Const"), key=position.__getitem__
        )
        kinds = {
            match.tensors[name]: kind for name, kind in rule.split.items() if name in match.tensors
        }
        merges = {match.tensors[n]: kind for n, kind in rule.merge.items() if n in match.tensors}
        merges = merges or dict.fromkeys(anchor.outputs, "whole")
        splits = {(n, i): kinds[t] for n in nodes for i, t in enumerate(n.inputs) if t in kinds}
        subgraph = Subgraph(rule, nodes, splits, merges, match.tensors)
        reason = "it overlaps another match" if claimed.intersection(nodes) else None
        if reason := reason or objection(graph, subgraph):
            report.skip(anchor.name, f"{rule.name}: {reason}")
        else:
            claimed.update(nodes)
            yield subgraph


def objection(graph: Graph, subgraph: Subgraph) -> str | None:
    inside, context, position = set(subgraph.nodes), frames(graph), _positions(graph)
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
    if not subgraph.splits and isinstance(subgraph.how, Rule):
        return None  # it is only fused
    kinds = Counter((kind, node.inputs[i]) for (node, i), kind in subgraph.splits.items())
    keys = [tensor for kind, tensor in kinds if kind in BY_ID]
    if len(keys) > 1 or not any(kind != "broadcast" for kind, _ in kinds):
        return "it needs one input split by id, or some by row"
    summed = [tensor for tensor, kind in subgraph.merges.items() if kind == "sum"]
    if not all(sums_in_any_order(tensor.dtype) for tensor in summed):
        return "partial sums of this type would lose precision"
    if keys and "concat" in subgraph.merges.values():
        return "rows that were split by id must be stitched"
    if subgraph.how.dedup and any(kind == "row" for kind, _ in kinds):
        return "dedup cannot drop the rows of other inputs"
    if keys and shapes(graph).rank(keys[0]) != 1:
        return "its ids are not known to be a vector"
    return None
