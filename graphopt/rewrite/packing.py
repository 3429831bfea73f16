"""Turns several tensors into one and back, with stock ops.

Tensors of one dtype and row shape are stacked, which takes no op per tensor. The stacks are then
flattened into one carrier. Sizes travel only where the receiver cannot work them out.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from graphopt.analysis.lookups import is_whole_table
from graphopt.analysis.shapes import shapes, static
from graphopt.graph.node import Node, Tensor
from graphopt.graph.protos import Shape
from graphopt.rewrite.builder import Builder

_STACKED_BYTES = 1 << 16  # a larger tensor is not worth copying twice to save two ops
_INFERRED = -1  # the one size that SplitV works out itself
_SIZE = tf.int64  # a pack may have more elements than an int32 can count


@dataclass
class Sent:
    wire: Tensor
    received: dict[Tensor, Tensor]
    signal: Node  # on the receiver, done once the message has arrived
    beside: list[Tensor]  # the sizes, for a message in a GPU's memory


@dataclass(eq=False)
class _Part:
    """A tensor on the sender whose shape is static but for, at most, the first dimension."""

    tensor: Tensor
    shape: tuple[int, ...]  # a dynamic first dimension is _INFERRED
    is_large: bool = False
    arrived: Tensor | None = None

    @property
    def is_dynamic(self) -> bool:
        return self.shape[:1] == (_INFERRED,)

    @property
    def received(self) -> Tensor:
        assert self.arrived is not None
        return self.arrived


def send_as_one(
    tensors: Sequence[Tensor],
    signals: Sequence[Node],
    sender: Builder,
    receiver: Builder,
    cast: str | None,
    device_carrier: Any = None,
) -> Sent:
    """The message also waits for the nodes in `signals`.

    With `device_carrier` it is in a GPU's memory, and has that dtype. Kernels read sizes from host
    memory, so these then go beside it.
    """
    packer = _Packer(sender, receiver, tf.as_dtype(cast) if cast else None, device_carrier)
    restore = {tensor: packer.add(tensor) for tensor in tensors}
    wire, signal, beside = packer.send(signals)
    received = {tensor: finish() for tensor, finish in restore.items()}
    return Sent(wire, received, signal, beside)


class _Packer:
    def __init__(self, sender: Builder, receiver: Builder, narrow: Any, on_device: Any) -> None:
        self._out, self._in, self._narrow, self._on_device = sender, receiver, narrow, on_device
        self._shapes = shapes(sender.graph)
        self._parts: list[_Part] = []
        self._told: list[_Part] = []  # sizes that travel beside the message
        # A GPU splits int32 in host memory only, and float32 may be rounded on its way there.
        self._lands_as_floats = receiver.device.type != "CPU" and on_device is tf.int32

    def add(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Returns what gives the tensor on the receiver, once all is sent."""
        shape = self._shapes.of(tensor)
        is_large = self._shapes.estimated_bytes(tensor) > _STACKED_BYTES
        dims = static(shape)
        if dims and all(dims) and is_whole_table(self._out.graph, tensor):
            # A restore may have added rows. Grappler would fold in their declared number.
            opaque = self._out("GuaranteeConst", [-1, *dims[1:]])
            tensor, shape = self._out("Reshape", tensor, opaque), (None, *dims[1:])
        is_carried = self._on_device is None or self._on_device == tensor.dtype
        carried = tensor if is_carried else self._out("Bitcast", tensor, type=self._on_device)
        bits = self._add(carried, shape, is_large)
        if is_carried and not self._lands_as_floats:
            return bits
        return lambda: self._in("Bitcast", bits(), type=tensor.dtype)

    def _add(self, tensor: Tensor, shape: Shape, is_large: bool) -> Callable[[], Tensor]:
        dims = static(shape)
        if dims is None and shape and (row := static(shape[1:])) is not None and all(row):
            dims = (_INFERRED, *row)
        if dims is not None:
            part = _Part(tensor, dims, is_large)
            self._parts.append(part)
            return lambda: part.received
        flat = _Part(self._out("Reshape", tensor, [-1]), (_INFERRED,), is_large)
        sizes = _Part(self._sizes_of([tensor]), (_INFERRED if shape is None else len(shape),))
        self._parts.append(flat)
        self._tell(sizes, self._parts)
        return lambda: self._in("Reshape", flat.received, sizes.received)

    def _sizes_of(self, tensors: Sequence[Tensor], *before: list[int]) -> Tensor:
        dtype = _SIZE if self._on_device is None else tf.int32  # which a GPU keeps in host memory
        sizes = self._out.node("ShapeN", tensors, out_type=dtype).outputs
        return self._out.concat([*before, *sizes])

    def _tell(self, sizes: _Part, message: list[_Part]) -> None:
        if self._on_device is None:
            message.append(sizes)
        else:
            self._told.append(sizes)

    def _send_beside(self) -> list[Tensor]:
        """Joins the sizes whose number is known, so that they take one copy."""
        joined = [part for part in self._told if not part.is_dynamic and part.shape[0]]
        apart = [part for part in self._told if part not in joined]
        for part in apart:
            part.arrived = part.tensor
        beside = [part.tensor for part in apart]
        if joined:
            beside.append(self._out.concat([part.tensor for part in joined]))
            shares = self._in.split(beside[-1], [part.shape[0] for part in joined], len(joined))
            for part, share in zip(joined, shares, strict=True):
                part.arrived = share
        return beside

    def send(self, signals: Sequence[Node]) -> tuple[Tensor, Node, list[Tensor]]:
        alike: defaultdict[Hashable, list[_Part]] = defaultdict(list)
        for part in self._parts:
            key = (part.tensor.dtype, len(part.shape), part.shape[1:])
            alike[part if part.is_large else key].append(part)
        stacks: list[_Part] = []
        unstackers = [self._stack(parts, stacks) for parts in alike.values()]

        wire, unflatten = self._flatten(stacks)
        beside = self._send_beside()
        if signals:
            wire = self._out.node("Identity", wire, after=signals).output()
        arrived = self._in("Identity", wire) if signals else wire
        unflatten(
            self._in("Bitcast", arrived, type=tf.float32) if self._lands_as_floats else arrived
        )
        for unstack in unstackers:
            unstack()
        return wire, arrived.node, beside

    def _stack(self, parts: list[_Part], stacks: list[_Part]) -> Callable[[], None]:
        """Adds the parts to `stacks` as one, and returns what takes them apart again."""
        if len(parts) == 1:
            stacks.append(parts[0])
            return lambda: None
        tensors, count, row = [part.tensor for part in parts], len(parts), parts[0].shape[1:]
        rows = [part.shape[0] if part.shape else 1 for part in parts]
        joined = self._out.concat(tensors) if parts[0].shape else self._out("Pack", tensors)
        stack = _Part(joined, (_INFERRED if _INFERRED in rows else sum(rows), *row))
        stacks.append(stack)
        header = None
        if rows.count(_INFERRED) > 1:
            dims = self._sizes_of(tensors)
            step = len(row) + 1
            firsts = self._out("StridedSlice", dims, [0], [count * step], [step]) if row else dims
            self._tell(header := _Part(firsts, (count,)), stacks)

        def unstack() -> None:
            if parts[0].shape:
                pieces = self._in.split(stack.received, header.received if header else rows, count)
            else:
                pieces = self._in.node("Unpack", stack.received, num=count).outputs
            for part, piece in zip(parts, pieces, strict=True):
                part.arrived = piece

        return unstack

    def _flatten(self, stacks: list[_Part]) -> tuple[Tensor, Callable[[Tensor], None]]:
        """The one tensor to send, and what hands each stack its share on arrival."""
        if len(stacks) == 1:
            only = stacks[0]

            def take_whole(arrived: Tensor) -> None:
                only.arrived = self._widened(arrived, only)

            narrowed = self._narrowed(only.tensor.dtype)
            return self._out.cast(only.tensor, narrowed), take_whole

        needs_sizes = sum(stack.is_dynamic for stack in stacks) > 1
        has_header = needs_sizes and self._on_device is None
        dtypes = {self._narrowed(stack.tensor.dtype) for stack in stacks}
        carrier = _carrier(dtypes | {_SIZE} if has_header else dtypes)
        flats = [self._encode(stack, carrier) for stack in stacks]
        sizes = [self._flat_size(stack, carrier) for stack in stacks]
        apart = None
        if needs_sizes and not has_header:
            self._told.append(apart := _Part(self._sizes_of(flats), (len(flats),)))
        header = None
        if has_header:
            header = _Part(flats[0], (len(stacks) + 1,))
            length = header.shape[0] * _ratio(_SIZE, carrier)
            header.tensor = self._sizes_of(flats, [length])
            flats.insert(0, self._encode(header, carrier))

        def take_shares(arrived: Tensor) -> None:
            if header:
                told = self._decode(header, self._in("Slice", arrived, [0], [length]), carrier)
                shares = self._in.split(arrived, told, len(flats))[1:]
            else:
                shares = self._in.split(arrived, apart.received if apart else sizes, len(flats))
            for stack, share in zip(stacks, shares, strict=True):
                stack.arrived = self._decode(stack, share, carrier)

        return self._out.concat(flats), take_shares

    def _narrowed(self, dtype: Any) -> Any:
        narrows = self._narrow is not None and dtype.is_floating and dtype.size > self._narrow.size
        return self._narrow if narrows else dtype

    def _flat_size(self, part: _Part, carrier: Any) -> int:
        ratio = _ratio(self._narrowed(part.tensor.dtype), carrier)
        return _INFERRED if part.is_dynamic else math.prod(part.shape) * ratio

    def _encode(self, part: _Part, carrier: Any) -> Tensor:
        tensor = self._out.cast(part.tensor, self._narrowed(part.tensor.dtype))
        is_flat = len(part.shape) == 1 and _ratio(tensor.dtype, carrier) == 1
        if tensor.dtype == tf.bool:
            tensor = self._out.cast(tensor, carrier)
        elif tensor.dtype != carrier:
            op, attrs = ("AsString", {}) if carrier == tf.string else ("Bitcast", {"type": carrier})
            tensor = self._out(op, tensor, **attrs)
        return tensor if is_flat else self._out("Reshape", tensor, [-1])

    def _decode(self, part: _Part, flat: Tensor, carrier: Any) -> Tensor:
        dtype = self._narrowed(part.tensor.dtype)
        ratio = _ratio(dtype, carrier)
        shape = [*part.shape, ratio] if ratio > 1 else list(part.shape)
        tensor = flat if len(shape) == 1 and part.shape else self._in("Reshape", flat, shape)
        if dtype not in (carrier, tf.bool):
            if carrier == tf.string:
                tensor = self._in("StringToNumber", tensor, out_type=dtype)
            else:
                tensor = self._in("Bitcast", tensor, type=dtype)
        return self._widened(tensor, part)

    def _widened(self, tensor: Tensor, part: _Part) -> Tensor:
        return tensor if self._lands_as_floats else self._in.cast(tensor, part.tensor.dtype)


def _carrier(dtypes: set[Any]) -> Any:
    """Mixed dtypes go as integers, since TensorFlow may be told to round floats on the wire."""
    if len(dtypes) == 1:
        return next(iter(dtypes))
    if tf.string in dtypes:
        return tf.string
    return {1: tf.uint8, 2: tf.int16}.get(min(dtype.size for dtype in dtypes), tf.int32)


def _ratio(dtype: Any, carrier: Any) -> int:
    """How many of the carrier's elements hold one of `dtype`."""
    return 1 if carrier == tf.string else int(dtype.size // carrier.size)
