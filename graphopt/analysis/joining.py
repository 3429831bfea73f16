"""Whether the work on several tensors may be done by one node, as in a pack or a fused lookup."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from graphopt.analysis.effects import Nodes, Traces, effects, union
from graphopt.analysis.frames import Context, frames
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor


class JoinKey(NamedTuple):
    """Whoever runs a joined node runs all of its members. Equal keys make that unnoticeable.

    They say nothing of cycles: the members must also not wait for one another.
    """

    context: Context
    needed_by: Nodes
    effects: Traces


def join_key(graph: Graph, sources: Sequence[Tensor | Node], needed_by: Nodes) -> JoinKey:
    """For work that waits for these tensors and control edges, and that these roots need."""
    contexts = [frames(graph).of(source) for source in sources]
    context = Context(contexts[0].frame, union(each.conditions for each in contexts))
    return JoinKey(context, needed_by, union(map(effects(graph).of, sources)))


def sums_in_any_order(dtype: Any) -> bool:
    """Whether a sum of this type may be regrouped. In 16 bits it overflows or stalls too soon."""
    return bool(not dtype.is_floating or dtype.size > 2)
