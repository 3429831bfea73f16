"""The check that a graph passes on loading and after every pass."""

from graphopt.analysis.frames import frames
from graphopt.analysis.shapes import shapes
from graphopt.errors import GraphError
from graphopt.graph.graph import Graph
from graphopt.graph.order import topological


def check(graph: Graph) -> None:
    """Raises GraphError for a lost name, an op that TensorFlow rejects, a cycle or mixed frames."""
    for node in graph.pinned:
        if node not in graph:
            raise GraphError(f"node {node.name!r} is gone, though callers rely on it")
    shapes(graph).infer()
    topological(graph)
    frames(graph)
