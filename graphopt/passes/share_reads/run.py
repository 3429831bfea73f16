"""An optimizer reads its learning rate anew for each variable, and each read is sent."""

from graphopt.graph.graph import Graph
from graphopt.graph.node import Node
from graphopt.graph.protos import shape_from_proto
from graphopt.pass_report import PassReport
from graphopt.passes.share_reads import Settings


def run(graph: Graph, settings: Settings, report: PassReport) -> None:
    report.only_prepares = True
    first: dict[object, Node] = {}
    repeats = {}
    for node in graph if graph.closed else ():
        variable = node.inputs[0].node if node.op == "ReadVariableOp" else node
        is_read = variable is not node and variable.op == "VarHandleOp"
        if is_read and shape_from_proto(variable.attr("shape").shape) == ():
            kept = first.setdefault((variable, frozenset(node.controls)), node)
            if kept is not node:
                repeats[node] = kept
    graph.redirect(
        {old.output(): new.output() for old, new in repeats.items()},
        {old: [new] for old, new in repeats.items()},
    )
    for node in repeats:
        report.rewrote("shared read", node.name)
        graph.remove(node)
