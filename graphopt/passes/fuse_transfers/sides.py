"""Keeps light work on the CPU, where running it on a GPU would take more copies than it is worth.

TensorFlow puts every op that it can on the GPU, so the ids, shapes and rows of each feature go to
and fro. The side of each op is a minimum cut. Pinning an op to the CPU is valid on any host, and
changes nothing on one without a GPU.
"""

from collections import defaultdict
from collections.abc import Iterator

import tensorflow as tf

from graphopt.analysis.costs import NO_COPY, copy_us, multiplies, off_gpu_us
from graphopt.analysis.cut import AWAY, HOME, Net, cheapest
from graphopt.analysis.effects import step_nodes
from graphopt.analysis.frames import frames
from graphopt.analysis.gpus import gpus
from graphopt.analysis.lookups import table_of
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import shapes
from graphopt.analysis.traffic import CONTROL
from graphopt.analysis.updates import shares_written_buffer
from graphopt.graph import kernels, ops
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.graph.protos import references
from graphopt.graph.streams import MARK
from graphopt.pass_report import PassReport
from graphopt.rewrite.builder import built

_GPU, _CPU = HOME, AWAY
_UNITS_PER_US = 20
_PACKED_US = 1.0  # for one more tensor in a copy
_CHECKS = frozenset({"Assert", "NoOp", "Identity", "Const"})


def keep_on_cpu(graph: Graph, report: PassReport) -> None:
    where, on_gpu = placement(graph), gpus(graph)
    if not any(map(on_gpu.may_run, step_nodes(graph))):
        return
    sides = _Sides(graph)
    cut = cheapest(list(sides.nets()))
    moved = [node for node, number in sides.numbers.items() if number in cut.moved]
    for node in moved:
        graph.set_device(node, where[node].cpu)
    if certain := [node for node in moved if on_gpu.runs(node)]:
        report.rewrote("kept on the CPU", certain[0].name, f"{len(certain)} ops")


class _Sides:
    """`numbers` has a side for each node that must stay, and one number for those that can move
    only together."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._where, self._gpus = graph, placement(graph), gpus(graph)
        self._shapes, self._frames, self._built = shapes(graph), frames(graph), built(graph)
        self._step = step_nodes(graph)
        self.numbers: dict[Node, int] = {}
        for node in self._step:
            self._number(node)

    def nets(self) -> Iterator[Net]:
        graph, host = self._graph, self._where.host
        ends: defaultdict[tuple[Tensor, Device], set[int]] = defaultdict(set)
        for node in self._step:
            number, here = self.numbers[node], host(node)
            if number >= 0:
                yield Net(frozenset({_GPU, number}), 1 + _units(self._slowdown_us(node)))
            if node in graph.fetches and node.dtypes and not graph.closed:
                ends[node.output(), here] |= {number, _CPU}
            signals = (Tensor(source, CONTROL) for source in node.controls)
            for port, tensor in enumerate((*node.inputs, *signals)):
                source, there = self.numbers[tensor.node], host(tensor.node)
                if there != here:  # messages pass through host memory
                    ends[tensor, there] |= {source, _CPU}
                    ends[tensor, here] |= {number, _CPU}
                elif _CPU not in (source, number) and kernels.changes_memory(node, port):
                    if tensor.dtype == tf.int32 and kernels.made_on_host(tensor, "GPU"):
                        yield Net(frozenset({source, number, _CPU}), _units(_PACKED_US))
                        ends[tensor, here] |= {source, number}
                    else:  # a copy even on one GPU
                        ends[tensor, here] |= {source, number, _CPU}
                elif not (tensor.node.op == "Const" and self._gpus.on_host(here)):
                    ends[tensor, here] |= {source, number}  # or else each side gets its own
        for (tensor, _), members in ends.items():
            if max(members) >= 0:
                size = 0 if tensor.port == CONTROL else self._shapes.estimated_bytes(tensor)
                yield Net(frozenset(members), _units(copy_us(size)))

    def _number(self, node: Node) -> int:
        if node not in self.numbers:
            group, number = self._where.group(node), len(self.numbers)
            if not self._gpus.may_run(node):
                number = _CPU
            elif self._graph.closed and node in self._graph.pinned:
                number = _GPU  # an argument or a result
            elif leader := self._gpus.leader(node) or self._table_beside(node):
                number = self._number(leader)
            elif not all(map(self._can_move, group)):
                number = _GPU
            self.numbers.update(dict.fromkeys(group, number))
        return self.numbers[node]

    def _table_beside(self, node: Node) -> Node | None:
        """A rewrite's gather stays with its variable, which would otherwise be copied whole."""
        table = table_of(node) if node in self._built and not node.handles() else None
        if table is None or table.op not in ops.VARIABLES:
            return None
        return table if self._where.host(table) == self._where.host(node) else None

    def _can_move(self, node: Node) -> bool:
        graph, is_own = self._graph, node in self._built
        if not is_own and (self._where[node].type or MARK in node.proto.attr):
            return False  # the user asked for the GPU
        if node.has_handles or node.handles() or (graph.closed and node in graph.pinned):
            return False
        local = (t for t in node.inputs if self._where.host(t.node) == self._where.host(node))
        if any(shares_written_buffer(graph, tensor) for tensor in local):
            return False
        if node.op in ops.BRANCHES:
            return self._only_checks(node)
        if node.op in ops.CONTROL_FLOW:  # a loop's own nodes must share a device
            return (
                is_own and node.op in ops.ENTER
                if self._frames.of(node).frame
                else (node.op in ops.SWITCH | ops.MERGE)
            )
        is_light = (ops.is_pure(node.op) or node.op == "Assert") and node.op not in ops.FUNCTIONAL
        # A CPU has no kernels for some layouts of images.
        if not is_light or node.attr("data_format") or not kernels.runs_on(node, "CPU"):
            return False
        return is_own or not (multiplies(node, self._shapes) or self._gpus.forgives(node))

    def _only_checks(self, branch: Node) -> bool:
        """As the conditional that TensorFlow puts around each assertion does."""
        functions = (self._graph.library[each.name] for each in references(branch.proto))
        return all(proto.op in _CHECKS for function in functions for proto in function.node_def)

    def _slowdown_us(self, node: Node) -> float:
        if node.op in NO_COPY or node.op == "ShapeN" or not node.dtypes:
            return 0.0
        return off_gpu_us(sum(map(self._shapes.estimated_bytes, node.outputs)))


def _units(microseconds: float) -> int:
    return round(microseconds * _UNITS_PER_US)
