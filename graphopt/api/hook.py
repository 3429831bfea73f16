"""The library call for `MonitoredTrainingSession` jobs."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from graphopt import tf_private
from graphopt.api.fallback import attempt
from graphopt.api.gpus import for_session
from graphopt.api.graphs import optimize_graph
from graphopt.api.live_graph import Overlay
from graphopt.api.settings import is_disabled, load_settings
from graphopt.compiler.driver import refuse_new_layouts
from graphopt.config.loading import Source
from graphopt.config.optimizer import OptimizerConfig
from graphopt.graph import ops
from graphopt.graph.protos import node_name
from graphopt.pass_report import Report

v1 = tf.compat.v1

# A run that reaches no train op is taken for a step once it has come this often, with so many ops.
_REPEATS = 3
_FEWEST_OPS = 32
_MOST_ADDED = 0.25  # of a run's ops, for it to be served by the rewrite of another


def session_hook(overrides: Sequence[str] = (), config: Source = None) -> Any:
    """A hook that has a monitored session run its steps optimized. See its `reports`."""
    if is_disabled(config):
        return SessionHook(None)
    settings = load_settings(overrides, config)
    refuse_new_layouts(settings, "your program")
    return SessionHook(settings)


class _Run(NamedTuple):
    """What one `Session.run` asks for, with what every hook has added to it."""

    targets: tuple[str, ...]
    fetches: tuple[str, ...]
    feeds: tuple[str, ...]


@dataclass
class _Rewrite:
    overlay: Overlay
    step: set[str]  # a run that asks for these is the step, and may ask for more besides
    declared: set[str]
    feeds: set[str]
    reached: set[Any]  # the job's ops that it was made for

    def serves(self, run: _Run, inner_feeds: set[str], reached: set[Any]) -> bool:
        """Not a run that does much more, as training does after a validation."""
        names = {*run.targets, *run.fetches}
        return (
            all(map(self._has, (*names, *run.feeds)))
            and inner_feeds <= self.feeds
            and (names <= self.declared or self.step <= names)
            and len(reached - self.reached) <= _MOST_ADDED * len(reached)
        )

    def _has(self, name: str) -> bool:
        node, port = self.overlay.graph.find(node_name(name)), name.partition(":")[2]
        return node is not None and (not port or int(port) < len(node.dtypes))


class SessionHook(v1.train.SessionRunHook):  # type: ignore[misc, name-defined]
    """Leaves the job's own ops as they are, and sends each step to optimized copies of them.

    So it needs to guess nothing: it sees what each run fetches and feeds, and any run that no
    rewrite was made for takes the original ops.
    """

    def __init__(self, settings: OptimizerConfig | None) -> None:
        self._settings = settings
        self._router: _Router | None = None
        self.reports: list[Report] = []

    @property
    def report(self) -> Report | None:
        return self.reports[-1] if self.reports else None

    def after_create_session(self, session: Any, coord: Any) -> None:
        """Also called for each new session after a lost task, whose graph is the same."""
        if self._settings is None:
            return
        if self._router is None or self._router.live is not session.graph:
            self._router = _Router(
                session.graph, for_session(self._settings, runs_here=True), self.reports.append
            )
        tf_private.reroute_runs(session, self._router.route)


class _Router:
    def __init__(
        self, live: Any, settings: OptimizerConfig, tell: Callable[[Report], None]
    ) -> None:
        self.live, self._settings, self._tell = live, settings, tell
        self._original: Any = None  # the graph before anything was added
        self._rewrites: list[_Rewrite] = []
        self._routes: dict[_Run, tuple[list[Any], list[Any], list[Any] | None] | None] = {}
        self._seen: Counter[_Run] = Counter()
        self._lock = threading.Lock()

    def route(self, targets: list[Any], fetches: list[Any], feed: dict[Any, Any]) -> Any:
        """The same three, in terms of the ops that are to run."""
        fed = [key.deref() for key in feed]
        run = _Run(*(tuple(item.name for item in items) for items in (targets, fetches, fed)))
        if run not in self._routes:
            with self._lock, attempt("the session's step", self._settings) as tried:
                self._plan(run, [*targets, *(tensor.op for tensor in fetches)], fed)
            if tried.fault:
                self._routes[run] = None
        if (route := self._routes.get(run)) is None:
            return targets, fetches, feed
        *asked, keys = route
        return *asked, dict(zip(keys, feed.values(), strict=True)) if keys else feed

    def _plan(self, run: _Run, asked: list[Any], fed: list[Any]) -> None:
        inner = {tensor.name for tensor in fed if tensor.op.type not in ops.PLACEHOLDERS}
        self._seen[run] += 1
        if self._seen[run] not in (1, _REPEATS):
            return
        reached = dict(zip((*run.targets, *run.fetches), map(_ops_run_by, asked), strict=True))
        every = set().union(*reached.values())
        serving = (each for each in reversed(self._rewrites) if each.serves(run, inner, every))
        if (rewrite := next(serving, None)) is None:
            if not (step := self._step_among(run, reached)):
                if self._seen[run] == _REPEATS:
                    self._routes[run] = None
                return
            rewrite = self._rewrite(run, step, inner, every)
        self._routes[run] = _route(rewrite.overlay, run) if rewrite else None

    def _step_among(self, run: _Run, reached: dict[str, set[Any]]) -> set[str]:
        """The fetches that make this run a step, if it is one."""
        train_ops = {
            getattr(op, "op", op) for op in self.live.get_collection(v1.GraphKeys.TRAIN_OP)
        }
        if training := {name for name, found in reached.items() if found & train_ops}:
            return training
        kinds = [op.type for op in set().union(*reached.values())]
        is_step = (
            self._seen[run] == _REPEATS and len(kinds) >= _FEWEST_OPS and "SaveV2" not in kinds
        )
        return set(reached) if is_step else set()

    def _rewrite(
        self, run: _Run, step: set[str], feeds: set[str], reached: set[Any]
    ) -> _Rewrite | None:
        if self._original is None:
            self._original = self.live.as_graph_def()
        declared = {*run.targets, *run.fetches}
        known = {proto.name for proto in self._original.node}
        if not known.issuperset(map(node_name, (*declared, *feeds))):
            return None  # the job has unfinalized its graph and added them since
        result = optimize_graph(
            self._original, sorted(declared), sorted(feeds), config=self._settings
        )
        self._tell(result.report)
        if not result.report.changed:
            return None
        overlay = Overlay(self.live, self._original, result.graph_def)
        self._rewrites.append(_Rewrite(overlay, step, declared, feeds, reached))
        return self._rewrites[-1]


def _route(overlay: Overlay, run: _Run) -> tuple[list[Any], list[Any], list[Any] | None]:
    targets = list(map(overlay.graph.node, run.targets))
    fetches, feeds = (list(map(overlay.graph.tensor, names)) for names in (run.fetches, run.feeds))
    overlay.add([*targets, *(tensor.node for tensor in (*fetches, *feeds))])
    keys = [overlay.tensor(tensor) for tensor in feeds]
    moved = tuple(key.name for key in keys) != run.feeds
    return (
        list(map(overlay.op, targets)),
        list(map(overlay.tensor, fetches)),
        [key.ref() for key in keys] if moved else None,
    )


def _ops_run_by(op: Any) -> set[Any]:
    found, pending = {op}, [op]
    while pending:
        op = pending.pop()
        sources = {*(tensor.op for tensor in op.inputs), *op.control_inputs} - found
        found |= sources
        pending += sources
    return found
