"""Microseconds that an op or a copy takes on a GPU: rough figures from shapes, or measured ones."""

import json
import math
from collections import defaultdict
from pathlib import Path

from graphopt.errors import ConfigError
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.graph.shapes import ASSUMED_DIM, shapes

# A nominal data-centre GPU. Only the ratios between these decide anything.
LAUNCH_US = 5.0
COPY_US = 10.0  # to hand a tensor or a signal to another stream, before its bytes
FLOPS_PER_US = 1e7
BYTES_PER_US = 5e5

_FREE = (  # they launch no kernel
    ops.PLACEHOLDERS
    | ops.VARIABLES
    | ops.CONTROL_FLOW
    | {"Const", "NoOp", "Identity", "IdentityN", "ReadVariableOp", "StopGradient", "Bitcast"}
    | {"Reshape", "Squeeze", "ExpandDims", "Shape", "ShapeN", "Size", "Rank"}
    | {"BroadcastGradientArgs", "ConcatOffset"}
)


class Costs:
    def __init__(self, graph: Graph, trace: str | None) -> None:
        self._shapes = shapes(graph)
        self._measured = {} if trace is None else _read_trace(Path(trace).expanduser())
        if trace is not None and not any(map(graph.find, self._measured)):
            raise ConfigError(f"passes.assign_streams.trace: {trace} times no op of this graph")

    def of(self, node: Node) -> float:
        if node.name in self._measured:
            return self._measured[node.name]
        if node.op in _FREE:
            return 0.0
        # A gather touches only the rows that it returns.
        read = node.inputs[1:] if "Gather" in node.op else node.inputs
        touched = [tensor for tensor in (*read, *node.outputs) if not tensor.is_handle]
        traffic = sum(map(self._shapes.estimated_bytes, touched))
        return LAUNCH_US + max(self._flops(node) / FLOPS_PER_US, traffic / BYTES_PER_US)

    def copy(self, tensor: Tensor) -> float:
        return COPY_US + self._shapes.estimated_bytes(tensor) / BYTES_PER_US

    def _flops(self, node: Node) -> float:
        """Of the ops that compute far more than they read."""
        size = self._shapes.estimated_size
        if node.op.startswith(("MatMul", "BatchMatMul")):
            flipped = node.attr("transpose_a") or node.attr("adj_x")
            return 2.0 * size(node.output()) * self._dim(node.inputs[0], -2 if flipped.b else -1)
        if node.op == "Einsum" and len(node.inputs) == 2:  # exact for a plain product
            return 2.0 * math.sqrt(math.prod(map(size, (*node.inputs, node.output()))))
        if node.op.startswith(("Conv2D", "Conv3D", "DepthwiseConv")):
            weights = node.output() if "BackpropFilter" in node.op else node.inputs[1]
            image = node.inputs[2] if "Backprop" in node.op else node.output()
            channels = self._dim(weights, -1) * (self._dim(weights, -2) if "wise" in node.op else 1)
            return 2.0 * size(image) * size(weights) / max(channels, 1)
        return 0.0

    def _dim(self, tensor: Tensor, axis: int) -> int:
        shape = self._shapes.of(tensor)
        dim = shape[axis] if shape else None
        return ASSUMED_DIM if dim is None else dim


def _read_trace(path: Path) -> dict[str, float]:
    """Each node's time in a Chrome trace, as `timing.trace` and TensorFlow's Timeline write it."""
    lanes: defaultdict[tuple[str, str], float] = defaultdict(float)
    try:
        trace = json.loads(path.read_text(encoding="utf-8-sig"))
        for event in trace["traceEvents"] if isinstance(trace, dict) else trace:
            if event.get("ph") == "X":
                name = event.get("args", {}).get("name") or event["name"]
                if not 0 <= (duration := float(event["dur"])) < math.inf:
                    raise ValueError
                lanes[name.partition(":")[0], str(event.get("pid"))] += duration
    except OSError as error:
        cause = f"cannot read {path}: {error.strerror}"
        raise ConfigError(f"passes.assign_streams.trace: {cause}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ConfigError(f"passes.assign_streams.trace: {path} is not a Chrome trace") from None
    times: dict[str, float] = {}
    for (name, _), duration in lanes.items():  # a GPU op shows in its launch's lane and a stream's
        times[name] = max(times.get(name, 0.0), duration)
    return times
