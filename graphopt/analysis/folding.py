"""What TensorFlow takes out of a graph before it runs it, so that estimates need not count it.

This follows Grappler only roughly. No rewrite may rely on it.
"""

from collections.abc import Hashable

from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import shapes, static
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor

_DEPTH = 8  # a shorter look back misses little, and keeps the cost down
_METADATA = frozenset({"Shape", "ShapeN", "Size", "Rank"})
_COPIED_ELEMENTS = 16  # TensorFlow copies a constant this small, if several devices use it


class Folding:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._shapes, self._where = graph, shapes(graph), placement(graph)
        self._numbers: dict[Hashable, int] = {}
        self._values: dict[Node, int] = {}
        self._constants: dict[Node, bool] = {}

    def value(self, tensor: Tensor, depth: int = _DEPTH) -> tuple[int, int]:
        """Equal for tensors that come out as one, once repeated and idle ops are gone."""
        while self._passes_on(tensor.node):
            tensor = tensor.node.inputs[0]
        node = tensor.node
        if node not in self._values:
            key: Hashable = node
            if depth and self._is_plain(node):
                inputs = tuple(self.value(operand, depth - 1) for operand in node.inputs)
                attrs = sorted(item for item in node.proto.attr.items() if item[0][0] != "_")
                settings = tuple((name, attr.SerializeToString()) for name, attr in attrs)
                key = node.op, node.proto.device, inputs, node.controls, settings
            self._values[node] = self._numbers.setdefault(key, len(self._numbers))
        return self._values[node], tensor.port

    def is_copied(self, tensor: Tensor) -> bool:
        """Whether it ends up as a constant that every device has for itself."""
        size, node = self._shapes.size(tensor), tensor.node
        if size is None or size > _COPIED_ELEMENTS or not self.is_constant(node, _DEPTH):
            return False
        users = self._graph.users(node)
        is_shared = len({self._where.host(user) for user in users}) > 1
        return is_shared or all(self.is_constant(user, _DEPTH) for user in users)

    def is_constant(self, node: Node, depth: int = _DEPTH) -> bool:
        if node not in self._constants:
            if node.op in _METADATA:
                found = all(static(self._shapes.of(t)) is not None for t in node.inputs)
            else:
                found = bool(depth) and self._is_plain(node) and not node.controls
                found = found and all(self.is_constant(t.node, depth - 1) for t in node.inputs)
            self._constants[node] = found
        return self._constants[node]

    def _is_plain(self, node: Node) -> bool:
        return ops.is_pure(node.op) and not self._graph.is_fed(node)

    def _passes_on(self, node: Node) -> bool:
        if node.op not in ("Identity", "Reshape") or node.controls or node.inputs[0].is_ref:
            return False
        shape, given = self._shapes.of(node.output()), self._shapes.of(node.inputs[0])
        same = shape is not None and shape == given and shape.count(None) <= 1
        return node.op == "Identity" or (same and not _has_shape_of_feed(node.inputs[0].node))


def _has_shape_of_feed(node: Node) -> bool:
    """Grappler does not trust the shape that a placeholder declares."""
    while node.op in ("Identity", "Cast", "StridedSlice", "Unpack"):
        node = node.inputs[0].node
    return node.op in ops.PLACEHOLDERS
