"""The check that a graph passes on loading and after every pass."""

from graphopt.errors import GraphError
from graphopt.graph.frames import frames
from graphopt.graph.graph import Graph
from graphopt.graph.order import topological
from graphopt.graph.shapes import shapes


def check(graph: Graph) -> None:
    """Raises GraphError for a lost name, an op that TensorFlow rejects, a cycle or mixed frames."""
    for node in graph.pinned:
        if node not in graph:
            raise GraphError(f"node {node.name!r} is gone, though callers rely on it")
    shapes(graph).infer()
    topological(graph)
    frames(graph)
