"""Renumbers the GPUs inside the functions that the pipeline did not rewrite as graphs."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from networkx.utils import UnionFind

from graphopt.graph import kernels, ops
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node
from graphopt.graph.protos import references
from graphopt.graph.streams import STAMP, has_streams, on_stream, physical, stamped_streams
from graphopt.pass_report import PassReport
from graphopt.passes.assign_streams.marked import agreed, mark_of


def renumber_functions(graph: Graph, streams: int, follows_marks: bool, report: PassReport) -> bool:
    """A body's op takes its own mark, or else its first caller's stream. Returns whether any moved.

    The graph's own nodes must be on their streams already.
    """
    waiting = {function.signature.name: function for function in graph.shell.library.function}
    # A body does not own the functions that it calls: the outermost graph does.
    calls = [(node.proto, Device()) for node in graph] if waiting and not graph.closed else []
    any_moved = False
    for call, outer in calls:
        names = [call.op, *(callee.name for callee in references(call))]
        for function in [waiting.pop(name) for name in names if name in waiting]:
            caller = Device.parse(call.device).filled_from(outer)
            calls += [(proto, caller) for proto in function.node_def]
            is_done = stamped_streams(function.node_def) > 1
            if not is_done and (moved := _renumber(function, caller, streams, follows_marks)):
                report.rewrote("function on streams", function.signature.name, f"{moved} nodes")
                any_moved = True
    return any_moved


def _renumber(function: Any, caller: Device, streams: int, follows_marks: bool) -> int:
    caller_gpu = physical(caller, streams)
    moved = 0
    for group, is_anchored in _groups(function):
        marks = [(p.name, m) for p in group if (m := mark_of(p, streams)) is not None]
        requests = [Device.parse(proto.device) for proto in group]
        # What takes a resource argument runs where that lives, whatever its mark.
        obeys = follows_marks and bool(marks) and not is_anchored
        is_open = not any(request.type for request in requests)
        may_name = obeys and is_open and has_streams(caller) and _suits_gpu(group)
        mark = agreed(marks) if may_name or (obeys and any(map(has_streams, requests))) else None
        for proto, request in zip(group, requests, strict=True):
            if may_name and request.host.agrees_with(caller.host):
                request = request._replace(type="GPU", number=caller_gpu.number)
            if not has_streams(request):
                continue
            beside_caller = has_streams(caller) and request.agrees_with(caller_gpu)
            inherited = (caller.number or 0) % streams if beside_caller else 0
            if request.number is None and beside_caller:
                request = request._replace(number=caller_gpu.number)
            device = on_stream(request, inherited if mark is None else mark, streams)
            if device.number or may_name:
                proto.device = str(device)
                proto.attr[STAMP].i = streams
                moved += 1
    return moved


def _suits_gpu(group: list[Any]) -> bool:
    return all(kernels.runs_on(Node(proto), "GPU") for proto in group)


def _groups(function: Any) -> Iterator[tuple[list[Any], bool]]:
    """The body's colocation groups, and whether each holds a resource argument."""
    resource = tf.resource.as_datatype_enum
    arguments = {arg.name for arg in function.signature.input_arg if arg.type == resource}
    handles = arguments | {
        proto.name
        for proto in function.node_def
        if ops.op_def(proto.op) and Node(proto).dtypes[:1] == (resource,)
    }
    sets: UnionFind[str] = UnionFind()
    for proto in function.node_def:
        ties = proto.attr["_class"].list.s if "_class" in proto.attr else ()
        sources = (name.partition(":")[0] for name in proto.input)
        sets.union(
            proto.name,
            *(tie.decode(errors="replace").removeprefix("loc:@") for tie in ties),
            *(source for source in sources if source in handles),
        )
    groups: dict[str, list[Any]] = {}
    for proto in function.node_def:
        groups.setdefault(sets[proto.name], []).append(proto)
    anchored = {sets[name] for name in arguments}
    return ((group, key in anchored) for key, group in groups.items())
