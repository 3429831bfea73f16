"""All the sparse gradients of a message in two gathers: one of sizes, and one of data.

The data is a row of 32-bit words. It has a region for each section's ids and one for each stack's
rows, as long as the longest that any replica sends. The receiver picks the rows out in stock
TensorFlow's order: for each table, replica after replica. Small dense sums may ride with the sizes.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from graphopt.analysis.collectives import GROUP_SIZE, INSTANCE_KEY, SparseAllReduce
from graphopt.analysis.shapes import constant
from graphopt.graph.node import Node, Tensor
from graphopt.passes.fuse_collectives.repeats import Format
from graphopt.passes.fuse_collectives.rows import Row, Rows
from graphopt.passes.fuse_collectives.signature import SIGNED_SIZES, Link
from graphopt.passes.fuse_collectives.stacks import Stack

_WORD = 4
_LARGEST_UNIT = 1024
# The lengths that the data may have, in units: sixteen to each doubling.
_LENGTHS = np.array([n << shift for shift in range(27) for n in range(16, 32)], np.int32)
_KEY_PERIOD = 4093  # a prime, whose product with the numbers of units and lengths fits an int32
_DISTINCT = {("Unique", 0), *((f"SparseSegment{k}GradV2", 1) for k in ("Sum", "Mean", "SqrtN"))}


@dataclass(frozen=True)
class _Region:
    sent: Tensor
    row: Row
    columns: range  # those of the sizes at which its tables start

    @property
    def words(self) -> int | None:
        """In a row."""
        each = _wire_dtype(self.sent).size // _WORD
        return None if self.row is None else int(math.prod(self.row) * each)

    @property
    def is_exact(self) -> bool:
        """Whether it travels in its own dtype."""
        return bool(self.sent.dtype == _wire_dtype(self.sent))


def exchange(
    link: Link,
    gradients: Sequence[SparseAllReduce],
    formats: Sequence[Format],
    riders: Sequence[Tensor],
    after: Sequence[Node],
    signed: NDArray[np.int32],
) -> tuple[list[tuple[Tensor, Tensor]], Tensor | None, Node]:
    """The ids and the rows of each gradient from all replicas, the sum of the float32 vectors
    `riders` end to end with some words left over, and the node after which all have arrived."""
    layout: defaultdict[Hashable, dict[Hashable, list[int]]] = defaultdict(dict)
    for table, form in enumerate(formats):
        kind = table if form.row is None else (form.dtype, form.row)
        layout[form.id_dtype, form.is_summed].setdefault(kind, []).append(table)
    sections = [list(stacks.values()) for stacks in layout.values()]

    sent: list[Rows] = []
    regions: list[_Region] = []
    for stacks in sections:
        ids = [gradients[table].ids for table in chain(*stacks)]
        tensors = [[gradients[table].rows for table in stack] for stack in stacks]
        rows = Rows.of(link, ids, tensors, [formats[stack[0]].row for stack in stacks])
        if formats[stacks[0][0]].is_summed:
            rows = rows.keyed() if all(map(_are_distinct, ids)) else rows.keyed().summed()
        first = sum(sum(earlier.tables) + 1 for earlier in sent)
        regions.append(_Region(rows.ids, (), range(first, first + len(ids))))
        for stack, row, (start, stop) in zip(
            rows.stacks, rows.shapes, pairwise(rows.edges), strict=True
        ):
            columns = range(first + start, first + stop)
            regions.append(_Region(stack.in_order(link.device), row, columns))
        sent.append(rows)

    # Like stock's, the gathers start only once the gradients are there: a step that fails before
    # then leaves no collective half done.
    ready = [*after, *(region.sent.node for region in regions)]
    bounds, total, agreed = _gather_sizes(link, sent, riders, ready, signed)
    arrived, end = _gather_data(link, regions, bounds, agreed)

    results: dict[int, tuple[Tensor, Tensor]] = {}
    totals = link.host("Sum", bounds, 1)
    shares = link.host.split(totals, [sum(rows.tables) + 1 for rows in sent], len(sent))
    received = iter(arrived)
    for stacks, rows, share in zip(sections, sent, shares, strict=True):
        form = formats[stacks[0][0]]
        rows = replace(rows, ids=next(received).in_order(link.host), bounds=share)
        rows = replace(rows, stacks=tuple(next(received) for _ in stacks))
        if form.is_summed:
            rows = rows.summed().unkeyed(tf.as_dtype(form.id_dtype))
        results |= zip(chain(*stacks), rows.by_table(), strict=True)
    return [results[table] for table in range(len(gradients))], total, end


def _are_distinct(ids: Tensor) -> bool:
    """A bag's lookup takes each id once already."""
    while ids.node.op in ("Identity", "Reshape", "Cast"):
        ids = ids.node.inputs[0]
    return (ids.node.op, ids.port) in _DISTINCT


