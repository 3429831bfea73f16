"""Adds up the rows that belong together."""

import tensorflow as tf

from graphopt.graph.node import Tensor
from graphopt.rewrite.builder import Builder

_NARROW = 32  # from this width on, the sparse product works row by row too


def sum_by(
    build: Builder,
    rows: Tensor,
    width: int | None,
    to: Tensor,
    count: Tensor,
    picks: Tensor | None = None,
) -> Tensor:
    """Adds each row, or each of those that `picks` lists, to its place in `to`.

    For narrow rows, a product with a sparse matrix of ones takes a fifth of the time that
    UnsortedSegmentSum does. It also picks rows without copying them.
    """
    is_plain = width is None or (width >= _NARROW and not picks)
    if is_plain or rows.dtype not in (tf.float32, tf.float64):
        return build("UnsortedSegmentSum", build.gather(rows, picks) if picks else rows, to, count)
    # Each place is a pair of int32s, which as one int64 need no slow interleaving.
    if picks:
        size = build.gather(build("Shape", rows, out_type=tf.int64), 0)
        columns = build("Mul", build.cast(picks, tf.int64), 1 << 32)
    else:
        size = build("Size", to, out_type=tf.int64)
        columns = build("Range", 0, build("Mul", size, 1 << 32), 1 << 32)
    places = build("Bitcast", build("AddV2", build.cast(to, tf.int64), columns), type=tf.int32)
    ones = build("Fill", build("Shape", to), build.constant(1, rows.dtype))
    shape = build("Pack", [build.cast(count, tf.int64), size])
    return build("SparseTensorDenseMatMul", places, ones, shape, rows)
