"""One routing step for the ids of many tables.

Every row of every table gets a key in one range of integers. The keys are deduplicated together,
sorted by the variable that holds them, and cut into requests: one for each task and row shape.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from graphopt.graph.devices import Device
from graphopt.graph.node import Node, Tensor
from graphopt.passes.fuse_and_shard.id_lists import Consecutive, Interleaved, search
from graphopt.passes.fuse_and_shard.keys import INT32_MAX, Kind, Listed, Slot, Table
from graphopt.rewrite.builder import Builder
from graphopt.rewrite.sums import sum_by


@dataclass(eq=False)
class Request:
    """The ids for one task's variables of one dtype and row shape, which travel together."""

    slots: list[Slot]
    there: Builder
    rows: Tensor  # in each slot's own numbering, slot after slot
    counts: Tensor  # of each slot
    reply: Node | None = None
    _ids: dict[Any, list[Tensor]] = field(default_factory=dict)  # each slot asks for its own

    def spread(self, tensor: Tensor) -> list[Tensor]:
        """Each slot's share, on its task, of a tensor that is in the request's order."""
        return self.there.split(tensor, self.counts, len(self.slots))

    def ids(self, dtype: Any) -> list[Tensor]:
        if dtype not in self._ids:
            self._ids[dtype] = self.spread(self.there.cast(self.rows, dtype))
        return self._ids[dtype]


class _Run(NamedTuple):
    """Lists of ids that lie together in the route's vector."""

    lists: Sequence[Listed]
    layout: Consecutive

    @property
    def kind(self) -> Kind:
        return self.lists[0][0].kind


