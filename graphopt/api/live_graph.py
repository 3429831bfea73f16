"""Adds a rewritten step to a graph that a session already runs, beside the original step."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from graphopt import tf_private
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.graph.order import ancestors, is_back_edge, topological
from graphopt.graph.protos import copy_of


class Overlay:
    """The nodes of `rewritten` as ops of the live graph.

    A node that differs from its original, and all that follow it, get new ops. The others are
    shared, so both steps use the same variables, queues, iterators and placeholders.
    """

    def __init__(self, live: Any, original: Any, rewritten: Any) -> None:
        self.graph, self._live = Graph(rewritten), live
        # A job that resumes from its own MetaGraph has the ops that were added last time.
        taken = {proto.name.partition("/")[0] for proto in original.node}
        scopes = (live.unique_name("graphopt_step") for _ in range(len(taken) + 1))
        self._scope = next(scope for scope in scopes if scope not in taken)
        self._added: dict[Node, Any] = {}
        protos = {proto.name: proto for proto in original.node}
        self._differing: dict[Node, None] = {}
        for node in topological(self.graph):
            # A loop is copied whole, since TensorFlow lets no new op into a frame of its own.
            differs = node.proto != protos.get(node.name) or node.op in ops.ENTER
            is_shared = node.name in protos and _holds_state_or_feed(node)
            if not is_shared and (differs or any(s in self._differing for s in node.sources())):
                self._differing[node] = None

    def add(self, nodes: Iterable[Node]) -> None:
        """Makes the ops that these nodes need."""
        needed = ancestors(nodes)
        new = [node for node in self._differing if node in needed and node not in self._added]
        functions = self.graph.library.used_by(node.proto for node in new)
        with tf_private.unfinalized(self._live), self._live.as_default():
            if functions:
                library = tf.compat.v1.GraphDef()
                library.library.function.extend(functions)
                tf.graph_util.import_graph_def(library, name="")
            for node in new:
                self._added[node] = self._new_op(node)
            for node in new:
                for index, tensor in enumerate(node.inputs):
                    if is_back_edge(tensor.node, node):
                        tf_private.set_input(self._added[node], index, self.tensor(tensor))

    def op(self, node: Node) -> Any:
        if node in self._differing:
            return self._added[node]
        return self._live.get_operation_by_name(node.name)

    def tensor(self, tensor: Tensor) -> Any:
        return self.op(tensor.node).outputs[tensor.port]

    def _new_op(self, node: Node) -> Any:
        proto = copy_of(node.proto)
        proto.name = self._name(node)
        del proto.input[:]
        if node.ties:
            proto.attr["_class"].list.s[:] = [f"loc:@{self._name(t)}".encode() for t in node.ties]
        if node.op in ops.ENTER:
            proto.attr["frame_name"].s = f"{self._scope}/".encode() + node.attr("frame_name").s
        # Until the loop's body exists, its way in stands in for its way back.
        forward = [tensor for tensor in node.inputs if not is_back_edge(tensor.node, node)]
        inputs = [forward[0] if is_back_edge(t.node, node) else t for t in node.inputs]
        return tf.Operation.from_node_def(
            proto,
            self._live,
            list(map(self.tensor, inputs)),
            None,
            list(map(self.op, node.controls)),
        )

    def _name(self, node: Node) -> str:
        return f"{self._scope}/{node.name}" if node in self._differing else node.name


def _holds_state_or_feed(node: Node) -> bool:
    if node.inputs or ops.is_pure(node.op) or node.op in ops.FUNCTIONAL:
        return False
    return not node.controls or node.has_handles or node.op in ops.PLACEHOLDERS
