"""Faster distributed TensorFlow steps, by rewriting the graph."""

import importlib
from typing import TYPE_CHECKING, Any

from graphopt.errors import GraphOptError

if TYPE_CHECKING:
    from graphopt.api import optimize, optimize_fit, optimize_graph
    from graphopt.graph.streams import stream

__all__ = ["GraphOptError", "optimize", "optimize_fit", "optimize_graph", "stream"]

# Imported on first use, since they load TensorFlow.
_HOMES = {
    "optimize": "graphopt.api",
    "optimize_fit": "graphopt.api",
    "optimize_graph": "graphopt.api",
    "stream": "graphopt.graph.streams",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'graphopt' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
