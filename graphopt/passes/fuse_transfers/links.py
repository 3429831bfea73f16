"""The two kinds of link that tensors are packed for, and what each can carry."""

from collections.abc import Hashable
from typing import Protocol

import tensorflow as tf

from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node
from graphopt.graph.placement import placement
from graphopt.graph.shapes import shapes
from graphopt.graph.transfers import Crossing

_NUMBERS = frozenset(
    map(
        tf.as_dtype,
        "float16 bfloat16 float32 float64 complex64 complex128 "
        "int8 int16 int32 int64 uint8 uint16 uint32 uint64".split(),
    )
)


class Links(Protocol):
    def place(self, node: Node) -> Device:
        """The end of a link that the node is at."""

    def serves(self, crossing: Crossing) -> bool: ...

    def objection(self, crossing: Crossing) -> str | None:
        """Why the tensor cannot be packed on this link."""

    def carrier(self, crossing: Crossing) -> Hashable:
        """Equal for tensors that can share a message."""

    def device_for(self, neighbour: Node, end: Device) -> Device:
        """Where to pack or unpack at one end, spelled as the graph spells it for `neighbour`."""


class BetweenHosts:
    """gRPC, which reads and writes host memory."""

    def __init__(self, graph: Graph) -> None:
        self._where = placement(graph)

    def place(self, node: Node) -> Device:
        return self._where.host(node)

    def serves(self, crossing: Crossing) -> bool:
        return True

    def objection(self, crossing: Crossing) -> str | None:
        dtype = crossing.tensor.dtype
        packable = dtype in _NUMBERS or dtype in (tf.string, tf.bool)
        return None if packable else f"{dtype.name} tensors cannot be packed"

    def carrier(self, crossing: Crossing) -> Hashable:
        is_number = crossing.is_control or crossing.tensor.dtype in _NUMBERS
        return "numbers" if is_number else crossing.tensor.dtype

    def device_for(self, neighbour: Node, end: Device) -> Device:
        return (self._where[neighbour] if self.place(neighbour) == end else end).cpu


class WithinHost:
    """Copies between a host's CPU and GPUs. A stream counts as part of its GPU."""

    def __init__(self, graph: Graph) -> None:
        self._where, self._shapes = placement(graph), shapes(graph)
        self._streams = graph.streams_per_gpu

    def place(self, node: Node) -> Device:
        device = self._where.device(node)
        if device.type == "GPU":
            return device._replace(number=(device.number or 0) // self._streams * self._streams)
        return device.cpu if device.type == "CPU" else device

    def serves(self, crossing: Crossing) -> bool:
        ends = {crossing.source.type, crossing.destination.type}
        same_host = crossing.source.host == crossing.destination.host
        return same_host and not crossing.is_control and ends <= {"CPU", "GPU"}

    def objection(self, crossing: Crossing) -> str | None:
        if crossing.tensor.dtype != tf.float32:
            return f"{crossing.tensor.dtype.name} tensors are not packed on a GPU"
        if self._shapes.size(crossing.tensor) is None:
            return "its shape is dynamic, and a header would live in host memory"
        return None

    def carrier(self, crossing: Crossing) -> Hashable:
        return crossing.tensor.dtype

    def device_for(self, neighbour: Node, end: Device) -> Device:
        return self._where[neighbour].host.filled_from(Device(type=end.type, number=end.number))
