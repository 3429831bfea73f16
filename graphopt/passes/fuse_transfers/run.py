"""The steps of fuse_transfers, in order."""

from collections.abc import Hashable
from dataclasses import replace

from graphopt.analysis.effects import effects, needs, step_nodes, union
from graphopt.analysis.frames import frames
from graphopt.analysis.gpus import gpus
from graphopt.analysis.shapes import shapes
from graphopt.analysis.traffic import Crossing
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.pass_report import PassReport, Skip
from graphopt.passes.fuse_transfers import Settings
from graphopt.passes.fuse_transfers.constants import copy_constants
from graphopt.passes.fuse_transfers.links import BetweenHosts, Links, WithinHost
from graphopt.passes.fuse_transfers.schedule import Schedule
from graphopt.passes.fuse_transfers.sending import send_packs
from graphopt.passes.fuse_transfers.sides import keep_on_cpu

_KEY = "passes.fuse_transfers."
_LOOP_EDGES = ops.NEXT_ITERATION | {"LoopCond"}
_SHAPE_ONLY = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})


def run(graph: Graph, settings: Settings, report: PassReport) -> None:
    copy_constants(graph, report)
    keep_on_cpu(graph, report)
    if any(map(gpus(graph).runs, step_nodes(graph))):
        copy_constants(graph, report, by_device=True)
    _fuse_over(BetweenHosts(graph), graph, settings, report)
    _fuse_over(WithinHost(graph), graph, replace(settings, cast=None), report)


def _fuse_over(links: Links, graph: Graph, settings: Settings, report: PassReport) -> None:
    found = links.crossings()
    if not found:
        return
    schedule = Schedule(graph, found)
    context, needed_by, effects_before = frames(graph), needs(graph), effects(graph)

    channels: dict[Crossing, Hashable] = {}
    for crossing in found:
        if skip := _objection(crossing, graph, links, schedule, settings):
            report.skipped.append(skip)
            continue
        channels[crossing] = (
            crossing.source,
            crossing.destination,
            context.of(crossing.carried),
            union(needed_by.through(user, crossing.carried) for user in crossing.users),
            effects_before.of(crossing.carried),
            links.carrier(crossing),
        )

    packs = []
    for group in schedule.groups(channels, settings.bucket_bytes):
        tensors = sum(not crossing.is_control for crossing in group)
        lone_cast = settings.cast and tensors and group[0].tensor.dtype.is_floating
        if tensors and (len(group) >= settings.min_tensors or (lone_cast and len(group) == 1)):
            packs.append(group)
            continue
        reason, setting = "nothing else goes this way at this point, for the same fetches", None
        if not tensors:
            reason = "no tensor goes this way for it to ride on"
        elif len(group) > 1:
            reason, setting = "too few tensors go the same way at this point", _KEY + "min_tensors"
        for crossing in group:
            report.skip(crossing.name, reason, setting)

    send_packs(graph, links, packs, settings.cast, report)


def _objection(
    crossing: Crossing, graph: Graph, links: Links, schedule: Schedule, settings: Settings
) -> Skip | None:
    """Why this transfer must travel alone, if it must."""
    tensor, source, known = crossing.tensor, crossing.tensor.node, shapes(graph)

    def because(reason: str, setting: str | None = None) -> Skip:
        return Skip(crossing.name, reason, setting)

    if source.op in _LOOP_EDGES or (source.op in ops.ENTER and not source.attr("is_constant").b):
        return because("it is part of a loop's own machinery")
    if crossing.is_control:
        if any(user.op in ops.MERGE or user.op == "ControlTrigger" for user in crossing.users):
            return because("it leads to a Merge, which treats control edges differently")
        # Grappler drops an edge that the pack's members imply, even if a feed cuts them off.
        has_other_paths = len(graph.users(source)) > len(crossing.users)
        if has_other_paths and not graph.closed and effects(graph)[source]:
            return because("it carries a side effect, which a fed member of a pack could lose")
        return None
    if tensor.is_handle:
        return because("a ref or a resource is not a value")
    if reason := links.objection(crossing):
        return because(reason)
    if known.estimated_bytes(tensor) > min(settings.max_bytes, settings.bucket_bytes):
        key = "max_bytes" if settings.max_bytes <= settings.bucket_bytes else "bucket_bytes"
        return because("it is too large to gain from packing", _KEY + key)
    if known.size(tensor) is not None and all(user.op in _SHAPE_ONLY for user in crossing.users):
        return because("only its shape is used, which Grappler knows without sending it")
    if schedule.may_be_overwritten(tensor):
        return because("it shares its buffer with a ref variable that may be written meanwhile")
    return None
