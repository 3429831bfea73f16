"""A graph's functions by name, and which of them may be rewritten."""

import hashlib
from collections.abc import Iterable
from typing import Any

from graphopt.graph.node import Node
from graphopt.graph.ops import CALLS, LOOPS, is_lowered, op_def
from graphopt.graph.protos import references

MAX_DEPTH = 64  # of functions within functions
DATASET_LOOP = "ReduceDataset"  # what `for batch in dataset` becomes

_XLA_MARKS = ("_XlaMustCompile", "_XlaCompile", "_tpu_replicate")
_KEEP_MARKS = ("_noinline", "_implements", "api_implements")


class Library(dict[str, Any]):
    """FunctionDefs by name."""

    def __init__(self, functions: Iterable[Any] = (), producer: int | None = None) -> None:
        super().__init__((function.signature.name, function) for function in functions)
        self.producer = producer  # the version of the graph that holds them, if it is a file's

    def add(self, function: Any) -> str:
        """Names a rewritten function after its contents, so that no two versions share a name."""
        digest = hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()
        function.signature.name += f"_graphopt_{digest[:12]}"
        self[function.signature.name] = function
        return str(function.signature.name)

    def used_by(self, node_defs: Iterable[Any]) -> list[Any]:
        """The functions that the nodes need, directly or through others."""
        found: dict[str, Any] = {}
        pending = [node_defs]
        while pending:
            for proto in pending.pop():
                for name in (proto.op, *(called.name for called in references(proto))):
                    if name in self and name not in found:
                        found[name] = self[name]
                        pending.append(self[name].node_def)
        return [found[name] for name in sorted(found)]

    def unknown_op_in(self, call: Any) -> str | None:
        kinds = (proto.op for function in self.used_by([call]) for proto in function.node_def)
        return next((op for op in kinds if op not in self and op_def(op) is None), None)

    def why_whole(self, node: Node) -> str | None:
        """Why the functions of a call, a loop or a branch must stay as they are, if they must."""
        if node.op == DATASET_LOOP:
            return "tf.data runs the body of a loop over a dataset; loop over iter(dataset) instead"
        called = references(node.proto)
        if any(each.name not in self or each.attr for each in called):
            return "its function is not spelled out in the graph"
        marks = [node.proto.attr, *(self[each.name].attr for each in called)]
        if any(_is_set(attrs, _XLA_MARKS) for attrs in marks):
            return "it is compiled by XLA"
        if any(_is_set(attrs, _KEEP_MARKS) for attrs in marks):
            return "its function is marked to be kept as one unit"
        if unknown := self.unknown_op_in(node.proto):
            return f"its function has an op that this TensorFlow does not know, {unknown}"
        if node.op in CALLS:
            return "it has an executor of its own" if node.attr("executor_type").s else None
        if node.op in LOOPS and not self._fits_loop(node):
            return "its functions do not fit it"
        if not is_lowered(node.proto):
            return "TensorFlow runs all of it on one device"
        return None

    def _fits_loop(self, loop: Node) -> bool:
        body, cond = (self[loop.attr(key).func.name].signature for key in ("body", "cond"))
        lists = body.input_arg, body.output_arg, cond.input_arg
        return all(len(args) == len(loop.inputs) for args in lists)


def identities(function: Any) -> list[Any]:
    return [proto for proto in function.node_def if proto.op == "Identity" and proto.input]


def passed_through(body: Any) -> set[int]:
    """The positions at which a loop's body returns its own argument."""
    copies = {f"{n.name}:output:0": n.input[0] for n in identities(body)}
    kept = set()
    pairs = zip(body.signature.input_arg, body.signature.output_arg, strict=False)
    for position, (argument, result) in enumerate(pairs):
        source = body.ret.get(result.name)
        for _ in range(len(copies)):
            if source not in copies:
                break
            source = copies[source]
        if source == argument.name:
            kept.add(position)
    return kept


def _is_set(attrs: Any, keys: Iterable[str]) -> bool:
    return any(
        key in attrs and (attrs[key].b or attrs[key].WhichOneof("value") != "b") for key in keys
    )
