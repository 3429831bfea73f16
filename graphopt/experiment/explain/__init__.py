"""Why a step takes the time that it does, and what to try next. It needs no TensorFlow."""

import textwrap
from dataclasses import asdict, dataclass
from typing import Any

from graphopt.config.run import RunConfig
from graphopt.experiment import summary
from graphopt.experiment.explain import finding
from graphopt.experiment.explain.advice import Advice, ranked
from graphopt.experiment.explain.loads import balance
from graphopt.experiment.explain.remedies import REMEDIES
from graphopt.experiment.explain.study import Study
from graphopt.experiment.result import RunResult


@dataclass(frozen=True)
class Explanation:
    study: Study
    findings: list[str]  # the one that matters most comes first
    gain: str | None
    basis: str
    balance: str | None  # of the ps tasks
    advice: list[Advice]  # by the time that it could save

    def headlines(self) -> list[str]:
        """The top findings and the best advice, for where there is no room for the page."""
        lines = [*filter(None, [self.gain]), *self.findings]
        if finding.is_compute_bound(self.study):
            return lines if summary.is_faster(self.study.result) else self.findings
        for best in self.advice[:1]:
            lines.append(f"Try next, to save {best.saving}: {best.title}. {best.why}")
            lines.append(textwrap.indent(best.paste, "    "))
        return lines

    def to_dict(self) -> dict[str, Any]:
        sides = {"baseline": self.study.stock, "optimized": self.study.optimized}
        return {
            "findings": self.findings,
            "advice": [asdict(each) for each in self.advice],
            "breakdown_ms": {name: side.times.tasks for name, side in sides.items() if side.times},
        }


def explain(result: RunResult, config: RunConfig) -> Explanation:
    study = Study.of(result)
    ours, findings = study.optimized, [finding.largest_cost(study)]
    if study.imbalance and not finding.is_compute_bound(study):
        findings.append(study.imbalance.text)
    return Explanation(
        study,
        list(filter(None, findings)),
        finding.gain_taken(result),
        finding.basis(study),
        study.imbalance.text if study.imbalance else balance(ours.loads, result, ours.step),
        ranked(REMEDIES, study, config),
    )
