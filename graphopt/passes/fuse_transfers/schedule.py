"""Decides which transfers leave together, from the slack in an estimated schedule."""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping

from graphopt.analysis.costs import TRANSFER_US, compute_us, transfer_us
from graphopt.analysis.effects import initializers, step_nodes
from graphopt.analysis.frames import frames, run_order
from graphopt.analysis.shapes import shapes, variable_of
from graphopt.analysis.traffic import Crossing
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor

# How long past its deadline a tensor may wait for company: the estimates are no finer than this.
_PATIENCE_US = 5 * TRANSFER_US
_PATIENCE_SHARE = 0.1  # of the whole step

Event = Node | Crossing


class Schedule:
    """The step as events, each with the earliest and the latest time that it can start."""

    def __init__(self, graph: Graph, crossings: list[Crossing]) -> None:
        self._graph = graph
        known, step = shapes(graph), step_nodes(graph)
        self._bytes = {c: 0 if c.is_control else known.estimated_bytes(c.tensor) for c in crossings}
        leaving: defaultdict[Node, list[Crossing]] = defaultdict(list)
        for crossing in crossings:
            leaving[crossing.tensor.node].append(crossing)

        self._duration: dict[Event, float] = {}  # in an order in which the events can run
        self._next: defaultdict[Event, list[Event]] = defaultdict(list)
        prerequisites = frames(graph).prerequisites
        for node in run_order(graph):
            if node not in step:
                continue
            self._duration[node] = compute_us(node, known)
            for source in prerequisites(node):
                if source in step:
                    self._next[source].append(node)
            for crossing in leaving.get(node, ()):
                self._duration[crossing] = transfer_us(self._bytes[crossing])
                self._next[node].append(crossing)
                if node.op not in ops.NEXT_ITERATION:
                    self._next[crossing] += crossing.users

        self._earliest = dict.fromkeys(self._duration, 0.0)
        for event, duration in self._duration.items():
            end = self._earliest[event] + duration
            for later in self._next[event]:
                self._earliest[later] = max(self._earliest[later], end)
        self._length = max(self._earliest[e] + duration for e, duration in self._duration.items())
        self._latest: dict[Event, float] = {}
        for event, duration in reversed(self._duration.items()):
            due = min([self._latest[later] for later in self._next[event]], default=self._length)
            self._latest[event] = due - duration

    def may_be_overwritten(self, tensor: Tensor) -> bool:
        """Whether a ref variable's write can start before a reader elsewhere has answered.

        Its initializer does not count: no read that runs with it can rely on either value.
        """
        variable = variable_of(tensor)
        if variable is None or variable.op not in ops.REF_VARIABLES:
            return False
        answered = self._earliest[tensor.node] + 2 * TRANSFER_US
        writers = (user for user in self._graph.users(variable) if ops.has_effect(user.op))
        early = (writer for writer in writers if self._earliest.get(writer, answered) < answered)
        return any(writer not in initializers(self._graph) for writer in early)

    def groups(
        self, channels: Mapping[Crossing, Hashable], bucket_bytes: int
    ) -> Iterator[list[Crossing]]:
        """Plays the step, holding each transfer until its deadline and then sending with it all
        that are ready on its channel.

        A group leaves only once all its members exist, so no set of groups can form a cycle.
        """
        patience = _PATIENCE_US + _PATIENCE_SHARE * self._length
        waiting = dict.fromkeys(self._duration, 0)
        for event in self._duration:
            for later in self._next[event]:
                waiting[later] += 1
        position = {event: index for index, event in enumerate(self._duration)}
        start = dict.fromkeys(self._duration, 0.0)
        by_deadline: list[tuple[float, int, Crossing]] = []
        by_start: defaultdict[Hashable, list[tuple[float, int, Crossing]]] = defaultdict(list)

        def run(events: list[Event]) -> None:
            for event in events:
                end = start[event] + self._duration[event]
                for later in self._next[event]:
                    start[later] = max(start[later], end)
                    waiting[later] -= 1
                    if waiting[later]:
                        continue
                    if isinstance(later, Crossing) and later in channels:
                        index = position[later]
                        heapq.heappush(by_deadline, (self._latest[later], index, later))
                        heapq.heappush(by_start[channels[later]], (start[later], index, later))
                    else:
                        events.append(later)

        run([event for event, count in waiting.items() if not count])
        sent: set[Crossing] = set()
        delay = 0.0  # how far waiting has already pushed the end of the step
        while by_deadline:
            deadline, _, urgent = heapq.heappop(by_deadline)
            if urgent in sent:
                continue
            cutoff = max(deadline + delay, start[urgent]) + patience
            ready, group = by_start[channels[urgent]], []
            while ready and ready[0][0] <= cutoff:
                group.append(heapq.heappop(ready)[2])
            sent.update(group)
            for bucket in self._buckets(group, bucket_bytes):
                leaves = start[bucket[-1]]
                start.update(dict.fromkeys(bucket, leaves))
                delay = max(delay, leaves - min(self._latest[member] for member in bucket))
                yield sorted(bucket, key=position.__getitem__)
            run(list(group))

    def _buckets(self, group: list[Crossing], bucket_bytes: int) -> list[list[Crossing]]:
        buckets: list[list[Crossing]] = [[]]
        room = bucket_bytes
        for crossing in group:
            if self._bytes[crossing] > room:
                buckets.append([])
                room = bucket_bytes
            buckets[-1].append(crossing)
            room -= self._bytes[crossing]
        return buckets
