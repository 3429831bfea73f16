"""Keeps TensorFlow from copying a table.

Once an op has worked on a variable's rows, every op on the whole of it starts with a copy, so that
rows can be written in place. DisableCopyOnRead ends that until the next op on rows, which then
copies only if a read's value is still in use.
"""

import math

import tensorflow as tf

from graphopt.analysis.lookups import ids_of, picks_rows
from graphopt.analysis.shapes import controls_of, variable_of
from graphopt.analysis.updates import READ, accesses, is_by_row, is_whole
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.graph.order import ancestors
from graphopt.pass_report import PassReport
from graphopt.passes.fuse_updates import Settings
from graphopt.passes.fuse_updates.expressions import Expressions, steps_with
from graphopt.rewrite.cleanup import retire

_DISABLE = "DisableCopyOnRead"
_HAS_DISABLE = 1286  # the graph version of TensorFlow 2.11


def gather_from_variables(graph: Graph, report: PassReport) -> None:
    """A read of a table that only gathers on its own device use becomes gathers from the table."""
    reads = [
        n for n in steps_with(graph, READ) if any(picks_rows(graph, u) for u in graph.users(n))
    ]
    if not reads:
        return
    known, uses = Expressions(graph), accesses(graph)
    found = {read: gathers for read in reads if (gathers := _only_gathers(known, read))}
    waits = (
        n for each in found.values() for g in each for n in (g.inputs[1].node, *controls_of(g))
    )
    before = ancestors(waits)
    plans = []
    for read, gathers in found.items():
        handle = read.inputs[0]
        waiters = [user for user in graph.users(read) if read in user.controls]
        earlier = ancestors(read.controls) if before.keys() & uses.writes(handle) else {}
        writes = [write for write in uses.writes(handle) if write not in earlier]
        if any(_is_used_whole(known, node) for node in uses.of(handle) if node not in found):
            continue  # its value is at hand anyway
        # Where no edge says so, a write may follow the read through just one of the gathers.
        is_loose = writes and len(gathers) > 1 and not waiters
        adds_work = any(
            not graph.closed or not known.needs[waiter] <= known.needs[gather]
            for waiter in waiters
            for gather in gathers
        )
        if is_loose or adds_work or any(node in before for node in (*waiters, *writes)):
            report.skip(read.name, "a write could come between the read and its gather")
        else:
            plans.append((read, gathers))
    for read, gathers in plans:
        build, dtype = known.beside(read), read.output().dtype
        new = {}
        for old in gathers:
            report.rewrote("gather from the variable", old.name)
            after = [*read.controls, *(c for c in controls_of(old) if c is not read)]
            operands = read.inputs[0], old.inputs[1]
            new[old] = build.node("ResourceGather", *operands, dtype=dtype, after=after)
        orphans = [source for old in gathers for source in old.sources()]
        graph.redirect({}, {read: list(new.values())})
        graph.replace(new)
        retire(graph, [read], orphans)


def _only_gathers(known: Expressions, read: Node) -> list[Node]:
    graph, users = known.graph, known.consumers(read.output())
    fits = known.is_plain(read) and all(
        picks_rows(graph, user)
        and ids_of(graph, user) not in (None, read.output())
        and known.is_plain(user)
        and _is_beside(known, user, read)
        for user in users
    )
    return users if fits and read.output().dtype.is_floating else []


def _is_beside(known: Expressions, node: Node, other: Node) -> bool:
    one, two = known.where.device(node), known.where.device(other)
    # An open type may turn out to be a GPU, where a bad id gives zeros instead of an error.
    may_differ = one.type != two.type and known.graph.gpus
    return one.host == two.host and one.agrees_with(two) and not may_differ


def _is_used_whole(known: Expressions, node: Node) -> bool:
    return node.op == READ and not node.controls and bool(known.consumers(node.output()))


def spare_copies(graph: Graph, settings: Settings, report: PassReport) -> None:
    if graph.shell.versions.producer < _HAS_DISABLE:
        return
    tables = [
        nodes
        for nodes in accesses(graph).by_storage.values()
        if any(map(is_whole, nodes)) and any(_has_rows(graph, node) for node in nodes)
    ]
    if not tables:
        return
    known = Expressions(graph)
    plans = []
    for nodes in tables:
        handle = next(t for t in nodes[0].inputs if t.is_handle and accesses(graph).of(t) is nodes)
        if _is_worthwhile(known, handle, nodes, settings):
            plans.append((handle, nodes))
    shared = {}
    for handle, nodes in plans:
        build = known.beside(handle.node)
        reads = [node for node in nodes if node.op == READ and known.consumers(node.output())]
        is_local = known.where.host(handle.node) == known.where.client
        for gather in (n for n in nodes if n.op == "ResourceGather" and picks_rows(graph, n)):
            # Racing with a whole read, it would bring the copy back.
            twins = [r for r in reads if r.controls == gather.controls and r not in graph.pinned]
            if twins and is_local and graph.closed:
                shared[gather] = build.node(
                    "GatherV2", twins[0].output(), gather.inputs[1], 0, fresh=True
                )
        by_row = [node for node in nodes if is_by_row(node) and node not in shared]
        waiting = [node for node in nodes if is_whole(node) and (node.op != READ or node in reads)]
        spared = [node for node in waiting if _may_copy(node, by_row, waiting)]
        switches: dict[tuple[Node, ...], Node] = {}
        for node in spared:
            after = tuple(c for c in node.controls if c.op != _DISABLE)
            if after not in switches:
                switches[after] = build.node(_DISABLE, handle, after=after)
            graph.rewire(node, controls=[*node.controls, switches[after]])
        if spared:
            report.rewrote("table not copied", handle.node.name)
    graph.replace(shared)


def _has_rows(graph: Graph, node: Node) -> bool:
    """A table that this step only reads whole for its rows may be gathered from by another."""
    return is_by_row(node) or (
        node.op == READ and any(picks_rows(graph, u) for u in graph.users(node))
    )


def _is_worthwhile(
    known: Expressions, handle: Tensor, nodes: list[Node], settings: Settings
) -> bool:
    variable, graph = variable_of(handle), known.graph
    if variable is None or any(node.op == _DISABLE or not known.is_plain(node) for node in nodes):
        return False
    if known.where.host(variable) != known.where.client:
        is_sent = any(
            known.where.host(user) != known.where.host(node) and picks_rows(graph, user)
            for node in nodes
            if node.op == READ
            for user in graph.users(node)
        )
        # A session's tables may yet be sharded, and push_down will gather from one that is sent.
        if not graph.closed or (is_sent and sum(map(is_whole, nodes)) == 1):
            return False
    shape, dtype = known.table_shape(handle), tf.as_dtype(variable.attr("dtype").type)
    return shape is not None and math.prod(shape) * dtype.size >= settings.min_bytes


def _may_copy(node: Node, by_row: list[Node], whole: list[Node]) -> bool:
    """Whether an op on rows may be the last to have touched the variable."""
    if any(control in by_row for control in node.controls):
        return True
    return not any(control in whole for control in node.controls)
