"""Takes the user's step on the user's variables, or on copies of them."""

import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy
from typing import Any

import tensorflow as tf

from graphopt import tf_private
from graphopt.api import OptimizedFunction
from graphopt.cluster.devices import all_nodes, task_of
from graphopt.cluster.stepper import Beat, Tensors
from graphopt.cluster.tasks import Task
from graphopt.cluster.traced import Variables, device_waiter, results_of
from graphopt.graph import ops

_TAKES_INPUT = re.compile(r"(MultiDevice)?IteratorGetNext.*|QueueDequeue.*|Unstage|Reader.*")
# Other state, which may refer to the variables' contents, as a table of ids does to its counter.
_WRITES_TABLE = re.compile(r"LookupTable(Insert|Remove|Import)(V2)?")


class Facts:
    """What a trace does, as far as it bears on comparing it."""

    def __init__(self, trace: Any, args: Sequence[Any]) -> None:
        used = {node.op for node in all_nodes(trace.graph.as_graph_def())}
        leaves = tf.nest.flatten(args)
        self.takes_input = any(map(_TAKES_INPUT.fullmatch, used)) or has_per_worker_values(args)
        self.writes_tables = any(map(_WRITES_TABLE.fullmatch, used))
        self.is_random = any(map(ops.takes_seeds, used))
        self.exchanges = any(op.startswith("Collective") for op in used)
        self.passed = [leaf for leaf in leaves if _is_variable(leaf)]
        self.variables = Variables(trace, self.passed)
        homes = {task_of(handle.device) for handle in self.variables.handles}
        self.is_remote = bool(homes - {task_of(tf.constant(0).device), Task("localhost", 0)})


def has_per_worker_values(args: Sequence[Any]) -> bool:
    kind = tf.distribute.experimental.coordinator.PerWorkerValues
    return any(isinstance(leaf, kind) for leaf in tf.nest.flatten(args))


def _is_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable) or type(value).__name__ == "ShardedVariable"


class Inline:
    """Runs work in the caller's thread, with the job's own scopes, errors and deadlines."""

    def __init__(self, before_block: Callable[[], object] = lambda: None) -> None:
        self._before_block = before_block

    def call[T](self, what: str, work: Callable[[], T]) -> T:
        return work()

    def call_all[T](self, what: str, works: Sequence[Callable[[Beat], T]]) -> list[T]:
        self._before_block()
        if len(works) == 1:
            return [works[0](lambda: None)]
        given_up = False

        def beat() -> None:
            if given_up:
                raise CancelledError

        with ThreadPoolExecutor(len(works)) as threads:
            try:
                return list(threads.map(lambda work: work(beat), works))
            finally:
                given_up = True


class Job:
    """The user's arguments and coordinator, and the variables that steps may change."""

    variables: Variables  # the user's own, or inside `on_copies` the copies

    def __init__(self, args: Sequence[Any], coordinator: Any) -> None:
        self.args, self.coordinator = args, coordinator
        self.steps: list[int] = []  # one entry for each step taken, from any thread
        self._copies: dict[Any, Any] = {}

    def trace(self, function: Any) -> Any:
        with self.coordinator.strategy.scope() if self.coordinator else nullcontext():
            trace = function.get_concrete_function(*tf_private.as_scheduled(self.args))
        if self._copies:
            trace = tf_private.with_captures(trace, self._copies)
            if isinstance(function, OptimizedFunction) and function.reports[-1].changed:
                function.bind(trace)
        return trace

    def workers(self, function: Any) -> list[Callable[[int], object]]:
        """What the runner times: a step on each of the coordinator's workers, or one here."""
        callee = self.trace(function) if self._copies else function
        wait = device_waiter()

        def take(number: int) -> None:
            if self.coordinator:
                self.coordinator.schedule(callee, self.args).get()
            else:
                callee(*self.args)
                wait()
            self.steps.append(number)

        if not self.coordinator:
            return [take]
        return [take] * tf_private.workers_of(self.coordinator)

    @contextmanager
    def restoring(self) -> Iterator[Tensors]:
        """Gives the variables' values, and writes them back at the end, whatever happens."""
        start = self.variables.read()
        try:
            yield start
        finally:
            self.variables.write(start)

    @contextmanager
    def on_copies(self) -> Iterator[Tensors]:
        """Gives the same. Inside, steps use a copy of each variable, which lies beside it."""
        variables = self.variables
        with ExitStack() as made:
            for handle, dtype in zip(variables.handles, variables.dtypes, strict=True):
                shape = tf.TensorShape(tf_private.variable_behind(handle).shape)
                with tf.device(handle.device):
                    name = f"graphopt_{uuid.uuid4().hex}"
                    twin = tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=name)
                    made.callback(tf.raw_ops.DestroyResourceOp, resource=twin)
                    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
                    tf.raw_ops.AssignVariableOp(resource=twin, value=value)
                self._copies[handle.ref()] = twin
            self.variables = copy(variables)
            self.variables.handles = [self._copies[handle.ref()] for handle in variables.handles]
            yield self.variables.read()


class JobStepper:
    """Both versions use the same variables, so for verification each keeps its state in memory."""

    first_step_s = 0.0

    def __init__(self, job: Job, function: Any, state: Tensors) -> None:
        self._job, self._trace, self._state = job, job.trace(function), state
        self.workers: Sequence[Callable[[int], object]] = job.workers(function)

    def step(self, number: int) -> Tensors:
        job = self._job
        job.variables.write(self._state)
        # Always the same worker, since each has random generators of its own.
        worker = Task("worker", 0) if job.coordinator else None
        results = results_of(self._trace, job.args, worker)
        job.steps.append(number)
        self._state = job.variables.read()
        return results

    def get_state(self) -> Tensors:
        return self._state

    def set_state(self, state: Tensors) -> None:
        self._state = state


def reseeded(function: Any) -> Any:
    """A new trace of the same code, whose random ops draw what those of any other such do."""

    def seeded(*args: Any) -> Any:
        tf.compat.v1.get_default_graph().seed = 0
        return tf_private.clone(function, function.python_function)(*args)

    return tf.function(seeded, autograph=False)


def read_mode_reset(variables: Variables) -> Callable[[], object]:
    """One sparse access makes TensorFlow copy a variable whole at every later read.

    So a step that gathers rows would slow another that reads the table, unless that is undone.
    """

    def reset() -> None:
        for handle in variables.handles:
            tf.raw_ops.DisableCopyOnRead(resource=handle)

    function: Callable[[], object] = tf.function(reset, autograph=False)
    return function
