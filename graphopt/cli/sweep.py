"""A sweep: its parent run, Hydra's sweeper over the points, and the winner at the end."""

import dataclasses
import uuid
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig

from graphopt.cli import terminal, work
from graphopt.cli.point import PointJob
from graphopt.cli.space import Space, short_keys
from graphopt.config.composer import CONFIG_NAME, Composer, hydra_errors
from graphopt.config.export import parameters, winner_yaml
from graphopt.config.overrides import quoted
from graphopt.config.run import RunConfig, to_run_config
from graphopt.errors import GraphOptError
from graphopt.experiment.ranking import Point, Ranking
from graphopt.tracking import pages
from graphopt.tracking.record import REPORT, Record
from graphopt.tracking.store import Store

WINNER = "winner"  # the folder of the leader's second run


def run_sweep(composer: Composer, composed: DictConfig, space: Space, config: RunConfig) -> None:
    with hydra_errors():
        folder = Path(composed.hydra.sweep.dir).absolute()
    store = work.open_store(config)
    words = [*composer.words, f"hydra.sweep.dir={quoted(str(folder))}"]
    if "direction" in composed.hydra.sweeper:  # Optuna's default would seek the slowest point
        words.append("hydra.sweeper.direction=maximize")
    subject = "" if "workload" in space.swept else f"{config.workload.name} "
    name = f"{subject}sweep: {', '.join(short_keys(space.swept)) or 'one point'}"

    with Record(work.shortest(folder), store, name, {"sweep": ",".join(space.swept)}) as parent:
        # The points link to this page, and sending it tries MLflow's artifact store.
        parent.save(REPORT, pages.unfinished_sweep_page(name))
        parent.upload()
        parent.raise_problems()
        job = PointJob(uuid.uuid4().hex, folder, space, store, parent.run_id)
        rerun = None
        try:
            with work.hydra_jobs():
                composer.hydra.multirun(CONFIG_NAME, job, words)
                rerun = _run_leader_again(composer, words, job, config)
        finally:  # also after Ctrl-C, and after a launcher has lost a job
            ranking = Ranking.of(job.points(), rerun)
            try:
                terminal.show_ranking(ranking)
            finally:  # a closed pipe must not cost the record
                _record(parent, ranking, composer, space)
            terminal.show_places(parent, rerun.output if rerun else None)
        if not ranking.best:
            raise GraphOptError("the sweep has no winner; the table gives each point's error")
        parent.raise_problems()
    parent.raise_problems()  # the store may fail as the run is closed


def _run_leader_again(
    composer: Composer, words: list[str], job: PointJob, config: RunConfig
) -> Point | None:
    """The best of many noisy timings is flattered; one more, taken after the choice, is not.

    It goes through the launcher, to run on the same kind of machine as the points did.
    """
    points = job.points()
    leader = Ranking.of(points).leader
    if leader is None or not (leader.speedup or config.output):
        return None
    again = dataclasses.replace(
        job, sweep=f"{job.sweep} again", store=None, rerun=True, ran_here={}
    )
    composed = composer.compose([*words, f"hydra.sweep.subdir={WINNER}"], sweep=True)
    context = HydraContext(composer.hydra.config_loader, Callbacks(composed))
    launcher = Plugins.instance().instantiate_launcher(context, again, composed)
    launcher.launch([[*job.space.fixed.values(), *leader.words]], initial_job_idx=len(points))
    return next(iter(again.points().values()), None)


def _record(parent: Record, ranking: Ranking, composer: Composer, space: Space) -> None:
    best_yaml = None
    if best := ranking.best:
        config = to_run_config(composer.compose([*space.fixed.values(), *best.words]))
        parent.log(
            params=parameters(config), metrics=best.metrics, tags=best.tags | {"best": best.name}
        )
        comments = [ranking.verdict(), *ranking.notes()]
        if not ranking.beats_stock:
            comments.append("The pipeline is therefore empty, which leaves a graph as it is.")
            config.pipeline = []
        header = "".join(f"# {line}\n" for line in "\n".join(comments).splitlines())
        best_yaml = header + winner_yaml(config, best.values)
        parent.save("best.yaml", best_yaml)
    parent.save(REPORT, pages.sweep_page(ranking, parent.name, best_yaml))
    if ranking.rerun:
        parent.attach(parent.folder / WINNER)
        parent.problems += ranking.rerun.problems
    for point in ranking.points:
        parent.problems += point.problems
    parent.describe(ranking.verdict(), *ranking.notes())
    if ranking.timed:  # with more columns, MLflow's alphabetical order would push these aside
        parent.save_view(["speedup", "speedup_low", "speedup_high"], ascending=False)
    else:
        parent.save_view(["optimized/transfers"], ascending=True)
    parent.tell_store(lambda store, parent_id: _finish_children(store, parent_id, ranking))
    parent.upload()


def _finish_children(store: Store, parent_id: str, ranking: Ranking) -> None:
    """Tags each point with what is known only once all have run."""
    tied = [ranking.leader, *ties] if ranking.leader and (ties := ranking.ties()) else []
    for point in ranking.points:
        if point.run_id and point.status == "finished":
            tags = {"shared_machine": str(ranking.shared_machine(point)).lower()}
            if point in tied:
                tags["tied_for_best"] = "true"
            if twin := ranking.same_graph_as(point):
                tags["same_graph_as"] = twin.name
            store.log(point.run_id, tags=tags)
    store.end_children(parent_id)
