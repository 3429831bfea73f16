"""The last guard against a slower step: the default passes may not raise a graph's traffic."""

from dataclasses import replace

from graphopt.analysis.costs import message_us
from graphopt.pass_report import GraphStats, PassReport, Report

_MORE_BYTES = 1.5  # estimates of dynamic sizes are no finer than this


def raises_traffic(report: Report) -> bool:
    """More messages are fine if they save enough bytes, and the other way round."""
    before, after = report.before, report.after
    grew = len(after.transfers) > len(before.transfers)
    grew = grew or _bytes(after) > _MORE_BYTES * _bytes(before)
    return grew and _time_us(after) > _time_us(before)


def withdrawn(report: Report, stage: str, subject: str) -> Report:
    """The report of keeping the original after all."""
    guard = PassReport(stage)
    guard.skip(subject, "the rewrites would raise its traffic, so the original is kept")
    passes = [replace(done, rewrites=[], skipped=[], details={}) for done in report.passes]
    return Report(report.before, report.before, [guard, *passes])


def _bytes(stats: GraphStats) -> int:
    return sum(transfer.bytes for transfer in stats.transfers)


def _time_us(stats: GraphStats) -> float:
    return sum(message_us(transfer.bytes) for transfer in stats.transfers)
