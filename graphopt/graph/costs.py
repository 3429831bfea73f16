"""Rough times in microseconds, from shapes. They order choices and are never reported as speed."""

import math

from graphopt.graph import ops
from graphopt.graph.node import Node
from graphopt.graph.shapes import ASSUMED_DIM, Shapes

TRANSFER_US = 200.0  # from a send to its receive, between hosts
_WIRE_BYTES_PER_US = 1_700
_MEMORY_BYTES_PER_US = 8_000
_MULTIPLIES_PER_US = 25_000
_DISPATCH_US = 1.0
_NO_COPY = ops.VARIABLES | ops.CONTROL_FLOW | ops.PLACEHOLDERS
_NO_COPY |= {"Const", "Identity", "Reshape", "ReadVariableOp", "Shape", "Size", "ExpandDims"}


def transfer_us(size_bytes: int) -> float:
    return TRANSFER_US + size_bytes / _WIRE_BYTES_PER_US


def compute_us(node: Node, shapes: Shapes) -> float:
    if node.op in _NO_COPY or not node.dtypes or node.output().is_handle:
        return _DISPATCH_US
    result = node.output()
    if "MatMul" in node.op or node.op == "Einsum":
        # For [m, k] by [k, n], the three sizes multiply to the square of m * k * n.
        work = math.sqrt(math.prod(shapes.estimated_size(t) for t in (*node.inputs[:2], result)))
    elif "Conv" in node.op and len(node.inputs) > 1:
        kernel = shapes.of(result if "Filter" in node.op else node.inputs[1]) or (1,)
        image = result if "Backprop" not in node.op else node.inputs[-1]
        work = shapes.estimated_size(image) * math.prod(d or ASSUMED_DIM for d in kernel[:-1])
    else:
        return _DISPATCH_US + shapes.estimated_bytes(result) / _MEMORY_BYTES_PER_US
    return _DISPATCH_US + work / _MULTIPLIES_PER_US
