"""Keeps a graph that an older TensorFlow wrote loadable there, whatever the passes add."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from graphopt.graph.graph import Graph
from graphopt.graph.history import Vocabulary


class _TooNew(Exception):
    pass


class Producer:
    """The TensorFlow that wrote `graph_def`; this one, if there is none or it does not say."""

    def __init__(self, graph_def: Any = None) -> None:
        self._version = 0 if graph_def is None else graph_def.versions.producer
        is_older = 0 < self._version < tf.version.GRAPH_DEF_VERSION
        self._vocabulary = Vocabulary(graph_def) if is_older else None
        self.left_out: dict[str, str] = {}  # passes, with the reason

    def until_it_fits[T](self, rewrite: Callable[[], T]) -> T:
        """Passes edit in place, so `rewrite` starts again without each that `check` refuses."""
        while True:
            try:
                return rewrite()
            except _TooNew:
                continue

    def check(self, graph: Graph, last_pass: str) -> None:
        if self._vocabulary and (what := self._vocabulary.too_new(node.proto for node in graph)):
            self.left_out[last_pass] = (
                f"it would add {what}, which the TensorFlow that wrote the graph "
                f"(graph version {self._version}) may lack"
            )
            raise _TooNew

    def translate(self, graph_def: Any) -> None:
        if self._vocabulary:
            self._vocabulary.translate(graph_def)
