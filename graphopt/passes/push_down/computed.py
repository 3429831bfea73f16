"""Rows are picked from a large computed tensor where it is computed.

Keras 3's Adagrad, for one, takes the root of its whole accumulator and gathers from that.
"""

from graphopt.analysis.effects import step_nodes
from graphopt.analysis.lookups import picks_rows
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import shapes, variable_of
from graphopt.analysis.traffic import crossings
from graphopt.graph.graph import Graph
from graphopt.pass_report import PassReport

_LARGE_BYTES = 1 << 18  # sending this takes longer than the round trip for the ids
_LEAST_SAVING = 2


def gather_at_source(graph: Graph, report: PassReport) -> None:
    if not any(node.op == "GatherV2" for node in step_nodes(graph)):
        return
    where, known = placement(graph), shapes(graph)
    for crossing in crossings(graph):
        table, gathers = crossing.tensor, crossing.users
        if crossing.is_control or crossing.source == where.client:
            continue
        if not all(g.op == "GatherV2" and g.inputs[0] == table for g in gathers):
            continue
        # A ref variable's value can change under a late gather, and a GPU forgives bad ids.
        if table.is_handle or variable_of(table) or any(where[g].type == "GPU" for g in gathers):
            continue
        if known.size(table) is None or not all(picks_rows(graph, g) for g in gathers):
            continue
        picked = sum(known.estimated_bytes(gather.output()) for gather in gathers)
        if known.estimated_bytes(table) >= max(_LARGE_BYTES, picked * _LEAST_SAVING):
            for gather in gathers:
                graph.move(gather, where[table.node].cpu)
                report.rewrote("gather on the ps", gather.name, "from a computed tensor")
