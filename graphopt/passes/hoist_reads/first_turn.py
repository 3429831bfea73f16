"""Reads a variable ahead of a loop only if the loop takes a turn, as it may be uninitialised."""

from typing import Any

import numpy as np
import tensorflow as tf

from graphopt.analysis.shapes import constant, shapes
from graphopt.formats.function import Body
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.graph.order import ancestors
from graphopt.rewrite.builder import Builder
from graphopt.rewrite.copying import copy_subgraph

_TESTS: dict[str, Any] = {
    "Identity": lambda value: value,
    "Less": np.less,
    "LogicalAnd": np.logical_and,
    "Minimum": np.minimum,
}
_DEEPEST_TEST = 6


class FirstTest:
    """A loop's condition, on the values that the loop starts with."""

    def __init__(self, graph: Graph, loop: Node) -> None:
        body = Body(graph.library[loop.attr("cond").func.name], graph.library)
        self._graph, self._body, self._result = graph, body, body.results[0]
        self._given = dict(zip((n.output() for n in body.arguments), loop.inputs, strict=True))
        self._nodes = [n for n in ancestors([self._result.node]) if n not in body.arguments]

    @property
    def is_repeatable(self) -> bool:
        """Whether it can be run once more, outside the loop."""
        nodes, arguments = self._body.nodes, self._body.arguments
        plain = all(ops.is_pure(node.op) and node.op not in ops.FUNCTIONAL for node in nodes)
        awaits_argument = any(c in arguments for node in self._nodes for c in node.controls)
        return plain and not awaits_argument and self._result.dtype == tf.bool

    def build(self, build: Builder) -> Tensor | None:
        """Its result, or None if it is sure to hold, as for a sequence of a fixed length."""
        if self._value(self._result, _DEEPEST_TEST) is np.True_:
            return None
        copies = copy_subgraph(build, self._nodes, self._given)
        result = self._given.get(self._result) or copies[self._result.node].output(
            self._result.port
        )
        return build("Reshape", result, [])

    def _value(self, tensor: Tensor, depth: int) -> Any:
        tensor = self._given.get(tensor, tensor)
        node = tensor.node
        graph = self._graph if node in self._graph else self._body.graph
        if node.op not in (*_TESTS, "Max") or not depth or graph.is_fed(node):
            return constant(graph, tensor)
        if node.op == "Max":  # Keras takes the greatest of one length
            value = self._value(node.inputs[0], depth - 1)
            return value if np.ndim(value) == 0 else None
        values = [self._value(source, depth - 1) for source in node.inputs]
        return None if any(value is None for value in values) else _TESTS[node.op](*values)


def read_if(build: Builder, needed: Tensor | None, handle: Tensor, after: list[Node]) -> Tensor:
    """The variable's value where it is `needed`, and else zeros."""
    dtype = tf.as_dtype(handle.node.attr("dtype").type)
    if needed is None:
        return build("ReadVariableOp", handle, dtype=dtype, after=after)
    # A Switch runs where its first input is made.
    idle, taken = build.node("Switch", build.constant(0, dtype), needed).outputs
    value = build(
        "ReadVariableOp", handle, dtype=dtype, after=[*after, build("Identity", taken).node]
    )
    shape = build.constant(shapes(build.graph).stored(handle), tf.int64)
    return build("Merge", [value, build("Fill", shape, idle)])
