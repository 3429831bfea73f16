"""What `compare` found."""

from dataclasses import dataclass, field

from graphopt.experiment import summary
from graphopt.experiment.result import Speedup, StepTimes, Verification
from graphopt.pass_report import Report


@dataclass(frozen=True)
class Comparison:
    """Under GRAPHOPT_DISABLE=1 it has `notes` alone."""

    notes: tuple[str, ...]  # what was verified, and what became of the variables
    speedup: Speedup | None = None
    stock: StepTimes | None = field(default=None, repr=False)
    optimized: StepTimes | None = field(default=None, repr=False)
    verification: Verification | None = None
    report: Report | None = field(default=None, repr=False)
    steps: int = 0  # calls of either version
    is_first_worker: bool = True

    def __str__(self) -> str:
        if not (self.speedup and self.stock and self.optimized and self.report):
            return "\n".join(self.notes)
        step = (
            f"A step takes {self.stock.median_ms:.2f} ms stock and {self.optimized.median_ms:.2f} "
            f"ms optimized. It is {self.report.in_one_line()}."
        )
        return "\n".join([summary.timed(self.speedup, self.report.changed), step, *self.notes])

    def metrics(self) -> dict[str, float]:
        """Under the names that the runner gives them. The first step is not timed apart."""
        found: dict[str, float] = {}
        for figures in (self.speedup, self.verification):
            found |= figures.metrics() if figures else {}
        for side, times in (("baseline", self.stock), ("optimized", self.optimized)):
            found |= times.metrics(side) if times else {}
        return {key: value for key, value in found.items() if "first_step" not in key}

    def log_to_mlflow(self) -> str | None:
        """Logs to the active MLflow run, or else to a new one, and returns that run's id.

        Of mirrored workers only the first logs.
        """
        if not (self.speedup and self.is_first_worker):
            return None
        from graphopt.tracking.in_job import log_in_job

        verified = str(self.verification is not None).lower()
        return log_in_job(self.metrics(), {"verified": verified, "comparison": str(self)})