def _replicas(link: Link) -> int:
    size = constant(link.device.graph, link.like.inputs[GROUP_SIZE])
    assert size is not None
    return int(size)


def _gather_sizes(
    link: Link,
    sent: Sequence[Rows],
    riders: Sequence[Tensor],
    after: Sequence[Node],
    signed: NDArray[np.int32],
) -> tuple[Tensor, Tensor | None, Node]:
    """Every section's bounds, with a column for each replica; the riders' sum; and the check of
    the replicas' plans."""
    host, replicas = link.host, _replicas(link)
    words = [host("Bitcast", rider, type=tf.int32) for rider in riders]
    own = host.concat([*words, signed, *(rows.bounds for rows in sent)])
    table = host("Reshape", link.send_signed(own, SIGNED_SIZES, after), [replicas, -1])
    widths = [len(signed), sum(sum(rows.tables) + 1 for rows in sent)]
    header = host("StridedSlice", table, [0, -sum(widths)], [0, 0], [1, 1], end_mask=3)
    plans, bounds = host.node("SplitV", header, widths, 1, num_split=2).outputs
    agreed = link.require_equal(plans, signed)
    total = None
    if riders:  # unlike Sum and AddN, this adds them in one order on every machine
        addends = host("Bitcast", table, type=tf.float32, after=[agreed])
        total = host("Reshape", host("UnsortedSegmentSum", addends, [0] * replicas, 1), [-1])
    return host("Transpose", bounds, [1, 0], after=[agreed]), total, agreed


