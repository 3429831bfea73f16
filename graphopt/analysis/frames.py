"""The loop frame that each tensor lives in, and the branches that decide whether it is computed."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from graphopt.errors import GraphError
from graphopt.graph import ops
from graphopt.graph.graph import Graph, analysis
from graphopt.graph.node import Node, Tensor
from graphopt.graph.order import is_back_edge, topological


class Loop(NamedTuple):
    name: bytes
    parallel_iterations: int


Frame = tuple[Loop, ...]  # outermost first


class Context(NamedTuple):
    """Two tensors with equal contexts are computed in the same iterations and branches."""

    frame: Frame = ()
    conditions: frozenset[tuple[Hashable, int]] = frozenset()  # (predicate, side taken)


TOP = Context()


class Frames:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._contexts: dict[Node, Context] = {}  # of all that are not at the top
        self._members: defaultdict[Frame, list[Node]] = defaultdict(list)
        if any(node.op in ops.CONTROL_FLOW for node in graph):
            for node in topological(graph):
                if (context := self._infer(node)) != TOP:
                    self._contexts[node] = context
                if node.op in ops.ENTER or node.op in ops.NEXT_ITERATION:
                    self._members[context.frame].append(node)

    def of(self, item: Node | Tensor) -> Context:
        """The context of a tensor, or of a node's outgoing control edges."""
        if isinstance(item, Node):
            return self._contexts.get(item, TOP)
        context = self._contexts.get(item.node, TOP)
        if item.node.op in ops.SWITCH:
            side = (self._predicate(item.node.inputs[1]), item.port)
            return Context(context.frame, context.conditions | {side})
        return context

    def prerequisites(self, node: Node) -> Iterator[Node]:
        """What must have run before the node can: an Exit waits for its whole loop.

        Merging nodes that are unordered by this relation cannot deadlock.
        """
        if node.op in ops.MERGE:
            yield from (source for source in node.sources() if not is_back_edge(source, node))
        else:
            yield from node.sources()
        if node.op in ops.EXIT:
            yield from self._members[self.of(node.inputs[0]).frame]

    def _infer(self, node: Node) -> Context:
        data = [self.of(t) for t in node.inputs if not is_back_edge(t.node, node)]
        incoming = {*data, *(self.of(control) for control in node.controls)} or {TOP}
        if len({context.frame for context in incoming}) > 1:
            raise GraphError(f"node {node.name!r} has inputs from different loop frames")
        frame = next(iter(incoming)).frame
        conditions = frozenset().union(*(context.conditions for context in incoming))
        if node.op in ops.ENTER:
            frame = (*frame, Loop(node.attr("frame_name").s, node.attr("parallel_iterations").i))
            if not node.attr("is_constant").b:
                conditions |= {((frame, "first iteration"), 1)}
        elif node.op in ops.EXIT:
            conditions = frozenset(c for c in conditions if not self._decided_in(frame, c[0]))
            frame = frame[:-1]
        elif node.op in ops.MERGE:
            conditions = self._merged(node, frame, data)
        elif node.op == "ControlTrigger":
            conditions = frozenset({(node, 1)})
        return Context(frame, conditions)

    def _merged(
        self, node: Node, frame: Frame, data: list[Context]
    ) -> frozenset[tuple[Hashable, int]]:
        if len(data) == 1:  # the head of a loop
            entry = data[0].conditions - {((frame, "first iteration"), 1)}
            return entry | {((frame, "any iteration"), 1)}
        if len(data) == 2:
            # Each side may add conditions that hold whenever the other's do; only exact
            # complements are trusted to cancel.
            only_first = data[0].conditions - data[1].conditions
            only_second = data[1].conditions - data[0].conditions
            if len(only_first) == 1 and {(p, 1 - side) for p, side in only_first} == only_second:
                return data[0].conditions & data[1].conditions
        return frozenset({(node, 1)})

    def _decided_in(self, frame: Frame, predicate: Hashable) -> bool:
        """Whether it is the loop's own condition, which every finished loop has passed."""
        if isinstance(predicate, Tensor):
            return predicate.node.op == "LoopCond" and self.of(predicate.node).frame == frame
        return predicate == (frame, "any iteration")

    def _predicate(self, tensor: Tensor) -> Tensor:
        while tensor.node.op == "Identity" and tensor not in self._graph.feeds:
            tensor = tensor.node.inputs[0]
        return tensor


frames = analysis(Frames)


@analysis
def run_order(graph: Graph) -> list[Node]:
    """Every node after its `Frames.prerequisites`."""
    if not any(node.op in ops.EXIT for node in graph):
        return topological(graph)
    prerequisites = frames(graph).prerequisites
    done: dict[Node, None] = {}
    seen: set[Node] = set()
    for start in topological(graph):
        stack = [(start, prerequisites(start))]
        seen.add(start)
        while stack:
            source = next((source for source in stack[-1][1] if source not in seen), None)
            if source is None:
                done[stack.pop()[0]] = None
            else:
                seen.add(source)
                stack.append((source, prerequisites(source)))
    return list(done)
