"""Made-up feeds that the graph accepts: ids inside their tables, labels inside their classes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import tensorflow as tf

from graphopt.analysis.lookups import AXIS_GATHERS
from graphopt.errors import WorkloadError
from graphopt.workloads.discovery import element
from graphopt.workloads.examples import example, features_parsed_from
from graphopt.workloads.workload import Feed

ZIPF_EXPONENT = 1.2
_VOCABULARY = 100_000  # for values that are hashed
_LONGEST_BAG = 4
# Ops whose first result holds their inputs' values, or smaller ones.
_CARRIERS = {
    *("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "Transpose", "Tile", "ConcatV2"),
    *("Pack", "Slice", "StridedSlice", "Unique", "Select", "SelectV2", "Enter", "GatherNd"),
    *("FloorDiv", "FloorMod", "Sub", "EnsureShape", "PlaceholderWithDefault", *AXIS_GATHERS),
}
_SPLITTERS = {"Unpack", "Split", "SplitV", "Switch"}
_DEEPEST_SEARCH = 40

Maker = Callable[[np.random.Generator], Any]


def zipf_ids(rng: np.random.Generator, rows: Any, shape: Any) -> Any:
    return (rng.zipf(ZIPF_EXPONENT, shape) - 1) % rows


class Sparse(NamedTuple):
    indices: Any
    values: Any
    dense_shape: Any


def synthesise(
    wanted: Sequence[Any], size: int, seed: int, sparse: Sequence[Sparse] = ()
) -> Callable[[int], Feed]:
    """A batch for each step. Unknown dimensions get `size`, or the batch size that others fix."""
    tensors = {t.name.removesuffix(":0"): t for t in sorted(wanted, key=lambda t: t.op.name)}
    fixed = {t.shape[0] for t in tensors.values() if (t.shape.rank or 0) > 1} - {None}
    size = fixed.pop() if len(fixed) == 1 else size
    makers = [_sparse(each, size) for each in sparse]
    for name in [name.removesuffix("/indices") for name in tensors if name.endswith("/indices")]:
        if f"{name}/values" in tensors:  # the names that `sparse_placeholder` gives
            tensors.pop(f"{name}/shape", None)
            indices, values = tensors.pop(f"{name}/indices"), tensors.pop(f"{name}/values")
            shape = element(indices.graph, f"{name}/shape:0", f"the sparse placeholder {name}")
            makers.append(_sparse(Sparse(indices, values, shape), size))
    makers += [_dense(tensor, size) for tensor in tensors.values()]

    def batch(step: int) -> Feed:
        rng = np.random.default_rng([seed, step])
        return {name: value for make in makers for name, value in make(rng).items()}

    return batch


def _dense(tensor: Any, size: int) -> Maker:
    if tensor.shape.rank is None:
        shape = [] if tensor.dtype.is_floating or tensor.dtype.is_bool else [size]
    else:
        shape = [size if dim is None else dim for dim in tensor.shape]
    if math.prod(shape) >= 2**31:
        raise WorkloadError(f"{tensor.name} of shape {shape} is too large to make up and feed")
    draw = _values(tensor)
    return lambda rng: {tensor.name: draw(rng, shape)}


def _sparse(parts: Sparse, size: int) -> Maker:
    """Bags of one to a few values along the last axis."""
    indices, values, dense_shape = parts
    rank = (indices.shape[1] if indices.shape.rank == 2 else None) or 2
    shape = np.array([size, *[1] * (rank - 2), _LONGEST_BAG][:rank])
    if dense_shape.op.type == "PlaceholderWithDefault":  # -1 for each dimension that is not fixed
        fixed = tf.get_static_value(dense_shape.op.inputs[0])
        shape = shape if fixed is None else np.where(fixed < 0, shape, fixed)
    draw = _values(values)

    def make(rng: np.random.Generator) -> Feed:
        # A batch's sparse features have the same lengths, since some are others' weights.
        shared = np.random.default_rng(cast(np.random.SeedSequence, rng.bit_generator.seed_seq))
        lengths = shared.integers(1, _LONGEST_BAG + 1, [*shape[:-1], 1])
        where = np.argwhere(np.arange(min(shape[-1], _LONGEST_BAG)) < lengths)
        return {indices.name: where, values.name: draw(rng, [len(where)]), dense_shape.name: shape}

    return make


def _values(tensor: Any) -> Callable[[np.random.Generator, list[int]], Any]:
    dtype, users = tensor.dtype, {op.type for op in tensor.consumers()}
    if dtype.is_floating or dtype.is_complex:
        # A scalar is a learning rate if an optimizer takes it, and otherwise likely a keep rate.
        scalar = 0.01 if any("Apply" in user for user in users) else 0.5
        return lambda rng, shape: np.asarray(
            rng.random(shape) if shape else scalar, dtype.as_numpy_dtype
        )
    if dtype.is_bool:
        return lambda rng, shape: rng.random(shape) < 0.5 if shape else np.array(True)
    if dtype.is_integer:
        limit = _column_limits(tensor) or [_limit(tensor) or 2]
        rows = np.minimum(limit, min(dtype.max, 2**62)).squeeze()
        return lambda rng, shape: np.asarray(zipf_ids(rng, rows, shape), dtype.as_numpy_dtype)
    if dtype == tf.string and (features := features_parsed_from(tensor)):

        def examples(rng: np.random.Generator, shape: list[int]) -> Any:
            make = partial(example, features, rng, lambda n: _tokens(rng, [n]), _LONGEST_BAG)
            return np.array([make() for _ in range(math.prod(shape))], object).reshape(shape)

        return examples
    if dtype == tf.string:
        return lambda rng, shape: _tokens(rng, shape)
    raise WorkloadError(f"cannot make up {dtype.name} values for {tensor.name}")


def _tokens(rng: np.random.Generator, shape: list[int]) -> Any:
    return np.asarray(zipf_ids(rng, _VOCABULARY, shape)).astype("S").astype(object)


def _column_limits(tensor: Any) -> list[int] | None:
    """A limit for each column of an id matrix that is only taken apart by column."""
    if tensor.shape.rank != 2 or not tensor.shape[1]:
        return None
    limits: list[list[int | None]] = [[] for _ in range(tensor.shape[1])]
    for op in tensor.consumers():
        if op.type == "Unpack" and op.get_attr("axis") in (1, -1):
            for found, column in zip(limits, op.outputs, strict=True):
                found.append(_limit(column))
        elif op.type == "StridedSlice" and op.get_attr("shrink_axis_mask") == 2:
            begin = tf.get_static_value(op.inputs[1])
            if begin is None:
                return None
            limits[begin[1]].append(_limit(op.outputs[0]))
        elif op.type not in ("Shape", "Size"):
            return None
    return [min(filter(None, found), default=2) for found in limits]


def _limit(tensor: Any, depth: int = 0, known: dict[str, int | None] | None = None) -> int | None:
    """The count that an integer tensor's values must stay below, if its users show one."""
    known = {} if known is None else known
    if tensor.name in known or depth > _DEEPEST_SEARCH:
        return known.get(tensor.name)
    known[tensor.name] = None

    def below(outputs: Sequence[Any]) -> list[int | None]:
        return [_limit(output, depth + 1, known) for output in outputs]

    limits: list[int | None] = []
    for op in tensor.consumers():
        second = len(op.inputs) > 1 and op.inputs[1] is tensor
        if op.type in AXIS_GATHERS and second:
            limits.append(_rows(op))
        elif op.type == "SparseSoftmaxCrossEntropyWithLogits" and op.inputs[0].shape.rank:
            limits.append(op.inputs[0].shape[-1])
        elif op.type == "OneHot" and not second:
            limits.append(tf.get_static_value(op.inputs[1]))
        elif op.type in ("AsString", "SparseCross", "SparseCrossHashed"):
            limits.append(_VOCABULARY)
        elif op.type == "DynamicPartition" and not second:  # a table in parts
            limits.append(sum(filter(None, below(op.outputs))))
        elif op.type == "SparseFillEmptyRows" and second:
            limits += below(op.outputs[1:2])
        elif op.type in _CARRIERS | _SPLITTERS:
            limits += below(op.outputs if op.type in _SPLITTERS else op.outputs[:1])
    known[tensor.name] = min(map(int, filter(None, limits)), default=None)
    return known[tensor.name]


def _rows(gather: Any) -> int | None:
    table = gather.inputs[0]
    shape = table.shape
    if table.op.type == "VarHandleOp":
        shape = tf.TensorShape(table.op.get_attr("shape"))
    axis = tf.get_static_value(gather.inputs[2]) if gather.type == "GatherV2" else 0
    return shape[int(axis)] if shape.rank and axis is not None else None
