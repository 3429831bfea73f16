"""What the command shows: progress on standard error, results on standard output."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Column, Table

from graphopt.experiment import summary
from graphopt.experiment.explain import Explanation
from graphopt.experiment.ranking import Ranking
from graphopt.experiment.result import Progress, RunResult
from graphopt.tracking.record import REPORT, Record

_STYLES = {"faster": "bold green", "slower": "bold red", "even": "bold"}


def _console(stderr: bool = False) -> Console:
    """Names and overrides are users' text, so nothing is read as markup."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 160
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def _plain(text: str) -> str:
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def say(text: str = "", style: str | None = None, stderr: bool = False) -> None:
    _console(stderr).print(_plain(text), style=style, soft_wrap=True)


@contextmanager
def progress_bar(label: str = "", live: bool = True) -> Iterator[Progress]:
    """A bar on a terminal. In a log, a single run prints a line a stage and a sweep none."""
    console = _console(stderr=True)
    columns = (
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
    )
    hidden = not (live and console.is_terminal)
    with bars.Progress(
        *columns, console=console, transient=True, disable=hidden, refresh_per_second=4
    ) as bar:
        current = None

        def update(stage: str, done: int, total: int | None) -> None:
            nonlocal current
            if stage != current:
                current = stage
                for task in bar.task_ids:
                    bar.remove_task(task)
                bar.add_task(_plain(f"{label}{stage}"), total=total)
                if hidden and not label:
                    say(f"{stage}...", stderr=True)
            bar.update(bar.task_ids[0], completed=done, total=total)

        yield update


def show_result(result: RunResult, explanation: Explanation) -> None:
    _table([summary.subject(result), "Stock", "Optimized"], summary.comparison(result), range(1, 3))
    outcome = summary.outcome(result.speedup, result.report.changed)
    _conclusion(summary.verdict(result), outcome, summary.notes(result))
    if lines := explanation.headlines():
        say()
        say("\n".join(lines))


def show_ranking(ranking: Ranking) -> None:
    if ranking.points:
        rows = [[r.place, f"{r.label}\n{r.remark}".strip(), *r.figures] for r in ranking.rows()]
        headings = ["Rank", "Point", *ranking.headings]
        _table(headings, rows, range(2, len(headings)))
    _conclusion(ranking.verdict(), ranking.outcome, ranking.notes())


def show_places(record: Record, output: str | None) -> None:
    """Says where the results went, naming only what was really written."""
    saved = {path.name: str(path) for path in record.files}
    places = {"Output": output, "Config": saved.get("best.yaml"), "Report": saved.get(REPORT)}
    if record.store and record.run_id and not record.problems:
        places["MLflow"] = record.store.where(record.view)
    say()
    for label, place in places.items():
        if place:
            say(f"{label}: {place}")


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]], numbers: range) -> None:
    columns = [
        Column(_plain(heading), justify="right", no_wrap=True)
        if index in numbers
        else Column(_plain(heading), overflow="fold")
        for index, heading in enumerate(headings)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*map(_plain, row))
    _console().print(table)


def _conclusion(verdict: str, outcome: str, notes: Sequence[str]) -> None:
    say(verdict, _STYLES[outcome])
    for note in notes:
        say(note)
