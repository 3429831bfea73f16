"""Replaces calls with their functions' nodes, so that the passes see across them."""

import functools
from collections.abc import Sequence
from typing import Any

from tensorflow.core.framework.node_def_pb2 import NodeDef

from graphopt.analysis.effects import step_nodes
from graphopt.analysis.frames import TOP, frames
from graphopt.analysis.gpus import gpus
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import Shapes
from graphopt.errors import GraphError
from graphopt.formats.function import Body
from graphopt.graph import kernels, ops
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.library import MAX_DEPTH
from graphopt.graph.node import Node, Tensor
from graphopt.graph.ops import is_lowered
from graphopt.graph.order import topological
from graphopt.graph.protos import copy_of
from graphopt.graph.streams import inherit_mark
from graphopt.pass_report import PassReport
from graphopt.passes.inline_calls import Settings

_MAX_NODES = 1_000_000  # a few functions that each call the next twice would fill any memory


def run(graph: Graph, settings: Settings, report: PassReport) -> None:
    """Inlines the step's calls where that keeps their meaning.

    A session starts a call only once all its inputs are there, and graphs rely on that for the
    order of their effects. Eager execution does not, so traces have control edges for it.
    """
    report.only_prepares = True
    if not any(node.op in ops.CALLS for node in graph):
        return
    library, own = graph.library, set(graph)

    @functools.cache
    def body_of(name: str) -> Body | None:
        try:
            body = Body(library[name], library)
            return body if _is_movable(body) else None
        except GraphError:
            return None

    calls = [node for node in step_nodes(graph) if node.op in ops.CALLS]
    # Under a Switch or in a loop frame, each node would need an edge that holds it there.
    pending = [(call, 0) for call in calls if frames(graph).of(call) == TOP]
    for call, depth in pending:
        if depth == MAX_DEPTH or graph.is_fed(call) or library.why_whole(call):
            continue
        body = body_of(call.attr("f").func.name)
        if body and _fits(call, body) and len(graph) + len(body.graph) <= _MAX_NODES:
            report.rewrote("inlined call", call.name)
            copies = _inline(graph, call, body)
            needed = step_nodes(body.graph)
            pending += [
                (new, depth + 1) for n, new in copies.items() if n.op in ops.CALLS and n in needed
            ]
    if report.rewrites:
        graph.facts.pop(Shapes, None)  # more is known of the results now
        _soften(graph, [node for node in graph if node not in own])


def _soften(graph: Graph, inlined: list[Node]) -> None:
    """Inside a call, an op with no kernel for the GPU that it is given goes to the CPU. Outside
    one, it would fail the whole graph."""
    named = [node for node in inlined if Device.parse(node.proto.device).type == "GPU"]
    if named and kernels.has_gpu_support():
        where, on_gpu = placement(graph), gpus(graph)
        for node in [node for node in named if not on_gpu.suits(node)]:
            graph.set_device(node, where[node].cpu)


def _is_movable(body: Body) -> bool:
    topological(body.graph)
    needed = step_nodes(body.graph)
    return not any(
        node.op in ops.CONTROL_FLOW
        or (node not in needed and ops.has_effect(node.op))  # only a call is sure to run it
        or ((name := node.attr("shared_name")) is not None and not name.s)  # known by node name
        for node in body.nodes
    )


def _fits(call: Node, body: Body) -> bool:
    passed = [tensor.dtype for tensor in (*call.inputs, *call.outputs)]
    taken = [node.output().dtype for node in body.arguments]
    return len(call.inputs) == len(taken) and passed == taken + [t.dtype for t in body.results]


