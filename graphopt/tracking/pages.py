"""The reports of a run and of a sweep, each one HTML file that stands alone."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any

import jinja2

from graphopt.config.export import as_text
from graphopt.config.schema import flatten
from graphopt.experiment import summary
from graphopt.experiment.explain import Explanation
from graphopt.experiment.explain.loads import host_name
from graphopt.experiment.explain.skips import node_of
from graphopt.experiment.explain.study import Study
from graphopt.experiment.explain.work import Kind
from graphopt.experiment.ranking import Ranking
from graphopt.experiment.result import Measurement, RunResult
from graphopt.pass_report import PassReport, Rewrite, Transfer
from graphopt.tracking import charts

MAX_ROWS = 12


def run_page(
    explanation: Explanation, name: str, settings: Mapping[str, str], sweep_page: str | None = None
) -> str:
    """`sweep_page` is the path from this page to that of its sweep."""
    study, result = explanation.study, explanation.study.result
    timed = {"Stock": result.baseline.times, "Optimized": result.optimized.times}
    steps = {label: times.all_ms for label, times in timed.items() if times}
    medians = timed | {f"Stock {summary.alone(result)}": result.one_host}
    loads = study.optimized.loads
    breakdowns = {"Stock": study.stock.times, "Optimized": study.optimized.times}
    return _template("run.html").render(
        title=name,
        subject=summary.subject(result).removeprefix(name),
        back=sweep_page,
        verdict=summary.verdict(result),
        outcome=summary.outcome(result.speedup, result.report.changed),
        notes=summary.notes(result),
        explanation=explanation,
        study=study,
        result=result,
        medians={label: times.median_ms for label, times in medians.items() if times},
        breakdowns=breakdowns if all(breakdowns.values()) else {},
        kinds=[k for k in Kind if any(each and each.step[k] for each in breakdowns.values())],
        comparison=summary.comparison(result),
        histogram=charts.histogram(steps) if steps else None,
        ps_tasks=sorted(loads, key=lambda task: -loads[task].bytes),
        routes=_routes(result),
        passes=[_pass_row(done) for done in result.report.passes],
        left=_transfers_left(study),
        settings={**summary.tags(result), **settings},
    )


def sweep_page(ranking: Ranking, name: str, best_yaml: str | None) -> str:
    plots = {}
    if leader := ranking.leader:
        shown = [p for p in ranking.ranked if bool(p.speedup) == ranking.timed]
        for key in leader.values:
            points = [point for point in shown if key in point.values]
            plots[key] = charts.against_key(points, key, leader)
    return _template("sweep.html").render(
        title=name,
        subject=f"{len(ranking.points)} point{'s' * (len(ranking.points) != 1)}",
        back=None,
        verdict=ranking.verdict(),
        outcome=ranking.outcome,
        notes=ranking.notes(),
        ranking=ranking,
        plots=plots,
        best_yaml=best_yaml,
    )


def unfinished_sweep_page(name: str) -> str:
    verdict = "This sweep has not ended. Its ranking will replace this page."
    return _template("base.html").render(
        title=name, subject="", back=None, verdict=verdict, outcome="even", notes=[]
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
    environment.filters |= {"size": summary.size, "host": host_name, "count_of": "{:,}".format}
    environment.globals["most"] = MAX_ROWS
    return environment.get_template(name)


def _route(transfer: Transfer) -> str:
    return f"{host_name(transfer.source)} → {host_name(transfer.destination)}"


def _routes(result: RunResult) -> list[dict[str, Any]]:
    """The messages and bytes of both steps on each route, busiest first."""

    def totals(side: Measurement) -> tuple[Counter[str], Counter[str]]:
        sizes: Counter[str] = Counter()
        for transfer in side.transfers:
            sizes[_route(transfer)] += transfer.bytes
        return Counter(map(_route, side.transfers)), sizes

    messages, sizes = zip(totals(result.baseline), totals(result.optimized), strict=True)
    rows: list[dict[str, Any]] = [
        {"name": name, "transfers": [m[name] for m in messages], "bytes": [s[name] for s in sizes]}
        for name in messages[0] | messages[1]
    ]
    return sorted(rows, key=lambda row: -sum(row["bytes"]))


def _pass_row(done: PassReport) -> dict[str, Any]:
    return {
        "name": done.name,
        "seconds": done.seconds,
        "made": Counter(rewrite.kind for rewrite in done.rewrites).most_common(),
        "details": {key: as_text(value) for key, value in flatten(done.details).items()},
    }


def _origin(done: PassReport, rewrite: Rewrite) -> tuple[str, str]:
    """Why a transfer that a pass made is there, and the setting that would change it."""
    if rewrite.kind == "pack":
        return f"it is a pack of {rewrite.detail}", f"passes.{done.name}.bucket_bytes"
    return f"{done.name} made it: {rewrite.kind}", f"passes.{done.name}.enabled"


def _transfers_left(study: Study) -> list[dict[str, str]]:
    """The largest transfers of the optimized graph, and why each is still there."""
    result = study.result
    causes = {transfer: cause for cause in study.skipped[::-1] for transfer in cause.transfers}
    made = {
        node_of(rewrite.subject): _origin(done, rewrite)
        for done in result.report.passes
        for rewrite in done.rewrites
    }
    largest = sorted(result.optimized.transfers, key=lambda transfer: -transfer.bytes)
    rows = []
    for transfer in largest[:MAX_ROWS]:
        node = node_of(transfer.tensor)
        unknown = "a pass made it" if "graphopt/" in node else "no enabled pass dealt with it"
        reason, setting = made.get(node, (unknown, "pipeline"))
        if cause := causes.get(transfer):
            reason, setting = cause.reason, cause.setting or ""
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
