"""Turns workers that disagree into an error, before any of them uses what it received.

Up to the first message that a plan changes, it runs what stock TensorFlow runs. That message takes
the instance key that stock would use there, and is signed twice. TensorFlow refuses a collective
whose shapes differ, so its rank is one that tf.distribute never sends. And it carries the plan's
fingerprint, for plans whose shapes happen to agree.
"""

import functools
import hashlib
import importlib.metadata
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graphopt.analysis.collectives import DATA, INSTANCE_KEY
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.rewrite.builder import Builder

SIGNED_SUM, SIGNED_SIZES = (1, 1, -1), (1, 1, 1, -1)  # the shapes on the wire

# TensorFlow's error quotes the name of the node.
ADVICE = "if_shapes_mismatch_workers_differ_in_graphopt_version_or_settings"
MISMATCH = (
    "graphopt: the workers planned different collectives for this step. Give all of them the same "
    "step, the same version of graphopt and the same settings of passes.fuse_collectives"
)


def fingerprint(plan: object) -> NDArray[np.int32]:
    digest = hashlib.sha256(repr((_version(), plan)).encode()).digest()
    return np.frombuffer(digest[:8], "<i4")


@functools.cache
def _version() -> str:
    return importlib.metadata.version("graphopt")


@dataclass
class Link:
    """Builds one message of one replica, with the group and options of the collective `like`."""

    like: Node
    device: Builder
    host: Builder  # for sizes and ids, which kernels want in host memory

    @classmethod
    def beside(cls, graph: Graph, like: Node) -> Link:
        scope, device = graph.fresh_scope("graphopt/collectives"), Device.parse(like.proto.device)
        build = Builder(graph, scope, device)
        host = build if device.type == "CPU" else Builder(graph, scope, device.cpu)
        return cls(like, build, host)

    def send(self, data: Tensor, after: Iterable[Node], key: Tensor | None = None) -> Node:
        inputs = list(self.like.inputs)
        inputs[DATA], inputs[INSTANCE_KEY] = data, key or inputs[INSTANCE_KEY]
        node = self.device.copy(self.like, inputs, after)
        node.proto.attr["T"].type = data.dtype.as_datatype_enum
        return node

    def send_signed(self, data: Tensor, shape: tuple[int, ...], after: Iterable[Node]) -> Tensor:
        node = self.send(self.device("Reshape", data, shape), after)
        self.device.graph.rename(node, f"{self.device.scope}/{ADVICE}")
        return node.output()

    def require_equal(self, received: Tensor, expected: NDArray[np.generic]) -> Node:
        same = self.host("Reshape", self.host("Equal", received, expected), [-1])
        return self.host.node("Assert", self.host("All", same, 0), [MISMATCH])
