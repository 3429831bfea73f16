"""Tells rounding from a real difference between two results of one step.

A variable is judged by how far the step moved each of its rows, not by its size: a lost update
is then as plain under a small learning rate as under a large one.
"""

from dataclasses import dataclass

import numpy as np

from graphopt.cluster.stepper import Array

EPSILON = {
    "bfloat16": 2.0**-7,
    "float16": 2.0**-10,
    "float32": 2.0**-23,
    "float64": 2.0**-52,
    "complex64": 2.0**-23,
    "complex128": 2.0**-52,
}

_OF_ROW = 1e-4  # of the row's update, for sums taken in another order
_OF_LARGEST = 1e-5  # of the tensor's largest update, for sums whose terms cancel
_ROUNDINGS = 64  # of the value itself: an id that a batch repeats is rounded once for each use
_DRIFT = 8  # roundings by which updates that cancel, applied one by one, can still move a row
_NOISE_MARGIN = 8
_FLIPPED_ROWS = 0.02  # a lossy wire flips so many ReLUs that a few nudges cannot find them all


@dataclass(frozen=True)
class Change:
    """A tensor across one step. A fetch has no `before`, and counts as having moved from zero."""

    before: Array | None
    after: Array

    def start(self) -> Array:
        if self.before is None or self.before.shape != self.after.shape:
            return np.zeros_like(self.after)
        return self.before


def is_float(array: Array) -> bool:
    return array.dtype.name in EPSILON


def identical(one: Array, other: Array) -> bool:
    return one.shape == other.shape and one.dtype == other.dtype and bool(same(one, other).all())


def max_abs_diff(one: Array, other: Array) -> float:
    if not is_float(one):
        return 0.0
    differ = ~same(one, other)
    return float(np.abs(_widen(one[differ]) - _widen(other[differ])).max(initial=0))


@np.errstate(invalid="ignore", over="ignore")
def difference(
    stock: Change, actual: Array, wire_epsilon: float = 0, noise: Array | None = None
) -> str | None:
    """How `actual` differs from `stock.after` by more than rounding explains, if it does.

    `wire_epsilon` is the precision of a lossy wire type; `noise` comes from `sensitivity`.
    """
    expected = stock.after
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"it is {actual.dtype}{[*actual.shape]}, not {expected.dtype}{[*expected.shape]}"
    differs = _rows(~same(expected, actual))
    rows = np.flatnonzero(differs.any(axis=1))
    if not rows.size:
        return None
    row_noise = np.zeros((len(rows), 1)) if noise is None else noise[rows]
    if is_float(expected):
        wrong, lost = _beyond_rounding(stock, actual, rows, wire_epsilon, row_noise)
    else:
        wrong, lost = row_noise == 0, np.zeros(len(rows), bool)
    places = np.argwhere(wrong & differs[rows])
    if not len(places):
        return None
    row, column = places[0]
    index = np.unravel_index(rows[row] * differs.shape[1] + column, expected.shape)
    where = f"at {[int(axis) for axis in index]} " if index else ""
    return (
        f"{where}it is {actual[index]!s:.60}, not {expected[index]!s:.60}"
        + ("; the update was lost" if lost[row] and stock.before is not None else "")
        + (f" ({len(places)} of {expected.size} values differ)" if expected.size > 1 else "")
    )


@np.errstate(invalid="ignore", over="ignore")
def sensitivity(stock: Change, nudged: Change) -> Array:
    """For each row, how far the stock step's update moved when its starting state was nudged."""
    shape = (len(_rows(stock.after)), 1)
    if nudged.after.shape != stock.after.shape:
        return np.zeros(shape)
    if not is_float(stock.after):
        return np.asarray(_rows(stock.after != nudged.after).any(axis=1, keepdims=True), float)
    moved = np.abs(_update(nudged) - _update(stock))
    moved = moved - 2 * EPSILON[stock.after.dtype.name] * np.abs(_widen(stock.after))
    moved = _rows(np.where(np.isfinite(moved), moved, 0))
    # A few samples say too little about a single value, so a vector is taken as a whole.
    axis = 1 if stock.after.ndim > 1 else None
    return np.broadcast_to(moved.max(axis=axis, keepdims=True, initial=0), shape)


def _beyond_rounding(
    stock: Change, actual: Array, rows: Array, wire_epsilon: float, noise: Array
) -> tuple[Array, Array]:
    """Within `rows`: the values that are wrong, and the rows that were not updated at all."""
    epsilon = EPSILON[actual.dtype.name]
    coarsest = max(epsilon, wire_epsilon)
    updates = np.abs(_update(stock))
    updates = _rows(np.where(np.isfinite(updates), updates, 0))
    update, largest = updates[rows], updates.max()
    start, expected, got = (_widen(_rows(a)[rows]) for a in (stock.start(), stock.after, actual))
    size = np.maximum(np.abs(start), np.abs(expected))
    size = np.where(np.isfinite(size), size, 0)
    row_update, error = update.max(axis=1, keepdims=True), np.abs(got - expected)
    everywhere = max(_OF_LARGEST, coarsest) * largest
    everywhere = everywhere + min(_ROUNDINGS * epsilon, max(2 * epsilon, 1e-3)) * size
    if wire_epsilon and _fits(actual, wire_epsilon):  # the value crossed the wire, not its update
        everywhere = everywhere + 2 * wire_epsilon * size
    allowed = max(_OF_ROW, 4 * coarsest) * row_update + everywhere + _NOISE_MARGIN * noise
    wrong = ~(error <= allowed)
    if wire_epsilon and wrong.any(axis=1).sum() <= _FLIPPED_ROWS * len(rows):
        wrong &= ~(error <= row_update / 2)
    # No allowance covers a row that stock plainly moved and that did not move at all.
    least = everywhere if wire_epsilon else _DRIFT * epsilon * size + _OF_LARGEST / 16 * largest
    lost = same(got, start).all(axis=1) & (update > least + 2 * noise).any(axis=1)
    return wrong | lost[:, None], lost


def _fits(array: Array, epsilon: float) -> bool:
    """Whether no value has more precision than `epsilon`."""
    mantissas, _ = np.frexp(np.abs(_widen(array)))
    return not (2 * mantissas / epsilon % 1).any()


def _update(change: Change) -> Array:
    return np.asarray(_widen(change.after) - _widen(change.start()))


def same(one: Array, other: Array) -> Array:
    equal = np.asarray(one == other)
    if is_float(one) and not equal.all():
        return np.asarray(equal | ((one != one) & (other != other)))  # NaN in both
    return equal


def _rows(array: Array) -> Array:
    """A matrix with a row for each index of the first axis."""
    return array.reshape(len(array) if array.ndim else 1, int(np.prod(array.shape[1:])))


def _widen(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype.itemsize < 4 else array
