"""Keeps the treatment of bad ids, for an op that leaves a worker's GPU for a ps task.

A GPU forgives an id that is out of range, and a CPU fails. So only good ids travel, and the bad
ones go to a gather from a table of one row that keeps the op's own request. That gives zeros or
fails as the op did, whichever device TensorFlow picks for it.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from graphopt.analysis.effects import step_nodes
from graphopt.analysis.frames import frames
from graphopt.analysis.gpus import gpus
from graphopt.analysis.lookups import ids_of, picks
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import shapes
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.passes.push_down.rows import Builders
from graphopt.rewrite.builder import Builder, built


class BadIds:
    """Answers for the graph as it is now, however it is edited later."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._builders = graph, Builders(graph)
        self._gpus, self._frames = gpus(graph), frames(graph)
        self._host, self._step = placement(graph).host, step_nodes(graph)

    def need_guard(self, node: Node) -> bool:
        return self._gpus.forgives(node) and self._can_guard(node) and not self._follows_ps(node)

    def keep_home(self, node: Node) -> bool:
        """Whether the op is known to forgive bad ids, and would stop doing so if it moved."""
        return self._gpus.runs(node) and self._gpus.forgives(node) and not self._can_guard(node)

    def gather(
        self, old: Node, table_shape: Tensor, look_up: Callable[[Tensor], Node], build: Builder
    ) -> Node:
        """What stands for the gather, given the way to fetch rows for good ids. `build`
        makes the result."""
        cpu, ids = self._builders.beside(old, on_cpu=True), old.inputs[1]
        limit = cpu.cast(cpu.gather(table_shape, 0), ids.dtype)
        is_good = cpu("LogicalAnd", cpu("GreaterEqual", ids, 0), cpu("Less", ids, limit))
        good = cpu("SelectV2", is_good, ids, 0)
        rows = look_up(good)
        rank = shapes(self._graph).rank(old.inputs[0]) or 1
        kept = self._probe(old, cpu("Sub", ids, good), rank, rows)
        return build.node("Mul", rows.output(), kept.output(), fresh=True)

    def segment_sum(self, node: Node) -> None:
        """Every device drops the rows of a negative segment."""
        cpu, (rows, ids, count) = self._builders.beside(node, on_cpu=True), node.inputs
        is_good = cpu("Less", ids, cpu.cast(count, ids.dtype))
        probe = self._probe(node, cpu("SelectV2", is_good, 0, ids), 1, rows.node)
        good = cpu("SelectV2", cpu.cast(probe.output(), tf.bool), ids, -1)
        self._graph.rewire(node, [rows, good, count])

    def _probe(self, old: Node, bad: Tensor, rank: int, live: Node) -> Node:
        """1 where `bad` is 0. It runs only in steps that `live` does."""
        here, cpu = self._builders.beside(old), self._builders.beside(old, on_cpu=True)
        one = here.constant(np.ones([1] * rank), old.output().dtype)
        is_guarded = self._frames.of(old.inputs[1]) != self._frames.of(old)
        after = [*old.controls, *([live] if is_guarded else [])]
        # A GPU can unpack no narrower ids.
        probe = here.node("GatherV2", one, cpu.cast(bad, tf.int64), 0, after=after, fresh=True)
        self._graph.rename(probe, f"{old.name}/bad_ids")
        built(self._graph).discard(probe)  # its device is the user's choice
        return probe

    def _follows_ps(self, node: Node) -> bool:
        """The gradient of a lookup on a ps task, which has judged the same ids already."""
        ids = [node.inputs[1]]
        while ids[-1].node.op in ("Reshape", "Identity", "Cast"):
            ids.append(ids[-1].node.inputs[0])
        users = (user for tensor in ids for user in self._graph.consumers(tensor))
        lookups = (user for user in users if picks(user.op) and user in self._step)
        return not picks(node.op) and any(self._host(n) != self._host(node) for n in lookups)

    def _can_guard(self, node: Node) -> bool:
        if not node.output().dtype.is_floating:
            return False
        by_row = ids_of(self._graph, node) and shapes(self._graph).rank(node.inputs[0])
        return bool(by_row) or node.op == "UnsortedSegmentSum"
