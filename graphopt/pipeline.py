"""Runs the passes in order, with a check after each."""

import time
from collections.abc import Callable
from typing import Any

from graphopt.config.passes import OptimizerConfig
from graphopt.errors import GraphError
from graphopt.graph.check import check
from graphopt.graph.graph import Graph
from graphopt.graph.transfers import stats
from graphopt.passes.assign_streams import assign_streams
from graphopt.passes.coalesce_control import coalesce_control
from graphopt.passes.fuse_and_shard import fuse_and_shard
from graphopt.passes.fuse_transfers import fuse_transfers
from graphopt.passes.push_down import push_down
from graphopt.report import PassReport, Report

Pass = Callable[[Graph, Any, PassReport], None]

PASSES: dict[str, Pass] = {
    "push_down": push_down,
    "fuse_and_shard": fuse_and_shard,
    "assign_streams": assign_streams,
    "fuse_transfers": fuse_transfers,
    "coalesce_control": coalesce_control,
}


def run_pipeline(graph: Graph, config: OptimizerConfig) -> Report:
    """Rewrites the graph in place."""
    check(graph)
    before = stats(graph)
    reports = [_run_pass(graph, name, settings) for name, settings in config.enabled_passes()]
    return Report(before, stats(graph), reports, graph.layouts)


def _run_pass(graph: Graph, name: str, settings: Any) -> PassReport:
    report = PassReport(name)
    start, version = time.perf_counter(), graph.version
    PASSES[name](graph, settings, report)
    if graph.version != version:
        try:
            check(graph)
        except GraphError as error:
            raise GraphError(f"the pass {name} left an invalid graph: {error}") from error
    report.seconds = time.perf_counter() - start
    return report
