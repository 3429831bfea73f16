"""A metric adds to its count only after its total, which is a hop between their ps tasks.

Nothing in the step can tell that order, so each task adds its share as soon as that arrives.
"""

from graphopt.analysis.effects import step_nodes
from graphopt.analysis.frames import TOP, frames
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import shapes, storage_of, variable_of
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node
from graphopt.graph.order import ancestors, topological
from graphopt.pass_report import PassReport
from graphopt.passes.push_down.regions import LARGE_BYTES

_ADD, _READ = "AssignAddVariableOp", "ReadVariableOp"


def add_at_once(graph: Graph, report: PassReport) -> None:
    if not graph.runs_whole or not (reads_of := _tallies(graph)):
        return
    where = placement(graph)
    done = next(node for node in graph.fetches if node.op == "NoOp")
    for add, reads in reads_of.items():
        earlier = [c for c in add.controls if c in reads_of and where.host(c) != where.host(add)]
        if not earlier:
            continue
        # A step that fails before its total still leaves the count alone.
        causes = [node for each in earlier for node in (each.inputs[1].node, *each.controls)]
        graph.rewire(add, controls=[c for c in (*add.controls, *causes) if c not in earlier])
        waiters = (u for own in (add, *reads) for u in graph.users(own) if own in u.controls)
        for waiter in dict.fromkeys([done, *(node for node in waiters if node not in reads)]):
            graph.rewire(waiter, controls=[*waiter.controls, *earlier])
        report.rewrote("metric added at once", add.name)


def _tallies(graph: Graph) -> dict[Node, list[Node]]:
    """The only write of each small variable that is read only after it, and only for the step's
    results. With those reads."""
    adds = [node for node in topological(graph) if node.op == _ADD]
    if not any(control.op == _ADD for add in adds for control in add.controls):
        return {}
    step, known = step_nodes(graph), shapes(graph)
    acted_on = ancestors(node for node in step if ops.has_effect(node.op))
    uses: dict[object, list[Node]] = {}
    for node in step:
        for handle in (tensor for tensor in node.inputs if tensor.is_handle):
            uses.setdefault(storage_of(handle), []).append(node)
    found = {}
    for add in adds:
        handle, value = add.inputs
        reads = [node for node in uses.get(storage_of(handle), ()) if node is not add]
        is_plain = add in step and variable_of(handle) and frames(graph).of(add) == TOP
        is_small = known.estimated_bytes(value) < LARGE_BYTES
        is_shown = (r.op == _READ and add in r.controls and r not in acted_on for r in reads)
        if is_plain and is_small and all(is_shown):
            found[add] = reads
    return found
