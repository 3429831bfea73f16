"""Keeps a gradient sparse where the graph makes a whole table of it."""

from collections import defaultdict

from graphopt.analysis.shapes import controls_of
from graphopt.analysis.updates import DENSE_ADDS
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.pass_report import PassReport
from graphopt.passes.fuse_updates import Settings
from graphopt.passes.fuse_updates.changes import Change
from graphopt.passes.fuse_updates.expressions import (
    DENSIFY,
    SUMS,
    Expressions,
    Sparse,
    is_real,
    steps_with,
)
from graphopt.passes.fuse_updates.guards import Guards
from graphopt.rewrite.cleanup import retire


def carry_rows(graph: Graph, settings: Settings, report: PassReport) -> None:
    """A lone replica's all-reduce is an IdentityN of its dense gradients. Rows go through instead.

    That gives its outputs other values, so nobody may be able to ask for them.
    """
    if not (graph.closed and (carriers := _beside_gradients(graph, "IdentityN"))):
        return
    known, guards = Expressions(graph), Guards(graph)
    changes = {
        result: (change, users[0])
        for carrier in filter(known.is_plain, carriers)
        for value, result in zip(carrier.inputs, carrier.outputs, strict=True)
        if (users := known.consumers(result))
        and (change := Change.of(known, value, settings.min_bytes))
    }
    for result, (change, user) in changes.items():
        report.rewrote("rows carried", result.name)
        ids, values = change.rows(known.beside(change.table.result.node), guards, settings)
        users, inputs = graph.consumers(result), list(result.node.inputs)
        inputs[result.port] = values
        graph.rewire(result.node, inputs)
        build = known.beside(user)
        dense = build(DENSIFY, build.reshape_rows(result, change.shape[1:]), ids, change.shape[0])
        for each in users:
            graph.substitute(each, {result: dense})
    guards.finish()
    known.shapes.forget({result.node for result in changes})
    retire(graph, [node for change, _ in changes.values() for node in change.replaced])


def reduce_rows(graph: Graph, settings: Settings, report: PassReport) -> None:
    """A sparse gradient's norm, as clipping needs it, is that of its rows."""
    if not (sums := _beside_gradients(graph, "Sum", "L2Loss")):
        return
    known, guards = Expressions(graph), Guards(graph)
    changes = {
        total: change
        for total in sums
        if known.is_plain(total)
        and known.shapes.size(total.output()) == 1
        and (change := Change.of(known, total.inputs[0], settings.min_bytes))
        and change.first.is_checked  # nothing else would fail on an id that is too large
    }
    for total, change in changes.items():
        report.rewrote("sum of rows", total.name)
        _, values = change.rows(known.beside(total), guards, settings)
        graph.rewire(total, [values, *total.inputs[1:]])
    guards.finish()
    retire(graph, [node for change in changes.values() for node in change.replaced])


def write_rows(graph: Graph, settings: Settings, report: PassReport) -> None:
    """Adding a table that is zero outside some rows to a variable becomes a scatter."""
    if not (writes := _beside_gradients(graph, *DENSE_ADDS)):
        return
    known, guards = Expressions(graph), Guards(graph)
    changes = {
        write: change
        for write in filter(known.is_plain, writes)
        if (change := Change.of(known, write.inputs[1], settings.min_bytes))
        and change.shape == known.table_shape(write.inputs[0])
    }
    scatters = {}
    for write, change in changes.items():
        report.rewrote("sparse write", write.name)
        variable, build = write.inputs[0], known.beside(write.inputs[0].node)
        op = "ResourceScatterAdd" if DENSE_ADDS[write.op] > 0 else "ResourceScatterSub"
        rows = change.rows(build, guards, settings)
        scatters[write] = build.node(op, variable, *rows, after=controls_of(write))
    graph.replace(scatters)
    guards.finish()
    retire(graph, [node for change in changes.values() for node in change.replaced])


def add_rows(graph: Graph, settings: Settings, report: PassReport) -> None:
    """A sum of a table and a sparse gradient, as a penalty causes, adds the rows in place."""
    densified = steps_with(graph, DENSIFY)
    if not any(user.op in SUMS for node in densified for user in graph.users(node)):
        return
    known, found = Expressions(graph), defaultdict[Node, dict[Node, bool]](dict)
    for node in densified:
        rows, users = known.sparse(node.output()), known.consumers(node.output())
        fits = len(users) == 1 and _is_added_to_tables(known, node.output(), users[0])
        is_large = rows and known.outweighs(node.output(), rows.ids, settings.min_bytes)
        if rows and fits and is_large and len(found[users[0]]) < len(users[0].inputs) - 1:
            found[users[0]][node] = rows.is_checked
    for total, gradients in found.items():
        report.rewrote("rows added in place", total.name)
        build, tables = known.beside(total), [t for t in total.inputs if t.node not in gradients]
        table = build("AddN", tables) if tables[1:] else tables[0]
        op = "TensorScatterSub" if total.op == "Sub" else "TensorScatterAdd"
        for node, is_checked in gradients.items():
            values, ids, _ = node.inputs  # as they are now, for one sum may feed another
            if not is_checked:
                ids, (values,) = Sparse(ids, values).summed(build, values)
            column = build("ExpandDims", ids, 1)
            table = build(op, table, column, values, after=total.controls, fresh=True)
            table.node.proto.attr.pop("bad_indices_policy", None)  # unknown before TensorFlow 2.18
        graph.replace({total: table.node})
        retire(graph, gradients)


def _is_added_to_tables(known: Expressions, gradient: Tensor, total: Node) -> bool:
    others = [tensor for tensor in total.inputs if tensor != gradient]
    if total.op not in SUMS or not others or len(others) != len(total.inputs) - 1:
        return False
    if total.op == "Sub" and total.inputs[0] == gradient:
        return False
    shape = known.table_shape(gradient)
    fits = all(is_real(other) and known.table_shape(other) == shape for other in others)
    return fits and known.is_plain(total)


def _beside_gradients(graph: Graph, *ops: str) -> list[Node]:
    """The step's nodes with these ops, if it makes any gradient dense."""
    return steps_with(graph, *ops) if steps_with(graph, DENSIFY) else []
