"""The tables of docs/benchmarks.md. Each stands between two comments that name it."""

import json
import re
from pathlib import Path

from benchmarks.cases import CASES, HEADLINE

PAGE = Path(__file__).resolve().parents[2] / "docs" / "benchmarks.md"
RESULTS = PAGE.with_suffix(".json")
README = PAGE.parents[1] / "README.md"


def both(figure, form=",.0f"):
    return f"{{baseline/{figure}:{form}}} to {{optimized/{figure}:{form}}}"


SPEED = {
    "Speed-up (95% interval)": "**{speedup:.2f}x** ({speedup_low:.2f}-{speedup_high:.2f})",
    "Stock, ms": "{baseline/step_ms:.1f}",
    "Optimized, ms": "{optimized/step_ms:.1f}",
}
TRANSFERS = {"Transfers": both("transfers")}
ON_PS = SPEED | {"Stock on one host, ms": "{one_host/step_ms:.1f}"} | TRANSFERS
COLUMNS = {
    "mirrored": SPEED
    | {"With no exchange, ms": "{one_host/step_ms:.1f}", "Collectives": both("collectives")},
    "functions": ON_PS,
    "graphs": ON_PS,
    "one-host": SPEED,
    "jobs": SPEED,
    "hosts": SPEED
    | {"Round trip, ms": "{round_trip_ms:.2f}", "Steps a second": both("steps_per_s", ".1f")}
    | TRANSFERS,
    "gpu": {"Copies to or from the GPU": both("copies")},
    "bytes": {"To the worker, kB": both("received_kb"), "From the worker, kB": both("sent_kb")},
    "balance": {
        "Fullest ps task over the mean": both("fullest", ".2f"),
        "Busiest over the mean": both("busiest", ".2f"),
    },
    "control": SPEED | TRANSFERS,
    "cost": {
        "Optimizing, s": "{optimize_s:.2f}",
        "`import_graph_def`, s": "{import_s:.2f}",
        "Nodes": "{baseline/nodes:,}",
        "Stock's first step, s": "{baseline/first_step_s:.2f}",
        "Optimized first step, s": "{optimized/first_step_s:.2f}",
    },
    "memory": {
        "Largest task after 100 steps, MB": "{early_mb:,.0f}",
        "Most that a process grew by step 10,000, MB": "{growth_mb:,.0f}",
    },
}


def table(title, results):
    """A row for each of its cases that has figures, and a line for each that failed."""
    names = [name for name, case in CASES.items() if title in case.tables and name in results]
    failed = [name for name in names if "error" in results[name]]
    rows = {
        name: {heading: _cell(form, results[name]) for heading, form in COLUMNS[title].items()}
        for name in names
        if name not in failed
    }
    headings = [each for each in COLUMNS[title] if any(row[each] for row in rows.values())]
    lines = [["Case", *headings], ["---", *["---:"] * len(headings)]] if rows else []
    lines += [[f"`{name}`", *map(row.get, headings)] for name, row in rows.items()]
    parts = ["\n".join(f"| {' | '.join(line)} |" for line in lines)]
    parts += [f"`{name}` failed: {results[name]['error']}" for name in failed]
    return "\n\n".join(filter(None, parts))


def headline(results):
    lines = ["| Model | Speed-up | Transfers or collectives a step |", "| --- | ---: | ---: |"]
    for name, label in HEADLINE.items():
        figures = results.get(name, {})
        messages = _cell(both("collectives"), figures) or _cell(both("transfers"), figures)
        lines.append(f"| {label} | {_cell('{speedup:.1f}x', figures)} | {messages} |")
    return "\n".join(lines)


def publish(new, pages=(PAGE, README), store=RESULTS):
    """Keeps these cases' results beside the others, and rewrites the pages' tables."""
    results = (json.loads(store.read_text()) if store.exists() else {}) | new
    results = {name: _shown(name, results[name]) for name in CASES if name in results}
    rows = (f" {json.dumps(name)}: {json.dumps(figures)}" for name, figures in results.items())
    store.write_text("{\n" + ",\n".join(rows) + "\n}\n")

    def filled(found):
        text = headline(results) if found[1] == "headline" else table(found[1], results)
        return f"<!-- {found[1]} -->\n{text}\n<!-- end -->"

    for page in pages:
        page.write_text(re.sub(r"(?s)<!-- ([\w-]+) -->.*?<!-- end -->", filled, page.read_text()))


def _shown(name, figures):
    forms = str([COLUMNS[title] for title in CASES[name].tables])
    return {key: value for key, value in figures.items() if key == "error" or f"{{{key}:" in forms}


def _cell(form, figures):
    try:
        return form.format_map(figures)
    except KeyError:
        return ""
