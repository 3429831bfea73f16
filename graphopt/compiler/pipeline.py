"""Runs passes in order, with a check after each."""

import time
from collections.abc import Iterator

from graphopt.analysis.check import check
from graphopt.analysis.traffic import stats
from graphopt.config.optimizer import OptimizerConfig
from graphopt.config.registry import registered
from graphopt.errors import GraphError
from graphopt.graph.graph import Graph
from graphopt.pass_report import PassReport, Report


class Pipeline:
    def __init__(self, config: OptimizerConfig) -> None:
        self._main = config.enabled(config.pipeline)
        # With nothing to prepare for, a graph stays as it is.
        self._first = config.enabled(config.prepare) if self._main else []
        self._settings = {name: config.settings(name) for name in (*self._first, *self._main)}

    def prepare(self, graph: Graph) -> Iterator[PassReport]:
        """Runs the passes that come before the graph's functions are visited, one at a time.

        The input is checked only after them, since inlining has every shape inferred anew.
        """
        for name in self._first:
            yield self._run(graph, name)
        check(graph)

    def run(self, graph: Graph) -> Report:
        """Rewrites a prepared graph in place."""
        before = stats(graph)
        reports = [self._run_and_check(graph, name) for name in self._main]
        return Report(before, stats(graph), reports, graph.layouts)

    def _run_and_check(self, graph: Graph, name: str) -> PassReport:
        start, version = time.perf_counter(), graph.version
        report = self._run(graph, name)
        if graph.version != version:
            try:
                check(graph)
            except GraphError as error:
                raise GraphError(f"the pass {name} left an invalid graph: {error}") from error
        report.seconds = time.perf_counter() - start
        return report

    def _run(self, graph: Graph, name: str) -> PassReport:
        report, start = PassReport(name), time.perf_counter()
        registered()[name].function(graph, self._settings[name], report)
        report.seconds = time.perf_counter() - start
        return report
