"""The sparse gradients of many tables as a few tensors, so that no op is needed for each table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import tensorflow as tf

from graphopt.graph.node import Tensor
from graphopt.passes.fuse_collectives.signature import Link
from graphopt.passes.fuse_collectives.stacks import Stack, stacked
from graphopt.rewrite.sums import sum_by

# A key is a table's number above an id. Ids beyond these bits are clipped, and so stay bad ids.
_ID_BITS = 40
_ID_MASK, _ID_ZERO = (1 << _ID_BITS) - 1, 1 << _ID_BITS - 1
MOST_ROWS = _ID_ZERO - 1

type Row = tuple[int, ...] | None  # a row's shape; None where only the run can tell


@dataclass(frozen=True)
class Rows:
    """Ids and rows, table after table. Neighbours of one dtype and width share a stack."""

    link: Link
    tables: tuple[int, ...]  # how many are in each stack
    shapes: tuple[Row, ...]  # of each stack's rows
    ids: Tensor  # or keys
    bounds: Tensor  # where each table starts in `ids`, and the last one ends
    stacks: tuple[Stack, ...]

    @classmethod
    def of(
        cls,
        link: Link,
        ids: Sequence[Tensor],
        stacks: Sequence[Sequence[Tensor]],
        rows: Sequence[Row],
    ) -> Rows:
        build, host = link.device, link.host
        counts = host.concat(build.node("ShapeN", ids).outputs)
        joined, lengths = zip(*(stacked(link, each) for each in stacks), strict=True)
        # Equal totals would let one table's rows pass for another's.
        are_equal = host("All", host("Equal", host.concat(lengths), counts), 0)
        checked = host.node("Assert", are_equal, ["a sparse gradient must have a row for each id"])
        bounds = host("Cumsum", host.concat([[0], counts]), 0, after=[checked])
        return cls(link, tuple(map(len, stacks)), tuple(rows), build.concat(ids), bounds, joined)

    @property
    def edges(self) -> list[int]:
        """The first table of each stack, and then the number of tables."""
        return [0, *accumulate(self.tables)]

    def keyed(self) -> Rows:
        """With keys in place of ids."""
        host = self.link.host
        ids = host.cast(self.ids, tf.int64)
        if self.ids.dtype == tf.int64:
            ids = host("Maximum", host("Minimum", ids, MOST_ROWS), -_ID_ZERO)
        ends = host("Slice", self.bounds, [1], [-1])
        table = self._search("UpperBound", ends, host("Range", 0, host("Size", self.ids), 1))
        return replace(self, ids=host("AddV2", ids, host.gather(self._starts() + _ID_ZERO, table)))

    def unkeyed(self, dtype: tf.DType) -> Rows:
        host = self.link.host
        ids = host("Sub", host("BitwiseAnd", self.ids, _ID_MASK), _ID_ZERO)
        return replace(self, ids=host.cast(ids, dtype))

    def summed(self) -> Rows:
        """With one row for each key. Unique keeps their order, so tables stay together."""
        host, count = self.link.host, len(self.tables)
        keys, slots = host.node("Unique", self.ids).outputs
        bounds = self._search("LowerBound", keys, host.constant(self._starts()))
        starts = host.gather(bounds, self.edges)
        sizes = host.node("Unpack", self._lengths(starts), num=count).outputs
        shares = host.split(slots, self._lengths(host.gather(self.bounds, self.edges)), count)
        firsts = host.node("Unpack", starts, num=count + 1).outputs
        shares[1:] = [host("Sub", *pair) for pair in zip(shares[1:], firsts[1:-1], strict=True)]
        is_on_cpu = self.link.device is host
        widths = [row[0] if is_on_cpu and row and len(row) == 1 else None for row in self.shapes]
        sums = tuple(
            Stack(sum_by(self.link.device, stack.tensor, width, share, size, stack.picks))
            for stack, width, share, size in zip(self.stacks, widths, shares, sizes, strict=True)
        )
        return replace(self, ids=keys, bounds=bounds, stacks=sums)

    def by_table(self) -> list[tuple[Tensor, Tensor]]:
        """The ids and the rows of each."""
        host, counts = self.link.host, self._lengths(self.bounds)
        shares = host.split(counts, self.tables, len(self.tables))
        ordered = (stack.in_order(self.link.device) for stack in self.stacks)
        stacks = zip(ordered, shares, self.tables, strict=True)
        rows = [part for stack in stacks for part in self.link.device.split(*stack)]
        return list(zip(host.split(self.ids, counts, len(rows)), rows, strict=True))

    def _starts(self) -> np.ndarray:
        return np.arange(sum(self.tables) + 1, dtype=np.int64) << _ID_BITS

    def _lengths(self, bounds: Tensor) -> Tensor:
        host = self.link.host
        starts = host("StridedSlice", bounds, [0], [-1], [1])
        return host("Sub", host("Slice", bounds, [1], [-1]), starts)

    def _search(self, op: str, ordered: Tensor, values: Tensor) -> Tensor:
        host = self.link.host
        found = host(op, host("ExpandDims", ordered, 0), host("ExpandDims", values, 0))
        return host("Reshape", found, [-1])
