"""Takes a workload through the stages of a run, and keeps what the next run can use again."""

import logging
from collections import Counter
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from graphopt.cluster.child import Child
from graphopt.cluster.devices import Needs, check_tasks
from graphopt.cluster.health import wait_for_tasks
from graphopt.cluster.local import LocalCluster, start_launcher
from graphopt.cluster.quiet import wants_quiet
from graphopt.cluster.remote import find_cluster
from graphopt.cluster.stepper import Stepper
from graphopt.cluster.tasks import Cluster
from graphopt.cluster.watchdog import Watchdog
from graphopt.config.cluster import ClusterConfig
from graphopt.config.run import RunConfig
from graphopt.errors import OutputError, VerificationError, WorkloadError
from graphopt.experiment import summary
from graphopt.experiment.function_trial import FunctionTrial, check_settings
from graphopt.experiment.graph_trial import GraphTrial
from graphopt.experiment.result import (
    Measurement,
    Progress,
    RunResult,
    UnwrittenOutput,
    Verification,
    no_progress,
)
from graphopt.experiment.timing import time_in_turn
from graphopt.experiment.trial import Trial
from graphopt.experiment.verify import verify
from graphopt.workloads import StrategyWorkload, Target, Workload, load_workload


class Runner:
    """`with Runner() as runner: runner.run(config)`, as often as a sweep has points.

    Runs share the built workload and the local cluster for as long as those fit, but no state.
    A graph that has passed verification there is not verified again.
    """

    def __init__(self) -> None:
        self.workload: Workload | StrategyWorkload | None = None  # the last run's
        self._loaded_for: object = None
        self._local: tuple[object, LocalCluster] | None = None  # with what it was started for
        self._tasks = ExitStack()
        self._verified: dict[str, Verification | None] = {}  # of this workload

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_cluster()

    def run(
        self, config: RunConfig, progress: Progress = no_progress, write: bool = True
    ) -> RunResult:
        """Raises GraphOptError if the run fails. The runner can then still be used.

        With `write=False`, `output=` is checked but not written.
        """
        runs, remote = config.mode == "benchmark", None
        if runs and config.cluster.kind == "remote":
            remote, _ = find_cluster(config.cluster)
        elif runs:
            start_launcher()  # it imports TensorFlow while the workload is built
        progress("load", 0, None)
        workload = self._load(config, remote)
        if isinstance(workload, StrategyWorkload):
            return _run_on_coordinator(config, progress)
        if config.output:
            workload.form.destination(Path(config.output))
        progress("optimize", 0, None)
        trial: Trial = GraphTrial(workload, config)
        result = trial.outline()
        if runs:
            needs = trial.needs()
            progress("start the cluster", 0, None)
            try:
                cluster = remote or self._local_cluster(needs, config.cluster)
                key = _verification_key(result, needs, cluster, config)
                result = replace(result, verification=self._verified.get(key))
                result = _measure(trial, result, needs, cluster, config, progress)
                self._verified[key] = result.verification
            except VerificationError, WorkloadError:
                raise
            except BaseException:  # a task may be lost, or still busy with a step
                self._stop_cluster()
                raise
        if config.output and write:
            try:
                _refuse_if_slower(result)
                result = replace(result, output=str(trial.write(Path(config.output))))
            except OutputError as error:
                raise UnwrittenOutput(str(error), result) from None
        return result

    def _load(self, config: RunConfig, remote: Cluster | None) -> Workload | StrategyWorkload:
        target = _target(config, remote)
        key = (deepcopy(config.workload), target)
        if self.workload is None or self._loaded_for != key:
            self.workload, self._loaded_for = load_workload(config.workload, target), key
            self._verified.clear()
        return self.workload

    def _local_cluster(self, needs: Needs, config: ClusterConfig) -> Cluster:
        key = (needs.jobs, needs.gpus, needs.streams)  # a task's devices are set when it starts
        if self._local is None or self._local[0] != key:
            self._stop_cluster()
            self._local = key, self._tasks.enter_context(LocalCluster(*key, config.timeout_s))
        return self._local[1]

    def _stop_cluster(self) -> None:
        self._local = None
        self._tasks.close()


