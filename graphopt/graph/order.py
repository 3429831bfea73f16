"""Orders of the nodes, and sweeps along them. Nothing here recurses."""

from collections.abc import Callable, Iterable

from graphopt.errors import GraphError
from graphopt.graph import ops
from graphopt.graph.graph import Graph, analysis
from graphopt.graph.node import Node


def is_back_edge(source: Node, user: Node) -> bool:
    return source.op in ops.NEXT_ITERATION and user.op in ops.MERGE


@analysis
def topological(graph: Graph) -> list[Node]:
    """Every node after its sources, except across the back edge of a loop."""
    waiting = dict(graph.dag.in_degree)
    for node in back_edges(graph):
        for user in graph.dag.successors(node):
            waiting[user] -= is_back_edge(node, user)
    order = [node for node, count in waiting.items() if not count]
    for node in order:
        closes_loop = node.op in ops.NEXT_ITERATION
        for user in graph.dag.successors(node):
            if not (closes_loop and user.op in ops.MERGE):
                waiting[user] -= 1
                if not waiting[user]:
                    order.append(user)
    if len(order) < len(graph):
        stuck = next(node for node, count in waiting.items() if count)
        raise GraphError(f"the graph has a cycle, at or before node {stuck.name!r}")
    return order


@analysis
def back_edges(graph: Graph) -> list[Node]:
    return [node for node in graph if node.op in ops.NEXT_ITERATION]


def ancestors(nodes: Iterable[Node]) -> dict[Node, None]:
    """The nodes and all that they wait for."""
    found = dict.fromkeys(nodes)
    pending = list(found)
    while pending:
        for source in pending.pop().sources():
            if source not in found:
                found[source] = None
                pending.append(source)
    return found


def propagate[T](
    graph: Graph, start: T, step: Callable[[Node, dict[Node, T]], T], backward: bool = False
) -> dict[Node, T]:
    """Computes each node's value from its neighbours', again and again while loops change any."""
    order = topological(graph)[::-1] if backward else topological(graph)
    values = dict.fromkeys(order, start)
    while True:
        changed = False
        for node in order:
            value = step(node, values)
            if value != values[node]:
                values[node], changed = value, True
        if not (changed and back_edges(graph)):
            return values