class Route:
    """The lists in each of `blocks` are equally long, and their rows are wanted side by side."""

    def __init__(
        self,
        build: Builder,
        tables: Sequence[Table],
        dedup: bool,
        waits: Sequence[Node],
        blocks: Sequence[Sequence[Listed]] = (),
    ) -> None:
        self.build, self.dedup, self.waits = build, dedup, waits
        self.tables = sorted(tables, key=lambda table: table.kind)
        starts = [0, *itertools.accumulate(t.part_starts[-1] for t in self.tables)]
        self._bases = dict(zip(self.tables, starts, strict=False))
        self._dtype = tf.int32 if starts[-1] <= INT32_MAX else tf.int64

        def run(lists: Sequence[Listed], layout: type[Consecutive]) -> _Run:
            return _Run(lists, layout(build, [ids for _, ids in lists]))

        in_blocks = {listed for block in blocks for listed in block}
        rest = [(t, ids) for t in self.tables for ids in t.ids if (t, ids) not in in_blocks]
        runs = [run(block, Interleaved) for block in blocks]
        by_kind = itertools.groupby(rest, key=lambda listed: listed[0].kind)
        self._runs = [*runs, *(run(list(lists), Consecutive) for _, lists in by_kind)]
        runs += [run(rest, Consecutive)] if rest else []  # keys are made alike for every kind

        spans = [span for table in self.tables for span in table.spans]
        dtypes = {ids.dtype for table in self.tables for ids in table.ids}
        # A variable that holds the only table checks all ids itself.
        self._checks_ids = len(spans) > 1 or len(dtypes) > 1 or spans[0].slot.is_new
        self._id_dtype = tf.int32 if dtypes == {self._dtype} == {tf.int32} else tf.int64
        keys, self._origin = self._keys(runs), None
        if dedup:
            keys, self._origin = build.node("Unique", keys).outputs
        self._sort(keys)

    # From ids to keys

    def _keys(self, runs: list[_Run]) -> Tensor:
        build, wide = self.build, self._id_dtype
        if not self._checks_ids:
            ids = build.concat([run.layout.ids(wide) for run in runs])
            return build("Identity", ids, after=self.waits) if self.waits else ids
        checks = [self._check(run, run.layout.ids(wide)) for run in runs]
        keys = build.concat([self._keys_of(run, run.layout.ids(wide)) for run in runs])
        return build("Identity", keys, after=[*checks, *self.waits])

    def _keys_of(self, run: _Run, ids: Tensor) -> Tensor:
        build, tables = self.build, [table for table, _ in run.lists]
        keys = build.cast(ids, self._dtype)

        def per_id(values: list[int]) -> Tensor:
            return run.layout.per_id(values, self._dtype)

        if any(table.modulus > 1 for table in tables):
            modulus = per_id([table.modulus for table in tables])
            if all(table.modulus.bit_count() == 1 for table in tables):  # a division is far slower
                bits = per_id([table.modulus.bit_length() - 1 for table in tables])
                local = build("RightShift", keys, bits)
            else:
                local = build("TruncateDiv", keys, modulus)
            part = build("Sub", keys, build("Mul", local, modulus))
            stride = per_id([table.capacity for table in tables])
            keys = build("AddV2", local, build("Mul", part, stride))
        return build("AddV2", keys, per_id([self._bases[table] for table in tables]))

    def _check(self, run: _Run, ids: Tensor) -> Node:
        """Raises InvalidArgument for a bad id, which would otherwise reach a neighbour's row."""
        build, tables = self.build, [table for table, _ in run.lists]
        limit = run.layout.per_id([table.id_limit for table in tables], ids.dtype)
        bad = build("LogicalOr", build("Less", ids, 0), build("GreaterEqual", ids, limit))
        found = build("Reshape", build("Where", bad), [-1])
        labels = [f"{table.name} of {sum(table.part_rows)} rows" for table in tables]
        culprits = build.gather(labels, run.layout.owners(found))
        data = ["ids out of range:", build.gather(ids, found), culprits]
        return build.node("Assert", build("Equal", build("Size", found), 0), data)

    # From keys to requests

    def _sort(self, keys: Tensor) -> None:
        build = self.build
        spans = [
            (base + table.part_starts[span.part] + span.start, span)
            for table, base in self._bases.items()
            for span in table.spans
        ]
        requests: dict[Hashable, dict[Slot, None]] = {}
        for _, span in spans:
            slot = span.slot
            requests.setdefault((slot.dtype, slot.row, slot.device), {})[slot] = None
        numbers = {
            slot: i for i, slot in enumerate(s for request in requests.values() for s in request)
        }
        shifts = np.array([span.offset - start for start, span in spans])

        rows, self._order = keys, None
        if len(spans) > 1:
            starts = build.constant([start for start, _ in spans[1:]], keys.dtype)
            span_of = search(build, starts, keys)
            if shifts.any():
                rows = build(
                    "AddV2", keys, build.gather(build.constant(shifts, keys.dtype), span_of)
                )
        elif shifts[0]:
            rows = build("AddV2", keys, int(shifts[0]))
        if self._checks_ids and all(table.capacity <= INT32_MAX for table in self.tables):
            rows = build.cast(rows, tf.int32)  # fewer bytes to send
        self._count = build("Size", keys)
        counts = build("Reshape", self._count, [1])
        if len(numbers) > 1:
            slot_of = build.gather([numbers[span.slot] for _, span in spans], span_of)
            indices = build("Range", 0, self._count, 1)
            by_slot = build.node("DynamicPartition", indices, slot_of, num_partitions=len(numbers))
            self._order = build.concat(by_slot.outputs)
            rows = build.gather(rows, self._order)
            counts = build("Bincount", slot_of, len(numbers), build.constant([], tf.int32))
        widths = [len(request) for request in requests.values()]
        self._request_sizes = build(
            "UnsortedSegmentSum", counts, np.repeat(range(len(requests)), widths), len(requests)
        )
        self.requests = [
            Request(
                list(slots),
                self._builder_on(next(iter(slots)).device),
                request_rows,
                request_counts,
            )
            for slots, request_rows, request_counts in zip(
                requests.values(),
                build.split(rows, self._request_sizes, len(requests)),
                build.split(counts, widths, len(requests)),
                strict=True,
            )
        ]

    def _builder_on(self, device: Device) -> Builder:
        return Builder(self.build.graph, f"{self.build.scope}/serve", device, self.build.frame)

    def _kinds(
        self, wanted: set[Kind]
    ) -> Iterator[tuple[list[int], Tensor, list[tuple[_Run, Tensor | None]]]]:
        """For each row shape: its requests, their sizes, and its runs with where in those requests
        each id is."""
        build, position, runs = self.build, self._origin, self._runs
        if self._order is not None:
            rank = build("InvertPermutation", self._order)
            position = rank if position is None else build.gather(rank, position)
        shares: Sequence[Tensor | None] = [position]
        if len(runs) > 1:
            counts = build("Pack", [run.layout.count() for run in runs])
            shares = build.split(position or build("Range", 0, self._count, 1), counts, len(runs))
        requests: dict[Hashable, list[int]] = {}
        for number, request in enumerate(self.requests):
            requests.setdefault(request.slots[0].kind, []).append(number)
        all_sizes = build.split(
            self._request_sizes, [len(own) for own in requests.values()], len(requests)
        )
        for (kind, own), sizes in zip(requests.items(), all_sizes, strict=True):
            if kind not in wanted:
                continue
            mine = [pair for pair in zip(runs, shares, strict=True) if pair[0].kind == kind]
            if own[0]:
                start = build("Sum", build("Slice", self._request_sizes, [0], own[:1]), 0)
                mine = [(run, build("Sub", share, start)) for run, share in mine]
            yield own, sizes, mine

    # Moving rows

    def stitch(self, replies: Sequence[Tensor]) -> dict[Listed, Tensor]:
        """From a reply for each request, the rows for each list of ids."""
        found: dict[Listed, Tensor] = {}
        for requests, _, runs in self._kinds({table.kind for table in self.tables}):
            reply = self.build.concat([replies[request] for request in requests])
            for run, position in runs:
                rows = reply if position is None else self.build.gather(reply, position)
                found.update(zip(run.lists, run.layout.split(rows, run.kind[1]), strict=True))
        return found

    def scatter(
        self, values: Mapping[Table, list[Tensor]], after: Sequence[Node] = ()
    ) -> dict[Request, Tensor]:
        """From rows for each list of ids, those for its requests. Rows of one key are summed."""
        build, shares = self.build, dict[Request, Tensor]()
        # A table may have one list of ids twice, with other rows each time.
        waiting: defaultdict[Listed, list[Tensor]] = defaultdict(list)
        for table, own in values.items():
            for ids, rows in zip(table.ids, own, strict=True):
                waiting[table, ids].append(rows)
        for requests, sizes, runs in self._kinds({table.kind for table in values}):
            row = runs[0][0].kind[1]
            given = [[waiting[listed].pop(0) for listed in run.lists] for run, _ in runs]
            joined, waits = [], list(after)
            for (run, _), own in zip(runs, given, strict=True):
                joined.append(run.layout.join(own, row))
                tables = [self._bases[table] for table, _ in run.lists]
                # The sum checks only the total, which lets one table's rows pass for another's.
                if len(runs) > 1 or (len(set(tables)) > 1 and not run.layout.joins_equal_lengths):
                    waits += run.layout.check_lengths(own, joined[-1], tables)
            rows = build.concat(joined)
            width = row[0] if self.dedup and len(row) == 1 else None
            if waits:
                rows = build("Identity", rows, after=waits)
            if positions := [position for _, position in runs if position]:
                total = build("Sum", sizes, 0)
                rows = sum_by(build, rows, width, build.concat(positions), total)
            served = [self.requests[number] for number in requests]
            shares.update(zip(served, build.split(rows, sizes, len(requests)), strict=True))
        return shares
