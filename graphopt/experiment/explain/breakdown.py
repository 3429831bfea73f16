"""Where the time of a step goes: traced ops, held against the step time without a tracer."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from graphopt.experiment.explain.work import Kind, Step

Times = dict[Kind, float]  # in ms; they add up to the median step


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


def break_down(step: Step, step_ms: float) -> Breakdown:
    """Tracing stretches the gaps between ops far more than the ops. So waiting is not read from
    the trace: it is what the ops leave of the timed step."""
    working = [(op, kind) for op in step.ops if (kind := step.kind(op)) != Kind.WAITING]
    busy: dict[str, Times] = defaultdict(lambda: dict.fromkeys(Kind, 0.0))
    for op, kind in working:
        busy[op.task][kind] += op.ms
    counts = Counter(op.task for op in step.ops)
    main, *others = sorted(counts, key=lambda task: (task.startswith("/job:ps/"), -counts[task]))
    path = [main, *sorted(others, key=lambda task: -sum(busy[task].values()))[:1]]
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
        {task: filled(busy[task]) for task in (main, *sorted(others))},
        filled(together),
        sorted((Cost(*key, ms) for key, ms in costs.items()), key=lambda cost: -cost.ms),
        op_ms,
    )
