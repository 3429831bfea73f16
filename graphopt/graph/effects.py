"""Which fetches need each node, and which side effects come before it.

Joining two nodes makes whoever runs one run the other. That goes unnoticed only if both are
needed by the same fetches and follow the same side effects.
"""

from collections.abc import Callable, Iterable
from typing import TypeVar

from graphopt.graph import ops
from graphopt.graph.graph import Graph, analysis
from graphopt.graph.node import Node
from graphopt.graph.order import ancestors, propagate

T = TypeVar("T")
Nodes = frozenset[Node]
NONE: Nodes = frozenset()
_MOST_EFFECTS = 1024


def union(sets: Iterable[frozenset[T]]) -> frozenset[T]:
    """Reuses an operand where it can, so that long chains share one set."""
    distinct = set(sets)
    if len(distinct) <= 1:
        return distinct.pop() if distinct else frozenset()
    largest = max(distinct, key=len)
    return largest if all(other <= largest for other in distinct) else largest.union(*distinct)


@analysis
def step_nodes(graph: Graph) -> dict[Node, None]:
    """The nodes that the declared fetches need."""
    return ancestors(graph.fetches)


@analysis
def needs(graph: Graph) -> dict[Node, Nodes]:
    """For each node, the roots that need it.

    A declared feed may cut the graph, so what lies above one is needed by that feed instead.
    """
    return needs_through(graph, None)


def needs_through(graph: Graph, counts: Callable[[Node, Node], bool] | None) -> dict[Node, Nodes]:
    """Like `needs`, along those edges from a source to its user that count."""
    fed = {tensor.node for tensor in graph.feeds}
    whole = frozenset(list(graph.fetches)[:1])

    def needed_by(node: Node, known: dict[Node, Nodes]) -> Nodes:
        users = graph.dag.successors(node)
        roots = union([known[user] for user in users if counts is None or counts(node, user)])
        if graph.closed:
            return whole if node in graph.fetches else roots
        if node in graph.roots:
            roots |= {node}
        return frozenset({node}) if roots and node in fed and any(node.sources()) else roots

    return propagate(graph, NONE, needed_by, backward=True)


@analysis
def effects(graph: Graph) -> dict[Node, Nodes]:
    """For each node, the last side effects before it (itself, if it has one).

    A closed graph runs all of its effects anyway, so there only those that may block count.
    """
    counts = ops.may_block if graph.closed else ops.has_effect

    def latest(node: Node, known: dict[Node, Nodes]) -> Nodes:
        if counts(node.op) or node in known[node]:
            return frozenset({node})
        found = union([known[source] for source in graph.dag.predecessors(node)])
        # Past a limit, the node stands for all the effects before it.
        return found if len(found) <= _MOST_EFFECTS else frozenset({node})

    return propagate(graph, NONE, latest)
