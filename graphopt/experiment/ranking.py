"""The points of a sweep, and what they show together."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from graphopt.experiment import summary
from graphopt.experiment.result import RunResult, Speedup

POINT_FILE = "point.json"
_SIDES = "baseline", "optimized"


@dataclass(eq=False)
class Point:
    """One point of a sweep. It is kept as a file, since a launcher may run it anywhere."""

    sweep: str  # tells it from what an earlier sweep left in the same folder
    number: int
    name: str
    values: dict[str, str]  # of the swept keys, as people read them
    words: list[str]  # the overrides that set them
    host: str
    started: float
    ended: float | None = None
    status: str = "interrupted"  # until it is "finished", "failed" or "invalid"
    error: str = ""
    run_id: str | None = None
    problems: list[str] = field(default_factory=list)  # what could not be recorded
    metrics: dict[str, float] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    changed: bool = False
    output: str | None = None
    report: str | None = None  # the path of its page, from the sweep's folder

    def finish(self, result: RunResult) -> None:
        self.status = "finished"
        self.metrics = result.metrics()
        self.tags = summary.tags(result)
        self.changed = result.report.changed
        self.output = result.output

    @property
    def speedup(self) -> Speedup | None:
        if "speedup" not in self.metrics:
            return None
        return Speedup(*(self.metrics[f"speedup{end}"] for end in ("", "_low", "_high")))

    @property
    def score(self) -> float:
        """What a search maximises: the speed-up or, with no timing, the cut in transfers."""
        if self.speedup:
            return self.speedup.ratio
        if not self.metrics:
            return 0.0
        return (self.metrics["baseline/transfers"] + 1) / (self.metrics["optimized/transfers"] + 1)

    @property
    def beats_stock(self) -> bool:
        if self.speedup:
            return summary.outcome(self.speedup, self.changed) == "faster"
        return self.score > 1

    def overlaps(self, other: Point) -> bool:
        """Whether the two ran on one machine at one time."""
        apart = any(a.ended and a.ended <= b.started for a, b in ((self, other), (other, self)))
        return other is not self and other.host == self.host and not apart

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)


def read_points(folder: Path, sweep: str) -> dict[int, Point]:
    points = (Point(**json.loads(path.read_bytes())) for path in folder.glob(f"**/{POINT_FILE}"))
    return {point.number: point for point in points if point.sweep == sweep}


class Row(NamedTuple):
    place: str
    label: str  # numbered as the point's folder is
    remark: str
    figures: list[str]
    point: Point


@dataclass
class Ranking:
    points: list[Point]  # in the order they were launched
    rerun: Point | None = None  # the leader, run afresh

    @classmethod
    def of(cls, points: Mapping[int, Point], rerun: Point | None = None) -> Ranking:
        return cls([points[number] for number in sorted(points)], rerun)

    @property
    def ranked(self) -> list[Point]:
        """The finished points, best first. An unchanged graph is stock, whatever its luck, and
        a sure gain comes before a larger one that may be noise."""
        finished = [point for point in self.points if point.status == "finished"]
        return sorted(
            finished,
            key=lambda p: (not p.speedup, not p.beats_stock, -(p.score if p.changed else 1)),
        )

    @property
    def leader(self) -> Point | None:
        return next(iter(self.ranked), None)

    @property
    def best(self) -> Point | None:
        """The leader's latest run, unless that failed."""
        latest = self.rerun or self.leader
        return latest if latest and latest.status == "finished" else None

    @property
    def beats_stock(self) -> bool:
        return bool(self.best and self.best.beats_stock)

    @property
    def outcome(self) -> str:
        return "faster" if self.timed and self.beats_stock else "even"

    def ties(self) -> list[Point]:
        """The points that the measurements cannot tell from the leader."""
        leader, *others = self.ranked
        if not (best := leader.speedup):
            return [point for point in others if point.score == leader.score]
        return [
            point
            for point in others
            if (point.speedup and point.speedup.high >= best.low)
            or (_same_graph(point, leader) and not _baseline_keys(point))
        ]

    def same_graph_as(self, point: Point) -> Point | None:
        earlier = (other for other in self.points if other.number < point.number)
        return next((other for other in earlier if _same_graph(point, other)), None)

    def shared_machine(self, point: Point) -> bool:
        return any(point.overlaps(other) for other in self.points if other.status != "invalid")

    def remark(self, point: Point) -> str:
        if point.status != "finished":
            return f"{point.status}: {point.error}" if point.error else point.status
        if not point.changed:
            return "same graph as stock"
        twin = self.same_graph_as(point)
        return f"same graph as #{twin.number}" if twin else ""

    def rows(self) -> list[Row]:
        """Best first. The leader's second run has a row too, since the verdict rests on it."""
        ranked = self.ranked
        tied = [ranked[0], *ties] if ranked and (ties := self.ties()) else []
        rest = [point for point in ranked if point not in tied]
        places = [("1 (tie)", point) for point in tied]
        places += [(str(place), point) for place, point in enumerate(rest, len(tied) + 1)]
        places += [("-", point) for point in self.points if point.status != "finished"]
        rows = [
            Row(place, f"#{p.number} {p.name}", self.remark(p), self._figures(p), p)
            for place, p in places
        ]
        if (again := self.rerun) and again.status == "finished" and again.speedup:
            remark = "the leader, timed afresh"
            rows.insert(1, Row("", rows[0].label, remark, self._figures(again), again))
        return rows

    def _figures(self, point: Point) -> list[str]:
        cells = ["-"] * 4 if self.timed else []
        if speedup := point.speedup:
            steps = (f"{point.metrics[f'{side}/step_ms']:.2f}" for side in _SIDES)
            cells = [f"{speedup.ratio:.2f}x", f"{speedup.low:.2f}-{speedup.high:.2f}", *steps]
        return [*cells, f"{point.metrics['optimized/transfers']:,.0f}" if point.metrics else "-"]

    @property
    def timed(self) -> bool:
        return any(point.speedup for point in self.points)

    @property
    def headings(self) -> list[str]:
        """Of a row's figures."""
        timing = ["Speed-up", "95% interval", "Stock ms", "Step ms"] if self.timed else []
        return [*timing, "Transfers"]

    def verdict(self) -> str:
        if not (leader := self.leader):
            return "No point finished."
        best = self.rerun or leader
        if best.status != "finished":
            return f"The leader, {leader.name}, did not finish when run again. {best.error}".strip()
        if best.speedup:
            when = "timed afresh" if self.rerun else "not timed afresh, so perhaps flattered"
            where = " on emulated GPUs" if best.tags["emulated_gpus"] == "true" else ""
            figure = f"{summary.interval(best.speedup)}{where}, {when}"
        else:
            before, after = (best.metrics[f"{side}/transfers"] for side in _SIDES)
            figure = f"{after:,.0f} transfers a step for stock's {before:,.0f}, not timed"
        ties = self.ties()
        tie = f"{leader.name} and {ties[0].name if len(ties) == 1 else f'{len(ties)} other points'}"
        if best.beats_stock and ties:
            return f"A tie between {tie}. {leader.name} is kept, at {figure}."
        if best.beats_stock:
            return f"Best: {leader.name}, at {figure}."
        also = f" It is a tie between {tie}." if ties else ""
        if leader.beats_stock:
            return (
                f"No gain is confirmed. {leader.name} led at {leader.score:.2f}x, "
                f"but came to {figure}.{also}"
            )
        found = f"at {figure}" if leader.changed else "which leaves the graph as it is"
        return f"Nothing beats stock TensorFlow. The leader was {leader.name}, {found}.{also}"

    def notes(self) -> list[str]:
        if not (ranked := self.ranked):
            return []
        found = [f"{_share(ranked, 'verified').capitalize()} verified against stock."]
        if ran := [point for point in ranked if point.tags["transfers"] == "counted"]:
            found.append(f"{_share(ran, 'synthetic_feeds').capitalize()} given synthetic feeds.")
        if stock := sorted(p.metrics["baseline/step_ms"] for p in ranked if p.speedup):
            span = " to ".join(dict.fromkeys(f"{ms:.2f}" for ms in (stock[0], stock[-1])))
            found.append(f"Stock took {span} ms a step.")
        if keys := _baseline_keys(ranked[0]):
            found.append(
                f"Stock also varies with {', '.join(keys)}, so the top ratio need not be the "
                "shortest step."
            )
        if self.timed and any(self.shared_machine(point) for point in ranked):
            found.append("Points ran at once on one machine, which disturbs their timings.")
        if self.timed and any(point.tags["emulated_gpus"] == "true" for point in ranked):
            found.append(summary.EMULATED)
        if any(point.tags["transfers"] == "estimated" for point in ranked):
            found.append("Transfers are estimates from the graph where nothing ran.")
        if unfinished := len(self.points) - len(ranked):
            found.append(f"{unfinished} of {len(self.points)} points did not finish.")
        return found


def _share(points: list[Point], tag: str) -> str:
    count = sum(point.tags.get(tag) == "true" for point in points)
    if count in (0, len(points)):
        return "every finished point was" if count else "no point was"
    return f"{count} of {len(points)} finished points {'was' if count == 1 else 'were'}"


def _same_graph(one: Point, other: Point) -> bool:
    return bool(one.tags) and one.tags["optimized_hash"] == other.tags.get("optimized_hash")


def _baseline_keys(point: Point) -> list[str]:
    """The swept keys that change what the optimized graph is compared with."""
    return [
        key
        for key in point.values
        if key.startswith(("workload", "cluster")) or key == "timing.dependency_optimizer"
    ]
