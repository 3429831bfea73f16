"""A trace reads a table for a shape that it then knows, and has the next write wait for that.

In a loop Grappler keeps the read, which copies the whole table in every iteration.
"""

from graphopt.graph.graph import Graph
from graphopt.pass_report import PassReport
from graphopt.passes.drop_idle_reads import Settings


def run(graph: Graph, settings: Settings, report: PassReport) -> None:
    report.only_prepares = True
    for node in list(graph) if graph.closed else ():
        if node.op == "ReadVariableOp" and not graph.consumers(node.output()):
            # Another use of the variable raises the same error if it is not initialised.
            is_checked = any(node.inputs[0] in user.inputs for user in graph.users(node))
            if is_checked and not graph.followers(node):
                report.rewrote("dropped read", node.name)
                graph.redirect({}, {node: list(node.controls)})
                graph.remove(node)
