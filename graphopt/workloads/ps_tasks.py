"""Deals a file's variables out to ps tasks, as loading it on a cluster would, and undoes that."""

import re
from collections.abc import Sequence
from typing import Any

from graphopt import tf_private
from graphopt.analysis.placement import placement
from graphopt.formats.function import colocate_with_resources
from graphopt.graph import ops
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.library import Library
from graphopt.graph.node import Node, Tensor
from graphopt.graph.protos import copy_of

_WORKER = Device("worker")  # whichever one loads the graph
_STORES = re.compile(r"Variable(V2)?|VarHandleOp|Mutable(Dense)?HashTable(OfTensors)?(V2)?")


def spread(proto: Any, import_order: Sequence[str], tasks: int | None) -> Any:
    """The GraphDef or MetaGraphDef, with its variables dealt out as a device setter would.

    `import_order` has the node names in the order that the setter would see them.
    """
    graph_def = getattr(proto, "graph_def", proto)
    if not tasks or _has_own_tasks(graph_def):
        return proto
    placed, graph = copy_of(proto), Graph(graph_def)
    where = placement(graph)
    hosts: dict[Node, Device] = {}
    turn = 0
    for node in [*_objects_in_turn(graph, proto), *map(graph.node, import_order)]:
        if node is None:
            turn += 1
        elif _STORES.fullmatch(node.op) and node not in hosts:
            hosts.update(dict.fromkeys(where.group(node), Device("ps", None, turn % tasks)))
            turn += 1
    for node_def, node in zip(getattr(placed, "graph_def", placed).node, graph, strict=True):
        # A call's device would pass to the nodes inside it, and overrule their colocation.
        default = Device() if node.op in ops.CALLS else _WORKER
        node_def.device = str(hosts.get(node, default).filled_from(_local(node_def.device)))
    return placed


def _objects_in_turn(graph: Graph, meta: Any) -> list[Node | None]:
    """The variables in the order that the loader makes them; None for those no signature uses."""
    if not hasattr(meta, "object_graph_def"):
        return []
    objects = meta.object_graph_def
    handles: dict[int, Tensor] = {}
    for call in graph:
        if (
            call.op in ops.CALLS
            and (name := call.attr("f").func.name) in objects.concrete_functions
        ):
            captured = objects.concrete_functions[name].bound_inputs
            handles.update(zip(reversed(captured), reversed(call.inputs), strict=False))
    made = [n for n in tf_private.loading_order(objects) if objects.nodes[n].HasField("variable")]
    return [handles[number].node if number in handles else None for number in made]


def remarks(graph_def: Any, tasks: int | None) -> list[str]:
    if _has_own_tasks(graph_def):
        return []
    if tasks:
        return [
            f"The file names no ps task, so its variables were dealt out to cluster.ps={tasks}."
        ]
    return [
        "The graph names no devices on other hosts, so it runs on one, where nothing is sent "
        "and little can change. If your job places them as it loads the "
        "graph, set cluster.ps to its number of ps tasks."
    ]


def _has_own_tasks(graph_def: Any) -> bool:
    specs = ((node.op, Device.parse(node.device).job) for node in graph_def.node if node.device)
    return any(
        job == "ps" or (job not in (None, "localhost") and _STORES.fullmatch(op))
        for op, job in specs
    )


def _local(device: str) -> Device:
    return Device(None, None, None, *Device.parse(device)[3:])


def forget_tasks(given: Any, meta: Any) -> None:
    """A device that names a task would keep the model from loading without that cluster."""
    graph = Graph(meta.graph_def)
    where = placement(graph)
    variables = [node for node in graph if _STORES.fullmatch(node.op)]
    held = {member for node in variables for member in where.group(node)}
    leaders = [(variable, variable.proto.device) for variable in variables]
    colocate_with_resources(graph, [node for node in graph if node not in held], leaders)
    meta.graph_def.CopyFrom(graph.to_graph_def())
    originals = Library(given.graph_def.library.function)
    bodies = [
        function.node_def
        for function in meta.graph_def.library.function
        if function != originals.get(function.signature.name)
    ]
    for protos in (meta.graph_def.node, *bodies):
        for proto in protos:
            proto.device = str(_local(proto.device))
