"""The tensors and control signals that a step sends between devices."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from graphopt.analysis.effects import step_nodes
from graphopt.analysis.folding import Folding
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import shapes
from graphopt.graph import ops
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.pass_report import GraphStats, Transfer

CONTROL = -1  # the port of a control edge


@dataclass(eq=False)
class Crossing:
    """One tensor, or one node's control signal, on its way to all its users at one place."""

    tensor: Tensor
    source: Device
    destination: Device
    users: list[Node] = field(default_factory=list)

    @property
    def is_control(self) -> bool:
        return self.tensor.port == CONTROL

    @property
    def carried(self) -> Tensor | Node:
        """What its users take: the tensor, or the source of the control edge."""
        return self.tensor.node if self.is_control else self.tensor

    @property
    def name(self) -> str:
        return f"^{self.tensor.node.name}" if self.is_control else self.tensor.name


def crossings(graph: Graph, place: Callable[[Node], Device] | None = None) -> list[Crossing]:
    """The step's edges between different places, which are hosts unless `place` says otherwise."""
    where = placement(graph)
    places = {node: (place or where.host)(node) for node in step_nodes(graph)}
    found: dict[tuple[Tensor, Device], Crossing] = {}
    for user in graph:
        if (destination := places.get(user)) is None:
            continue
        for tensor in (*user.inputs, *(Tensor(control, CONTROL) for control in user.controls)):
            if user.op in ops.FUNCTIONAL and tensor.port != CONTROL and tensor.is_handle:
                continue  # the ops inside go to the variable
            source = places[tensor.node]
            if tensor.node.op in ops.PLACEHOLDERS and not graph.closed and source.job:
                source = source if source.host == where.client else where.client  # fed there
            if source != destination:
                key = (tensor, destination)
                if key not in found:
                    found[key] = Crossing(tensor, source, destination)
                if found[key].users[-1:] != [user]:
                    found[key].users.append(user)
    return list(found.values())


def messages(graph: Graph, found: list[Crossing]) -> list[Crossing]:
    """Those of the crossings that are likely to be sent, after TensorFlow's own optimizations."""
    folding, sent = Folding(graph), dict[Hashable, Crossing]()
    for crossing in found:
        if crossing.is_control:  # Grappler sends one signal for all that a node awaits from a host
            content: Hashable = _last_to_wait(graph, crossing.users[0])
        elif folding.is_copied(crossing.tensor):
            continue
        else:
            content = folding.value(crossing.tensor)
        sent.setdefault((content, crossing.source, crossing.destination), crossing)
    return list(sent.values())


def _last_to_wait(graph: Graph, node: Node) -> Node:
    """Grappler takes out a group that only passes its signal on to another on the same host."""
    host = placement(graph).host
    while node.op == "NoOp" and len(users := graph.users(node)) == 1:
        if host(users[0]) != host(node):
            break
        node = users[0]
    return node


def stats(graph: Graph) -> GraphStats:
    found, size = crossings(graph), shapes(graph).estimated_bytes
    transfers = tuple(
        Transfer(
            crossing.name,
            str(crossing.source) or "caller",
            str(crossing.destination) or "caller",
            0 if crossing.is_control else size(crossing.tensor),
        )
        for crossing in messages(graph, found)
    )
    control_edges = sum(len(crossing.users) for crossing in found if crossing.is_control)
    return GraphStats(len(graph), control_edges, transfers)
