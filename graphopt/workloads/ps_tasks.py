"""Deals a file's variables out to ps tasks, as loading it on a cluster would, and undoes that."""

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

_WORKER = Device("worker", None, 0)


def spread(meta: Any, import_order: Sequence[str], tasks: int) -> Any:
    """A copy whose variables are dealt out to the ps tasks as loading it on a cluster would.

    `import_order` has the node names in the order that TensorFlow imports them.
    """
    placed = copy_of(meta)
    if _has_own_tasks(meta):
        return placed
    graph = Graph(meta.graph_def)
    where = placement(graph)
    hosts: dict[Node, Device] = {}
    turn = 0
    for node in [*_objects_in_turn(graph, meta), *map(graph.node, import_order)]:
        if node is None:
            turn += 1
        elif node.op in ops.VARIABLES and node not in hosts:
            hosts.update(dict.fromkeys(where.group(node), Device("ps", None, turn % tasks)))
            turn += 1
    for proto, node in zip(placed.graph_def.node, graph, strict=True):
        # A call's device would pass to the nodes inside it, and overrule their colocation.
        default = Device() if node.op in ops.CALLS else _WORKER
        proto.device = str(hosts.get(node, default).filled_from(_local(proto.device)))
    return placed


def _objects_in_turn(graph: Graph, meta: Any) -> list[Node | None]:
    """The variables in the order that the loader makes them; None for those no signature uses."""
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


def _has_own_tasks(meta: Any) -> bool:
    variables = (node for node in meta.graph_def.node if node.op in ops.VARIABLES)
    return any(Device.parse(node.device).job not in (None, "localhost") for node in variables)


def _local(device: str) -> Device:
    return Device(None, None, None, *Device.parse(device)[3:])


def forget_tasks(original: Any, given: Any, meta: Any) -> None:
    """A device that names a task would keep the model from loading without that cluster."""
    if _has_own_tasks(original):
        return
    graph = Graph(meta.graph_def)
    where = placement(graph)
    variables = [node for node in graph if node.op in ops.VARIABLES]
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
