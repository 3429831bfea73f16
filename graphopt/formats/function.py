"""A FunctionDef's body as a closed graph, and back."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from graphopt.errors import GraphError
from graphopt.graph import ops
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.library import Library
from graphopt.graph.node import Node, Tensor
from graphopt.graph.protos import TIE, Shape, copy_of


@dataclass(frozen=True)
class Argument:
    """What the caller knows of a value that it passes."""

    shape: Shape = None  # of the value, or of the variable behind a handle
    device: str = ""  # where a resource lives; empty for wherever the function is called
    variable_dtype: int = 0  # set if it is a variable's handle
    shared_name: str = ""  # equal for two handles of one variable
    value: Any = None  # an array, if it is a constant


class Body:
    """`graph` has a stand-in for each argument, an Identity for each result, and one NoOp that
    waits for all that must run. No node of the function is pinned, so passes may replace any."""

    def __init__(
        self, function: Any, library: Library, arguments: Sequence[Argument] | None = None
    ) -> None:
        self._function, self._library = function, library
        signature = function.signature
        arguments = [Argument()] * len(signature.input_arg) if arguments is None else arguments
        if len(arguments) != len(signature.input_arg) or signature.attr:
            raise GraphError(f"the function {signature.name!r} does not fit its call")
        graph_def = GraphDef()
        graph_def.versions.producer = library.producer or tf.version.GRAPH_DEF_VERSION
        graph_def.library.function.extend(library.used_by(function.node_def))
        graph_def.node.extend(map(_stand_in, signature.input_arg, arguments, strict=False))
        graph_def.node.extend(function.node_def)
        flat = {
            nested: f"{proto.name}:{port}"
            for proto in function.node_def
            for port, nested in enumerate(self._output_names(proto))
        }
        for proto in graph_def.node:
            proto.input[:] = [flat.get(name, name) for name in proto.input]
        _mend_ties(graph_def.node)

        graph = self.graph = Graph(graph_def, closed=True, library=library)
        graph.name = signature.name
        returned = (function.ret.get(arg.name, "") for arg in signature.output_arg)
        results = [_result(graph, graph.tensor(flat.get(name, name))) for name in returned]
        must_run = [graph.node(function.control_ret[key]) for key in sorted(function.control_ret)]
        done = graph.add(NodeDef(name="graphopt/done", op="NoOp"), controls=must_run)
        # By name, since a pass may put another node in a pinned one's place.
        self._results, self._done = [node.name for node in results], done.name
        graph.declare(fetches=[*self._results, self._done])
        graph.pinned.update(dict.fromkeys(self.arguments))
        if not any(node.op in ops.CONTROL_FLOW for node in graph):
            hubs = [hub for tensor in self.results for hub in tensor.node.controls]
            for hub in dict.fromkeys([*hubs, done]):
                _drop_implied_controls(graph, hub)

    @property
    def arguments(self) -> list[Node]:
        return [self.graph.node(arg.name) for arg in self._function.signature.input_arg]

    @property
    def results(self) -> list[Tensor]:
        return [self.graph.node(name).inputs[0] for name in self._results]

    @property
    def must_run(self) -> tuple[Node, ...]:
        return self.graph.node(self._done).controls

    @property
    def nodes(self) -> list[Node]:
        """All but the stand-ins for the arguments and the results."""
        return [node for node in self.graph if node not in self.graph.pinned]

    def to_function(self) -> Any:
        """A FunctionDef with the original's signature."""
        graph, function = self.graph, copy_of(self._function)
        for field in ("node_def", "ret", "control_ret"):
            function.ClearField(field)
        function.signature.ClearField("control_output")
        arguments = dict.fromkeys(self.arguments)
        nested: dict[Node, list[str]] = {node: [node.name] for node in arguments}

        def name_of(tensor: Tensor) -> str:
            if tensor.node not in nested:
                nested[tensor.node] = self._output_names(graph.node_def(tensor.node))
            return nested[tensor.node][tensor.port]

        left_out = set(arguments)
        for arg, name in zip(function.signature.output_arg, self._results, strict=True):
            result = graph.node(name)
            if result.op == "Identity" and not result.controls:
                left_out.add(result)
            function.ret[arg.name] = name_of(
                result.inputs[0] if result in left_out else result.output()
            )
        if self.must_run:
            function.signature.control_output.append("graphopt_done")
            function.control_ret["graphopt_done"] = self._done
        else:
            left_out.add(graph.node(self._done))
        for node in graph:
            if node not in left_out:
                proto = function.node_def.add()
                proto.CopyFrom(graph.node_def(node))
                proto.input[: len(node.inputs)] = map(name_of, node.inputs)
        return function

    def _output_names(self, proto: Any) -> list[str]:
        """A function calls a tensor "node:output argument:index", where a graph has "node:port"."""
        called = self._library.get(proto.op)
        definition = called.signature if called else ops.op_def(proto.op)
        names = []
        for arg in definition.output_arg if definition else ():
            count = 1
            if key := arg.number_attr or arg.type_list_attr:
                value = proto.attr[key] if key in proto.attr else ops.attr_default(proto.op, key)
                count = value and (value.i if arg.number_attr else len(value.list.type))
            names += [f"{proto.name}:{arg.name}:{index}" for index in range(count or 0)]
        return names


