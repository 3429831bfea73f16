"""What updates a variable, what else touches it, and whether by row or whole."""

import re
from collections import defaultdict
from collections.abc import Hashable

import tensorflow as tf

from graphopt.analysis.effects import initializers, step_nodes
from graphopt.analysis.shapes import controls_of, storage_of, variable_of
from graphopt.graph import ops
from graphopt.graph.graph import Graph, analysis
from graphopt.graph.node import Node, Tensor

READ, ASSIGN = "ReadVariableOp", "AssignVariableOp"
# The sign with which each adds its last input to its variable.
DENSE_ADDS = {"AssignAddVariableOp": 1, "AssignSubVariableOp": -1}
SPARSE_ADDS = {"ResourceScatterAdd": 1, "ResourceScatterSub": -1}

_BY_ROW = re.compile(r"Resource(Gather|Scatter|SparseApply).*")
_WHOLE = re.compile(r"(Read|Assign(Add|Sub)?)VariableOp|ResourceApply.*")


def is_by_row(node: Node) -> bool:
    return bool(_BY_ROW.fullmatch(node.op))


def is_whole(node: Node) -> bool:
    return bool(_WHOLE.fullmatch(node.op))


def may_write(node: Node) -> bool:
    """Of an op that takes a variable. A call, a loop or a branch counts, whatever is in it."""
    return ops.has_effect(node.op)


class Accesses:
    """The ops of the step that take each resource."""

    def __init__(self, graph: Graph) -> None:
        self.by_storage: defaultdict[Hashable, list[Node]] = defaultdict(list)
        step = step_nodes(graph)
        for node in graph:
            if node in step:
                for tensor in node.inputs:
                    if tensor.is_handle and tensor.dtype == tf.resource:
                        self.by_storage[storage_of(tensor)].append(node)

    def of(self, handle: Tensor) -> list[Node]:
        return self.by_storage.get(storage_of(handle), [])

    def writes(self, handle: Tensor) -> list[Node]:
        return [node for node in self.of(handle) if may_write(node)]


accesses = analysis(Accesses)


def shares_written_buffer(graph: Graph, tensor: Tensor) -> bool:
    """Whether it is the buffer of a ref variable that the step writes.

    A user on the variable's device sees the writes so far. One elsewhere gets an early copy.
    """
    while tensor.node.op in ops.VIEWS:
        tensor = tensor.node.inputs[0]
    variable = variable_of(tensor)
    if variable is None or variable.op not in ops.REF_VARIABLES:
        return False
    step = step_nodes(graph)
    writes = (user for user in graph.users(variable) if user in step and may_write(user))
    return any(write.op != "Assign" or write not in initializers(graph) for write in writes)


def takes(node: Node, handle: Tensor) -> bool:
    """Whether the node works on that variable."""
    return any(storage_of(own) == storage_of(handle) for own in node.handles())


def last_write(node: Node) -> Node | None:
    """The one write to its variable that a read or a write is told to wait for."""
    writes = _awaited_writes(node)
    earlier = {each for write in writes for each in _awaited_writes(write)}
    latest = [write for write in writes if write not in earlier]
    return latest[0] if len(latest) == 1 else None


def _awaited_writes(node: Node) -> list[Node]:
    awaited = dict.fromkeys(controls_of(node))
    for control in list(awaited):
        if control.op in (READ, "NoOp"):  # which is what `variable.assign` and `tf.group` return
            awaited.update(dict.fromkeys(control.controls))
    return [each for each in awaited if may_write(each) and takes(each, node.inputs[0])]
