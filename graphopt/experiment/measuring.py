"""The stages of a run that need a cluster: verify, count and time."""

import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from graphopt.cluster.devices import Needs, check_tasks
from graphopt.cluster.health import wait_for_tasks
from graphopt.cluster.peers import ALONE, Peers
from graphopt.cluster.stepper import ObservedStepper, Opener
from graphopt.cluster.tasks import Cluster
from graphopt.cluster.trace import typical
from graphopt.cluster.watchdog import Watchdog
from graphopt.config.run import RunConfig
from graphopt.errors import WorkloadError
from graphopt.experiment.result import Measurement, Progress, RunResult
from graphopt.experiment.timing import Clock, time_in_turn
from graphopt.experiment.trial import Trial
from graphopt.experiment.verify import verify, wire_type
from graphopt.workloads import Target

_MORE_TRACES, _TRACING_S = 4, 1.5  # for each graph, at most


def target_of(config: RunConfig, remote: Cluster | None) -> Target:
    return Target(
        ps=remote.shape.get("ps", 1) if remote else config.cluster.ps_tasks,
        gpus=config.cluster.gpus or 0,
        streams=config.passes.assign_streams.num_streams,
        runs=config.mode == "benchmark",
        deal=config.cluster.ps,
        remote=config.cluster.kind == "remote",
        op_libraries=tuple(config.cluster.op_libraries),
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
            with ExitStack() as stack:
                reference, why_not = None, ""
                if config.timing.one_host and before.transfers and contestants.one_host:
                    progress("initialise on one host", 0, None)
                    reference, why_not = _open(contestants.one_host, stack, watchdog, peers)
                *times, speedup = time_in_turn(
                    stock, optimized, config.timing, watchdog, progress, reference, peers
                )
            alone = None if before.transfers else times[0]
            one_host = reference.times() if reference else alone
            outline = replace(outline, one_host=one_host, why_no_one_host=why_not)
            before = _trace_again(stock, replace(before, times=times[0]))
            after = _trace_again(optimized, replace(after, times=times[1]))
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
    return replace(estimate, transfers=seen.transfers, counted=True, trace=seen.trace, ops=seen.ops)


def _open(
    one_host: Opener, stack: ExitStack, watchdog: Watchdog, peers: Peers
) -> tuple[Clock | None, str]:
    """Or why it cannot run: a model that needs its cluster can still be timed against stock."""
    failure = ""
    try:
        stepper = stack.enter_context(one_host())
        stepper.step(0)
    except WorkloadError as error:
        failure = str(error)
    if failure := max(peers.share(failure)):
        return None, failure
    return Clock("one-host", stepper, watchdog, peers), ""


def _trace_again(stepper: ObservedStepper, measured: Measurement) -> Measurement:
    """The first trace was of a cold step, and in any one a few ops are held up."""
    traces, deadline = [measured.ops], time.monotonic() + _TRACING_S
    while measured.ops and len(traces) <= _MORE_TRACES and time.monotonic() < deadline:
        traces.append(stepper.observe(False).ops)
    return replace(measured, ops=typical(traces))
