"""Steps a `tf.function` through a ClusterCoordinator."""

from dataclasses import replace
from functools import partial
from typing import Any

import tensorflow as tf

from graphopt import tf_private
from graphopt.analysis.shapes import shapes
from graphopt.cluster.stepper import Observation
from graphopt.cluster.tasks import Task
from graphopt.cluster.traced import TracedStepper
from graphopt.cluster.traffic import transfers_in
from graphopt.cluster.watchdog import Watchdog
from graphopt.graph.graph import Graph
from graphopt.pass_report import Transfer

_CHIEF = str(Task("chief", 0))


class ScheduledStepper(TracedStepper):
    """Timed steps are scheduled. Verified ones go to the first worker, with an iterator of their
    own, because the coordinator gives no say in which worker and so which batch comes next."""

    def __init__(
        self, name: str, function: Any, dataset: Any, coordinator: Any, watchdog: Watchdog
    ) -> None:
        self._dataset, self._coordinator = dataset, coordinator
        own = self._iterator(watchdog.client)
        self._per_worker = (
            () if dataset is None else (iter(coordinator.create_per_worker_dataset(dataset)),)
        )
        with coordinator.strategy.scope():  # as `schedule` traces it
            trace = function.get_concrete_function(*own)
        super().__init__(name, function, trace, own, watchdog, watchdog.client)
        self.workers = [self._schedule] * watchdog.cluster.shape["worker"]

    def observe(self, trace: bool) -> Observation:
        """TensorFlow shows the partitions of a call made here only, and no sizes."""
        run = partial(self.trace, *self._iterator(Task("chief", 0)))
        seen = self._call("a step of", partial(tf_private.partition_graphs_of, run))
        found = [each for graphs in seen.function_graphs for each in _transfers(graphs)]
        worker = str(self._worker)

        def host(task: str) -> str:
            return worker if task == _CHIEF else task

        moved = (replace(t, source=host(t.source), destination=host(t.destination)) for t in found)
        return Observation(tuple(moved), None)

    def _schedule(self, number: int) -> object:
        return self._coordinator.schedule(self.function, self._per_worker).get()

    def _iterator(self, task: Task) -> tuple[Any, ...]:
        if self._dataset is None:
            return ()
        with tf.device(f"{task}/device:CPU:0"):
            return (iter(self._dataset() if callable(self._dataset) else self._dataset),)


def _transfers(graphs: Any) -> list[Transfer]:
    """Those of one function that ran, with their bytes estimated from static shapes."""
    found = transfers_in(tf.compat.v1.RunMetadata(partition_graphs=graphs.partition_graphs))
    if not found:
        return []
    graph = Graph(graphs.post_optimization_graph)

    def size(name: str) -> int:
        known = graph.find(name.partition(":")[0])
        return shapes(graph).estimated_bytes(graph.tensor(name)) if known else 0

    return [replace(transfer, bytes=size(transfer.tensor)) for transfer in found]
