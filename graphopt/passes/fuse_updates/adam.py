"""Two moving averages and a step by their ratio become one pass over the variable."""

from dataclasses import dataclass

import numpy as np

from graphopt.analysis.shapes import storage_of
from graphopt.analysis.updates import DENSE_ADDS, SPARSE_ADDS, last_write
from graphopt.graph.node import Node, Tensor
from graphopt.passes.fuse_updates import Settings
from graphopt.passes.fuse_updates.expressions import Expressions, Scaled, Sparse, zeros
from graphopt.passes.fuse_updates.fusion import Fusion, Unfit
from graphopt.passes.fuse_updates.guards import Check, Guards
from graphopt.rewrite.builder import Builder

# The op takes beta and rounds 1 - beta itself. In float32 that is 1.3e-5 off for 0.999.
_LARGEST_RATE_ERROR = 2e-5
_LARGEST_SPARSE_RATE = 0.5  # up to here, a row that is added ahead of the decay is no larger


@dataclass(frozen=True)
class _Average:
    """`slot += (target - slot) * rate`.

    `slot * beta + target * rate` is another thing: it keeps an infinity, where this gives NaN.
    """

    writes: list[Node]
    rate: Tensor
    target: Tensor
    ids: Tensor | None = None  # if `target` is rows that a scatter adds

    @property
    def slot(self) -> Tensor:
        return self.writes[0].inputs[0]


def match_adam(known: Expressions, write: Node, settings: Settings) -> Fusion | None:
    """`variable -= alpha * m / (sqrt(v) + epsilon)`."""
    outer = known.scaled(write.inputs[1], DENSE_ADDS[write.op])
    if not (ratio := known.operands(outer.core, "RealDiv")):
        return None
    above = known.scaled(ratio[0], outer.sign)
    step = Scaled(above.sign, above.factor or outer.factor, above.core)
    below = sorted(known.operands(ratio[1], "Add", "AddV2"), key=known.is_scalar)
    if (outer.factor and above.factor) or not below or not known.is_scalar(epsilon := below[1]):
        return None
    if not (root := known.operands(below[0], "Sqrt")):
        return None
    m, v = _average(known, step.core), _average(known, root[0])
    if m is None or v is None or m.ids != v.ids:
        return None
    variables = [write.inputs[0], m.slot, v.slot]
    shape = known.table_shape(variables[0])
    if shape is None or any(known.table_shape(each) != shape for each in variables):
        return None
    if len(set(map(storage_of, variables))) < len(variables):
        return None

    pair = known.sparse(m.target), known.sparse(v.target)
    rows, densified = (Sparse(m.ids, m.target) if m.ids else None), False
    if known.squared(v.target) == m.target:
        if known.shapes.rank(m.target) != len(shape):
            return None
        if not rows and known.table_shape(m.target) != shape:
            return None
    elif not rows and pair[0] and pair[1] and pair[0].ids == pair[1].ids:
        rows, densified = pair[0], True
        if known.squared(pair[1].values) != known.source(rows.values):
            return None
        if {known.table_shape(m.target), known.table_shape(v.target)} != {shape}:
            return None
        if not known.outweighs(m.target, rows.ids, settings.min_bytes):
            raise Unfit("the table is hardly larger than its gradient")
    else:
        return None
    betas = [_beta(known, average.rate, bool(rows)) for average in (m, v)]

    def build(build: Builder, after: list[Node], guards: Guards) -> Node:
        beta = [b or build("Sub", 1, a.rate) for a, b in zip((m, v), betas, strict=True)]
        gradient = m.target
        if rows:
            values, gradient = _finite_part(build, guards, rows, shape)
            ids, sums = rows.ids, [values, build("Square", values)]
            if densified:
                ids, sums = rows.summed(build, *sums)
            # The op would square the sum of an id's gradients, so they go in ahead of the decay.
            after = [
                build.node(
                    "ResourceScatterAdd",
                    average.slot,
                    ids,
                    build("Mul", total, build("RealDiv", average.rate, decay)),
                    after=after,
                )
                for average, decay, total in zip((m, v), beta, sums, strict=True)
            ]
        # With powers of zero, the op takes the rate as it is.
        scalars = [0, 0, step.coefficient(build, -1), *beta, epsilon]
        operands = *variables, *scalars, gradient
        return build.node("ResourceApplyAdam", *operands, use_locking=True, after=after)

    gradient = [rows.ids, rows.values, known.source(rows.values)] if rows else [m.target]
    operands = [*gradient, step.factor, epsilon, m.rate, v.rate]
    assumed = [node for average in (m, v) for node in _constants(known, average.rate)]
    return Fusion("fused Adam", [*m.writes, *v.writes, write], operands, build, assumed)


