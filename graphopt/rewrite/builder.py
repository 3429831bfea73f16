"""Adds stock ops to a graph, working out their type attributes from their inputs."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from graphopt.analysis.frames import Frame
from graphopt.graph import kernels, ops
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor, input_args
from graphopt.graph.protos import Shape


def built(graph: Graph) -> set[Node]:
    """The nodes that rewrites have built, some of which may be gone again."""
    nodes: set[Node] = graph.facts.setdefault(built, set())
    return nodes


class Builder:
    """`build("Reshape", tensor, [-1])` adds the op on one device, in one loop frame.

    Arguments follow the op's signature, with a list for a list argument. Plain values become
    constants. A pure op that was built before from the same inputs is reused.
    """

    def __init__(self, graph: Graph, scope: str, device: Device | str, frame: Frame = ()) -> None:
        self.graph, self.scope, self.frame = graph, scope, frame
        self.device = Device.parse(device) if isinstance(device, str) else device
        self._built: dict[Hashable, Node] = {}

    def __call__(self, op: str, *args: Any, **attrs: Any) -> Tensor:
        return self.node(op, *args, **attrs).output()

    def node(
        self, op: str, *args: Any, after: Iterable[Node] = (), fresh: bool = False, **attrs: Any
    ) -> Node:
        """`after` are control inputs; `fresh` asks for a node that nothing else shares."""
        inputs = self._bind(op, args, attrs)
        controls = tuple(after)
        shared = ops.is_pure(op) and not fresh
        key = (op, tuple(inputs), controls, repr(attrs)) if shared else None
        if key in self._built and self._built[key] in self.graph:
            return self._built[key]
        node = self._add(self._proto(op, attrs), inputs, controls)
        if shared:
            self._built[key] = node
        return node

    def constant(self, value: Any, dtype: Any = None) -> Tensor:
        """Integers are int32 unless `dtype` or a numpy array says otherwise."""
        array = np.asarray(
            value, dtype=None if dtype in (None, tf.string) else dtype.as_numpy_dtype
        )
        if dtype is None and not isinstance(value, np.ndarray):
            array = array.astype(np.int32) if array.dtype.kind == "i" or not array.size else array
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._built or self._built[key] not in self.graph:
            proto = tf.make_tensor_proto(array)
            node = self._add(self._proto("Const", {"dtype": proto.dtype, "value": proto}))
            # Entering as a loop constant needs no control edge to hold it in the frame.
            for loop in self.frame:
                node = self.node(
                    "Enter",
                    node.output(),
                    frame_name=loop.name,
                    parallel_iterations=loop.parallel_iterations,
                    is_constant=True,
                )
            self._built[key] = node
        return self._built[key].output()

    def copy(
        self, node: Node, inputs: Iterable[Tensor] | None = None, after: Iterable[Node] = ()
    ) -> Node:
        """The same op with the same attributes, here, without the original's ties and hints."""
        proto = NodeDef(name=f"{self.scope}/{node.op}", op=node.op, device=str(self.device))
        for key, value in node.proto.attr.items():
            if key not in ("_class", "_output_shapes"):
                proto.attr[key].CopyFrom(value)
        return self._add(proto, node.inputs if inputs is None else inputs, after)

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        return tensor if tensor.dtype == dtype else self("Cast", tensor, DstT=dtype)

    def concat(self, parts: Sequence[Any], axis: int = 0) -> Tensor:
        if len(parts) == 1 and isinstance(parts[0], Tensor):
            return parts[0]
        return self("ConcatV2", parts, axis)

    def split(self, tensor: Tensor, sizes: Tensor | Sequence[int], count: int) -> list[Tensor]:
        if count == 1:
            return [tensor]
        # A -1 may stand for more than an int32 holds. A GPU would have to copy wider sizes back.
        if not isinstance(sizes, Tensor) and -1 in sizes and self.device.type == "CPU":
            sizes = self.constant(sizes, tf.int64)
        return self.node("SplitV", tensor, sizes, 0, num_split=count).outputs

    def gather(self, values: Any, indices: Any) -> Tensor:
        return self("GatherV2", values, indices, 0)

    def reshape_rows(self, tensor: Tensor, row: Sequence[int]) -> Tensor:
        return self("Reshape", tensor, [-1, *row])

    def _add(self, proto: Any, inputs: Iterable[Tensor] = (), after: Iterable[Node] = ()) -> Node:
        node = self.graph.add(proto, inputs, after)
        built(self.graph).add(node)
        names_gpu = self.device.type == "GPU" and kernels.has_gpu_support()
        if names_gpu and not kernels.runs_on(node, "GPU"):  # it would fail the whole graph
            self.graph.set_device(node, self.device.cpu)
        return node

    def _bind(self, op: str, args: Sequence[Any], attrs: dict[str, Any]) -> list[Tensor]:
        """The flat inputs. Adds the attributes that follow from them to `attrs`."""
        signature = input_args(op)
        lists = [
            list(value) if arg.number_attr or arg.list_attr else [value]
            for arg, value in zip(signature, args, strict=True)
        ]
        for arg, values in zip(signature, lists, strict=True):
            typed = next((value for value in values if isinstance(value, Tensor)), None)
            if arg.type_attr and typed:
                attrs.setdefault(arg.type_attr, typed.dtype)
        inputs: list[Tensor] = []
        for arg, values in zip(signature, lists, strict=True):
            dtype = tf.as_dtype(arg.type) if arg.type else attrs.get(arg.type_attr)
            tensors = [v if isinstance(v, Tensor) else self.constant(v, dtype) for v in values]
            if arg.type_attr:
                attrs.setdefault(arg.type_attr, tensors[0].dtype)
            if arg.number_attr:
                attrs[arg.number_attr] = len(tensors)
            if arg.list_attr:
                attrs[arg.list_attr] = [tensor.dtype for tensor in tensors]
            inputs += tensors
        return inputs

    def _proto(self, op: str, attrs: dict[str, Any]) -> Any:
        proto = NodeDef()
        proto.CopyFrom(_template(op))
        proto.name, proto.device = f"{self.scope}/{op}", str(self.device)
        for name, value in attrs.items():
            _SETTERS[_attr_types(op)[name]](proto.attr[name], value)
        return proto


