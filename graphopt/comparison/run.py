"""Decides what may be done to the user's variables, then verifies and times."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import tensorflow as tf

from graphopt.api import OptimizedFunction, optimize
from graphopt.api.settings import is_disabled
from graphopt.cluster.peers import ALONE, Peers, find_peers
from graphopt.cluster.stepper import Tensors
from graphopt.comparison.result import Comparison
from graphopt.comparison.steps import (
    Facts,
    Inline,
    Job,
    JobStepper,
    has_per_worker_values,
    read_mode_reset,
    reseeded,
)
from graphopt.config.checks import within
from graphopt.config.loading import Source
from graphopt.config.measuring import TimingConfig, VerifyConfig
from graphopt.errors import ConfigError, WorkloadError
from graphopt.experiment import summary, timing
from graphopt.experiment.coverage import Unverifiable
from graphopt.experiment.result import Verification, no_progress
from graphopt.experiment.verify import verify, wire_type
from graphopt.pass_report import empty_report

_RESTORED = "on your variables, which were then restored exactly"
_ON_COPIES = "on copies of your variables; yours were only read"
_KEPT = "on your variables, and they stand as training; nothing was restored, because"
_SHARED = "other workers may be updating them too"
_TABLES = "the step also writes to a lookup table"


def compare(
    step: Any,
    args: Any = (),
    coordinator: Any = None,
    *,
    overrides: Sequence[str] = (),
    config: Source = None,
    seconds: float = TimingConfig.seconds,
    timeout_s: float = 600,
) -> Comparison:
    """Times `step(*args)` as it is and optimized, in turn, for about `seconds`. Prints the result.

    Given a batch and not an iterator, it first checks that both do the same, and raises
    VerificationError if not. Variables end as they began, unless an iterator feeds them and they
    are on parameter servers or the step writes to a lookup table: then its steps count as
    training. Every mirrored worker must call it, within `timeout_s` of the others.
    """
    if is_disabled(config):
        result = Comparison(("Nothing was compared, because GRAPHOPT_DISABLE is set.",))
    else:
        within("seconds", seconds, 0, 86400)
        within("timeout_s", timeout_s, 1, 86400)
        if not tf.executing_eagerly() or tf.config.functions_run_eagerly():
            raise ConfigError("compare runs tf.functions, so call it outside of any, with them on")
        if coordinator is not None and not hasattr(coordinator, "schedule"):
            raise ConfigError(
                f"coordinator is a {type(coordinator).__name__}, not a ClusterCoordinator"
            )
        if config is None and isinstance(step, OptimizedFunction):
            config = step.settings
        job = Job(tuple(args) if isinstance(args, tuple | list) else (args,), coordinator)
        if coordinator is None and has_per_worker_values(job.args):
            raise ConfigError("compare needs coordinator= for a per-worker iterator")
        optimized = optimize(_original(step), overrides, config)
        with _on_idle_workers(job):
            result = _compare(job, optimized, TimingConfig(seconds=seconds), timeout_s)
    print(result, flush=True)
    return result


def _original(step: Any) -> Any:
    if step is None:  # `optimize` would take it for a decorator's missing argument
        raise ConfigError("compare takes a tf.function, not None")
    while isinstance(step, OptimizedFunction):
        step = step.original
    return step


@contextmanager
def _on_idle_workers(job: Job) -> Iterator[None]:
    if job.coordinator:
        job.coordinator.join()
    try:
        yield
    except (tf.errors.OpError, StopIteration) as error:
        if job.coordinator:
            with suppress(tf.errors.OpError):  # or it would raise it again at the next step
                job.coordinator.join()
        if isinstance(error, tf.errors.OutOfRangeError | StopIteration):
            raise WorkloadError(
                f"the iterator ran out after {len(job.steps):,} steps; "
                "give compare a batch, or an iterator of a dataset that repeats"
            ) from None
        raise


def _compare(job: Job, optimized: Any, settings: TimingConfig, timeout_s: float) -> Comparison:
    stock, workers = optimized.original, find_peers(timeout_s)
    facts = Facts(job.trace(stock), job.args)
    job.trace(optimized)
    job.variables, report = facts.variables, optimized.report or empty_report()
    peers = workers if facts.exchanges else ALONE
    verification, checked = None, "Not verified: that takes a batch, not an iterator."
    with ExitStack() as stack:
        stack.callback(peers.leave)
        if len(set(peers.share(repr((settings, facts.takes_input))))) > 1:
            raise ConfigError("the workers gave compare different `seconds`, or kinds of args")
        fate, start = _protect(job, facts, stack)
        stack.callback(reset := read_mode_reset(job.variables))
        if not facts.takes_input:
            verification, checked = _verify(job, optimized, facts, start, peers)
            job.variables.write(start)
        first, second = (JobStepper(job, function, start) for function in (stock, optimized))
        before, after, speedup = timing.time_in_turn(
            first, second, settings, Inline(reset), no_progress, peers=peers
        )
    taken = f"It took {len(job.steps):,} steps {fate}."
    notes = checked, f"{taken} The iterator has moved on." if facts.takes_input else taken
    return Comparison(
        notes, speedup, before, after, verification, report, len(job.steps), workers.is_first
    )


def _protect(job: Job, facts: Facts, stack: ExitStack) -> tuple[str, Tensors]:
    """Says what becomes of the variables, and gives their values where those are needed."""
    is_shared = facts.is_remote or job.coordinator is not None
    if facts.takes_input and (is_shared or facts.writes_tables):
        return f"{_KEPT} {_SHARED if is_shared else _TABLES}", {}
    if facts.writes_tables or (is_shared and facts.passed):
        cause = _TABLES if facts.writes_tables else "a parameter server's variable is in args"
        raise ConfigError(
            f"compare cannot undo steps on one batch, because {cause}; give it an iterator"
        )
    if is_shared:
        return _ON_COPIES, stack.enter_context(job.on_copies())
    return _RESTORED, stack.enter_context(job.restoring())


def _verify(
    job: Job, optimized: Any, facts: Facts, start: Tensors, peers: Peers
) -> tuple[Verification | None, str]:
    def stepper(function: Any) -> JobStepper:
        return JobStepper(job, reseeded(function) if facts.is_random else function, start)

    stock = optimized.original
    try:
        check = verify(
            stepper(stock),
            stepper(optimized),
            lambda: nullcontext(stepper(stock)),
            VerifyConfig.steps,
            wire_type(optimized.settings),
            no_progress,
            peers,
        )
    except Unverifiable as error:
        return None, f"Not verified: {str(error).partition('; verify.enabled')[0]}."
    return check, summary.verified(check)
