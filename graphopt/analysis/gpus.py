"""Which nodes TensorFlow puts on a GPU: those that name one, and those whose device type is open
on a host that has one. Either way, their whole colocation group must have kernels for it."""

import functools

import tensorflow as tf

from graphopt.analysis.lookups import AXIS_GATHERS, GATHERS, splits_positions
from graphopt.analysis.placement import follows_input, is_generator, placement
from graphopt.graph import kernels, ops
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph, analysis
from graphopt.graph.node import Node, Tensor

# For an id out of range, these give zeros or NaN or do nothing on a GPU, and fail on a CPU.
_IDS_PORT = dict.fromkeys(GATHERS, 1) | {"ScatterNd": 0, "SparseSoftmaxCrossEntropyWithLogits": 1}
_IDS_PORT |= {f"UnsortedSegment{kind}": 1 for kind in ("Sum", "Prod", "Min", "Max")}
_IDS_PORT |= {f"TensorScatter{kind}": 1 for kind in ("Update", "Add", "Sub", "Min", "Max")}
_KEEP_VALUES = AXIS_GATHERS | {
    "Identity",
    "Reshape",
    "Squeeze",
    "ExpandDims",
    "Cast",
    "StridedSlice",
}
_POSITIONS = {("Unique", 1), ("UniqueWithCounts", 1), ("Where", 0)}
_POSITIONS |= {("SparseFillEmptyRows", 0), ("SparseFillEmptyRows", 3)}
_COUNTS = frozenset({"Size", "Rank"})
_LOOK_BACK = 4


class Gpus:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._where = graph, placement(graph)
        self._named = {self._where.host(n) for n in graph if self._where[n].type == "GPU"}
        self._suited: dict[Node, bool] = {}  # by the first node of each group
        self._placed: dict[Node, bool] = {}

    def on_host(self, host: Device) -> bool | None:
        """Whether the host has a GPU, or None if that is unknown."""
        if host in self._named:
            return True
        if self._graph.gpus and (host.job == "ps" or host in self._servers):
            return None
        return None if self._graph.gpus is None else self._graph.gpus > 0

    def suits(self, node: Node) -> bool:
        """Whether its group's request and kernels allow a GPU."""
        group = self._where.group(node)
        if group[0] not in self._suited:
            allowed = self._where[node].type in (None, "GPU")
            self._suited[group[0]] = allowed and all(kernels.runs_on(n, "GPU") for n in group)
        return self._suited[group[0]]

    def may_run(self, node: Node) -> bool:
        """Whether it runs on a GPU, unless its host turns out to have none."""
        if node not in self._placed:
            possible = self.on_host(self._where.host(node)) is not False
            self._placed[node] = possible and self._is_placed_there(node)
        return self._placed[node]

    def runs(self, node: Node) -> bool:
        """Whether it is known to run on a GPU."""
        return bool(self.on_host(self._where.host(node))) and self.may_run(node)

    def device(self, node: Node, if_unknown: bool = False) -> Device:
        """Its device in full. `if_unknown` is whether a host has a GPU, where nothing says."""
        device = self._where.device(node)
        if self.may_run(node) if if_unknown else self.runs(node):
            return device._replace(type="GPU", number=device.number or 0)
        return device if device.type not in (None, "GPU") else device.cpu

    def beside(self, node: Node) -> Device:
        """The request that puts a new op on the node's device, whether or not there is a GPU."""
        request = self._where[node]
        return request if request.type not in (None, "GPU") or self.suits(node) else request.cpu

    def leader(self, node: Node) -> Node | None:
        """The input whose device the placer picks for it."""
        where = self._where
        if not follows_input(self._graph, node) or len(where.group(node)) > 1:
            return None
        source = node.inputs[0].node
        is_free = where[node].type is None and where.host(node) == where.host(source)
        return source if is_free and not is_generator(source) else None

    def forgives(self, node: Node) -> bool:
        """Whether it may owe to a GPU that a bad id does not fail the step."""
        if node.op not in _IDS_PORT or not self.may_run(node):
            return False
        return not (self._picks_sizes(node) or self._are_positions(node.inputs[_IDS_PORT[node.op]]))

    @functools.cached_property
    def _servers(self) -> list[Device]:
        return self._where.servers()

    def _is_placed_there(self, node: Node) -> bool:
        where = self._where
        if node.op == "Placeholder" and self._graph.closed:  # as a loop's values are, at least
            return self.suits(node) and node.output().dtype not in (tf.string, tf.resource)
        if node.op == "Placeholder" or self._graph.is_fed(node):
            return False  # a feed arrives in host memory
        if where[node].type == "GPU" and not kernels.has_gpu_support():
            return True
        if not self.suits(node):
            return False
        while leader := self.leader(node):
            node = leader
        if is_generator(node) and where[node].type is None and len(where.group(node)) == 1:
            users = self._graph.users(node)
            if users and all(where.host(user) == where.host(node) for user in users):
                return any(map(self.may_run, users))
        return self.suits(node)

    def _picks_sizes(self, node: Node) -> bool:
        """Integers at places that constants and ranks decide, as when a shape is taken apart."""

        def is_fixed(tensor: Tensor, depth: int) -> bool:
            source = tensor.node
            if not depth or not ops.is_pure(source.op) or self._graph.is_fed(source):
                return False
            return source.op in _COUNTS or all(is_fixed(t, depth - 1) for t in source.inputs)

        is_gather = node.op in AXIS_GATHERS and node.output().dtype.is_integer
        return is_gather and is_fixed(node.inputs[1], _LOOK_BACK)

    def _are_positions(self, ids: Tensor) -> bool:
        """Whether an op found them by looking through a tensor, so that no caller chose them."""
        while ids.node.op in _KEEP_VALUES and not self._graph.is_fed(ids.node):
            ids = ids.node.inputs[0]
        if self._graph.is_fed(ids.node) or ids.node.op in ops.PLACEHOLDERS:
            return False
        return (ids.node.op, ids.port) in _POSITIONS or splits_positions(self._graph, ids.node)


gpus = analysis(Gpus)
