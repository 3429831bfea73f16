"""Reads a remote variable once before a loop that only reads it, instead of in every iteration."""

import functools
import math
import re
from collections.abc import Iterable
from typing import Any

import networkx as nx
import tensorflow as tf

from graphopt.analysis.check import check
from graphopt.analysis.effects import step_nodes
from graphopt.analysis.frames import TOP, frames
from graphopt.analysis.lookups import picks
from graphopt.analysis.lowering import Origins, lowered, positions
from graphopt.analysis.placement import Placement, placement
from graphopt.analysis.shapes import Shapes, shapes, static, storage_of
from graphopt.graph import ops
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.library import Library, identities, passed_through
from graphopt.graph.node import Node, Tensor, input_args
from graphopt.graph.order import ancestors
from graphopt.graph.protos import copy_of, node_name, references
from graphopt.pass_report import PassReport
from graphopt.passes.hoist_reads import Settings
from graphopt.passes.hoist_reads.first_turn import FirstTest, read_if
from graphopt.rewrite.builder import Builder

_RESOURCE = tf.resource.as_datatype_enum
_PRODUCT = re.compile(r"(Batch)?MatMul\w*|Einsum|\w*Conv\w*|\w*(LSTM|GRU)\w*")


def run(graph: Graph, settings: Settings, report: PassReport) -> None:
    if not any(node.op in ops.LOOPS for node in graph):
        return
    check(graph)
    library = graph.library
    step, context, where = step_nodes(graph), frames(graph), placement(graph)
    may_wait = functools.cache(functools.partial(_may_wait, library))
    parts = lowered(graph)
    for loop in [node for node in graph if node.op in ops.LOOPS and node in step]:
        if loop in graph.pinned or library.why_whole(loop) or context.of(loop) != TOP:
            continue
        functions = [library[loop.attr(key).func.name] for key in ("body", "cond")]
        if not any(_is_remote(where, loop, tensor) for tensor in loop.inputs):
            continue
        if any(_may_write(proto) for function in functions for proto in function.node_def):
            report.skip(loop.name, "the loop may write, so each iteration reads for itself")
            continue
        # What only an input waits for could be overtaken. The read keeps the control inputs.
        earlier = ancestors(t.node for t in loop.inputs).keys() - ancestors(loop.controls).keys()
        if not (ports := _weight_ports(graph, where, loop, earlier, *functions)):
            report.skip(loop.name, "none of its variables is surely a weight that it only reads")
            continue
        if not (test := FirstTest(graph, loop)).is_repeatable:
            report.skip(loop.name, "its condition may watch for a change")
            continue
        awaited: list[Tensor] = []
        if slow := {node for node in earlier if may_wait(node)}:
            awaited = _always_awaited(loop, parts.get(loop))
            if not slow <= ancestors(tensor.node for tensor in awaited).keys():
                report.skip(loop.name, "a variable may change while only some of its results wait")
                continue
        report.rewrote("hoisted read", loop.name, f"{len(ports)} variables")
        _hoist(graph, where, loop, test, ports, awaited)


def _always_awaited(loop: Node, results: list[Origins] | None) -> list[Tensor]:
    """The inputs that every result needs. Waiting for another would run it for all of them."""
    if results is None:
        return list(loop.inputs)
    return [loop.inputs[position] for position in positions(frozenset.intersection(*results))]


def _is_remote(where: Placement, loop: Node, handle: Tensor) -> bool:
    return handle.node.op == "VarHandleOp" and where.host(handle.node) != where.host(loop)


def _may_write(proto: Any) -> bool:
    takes_resource = any(arg.type == _RESOURCE for arg in input_args(proto.op))
    reaches_state = takes_resource or bool(references(proto))
    return ops.may_block(proto.op) or (reaches_state and ops.has_effect(proto.op))


