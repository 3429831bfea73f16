"""Takes away the nodes that a rewrite replaced."""

from collections.abc import Iterable, Mapping

from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node

RETIRED_SCOPE = "graphopt/retired"


def retire(graph: Graph, replaced: Iterable[Node], orphans: Iterable[Node] = ()) -> None:
    """Deletes the replaced nodes, and the pure nodes that only they or `orphans` used.

    A replaced node that others still use is renamed. Either way, feeding its old name fails
    instead of being ignored. Pinned nodes stay as they are.
    """
    doomed = dict.fromkeys(replaced)
    pending = [*doomed, *orphans]
    while pending:
        node = pending.pop()
        droppable = node in doomed or ops.is_pure(node.op) or _is_plumbing(node)
        if droppable and node in graph and node not in graph.pinned and not graph.users(node):
            pending += node.sources()
            graph.remove(node)
    for node in doomed:
        renamed = node.name.startswith(RETIRED_SCOPE)
        if node in graph and node not in graph.pinned and not (graph.closed or renamed):
            graph.rename(node, f"{RETIRED_SCOPE}/{node.name}")


def swap(
    graph: Graph,
    replacements: Mapping[Node, Node],
    replaced: Iterable[Node] = (),
    orphans: Iterable[Node] = (),
) -> None:
    """Puts each new node in its old one's place, and retires what led up to the old ones."""
    orphans = [*(source for old in replacements for source in old.sources()), *orphans]
    graph.replace(replacements)
    retire(graph, [node for node in replaced if node in graph], orphans)


def _is_plumbing(node: Node) -> bool:
    """A plain read, or a constant's way into a loop."""
    is_loop_constant = node.op in ops.ENTER and node.attr("is_constant").b
    return node.op == "ReadVariableOp" or is_loop_constant
