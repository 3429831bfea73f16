"""Finds a graph's variables, and reads and writes them all through a session."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from graphopt.cluster.devices import task_of
from graphopt.cluster.stepper import Array, Tensors
from graphopt.graph.ops import REF_VARIABLES, VARIABLES
from graphopt.pass_report import Piece

Layouts = Mapping[str, Sequence[Piece]]
Run = Callable[[Any, dict[Any, Any]], Any]  # Session.run, under a deadline

MESSAGE_BYTES = 1 << 28  # state moves in parts, as one message holds 2 GiB at most
_MUTABLE_TABLES = ("MutableHashTableV2", "MutableHashTableOfTensorsV2")


@dataclass(frozen=True)
class Variable:
    node: Any
    dtype: Any
    shape: Any

    @property
    def bytes(self) -> int:
        return int((self.shape.num_elements() or 0) * self.dtype.size)


def variables_of(graph_def: Any, layouts: Layouts) -> dict[str, Variable]:
    """By node name, without those that `layouts` has replaced, and with each resource once."""
    replaced = layouts.keys() - {piece.variable for pieces in layouts.values() for piece in pieces}
    found: dict[tuple[object, ...], Variable] = {}
    for node in graph_def.node:
        if node.op in VARIABLES and node.name not in replaced:
            dtype = tf.as_dtype(node.attr["dtype"].type)
            if dtype.is_numpy_compatible:
                container, name = (_text(node, key) for key in ("container", "shared_name"))
                key = task_of(node.device), container, name or node.name
                shape = tf.TensorShape(node.attr["shape"].shape)
                found.setdefault(key, Variable(node, dtype, shape))
    return {variable.node.name: variable for variable in found.values()}


@dataclass(frozen=True)
class _Part:
    """The ops that move a variable, or some rows of a large one."""

    name: str
    rows: Any  # a slice, or `...` for the whole
    bytes: int
    read: Any
    feed: Any
    write: Any


class State:
    """Adds ops to `graph` that read and write its variables, and speaks of them as the original
    graph does, however `layouts` has spread their rows."""

    def __init__(self, graph: Any, graph_def: Any, layouts: Layouts) -> None:
        self._layouts = layouts
        self._variables = variables_of(graph_def, layouts)
        self._initialized: dict[str, Any] = {}
        self._parts: list[_Part] = []
        with graph.as_default(), graph.name_scope("graphopt_state"):
            for name, variable in self._variables.items():
                self._add(graph.get_operation_by_name(name), variable)
            self._tables = {
                node.name: tf.raw_ops.LookupTableExportV2(
                    table_handle=graph.get_tensor_by_name(f"{node.name}:0"),
                    Tkeys=node.attr["key_dtype"].type,
                    Tvalues=node.attr["value_dtype"].type,
                )
                for node in graph_def.node
                if node.op in _MUTABLE_TABLES
            }

    def get(self, run: Run) -> Tensors:
        """The initialised variables, and the contents of mutable tables, which `set` leaves."""
        initialized = run(self._initialized, {})
        read: dict[str, list[Array]] = {}
        for parts in self._messages(lambda name: initialized[name]):
            for part, value in zip(parts, run([part.read for part in parts], {}), strict=True):
                read.setdefault(part.name, []).append(as_array(value))
        stored = {name: _joined(values) for name, values in read.items()}
        state = dict(stored)
        for name, pieces in self._layouts.items():
            if all(piece.variable in stored for piece in pieces):
                in_order = sorted(pieces, key=lambda piece: piece.start)
                state[name] = _joined([stored[p.variable][_held(p)] for p in in_order])
        for name, (keys, values) in run(self._tables, {}).items():
            order = np.argsort(keys)
            state |= {f"{name} (keys)": keys[order], f"{name} (values)": values[order]}
        return state

    def set(self, run: Run, state: Tensors) -> None:
        relaid: dict[str, Array] = {}
        for name in self._layouts.keys() & state.keys():
            for piece in self._layouts[name]:
                if piece.variable not in relaid:
                    shape = self._variables[piece.variable].shape
                    relaid[piece.variable] = np.zeros(shape, state[name].dtype)
                relaid[piece.variable][_held(piece)] = state[name][piece.start : piece.stop]
        stored = {**state, **relaid}
        for parts in self._messages(stored.__contains__):
            feed = {part.feed: stored[part.name][part.rows] for part in parts}
            run([part.write for part in parts], feed)

    def _messages(self, wanted: Callable[[str], bool]) -> Iterator[list[_Part]]:
        parts: list[_Part] = []
        size = 0
        for part in self._parts:
            if wanted(part.name):
                if parts and size + part.bytes > MESSAGE_BYTES:
                    yield parts
                    parts, size = [], 0
                parts.append(part)
                size += part.bytes
        yield parts

    def _add(self, op: Any, variable: Variable) -> None:
        ops, handle, is_ref = tf.raw_ops, op.outputs[0], op.type in REF_VARIABLES
        if is_ref:
            self._initialized[op.name], value = ops.IsVariableInitialized(ref=handle), handle
        else:
            self._initialized[op.name] = ops.VarIsInitializedOp(resource=handle)
            value = ops.ReadVariableOp(resource=handle, dtype=variable.dtype)
        if variable.bytes <= MESSAGE_BYTES:
            feed = ops.Placeholder(dtype=variable.dtype)
            if is_ref:
                write = ops.Assign(ref=handle, value=feed, validate_shape=False).op
            else:
                write = ops.AssignVariableOp(resource=handle, value=feed)
            self._parts.append(_Part(op.name, ..., variable.bytes, value, feed, write))
            return
        count = variable.shape[0]
        step = math.ceil(count * MESSAGE_BYTES / variable.bytes)
        assign = ops.StridedSliceAssign if is_ref else ops.ResourceStridedSliceAssign
        for start in range(0, count, step):
            rows, feed = (
                slice(start, min(start + step, count)),
                ops.Placeholder(dtype=variable.dtype),
            )
            with tf.compat.v1.colocate_with(op):
                read = value[rows]
                write = assign(ref=handle, begin=[start], end=[rows.stop], strides=[1], value=feed)
            write = write.op if is_ref else write
            self._parts.append(_Part(op.name, rows, MESSAGE_BYTES, read, feed, write))


def as_array(value: Any) -> Array:
    """A session gives a string scalar as bytes, whose trailing zeros NumPy would drop."""
    return np.asarray(value, object if isinstance(value, bytes) else None)


def _joined(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _held(piece: Piece) -> slice:
    return slice(piece.offset, piece.offset + piece.stop - piece.start)


def _text(node: Any, key: str) -> str:
    return str(node.attr[key].s.decode()) if key in node.attr else ""