def _may_wait(library: Library, node: Node) -> bool:
    """Whether a variable may change while it runs, as when it waits for another step's token."""
    if not ops.has_effect(node.op):
        return False
    if not (functions := library.used_by([node.proto])):
        return ops.may_block(node.op)
    shares_state = any(tensor.dtype == tf.resource for tensor in node.inputs)
    return shares_state or any(_may_write(proto) for each in functions for proto in each.node_def)


def _weight_ports(
    graph: Graph, where: Placement, loop: Node, earlier: set[Node], body: Any, cond: Any
) -> list[int]:
    """Other workers may write a variable while the loop runs. Weights of a moment ago serve as
    well, but a loop that watches a flag or a counter must see it change."""
    flow = _data_flow(body)
    protos = {proto.name: proto for proto in body.node_def}
    names = [arg.name for arg in body.signature.input_arg]
    tested = {name for proto in cond.node_def for name in proto.input} | set(cond.ret.values())
    deciding = {names[i] for i, arg in enumerate(cond.signature.input_arg) if arg.name in tested}
    deciding |= {name for name, proto in protos.items() if _is_observed(proto.op)}
    products = {name for name, proto in protos.items() if _PRODUCT.fullmatch(proto.op)}
    products.update(*nx.bfs_layers(flow, sorted(products)))
    kept = passed_through(body)
    varying = {name for port, name in enumerate(names) if port not in kept}
    varying.update(*nx.bfs_layers(flow, sorted(varying)))
    written = {
        storage_of(tensor)
        for node in earlier
        for tensor in node.inputs
        if tensor.dtype == tf.resource and ops.has_effect(node.op)
    }

    def is_weight(port: int) -> bool:
        handle = loop.inputs[port]
        if not _is_remote(where, loop, handle):
            return False
        is_float = tf.as_dtype(handle.node.attr("dtype").type).is_floating
        if not is_float or math.prod(static(shapes(graph).stored(handle)) or ()) < 2:
            return False
        if storage_of(handle) in written or any(_is_untraced(each) for each in written):
            return False
        aliases = _aliases(body, [names[port]])
        reads = {user for alias in aliases for user in flow.successors(alias)} - aliases
        if {protos[name].op if name in protos else None for name in reads} != {"ReadVariableOp"}:
            return False
        values = _aliases(body, reads)
        uses = [protos[user] for name in values for user in flow.successors(name) if user in protos]
        # A use beside the variable would have the value sent back in every iteration.
        devices = (Device.parse(use.device) for use in uses)
        if any(device.job and device.agrees_with(where.host(handle.node)) for device in devices):
            return False
        if any(picks(use.op) for use in uses):  # push_down does better for a table
            return False
        reached = nx.descendants(flow, names[port]) | {names[port]}
        is_factor = any(
            use.op == "Mul" and varying.intersection(flow.pred[use.name]) for use in uses
        )
        return reached.isdisjoint(deciding) and (is_factor or not reached.isdisjoint(products))

    return [port for port in sorted(kept) if is_weight(port)]


def _is_observed(op: str) -> bool:
    """Whether what it is given can end the loop, or be seen from outside while the loop runs."""
    return op == "Assert" or (ops.has_effect(op) and not ops.takes_seeds(op))


def _is_untraced(storage: object) -> bool:
    """A handle that may be any variable's."""
    return isinstance(storage, Tensor) and bool(storage.node.inputs)


def _data_flow(body: Any) -> nx.DiGraph[str]:
    """Between the names of nodes and arguments, and on into the next iteration."""
    flow: nx.DiGraph[str] = nx.DiGraph()
    for proto in body.node_def:
        flow.add_edges_from((node_name(i), proto.name) for i in proto.input if i[:1] != "^")
    for argument, result in zip(body.signature.input_arg, body.signature.output_arg, strict=True):
        flow.add_edge(node_name(body.ret[result.name]), argument.name)
    return flow


