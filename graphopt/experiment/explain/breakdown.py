"""Where the time of a step goes: traced ops, held against the step time without a tracer."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphopt.cluster.trace import TracedOp
from graphopt.experiment.explain.work import Kind, Step
from graphopt.experiment.result import RunResult

Times = dict[Kind, float]  # in ms; they add up to the median step

UNSEEN = "work that the trace does not show"
_MOST_TO_START_MS = 0.01  # an op
_LEAST_UNSEEN_MS = 3.0  # less may be the start of the step


@dataclass(frozen=True)
class Cost:
    kind: Kind
    owner: str  # a layer or a variable
    ms: float


@dataclass(frozen=True)
class Breakdown:
    tasks: dict[str, Times]  # the one that steps comes first
    # The stepping task's own work, and that of the busiest other one, for which it waits.
    step: Times
    costs: list[Cost]  # the work in `step`, largest first
    op_ms: dict[str, float]  # and each op's part in it

    def busy_ms(self, task: str) -> float:
        return sum(ms for kind, ms in self.tasks.get(task, {}).items() if kind != Kind.WAITING)


def calibrated(ops: tuple[TracedOp, ...], result: RunResult) -> tuple[TracedOp, ...]:
    """Stock on one host waits for nothing, so its time is what stock's ops really take.

    A trace misses the start of each op and a GPU's kernels, which would pass for waiting. It
    can also overstate ops that ran slower under the tracer.
    """
    stock = result.baseline.ops
    if not (ops and stock and result.one_host):
        return ops
    real_ms, busy = result.one_host.median_ms, _busy_ms(stock)
    scale = real_ms / max(real_ms, sum(busy[task] for task in _path(stock)))
    missed_ms = max(0.0, real_ms - sum(busy.values()))
    start_ms = min(missed_ms / len(stock), _MOST_TO_START_MS)
    ops = tuple(replace(op, ms=op.ms * scale + start_ms) for op in ops)
    missed_ms -= start_ms * len(stock)
    if missed_ms < max(_LEAST_UNSEEN_MS, real_ms / 2):
        return ops
    return (*ops, TracedOp(UNSEEN, "", _path(ops)[0], (), 0, False, missed_ms))


def _busy_ms(ops: Sequence[TracedOp]) -> dict[str, float]:
    busy: dict[str, float] = defaultdict(float)
    for op in ops:
        busy[op.task] += op.ms
    return busy


def _path(ops: Sequence[TracedOp]) -> list[str]:
    """The task that steps, and the busiest other one, for which it waits."""
    counts, busy = Counter(op.task for op in ops), _busy_ms(ops)
    main = min(counts, key=lambda task: (task.startswith("/job:ps/"), -counts[task]))
    return [main, *sorted(counts.keys() - {main}, key=lambda task: (-busy[task], task))[:1]]


def break_down(step: Step, step_ms: float) -> Breakdown:
    """Tracing stretches the gaps between ops far more than the ops. So waiting is not read from
    the trace: it is what the ops leave of the timed step."""
    working = [(op, kind) for op in step.ops if (kind := step.kind(op)) != Kind.WAITING]
    busy: dict[str, Times] = defaultdict(lambda: dict.fromkeys(Kind, 0.0))
    for op, kind in working:
        busy[op.task][kind] += op.ms
    path = _path(step.ops)
    others = {op.task for op in step.ops} - {path[0]}
    together = {kind: sum(busy[task][kind] for task in path) for kind in Kind}
    # Ops that were slower under the tracer, or tasks that worked at once, cannot overfill a step.
    scale = step_ms / max(step_ms, sum(together.values()))

    def filled(times: Times) -> Times:
        scaled = {kind: ms * scale for kind, ms in times.items()}
        return scaled | {Kind.WAITING: max(0.0, step_ms - sum(scaled.values()))}

    costs: dict[tuple[Kind, str], float] = defaultdict(float)
    op_ms = {}
    for op, kind in working:
        if op.task in path:
            op_ms[op.name] = op.ms * scale
            costs[kind, step.owner(op)] += op.ms * scale
    return Breakdown(
        {task: filled(busy[task]) for task in (path[0], *sorted(others))},
        filled(together),
        sorted((Cost(*key, ms) for key, ms in costs.items()), key=lambda cost: -cost.ms),
        op_ms,
    )
