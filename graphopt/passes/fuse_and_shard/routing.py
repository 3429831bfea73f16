"""One routing step for the ids of many tables.

Every row of every table gets a key in one range of integers. The keys are deduplicated together,
sorted by the variable that holds them, and cut into lanes: one for each task and row shape.
"""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from graphopt.graph.builder import Builder
from graphopt.graph.devices import Device
from graphopt.graph.node import Node, Tensor
from graphopt.graph.shapes import shapes

_SPELLED_OUT_IDS = 1 << 17  # up to here, a setting for each id is a constant


@dataclass(frozen=True)
class Slot:
    """A variable, as one stage reads or writes it."""

    key: Hashable
    device: Device
    dtype: Any
    row: tuple[int, ...]
    is_new: bool = False  # a new variable may hold other tables' rows too


@dataclass(frozen=True)
class Span:
    """Rows of a part from `start` on, which are in `slot` from `offset` on."""

    part: int
    start: int
    slot: Slot
    offset: int


@dataclass
class Table:
    name: str
    layout: str
    part_rows: tuple[int, ...]
    spans: tuple[Span, ...]
    ids: list[Tensor]

    @property
    def kind(self) -> tuple[str, tuple[int, ...]]:
        return self.spans[0].slot.dtype.name, self.spans[0].slot.row

    @property
    def modulus(self) -> int:
        return len(self.part_rows) if self.layout == "mod" else 1

    def part_starts(self) -> list[int]:
        """The first key of each part, and then the end. Parts by mod are padded to one length."""
        padded = [self.part_rows[0]] * self.modulus if self.layout == "mod" else self.part_rows
        return [0, *itertools.accumulate(padded)]


@dataclass(eq=False)
class Lane:
    slots: list[Slot]
    there: Builder
    rows: Tensor  # in each slot's own numbering, slot after slot
    counts: Tensor  # of each slot
    reply: Node | None = None

    def spread(self, tensor: Tensor) -> list[Tensor]:
        """Each slot's share, on its task, of a tensor that is in the lane's order."""
        return self.there.split(tensor, self.counts, len(self.slots))

    def ids(self, dtype: Any) -> list[Tensor]:
        return self.spread(self.there.cast(self.rows, dtype))


