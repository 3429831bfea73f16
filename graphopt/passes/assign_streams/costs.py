"""Microseconds that an op or a copy takes on a GPU: rough figures from shapes, or measured ones."""

import json
import math
from collections import defaultdict
from pathlib import Path

from graphopt.analysis.costs import NO_COPY, multiplies
from graphopt.analysis.lookups import GATHERS
from graphopt.analysis.shapes import shapes
from graphopt.errors import ConfigError
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor

# A nominal data-centre GPU. Only the ratios between these decide anything.
LAUNCH_US = 5.0
COPY_US = 10.0  # to hand a tensor or a signal to another stream, before its bytes
MULTIPLIES_PER_US = 5e6
BYTES_PER_US = 5e5

_FREE = NO_COPY | {"NoOp", "IdentityN", "StopGradient", "Bitcast", "Squeeze", "ShapeN", "Rank"}
_FREE |= {"BroadcastGradientArgs", "ConcatOffset"}  # they launch no kernel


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
        read = node.inputs[1:] if node.op in GATHERS else node.inputs
        touched = [tensor for tensor in (*read, *node.outputs) if not tensor.is_handle]
        traffic = sum(map(self._shapes.estimated_bytes, touched))
        work = multiplies(node, self._shapes)
        return LAUNCH_US + max(work / MULTIPLIES_PER_US, traffic / BYTES_PER_US)

    def copy(self, tensor: Tensor) -> float:
        return COPY_US + self._shapes.estimated_bytes(tensor) / BYTES_PER_US


def _read_trace(path: Path) -> dict[str, float]:
    """Each node's time in a Chrome trace, as `timing.trace` and TensorFlow's Timeline write it."""
    tracks: defaultdict[tuple[str, str], float] = defaultdict(float)
    try:
        trace = json.loads(path.read_text(encoding="utf-8-sig"))
        for event in trace["traceEvents"] if isinstance(trace, dict) else trace:
            if event.get("ph") == "X":
                name = event.get("args", {}).get("name") or event["name"]
                if not 0 <= (duration := float(event["dur"])) < math.inf:
                    raise ValueError
                tracks[name.partition(":")[0], str(event.get("pid"))] += duration
    except OSError as error:
        cause = f"cannot read {path}: {error.strerror}"
        raise ConfigError(f"passes.assign_streams.trace: {cause}") from None
    except ValueError, TypeError, KeyError, AttributeError, RecursionError:
        raise ConfigError(f"passes.assign_streams.trace: {path} is not a Chrome trace") from None
    times: dict[str, float] = {}
    for (
        name,
        _,
    ), duration in tracks.items():  # a GPU op shows at its launch and on a stream
        times[name] = max(times.get(name, 0.0), duration)
    return times
