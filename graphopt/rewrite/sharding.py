"""Splits a subgraph's inputs, copies it to each task, and merges its outputs."""

import itertools
from collections.abc import Callable

import tensorflow as tf

from graphopt.analysis.frames import Frame, frames
from graphopt.analysis.placement import placement
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.pass_report import PassReport
from graphopt.rewrite.builder import Builder
from graphopt.rewrite.cleanup import swap
from graphopt.rewrite.copying import copy_subgraph
from graphopt.rewrite.subgraphs import BY_ID, SHARD_MARK, Subgraph


def shard_all(graph: Graph, subgraphs: list[Subgraph], report: PassReport) -> int:
    """Gives their number. What it makes is marked, so that no rule shards it again."""
    sharder, before = _Sharder(graph, report), set(graph)
    for subgraph in subgraphs:
        sharder.shard(subgraph)
    sharder.finish()
    for node in graph:
        if node not in before:
            node.proto.attr[SHARD_MARK].b = True
    return len(subgraphs)


class _Sharder:
    """Equal splits are built once, and a result that is split again stays on its shards."""

    def __init__(self, graph: Graph, report: PassReport) -> None:
        self._graph, self._report = graph, report
        self._where, self._context = placement(graph), frames(graph)
        self._builders: dict[object, Builder] = {}
        self._shares: dict[tuple[Tensor, int], list[Tensor]] = {}  # of concatenated outputs
        self._results: dict[Tensor, Tensor] = {}
        self._copies: dict[Node, list[Node]] = {}
        self._bypassed: set[Node] = set()

    def shard(self, subgraph: Subgraph) -> None:
        servers = self._where.servers() or [self._where.client]
        count, last = subgraph.how.shards or len(servers), subgraph.nodes[-1]
        first_input = next(n.inputs[i] for (n, i), k in subgraph.splits.items() if k != "broadcast")
        frame = self._context.of(last).frame
        home = self._builder(self._where[first_input.node].cpu, frame)
        inputs, merge = self._split(subgraph, home, count)
        outputs: dict[Tensor, list[Tensor]] = {tensor: [] for tensor in subgraph.merges}
        for index, server in zip(range(count), itertools.cycle(servers)):
            own = {at: shares[index] for at, shares in inputs.items()}
            copies = copy_subgraph(self._builder(server.cpu, frame), subgraph.nodes, by_input=own)
            for node, copy in copies.items():
                self._copies.setdefault(node, []).append(copy)
            for tensor, shares in outputs.items():
                shares.append(copies[tensor.node].output(tensor.port))
        for tensor, kind in subgraph.merges.items():
            self._results[tensor] = merge(kind, outputs[tensor])
            if kind == "concat" and tensor.node not in self._graph.pinned:
                self._shares[tensor, count] = outputs[tensor]
        self._report.rewrote(subgraph.how.name, last.name, f"{count} shards")

    def _builder(self, device: Device, frame: Frame) -> Builder:
        builder = Builder(self._graph, "graphopt/shard", device, frame)
        return self._builders.setdefault((device, frame), builder)

    def _split(
        self, subgraph: Subgraph, build: Builder, count: int
    ) -> tuple[dict[tuple[Node, int], list[Tensor]], Callable[[str, list[Tensor]], Tensor]]:
        """The shares of each input that is split, and how to merge the shares of an output."""
        split = {at: at[0].inputs[at[1]] for at, k in subgraph.splits.items() if k != "broadcast"}
        key = next(((split[at], k) for at, k in subgraph.splits.items() if k in BY_ID), None)
        ids, origin, owner, positions = None, None, None, []
        if key:
            ids = key[0]
            if subgraph.how.dedup:
                ids, origin = build.node("Unique", ids).outputs
            owner = _owner(build, ids, key[1], count, subgraph.how.id_limit)
            indices = build("Range", 0, build("Size", ids), 1)
            positions = build.node("DynamicPartition", indices, owner, num_partitions=count).outputs

        def shares(tensor: Tensor) -> list[Tensor]:
            if key:
                whole = ids if tensor == key[0] else tensor
                return build.node("DynamicPartition", whole, owner, num_partitions=count).outputs
            if (tensor, count) in self._shares:
                self._bypassed.add(tensor.node)
                return self._shares[tensor, count]
            rows = build.gather(build("Shape", tensor), 0)
            sizes = build("FloorDiv", build("AddV2", rows, list(range(count))), count)
            return build.split(tensor, sizes, count)

        def merge(kind: str, parts: list[Tensor]) -> Tensor:
            if kind == "sum":
                return build("AddN", parts)
            if not key:
                return build.concat(parts)
            stitched = build("ParallelDynamicStitch", positions, parts)
            return build.gather(stitched, origin) if origin else stitched

        return {at: shares(tensor) for at, tensor in split.items()}, merge

    def finish(self) -> None:
        graph, swaps = self._graph, {}
        for node in dict.fromkeys(tensor.node for tensor in self._results):
            if node not in self._bypassed and all(t in self._results for t in node.outputs):
                results = [self._results.pop(tensor) for tensor in node.outputs]
                device = Device.parse(results[0].node.proto.device)
                build = self._builder(device, self._context.of(node).frame)
                swaps[node] = build.node("IdentityN", results, fresh=True)
        graph.redirect(self._results, self._copies)
        swap(graph, swaps, self._copies, [tensor.node for tensor in self._results.values()])


def _owner(build: Builder, ids: Tensor, kind: str, count: int, limit: int | None) -> Tensor:
    if ids.dtype.name == "string":
        ids, kind = build("StringToHashBucketFast", ids, num_buckets=count), "mod"
    ids = build.cast(ids, tf.int64)  # their own type may not hold `count` or `limit`
    if kind == "mod":
        return build.cast(build("FloorMod", ids, count), tf.int32)
    # Ids outside the range go to its ends, where the op treats them as it would have.
    owner = build("FloorDiv", ids, -(-(limit or 1) // count))
    return build.cast(build("ClipByValue", owner, 0, count - 1), tf.int32)
