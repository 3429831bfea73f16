"""The sets of nodes that change stream as one."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from networkx.utils import UnionFind

from graphopt.analysis.gpus import gpus
from graphopt.analysis.placement import Placement, placement
from graphopt.graph import kernels, ops
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node
from graphopt.graph.order import is_back_edge, topological


class Slot(NamedTuple):
    gpu: Device
    stream: int


@dataclass(eq=False)
class Unit:
    nodes: list[Node]  # in topological order
    request: Device
    gpu: Device  # the physical one
    is_named: bool  # else its device type is open, and TensorFlow picks the GPU

    @property
    def first_stream(self) -> Slot:
        return Slot(self.gpu, 0)


Plan = dict[Unit, Slot]  # a unit that is left out goes to its first stream


class Units:
    """All that runs on the workers' GPUs. A worker has one if the graph or the config says so."""

    def __init__(self, graph: Graph) -> None:
        self.all: list[Unit] = []
        self.of: dict[Node, Unit] = {}
        where = placement(graph)
        hosts = {where.host(node) for node in graph}
        hosts = {host for host in hosts if host.job != "ps" and gpus(graph).on_host(host)}
        if not hosts:
            return
        for nodes in _inseparable(graph, where):
            device = where.device(nodes[0])
            is_named = any(Device.parse(node.proto.device).type == "GPU" for node in nodes)
            is_named &= device.type == "GPU"
            if device.host not in hosts or device.type not in (None, "GPU"):
                continue
            if _lives_outside(graph, nodes) or not (is_named or _suits_gpu(nodes)):
                continue
            gpu = device._replace(type="GPU", number=device.number or 0)
            self.all.append(Unit(nodes, where[nodes[0]], gpu, is_named))
            self.of.update(dict.fromkeys(nodes, self.all[-1]))


def _inseparable(graph: Graph, where: Placement) -> Iterator[list[Node]]:
    """Colocation groups, joined where they would stop working on different devices."""
    sets: UnionFind[Node] = UnionFind()
    for group in where.groups:
        sets.union(*group)
    shared: dict[Hashable, Node] = {}
    for node in graph:
        if "shared_name" in node.proto.attr and (name := node.proto.attr["shared_name"].s):
            # State is looked up by name, on each device anew.
            device = where.device(node)
            key = (device.host, device.type or "GPU", device.number or 0, name)
            sets.union(node, shared.setdefault(key, node))
        if node.op in ops.MERGE:
            for source in node.sources():
                if is_back_edge(source, node) and where.device(source) == where.device(node):
                    sets.union(node, source)
    found: dict[Node, list[Node]] = {}
    for node in topological(graph):
        found.setdefault(sets[node] if node in sets.parents else node, []).append(node)
    yield from found.values()


def _lives_outside(graph: Graph, nodes: list[Node]) -> bool:
    """A function cannot move its arguments and results, nor the variables that it captures."""
    return graph.closed and any(node in graph.pinned for node in nodes)


def _suits_gpu(nodes: list[Node]) -> bool:
    # A branch or a loop would pass its GPU on to the ops inside, even those on a ps task.
    stays = ops.PLACEHOLDERS | ops.BRANCHES | ops.LOOPS
    return all(node.op not in stays and kernels.runs_on(node, "GPU") for node in nodes)
