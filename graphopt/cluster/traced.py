"""Steps a traced `tf.function`, and reads and writes the variables that it uses."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import tensorflow as tf

from graphopt import tf_private
from graphopt.cluster.stepper import Observation, Supervisor, Tensors
from graphopt.cluster.tasks import Task
from graphopt.cluster.variables import as_array


class Variables:
    """Those that a trace captures, and any `passed` to it. Each replica's copy counts as one."""

    def __init__(self, trace: Any, passed: Iterable[Any] = (), skip: Iterable[Any] = ()) -> None:
        skipped = {handle.ref() for handle in skip}
        given = [part for variable in passed for part in _parts(variable)]
        known = [part for variable in trace.variables for part in _parts(variable)]
        names = {part.handle.ref(): part.name[:-2] for part in (*known, *given)}
        self.handles, self.dtypes, self.labels = [], [], []
        for index, handle in enumerate([*trace.captured_inputs, *(part.handle for part in given)]):
            held = tf_private.variable_behind(handle)
            if held is not None and handle.ref() not in skipped:
                self.handles.append(handle)
                self.dtypes.append(tf.as_dtype(held.dtype))
                self.labels.append(f"{names.get(handle.ref(), 'unnamed')} (#{index})")

    def read(self) -> Tensors:
        return {
            label: as_array(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype).numpy())
            for label, handle, dtype in zip(self.labels, self.handles, self.dtypes, strict=True)
        }

    def write(self, state: Tensors) -> None:
        for label, handle, dtype in zip(self.labels, self.handles, self.dtypes, strict=True):
            tf.raw_ops.AssignVariableOp(resource=handle, value=tf.constant(state[label], dtype))


def _parts(variable: Any) -> Sequence[Any]:
    """A sharded variable's shards, or a mirrored one's copies."""
    parts: Sequence[Any] = getattr(variable, "variables", getattr(variable, "values", [variable]))
    return parts


def results_of(trace: Any, args: Sequence[Any], worker: Task | None) -> Tensors:
    with tf.device(str(worker)) if worker else nullcontext():
        results = tf.nest.flatten(trace(*args), expand_composites=True)
    return {
        f"result {index}": as_array(result.numpy())
        for index, result in enumerate(results)
        if tf.is_tensor(result) and result.dtype.is_numpy_compatible
    }


def device_waiter() -> Callable[[], object]:
    """What to call after a timed step, which returns as soon as a GPU's work is queued."""
    has_gpu = tf.config.list_logical_devices("GPU")
    return tf.test.experimental.sync_devices if has_gpu else lambda: None


class TracedStepper(ABC):
    """Calls `function(*args)` in this process. `trace` is what such a call runs.

    Verified steps run on `worker`, where one is given.
    """

    def __init__(
        self,
        name: str,
        function: Any,
        trace: Any,
        args: Sequence[Any],
        supervisor: Supervisor,
        worker: Task | None = None,
    ) -> None:
        self.function, self.trace, self.variables = function, trace, Variables(trace)
        self._name, self._args, self._supervisor, self._worker = name, args, supervisor, worker
        self._wait = device_waiter()
        self.workers: Sequence[Callable[[int], object]] = [self._take]
        self.first_step_s = 0.0

    def step(self, number: int) -> Tensors:
        start = time.perf_counter()
        results = self._call("a step of", lambda: results_of(self.trace, self._args, self._worker))
        self.first_step_s = self.first_step_s or time.perf_counter() - start
        return results

    def get_state(self) -> Tensors:
        return self._call("reading the variables of", self.variables.read)

    def set_state(self, state: Tensors) -> None:
        self._call("writing the variables of", lambda: self.variables.write(state))

    @abstractmethod
    def observe(self, trace: bool) -> Observation: ...

    def _take(self, number: int) -> None:
        self.function(*self._args)
        self._wait()

    def _call[T](self, what: str, work: Callable[[], T]) -> T:
        return self._supervisor.call(f"{what} the {self._name} function", work)
