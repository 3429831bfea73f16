"""Finds the largest set of ops that may run remotely, and how its inputs and outputs are cut."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from graphopt.analysis.dims import Sizes, same
from graphopt.analysis.effects import step_nodes
from graphopt.analysis.frames import TOP, frames, run_order
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import constant
from graphopt.config.files import read_yaml
from graphopt.errors import ConfigError
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node
from graphopt.pass_report import PassReport
from graphopt.rewrite.rules import RULES_DIR, Partition
from graphopt.rewrite.subgraphs import BY_ID, Subgraph, is_sharded, objection


class _Default(NamedTuple):
    splits: list[str]
    merge: str


def partitioned(graph: Graph, partition: Partition, report: PassReport) -> Iterator[Subgraph]:
    step, sizes = step_nodes(graph), Sizes(graph, step_nodes(graph), {})
    defaults = {node: found for node in step if (found := _default(graph, sizes, node))}
    nodes = _largest_convex_set(graph, partition, defaults)
    if not nodes:
        report.skip(partition.name, "no op of the partition may run remotely")
        return
    by_id = any(kind in BY_ID for kind in partition.split.values())
    inside, defaulted = set(nodes), list[Node]()

    def entry(field: str, node: Node, port: int) -> str:
        key, own = f"{node.op}:{port}", getattr(partition, field)
        if key in own:
            return str(own[key])
        if node not in defaults:
            cause = f"no entry {key} for node {node.name!r}"
            raise ConfigError(f"partition {partition.name!r}, field {field}: {cause}")
        defaulted.append(node)
        if field == "split":
            return defaults[node].splits[port]
        return "stitch" if by_id else defaults[node].merge

    splits = {
        (node, index): entry("split", node, index)
        for node in nodes
        for index, tensor in enumerate(node.inputs)
        if tensor.node not in inside
    }
    merges = {
        tensor: entry("merge", node, tensor.port)
        for node in nodes
        for tensor in node.outputs
        if node in graph.pinned or not inside.issuperset(graph.consumers(tensor))
    }
    subgraph = Subgraph(partition, nodes, splits, merges)
    misfit = _misfit(subgraph, defaults) if defaulted else None
    if reason := misfit or objection(graph, subgraph):
        report.skip(nodes[-1].name, f"{partition.name}: {reason}")
    else:
        yield subgraph


@functools.cache
def _shipped_table() -> dict[str, Any]:
    kinds: Any = OmegaConf.to_container(read_yaml(RULES_DIR / "_ops.yaml"))
    return {op: entry for entry in kinds.values() for op in entry["ops"]}


def _default(graph: Graph, sizes: Sizes, node: Node) -> _Default | None:
    """The op's entry in the shipped table, if this node is known to treat each row by itself."""
    entry = _shipped_table().get(node.op)
    if not entry or any(
        t.is_handle or sizes.dims(t) is None for t in (*node.inputs, *node.outputs)
    ):
        return None
    dims, rank = [sizes.dims(t) or () for t in node.inputs], len(sizes.dims(node.output()) or ())
    attrs = ((node.attr(key), value) for key, value in entry.get("attrs", {}).items())
    if rank < entry.get("least_rank", 1) or any(attr and attr.b != value for attr, value in attrs):
        return None
    splits = entry["split"][:1] * (len(dims) - len(entry["split"])) + entry["split"]
    for index, kind in enumerate(splits):
        if kind == "aligned":
            splits[index] = (
                "row" if len(dims[index]) == rank and dims[index][0] != 1 else "broadcast"
            )
        elif kind == "axis":
            axes = constant(graph, node.inputs[index])
            if axes is None or not (axes % len(dims[0])).all():
                return None
            splits[index] = "broadcast"
    rows = [each[0] for each, kind in zip(dims, splits, strict=True) if kind == "row"]
    fits = rows and all(same(rows[0], other) for other in rows)
    return _Default(splits, entry["merge"]) if fits else None


def _misfit(subgraph: Subgraph, defaults: dict[Node, _Default]) -> str | None:
    """A default holds only if each input of its op really is split, or whole, as it expects."""
    in_shares: set[Node] = set()
    for node in subgraph.nodes:
        are_split = [
            tensor.node in in_shares or subgraph.splits.get((node, i), "broadcast") != "broadcast"
            for i, tensor in enumerate(node.inputs)
        ]
        if node in defaults and are_split != [kind == "row" for kind in defaults[node].splits]:
            return f"its own entries do not fit the default for a {node.op}"
        in_shares.update([node] * any(are_split))
    return None


def _largest_convex_set(
    graph: Graph, partition: Partition, defaults: dict[Node, _Default]
) -> list[Node]:
    step, context, where = step_nodes(graph), frames(graph), placement(graph)
    order = [node for node in run_order(graph) if node in step]
    wanted_whole = {
        tensor.node
        for node, default in defaults.items()
        for tensor, kind in zip(node.inputs, default.splits, strict=True)
        if kind == "broadcast"
    }

    def may_move(node: Node) -> bool:
        return bool(
            (ops.is_pure(node.op) and node.op != "Const" and node.op not in partition.local_ops)
            # With no splits of its own, the partition makes no claim for other ops.
            and (partition.split or (node in defaults and node not in wanted_whole))
            and where.host(node) == where.client
            and context.of(node) == TOP
            and re.search(partition.scope, node.name)
            and not (is_sharded(node) or graph.is_fed(node))
        )

    remote = {node for node in order if may_move(node)}
    layers = (
        _layers(order, remote, context.prerequisites),
        _layers(order[::-1], remote, lambda node: (u for u in graph.users(node) if u in step)),
    )
    largest = max((set(layer) for found in layers for layer in found), key=len, default=None)
    return [node for node in order if node in largest] if largest else []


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
