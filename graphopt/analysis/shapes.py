"""Static shapes and constant values that can be relied on.

TensorFlow infers the shapes, but without the `set_shape` hints that a graph carries: nothing checks
those at run time.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.tensor_pb2 import TensorProto

from graphopt import tf_private
from graphopt.errors import GraphError
from graphopt.graph import opaque, ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.graph.protos import Shape, shape_from_proto

ASSUMED_DIM = 256  # for estimates: the size of a dimension that is known only at run time
_ASSUMED_STRING_BYTES = 16
_HINTS = ("_output_shapes", "_class", "_input_shapes")
_FOLDED_ELEMENTS = 1024
_ARITHMETIC: dict[str, Any] = {
    "Identity": lambda value: value,
    "Cast": lambda value: value,
    "Add": np.add,
    "AddV2": np.add,
    "Sub": np.subtract,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
}


class Shapes:
    """Infers each node once, when first asked, together with all others that are still new."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._operations: dict[Node, Callable[[int], Shape]] = {}
        self._shapes: dict[Tensor, Shape] = {}

    def of(self, tensor: Tensor) -> Shape:
        if tensor not in self._shapes:
            self._shapes[tensor] = self._find(tensor)
        return self._shapes[tensor]

    def _find(self, tensor: Tensor) -> Shape:
        if tensor.node.op == "Const" and (value := tensor.node.attr("value")):
            return shape_from_proto(value.tensor.tensor_shape)  # TensorFlow is slow to ask
        if tensor.node not in self._operations:
            self.infer()
        return self._operations[tensor.node](tensor.port)

    def rank(self, tensor: Tensor) -> int | None:
        shape = self.of(tensor)
        return None if shape is None else len(shape)

    def size(self, tensor: Tensor) -> int | None:
        """The number of elements, if it is static."""
        dims = static(self.of(tensor))
        return None if dims is None else math.prod(dims)

    def estimated_size(self, tensor: Tensor) -> int:
        shape = self.of(tensor)
        if shape is None:
            return ASSUMED_DIM
        known = math.prod(dim for dim in shape if dim is not None)
        return known * ASSUMED_DIM if None in shape else known

    def estimated_bytes(self, tensor: Tensor) -> int:
        return self.estimated_size(tensor) * int(tensor.dtype.size or _ASSUMED_STRING_BYTES)

    def stored(self, tensor: Tensor) -> Shape:
        """The shape of a value, or of the variable behind a resource handle."""
        if tensor.dtype != tf.resource:
            return self.of(tensor)
        variable = variable_of(tensor)
        if variable is None or self._is_reshaped(variable):
            return None
        return shape_from_proto(variable.attr("shape").shape)

    def forget(self, nodes: Iterable[Node]) -> None:
        """For nodes whose outputs an edit gave another shape."""
        for node in nodes:
            self._operations.pop(node, None)
            node.proto.attr.pop("_output_shapes", None)
            for tensor in node.outputs:
                self._shapes.pop(tensor, None)

    def infer(self) -> None:
        """Has TensorFlow import every node that it has not seen, which also validates them."""
        graph = self._graph
        fresh = [node for node in graph if node not in self._operations]
        if not fresh:
            return
        graph_def = GraphDef(versions=graph.shell.versions, library=graph.shell.library)
        for function in graph_def.library.function:
            for proto in function.node_def:
                _drop_hints(proto)
        stand_ins: dict[Tensor, str] = {}
        for node in fresh:
            self._add(graph_def, node, stand_ins)
        try:
            inferred = tf_private.InferredShapes(graph_def)
        except tf.errors.OpError as error:
            cause = error.message.strip().splitlines()[0][:300]
            raise GraphError(f"TensorFlow rejects the graph: {cause}") from None
        self._operations.update((node, functools.partial(inferred.of, node.name)) for node in fresh)

    def _add(self, graph_def: Any, node: Node, stand_ins: dict[Tensor, str]) -> None:
        graph = self._graph
        proto = graph_def.node.add()
        proto.CopyFrom(graph.node_def(node))
        proto.device = ""
        _drop_hints(proto)
        if self._operations:
            proto.input[:] = [self._source(graph_def, t, stand_ins) for t in node.inputs]
        is_unknown = ops.op_def(node.op) is None and node.op not in graph.library
        if is_unknown or (node.op in ops.CALLS and graph.library.unknown_op_in(proto)):
            opaque.make_stand_in(proto, node.dtypes)
        elif node.op in ops.VARIABLES and self._is_reshaped(node):
            proto.attr["shape"].shape.CopyFrom(tf.TensorShape(None).as_proto())
        elif node.op == "Const" and graph.is_fed(node):  # its value says nothing of other shapes
            proto.op = "Placeholder"
            proto.attr["shape"].shape.CopyFrom(proto.attr["value"].tensor.tensor_shape)
            del proto.attr["value"]
        elif node.op == "DynamicPartition":
            # Grappler takes all parts to be of one size, and miscomputes once it is told one. So
            # no size may follow from their values, which TensorFlow never traces through a Merge.
            merge = graph_def.node.add(name=graph.fresh_name(f"stand_in/{node.name}"), op="Merge")
            merge.input.extend(proto.input[1:2])
            merge.attr["N"].i, merge.attr["T"].type = 1, tf.int32.as_datatype_enum
            proto.input[1:2] = [merge.name]

    def _source(self, graph_def: Any, tensor: Tensor, stand_ins: dict[Tensor, str]) -> str:
        """The input's name in a partial import, where a stand-in takes a known node's place."""
        if tensor.node not in self._operations:
            return tensor.name
        if tensor not in stand_ins:
            name = stand_ins[tensor] = self._graph.fresh_name(f"stand_in/n{len(stand_ins)}")
            proto = graph_def.node.add(name=name)
            variable = variable_of(tensor) if tensor.dtype == tf.resource else None
            value = constant(self._graph, tensor)
            if value is not None:
                given = tensor.node.attr("value")  # none if it is worked out from constants
                proto.op = "Const"
                proto.attr["value"].tensor.CopyFrom(
                    tf.make_tensor_proto(value, tensor.dtype) if given is None else given.tensor
                )
            else:
                ref_or_value = "VariableV2" if tensor.is_ref else "Placeholder"
                proto.op = "VarHandleOp" if variable else ref_or_value
                proto.attr["shape"].shape.CopyFrom(tf.TensorShape(self.stored(tensor)).as_proto())
            dtype = variable.attr("dtype").type if variable else tensor.dtype.as_datatype_enum
            proto.attr["dtype"].type = dtype
        return stand_ins[tensor]

    def _is_reshaped(self, variable: Node) -> bool:
        return variable.op in ops.REF_VARIABLES and any(
            user.op == "Assign" and not user.attr("validate_shape").b
            for user in self._graph.dag.successors(variable)
        )


