"""The two ways in which several lists of ids become one vector, and their rows one tensor."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graphopt.analysis.shapes import shapes
from graphopt.graph.node import Node, Tensor
from graphopt.rewrite.builder import Builder

_SPELLED_OUT_IDS = 1 << 17  # up to here, a setting for each id is a constant


class Consecutive:
    """One list after another."""

    joins_equal_lengths = False

    def __init__(self, build: Builder, lists: Sequence[Tensor]) -> None:
        known = shapes(build.graph)
        self._build = build
        self._static = [known.size(ids) for ids in lists]
        self._ranks = [known.rank(ids) for ids in lists]
        self._lists = lists

    @functools.cached_property
    def _flat(self) -> list[Tensor]:
        pairs = zip(self._lists, self._ranks, strict=True)
        return [ids if rank == 1 else self._build("Reshape", ids, [-1]) for ids, rank in pairs]

    @functools.cached_property
    def _alike(self) -> list[Tensor]:
        dtype = tf.int32 if {ids.dtype for ids in self._flat} == {tf.int32} else tf.int64
        return [self._build.cast(ids, dtype) for ids in self._flat]

    @functools.cached_property
    def _sizes(self) -> Any:
        if None not in self._static:
            return self._static
        return self._build.concat(self._build.node("ShapeN", self._alike).outputs)

    def ids(self, dtype: Any) -> Tensor:
        return self._build.cast(self._build.concat(self._alike), dtype)

    def count(self) -> Tensor:
        return self._build("Sum", self._sizes, 0)

    def per_id(self, values: Sequence[int], dtype: Any) -> Tensor:
        """A setting of each list, repeated for each of its ids."""
        build = self._build
        if len(set(values)) == 1:
            return build.constant(values[0], dtype)
        return self._spelled_out(values, dtype) or self._repeated(values, dtype)

    def owners(self, places: Tensor) -> Tensor:
        """The list that each of these places in the vector belongs to."""
        ends = self._build("Cumsum", self._sizes, 0)
        return search(self._build, self._build.cast(ends, places.dtype), places)

    def split(self, rows: Tensor, row: Sequence[int]) -> list[Tensor]:
        return self._build.split(rows, self._sizes, len(self._lists))

    def join(self, values: Sequence[Tensor], row: Sequence[int]) -> Tensor:
        return self._build.concat(values)

    def check_lengths(self, values: list[Tensor], joined: Tensor, tables: list[int]) -> list[Node]:
        """Fails unless each table has as many rows as ids. `tables` has a number for each list."""
        build, known = self._build, shapes(self._build.graph)
        if None not in self._static and self._static == [
            (known.of(v) or (None,))[0] for v in values
        ]:
            return []
        dims = build("Pack", build.node("ShapeN", values).outputs, axis=1)
        excess = build("Sub", build.gather(dims, 0), self._sizes)
        distinct, owners = np.unique(tables, return_inverse=True)
        if len(distinct) < len(tables):
            excess = build("UnsortedSegmentSum", excess, owners.tolist(), len(distinct))
        return [self._assert_none(excess)]

    def _assert_none(self, excess: Tensor) -> Node:
        build = self._build
        data = ["an update must have one row for each id; rows less ids, by table:", excess]
        return build.node("Assert", build("All", build("Equal", excess, 0), 0), data)

    def _spelled_out(self, values: Sequence[int], dtype: Any) -> Tensor | None:
        if None in self._static or sum(self._sizes) > _SPELLED_OUT_IDS:
            return None
        return self._build.constant(np.repeat(values, self._sizes), dtype)

    def _repeated(self, values: Sequence[int], dtype: Any) -> Tensor:
        """TensorFlow has no quick repeat, so each value rides in the high half of a range."""
        build, sizes = self._build, self._sizes
        if max(values) >= 2**31:
            numbers = self._repeated(range(len(values)), tf.int64)
            return build.gather(build.constant(values, dtype), numbers)
        starts = build.constant(np.asarray(values, np.int64) << 32)
        lengths = build.cast(sizes, tf.int64) if isinstance(sizes, Tensor) else sizes
        ranges = build.node("RaggedRange", starts, build("AddV2", starts, lengths), 1)
        return build.cast(build("RightShift", ranges.output(1), 32), dtype)


class Interleaved(Consecutive):
    """An id from each list in turn, which must be equally long.

    The rows then come out as the model lays them side by side, with nothing to cut up and join.
    """

    joins_equal_lengths = True

    @functools.cached_property
    def _length(self) -> Tensor:
        return self._build.gather(self._build("Shape", self._grid), [0])

    @functools.cached_property
    def _grid(self) -> Tensor:
        return self._build("Pack", self._alike, axis=1)

    def ids(self, dtype: Any) -> Tensor:
        return self._build.cast(self._build("Reshape", self._grid, [-1]), dtype)

    def count(self) -> Tensor:
        return self._build("Size", self._grid)

    def owners(self, places: Tensor) -> Tensor:
        return self._build("FloorMod", places, len(self._lists))

    def split(self, rows: Tensor, row: Sequence[int]) -> list[Tensor]:
        grid = self._build.reshape_rows(rows, [len(self._lists), *row])
        return self._build.node("Unpack", grid, num=len(self._lists), axis=1).outputs

    def join(self, values: Sequence[Tensor], row: Sequence[int]) -> Tensor:
        return self._build.reshape_rows(self._build("Pack", values, axis=1), row)

    def check_lengths(self, values: list[Tensor], joined: Tensor, tables: list[int]) -> list[Node]:
        rows = self._build.gather(self._build("Shape", joined), [0])
        return [self._assert_none(self._build("Sub", rows, self.count()))]

    def _spelled_out(self, values: Sequence[int], dtype: Any) -> None:
        return None

    def _repeated(self, values: Sequence[int], dtype: Any) -> Tensor:
        return self._build("Tile", self._build.constant(values, dtype), self._length)


def search(build: Builder, ends: Tensor, values: Tensor) -> Tensor:
    """For each value, how many of the sorted `ends` are at or below it."""
    as_rows = [build("Reshape", tensor, [1, -1]) for tensor in (ends, values)]
    return build("Reshape", build("UpperBound", *as_rows), [-1])
