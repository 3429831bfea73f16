"""The steps of assign_streams, in order."""

from collections import Counter

from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.streams import STAMP, has_streams, on_stream, stamped_streams
from graphopt.pass_report import PassReport
from graphopt.passes.assign_streams import Settings, auto, embedding, marked
from graphopt.passes.assign_streams.constants import copy_constants
from graphopt.passes.assign_streams.costs import Costs
from graphopt.passes.assign_streams.estimate import Step
from graphopt.passes.assign_streams.library import renumber_functions
from graphopt.passes.assign_streams.units import Plan, Units


def run(graph: Graph, settings: Settings, report: PassReport) -> None:
    streams = settings.num_streams
    if streams == 1:
        return
    subject = next(iter(graph.fetches or graph)).name
    is_done = stamped_streams(node.proto for node in graph) > 1
    if is_done or graph.streams_per_gpu not in (1, streams):
        reason = f"the graph already has {graph.streams_per_gpu} streams a GPU; use the original"
        report.skip(subject, reason)
        return
    marks = marked.read_marks(graph, streams)
    units = Units(graph)
    plan: Plan = {}
    if units.all:
        step = Step(graph, units, Costs(graph, settings.trace))
        if settings.policy == "marked":
            plan = marked.plan(graph, units, marks, report)
        elif settings.policy == "embedding":
            plan = embedding.plan(graph, units, step, streams, report)
        else:
            plan = auto.plan(graph, units, step, streams, report)
        report.details.update(step.figures(plan, streams))

    moved = _move(graph, units, plan, streams, report)
    follows_marks = settings.policy == "marked"
    if renumber_functions(graph, streams, follows_marks, report) or moved:
        graph.streams_per_gpu = streams
        copy_constants(graph, report)
        for node in graph:
            if has_streams(Device.parse(node.proto.device)):
                node.proto.attr[STAMP].i = streams
    elif not units.all:
        report.skip(
            subject, "no op names a GPU, and none is known; set cluster.gpus", "cluster.gpus"
        )


def _move(graph: Graph, units: Units, plan: Plan, streams: int, report: PassReport) -> bool:
    """Returns whether any node has another device now."""
    moved: Counter[tuple[Device, int]] = Counter()
    first: dict[tuple[Device, int], str] = {}
    for unit in units.all:
        gpu, index = slot = plan.get(unit) or unit.first_stream
        if slot == unit.first_stream and not (gpu.number and unit.is_named):
            continue
        for node in unit.nodes:
            # The request's own spelling of the host, which a function must leave open.
            graph.set_device(
                node, on_stream(unit.request._replace(number=gpu.number), index, streams)
            )
        moved[slot] += len(unit.nodes)
        first.setdefault(slot, unit.nodes[0].name)
    for (gpu, index), count in moved.items():
        report.rewrote("stream", first[gpu, index], f"{count} nodes to stream {index} of {gpu}")
    return bool(moved)
