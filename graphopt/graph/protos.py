"""Small jobs on TensorFlow's protos, for code that has no Graph at hand."""

from collections.abc import Iterator
from typing import Any

Shape = tuple[int | None, ...] | None  # None where even the rank is unknown

TIE = b"loc:@"  # in `_class`, before the name of the node to be colocated with


def copy_of(proto: Any) -> Any:
    copy = type(proto)()
    copy.CopyFrom(proto)
    return copy


def node_name(reference: str) -> str:
    """The node in "^node", "node:0" or a function's "node:output:0"."""
    return reference.removeprefix("^").partition(":")[0]


def references(proto: Any) -> list[Any]:
    """The NameAttrLists by which a NodeDef names functions. Editing one edits the node."""
    return list(_references(proto.attr))


def _references(attrs: Any) -> Iterator[Any]:
    for key in sorted(attrs):
        value = attrs[key]
        if (kind := value.WhichOneof("value")) == "func":
            yield value.func
        elif kind == "list":
            yield from value.list.func


def shape_from_proto(proto: Any) -> Shape:
    return None if proto.unknown_rank else tuple(None if d.size < 0 else d.size for d in proto.dim)
