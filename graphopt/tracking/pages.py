"""The reports of a run and of a sweep, each one HTML file that stands alone."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jinja2

from graphopt.config.export import as_text
from graphopt.config.schema import flatten
from graphopt.experiment import summary
from graphopt.experiment.ranking import Ranking
from graphopt.experiment.result import Measurement, RunResult
from graphopt.pass_report import PassReport, Rewrite, Transfer

MAX_BARS = 12
MAX_TRANSFERS = 12


def run_page(result: RunResult, name: str, settings: Mapping[str, str]) -> str:
    from graphopt.tracking import charts  # Matplotlib is slow to import

    sides = result.baseline, result.optimized
    before, after = result.baseline.times, result.optimized.times

    def bars(panels: Mapping[str, Callable[[Measurement], Counter[str]]]) -> dict[str, Any]:
        pairs = {title: (count(sides[0]), count(sides[1])) for title, count in panels.items()}
        pairs = {title: pair for title, pair in pairs.items() if any(pair)}
        weights = sum((side for pair in pairs.values() for side in pair), Counter[str]())
        labels = sorted((label for label, _ in weights.most_common(MAX_BARS)), key=_natural)
        image = charts.bars(labels, pairs) if labels else None
        return {"image": image, "hidden": len(weights) - len(labels)}

    stores = {host for side in sides for host in side.stored_bytes}

    def routes(transfer: Transfer) -> list[str]:
        return [_route(transfer)]

    def ps_ends(transfer: Transfer) -> list[str]:
        ends = transfer.source, transfer.destination
        return [_host(end) for end in ends if end in stores or end.startswith("/job:ps/")]

    return _template("run.html").render(
        title=name,
        subject=summary.subject(result).removeprefix(name),
        verdict=summary.verdict(result),
        outcome=summary.outcome(result.speedup, result.report.changed),
        notes=summary.notes(result),
        comparison=summary.comparison(result),
        steps=charts.step_times(before.all_ms, after.all_ms) if before and after else None,
        traffic=bars(_traffic(routes)),
        load=bars(_traffic(ps_ends) | {"Bytes stored": _stored}),
        counted=result.optimized.counted,
        passes=[_pass_row(done) for done in result.report.passes],
        left=_transfers_left(result),
        left_total=len(result.optimized.transfers),
        traced=result.optimized.trace is not None,
        settings={**summary.tags(result), **settings},
    )


def sweep_page(ranking: Ranking, name: str, best_yaml: str | None) -> str:
    from graphopt.tracking import charts

    plots = {}
    if leader := ranking.leader:
        shown = [p for p in ranking.points if p.metrics and bool(p.speedup) == ranking.timed]
        for key in leader.values:
            points = [point for point in shown if key in point.values]
            plots[key] = charts.against_key(points, key, leader)
    return _template("sweep.html").render(
        title=name,
        subject=f"{len(ranking.points)} point{'s' * (len(ranking.points) != 1)}",
        verdict=ranking.verdict(),
        outcome=ranking.outcome,
        notes=ranking.notes(),
        ranking=ranking,
        plots=plots,
        best_yaml=best_yaml,
    )


@functools.cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("graphopt.tracking"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(name)


def _host(name: str) -> str:
    """ "ps 0" for "/job:ps/task:0"."""
    return re.sub(r"/(job|task|device):|/replica:0", " ", name).replace("  ", " ").strip()


def _route(transfer: Transfer) -> str:
    return f"{_host(transfer.source)} → {_host(transfer.destination)}"


def _natural(label: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in label.split()]


def _traffic(
    labels: Callable[[Transfer], Iterable[str]],
) -> dict[str, Callable[[Measurement], Counter[str]]]:
    """How to count messages and bytes, under the labels that each transfer belongs to."""

    def total(side: Measurement, weigh: Callable[[Transfer], int]) -> Counter[str]:
        totals: Counter[str] = Counter()
        for transfer in side.transfers:
            totals.update(dict.fromkeys(labels(transfer), weigh(transfer)))
        return totals

    return {
        "Transfers a step": lambda side: total(side, lambda transfer: 1),
        "Bytes a step": lambda side: total(side, lambda transfer: transfer.bytes),
    }


def _stored(side: Measurement) -> Counter[str]:
    return Counter({_host(host): count for host, count in side.stored_bytes.items()})


def _pass_row(done: PassReport) -> dict[str, Any]:
    return {
        "name": done.name,
        "seconds": done.seconds,
        "made": Counter(rewrite.kind for rewrite in done.rewrites).most_common(),
        "left": Counter((skip.reason, skip.setting) for skip in done.skipped).most_common(),
        "details": {key: as_text(value) for key, value in flatten(done.details).items()},
    }


def _origin(done: PassReport, rewrite: Rewrite) -> tuple[str, str]:
    """Why a transfer that a pass made is there, and the setting that would change it."""
    if rewrite.kind == "pack":
        return f"it is a pack of {rewrite.detail}", f"passes.{done.name}.bucket_bytes"
    return f"{done.name} made it: {rewrite.kind}", f"passes.{done.name}.enabled"


def _transfers_left(result: RunResult) -> list[dict[str, str]]:
    """The largest transfers of the optimized graph, and why each is still there."""
    skips = result.report.why_left()
    made = {
        rewrite.subject.partition(":")[0]: _origin(done, rewrite)
        for done in result.report.passes
        for rewrite in done.rewrites
    }
    largest = sorted(result.optimized.transfers, key=lambda transfer: -transfer.bytes)
    rows = []
    for transfer in largest[:MAX_TRANSFERS]:
        node = transfer.tensor.lstrip("^").partition(":")[0]
        reason, setting = made.get(node, ("no enabled pass dealt with it", "pipeline"))
        if skip := skips.get(transfer.tensor) or skips.get(node):
            reason, setting = skip.reason, skip.setting or ""
        rows.append(
            {
                "tensor": transfer.tensor,
                "route": _route(transfer),
                "size": summary.size(transfer.bytes),
                "reason": reason,
                "setting": setting,
            }
        )
    return rows