def _inline(graph: Graph, call: Node, body: Body) -> dict[Node, Node]:
    """Returns the copy of each of the body's nodes."""
    passed = {
        argument: _helper(graph, call, "Identity", [tensor], call.controls).output()
        if tensor.is_ref  # a call takes a ref's value
        else tensor
        for argument, tensor in zip(body.arguments, call.inputs, strict=True)
    }
    copies = {node: graph.add(_copied(node, call)) for node in body.nodes}

    def outer(tensor: Tensor) -> Tensor:
        return passed.get(tensor.node) or copies[tensor.node].output(tensor.port)

    def outer_node(node: Node) -> Node:
        return arrival(passed[node]) if node in passed else copies[node]

    def is_given(node: Node) -> bool:
        return node in passed or (node.op == "Const" and not node.controls)

    @functools.cache
    def arrival(tensor: Tensor) -> Node:
        """A control edge from a fed node would run that node, and all before it."""
        if graph.runs_whole or not (tensor.node.inputs or tensor.node.controls):
            return tensor.node
        return _helper(graph, call, "Identity", [tensor], ())

    def is_computed(tensor: Tensor) -> bool:
        from_caller = tensor.node.name in graph.given_after and not tensor.is_handle
        return bool(tensor.node.inputs or tensor.node.controls or from_caller)

    # Whatever the call waited for, each node that could start first waits for. Constants do not,
    # so that passes can still copy them.
    before = call.controls
    if not graph.portable and not all(ops.is_pure(node.op) for node in body.nodes):
        computed = (arrival(t) for t in passed.values() if is_computed(t))
        before = tuple(dict.fromkeys([*before, *computed]))
    if len(before) > 1:
        before = (_helper(graph, call, "NoOp", [], before),)
    for node, copy in copies.items():
        starts = not is_given(node) and all(map(is_given, node.sources()))
        controls = [*map(outer_node, node.controls), *(before if starts else ())]
        graph.rewire(copy, map(outer, node.inputs), controls)
        if node.ties:
            graph.tie(copy, map(outer_node, node.ties))
    results = [
        _helper(graph, call, "Identity", [outer(result)], before).output()
        if before and is_given(result.node)
        else outer(result)
        for result in body.results
    ]
    must_run = [outer_node(node) for node in body.must_run]
    if graph.runs_whole:
        ends = must_run or [*(tensor.node for tensor in results), *before]
        if not any(call in user.controls for user in graph.users(call)):
            done = next(node for node in graph.fetches if node.op == "NoOp")
            graph.rewire(done, controls=[*done.controls, *must_run])
        elif len(ends) > 1:
            ends = [_helper(graph, call, "NoOp", [], ends)]
        graph.redirect(dict(zip(call.outputs, results, strict=True)), {call: ends})
        graph.remove(call)
    else:
        # A session runs a call whole or not at all, and may fetch or feed it by name.
        used = step_nodes(body.graph)
        # A branch or a loop does not wait for an input that only its unused results take.
        has_parts = any(is_lowered(node.proto) for node in used)
        unused = [
            arrival(tensor)
            for argument, tensor in passed.items()
            if argument not in used or (has_parts and not tensor.is_handle)
        ]
        op = "IdentityN" if results else "NoOp"
        graph.replace({call: _helper(graph, call, op, results, [*must_run, *unused, *before])})
    return copies


def _copied(node: Node, call: Node) -> Any:
    proto = copy_of(node.proto)
    proto.name = f"{call.name}/{node.name}"
    if not proto.experimental_debug_info.original_node_names:
        proto.experimental_debug_info.original_node_names.append(node.name)
    if not node.ties and not any(tensor.is_handle for tensor in node.inputs):
        own, caller = Device.parse(proto.device), Device.parse(call.proto.device)
        proto.device = str(own.filled_from(caller.host) if proto.device else caller)
        inherit_mark(proto, call.proto)
    return proto


def _helper(
    graph: Graph, call: Node, op: str, inputs: Sequence[Tensor], controls: Sequence[Node]
) -> Node:
    proto = NodeDef(name=f"{call.name}/{op}", op=op, device=call.proto.device)
    inherit_mark(proto, call.proto)
    types = [tensor.dtype.as_datatype_enum for tensor in inputs]
    if op == "Identity":
        proto.attr["T"].type = types[0]
    elif op == "IdentityN":
        proto.attr["T"].list.type.extend(types)
    return graph.add(proto, inputs, controls)
