"""One point of a sweep: the function that Hydra's launchers call, here or in another process."""

import os
import socket
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from graphopt.cli import terminal, work
from graphopt.cli.space import Space, point_name, readable
from graphopt.config.run import to_run_config
from graphopt.errors import ConfigError, GraphOptError
from graphopt.experiment import summary
from graphopt.experiment.explain import explain
from graphopt.experiment.ranking import POINT_FILE, Point, Ranking, read_points
from graphopt.tracking.record import REPORT, Record, message, write_file
from graphopt.tracking.store import Store


@dataclass
class PointJob:
    sweep: str
    folder: Path
    space: Space
    store: Store | None
    parent_id: str | None
    rerun: bool = False  # the leader's second run, which alone writes `output`
    owner: int = field(default_factory=os.getpid)
    # A full disk must not cost the points that ran in this process.
    ran_here: dict[int, Point] = field(default_factory=dict)

    def points(self) -> dict[int, Point]:
        return read_points(self.folder, self.sweep) | self.ran_here

    def __call__(self, composed: DictConfig) -> float:
        """Returns the score for a search to maximise. A failure is recorded, never raised."""
        with work.starting_folder():
            return self._score(composed)

    def _score(self, composed: DictConfig) -> float:
        hydra = HydraConfig.get()
        words = self.space.varied(hydra.overrides.task)
        values = readable(words)
        name = point_name(values) or "defaults"
        point = Point(
            self.sweep, hydra.job.num, name, values, words, socket.gethostname(), time.time()
        )
        self.ran_here[point.number] = point
        count = "again" if self.rerun else f"{point.number + 1}/{self.space.size}"
        label = f"[{count}] {name}: "

        tags = {"mlflow.parentRunId": self.parent_id} if self.parent_id else {}
        record = Record(work.job_folder(), self.store, name, tags)
        point.run_id, point.problems = record.run_id, record.problems
        try:
            with record:
                self._keep(point, record)
                self._run(composed, point, record, label)
        except Exception as error:
            point.status = "invalid" if isinstance(error, ConfigError) else "failed"
            point.error = message(error)
            if not isinstance(error, GraphOptError):
                record.save("traceback.txt", traceback.format_exc())
        finally:
            point.ended = time.time()
            self._keep(point, record)
        found = [_figures(point), Ranking.of(self.points()).remark(point)]
        terminal.say(label + "; ".join(filter(None, found)), stderr=True)
        return point.score

    def _run(self, composed: DictConfig, point: Point, record: Record, label: str) -> None:
        try:
            config = to_run_config(composed)
        except ConfigError:
            record.log(params=point.values, tags={"invalid": "true"})
            raise
        record.save_config(config)
        with terminal.progress_bar(label, live=os.getpid() == self.owner) as progress:
            result = work.measure(config, record, progress, write=self.rerun)
        point.finish(result)
        back = os.path.relpath(self.folder / REPORT, record.folder)
        record.save_result(result, explain(result, config), config, back)
        if (page := record.folder / REPORT) in record.files:
            point.report = os.path.relpath(page, self.folder)

    def _keep(self, point: Point, record: Record) -> None:
        with record.noting_problems():
            write_file(record.folder / POINT_FILE, point.to_json())


def _figures(point: Point) -> str:
    if not point.metrics:
        return ""
    transfers = f"{point.metrics['optimized/transfers']:,.0f} transfers"
    return f"{summary.interval(point.speedup)}, {transfers}" if point.speedup else transfers
