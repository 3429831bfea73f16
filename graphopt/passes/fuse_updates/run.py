"""The steps of fuse_updates, in order."""

from graphopt.analysis.updates import accesses
from graphopt.graph.graph import Graph
from graphopt.pass_report import PassReport
from graphopt.passes.fuse_updates import Settings
from graphopt.passes.fuse_updates.adam import match_adam
from graphopt.passes.fuse_updates.copies import gather_from_variables, spare_copies
from graphopt.passes.fuse_updates.fusion import fuse
from graphopt.passes.fuse_updates.momentum import match_descent, match_momentum
from graphopt.passes.fuse_updates.rows import divide_rows, gather_first
from graphopt.passes.fuse_updates.scalars import share_scalars
from graphopt.passes.fuse_updates.sparse import add_rows, carry_rows, reduce_rows, write_rows

_HAS_OPS = 134  # the graph version of TensorFlow 1.15


def run(graph: Graph, settings: Settings, report: PassReport) -> None:
    if not accesses(graph).by_storage:
        return
    if graph.shell.versions.producer < _HAS_OPS:
        report.skip(graph.name, "the TensorFlow that wrote it lacks the ops for a fused update")
        return
    share_scalars(graph, report)
    reduce_rows(graph, settings, report)
    carry_rows(graph, settings, report)
    divide_rows(graph, settings, report)
    write_rows(graph, settings, report)
    fuse(graph, [match_adam, match_momentum, match_descent], settings, report)
    add_rows(graph, settings, report)
    gather_first(graph, settings, report)
    gather_from_variables(graph, report)
    spare_copies(graph, settings, report)
