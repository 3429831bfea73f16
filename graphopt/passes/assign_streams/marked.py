"""The policy `marked`: nodes go to the stream that their `_stream_id` names."""

from collections.abc import Iterable
from typing import Any

from graphopt.errors import ConfigError
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node
from graphopt.graph.streams import MARK
from graphopt.pass_report import PassReport
from graphopt.passes.assign_streams.gradients import follow_forward
from graphopt.passes.assign_streams.units import Plan, Slot, Units


def mark_of(proto: Any, streams: int) -> int | None:
    if MARK not in proto.attr:
        return None
    mark = proto.attr[MARK]
    if not mark.HasField("i"):
        raise ConfigError(f"node {proto.name!r} has a {MARK} that is not an integer")
    if not 0 <= mark.i < streams:
        raise ConfigError(
            f"node {proto.name!r} is marked for stream {mark.i}, but "
            f"passes.assign_streams.num_streams={streams} gives streams 0 to {streams - 1}"
        )
    return int(mark.i)


def read_marks(graph: Graph, streams: int) -> dict[Node, int]:
    marks = ((node, mark_of(node.proto, streams)) for node in graph)
    return {node: mark for node, mark in marks if mark is not None}


def agreed(marks: Iterable[tuple[str, int]]) -> int | None:
    """The one stream that the (name, mark) pairs of a colocation group ask for, if any."""
    names: dict[int, str] = {}
    for name, mark in marks:
        names.setdefault(mark, name)
    if len(names) > 1:
        (one, first), (other, second) = list(names.items())[:2]
        raise ConfigError(
            f"node {first!r} is marked for stream {one} and node {second!r} for stream {other}, "
            "but they must share a device: they are colocated, or use the same variable"
        )
    return next(iter(names), None)


def plan(graph: Graph, units: Units, marks: dict[Node, int], report: PassReport) -> Plan:
    chosen: Plan = {}
    for unit in units.all:
        index = agreed((node.name, marks[node]) for node in unit.nodes if node in marks)
        if index is not None:
            chosen[unit] = Slot(unit.gpu, index)
    if chosen:
        follow_forward(graph, units, chosen)
    else:
        subject = units.all[0].nodes[0].name
        report.skip(subject, "no GPU op has a stream mark", "passes.assign_streams.policy")
    return chosen