def _average(known: Expressions, tensor: Tensor) -> _Average | None:
    write = (read := known.read(tensor)) and last_write(read)
    if write and write.op in SPARSE_ADDS:
        return _scattered_average(known, write)
    if not write or write.op not in DENSE_ADDS:
        return None
    change = known.scaled(write.inputs[1], DENSE_ADDS[write.op])
    pair = known.operands(change.core, "Sub")[:: change.sign]
    if change.factor and pair and known.read(pair[1], write.inputs[0]):
        return _Average([write], change.factor, pair[0])
    return None


def _scattered_average(known: Expressions, scatter: Node) -> _Average | None:
    """`slot -= slot * rate`, and then `slot[ids] += rows * rate`."""
    slot, ids, rows = scatter.inputs
    if not (decay := last_write(scatter)) or decay.op not in DENSE_ADDS:
        return None
    lost = known.scaled(decay.inputs[1], DENSE_ADDS[decay.op])
    gained = known.scaled(rows, SPARSE_ADDS[scatter.op])
    if (lost.sign, gained.sign) != (-1, 1) or not lost.factor:
        return None
    is_one_rate = known.are_equal(lost.factor, gained.factor)
    if is_one_rate and known.read(lost.core, slot) and known.shapes.rank(ids) == 1:
        return _Average([decay, scatter], lost.factor, gained.core, ids)
    return None


def _beta(known: Expressions, rate: Tensor, is_sparse: bool) -> Tensor | None:
    """The tensor that `rate` is one minus, or None if `1 - rate` will do."""
    difference = known.operands(rate, "Sub")
    if difference and known.number(difference[0]) == 1 and not is_sparse:
        return difference[1]
    if (number := known.number(rate)) is None:
        raise Unfit("the rate of its moving average is not a constant")
    if is_sparse and not 0 < number <= _LARGEST_SPARSE_RATE:
        raise Unfit("its moving average forgets too fast for rows to be added ahead of the decay")
    one = np.ones((), rate.dtype.as_numpy_dtype)
    if not abs(float(one - (one - number)) - number) <= _LARGEST_RATE_ERROR * number:
        raise Unfit("the fused op would round the rate of its moving average")
    return None


def _constants(known: Expressions, rate: Tensor) -> list[Node]:
    return [rate.node, *(tensor.node for tensor in known.operands(rate, "Sub")[:1])]


def _finite_part(
    build: Builder, guards: Guards, rows: Sparse, shape: tuple[int, ...]
) -> list[Tensor]:
    """The rows to add ahead of the decay, and a dense gradient of the rest, which is mostly zero.

    The decay would turn an infinity into NaN a step early, so the op itself takes those.
    """

    def split(body: Builder, inner: dict[Tensor, Tensor]) -> list[Tensor]:
        values = inner[rows.values]
        is_finite = body("IsFinite", body("Square", values))
        rest = body("SelectV2", is_finite, 0, values)
        dense = body("UnsortedSegmentSum", rest, inner[rows.ids], shape[0])
        return [body("SelectV2", is_finite, values, 0), dense]

    usual = [(rows.values, len(shape)), (zeros(build, shape, rows.values), len(shape))]
    checks: list[Check] = [("finite", build("L2Loss", rows.values))]
    return guards.add(build, checks, usual, [rows.ids, rows.values], split)
