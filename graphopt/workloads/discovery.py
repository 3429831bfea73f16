"""Finds what a graph file does not say: which ops are a step, and which initialise it."""

import difflib
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from graphopt.errors import GraphError, WorkloadError
from graphopt.graph import opaque
from graphopt.graph.ops import VARIABLES, has_effect

RESTORE_OPS = {"Restore", "RestoreSlice", "RestoreV2"}
_ASSIGN = re.compile(r"Assign(VariableOp)?")
_SET_UP = re.compile(r"InitializeTable\w*|LookupTableImport(V2)?|MakeIterator")
# Optimizers' own kernels first; only without them is any subtraction taken for an update.
_UPDATES = (
    re.compile(r"(Resource)?(Sparse)?Apply\w+"),
    re.compile(r"AssignSub(VariableOp)?|(Resource)?Scatter(Nd)?(Add|Sub)"),
)
_MOST_LISTED = 8


def listing(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def imported(graph_def: Any, path: Path) -> Any:
    """The tf.Graph of a GraphDef that was read from `path`."""
    graph = tf.Graph()
    copy = opaque.importable(graph_def)
    try:
        for device in {node.device for node in graph_def.node}:
            tf.DeviceSpec.from_string(device)
        with graph.as_default():
            tf.graph_util.import_graph_def(copy, name="")
    except (ValueError, TypeError, KeyError, tf.errors.OpError) as error:
        cause = getattr(error, "message", str(error)).strip().partition("\n")[0]
        raise GraphError(f"{path} is truncated or damaged: {cause[:300]}") from error
    return graph


def unknown_op(op: Any) -> str | None:
    """The op that this one stands in for, where TensorFlow does not know the file's own."""
    attrs = op.node_def.attr if op.type == "PyFunc" else {}
    return str(attrs[opaque.MARK].s.decode()) if opaque.MARK in attrs else None


def element(graph: Any, name: str, setting: str, other_names: Sequence[str] = ()) -> Any:
    """The op or tensor that the user named in `setting`."""
    try:
        return graph.as_graph_element(name)
    except (KeyError, ValueError) as error:
        names = [*other_names, *(op.name for op in graph.get_operations())]
        close = difflib.get_close_matches(name.partition(":")[0], names)
        hint = f"; did you mean {listing(close)}?" if close else ""
        raise GraphError(f"{setting}: the graph has no op or tensor {name!r}{hint}") from error


def _reach(start: Iterable[Any], neighbours: Callable[[Any], Iterable[Any]]) -> list[Any]:
    found = list(dict.fromkeys(start))
    seen = set(found)
    for op in found:
        for other in neighbours(op):
            if other not in seen:
                seen.add(other)
                found.append(other)
    return found


def needed_by(elements: Iterable[Any], fed: Collection[str] = ()) -> list[Any]:
    """The ops that run for these ops and tensors, when the tensors named in `fed` are given."""
    return _reach(
        (getattr(item, "op", item) for item in elements if item.name not in fed),
        lambda op: [*(t.op for t in op.inputs if t.name not in fed), *op.control_inputs],
    )


def _users(graph: Any) -> dict[Any, list[Any]]:
    users: dict[Any, list[Any]] = {op: [] for op in graph.get_operations()}
    for op in users:
        for source in (*(tensor.op for tensor in op.inputs), *op.control_inputs):
            users[source].append(op)
    return users


def find_fetches(graph: Any, proto: Any) -> list[str]:
    """The train op, or the outputs of the only signature of a graph that does not train."""
    named = _collection(proto, "train_op")
    if len(set(named)) == 1:
        return named[:1]
    users = _users(graph)
    for pattern in _UPDATES:
        updates = [op for op in users if pattern.fullmatch(op.type)]
        last = _last_after(updates, users, named)
        if len(last) == 1:
            return last
        if last:
            raise WorkloadError(
                f"several ops could be the train op; set workload.fetches from: {listing(last)}"
            )
    signatures = list(getattr(proto, "signature_def", {}).values())
    if len(signatures) == 1 and (outputs := signatures[0].outputs):
        return sorted({output.name for output in outputs.values()})
    ends = [op.outputs[0].name for op in users if op.inputs and op.outputs and not users[op]]
    raise WorkloadError(
        "the graph has no train op; set workload.fetches"
        + (f", perhaps from: {listing(ends)}" if ends else "")
    )


def _last_after(updates: list[Any], users: dict[Any, list[Any]], named: list[str]) -> list[str]:
    """The ops that run the most of the updates and of what follows them.

    Others end a branch too, such as the read that follows each assignment to a resource variable.
    """
    after = set(_reach(updates, users.__getitem__))
    runs: dict[Any, int] = {}  # a bit for each op with an effect
    for number, op in enumerate(op for op in users if op in after):  # each after its inputs
        runs[op] = has_effect(op.type) << number
        for source in (*(tensor.op for tensor in op.inputs), *op.control_inputs):
            runs[op] |= runs.get(source, 0)
    ends = {runs[op] for op in runs if not users[op]}
    best: dict[int, list[Any]] = {}
    for end in sorted(ends, key=int.bit_count, reverse=True):
        if not any(end & other == end for other in best):
            best[end] = []
    for op, effects in runs.items():
        best.get(effects, []).append(op)

    def preference(op: Any) -> tuple[bool, bool, bool]:
        return op.name not in named, op.type == "ReadVariableOp", bool(users[op])

    chosen = {min(equal, key=preference) for equal in best.values()}
    return [op.name for op in runs if op in chosen]


def _collection(proto: Any, key: str) -> list[str]:
    collections = getattr(proto, "collection_def", {})
    return list(collections[key].node_list.value) if key in collections else []


def find_initialisers(graph: Any, needed: Sequence[Any]) -> dict[Any, Any]:
    """The op that gives each variable, and each needed table or iterator, its first value."""
    users = _users(graph)
    restoring = set(_reach((op for op in users if op.type in RESTORE_OPS), users.__getitem__))
    step = set(needed)
    found = {}
    for holder in users:
        is_variable = holder.type in VARIABLES
        if not is_variable and holder not in step:
            continue
        candidates = [
            op
            for op in users[holder]
            if (_ASSIGN if is_variable else _SET_UP).fullmatch(op.type)
            and op.inputs[op.type == "MakeIterator"].op is holder
            and op not in restoring
            and op not in step
        ]
        candidates = [op for op in candidates if op.name == f"{holder.name}/Assign"] or candidates
        if len(candidates) == 1:
            found[holder] = candidates[0]
        elif candidates and holder in step:
            raise WorkloadError(
                f"several ops could initialise {holder.name}; set workload.init, with one of: "
                + listing(op.name for op in candidates)
            )
    return found


def grouped(graph: Any, initialisers: Sequence[Any]) -> list[str]:
    """Names that run just these ops: the graph's own groups (such as `init`) where it has them."""
    left = dict.fromkeys(initialisers)
    runs = {op: frozenset({op}) for op in left}  # for ops that run nothing but initialisers
    for op in graph.get_operations():  # each comes after its inputs
        if op.type == "NoOp" and all(source in runs for source in op.control_inputs):
            runs[op] = frozenset().union(*(runs[source] for source in op.control_inputs))
    groups = {op.name: members for op, members in runs.items() if members and op not in left}
    names = []
    for name in sorted(groups, key=lambda name: (-len(groups[name]), len(name))):
        if groups[name] <= left.keys():
            names.append(name)
            left = {op: None for op in left if op not in groups[name]}
    return names + [op.name for op in left]