class Route:
    def __init__(
        self, build: Builder, tables: Sequence[Table], dedup: bool, waits: Sequence[Node]
    ) -> None:
        self.build, self.dedup, self.waits = build, dedup, waits
        self.tables = sorted(tables, key=lambda table: table.kind)
        self._shapes = shapes(build.graph)
        self._lists = [(table, ids) for table in self.tables for ids in table.ids]
        self._static = [self._shapes.size(ids) for _, ids in self._lists]
        self._flat = [
            ids if self._shapes.rank(ids) == 1 else build("Reshape", ids, [-1])
            for _, ids in self._lists
        ]
        self._bases = [0, *itertools.accumulate(t.part_starts()[-1] for t in self.tables)]
        self._dtype = tf.int32 if self._bases[-1] < 2**31 else tf.int64

        keys, self._origin = self._keys(), None
        if dedup:
            keys, self._origin = build.node("Unique", keys).outputs
        self._sort(keys)

    # From ids to keys

    def _sizes(self, lists: range) -> Any:
        """The length of each of these lists of ids."""
        known = [self._static[i] for i in lists]
        if None not in known:
            return known
        by_dtype = {ids.dtype for ids in self._flat}
        flat = [self._flat[i] for i in lists]
        if len(by_dtype) > 1:
            return self.build.concat([self.build("Shape", ids) for ids in flat])
        return self.build.concat(self.build.node("ShapeN", flat).outputs)

    def _per_id(self, values: Sequence[int], dtype: Any) -> Tensor:
        """A setting of each table, repeated for each of its ids."""
        build = self.build
        if len(set(values)) == 1:
            return build.constant(values[0], dtype)
        by_list = np.repeat(values, [len(table.ids) for table in self.tables])
        sizes = self._sizes(range(len(self._lists)))
        if isinstance(sizes, list) and sum(sizes) <= _SPELLED_OUT_IDS:
            return build.constant(np.repeat(by_list, sizes), dtype)
        if max(values) >= 2**31:
            return build.gather(build.constant(by_list, dtype), self._repeat(range(len(by_list))))
        return build.cast(self._repeat(by_list), dtype)

    def _repeat(self, values: Any) -> Tensor:
        """TensorFlow has no quick repeat, so each value rides in the high half of a range."""
        build = self.build
        starts = build.constant(np.asarray(values, np.int64) << 32)
        sizes = self._sizes(range(len(self._lists)))
        lengths = build.cast(sizes, tf.int64) if isinstance(sizes, Tensor) else sizes
        ranges = build.node("RaggedRange", starts, build("AddV2", starts, lengths), 1)
        return build("RightShift", ranges.output(1), 32)

    def _keys(self) -> Tensor:
        build, tables, dtype = self.build, self.tables, self._dtype
        wide = tf.int32 if {ids.dtype for ids in self._flat} == {dtype} == {tf.int32} else tf.int64
        ids = build.concat([build.cast(flat, wide) for flat in self._flat])
        spans = [span for table in tables for span in table.spans]
        if len(spans) == len({flat.dtype for flat in self._flat}) == 1 and not spans[0].slot.is_new:
            # The variable holds this table alone, so it checks the ids itself.
            return build("Identity", ids, after=self.waits) if self.waits else ids
        checked = build.node("Identity", ids, after=[self._check(ids, wide), *self.waits]).output()
        keys = build.cast(checked, dtype)
        if any(table.modulus > 1 for table in tables):
            modulus = self._per_id([table.modulus for table in tables], dtype)
            local = build("TruncateDiv", keys, modulus)
            part = build("Sub", keys, build("Mul", local, modulus))
            stride = self._per_id([table.part_rows[0] for table in tables], dtype)
            keys = build("AddV2", local, build("Mul", part, stride))
        return build("AddV2", keys, self._per_id(self._bases[:-1], dtype))

    def _check(self, ids: Tensor, dtype: Any) -> Node:
        """Raises InvalidArgument for a bad id, which would otherwise reach a neighbour's row."""
        build = self.build
        limit = self._per_id([sum(table.part_rows) for table in self.tables], dtype)
        bad = build("LogicalOr", build("Less", ids, 0), build("GreaterEqual", ids, limit))
        found = build("Reshape", build("Where", bad), [-1])
        ends = build("Cumsum", self._sizes(range(len(self._lists))), 0)
        culprits = _search(build, build.cast(ends, tf.int64), found)
        labels = [f"{table.name} of {sum(table.part_rows)} rows" for table, _ in self._lists]
        data = ["ids out of range:", build.gather(ids, found), build.gather(labels, culprits)]
        return build.node("Assert", build("Equal", build("Size", found), 0), data)

    # From keys to lanes

    def _sort(self, keys: Tensor) -> None:
        build = self.build
        spans = [
            (base + table.part_starts()[span.part] + span.start, span)
            for table, base in zip(self.tables, self._bases, strict=False)
            for span in table.spans
        ]
        lanes: dict[Hashable, dict[Slot, None]] = {}
        for _, span in spans:
            lanes.setdefault((span.slot.dtype, span.slot.row, span.slot.device), {})[span.slot] = (
                None
            )
        numbers = {slot: i for i, slot in enumerate(s for lane in lanes.values() for s in lane)}
        shifts = np.array([span.offset - start for start, span in spans])

        rows, self._order = keys, None
        if len(spans) > 1:
            starts = build.constant([start for start, _ in spans[1:]], keys.dtype)
            span_of = _search(build, starts, keys)
            if shifts.any():
                rows = build(
                    "AddV2", keys, build.gather(build.constant(shifts, keys.dtype), span_of)
                )
        elif shifts[0]:
            rows = build("AddV2", keys, int(shifts[0]))
        self._count = build("Size", keys)
        counts = build("Reshape", self._count, [1])
        if len(numbers) > 1:
            slot_of = build.gather([numbers[span.slot] for _, span in spans], span_of)
            indices = build("Range", 0, self._count, 1)
            by_slot = build.node("DynamicPartition", indices, slot_of, num_partitions=len(numbers))
            self._order = build.concat(by_slot.outputs)
            rows = build.gather(rows, self._order)
            counts = build("Bincount", slot_of, len(numbers), build.constant([], tf.int32))
        widths = [len(lane) for lane in lanes.values()]
        self._lane_sizes = build(
            "UnsortedSegmentSum", counts, np.repeat(range(len(lanes)), widths), len(lanes)
        )
        self.lanes = [
            Lane(list(slots), self._builder_on(next(iter(slots)).device), lane_rows, lane_counts)
            for slots, lane_rows, lane_counts in zip(
                lanes.values(),
                build.split(rows, self._lane_sizes, len(lanes)),
                build.split(counts, widths, len(lanes)),
                strict=True,
            )
        ]

    def _builder_on(self, device: Device) -> Builder:
        return Builder(self.build.graph, f"{self.build.scope}/serve", device, self.build.frame)

    def _kinds(self) -> list[tuple[range, range, Tensor | None, Tensor]]:
        """For each row shape: its lists of ids, its lanes, where in those each id is, and their
        sizes."""
        build, position = self.build, self._origin
        if self._order is not None:
            rank = build("InvertPermutation", self._order)
            position = rank if position is None else build.gather(rank, position)
        lists = _runs([table.kind for table, _ in self._lists])
        lanes = _runs([(lane.slots[0].dtype, lane.slots[0].row) for lane in self.lanes])
        sizes = build.split(self._lane_sizes, [len(run) for run in lanes], len(lanes))
        if len(lists) == 1 or position is None:
            return [(lists[0], lanes[0], position, sizes[0])]
        kind_of = np.repeat(range(len(lists)), [len(run) for run in lists])
        totals = build("UnsortedSegmentSum", self._sizes(range(len(kind_of))), kind_of, len(lists))
        starts = build("Cumsum", self._lane_sizes, 0, exclusive=True)
        shares = build.split(position, totals, len(lists))
        return [
            (run, own, build("Sub", share, build.gather(starts, own.start)), size)
            for run, own, share, size in zip(lists, lanes, shares, sizes, strict=True)
        ]

    # Moving rows

    def stitch(self, replies: Sequence[Tensor]) -> dict[tuple[int, Tensor], Tensor]:
        """From a reply for each lane, the rows for each table's (by `id`) each list of ids."""
        found = {}
        for lists, lanes, position, _ in self._kinds():
            rows = self.build.concat([replies[lane] for lane in lanes])
            rows = rows if position is None else self.build.gather(rows, position)
            shares = self.build.split(rows, self._sizes(lists), len(lists))
            for index, share in zip(lists, shares, strict=True):
                table, ids = self._lists[index]
                found[id(table), ids] = share
        return found

    def scatter(self, values: Sequence[Tensor], after: Sequence[Node] = ()) -> list[Tensor]:
        """From rows for each list of ids, those for each lane. Rows of one key are summed."""
        build, shares = self.build, []
        for lists, lanes, position, sizes in self._kinds():
            rows = build.concat([values[index] for index in lists])
            if after:
                rows = build("Identity", rows, after=after)
            if position is not None:
                rows = build("UnsortedSegmentSum", rows, position, build("Sum", sizes, 0))
            shares += build.split(rows, sizes, len(lanes))
        return shares


def _search(build: Builder, ends: Tensor, values: Tensor) -> Tensor:
    """For each value, how many of the sorted `ends` are at or below it."""
    as_rows = [build("Reshape", tensor, [1, -1]) for tensor in (ends, values)]
    return build("Reshape", build("UpperBound", *as_rows), [-1])


def _runs(items: Sequence[Any]) -> list[range]:
    ends = list(itertools.accumulate(len(list(run)) for _, run in itertools.groupby(items)))
    return [range(start, end) for start, end in itertools.pairwise([0, *ends])]
