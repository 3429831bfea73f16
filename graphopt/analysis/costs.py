"""Rough times in microseconds, from shapes. They order choices and are never reported as speed."""

import math

from graphopt.analysis.shapes import ASSUMED_DIM, Shapes
from graphopt.graph import ops
from graphopt.graph.node import Node

TRANSFER_US = 200.0  # from a send to its receive, between hosts
_MESSAGE_US = 80.0  # what one more adds to a step, beside others that are under way
_WIRE_BYTES_PER_US = 1_700
_MEMORY_BYTES_PER_US = 8_000
_MULTIPLIES_PER_US = 25_000
_DISPATCH_US = 1.0
_COPY_US = 20.0  # to or from a GPU, with the wait for its stream
_COPY_BYTES_PER_US = 12_000
_LAUNCH_US = 5.0  # of a GPU kernel
NO_COPY = ops.VARIABLES | ops.CONTROL_FLOW | ops.PLACEHOLDERS
NO_COPY |= {"Const", "Identity", "Reshape", "ReadVariableOp", "Shape", "Size", "ExpandDims"}


def transfer_us(size_bytes: int) -> float:
    return TRANSFER_US + size_bytes / _WIRE_BYTES_PER_US


def message_us(size_bytes: int) -> float:
    return _MESSAGE_US + size_bytes / _WIRE_BYTES_PER_US


def copy_us(size_bytes: int) -> float:
    return _COPY_US + size_bytes / _COPY_BYTES_PER_US


def off_gpu_us(size_bytes: int) -> float:
    """How much longer a CPU takes than a GPU, for one pass over this much."""
    return max(0.0, size_bytes / _MEMORY_BYTES_PER_US - _LAUNCH_US)


def compute_us(node: Node, shapes: Shapes) -> float:
    if node.op in NO_COPY or not node.dtypes or node.output().is_handle:
        return _DISPATCH_US
    if work := multiplies(node, shapes):
        return _DISPATCH_US + work / _MULTIPLIES_PER_US
    return _DISPATCH_US + shapes.estimated_bytes(node.output()) / _MEMORY_BYTES_PER_US


def multiplies(node: Node, shapes: Shapes) -> float:
    """Of the ops that compute far more than they read; 0 for all others."""
    result, size = node.output(), shapes.estimated_size
    if "MatMul" in node.op or node.op == "Einsum":
        # For [m, k] by [k, n], the three sizes multiply to the square of m * k * n.
        batch = math.prod(dim or ASSUMED_DIM for dim in (shapes.of(result) or ())[:-2])
        return math.sqrt(math.prod(map(size, (*node.inputs[:2], result))) / batch)
    if "Conv" in node.op and len(node.inputs) > 1:
        kernel = shapes.of(result if "Filter" in node.op else node.inputs[1]) or (1,)
        image = result if "Backprop" not in node.op else node.inputs[-1]
        per_output = kernel[:-2] if "Depthwise" in node.op else kernel[:-1]
        return size(image) * math.prod(dim or ASSUMED_DIM for dim in per_output)
    return 0.0
