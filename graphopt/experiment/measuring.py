"""The stages of a run that need a cluster: verify, count and time."""

from collections import Counter
from dataclasses import replace
from functools import partial

from graphopt.cluster.devices import Needs, check_tasks
from graphopt.cluster.health import wait_for_tasks
from graphopt.cluster.peers import ALONE, Peers
from graphopt.cluster.stepper import ObservedStepper
from graphopt.cluster.tasks import Cluster
from graphopt.cluster.watchdog import Watchdog
from graphopt.config.run import RunConfig
from graphopt.experiment.result import Measurement, Progress, RunResult
from graphopt.experiment.timing import time_in_turn
from graphopt.experiment.trial import Trial
from graphopt.experiment.verify import verify, wire_type
from graphopt.workloads import Target


def target_of(config: RunConfig, remote: Cluster | None) -> Target:
    return Target(
        ps=remote.shape.get("ps", 1) if remote else config.cluster.ps,
        gpus=config.cluster.gpus or 0,
        streams=config.passes.assign_streams.num_streams,
        runs=config.mode == "benchmark",
    )


def watch(cluster: Cluster, needs: Needs, timeout_s: float) -> Watchdog:
    """Waits until the tasks are up."""
    check_tasks(cluster, needs)
    wait_for_tasks(cluster, needs.tasks, timeout_s)
    return Watchdog(cluster, needs.tasks, needs.workers[0], timeout_s)


def measure(
    trial: Trial,
    outline: RunResult,
    needs: Needs,
    watchdog: Watchdog,
    config: RunConfig,
    progress: Progress,
    peers: Peers = ALONE,
) -> RunResult:
    contestants = trial.stage(needs, watchdog)
    verification, speedup = outline.verification, None
    check = partial(
        verify, steps=config.verify.steps, cast=wire_type(config), progress=progress, peers=peers
    )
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
            *times, speedup = time_in_turn(
                stock, optimized, config.timing, watchdog, progress, peers=peers
            )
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


def _observe(stepper: ObservedStepper, estimate: Measurement, config: RunConfig) -> Measurement:
    seen = stepper.observe(config.timing.trace)
    return replace(estimate, transfers=seen.transfers, counted=True, trace=seen.trace)
