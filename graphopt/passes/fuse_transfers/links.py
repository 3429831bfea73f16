"""The two kinds of link that tensors are packed for, and what each can carry."""

import functools
from collections.abc import Hashable
from typing import Any, Protocol

import tensorflow as tf

from graphopt.analysis.placement import placement
from graphopt.analysis.traffic import Crossing
from graphopt.graph import kernels
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node
from graphopt.graph.streams import physical

_NUMBERS = frozenset(
    map(
        tf.as_dtype,
        [
            "float16",
            "bfloat16",
            "float32",
            "float64",
            "complex64",
            "complex128",
            "int8",
            "int16",
            "int32",
            "int64",
            "uint8",
            "uint16",
            "uint32",
            "uint64",
        ],
    )
)
_PACKING = ("ConcatV2", "SplitV", "Pack", "Unpack", "Reshape")
_DATA_ARGUMENTS = ("value", "values", "tensor", "output")


class Links(Protocol):
    def place(self, node: Node) -> Device:
        """The end of a link that the node is at."""

    def serves(self, crossing: Crossing) -> bool: ...

    def objection(self, crossing: Crossing) -> str | None:
        """Why the tensor cannot be packed on this link."""

    def carrier(self, crossing: Crossing) -> Hashable:
        """Equal for tensors that can share a message."""

    def device_carrier(self, crossing: Crossing) -> Any:
        """The message's dtype if it passes through a GPU's memory, else None."""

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

    def device_carrier(self, crossing: Crossing) -> Any:
        return None

    def device_for(self, neighbour: Node, end: Device) -> Device:
        return (self._where[neighbour] if self.place(neighbour) == end else end).cpu


class WithinHost:
    """Copies between a host's CPU and GPUs. A stream counts as part of its GPU."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._where = graph, placement(graph)

    def place(self, node: Node) -> Device:
        return physical(self._device(node), self._graph.streams_per_gpu)

    def serves(self, crossing: Crossing) -> bool:
        ends = {crossing.source.type, crossing.destination.type}
        same_host = crossing.source.host == crossing.destination.host
        return same_host and not crossing.is_control and ends <= {"CPU", "GPU"}

    def objection(self, crossing: Crossing) -> str | None:
        tensor = crossing.tensor
        made = crossing.source.type == "GPU" and kernels.made_on_host(tensor, "GPU")
        read = crossing.destination.type == "GPU" and any(
            kernels.read_on_host(user, index, "GPU")
            for user in crossing.users
            for index, taken in enumerate(user.inputs)
            if taken == tensor
        )
        if made or read:
            return "a GPU's op keeps it in host memory, where a pack would add a copy"
        if gpu_carrier(tensor.dtype) is None:
            return f"TensorFlow has no GPU kernels to unpack {tensor.dtype.name} tensors"
        return None

    def carrier(self, crossing: Crossing) -> Hashable:
        # Gathering from several streams would take the very copies that a pack saves.
        ends = self._device(crossing.tensor.node), frozenset(map(self._device, crossing.users))
        return self.device_carrier(crossing), ends

    def device_carrier(self, crossing: Crossing) -> Any:
        return gpu_carrier(crossing.tensor.dtype)

    def device_for(self, neighbour: Node, end: Device) -> Device:
        device = self._device(neighbour)
        return self._where[neighbour]._replace(type=device.type, number=device.number)

    def _device(self, node: Node) -> Device:
        device = self._where.device(node)
        is_fed = node.op == "Placeholder" and not self._graph.closed  # from host memory
        return device.cpu if is_fed or device.type == "CPU" else device


@functools.cache
def gpu_carrier(dtype: Any) -> Any:
    """The dtype as which a GPU can pack and unpack such tensors, or None.

    A GPU splits few kinds of integer, so those travel as the bits of a float of their size. Never
    as float32, which TensorFlow may be told to round between devices.
    """

    def stays_on_gpu(op: str, carrier: Any) -> bool:
        kernel = kernels.find(op, "GPU", T=carrier)
        return kernel is not None and kernel.on_host.isdisjoint(_DATA_ARGUMENTS)

    carriers = [dtype] if dtype in _NUMBERS else []
    if dtype.is_integer and kernels.find("Bitcast", "GPU"):
        carriers += [each for each in (tf.float16, tf.float64) if each.size == dtype.size]
    return next((each for each in carriers if all(stays_on_gpu(op, each) for op in _PACKING)), None)
