"""Runs passes in order, with a check after each."""

import time
from collections.abc import Iterator
from dataclasses import replace

from graphopt.analysis.check import check
from graphopt.analysis.copies import estimated_copies
from graphopt.analysis.traffic import stats
from graphopt.compiler.dump import Dump
from graphopt.compiler.producer import Producer
from graphopt.config.optimizer import OptimizerConfig
from graphopt.config.plugins import failure
from graphopt.config.registry import registered
from graphopt.errors import GraphError, GraphOptError, PassError
from graphopt.graph.graph import Graph
from graphopt.pass_report import GraphStats, PassReport, Report
from graphopt.rewrite.holding import held_on_cpu, hold_on_cpu
from graphopt.rewrite.oversize import guard_messages


class Pipeline:
    """The passes on one graph, which they edit in place."""

    def __init__(self, graph: Graph, config: OptimizerConfig, producer: Producer) -> None:
        self._graph, self._config, self._producer = graph, config, producer
        self._dump = Dump(config.dump, graph) if config.dump else None
        if self._dump:
            self._dump.write("input")

    def prepare(self) -> Iterator[PassReport]:
        """Runs the passes that come before the graph's functions are visited, one at a time.

        The input is checked only after them, since inlining has every shape inferred anew.
        """
        config = self._config
        # With nothing to prepare for, a graph stays as it is.
        for name in config.enabled(config.prepare) if config.enabled(config.pipeline) else ():
            if is_plugin := not registered()[name].built_in:
                check(self._graph)
            yield self._run(name, checked=is_plugin)
        check(self._graph)

    def run(self) -> Report:
        before = self._stats()
        held, reports = held_on_cpu(self._graph), []
        for name in self._config.enabled(self._config.pipeline):
            reports.append(self._run(name))
            hold_on_cpu(self._graph, held)
        after = self._stats()  # a guard changes no message, but hides its shape
        guard_messages(self._graph)
        after = replace(after, nodes=len(self._graph))
        return Report(before, after, reports, self._graph.layouts)

    def _stats(self) -> GraphStats:
        return replace(stats(self._graph), gpu_copies=estimated_copies(self._graph))

    def _run(self, name: str, checked: bool = True) -> PassReport:
        graph, report, settings = self._graph, PassReport(name), self._config.settings(name)
        if name in self._producer.left_out:
            report.skip(graph.name, self._producer.left_out[name])
            return report
        start, version = time.perf_counter(), graph.version
        try:
            registered()[name].function(graph, settings, report)
        except GraphOptError as error:  # the user's mistake, unless the pass has tripped
            if checked:
                self._check(name)
            if checked and isinstance(error, GraphError):  # since the graph is sound
                raise PassError(f"the pass {name} {failure(error)}") from error
            raise
        except Exception as error:
            raise PassError(f"the pass {name} {failure(error)}") from error
        if graph.version != version:
            self._producer.check(graph, name)
        if graph.version != version and checked:
            self._check(name)
        if graph.version != version and not report.rewrites and not registered()[name].built_in:
            report.rewrote("edit", graph.name)  # or the original would be kept
        report.seconds = time.perf_counter() - start
        if self._dump:
            self._dump.write(name)
        return report

    def _check(self, name: str) -> None:
        try:
            check(self._graph)
        except GraphError as error:
            raise PassError(f"the pass {name} left an invalid graph: {error}") from error
