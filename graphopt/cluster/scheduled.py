"""Steps a `tf.function` through a ClusterCoordinator."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import tensorflow as tf

from graphopt import tf_private
from graphopt.analysis.shapes import shapes
from graphopt.cluster.stepper import Observation, Tensors
from graphopt.cluster.tasks import Task
from graphopt.cluster.traffic import transfers_in
from graphopt.cluster.variables import as_array
from graphopt.cluster.watchdog import Watchdog
from graphopt.graph.graph import Graph
from graphopt.pass_report import Transfer

_CHIEF = str(Task("chief", 0))


class ScheduledStepper:
    """Timed steps are scheduled. Verified ones go to the first worker, with an iterator of their
    own, because the coordinator gives no say in which worker and so which batch comes next."""

    def __init__(
        self,
        name: str,
        function: Any,
        dataset: Callable[[], Any] | None,
        coordinator: Any,
        watchdog: Watchdog,
    ) -> None:
        self._name, self.function, self._dataset = name, function, dataset
        self._coordinator, self._watchdog = coordinator, watchdog
        self._own = self._iterator(watchdog.client)
        self._per_worker = (
            (iter(coordinator.create_per_worker_dataset(dataset)),) if dataset else ()
        )
        with coordinator.strategy.scope():  # as `schedule` traces it
            self.trace = function.get_concrete_function(*self._own)
        names = {variable.handle.ref(): variable.name[:-2] for variable in self.trace.variables}
        # By position, since names can differ from one build to the next.
        self.variables = {
            str(index): (handle, tf.as_dtype(held.dtype))
            for index, handle in enumerate(self.trace.captured_inputs)
            if (held := tf_private.variable_behind(handle)) is not None
        }
        self.labels = [
            f"{names.get(handle.ref(), 'unnamed')} (#{key})"
            for key, (handle, _) in self.variables.items()
        ]
        count = watchdog.cluster.shape["worker"]
        self.workers: Sequence[Callable[[int], object]] = [self._schedule] * count
        self.first_step_s = 0.0

    def step(self, number: int) -> Tensors:
        def run() -> Tensors:
            with tf.device(str(self._watchdog.client)):
                results = tf.nest.flatten(self.trace(*self._own), expand_composites=True)
            return {
                f"result {index}": as_array(result.numpy())
                for index, result in enumerate(results)
                if tf.is_tensor(result) and result.dtype.is_numpy_compatible
            }

        start = time.perf_counter()
        results = self._call("a step of", run)
        self.first_step_s = self.first_step_s or time.perf_counter() - start
        return results

    def get_state(self) -> Tensors:
        def read() -> Tensors:
            return {
                label: as_array(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype).numpy())
                for label, (handle, dtype) in zip(self.labels, self.variables.values(), strict=True)
            }

        return self._call("reading the variables of", read)

    def set_state(self, state: Tensors) -> None:
        def write() -> Tensors:
            for label, (handle, dtype) in zip(self.labels, self.variables.values(), strict=True):
                tf.raw_ops.AssignVariableOp(resource=handle, value=tf.constant(state[label], dtype))
            return state

        self._call("writing the variables of", write)

    def observe(self, trace: bool) -> Observation:
        """TensorFlow shows the partitions of a call made here only, and no sizes."""
        run = partial(self.trace, *self._iterator(Task("chief", 0)))
        seen = self._watchdog.call(
            f"a step of the {self._name} function", partial(tf_private.partition_graphs_of, run)
        )
        found = [each for graphs in seen.function_graphs for each in _transfers(graphs)]
        worker = str(self._watchdog.client)

        def host(task: str) -> str:
            return worker if task == _CHIEF else task

        moved = (replace(t, source=host(t.source), destination=host(t.destination)) for t in found)
        return Observation(tuple(moved), None)

    def _schedule(self, number: int) -> object:
        return self._coordinator.schedule(self.function, self._per_worker).get()

    def _iterator(self, task: Task) -> tuple[Any, ...]:
        with tf.device(f"{task}/device:CPU:0"):
            return (iter(self._dataset()),) if self._dataset else ()

    def _call(self, what: str, work: Callable[[], Tensors]) -> Tensors:
        return self._watchdog.call(f"{what} the {self._name} function", work)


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
