"""Has a scheduled function find its variables by name, as a graph in a session does.

TensorFlow sends each captured handle to the worker with every call, and the worker sends it on to
its ps task. With hundreds of variables that takes as long as the step itself.
"""

import re
from collections import defaultdict
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.resource_handle_pb2 import ResourceHandleProto
from tensorflow.core.framework.tensor_pb2 import TensorProto

from graphopt import tf_private
from graphopt.graph.devices import Device
from graphopt.graph.library import Library
from graphopt.graph.protos import copy_of

_FEWEST_HANDLES = 8
_VARINT = re.compile(rb"[\x80-\xff]*[\x00-\x7f]")


def bind_variables(trace: Any) -> None:
    """The trace itself stays as it is, for gradients and for functions that call it."""
    by_device: defaultdict[str, dict[int, Any]] = defaultdict(dict)
    for place, capture in tf_private.fixed_captures(trace).items():
        if tf_private.variable_behind(capture) and Device.parse(capture.device).job == "ps":
            by_device[capture.device][place] = capture
    left_out = {place: handle for each in by_device.values() for place, handle in each.items()}
    if len(left_out) < _FEWEST_HANDLES:
        return
    function = copy_of(trace.function_def)
    arguments, bound = list(function.signature.input_arg), {}
    for device, handles in by_device.items():
        for (place, handle), address in zip(
            handles.items(), _addresses(device, handles), strict=True
        ):
            held, name = tf_private.variable_behind(handle), arguments[place].name
            node = function.node_def.add(name=name, op="VarHandleOp", device=device)
            node.attr["container"].s = address.container.encode()
            node.attr["shared_name"].s = address.name.encode()
            node.attr["dtype"].type = held.dtype
            node.attr["shape"].shape.CopyFrom(held.shape)
            bound[name] = f"{name}:resource:0"
    for node in function.node_def:
        node.input[:] = [bound.get(name, name) for name in node.input]
    function.ret.update({key: bound.get(name, name) for key, name in function.ret.items()})
    _keep_arguments(function, [place for place in range(len(arguments)) if place not in left_out])
    Library().add(function)  # for its name
    tf_private.shorten_calls(trace, function, left_out)


def _addresses(device: str, handles: dict[int, Any]) -> list[Any]:
    """What the handles hold. Serialised, that is the length of each, and then each."""
    with tf.device(device):
        packed = tf.io.serialize_tensor(tf.raw_ops.Pack(values=list(handles.values())))
    data = TensorProto.FromString(packed.numpy()).tensor_content
    lengths = [found[0] for found, _ in zip(_VARINT.finditer(data), handles, strict=False)]
    end, addresses = sum(map(len, lengths)), []
    for length in lengths:
        start, end = end, end + sum((byte & 0x7F) << 7 * n for n, byte in enumerate(length))
        addresses.append(ResourceHandleProto.FromString(data[start:end]))
    return addresses


def _keep_arguments(function: Any, kept: list[int]) -> None:
    whole = copy_of(function)
    function.signature.ClearField("input_arg")
    function.signature.input_arg.extend(whole.signature.input_arg[place] for place in kept)
    function.ClearField("arg_attr")
    function.ClearField("resource_arg_unique_id")
    function.attr.pop("_input_shapes", None)
    for new, old in enumerate(kept):
        if old in whole.arg_attr:
            function.arg_attr[new].CopyFrom(whole.arg_attr[old])
