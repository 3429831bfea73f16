"""What to try next. Each remedy looks for one condition, and says how much it could save."""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from graphopt.config.run import RunConfig
from graphopt.experiment import summary
from graphopt.experiment.explain.study import Study

_WORTH_TRYING = 0.03  # of the step


@dataclass(frozen=True)
class Advice:
    title: str
    why: str  # with what it would cost the user, if anything
    saves_ms: float  # an estimate, and at best
    overrides: tuple[str, ...] = ()  # words to add to the same command
    code: str = ""  # or a change to the model
    elsewhere: bool = False  # it is about bytes, which cost little between tasks on one machine

    @property
    def saving(self) -> str:
        where = " on a real network (little or none here)" if self.elsewhere else ""
        return f"up to {summary.roughly(self.saves_ms)} ms a step{where}"

    @property
    def paste(self) -> str:
        return self.code or shlex.join(self.overrides)


Remedy = Callable[[Study, RunConfig], Iterator[Advice]]


def ranked(remedies: list[Remedy], study: Study, config: RunConfig) -> list[Advice]:
    if not study.result.optimized.counted:  # nothing ran
        return []
    found = (advice for remedy in remedies for advice in remedy(study, config))
    worthwhile = (advice for advice in found if advice.saves_ms > _WORTH_TRYING * study.step_ms)
    return sorted(worthwhile, key=lambda advice: (advice.elsewhere, -advice.saves_ms))
