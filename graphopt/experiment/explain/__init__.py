"""Why a step takes the time that it does, and what to try next. It needs no TensorFlow."""

import textwrap
from dataclasses import dataclass

from graphopt.config.run import RunConfig
from graphopt.experiment.explain import finding
from graphopt.experiment.explain.advice import Advice, ranked
from graphopt.experiment.explain.remedies import REMEDIES
from graphopt.experiment.explain.study import Study
from graphopt.experiment.result import RunResult


@dataclass(frozen=True)
class Explanation:
    study: Study
    findings: list[str]  # the one that matters most comes first
    gain: str | None
    basis: str
    advice: list[Advice]  # by the time that it could save

    def headlines(self) -> list[str]:
        """The top findings and the best advice, for where there is no room for the page."""
        if finding.is_compute_bound(self.study):
            return self.findings
        lines = [*filter(None, [self.gain]), *self.findings]
        for best in self.advice[:1]:
            lines.append(
                f"Try next, to save up to {best.saves_ms:.2g} ms: {best.title}. {best.why}"
            )
            lines.append(textwrap.indent(best.paste, "    "))
        return lines


def explain(result: RunResult, config: RunConfig) -> Explanation:
    study = Study.of(result)
    findings = [finding.largest_cost(study)]
    if study.imbalance and not finding.is_compute_bound(study):
        findings.append(study.imbalance.text)
    return Explanation(
        study,
        list(filter(None, findings)),
        finding.gain_taken(result),
        finding.basis(study),
        ranked(REMEDIES, study, config),
    )
