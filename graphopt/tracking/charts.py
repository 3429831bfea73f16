"""The geometry of the reports' plots. The pages draw them as HTML, which follows the reader's
width and theme, and keeps its labels as text."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from graphopt.experiment.ranking import Point

_BINS = 60
_MOST_ROWS = 12  # a search's values are grouped into this many ranges
_TICKS = 5


@dataclass(frozen=True)
class Axis:
    """From 0 to a round number."""

    end: float
    ticks: list[float]

    @classmethod
    def up_to(cls, value: float) -> Axis:
        least = (value or 1) / _TICKS
        unit = 10.0 ** math.floor(math.log10(least))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
        count = math.ceil((value or 1) / step)
        return cls(count * step, [index * step for index in range(count + 1)])

    def percent(self, value: float) -> str:
        return f"{100 * value / self.end:.2f}%"


@dataclass(frozen=True)
class Histogram:
    axis: Axis
    heights: dict[str, list[float]]  # of each series, as shares of the tallest bar


def histogram(series: Mapping[str, Sequence[float]]) -> Histogram:
    # One stalled step would squeeze all others into a single bar.
    nearly_all = (statistics.quantiles(each, n=50, method="inclusive") for each in series.values())
    axis = Axis.up_to(max(cuts[-1] for cuts in nearly_all))
    counts = {
        name: Counter(min(int(value / axis.end * _BINS), _BINS - 1) for value in values)
        for name, values in series.items()
    }
    tallest = max(max(each.values()) for each in counts.values())
    heights = {name: [each[i] / tallest for i in range(_BINS)] for name, each in counts.items()}
    return Histogram(axis, heights)


@dataclass(frozen=True)
class Dot:
    name: str
    low: float
    value: float
    high: float
    leads: bool


@dataclass(frozen=True)
class DotPlot:
    axis: Axis
    stock: float
    rows: dict[str, list[Dot]]


def against_key(points: Sequence[Point], key: str, leader: Point) -> DotPlot:
    """Each point's speed-up or, with no timing, its transfers, in a row for its value of `key`."""
    labels = _row_labels([point.values[key] for point in points])
    rows: dict[str, list[Dot]] = defaultdict(list, {label: [] for label in labels.values()})
    for point in points:
        speedup, count = point.speedup, point.metrics["optimized/transfers"]
        figures = (speedup.low, speedup.ratio, speedup.high) if speedup else (count, count, count)
        dot = Dot(f"#{point.number} {point.name}", *figures, point is leader)
        rows[labels[point.values[key]]].append(dot)
    stock = 1 if leader.speedup else leader.metrics["baseline/transfers"]
    furthest = max(dot.high for dots in rows.values() for dot in dots)
    return DotPlot(Axis.up_to(max(stock, furthest)), stock, dict(rows))


def _row_labels(values: Sequence[str]) -> dict[str, str]:
    """The row of each value, in order."""
    try:
        ordered = sorted(set(values), key=float)
    except ValueError:
        return {value: value for value in sorted(values)}
    size = math.ceil(len(ordered) / _MOST_ROWS)
    groups = (ordered[start : start + size] for start in range(0, len(ordered), size))
    return {v: " to ".join(dict.fromkeys((g[0], g[-1]))) for g in groups for v in g}
