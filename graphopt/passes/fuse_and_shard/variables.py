"""The new variables of a layout, and whole-table reads and writes expressed on them."""

import functools
from dataclasses import dataclass, field

import tensorflow as tf

from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.rewrite.builder import Builder


class Variable:
    """A new resource or ref variable, of the same kind as `like`."""

    def __init__(
        self, graph: Graph, name: str, device: Device, like: Node, shape: tuple[int, ...]
    ) -> None:
        self.build, self.shape = Builder(graph, name, device), shape
        self.is_resource = like.op == "VarHandleOp"
        self.dtype = tf.as_dtype(like.attr("dtype").type) if shape else tf.bool
        self.handle = self.build.node(
            "VarHandleOp" if self.is_resource else "VariableV2",
            dtype=self.dtype,
            shape=shape,
            container=like.attr("container").s,
        )
        graph.rename(self.handle, name)
        # Under its own name, it cannot alias the old table on a live task.
        self.handle.proto.attr["shared_name"].s = self.handle.name.encode()
        self.initializers: dict[Node, Node] = {}  # by the old variable whose rows they write

    def read(self, after: tuple[Node, ...] = ()) -> Tensor:
        if self.is_resource:
            return self.build("ReadVariableOp", self.handle.output(), dtype=self.dtype, after=after)
        return self.build("Identity", self.handle.output(), after=after)

    @functools.cached_property
    def value(self) -> Tensor:
        return self.read()

    def read_rows(self, rows: range, after: tuple[Node, ...]) -> Tensor:
        if len(rows) == self.shape[0]:
            return self.read(after)
        bounds = [self.build.constant(bound, tf.int64) for bound in (rows.start, rows.stop, 1)]
        indices, handle = self.build("Range", *bounds), self.handle.output()
        if self.is_resource:  # a plain read could copy the whole variable for each piece
            return self.build("ResourceGather", handle, indices, dtype=self.dtype, after=after)
        return self.build("GatherV2", handle, indices, 0, after=after)

    def write(self, value: Tensor | bool, after: tuple[Node, ...] = ()) -> Node:
        op = "AssignVariableOp" if self.is_resource else "Assign"
        return self.build.node(op, self.handle.output(), value, after=after)

    def write_rows(self, rows: range, value: Tensor, after: tuple[Node, ...]) -> Node:
        if len(rows) == self.shape[0]:
            return self.write(value, after)
        op = "ResourceStridedSliceAssign" if self.is_resource else "StridedSliceAssign"
        bounds = [self.build.constant([bound], tf.int64) for bound in (rows.start, rows.stop, 1)]
        return self.build.node(op, self.handle.output(), *bounds, value, after=(*after, self._made))

    def is_initialized(self, after: tuple[Node, ...] = ()) -> Tensor:
        op = "VarIsInitializedOp" if self.is_resource else "IsVariableInitialized"
        return self.build(op, self.handle.output(), after=after)

    @functools.cached_property
    def _made(self) -> Node:
        """Fills the variable with zeros unless it exists, so that a piece can be written alone."""
        build = self.build
        shape = build.constant(self.shape, tf.int64)
        missing, present = build.node("Switch", shape, self.is_initialized()).outputs
        filled = self.write(build("Fill", missing, build.constant(0, self.dtype)))
        return build.node("Merge", [build("Identity", missing, after=[filled]), present])


@dataclass
class Moved:
    """Where an old variable's rows are: (its rows, the new variable, the rows there)."""

    old: Node
    shape: tuple[int, ...]
    pieces: list[tuple[range, Variable, range]] = field(default_factory=list)
    # Where it shares a variable, that one's existence does not show that its rows were written.
    written: Variable | None = None

    def read(self, build: Builder, after: tuple[Node, ...]) -> Tensor:
        if self.written:  # fails, as the old variable would, if it was never written
            after = (self.written.build("LogicalNot", self.written.read(after)).node,)
        return build.concat([variable.read_rows(rows, after) for _, variable, rows in self.pieces])

    def write(self, build: Builder, value: Tensor, after: tuple[Node, ...]) -> list[Node]:
        checked = build("EnsureShape", value, shape=self.shape)
        sizes = build.constant([len(rows) for rows, _, _ in self.pieces], tf.int64)
        shares = build.split(checked, sizes, len(self.pieces))
        writes = [
            variable.write_rows(rows, share, after)
            for (_, variable, rows), share in zip(self.pieces, shares, strict=True)
        ]
        return [*writes, self.written.write(True, tuple(writes))] if self.written else writes

    def is_initialized(self, build: Builder, after: tuple[Node, ...]) -> Tensor:
        flags = [variable.is_initialized(after) for variable in self.variables]
        return build("All", build("Pack", flags), 0)

    @property
    def variables(self) -> list[Variable]:
        holders = [variable for _, variable, _ in self.pieces]
        return [*holders, self.written] if self.written else holders
