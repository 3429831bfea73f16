"""Gives each stream its own copy of the constants that it uses from another stream."""

from graphopt.analysis.placement import placement
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node
from graphopt.graph.streams import MARK, has_streams, physical
from graphopt.pass_report import PassReport
from graphopt.rewrite.builder import Builder
from graphopt.rewrite.cleanup import retire

_LARGEST_BYTES = 1 << 20  # copies count toward the 2 GiB that a graph can hold


def copy_constants(graph: Graph, report: PassReport) -> None:
    where, streams = placement(graph), graph.streams_per_gpu
    wanted: dict[Node, dict[Device, list[Node]]] = {}
    for user in graph:
        there = where.device(user)
        for constant in dict.fromkeys(t.node for t in user.inputs if t.node.op == "Const"):
            here = where.device(constant)
            here = here if here.type else here._replace(type="GPU", number=0)
            beside = physical(here, streams) == physical(there, streams)
            if has_streams(there) and beside and here != there:
                wanted.setdefault(constant, {}).setdefault(there, []).append(user)

    copied = []
    for constant, places in wanted.items():
        if constant in graph.pinned:
            report.skip(constant.output().name, "a constant that may be fed is not copied")
        elif constant.attr("value").ByteSize() > _LARGEST_BYTES:
            report.skip(constant.output().name, "a constant above 1 MiB is not copied")
        else:
            copied.append(constant)
            for there, users in places.items():
                scope = f"{constant.name}/stream_{(there.number or 0) % streams}"
                copy = Builder(graph, scope, where[users[0]]).copy(
                    constant, after=constant.controls
                )
                copy.proto.attr.pop(MARK, None)
                report.rewrote("constant copied", copy.name, f"to {there}")
                for user in users:
                    graph.substitute(user, {constant.output(): copy.output()})
    retire(graph, copied)  # feeding the old name would miss the copies
