"""Copies a subgraph to another device, or onto other inputs."""

from collections.abc import Iterable, Mapping
from graphlib import TopologicalSorter

from graphopt.graph.node import Node, Tensor
from graphopt.rewrite.builder import Builder


def copy_subgraph(
    build: Builder,
    nodes: Iterable[Node],
    changes: Mapping[Tensor, Tensor] = {},
    by_input: Mapping[tuple[Node, int], Tensor] = {},
) -> dict[Node, Node]:
    """Each node's copy. Edges between the nodes are copied, and those from outside are kept.

    `changes` replaces a tensor wherever it is taken, and `by_input` one input of one node.
    """
    inside = dict.fromkeys(nodes)
    sources = {node: [source for source in node.sources() if source in inside] for node in inside}
    copies: dict[Node, Node] = {}

    def copied(tensor: Tensor) -> Tensor:
        return changes.get(tensor) or copies.get(tensor.node, tensor.node).output(tensor.port)

    for node in TopologicalSorter(sources).static_order():
        inputs = [by_input.get((node, i)) or copied(t) for i, t in enumerate(node.inputs)]
        copies[node] = build.copy(node, inputs, [copies.get(c, c) for c in node.controls])
    return copies
