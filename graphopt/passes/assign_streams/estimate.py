"""Estimates how long a step's GPU work takes under a plan. Streams are assumed to overlap fully."""

import heapq
from collections.abc import Hashable, Sequence
from typing import Any

from graphopt.analysis.effects import step_nodes
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node
from graphopt.graph.order import is_back_edge, topological
from graphopt.passes.assign_streams.costs import COPY_US, Costs
from graphopt.passes.assign_streams.units import Plan, Slot, Units


class Tasks:
    """A DAG whose vertices are numbered in topological order."""

    def __init__(self, cost: list[float]) -> None:
        self.cost = cost
        self.before: list[dict[int, float]] = [{} for _ in cost]  # with the cost of a copy
        self.after: list[dict[int, float]] = [{} for _ in cost]

    def __len__(self) -> int:
        return len(self.cost)

    def link(self, source: int, user: int, copy: float) -> None:
        if source != user:
            copy = max(copy, self.after[source].get(user, 0.0))
            self.after[source][user] = self.before[user][source] = copy

    def paths_to_end(self) -> list[float]:
        """The cost of the longest path from each vertex on, without copies."""
        rest = [0.0] * len(self)
        for task in reversed(range(len(self))):
            rest[task] = self.cost[task] + max((rest[user] for user in self.after[task]), default=0)
        return rest

    def makespan(self, streams: Sequence[Hashable]) -> float:
        """Each stream runs its tasks as they become ready. A task with none takes no time."""
        waiting = [len(sources) for sources in self.before]
        ready = [0.0] * len(self)
        queue = [(0.0, task) for task, count in enumerate(waiting) if not count]
        free: dict[Hashable, float] = {}
        while queue:
            end, task = heapq.heappop(queue)
            stream = streams[task]
            if self.cost[task]:
                end = free[stream] = max(end, free.get(stream, 0.0)) + self.cost[task]
            for user, copy in self.after[task].items():
                arrival = end if streams[user] == stream else end + copy
                ready[user] = max(ready[user], arrival)
                waiting[user] -= 1
                if not waiting[user]:
                    heapq.heappush(queue, (ready[user], user))
        return max(free.values(), default=0.0)


class Step:
    """The step as tasks. Work off the GPUs only orders them, and a loop's body counts once."""

    def __init__(self, graph: Graph, units: Units, costs: Costs) -> None:
        needed = step_nodes(graph)
        self.order = [node for node in topological(graph) if node in needed]
        self.units = [units.of.get(node) for node in self.order]
        self.cost = {node: costs.of(node) if node in units.of else 0.0 for node in self.order}
        self.tasks = Tasks(list(self.cost.values()))
        number = {node: task for task, node in enumerate(self.order)}

        def is_copied(source: Node, user: Node) -> bool:
            return source in units.of and user in units.of and source.op != "Const"

        for task, node in enumerate(self.order):
            for tensor in node.inputs:
                if not is_back_edge(tensor.node, node):
                    copy = costs.copy(tensor) if is_copied(tensor.node, node) else 0.0
                    self.tasks.link(number[tensor.node], task, copy)
            for control in node.controls:
                if not is_back_edge(control, node):
                    self.tasks.link(number[control], task, COPY_US * is_copied(control, node))

    def makespan(self, plan: Plan) -> float:
        return self.tasks.makespan(self._slots(plan))

    def figures(self, plan: Plan, streams: int) -> dict[str, Any]:
        slots = self._slots(plan)
        gpus = dict.fromkeys(slot.gpu for slot in slots if slot)
        loads = {gpu: [0.0] * streams for gpu in gpus}
        crossing = 0
        for task, slot in enumerate(slots):
            if slot:
                loads[slot.gpu][slot.stream] += self.tasks.cost[task]
                users = {slots[user] for user, copy in self.tasks.after[task].items() if copy}
                crossing += sum(user.gpu == slot.gpu for user in users - {slot} if user)
        return {
            "estimated_load_us": {
                str(gpu): [round(load, 1) for load in each] for gpu, each in loads.items()
            },
            "cross_stream_edges": crossing,
            "estimated_makespan_us": round(self.tasks.makespan(slots), 1),
            "one_stream_makespan_us": round(self.makespan({}), 1),
            "critical_path_us": round(max(self.tasks.paths_to_end(), default=0.0), 1),
        }

    def _slots(self, plan: Plan) -> list[Slot | None]:
        return [plan.get(unit, unit.first_stream) if unit else None for unit in self.units]
