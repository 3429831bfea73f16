"""Lets lookups of sampled ids share a round with those of other ids.

Whatever follows those others then draws from the sampler too. No fetch can tell, as the same ones
need both. Any other tensor that would now draw loses its name, so that fetching it fails.
"""

from collections.abc import Iterable

import networkx as nx

from graphopt.analysis.dims import MEASURES
from graphopt.analysis.effects import Traces, effects, step_nodes
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor


def past_samplers(graph: Graph, traces: Traces) -> tuple[Traces, set[Node]]:
    """The last side effects other than draws, and the samplers that were passed to reach them."""
    pending, samplers = list(traces), set[Node]()
    for trace in pending:
        if isinstance(trace, Node) and ops.is_sampler(trace.op) and trace not in samplers:
            samplers.add(trace)
            sources: list[Tensor | Node] = [*trace.inputs, *trace.controls]
            pending += [earlier for source in sources for earlier in effects(graph).of(source)]
    return frozenset(pending) - samplers, samplers


def names_to_hide(graph: Graph, lookups: Iterable[Node], samplers: set[Node]) -> list[str] | None:
    """What would newly wait for a sampler, if the lookups did. None if one must keep its name."""
    # The results of a call, a loop or a branch may wait for only some of its inputs.
    plain = graph.dag.subgraph(node for node in graph if node.op not in ops.FUNCTIONAL)
    drawing = set.intersection(*(nx.descendants(plain, sampler) for sampler in samplers))
    affected = set().union(*nx.bfs_layers(graph.dag, list(lookups))) - drawing
    # Outside the step lie other uses of the model, and the sizes that a gradient did not need.
    is_own = all(node in step_nodes(graph) or node.op in MEASURES for node in affected)
    if is_own and affected.isdisjoint(graph.pinned):
        return sorted(node.name for node in affected)
    return None