def _aliases(function: Any, names: Iterable[str]) -> set[str]:
    """Arguments or nodes, and the Identities that pass them on."""
    found = set(names)
    copies = {p.name: node_name(p.input[0]) for p in identities(function)}
    while more := {name for name, source in copies.items() if source in found} - found:
        found |= more
    return found


def _hoist(
    graph: Graph,
    where: Placement,
    loop: Node,
    test: FirstTest,
    ports: list[int],
    awaited: list[Tensor],
) -> None:
    """The reads wait for the loop's control inputs, and for `awaited`."""
    proto, inputs, waits = copy_of(loop.proto), list(loop.inputs), list(loop.controls)
    library, scope = graph.library, f"{loop.name}/hoisted"
    here = Builder(graph, scope, where[loop].cpu)
    if awaited:
        # A control edge from a fed node would run that node.
        arrivals = [here.node("Identity", tensor) for tensor in awaited if not tensor.is_handle]
        handles = [tensor.node for tensor in awaited if tensor.is_handle]
        waits = [here.node("NoOp", after=[*waits, *arrivals, *handles])]
    dtypes = {port: inputs[port].node.attr("dtype").type for port in ports}
    takes_turn = test.build(here)
    builder_on = functools.cache(functools.partial(Builder, graph, scope))
    for port, dtype in dtypes.items():
        handle = inputs[port]
        value = read_if(builder_on(where[handle.node]), takes_turn, handle, waits)
        # A loop carries each value on the device that made it, and would send it in every turn.
        inputs[port] = builder_on(where[loop])("Identity", value)
        proto.attr["T"].list.type[port] = dtype
        if hints := proto.attr["output_shapes"].list.shape:
            hints[port].CopyFrom(tf.TensorShape(shapes(graph).stored(handle)).as_proto())
    for key in ("body", "cond"):
        function = _taking_values(library[proto.attr[key].func.name], dtypes, key == "body")
        proto.attr[key].func.name = library.add(function)
    proto.ClearField("experimental_type")
    for stale in ("_output_shapes", "_read_only_resource_inputs", "_handle_dtypes"):
        proto.attr.pop(stale, None)
    graph.supply([proto])

    new = graph.add(proto, inputs, loop.controls)  # under a new name, as some outputs are new
    graph.tie(new, loop.ties)
    for user in graph.users(loop):
        if any(loop.output(port) in user.inputs for port in ports):
            graph.rewire(user, controls=[*user.controls, new])
    results = [
        loop.inputs[port] if port in dtypes else new.output(port) for port in range(len(inputs))
    ]
    graph.redirect(dict(zip(loop.outputs, results, strict=True)), {loop: [new]})
    graph.remove(loop)
    graph.facts.pop(Shapes, None)  # a stand-in would not say what a tensor list holds


def _taking_values(original: Any, dtypes: dict[int, int], returns_them: bool) -> Any:
    function = copy_of(original)
    signature, renamed = function.signature, {}
    for port, dtype in dtypes.items():
        for arg in (signature.input_arg[port], *signature.output_arg[port : port + returns_them]):
            arg.type = dtype
            arg.ClearField("handle_data")
            arg.ClearField("experimental_full_type")
        function.arg_attr.pop(port, None)
        function.resource_arg_unique_id.pop(port, None)
        aliases = _aliases(function, [signature.input_arg[port].name])
        for proto in function.node_def:
            if any(name[:1] != "^" and node_name(name) in aliases for name in proto.input[:1]):
                renamed[f"{proto.name}:value:0"] = f"{proto.name}:output:0"
                proto.op, proto.device = "Identity", ""
                proto.ClearField("experimental_type")
                proto.attr.clear()
                proto.attr["T"].type = dtype
    function.attr.pop("_input_shapes", None)
    for proto in function.node_def:
        proto.input[:] = [renamed.get(name, name) for name in proto.input]
    function.ret.update({key: renamed.get(name, name) for key, name in function.ret.items()})
    return function
