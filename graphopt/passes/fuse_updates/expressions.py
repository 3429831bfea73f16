"""Reads the arithmetic in a graph, however its factors and terms are arranged."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import tensorflow as tf

from graphopt.analysis.effects import needs, step_nodes
from graphopt.analysis.frames import TOP, frames
from graphopt.analysis.lookups import table_filled_by
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import constant, shapes, static
from graphopt.analysis.updates import READ, takes
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.rewrite.builder import Builder

SCOPE = "graphopt/fuse_updates"
DENSIFY = "UnsortedSegmentSum"  # what TensorFlow makes IndexedSlices dense with
SUMS = {"Add": (1, 1), "AddV2": (1, 1), "AddN": (1, 1), "Sub": (1, -1)}
_ELEMENTWISE = frozenset(
    {*SUMS, "Identity", "Neg", "Abs", "Square", "Sqrt", "Rsqrt"}
    | {"Mul", "RealDiv", "Minimum", "Maximum"}
)
_LONGEST_CHAIN = 64
_LEAST_SAVING = 2  # a table must be this many times its rows for the work by row to pay


@dataclass(frozen=True)
class Scaled:
    """`sign` times the scalar `factor` times `core`."""

    sign: int
    factor: Tensor | None
    core: Tensor

    def coefficient(self, build: Builder, sign: int = 1) -> Tensor:
        factor = self.factor or build.constant(1, self.core.dtype)
        return factor if sign == self.sign else build("Neg", factor)


@dataclass(frozen=True)
class Sparse:
    """A table of zeros, with each row of `values` added at its id."""

    ids: Tensor
    values: Tensor
    is_checked: bool = False  # a lookup fails on a bad id. If not, a negative one adds nothing

    def summed(self, build: Builder, *values: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The distinct ids, and the sum of each tensor's rows for them."""
        ids = self.ids if self.is_checked else build("Maximum", self.ids, 0)
        distinct, segments = build.node("Unique", ids, out_idx=ids.dtype).outputs
        if not self.is_checked:
            segments = build("Select", build("Less", self.ids, 0), self.ids, segments)
        count = build("Size", distinct)
        return distinct, [build(DENSIFY, each, segments, count) for each in values]


