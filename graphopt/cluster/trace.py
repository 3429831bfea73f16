"""The ops of a traced step, as plain data."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphopt.cluster.tasks import Task

_DEVICE = re.compile(r"/job:([^/]+)/replica:\d+/task:(\d+)/device:\w+:\d+")
_LABEL = re.compile(r" = (\w+)\((.*)\)$")  # "[memory] name = Type(input, ^control)"
_PORT = re.compile(r"(_S\d+)?(:\d+)?$")  # a tensor from another task arrives as "name_S12"
# These last for as long as the ops inside them do, or until other workers have answered.
_WAITS = re.compile(r"(Stateful|Stateless)?(PartitionedCall|While|If|Case)|Collective.*|Nccl.*")
_FLOATS = {1: 4, 2: 8, 14: 2, 19: 2}  # the bytes of DT_FLOAT, DT_DOUBLE, DT_BFLOAT16, DT_HALF


@dataclass(frozen=True)
class TracedOp:
    """An op as it ran, after Grappler. One inside a loop has the time of all its turns."""

    name: str
    type: str
    task: str
    inputs: tuple[str, ...]  # the ops whose values it takes, on any task
    bytes: int  # of its largest result
    floating: bool  # it has a floating-point result
    ms: float  # ops that run at once on a task share the time, so a task's sum is its busy time


def ops_in(step_stats: Any) -> tuple[TracedOp, ...]:
    runs: dict[str, list[tuple[Any, re.Match[str]]]] = defaultdict(list)
    for device in step_stats.dev_stats:
        if place := _DEVICE.fullmatch(device.device):
            labelled = ((s, _LABEL.search(s.timeline_label)) for s in device.node_stats)
            runs[str(Task(place[1], int(place[2])))] += [(s, m) for s, m in labelled if m]

    found: dict[tuple[str, str], TracedOp] = {}
    for task, ran in runs.items():
        spans = [(0, 0) if _WAITS.fullmatch(label[1]) else _span(stats) for stats, label in ran]
        for (stats, label), nanos in zip(ran, shares_of(spans), strict=True):
            op = found.get((task, stats.node_name)) or _describe(stats, label, task)
            found[task, op.name] = replace(op, ms=op.ms + nanos / 1e6)
    return tuple(found.values())


def typical(traces: Sequence[Sequence[TracedOp]]) -> tuple[TracedOp, ...]:
    """Each op with the lower quartile of its times: the system holds ops up, and never helps."""
    steps = [{(op.task, op.name): op for op in trace} for trace in traces]
    every = {key: op for step in steps for key, op in step.items()}
    return tuple(
        replace(op, ms=sorted(s[key].ms if key in s else 0 for s in steps)[len(steps) // 4])
        for key, op in every.items()
    )


def shares_of(spans: Sequence[tuple[int, int]]) -> list[float]:
    """The length of each (start, end), with each moment split among the spans that cover it."""
    changes: dict[int, int] = defaultdict(int)
    for start, end in spans:
        changes[start] += 1
        changes[end] -= 1
    earned: dict[int, float] = {}  # by a span that had run from the beginning to each moment
    total, running, last = 0.0, 0, 0
    for moment in sorted(changes):
        total += (moment - last) / running if running else 0
        earned[moment], running, last = total, running + changes[moment], moment
    return [earned[end] - earned[start] for start, end in spans]


def _span(stats: Any) -> tuple[int, int]:
    """The kernel's own time, without the tracer's work before and after it."""
    start = stats.all_start_nanos + stats.op_start_rel_nanos
    return start, max(start, stats.all_start_nanos + stats.op_end_rel_nanos)


def _bytes(result: Any) -> int:
    """A slice or a shard may lie in a buffer that is larger than itself."""
    if width := _FLOATS.get(result.dtype % 100):
        return width * math.prod(int(dimension.size) for dimension in result.shape.dim)
    return int(result.allocation_description.requested_bytes)


def _describe(stats: Any, label: re.Match[str], task: str) -> TracedOp:
    names = (name for name in label[2].split(", ") if name and not name.startswith("^"))
    results = [output.tensor_description for output in stats.output]
    return TracedOp(
        stats.node_name,
        label[1],
        task,
        tuple(_PORT.sub("", name) for name in names),
        max(map(_bytes, results), default=0),
        any(result.dtype % 100 in _FLOATS for result in results),  # a ref type is 100 more
        0.0,
    )
