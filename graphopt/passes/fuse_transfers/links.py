"""The two kinds of link that tensors are packed for, and what each can carry."""

import functools
from collections.abc import Hashable
from typing import Any, Protocol

import tensorflow as tf

from graphopt.analysis.copies import memory_crossings
from graphopt.analysis.effects import step_nodes
from graphopt.analysis.folding import Folding
from graphopt.analysis.gpus import gpus
from graphopt.analysis.placement import placement
from graphopt.analysis.traffic import Crossing, crossings
from graphopt.analysis.updates import shares_written_buffer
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
    def crossings(self) -> list[Crossing]: ...

    def objection(self, crossing: Crossing) -> str | None:
        """Why the tensor cannot be packed on this link."""

    def carrier(self, crossing: Crossing) -> Hashable:
        """Equal for tensors that can share a message."""

    def device_carrier(self, crossing: Crossing) -> Any:
        """The message's dtype if it passes through a GPU's memory, else None."""

    def device_for(self, neighbour: Node, end: Device) -> Device:
        """Where to pack or unpack at one end, spelled as the graph spells it for `neighbour`."""

    def gpu_ends(self, crossing: Crossing) -> tuple[Device | None, Device | None]:
        """The requests of the GPUs that the tensor may come from and go to, beyond the link."""


class BetweenHosts:
    """gRPC, which reads and writes host memory."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._where, self._gpus = graph, placement(graph), gpus(graph)

    def crossings(self) -> list[Crossing]:
        return crossings(self._graph)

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
        return (self._where[neighbour] if self._where.host(neighbour) == end else end).cpu

    def gpu_ends(self, crossing: Crossing) -> tuple[Device | None, Device | None]:
        tensor = crossing.tensor
        if tensor.dtype == tf.int32 and tensor.node.op == "VariableShape":  # one for each table
            return self._gpu_of([tensor.node]), None
        if gpu_carrier(tensor.dtype) != tensor.dtype:
            return None, None
        source = None if _made_on_host(crossing) else self._gpu_of([tensor.node])
        return source, None if _read_on_host(crossing) else self._gpu_of(crossing.users)

    def _gpu_of(self, nodes: list[Node]) -> Device | None:
        numbers = {self._where[node].number or 0 for node in nodes}
        on_one = len(numbers) == 1 and all(map(self._gpus.may_run, nodes))
        return self._where[nodes[0]] if on_one else None


class WithinHost:
    """Copies between a host's CPU and GPUs. A stream counts as part of its GPU."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._where, self._gpus = graph, placement(graph), gpus(graph)
        self._folding = Folding(graph)

    def crossings(self) -> list[Crossing]:
        graph = self._graph
        hosts = {self._where.host(node) for node in step_nodes(graph)}
        if not any(map(self._gpus.on_host, hosts)):
            return []
        found = crossings(graph, lambda node: physical(self._device(node), graph.streams_per_gpu))
        within = filter(self._lands_packed, memory_crossings(graph, self._device))
        return [*filter(self._serves, found), *within]

    def _serves(self, crossing: Crossing) -> bool:
        ends = {crossing.source.type, crossing.destination.type}
        same_host = crossing.source.host == crossing.destination.host
        return same_host and not crossing.is_control and ends <= {"CPU", "GPU"}

    def objection(self, crossing: Crossing) -> str | None:
        tensor = crossing.tensor
        if not tensor.dtype.is_floating and self._folding.is_constant(tensor.node):
            return "Grappler works it out before the step, which a pack would prevent"
        if shares_written_buffer(self._graph, tensor):
            return "with no GPU there, its users see the writes to its ref variable"
        if self._lands_packed(crossing):
            return None
        made = crossing.source.type == "GPU" and _made_on_host(crossing)
        read = crossing.destination.type == "GPU" and _read_on_host(crossing)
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
        return tf.int32 if self._lands_packed(crossing) else gpu_carrier(crossing.tensor.dtype)

    def device_for(self, neighbour: Node, end: Device) -> Device:
        request = self._where[neighbour]  # if it is open, the pack is valid without a GPU too
        return request if end.type == "GPU" else request.cpu

    def gpu_ends(self, crossing: Crossing) -> tuple[Device | None, Device | None]:
        return None, None

    def _device(self, node: Node) -> Device:
        # Where the workers have GPUs, a ps task may well see one too.
        device = self._gpus.device(node, if_unknown=bool(self._graph.gpus))
        return device.cpu if device.type == "CPU" else device

    def _lands_packed(self, crossing: Crossing) -> bool:
        """int32 on its way from host memory into a GPU's."""
        if crossing.tensor.dtype != tf.int32 or crossing.destination.type != "GPU":
            return False
        from_host = crossing.source.type == "CPU" or _made_on_host(crossing)
        return from_host and not _read_on_host(crossing)


def _made_on_host(crossing: Crossing) -> bool:
    return kernels.made_on_host(crossing.tensor, "GPU")


def _read_on_host(crossing: Crossing) -> bool:
    return any(
        kernels.read_on_host(user, index, "GPU")
        for user in crossing.users
        for index, taken in enumerate(user.inputs)
        if taken == crossing.tensor
    )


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
