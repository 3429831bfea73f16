"""The reports' plots, drawn with Matplotlib as SVG images that need no script and no network."""

import base64
import functools
import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from graphopt.experiment.ranking import Point

P = ParamSpec("P")
Pair = tuple[Mapping[str, float], Mapping[str, float]]  # stock's figures and ours, by label

STOCK, OURS, BEST = "#8d96a3", "#1f6fd0", "#d9730d"
WIDTH = 9.0  # inches
_SIDES = (("stock", STOCK), ("optimized", OURS))
_STYLE: Any = {
    "text.parse_math": False,  # labels are users' text
    "svg.hashsalt": "graphopt",
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#c5cad1",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


def _chart[**P](draw: Callable[P, Figure]) -> Callable[P, str]:
    """Makes `draw` return its figure as a data URI."""

    @functools.wraps(draw)
    def as_uri(*args: P.args, **kwargs: P.kwargs) -> str:
        image = io.BytesIO()
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
            draw(*args, **kwargs).savefig(image, format="svg", metadata={"Date": None})
        return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"

    return as_uri


@_chart
def step_times(stock_ms: Sequence[float], our_ms: Sequence[float]) -> Figure:
    figure = Figure(figsize=(WIDTH, 2.3))
    axes = figure.subplots()
    # One stalled step would squeeze all others into a single bar.
    longest = 1.1 * max(float(np.percentile(times, 98)) for times in (stock_ms, our_ms))
    for times, (side, colour) in zip((stock_ms, our_ms), _SIDES, strict=True):
        median = float(np.median(times))
        counts, edges = np.histogram(np.minimum(times, longest), 90, (0, longest))
        label = f"{side}: median {median:.2f} ms"
        axes.stairs(counts, edges, fill=True, color=colour, alpha=0.75, label=label)
        axes.axvline(median, color=colour, linestyle="--", linewidth=1)
    axes.set(xlabel="step time, ms (slower steps are in the last bar)", ylabel="steps")
    axes.set_xlim(0, longest)
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    figure.legend(loc="outside upper right", ncols=2)
    return figure


@_chart
def bars(labels: Sequence[str], panels: Mapping[str, Pair]) -> Figure:
    """Stock beside optimized for each label, in a panel for each figure."""
    figure = Figure(figsize=(WIDTH, 0.85 + 0.42 * len(labels)))
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    places = np.arange(len(labels))
    for axes, (title, pair) in zip(row, panels.items(), strict=True):
        show = EngFormatter("B", places=1) if "bytes" in title.lower() else "{:,.0f}".format
        for offset, values, (side, colour) in zip((-0.2, 0.2), pair, _SIDES, strict=True):
            lengths = [values.get(label, 0) for label in labels]
            drawn = axes.barh(places + offset, lengths, 0.38, color=colour, label=side)
            axes.bar_label(drawn, [show(length) for length in lengths], padding=3, fontsize=8.5)
        axes.set(title=title, xticks=[])
        axes.spines["bottom"].set_visible(False)
        axes.margins(x=0.3)
    row[0].set_yticks(places, [_short(label) for label in labels])
    row[0].invert_yaxis()
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower right", ncols=2)
    return figure


@_chart
def against_key(points: Sequence[Point], key: str, leader: Point) -> Figure:
    """Each point's speed-up or, with no timing, its transfers, against its value of `key`."""
    figure = Figure(figsize=(WIDTH, 2.7))
    axes = figure.subplots()
    values = [point.values[key] for point in points]
    for point, place in zip(points, _lay_out(axes, values), strict=True):
        colour = BEST if point is leader else OURS
        if speedup := point.speedup:
            spread = [[abs(speedup.ratio - speedup.low)], [abs(speedup.high - speedup.ratio)]]
            axes.errorbar(place, speedup.ratio, spread, fmt="o", color=colour, capsize=3)
        else:
            axes.plot(place, point.metrics["optimized/transfers"], "o", color=colour)
    stock = 1 if leader.speedup else leader.metrics["baseline/transfers"]
    axes.axhline(stock, color=STOCK, linestyle="--", linewidth=1)
    axes.text(1, stock, " stock", color=STOCK, va="center", transform=axes.get_yaxis_transform())
    axes.set(xlabel=key, ylabel="speed-up" if leader.speedup else "transfers a step")
    axes.grid(axis="y", color="#eceef1")
    return figure


def _lay_out(axes: Axes, values: Sequence[str]) -> list[float]:
    """Sets up the x axis and places each value: on a scale for a search, in slots for a grid."""
    distinct = list(dict.fromkeys(values))
    numbers = {value: _number(value) for value in distinct}
    if not any(map(math.isnan, numbers.values())):
        distinct.sort(key=numbers.__getitem__)
        if len(distinct) > 8:
            if 0 < numbers[distinct[0]] < numbers[distinct[-1]] / 50:
                axes.set_xscale("log")
            return [numbers[value] for value in values]
    axes.set_xticks(range(len(distinct)), [_short(value) for value in distinct])
    if len(distinct) * max(map(len, distinct)) > 90:
        axes.tick_params(axis="x", labelrotation=15)
    axes.set_xlim(-0.5, len(distinct) - 0.5)
    places = []
    for index, value in enumerate(values):  # points that share a value stand side by side
        count = values.count(value)
        shift = (values[:index].count(value) - (count - 1) / 2) * min(0.08, 0.6 / count)
        places.append(distinct.index(value) + shift)
    return places


def _number(text: str) -> float:
    try:
        return float(text) if math.isfinite(float(text)) else math.nan
    except ValueError:
        return math.nan


def _short(label: str) -> str:
    label = "".join(char if char.isprintable() else "?" for char in label)
    return label if len(label) <= 36 else f"…{label[-35:]}"
