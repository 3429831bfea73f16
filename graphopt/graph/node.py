"""Nodes and their outputs. Both compare by identity, so they outlive a change of name."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from graphopt.errors import GraphError
from graphopt.graph import ops

_REF_OFFSET = 100  # between a DataType and its ref type


class Node:
    """A NodeDef whose references to other nodes are resolved. Change it through its Graph."""

    __slots__ = ("_dtypes", "controls", "edited", "inputs", "name", "op", "proto", "ties")

    def __init__(self, proto: Any) -> None:
        self.proto = proto
        self.name: str = proto.name
        self.op: str = proto.op
        self.inputs: tuple[Tensor, ...] = ()
        self.controls: tuple[Node, ...] = ()
        self.ties: tuple[Node, ...] = ()  # the nodes it is colocated with through `_class`
        self.edited = False  # whether the proto's references are out of date
        self._dtypes: tuple[int, ...] | None = None

    def __repr__(self) -> str:
        return f"<{self.op} {self.name}>"

    def output(self, port: int = 0) -> Tensor:
        return Tensor(self, port)

    @property
    def outputs(self) -> list[Tensor]:
        return [Tensor(self, port) for port in range(len(self.dtypes))]

    def attr(self, name: str) -> Any:
        """The AttrValue, the op's default for it, or None."""
        attrs = self.proto.attr
        return attrs[name] if name in attrs else ops.attr_default(self.op, name)

    def sources(self) -> Iterator[Node]:
        """The nodes it waits for, by data or control."""
        for tensor in self.inputs:
            yield tensor.node
        yield from self.controls

    def handles(self) -> list[Tensor]:
        """The resources and refs that it works on in place, and so runs beside."""
        found = [tensor for tensor in self.inputs if tensor.is_handle]
        # Other arguments get a ref's value. An unknown op may write to any ref that it takes.
        if any(tensor.is_ref for tensor in found) and (args := input_args(self.op)):
            refs = [t for t, arg in zip(self.inputs, args, strict=False) if arg.is_ref]
            return [tensor for tensor in found if tensor in refs or not tensor.is_ref]
        return found

    @property
    def has_handles(self) -> bool:
        """Whether any output is a resource or a ref."""
        return _any_handle(self.dtypes)

    @property
    def dtypes(self) -> tuple[int, ...]:
        """The DataType number of each output."""
        if self._dtypes is None:
            self.resolve_dtypes(_output_args(self.op))
        assert self._dtypes is not None
        return self._dtypes

    def resolve_dtypes(self, args: tuple[Arg, ...]) -> None:
        dtypes: list[int] = []
        for arg in args:
            if arg.list_attr:
                dtypes += self._required(arg.list_attr).list.type
                continue
            dtype = self._required(arg.type_attr).type if arg.type_attr else arg.type
            count = self._required(arg.number_attr).i if arg.number_attr else 1
            dtypes += [dtype + _REF_OFFSET * arg.is_ref] * count
        self._dtypes = tuple(dtypes)

    def assume_dtypes(self, dtypes: tuple[int, ...]) -> None:
        """For an op that this TensorFlow does not know."""
        self._dtypes = dtypes

    def _required(self, name: str) -> Any:
        value = self.attr(name)
        if value is None:
            raise GraphError(f"node {self.name!r} ({self.op}) lacks its attribute {name!r}")
        return value


class Tensor(NamedTuple):
    node: Node
    port: int

    @property
    def name(self) -> str:
        return f"{self.node.name}:{self.port}"

    @property
    def dtype(self) -> Any:
        """The tf.DType of the value, which is never a ref type."""
        return _dtype(self.node.dtypes[self.port] % _REF_OFFSET)

    @property
    def is_ref(self) -> bool:
        return self.node.dtypes[self.port] > _REF_OFFSET

    @property
    def is_handle(self) -> bool:
        """A ref or a resource."""
        return _is_handle(self.node.dtypes[self.port])


class Arg(NamedTuple):
    """An OpDef's argument in plain Python, which is far quicker to read than the proto."""

    name: str
    type: int
    type_attr: str
    number_attr: str
    list_attr: str
    is_ref: bool

    @classmethod
    def all_of(cls, args: Any) -> tuple[Arg, ...]:
        return tuple(
            cls(a.name, a.type, a.type_attr, a.number_attr, a.type_list_attr, a.is_ref)
            for a in args
        )


_RESOURCE = tf.resource.as_datatype_enum


@functools.cache
def _dtype(number: int) -> Any:
    try:
        return tf.as_dtype(number)
    except TypeError:
        raise GraphError("a node lacks the type of its output") from None


@functools.cache
def _output_args(op: str) -> tuple[Arg, ...]:
    return Arg.all_of(ops.op_def(op).output_arg)


@functools.cache
def input_args(op: str) -> tuple[Arg, ...]:
    known = ops.op_def(op)
    return Arg.all_of(known.input_arg) if known else ()


@functools.lru_cache(4096)
def _any_handle(dtypes: tuple[int, ...]) -> bool:
    return any(map(_is_handle, dtypes))


def _is_handle(dtype: int) -> bool:
    return bool(dtype > _REF_OFFSET or dtype == _RESOURCE)