class Expressions:
    """Questions about the graph as it is now. Ask them all before building anything."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.shapes, self.where = graph, shapes(graph), placement(graph)
        self.needs, self._frames = needs(graph), frames(graph)
        self._builders: dict[object, Builder] = {}

    def beside(self, node: Node) -> Builder:
        device = self.where[node]
        return self._builders.setdefault(device, Builder(self.graph, SCOPE, device))

    def is_plain(self, node: Node) -> bool:
        """It runs once a step, and nobody has asked for it by name."""
        return node not in self.graph.pinned and self._frames.of(node) == TOP

    def consumers(self, tensor: Tensor) -> list[Node]:
        """Those that ever run."""
        return [user for user in self.graph.consumers(tensor) if self.needs.get(user, True)]

    def table_shape(self, tensor: Tensor) -> tuple[int, ...] | None:
        """Of a value or a variable that has rows, if all of it is known."""
        shape = static(self.shapes.stored(tensor))
        return shape if shape and all(shape) else None

    def outweighs(self, table: Tensor, ids: Tensor, min_bytes: int) -> bool:
        """Whether passing over the table costs clearly more than picking these rows from it."""
        shape = self.table_shape(table)
        is_large = bool(shape) and self.shapes.estimated_bytes(table) >= min_bytes
        return is_large and (shape or (0,))[0] >= _LEAST_SAVING * self.shapes.estimated_size(ids)

    def is_scalar(self, tensor: Tensor) -> bool:
        return self.shapes.of(tensor) == () and not tensor.is_ref

    def number(self, tensor: Tensor) -> float | None:
        value = constant(self.graph, tensor)
        return float(value) if value is not None and not value.shape else None

    def are_equal(self, one: Tensor | None, other: Tensor | None) -> bool:
        """Whether they are one scalar, or constants of one value."""
        if one is None or other is None or one == other:
            return one == other
        return self.number(one) is not None and self.number(one) == self.number(other)

    def source(self, tensor: Tensor) -> Tensor:
        while tensor.node.op == "Identity" and self.is_plain(tensor.node):
            if tensor.node.inputs[0].is_ref:
                break
            tensor = tensor.node.inputs[0]
        return tensor

    def operands(self, tensor: Tensor, *ops: str) -> tuple[Tensor, ...]:
        """The inputs of the op that makes the tensor, if it is one of these. Else none."""
        node = self.source(tensor).node
        fits = node.op in ops and self.is_plain(node) and not any(t.is_ref for t in node.inputs)
        return tuple(map(self.source, node.inputs)) if fits else ()

    def scaled(self, tensor: Tensor, sign: int = 1) -> Scaled:
        factor = None
        while True:
            tensor = self.source(tensor)
            pair = sorted(self.operands(tensor, "Mul"), key=self.is_scalar)
            if negated := self.operands(tensor, "Neg"):
                sign, tensor = -sign, negated[0]
            elif not factor and [*map(self.is_scalar, pair)] == [False, True]:
                tensor, factor = pair
            else:
                return Scaled(sign, factor, tensor)

    def terms(self, tensor: Tensor, sign: int = 1) -> list[Scaled]:
        """The two terms of a sum or a difference. Else none."""
        pair = self.operands(tensor, *SUMS)
        signs = SUMS[self.source(tensor).node.op] if len(pair) == 2 else ()
        return [self.scaled(term, sign * own) for term, own in zip(pair, signs, strict=False)]

    def squared(self, tensor: Tensor) -> Tensor | None:
        """What it is the square of."""
        bases = set(self.operands(tensor, "Square", "Mul"))
        return bases.pop() if len(bases) == 1 else None

    def read(self, tensor: Tensor, handle: Tensor | None = None) -> Node | None:
        """The read of a variable, or of this one, that gives the tensor."""
        node = self.source(tensor).node
        return node if node.op == READ and (handle is None or takes(node, handle)) else None

    def sparse(self, tensor: Tensor) -> Sparse | None:
        node = self.source(tensor).node
        if node.op != DENSIFY or not self.is_plain(node) or node.controls:
            return None
        values, ids, _ = node.inputs
        fits = is_real(values) and not ids.is_ref and self.shapes.rank(ids) == 1
        if not fits or not self.table_shape(tensor):
            return None
        return Sparse(ids, values, table_filled_by(self.graph, node) is not None)

    def chain(self, result: Tensor) -> list[Node]:
        """The elementwise ops that make a table from scalars and tables, each after its inputs."""
        shape, found = self.table_shape(result), dict[Node, None]()

        def visit(node: Node, depth: int) -> None:
            if node in found or depth == _LONGEST_CHAIN or node.op not in _ELEMENTWISE:
                return
            tables = [tensor for tensor in node.inputs if not self.is_scalar(tensor)]
            alike = all(self.table_shape(t) == shape and not t.is_ref for t in tables)
            if alike and self.is_plain(node) and not node.controls:
                for tensor in tables:
                    visit(tensor.node, depth + 1)
                found[node] = None

        if shape:
            visit(result.node, 0)
        return list(found)


def steps_with(graph: Graph, *ops: str) -> list[Node]:
    step = step_nodes(graph)
    return [node for node in graph if node.op in ops and node in step]


def is_real(tensor: Tensor) -> bool:
    """In narrower types, a fused op rounds too differently."""
    return tensor.dtype in (tf.float32, tf.float64) and not tensor.is_ref


def inputs_of(nodes: Iterable[Node]) -> list[Tensor]:
    """What the nodes take from others."""
    own = dict.fromkeys(nodes)
    return list(dict.fromkeys(t for node in own for t in node.inputs if t.node not in own))


def recomputed(
    build: Builder, nodes: Iterable[Node], given: Mapping[Tensor, Tensor]
) -> Callable[[Tensor], Tensor]:
    """Copies the nodes, with other tensors for those `given`. Gives each tensor's counterpart."""
    made = dict(given)
    for node in nodes:
        if not any(tensor in given for tensor in node.outputs):
            copy = build.copy(node, [made.get(tensor, tensor) for tensor in node.inputs])
            made.update(zip(node.outputs, copy.outputs, strict=True))
    return lambda tensor: made.get(tensor, tensor)


def zeros(build: Builder, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """One tensor serves all the tables of a shape on a device."""
    return build("Fill", list(shape), build.constant(0, like.dtype))
