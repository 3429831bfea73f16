"""Which sizes are sure to be equal at run time, and what the arithmetic on shapes comes to.

A size is a number, or a set of symbols that all stand for it. Symbols only flow forwards, so what
is known of a tensor holds whenever that tensor has been computed.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphopt.analysis.effects import union
from graphopt.analysis.frames import TOP, frames
from graphopt.analysis.lookups import picks_rows
from graphopt.analysis.shapes import constant, shapes, static
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.graph.order import topological


class Symbol(NamedTuple):
    tensor: Tensor
    place: int
    is_size: bool  # the tensor's size along an axis; else one of its elements, perhaps negative


Dim = int | frozenset[Symbol]
Dims = Sequence[Dim | None]  # None where a rule knows nothing
Value = NDArray[Any]  # of Dims

_LARGEST_RANK = 8
MEASURES = frozenset({"Shape", "ShapeN", "Size"})
_LIKE_INPUT = frozenset(
    """Identity Cast StopGradient ZerosLike OnesLike BiasAdd Softmax LogSoftmax Relu Relu6 Elu Selu
    LeakyRelu Softplus Sigmoid Tanh Erf Neg Abs Exp Log Log1p Sqrt Rsqrt Square Reciprocal
    LogicalNot StringToHashBucketFast Bucketize""".split()  # noqa: SIM905
)
_ALL_ALIKE = frozenset({"AddN", "ReluGrad", "Relu6Grad", "LeakyReluGrad"})
_BROADCASTING = frozenset(
    """Add AddV2 Sub Mul RealDiv DivNoNan FloorDiv FloorMod Maximum Minimum SquaredDifference Less
    LessEqual Greater GreaterEqual LogicalAnd LogicalOr SelectV2 TanhGrad SigmoidGrad
    """.split()  # noqa: SIM905
)


def same(one: Dim | None, other: Dim | None) -> bool:
    if isinstance(one, frozenset) and isinstance(other, frozenset):
        return one is other or not one.isdisjoint(other)
    return one is not None and one == other


def all_same(some: Iterable[Dim], others: Iterable[Dim]) -> bool:
    some, others = list(some), list(others)
    return len(some) == len(others) and all(map(same, some, others, strict=False))


def same_rows(some: Sequence[Dim], others: Sequence[Dim]) -> bool:
    """Whether both shapes have one known, positive number of elements in each row."""
    inner = [
        [n if isinstance(n, int) and n > 0 else 0 for n in dims[1:]] for dims in (some, others)
    ]
    return bool(some and others) and math.prod(inner[0]) == math.prod(inner[1]) > 0


class Sizes:
    """`rows_of` names nodes that are known to have a row for each element of a tensor."""

    def __init__(self, graph: Graph, nodes: Iterable[Node], rows_of: Mapping[Node, Tensor]) -> None:
        self._graph, self._shapes = graph, shapes(graph)
        self._dims: dict[Tensor, tuple[Dim, ...] | None] = {}
        self._values: dict[Tensor, Value | None] = {}
        self.arithmetic: set[Node] = set()  # the nodes that only measure, or reckon with measures
        wanted, context = set(nodes), frames(graph)
        for node in topological(graph):
            if (
                not node.inputs
                or node not in wanted
                or graph.is_fed(node)
                or context.of(node) != TOP
            ):
                continue
            if any(self._shapes.rank(tensor) is None for tensor in node.inputs):
                continue
            if node in rows_of:
                self._learn(node, [self.dims(rows_of[node]) or ()])
            elif node.dtypes:
                self._learn(node, self._infer(node))
                self._reckon(node)

    def dims(self, tensor: Tensor) -> tuple[Dim, ...] | None:
        if tensor not in self._dims:
            self._dims[tensor] = self._completed(tensor, ())
        return self._dims[tensor]

    def value(self, tensor: Tensor) -> Value | None:
        """The elements of a tensor that may describe a shape."""
        if tensor not in self._values:
            self._values[tensor] = self._opaque_value(tensor)
        return self._values[tensor]

    def numbers(self, tensor: Tensor) -> Any:
        """Its value as a number or nested lists, if every element is known. Else None."""
        value = self.value(tensor)
        known = value is not None and all(isinstance(item, int) for item in value.flat)
        return value.tolist() if known and value is not None else None

    def _completed(self, tensor: Tensor, dims: Dims) -> tuple[Dim, ...] | None:
        shape = self._shapes.of(tensor)
        if shape is None:
            return None
        sizes: list[Dim] = []
        for axis, fixed in enumerate(shape):
            size = dims[axis] if fixed is None and axis < len(dims) else fixed
            sizes.append(frozenset({Symbol(tensor, axis, True)}) if size is None else size)
        return tuple(sizes)

    def _learn(self, node: Node, outputs: Sequence[Dims]) -> None:
        for tensor, dims in zip(node.outputs, outputs, strict=False):
            self._dims[tensor] = self._completed(tensor, dims)

    def _opaque_value(self, tensor: Tensor) -> Value | None:
        if tensor.dtype.name not in ("int32", "int64") or tensor.is_ref:
            return None
        if tensor.node.op == "Const" and not tensor.node.controls:
            known = constant(self._graph, tensor)
            if known is not None:
                return known.astype(object)
        shape = static(self._shapes.of(tensor))
        if shape is None or len(shape) > 1 or sum(shape) > _LARGEST_RANK:
            return None
        symbols = [frozenset({Symbol(tensor, i, False)}) for i in range(sum(shape) if shape else 1)]
        return _array(symbols).reshape(shape)

    # The sizes of outputs

    def _infer(self, node: Node) -> Sequence[Dims]:
        op, inputs, count = node.op, node.inputs, len(node.dtypes)
        dims = [self.dims(tensor) or () for tensor in inputs]
        if op in _LIKE_INPUT:
            return dims[:1]
        if op in _ALL_ALIKE or op == "Select":
            return [_joined(each for each in dims if len(each) == len(dims[-1]))]
        if op in _BROADCASTING:
            return [_broadcast(dims)]
        if op == "MatMul":
            flipped = (node.attr("transpose_a").b, node.attr("transpose_b").b)
            return [(dims[0][flipped[0]], dims[1][not flipped[1]])]
        wanted = self.numbers(inputs[1]) if op == "Reshape" else None
        if isinstance(wanted, list) and wanted[:1] == [-1] and same_rows(dims[0], wanted):
            return [dims[0][:1]]
        if op in ("Reshape", "BroadcastTo", "Slice", "Fill"):
            return [self._sizes_in(inputs[0 if op == "Fill" else -1])]
        if op == "SparseFillEmptyRows" and (shape := self.value(inputs[2])) is not None:
            own = frozenset({Symbol(node.output(2), 0, True)})
            return [(), (), [_equated([size, own]) for size in shape.flat[:1]]]
        if op == "Unique":
            return [(), dims[0]]
        if op == "UnsortedSegmentSum" or (op.startswith("SparseSegment") and op.endswith("Grad")):
            return [self._sizes_in(inputs[-1])]
        if op == "Tile" and (times := self.numbers(inputs[1])) is not None:
            return [[size if n == 1 else None for size, n in zip(dims[0], times, strict=False)]]
        if picks_rows(self._graph, node):
            return [(*dims[1], *dims[0][1:])]
        if op in ("Pack", "Unpack"):
            axis, alike = node.attr("axis").i, _joined(dims)
        elif op in ("ConcatV2", "SplitV", "ExpandDims", "Sum", "Mean"):
            data = dims[:-1] if op == "ConcatV2" else dims[:1]
            axis, alike = self.numbers(inputs[-1]), _joined(data)
        else:
            return []
        if not isinstance(axis, int):
            return []
        if op in ("Pack", "ExpandDims"):
            alike.insert(axis % (len(alike) + 1), None)
        elif not alike:
            return []
        elif op == "Unpack" or (op in ("Sum", "Mean") and not node.attr("keep_dims").b):
            del alike[axis]
        elif op == "SplitV":
            axis %= len(alike)
            return [[*alike[:axis], n, *alike[axis + 1 :]] for n in self._sizes_in(inputs[1])]
        else:
            alike[axis] = None
        return [alike] * count

    def _sizes_in(self, tensor: Tensor) -> Dims:
        """Those of its elements that cannot be the -1 that some ops fill in."""
        value = self.value(tensor)
        return [
            item if (item >= 0 if isinstance(item, int) else any(s.is_size for s in item)) else None
            for item in (() if value is None else value.flat)
        ]

    # The values of shape arithmetic

    def _reckon(self, node: Node) -> None:
        rule = _ARITHMETIC.get(node.op)
        if node.controls or not (rule or node.op in MEASURES):
            return
        if node.output().dtype.name not in ("int32", "int64"):
            return
        if rule is None:
            measured = [_array(self.dims(tensor) or ()) for tensor in node.inputs]
            results = measured if node.op != "Size" else [_product(measured[0])]
        elif any(self.value(tensor) is None for tensor in node.inputs):
            return
        else:
            try:
                results = [rule(node, *map(self.value, node.inputs))]
            except TypeError, ValueError, LookupError, ArithmeticError:  # a symbol, or an error
                return
        fits = (
            result is not None and result.shape == self._shapes.of(tensor)
            for tensor, result in zip(node.outputs, results, strict=True)
        )
        if all(fits):
            self._values.update(zip(node.outputs, results, strict=True))
            self.arithmetic.add(node)


def _array(items: Sequence[Any]) -> Value:
    return np.fromiter(items, object, len(items))


def _equated(sizes: Sequence[Any]) -> Dim:
    fixed = (size for size in sizes if isinstance(size, int))
    return next(fixed, None) or union(size for size in sizes if not isinstance(size, int)) or 0


def _joined(shapes: Iterable[Sequence[Dim]]) -> list[Dim | None]:
    """For shapes that the op requires to be equal."""
    return [_equated(sizes) for sizes in zip(*shapes, strict=False)]


def _broadcast(shapes: Sequence[Sequence[Dim]]) -> Dims:
    rank = max(map(len, shapes))
    columns = zip(*([*[1] * (rank - len(shape)), *shape] for shape in shapes), strict=True)
    grown = [[size for size in column if size != 1] or [1] for column in columns]
    return [_equated(sizes) if all(same(sizes[0], s) for s in sizes) else None for sizes in grown]


def _product(vector: Value) -> Value | None:
    return vector.reshape(()) if vector.shape == (1,) else None


def _slice(node: Node, value: Value, begin: Value, size: Value) -> Value:
    cuts = (slice(b, None if n == -1 else b + n) for b, n in zip(begin, size, strict=True))
    return value[tuple(cuts)]


def _strided_slice(node: Node, value: Value, *bounds: Value) -> Value | None:
    (begin,), (end,), (stride,) = bounds
    if node.attr("ellipsis_mask").i or node.attr("new_axis_mask").i:
        return None
    if node.attr("shrink_axis_mask").i:
        return value[begin, ...]
    open_start, open_end = node.attr("begin_mask").i, node.attr("end_mask").i
    return value[None if open_start else begin : None if open_end else end : stride]


def _gather(node: Node, value: Value, index: Value, axis: Value) -> Value | None:
    return value[index.item(), ...] if value.ndim == 1 and index.item() >= 0 else None


def _cast(node: Node, value: Value) -> Value | None:
    return None if any(isinstance(n, int) and abs(n) >= 2**31 for n in value.flat) else value


_ARITHMETIC: dict[str, Callable[..., Value | None]] = {
    "Cast": _cast,
    "Identity": lambda node, value: value,
    "FloorMod": lambda node, value, divisor: _array([value.item() % divisor.item()]).reshape(()),
    "Slice": _slice,
    "StridedSlice": _strided_slice,
    "GatherV2": _gather,
    "Prod": lambda node, value, axis: _product(value),
    "Pack": lambda node, *values: np.stack(values, node.attr("axis").i),
    "ConcatV2": lambda node, *values: np.concatenate(values[:-1], values[-1].item()),
    "Squeeze": lambda node, value: value.squeeze(),
    "ExpandDims": lambda node, value, axis: np.expand_dims(value, axis.item()),
}
