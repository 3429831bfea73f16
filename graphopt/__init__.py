"""Faster distributed TensorFlow steps, by rewriting the graph."""

from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any

from graphopt.errors import GraphOptError

if TYPE_CHECKING:
    from graphopt.analysis.effects import step_nodes
    from graphopt.analysis.frames import frames
    from graphopt.analysis.placement import placement
    from graphopt.analysis.shapes import constant, shapes
    from graphopt.api import optimize, optimize_fit, optimize_graph, reserve_streams, session_hook
    from graphopt.cluster.local import LocalCluster
    from graphopt.cluster.mirrored import MirroredWorkers
    from graphopt.cluster.strategy import local_strategy
    from graphopt.comparison import compare
    from graphopt.config.registry import register_pass
    from graphopt.graph.streams import stream
    from graphopt.rewrite.builder import Builder
    from graphopt.rewrite.cleanup import retire

__all__ = [
    "Builder",
    "GraphOptError",
    "LocalCluster",
    "MirroredWorkers",
    "compare",
    "constant",
    "frames",
    "local_strategy",
    "optimize",
    "optimize_fit",
    "optimize_graph",
    "placement",
    "register_pass",
    "reserve_streams",
    "retire",
    "session_hook",
    "shapes",
    "step_nodes",
    "stream",
]

# Imported on first use, since most load TensorFlow.
_HOMES = {
    "LocalCluster": "cluster.local",
    "MirroredWorkers": "cluster.mirrored",
    "compare": "comparison",
    "local_strategy": "cluster.strategy",
    "optimize": "api",
    "optimize_fit": "api",
    "optimize_graph": "api",
    "register_pass": "config.registry",
    "reserve_streams": "api",
    "session_hook": "api",
    "stream": "graph.streams",
    # What a pass of your own needs.
    "Builder": "rewrite.builder",
    "constant": "analysis.shapes",
    "shapes": "analysis.shapes",
    "frames": "analysis.frames",
    "placement": "analysis.placement",
    "retire": "rewrite.cleanup",
    "step_nodes": "analysis.effects",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return metadata.version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'graphopt' has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