def shapes(graph: Graph) -> Shapes:
    """Unlike other analyses it outlives edits, since a rewrite keeps the shapes that it keeps."""
    if Shapes not in graph.facts:
        graph.facts[Shapes] = Shapes(graph)
    known: Shapes = graph.facts[Shapes]
    return known


def _drop_hints(proto: Any) -> None:
    attrs = proto.attr
    for hint in _HINTS:
        if hint in attrs:
            del attrs[hint]
    if proto.op.endswith(("If", "While", "Case")) and "output_shapes" in attrs:
        for shape in attrs["output_shapes"].list.shape:  # these can come from hints too
            for dim in shape.dim:
                dim.size = -1


def static(shape: Shape) -> tuple[int, ...] | None:
    """The shape, if all of it is known."""
    dims = tuple(dim for dim in shape or () if dim is not None)
    return dims if dims == shape else None


def variable_of(tensor: Tensor) -> Node | None:
    """The variable whose handle or buffer this is, also inside a loop or a branch."""
    while tensor.node.op in _FORWARDING:
        tensor = tensor.node.inputs[0]
    return tensor.node if tensor.node.op in ops.VARIABLES else None


def storage_of(handle: Tensor) -> Hashable:
    """Equal for the handles of one variable, even if they come from different nodes."""
    while handle.is_ref and handle.node.inputs:  # an op on a ref passes it on
        handle = handle.node.inputs[0]
    variable = variable_of(handle)
    if variable is None:
        return handle
    return variable.attr("container").s, variable.attr("shared_name").s or variable.name.encode()


_FORWARDING = ops.ENTER | ops.SWITCH | {"Identity", "RefIdentity"}


def constant(graph: Graph, tensor: Tensor, depth: int = 4) -> NDArray[Any] | None:
    """The value of a small constant, or of a little arithmetic on such, unless it may be fed."""
    node = tensor.node
    if graph.is_fed(node):
        return None
    if node.op == "Const":
        value = node.attr("value").tensor
        small = math.prod(dim.size for dim in value.tensor_shape.dim) <= _FOLDED_ELEMENTS
        return _decoded(value.SerializeToString()) if small else None
    if node.op not in _ARITHMETIC or not depth or not tensor.dtype.is_integer:
        return None
    operands = [constant(graph, operand, depth - 1) for operand in node.inputs]
    if any(operand is None for operand in operands):
        return None
    with np.errstate(all="ignore"):
        return np.asarray(_ARITHMETIC[node.op](*operands)).astype(tensor.dtype.as_numpy_dtype)


@functools.lru_cache(1024)
def _decoded(tensor_proto: bytes) -> NDArray[Any]:
    """Most of a graph's constants are the same few axes and sizes."""
    value: NDArray[Any] = tf.make_ndarray(TensorProto.FromString(tensor_proto))
    value.flags.writeable = False
    return value


def controls_of(node: Node) -> list[Node]:
    """With those of its constants, where `tf.control_dependencies` often leaves them instead."""
    holders = [node, *(tensor.node for tensor in node.inputs if tensor.node.op == "Const")]
    return [control for holder in holders for control in holder.controls]


def constant_sources(tensor: Tensor) -> list[Node]:
    """The nodes that make up a tensor for which `constant` gave a value."""
    found = [tensor.node]
    for node in found:
        found += [operand.node for operand in node.inputs]
    return found