def _refuse_if_slower(result: RunResult) -> None:
    if result.speedup and summary.is_slower(result):
        raise OutputError(
            "output was not written: the optimized graph is slower than stock, at "
            f"{summary.interval(result.speedup)}. timing.enabled=false writes it anyway"
        )


def _target(config: RunConfig, remote: Cluster | None) -> Target:
    return Target(
        ps=remote.shape.get("ps", 1) if remote else config.cluster.ps,
        gpus=config.cluster.gpus or 0,
        streams=config.passes.assign_streams.num_streams,
        runs=config.mode == "benchmark",
    )


def _run_on_coordinator(config: RunConfig, progress: Progress) -> RunResult:
    """A strategy binds its process to a cluster for good, so each run gets new ones of both."""
    check_settings(config)
    progress("start the cluster", 0, None)
    jobs = {"ps": config.cluster.ps, "worker": config.cluster.workers}
    devices = config.cluster.gpus or 0, config.passes.assign_streams.num_streams
    with LocalCluster(jobs, *devices, config.cluster.timeout_s) as cluster, Child() as child:
        return child.call(_coordinate, config, Cluster(cluster.spec), progress=progress)


def _coordinate(config: RunConfig, cluster: Cluster, progress: Progress) -> RunResult:
    if wants_quiet():
        logging.disable(logging.WARNING)
    workload = load_workload(config.workload, _target(config, None))
    assert isinstance(workload, StrategyWorkload)
    progress("optimize", 0, None)
    trial = FunctionTrial(workload, config, cluster)
    return _measure(trial, trial.outline(), trial.needs(), cluster, config, progress)


def _measure(
    trial: Trial,
    outline: RunResult,
    needs: Needs,
    cluster: Cluster,
    config: RunConfig,
    progress: Progress,
) -> RunResult:
    check_tasks(cluster, needs)
    wait_for_tasks(cluster, needs.tasks, config.cluster.timeout_s)
    watchdog = Watchdog(cluster, needs.tasks, needs.workers[0], config.cluster.timeout_s)
    contestants = trial.stage(needs, watchdog)
    verification, speedup = outline.verification, None
    check = partial(verify, steps=config.verify.steps, cast=_wire_type(config), progress=progress)
    progress("initialise", 0, None)
    if config.verify.enabled and not verification and contestants.repeatable:
        open_stock, open_optimized = contestants.repeatable
        with open_stock() as stock, open_optimized() as optimized:
            verification = check(stock, optimized, open_stock)
    with contestants.stock() as stock, contestants.optimized() as optimized:
        if config.verify.enabled and not verification:
            verification = check(stock, optimized, contestants.stock)
        else:
            stock.step(0)  # the first step is timed apart
            optimized.step(0)
        progress("count transfers", 0, None)
        before = _observe(stock, outline.baseline, config)
        after = _observe(optimized, outline.optimized, config)
        if config.timing.enabled:
            *times, speedup = time_in_turn(stock, optimized, config.timing, watchdog, progress)
            before, after = replace(before, times=times[0]), replace(after, times=times[1])
    return replace(
        outline,
        baseline=before,
        optimized=after,
        cluster=dict(Counter(task.job for task in needs.tasks)),
        verification=verification,
        speedup=speedup,
        emulated_gpus=contestants.emulated_gpus,
    )


def _verification_key(result: RunResult, needs: Needs, cluster: Cluster, config: RunConfig) -> str:
    """All but the workload that a verification's outcome depends on."""
    settings = config.verify, config.timing.dependency_optimizer, _wire_type(config)
    return repr((result.optimized_hash, needs, cluster.spec, settings))


def _observe(stepper: Stepper, estimate: Measurement, config: RunConfig) -> Measurement:
    seen = stepper.observe(config.timing.trace)
    return replace(estimate, transfers=seen.transfers, counted=True, trace=seen.trace)


def _wire_type(config: RunConfig) -> str | None:
    """The lossy type that the user asked for, if the pass that applies it is on."""
    return config.passes.fuse_transfers.cast if config.runs("fuse_transfers") else None
