"""Which ops and attributes the TensorFlow that wrote a graph is sure to know."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from graphopt.graph import ops

HISTORY = Path(__file__).with_name("op_history.txt")
_OLDER_NAMES = {"AddV2": "Add"}


class Vocabulary:
    """What the last listed release up to the graph's producer had, and what the graph itself uses.

    A producer from before the first listed release counts as that release.
    """

    def __init__(self, graph_def: Any) -> None:
        producer = max(graph_def.versions.producer, _history()["NoOp"]["NoOp"])
        self._attrs = {
            op: {name for name in since if since[name] <= producer}
            for op, since in _history().items()
            if since[op] <= producer
        }
        for proto in _all_nodes(graph_def):
            self._attrs.setdefault(proto.op, set()).update(proto.attr)

    def too_new(self, protos: Iterable[Any]) -> str | None:
        """The first thing in these NodeDefs that `translate` could not make known."""
        for proto in protos:
            if ops.op_def(proto.op) and self._older_name(proto.op) not in self._attrs:
                return f"the op {proto.op}"
            for attr in self._newer_attrs(proto):
                if proto.attr[attr.name] != attr.default_value:
                    return f"the attribute {attr.name} of {proto.op}"
        return None

    def translate(self, graph_def: Any) -> None:
        """Gives ops their older names, and takes out newer attributes that have their default."""
        for proto in _all_nodes(graph_def):
            proto.op = self._older_name(proto.op)
            for attr in self._newer_attrs(proto):
                if proto.attr[attr.name] == attr.default_value:
                    del proto.attr[attr.name]

    def _older_name(self, op: str) -> str:
        return op if op in self._attrs else _OLDER_NAMES.get(op, op)

    def _newer_attrs(self, proto: Any) -> list[Any]:
        known = self._attrs.get(proto.op, ())
        return [a for a in _optional(proto.op) if a.name not in known and a.name in proto.attr]


@functools.cache
def _optional(op: str) -> list[Any]:
    """Only an attribute with a default can be younger than its op."""
    definition = ops.op_def(op)
    return [a for a in definition.attr if a.HasField("default_value")] if definition else []


@functools.cache
def _history() -> dict[str, dict[str, int]]:
    """By op: the graph version since which it, and each of its attributes, is known."""
    lines = (line for line in HISTORY.read_text().splitlines() if not line.startswith("#"))
    rows = ([word.split("=") for word in line.split()] for line in lines)
    return {row[0][0]: {name: int(version) for name, version in row} for row in rows}


def _all_nodes(graph_def: Any) -> Iterator[Any]:
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def