def _gather_data(
    link: Link, regions: Sequence[_Region], bounds: Tensor, agreed: Node
) -> tuple[list[Stack], Node]:
    """What all replicas sent in each region, without the padding."""
    host, build, count = link.host, link.device, len(regions)
    # A GPU keeps int32 tensors in host memory. A gather only copies, so any bits are safe.
    carrier, unit = tf.int32 if build is host else tf.float32, _unit(regions)
    starts = host.gather(bounds, [region.columns.start for region in regions])
    rows = host("Sub", host.gather(bounds, [region.columns.stop for region in regions]), starts)
    capacities = host("Max", rows, 1)
    words = host("Mul", capacities, host("Pack", [_row_words(link, each) for each in regions]))
    units = host("FloorDiv", host("AddV2", words, unit - 1), unit)
    used = host("Sum", units, 0, keep_dims=True)
    rung = host("Reshape", host("LowerBound", _LENGTHS[None], host("ExpandDims", used, 0)), [1])
    length = host.gather(_LENGTHS, rung)
    spans = host("Mul", host.concat([units, host("Sub", length, used)]), unit)

    flats = [_encode(link, region.sent, carrier) for region in regions]
    gaps = host("Sub", spans, host.concat([*build.node("ShapeN", flats).outputs, [0]]))
    zeros = build("Fill", host("Sum", gaps, 0, keep_dims=True), build.constant(0, carrier))
    *pads, rest = build.split(zeros, gaps, count + 1)
    data = build.concat([*chain(*zip(flats, pads, strict=True)), rest])
    gathered = link.send(data, [agreed], _instance_key(link, unit, rung))

    # Where all of the data can pass for a region's rows, they are picked with no copy before.
    fits = [unit % (each.words or unit + 1) == 0 and each.is_exact for each in regions]
    in_place = np.array(fits) & (build is host)
    per_unit = [unit // (r.words or 1) * int(p) for r, p in zip(regions, in_place, strict=True)]
    firsts = host("Cumsum", units, 0, exclusive=True)
    strides = host("SelectV2", in_place, host("Mul", length, per_unit), capacities)
    order = _order(link, regions, bounds, host("Mul", firsts, per_unit), strides)
    picks = host.split(order, host("Sum", rows, 1), count)
    table = build("Reshape", gathered.output(), [_replicas(link), -1])
    arrived = []
    for number, region in enumerate(regions):
        share = table
        if not in_place[number]:
            start = host("Mul", host.gather(firsts, [number]), unit)
            size = host.concat([[-1], host.gather(words, [number])])
            share = build("Slice", table, host.concat([[0], start]), size)
        arrived.append(Stack(_decode(link, region, share), picks[number]))
    return arrived, gathered


def _unit(regions: Sequence[_Region]) -> int:
    """The words that each region has a multiple of: whole rows, of as many regions as is cheap."""
    unit = 1
    for words in (region.words or 1 for region in regions):
        unit = wider if (wider := math.lcm(unit, words)) <= _LARGEST_UNIT else unit
    return unit


def _instance_key(link: Link, unit: int, rung: Tensor) -> Tensor:
    """TensorFlow holds a key to the shape that it first had, and every turn of a loop has the same
    keys. So each length gets its own, among the negative ones, which tf.distribute never draws."""
    host = link.host
    call = host("FloorMod", link.like.inputs[INSTANCE_KEY], _KEY_PERIOD)
    place = host(
        "AddV2", host("Mul", call, _LARGEST_UNIT * len(_LENGTHS)), host("Reshape", rung, [])
    )
    return host("Sub", -1 - (unit - 1) * len(_LENGTHS), place)


def _order(
    link: Link, regions: Sequence[_Region], bounds: Tensor, bases: Tensor, strides: Tensor
) -> Tensor:
    """Where each row lies, region after region. A replica's first is a stride after the last's."""
    host = link.host
    columns = np.array([column for region in regions for column in region.columns], np.int32)
    owners = np.repeat(np.arange(len(regions), dtype=np.int32), [len(r.columns) for r in regions])
    firsts = np.array([region.columns.start for region in regions], np.int32)[owners]
    replicas = np.arange(_replicas(link), dtype=np.int32)
    offsets = host("Mul", host.gather(strides, owners[:, None]), replicas)
    offsets = host("AddV2", offsets, host.gather(bases, owners[:, None]))
    offsets = host("Sub", offsets, host.gather(bounds, firsts))
    starts, stops = (
        host("Reshape", host("AddV2", offsets, host.gather(bounds, each)), [-1])
        for each in (columns, columns + 1)
    )
    return host.node("RaggedRange", starts, stops, 1).output(1)


def _wire_dtype(tensor: Tensor) -> tf.DType:
    return tf.float32 if tensor.dtype.size < _WORD else tensor.dtype


def _row_shape(link: Link, region: _Region) -> Tensor:
    shape = link.device("Shape", region.sent)
    return link.host("StridedSlice", shape, [1], [0], [1], end_mask=1)


def _row_words(link: Link, region: _Region) -> Tensor:
    host, each = link.host, _wire_dtype(region.sent).size // _WORD
    if region.words is None:
        return host("Mul", host("Prod", _row_shape(link, region), 0), each)
    return host.constant(region.words)


def _encode(link: Link, tensor: Tensor, carrier: tf.DType) -> Tensor:
    build = link.device
    tensor = build.cast(tensor, _wire_dtype(tensor))
    words = tensor if tensor.dtype == carrier else build("Bitcast", tensor, type=carrier)
    return build("Reshape", words, [-1])


def _decode(link: Link, region: _Region, words: Tensor) -> Tensor:
    build, dtype = link.device, _wire_dtype(region.sent)
    if dtype.size > _WORD:
        words = build("Reshape", words, [-1, dtype.size // _WORD])
    flat = words if words.dtype == dtype else build("Bitcast", words, type=dtype)
    row = _row_shape(link, region) if region.row is None else None
    shape = [-1, *(region.row or ())] if row is None else link.host.concat([[-1], row])
    return build.cast(build("Reshape", flat, shape), region.sent.dtype)
