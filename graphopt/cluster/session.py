"""Steps a graph in a session of its own."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from graphopt import tf_private
from graphopt.cluster.devices import check_placement
from graphopt.cluster.staging import has_private_state, worker_copy
from graphopt.cluster.stepper import Observation, ObservedStepper, Tensors
from graphopt.cluster.tasks import Task
from graphopt.cluster.trace import ops_in
from graphopt.cluster.traffic import transfers_in
from graphopt.cluster.variables import Layouts, State, as_array
from graphopt.cluster.watchdog import Watchdog
from graphopt.graph.protos import node_name

v1 = tf.compat.v1


@dataclass(frozen=True)
class Program:
    """A graph, and what to do with it."""

    name: str  # such as "stock" or "optimized"
    graph_def: Any
    setup: Sequence[tuple[Sequence[str], Tensors]]  # the fetches and feed of each call
    fetches: Sequence[str]
    batches: Sequence[Tensors]  # taken in turn, over and over
    layouts: Layouts
    on_gpus: dict[str, str]  # the device of each node that should run on a logical GPU
    dependency_optimizer: bool
    eager_calls: bool = False  # inline calls before placing their nodes, as eager execution does


@contextmanager
def open_session(
    program: Program, workers: Sequence[Task], watchdog: Watchdog
) -> Iterator[ObservedStepper]:
    """An initialised stepper, with a copy of the graph for each of `workers`.

    The copies live in one session because only then can they share variables with one another
    and not with a live job: TensorFlow isolates state by session, or not at all.
    """
    graph, prefixes = tf.Graph(), [""]
    with graph.as_default():
        tf.import_graph_def(program.graph_def, name="")
        for worker in workers[1:]:
            scope = graph.unique_name(f"graphopt_worker_{worker.number}", mark_as_used=False)
            tf.import_graph_def(worker_copy(program.graph_def, workers[0], worker), name=scope)
            prefixes.append(f"{scope}/")
    state = State(graph, program.graph_def, program.layouts)
    config = watchdog.session_config()
    config.graph_options.optimizer_options.do_function_inlining = program.eager_calls
    if not program.dependency_optimizer:
        rewrites = config.graph_options.rewrite_options
        rewrites.dependency_optimization = rewrites.OFF
    session = v1.Session(watchdog.cluster.target_of(watchdog.client), graph, config)
    stepper = _SessionStepper(program, session, state, prefixes, watchdog)
    try:
        stepper.initialize()
        yield stepper
    finally:
        watchdog.close(session)


class _SessionStepper:
    def __init__(
        self, program: Program, session: Any, state: State, prefixes: list[str], watchdog: Watchdog
    ) -> None:
        self._program, self._session, self._state = program, session, state
        self._prefixes, self._watchdog = prefixes, watchdog
        self._outputs, self._targets = _outputs_and_targets(session.graph, program.fetches)
        self._feeds = list(program.batches[0])
        self._batches = [
            [_typed(session.graph, name, batch[name]) for name in self._feeds]
            for batch in program.batches
        ]
        self.workers: Sequence[Callable[[int], Any]]
        self.workers = [self._stepping(worker) for worker in range(len(prefixes))]
        self.first_step_s = 0.0

    def initialize(self) -> None:
        # A session cannot be closed before the cluster has named it. So have it named while it is
        # empty, or Ctrl-C during the upload of a large graph would leave it on the tasks.
        self._watchdog.call(self._doing("opening a session for"), self._session.list_devices)
        self._watchdog.call(
            self._doing("setting up"), partial(tf_private.upload_graph, self._session)
        )
        program, (first, *others) = self._program, self._prefixes
        if others and not has_private_state(
            program.graph_def, program.fetches, self._watchdog.client
        ):
            others = []
        for prefix in (*others, first):
            for fetches, feed in program.setup:
                targets = [prefix + node_name(name) for name in fetches]
                self._run("setting up", targets, {prefix + name: feed[name] for name in feed})

    def step(self, number: int) -> Tensors:
        start = time.perf_counter()
        values = self._watchdog.call(self._doing("a step of"), partial(self.workers[0], number))
        self.first_step_s = self.first_step_s or time.perf_counter() - start
        return dict(zip(self._outputs, map(as_array, values), strict=True))

    def get_state(self) -> Tensors:
        return self._state.get(partial(self._run, "reading the variables of"))

    def set_state(self, state: Tensors) -> None:
        self._state.set(partial(self._run, "writing the variables of"), state)

    def observe(self, trace: bool) -> Observation:
        options = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE, output_partition_graphs=True)
        fetches = [*self._outputs, *self._targets]
        feed = dict(zip(self._feeds, self._batches[0], strict=True))
        if trace:
            self._run("a step of", fetches, feed)  # or the trace would show kernels being made
        metadata = v1.RunMetadata()
        self._run("a step of", fetches, feed, options, metadata)
        check_placement(self._program.on_gpus, metadata.partition_graphs, self._watchdog.client)
        chrome = tf_private.chrome_trace(metadata.step_stats) if trace else None
        return Observation(transfers_in(metadata, feed), chrome, ops_in(metadata.step_stats))

    def _stepping(self, worker: int) -> Callable[[int], Any]:
        """A callable would do, but `observe` could not share it, and would run Grappler again."""
        graph, prefix = self._session.graph, self._prefixes[worker]
        feeds, outputs = (
            [graph.get_tensor_by_name(prefix + name) for name in names]
            for names in (self._feeds, self._outputs)
        )
        targets = [graph.get_operation_by_name(prefix + name) for name in self._targets]
        batches = self._batches
        apart = worker * len(batches) // len(self._prefixes)  # each has batches of its own
        run = tf_private.bare_run(self._session, feeds, outputs, targets)
        return lambda n: run(batches[(n + apart) % len(batches)])

    def _run(self, what: str, fetches: Any, *arguments: Any) -> Any:
        if not fetches:
            return fetches
        run = partial(self._session.run, fetches, *arguments)
        return self._watchdog.call(self._doing(what), run)

    def _doing(self, what: str) -> str:
        return f"{what} the {self._program.name} graph"


def _outputs_and_targets(graph: Any, fetches: Sequence[str]) -> tuple[list[str], list[str]]:
    """A bare name that stands for a plain value is fetched as one, so that it gets verified."""
    outputs, targets = {}, {}
    for name in fetches:
        found = graph.as_graph_element(name)
        if isinstance(found, tf.Operation) and len(found.outputs) == 1:
            dtype = found.outputs[0].dtype
            found = found.outputs[0] if dtype == dtype.base_dtype else found
        if isinstance(found, tf.Operation) or not found.dtype.is_numpy_compatible:
            targets[node_name(name)] = True
        else:
            outputs[found.name] = True
    return list(outputs), list(targets)


def _typed(graph: Any, name: str, value: Any) -> Any:
    return np.asarray(value, graph.get_tensor_by_name(name).dtype.as_numpy_dtype, order="C")