@functools.cache
def _template(op: str) -> Any:
    """A NodeDef with the op's default attributes, which a FunctionDef must spell out."""
    proto = NodeDef(op=op)
    for attr in ops.op_def(op).attr:
        if attr.HasField("default_value"):
            proto.attr[attr.name].CopyFrom(attr.default_value)
    return proto


@functools.cache
def _attr_types(op: str) -> dict[str, str]:
    return {attr.name: attr.type for attr in ops.op_def(op).attr}


def _set_shape(attr: Any, shape: Shape) -> None:
    attr.shape.CopyFrom(tf.TensorShape(shape).as_proto())


def _enum(dtype: Any) -> int:
    return int(tf.as_dtype(dtype).as_datatype_enum)


_SETTERS: dict[str, Any] = {
    "type": lambda attr, value: setattr(attr, "type", _enum(value)),
    "int": lambda attr, value: setattr(attr, "i", value),
    "bool": lambda attr, value: setattr(attr, "b", value),
    "float": lambda attr, value: setattr(attr, "f", value),
    "string": lambda attr, value: setattr(attr, "s", tf.compat.as_bytes(value)),
    "tensor": lambda attr, value: attr.tensor.CopyFrom(value),
    "shape": _set_shape,
    "func": lambda attr, value: setattr(attr.func, "name", value),
    "list(type)": lambda attr, value: attr.list.type.extend(map(_enum, value)),
    "list(int)": lambda attr, value: attr.list.i.extend(value),
}
