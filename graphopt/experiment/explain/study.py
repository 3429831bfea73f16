"""What a run's measurements show, before any conclusion is drawn from them."""

from dataclasses import dataclass

from graphopt.experiment.explain.breakdown import Breakdown, break_down, calibrated
from graphopt.experiment.explain.loads import Imbalance, Load, find_imbalance, loads_of, ps_tasks
from graphopt.experiment.explain.skips import Cause, causes_of
from graphopt.experiment.explain.wire import Wire
from graphopt.experiment.explain.work import Kind, Step
from graphopt.experiment.result import Measurement, RunResult


@dataclass(frozen=True)
class Side:
    step: Step | None  # if it was traced
    times: Breakdown | None  # if it was timed too
    loads: dict[str, Load]  # by ps task


@dataclass(frozen=True)
class Study:
    result: RunResult
    stock: Side
    optimized: Side
    # The rest is about the optimized step.
    wire: Wire
    step_ms: float  # its median or, with no timing, the typical cost of its transfers
    imbalance: Imbalance | None
    skipped: list[Cause]

    @property
    def messages(self) -> str:
        return "collectives" if self.result.mirrored else "transfers"

    @classmethod
    def of(cls, result: RunResult) -> Study:
        tasks, ours = ps_tasks(result), result.optimized

        def side(measured: Measurement, step: Step | None) -> Side:
            timed = measured.times
            times = break_down(step, timed.median_ms) if step and timed else None
            return Side(step, times, loads_of(measured, tasks, times))

        before, after = (calibrated(each.ops, result) for each in (result.baseline, ours))
        stock = side(result.baseline, Step(before) if before else None)
        step = Step(after, result.report.layouts, stock.step) if after else None
        optimized = side(ours, step)

        wire = Wire.of(ours.transfers)
        step_ms = ours.times.median_ms if ours.times else wire.total_ms
        if optimized.times:
            wire = Wire.of(ours.transfers, optimized.times.step[Kind.WAITING])
        elif ours.times:
            above_one_host = step_ms - result.one_host.median_ms if result.one_host else 0
            wire = Wire.of(ours.transfers, min(step_ms, max(wire.total_ms, above_one_host)))
        imbalance = find_imbalance(optimized.loads, result, step)
        skipped = causes_of(result, wire, optimized.times)
        return cls(result, stock, optimized, wire, step_ms, imbalance, skipped)
