"""A `tf.function`'s stock step with nothing remote: its factory, called under no strategy."""

from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from graphopt.api import OptimizedFunction
from graphopt.cluster.stepper import Observation, ObservedStepper
from graphopt.cluster.traced import TracedStepper
from graphopt.cluster.watchdog import Watchdog
from graphopt.experiment.result import RunResult
from graphopt.experiment.trial import check_room_for_one_host
from graphopt.workloads import StrategyWorkload
from graphopt.workloads.from_factory import users_code


class _LoneStepper(TracedStepper):
    def observe(self, trace: bool) -> Observation:
        return Observation((), None)


@contextmanager
def open_here(
    workload: StrategyWorkload, outline: RunResult, workers: int, watchdog: Watchdog
) -> Iterator[ObservedStepper]:
    """In this process, with a thread in place of each worker."""
    check_room_for_one_host(sum(outline.baseline.stored_bytes.values()), 1)
    with users_code("building the step under no strategy"):
        function, dataset = workload.build(tf.distribute.get_strategy())
        while isinstance(function, OptimizedFunction):
            function = function.original
        args = () if dataset is None else (iter(dataset() if callable(dataset) else dataset),)
        trace = function.get_concrete_function(*args)
    stepper = _LoneStepper("one-host", function, trace, args, watchdog)
    stepper.workers = [*stepper.workers] * workers
    yield stepper
