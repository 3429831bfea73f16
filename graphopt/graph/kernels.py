"""Which kernels TensorFlow registers for a type of device, and where they keep their tensors.

The registry is that of the installed build. One without GPU support knows few GPU kernels, so
passes then leave more alone.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from graphopt import tf_private
from graphopt.graph import ops
from graphopt.graph.node import Arg, Node, Tensor, input_args

_ALWAYS_ON_HOST = (tf.string, tf.resource)


class Kernel(NamedTuple):
    allowed: dict[str, frozenset[int | bytes]]  # DataType numbers or strings, by attribute
    on_host: frozenset[str]  # the arguments that stay in host memory


def find(op: str, device_type: str, **dtypes: Any) -> Kernel | None:
    """The kernel for these type attributes. Those left out have their defaults."""

    def types(attr: str) -> list[int | bytes]:
        if attr in dtypes:
            return [dtypes[attr].as_datatype_enum]
        return _types_in(ops.attr_default(op, attr))

    return _match(op, device_type, types)


def kernel_of(node: Node, device_type: str) -> Kernel | None:
    return _match(node.op, device_type, lambda attr: _types_in(node.attr(attr)))


def runs_on(node: Node, device_type: str) -> bool:
    """A call of a library function runs anywhere."""
    return ops.op_def(node.op) is None or kernel_of(node, device_type) is not None


@functools.cache
def has_gpu_support() -> bool:
    """Without it, the registry cannot tell what a GPU runs."""
    return bool(tf.test.is_built_with_gpu_support())


def made_on_host(tensor: Tensor, device_type: str) -> bool:
    """Whether it is in host memory when its node is placed on such a device."""
    known = ops.op_def(tensor.node.op)
    args = Arg.all_of(known.output_arg) if known else ()
    return _on_host(tensor.node, args, tensor.port, tensor.dtype, device_type)


def read_on_host(node: Node, index: int, device_type: str) -> bool:
    """Whether the node, placed on such a device, takes that input from host memory."""
    return _on_host(node, input_args(node.op), index, node.inputs[index].dtype, device_type)


def changes_memory(node: Node, index: int) -> bool:
    """Whether that input is copied although both the node and its source are on one GPU."""
    if index >= len(node.inputs) or (tensor := node.inputs[index]).dtype.is_floating:
        return False
    return made_on_host(tensor, "GPU") != read_on_host(node, index, "GPU")


def _on_host(node: Node, args: tuple[Arg, ...], index: int, dtype: Any, device_type: str) -> bool:
    if device_type == "CPU" or dtype in _ALWAYS_ON_HOST:
        return True
    # No kernel can speak for a function's argument, or for each tensor of a list.
    if not args or node.op == "Placeholder" or any(arg.list_attr for arg in args):
        return bool(dtype == tf.int32)
    kernel = kernel_of(node, device_type)
    # Without a kernel, soft placement takes the node to the CPU.
    return kernel is None or list(_arg_names(node, args))[index] in kernel.on_host


def _arg_names(node: Node, args: tuple[Arg, ...]) -> Iterator[str]:
    for arg in args:
        yield from [arg.name] * (node.attr(arg.number_attr).i if arg.number_attr else 1)


def _types_in(value: Any) -> list[int | bytes]:
    if value is None:
        return []
    if value.HasField("s"):
        return [value.s]
    return list(value.list.type) if value.HasField("list") else [value.type]


def _match(op: str, device_type: str, types: Callable[[str], list[int | bytes]]) -> Kernel | None:
    return _chosen(op, device_type, *(tuple(types(attr)) for attr in _attrs(op, device_type)))


@functools.cache
def _attrs(op: str, device_type: str) -> list[str]:
    """Those that decide between its kernels."""
    return sorted({attr for kernel in _registered(op, device_type) for attr in kernel.allowed})


@functools.lru_cache(4096)
def _chosen(op: str, device_type: str, *types: tuple[int | bytes, ...]) -> Kernel | None:
    given = dict(zip(_attrs(op, device_type), types, strict=True))
    for kernel in _registered(op, device_type):
        if all(allowed.issuperset(given[attr]) for attr, allowed in kernel.allowed.items()):
            return kernel
    return None


def _allowed(values: Any) -> frozenset[int | bytes]:
    return frozenset([*values.type, *values.s])


@functools.cache
def _registered(op: str, device_type: str) -> list[Kernel]:
    """In TensorFlow's order of choice: the device's own, then those for any device."""
    kernels = sorted(tf_private.kernels_for(op), key=lambda k: -k.priority)
    return [
        Kernel(
            {each.name: _allowed(each.allowed_values.list) for each in kernel.constraint},
            frozenset(kernel.host_memory_arg),
        )
        for wanted in (device_type, "DEFAULT")
        for kernel in kernels
        if kernel.device_type == wanted and not kernel.label
    ]