def colocate_with_resources(
    graph: Graph, nodes: Iterable[Node], leaders: Iterable[tuple[Node, str]]
) -> list[Node]:
    """Ties each node to a leader on its device. Returns the nodes that now need no device.

    Without one they run where they were meant to on a cluster, and still load without a cluster.
    """

    def place(name: str) -> Device:
        device = Device.parse(name)
        return Device(device.job, None, device.task or 0, device.type or "CPU", device.number or 0)

    by_place: dict[Device, Node] = {}
    for leader, device in leaders:
        if place(device).job:
            by_place.setdefault(place(device), leader)
    followers = [node for node in nodes if place(node.proto.device) in by_place]
    for node in followers:
        if not any(tensor.is_handle for tensor in node.inputs):
            graph.tie(node, [*node.ties, by_place[place(node.proto.device)]])
    return followers


def _stand_in(arg: Any, known: Argument) -> Any:
    proto = NodeDef(name=arg.name, op="Placeholder", device=known.device)
    proto.attr["dtype"].type = known.variable_dtype or arg.type
    if known.value is not None:
        proto.op = "Const"
        proto.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(known.value))
        return proto
    proto.attr["shape"].shape.CopyFrom(tf.TensorShape(known.shape).as_proto())
    if known.variable_dtype:
        proto.op = "VarHandleOp"
        proto.attr["shared_name"].s = (known.shared_name or arg.name).encode()
    return proto


def _result(graph: Graph, tensor: Tensor) -> Node:
    proto = NodeDef(name="graphopt/result", op="Identity")
    proto.attr["T"].type = tensor.dtype.as_datatype_enum
    return graph.add(proto, [tensor])


def _mend_ties(protos: Sequence[Any]) -> None:
    """Tracing renames arguments but not the colocations that name them.

    TensorFlow keeps the nodes that name the same absent node together, so they are tied to the
    first of them.
    """
    marks = {TIE + proto.name.encode() for proto in protos}
    groups: defaultdict[bytes, list[Any]] = defaultdict(list)
    for proto in protos:
        for mark in proto.attr["_class"].list.s if "_class" in proto.attr else ():
            if mark not in marks:
                groups[mark].append(proto)
    for mark, (first, *others) in groups.items():
        for proto in (first, *others):
            ties = proto.attr["_class"].list.s
            ties.remove(mark)
            if proto is not first:
                ties.append(TIE + first.name.encode())
            elif not ties:
                del proto.attr["_class"]


def _drop_implied_controls(graph: Graph, hub: Node) -> None:
    """A trace ends by waiting for every read and write, most of which others wait for already."""
    implied: set[Node] = set()
    pending = list(hub.controls)
    while pending:
        if _implies(node := pending.pop()):
            sources = set(filter(_implies, node.sources())) - implied
            implied |= sources
            pending += sources
    graph.rewire(hub, controls=[control for control in hub.controls if control not in implied])


def _implies(node: Node) -> bool:
    """One result of a call, a loop or a branch says nothing of its other inputs and effects. And
    collectives may yet be put in another order."""
    return node.op not in ops.FUNCTIONAL and not node.op.startswith("Collective")
