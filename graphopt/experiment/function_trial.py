"""The trial of a workload that is a `tf.function`. It runs in a coordinator or a worker."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from graphopt import tf_private
from graphopt.api import OptimizedFunction, optimize
from graphopt.cluster.devices import Needs, task_of
from graphopt.cluster.stepper import ObservedStepper, Opener
from graphopt.cluster.traced import TracedStepper
from graphopt.cluster.watchdog import Watchdog
from graphopt.compiler.driver import refuse_new_layouts
from graphopt.config.run import RunConfig
from graphopt.errors import ConfigError, OutputError, WorkloadError
from graphopt.experiment.result import Measurement, RunResult, StoredVariable
from graphopt.experiment.trial import Contestants, digest
from graphopt.pass_report import GraphStats
from graphopt.workloads import StrategyWorkload
from graphopt.workloads.from_factory import users_code

_NO_FILE = "a tf.function is not written to a file; put graphopt.optimize(step) in your program"


def check_settings(config: RunConfig) -> None:
    """Refuses what only makes sense for a graph."""
    refuse_new_layouts(config, "the model")
    if config.mode == "optimize" or config.output:
        raise ConfigError(f"{'output' if config.output else 'mode=optimize'}: {_NO_FILE}")
    if config.cluster.kind == "remote" and not config.cluster.is_mirrored:
        raise ConfigError(
            "with parameter servers a tf.function runs on cluster=local only, since a second "
            "coordinator would disturb the cluster's own; there, call graphopt.compare in your job"
        )
    if config.timing.trace:
        raise ConfigError("timing.trace: TensorFlow gives no step trace of a tf.function")
    if config.workload.batches or getattr(config.workload, "checkpoint", None):
        raise ConfigError(
            "a tf.function takes neither workload.batches nor workload.checkpoint; "
            "its factory makes the dataset and restores the variables"
        )


class FunctionTrial:
    """Each stepper has a model of its own, from a new call of the workload's factory."""

    def __init__(
        self,
        workload: StrategyWorkload,
        config: RunConfig,
        strategy: Any,
        stepper: Callable[[str, Any, Any], TracedStepper],  # of a name, a step and its dataset
        watchdog: Watchdog,
    ) -> None:
        self._workload, self._config, self._strategy = workload, config, strategy
        self._stepper, self._cluster, self._client = stepper, watchdog.cluster, watchdog.client
        self.one_host: Opener | None = None  # how to open it depends on the strategy
        self._labels: list[str] | None = None
        self._stock, self._optimized = self._build("stock"), self._build("optimized")
        self._unused = {"stock": self._stock, "optimized": self._optimized}
        first, second = (
            {handle.ref() for handle in stepper.variables.handles}
            for stepper in (self._stock, self._optimized)
        )
        if first & second:
            raise WorkloadError(
                "the factory's steps share variables, which verifying and timing would change; "
                "have each call of it make a new model"
            )

    def outline(self) -> RunResult:
        report = self._optimized.function.reports[-1]
        stock, optimized = (
            each.trace.graph.as_graph_def().SerializeToString(deterministic=True)
            for each in (self._stock, self._optimized)
        )
        stored = tuple(self._stored())

        def estimate(stats: GraphStats) -> Measurement:
            return Measurement(stats.nodes, stats.control_edges, stats.transfers, False, stored)

        return RunResult(
            workload=self._workload.name,
            tensorflow_version=tf.__version__,
            input_hash=digest(stock),
            optimized_hash=digest(optimized),
            optimized_graph=optimized,
            optimized_suffix=".pb",
            report=report,
            baseline=estimate(report.before),
            optimized=estimate(report.after),
            synthetic_feeds=self._workload.synthetic,
            is_function=True,
        )

    def needs(self) -> Needs:
        tasks = tuple(self._cluster.tasks)
        return Needs(tasks, tuple(task for task in tasks if task.job != "ps"))

    def stage(self, needs: Needs, watchdog: Watchdog) -> Contestants:
        stock, optimized = (partial(self._open, name) for name in ("stock", "optimized"))
        return Contestants(stock, optimized, False, one_host=self.one_host)

    def write(self, output: Path) -> Path:
        raise OutputError(_NO_FILE)

    def _stored(self) -> Iterator[StoredVariable]:
        held = self._stock.variables
        for label, handle, dtype in zip(held.labels, held.handles, held.dtypes, strict=True):
            shape = tf.TensorShape(tf_private.variable_behind(handle).shape)
            task = task_of(handle.device)
            yield StoredVariable(
                label.rpartition(" (#")[0],
                str(task if task in self._cluster.tasks else self._client),
                tuple(shape) if shape.is_fully_defined() else None,
                (shape.num_elements() or 0) * dtype.size,
            )

    @contextmanager
    def _open(self, name: str) -> Iterator[ObservedStepper]:
        yield self._unused.pop(name) if name in self._unused else self._build(name)

    def _build(self, name: str) -> TracedStepper:
        for seed in (random.seed, np.random.seed, tf.random.set_seed):
            seed(self._config.workload.seed)
        function, dataset = self._workload.build(self._strategy)
        while isinstance(function, OptimizedFunction):
            function = function.original
        step: Any = optimize(function, config=self._config) if name == "optimized" else function
        with users_code("tracing the step"):
            stepper = self._stepper(name, step, dataset)
        self._labels = self._labels or stepper.variables.labels
        if len(self._labels) != len(stepper.variables.labels):
            raise WorkloadError("two calls of the factory made different models")
        stepper.variables.labels = self._labels
        return stepper
