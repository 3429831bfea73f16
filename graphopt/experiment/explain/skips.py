"""The rewrites that were not made, grouped by cause."""

from collections import defaultdict
from dataclasses import dataclass, replace

from graphopt.experiment.explain.breakdown import Breakdown
from graphopt.experiment.explain.wire import Wire
from graphopt.experiment.result import RunResult
from graphopt.pass_report import Transfer


@dataclass(frozen=True)
class Cause:
    reason: str
    setting: str | None  # the config key that would change it
    passes: tuple[str, ...]
    subjects: tuple[str, ...]  # costliest first
    transfers: tuple[Transfer, ...]  # those of the optimized step that it leaves
    ms: float  # the estimated cost of those, and of the ops that it names


def causes_of(result: RunResult, wire: Wire, times: Breakdown | None) -> list[Cause]:
    """Costliest first."""
    sent = _transfers_by_name(result)
    op_ms = times.op_ms if times else {}

    def cost(subject: str) -> float:
        return wire.ms(sent[subject]) + op_ms.get(_node(subject), 0)

    groups: dict[tuple[str, str | None], list[tuple[str, str]]] = defaultdict(list)
    for done in result.report.passes:
        for skip in done.skipped:
            groups[skip.reason, skip.setting].append((done.name, skip.subject))
    causes = []
    for (reason, setting), members in groups.items():
        passes, named = (tuple(dict.fromkeys(column)) for column in zip(*members, strict=True))
        subjects = tuple(sorted(named, key=lambda subject: -cost(subject)))
        left = tuple(dict.fromkeys(transfer for name in subjects for transfer in sent[name]))
        causes.append(Cause(reason, setting, passes, subjects, left, sum(map(cost, subjects))))
    return sorted(causes, key=lambda cause: (-cause.ms, -len(cause.subjects)))


def _transfers_by_name(result: RunResult) -> defaultdict[str, list[Transfer]]:
    """Under the names that the passes knew, of tensors and of their nodes.

    Grappler removes identities, so a transfer with an unknown name takes that of one which the
    passes expected on the same route, with the same size.
    """
    counted, expected = result.optimized.transfers, result.report.after.transfers
    counted_names, expected_names = ({each.tensor for each in side} for side in (counted, expected))
    missing: dict[Transfer, list[str]] = defaultdict(list)
    for transfer in expected:
        if transfer.tensor not in counted_names:
            missing[replace(transfer, tensor="")].append(transfer.tensor)
    sent: defaultdict[str, list[Transfer]] = defaultdict(list)
    for transfer in counted:
        tensor, alike = transfer.tensor, missing[replace(transfer, tensor="")]
        if tensor not in expected_names and alike:
            tensor = alike.pop()
        for name in {tensor, _node(tensor)}:
            sent[name].append(transfer)
    return sent


def _node(subject: str) -> str:
    return subject.lstrip("^").partition(":")[0]
