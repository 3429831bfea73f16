"""The rewrites that were not made, grouped by cause."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

from graphopt.experiment.explain.breakdown import Breakdown
from graphopt.experiment.explain.wire import Wire
from graphopt.experiment.result import RunResult
from graphopt.pass_report import Transfer

_CALL = re.compile(r"(Func/)?(Stateful)?PartitionedCall(_\d+)?/")  # that runs an optimized function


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
        return wire.ms(sent[subject]) + op_ms.get(node_of(subject), 0)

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
    counted_names = {_CALL.sub("", each.tensor) for each in counted}
    expected_names = {each.tensor for each in expected}
    missing: dict[Transfer, list[str]] = defaultdict(list)
    for transfer in expected:
        if transfer.tensor not in counted_names:
            missing[replace(transfer, tensor="")].append(transfer.tensor)
    sent: defaultdict[str, list[Transfer]] = defaultdict(list)
    for transfer in counted:
        tensor, alike = _CALL.sub("", transfer.tensor), missing[replace(transfer, tensor="")]
        if tensor not in expected_names and alike:
            tensor = alike.pop()
        for name in {tensor, node_of(tensor)}:
            sent[name].append(transfer)
    return sent


def node_of(tensor: str) -> str:
    """As the passes knew it."""
    return _CALL.sub("", tensor).lstrip("^").partition(":")[0]
