"""Keeps a gradient sparse where the graph makes a whole table of it."""

from dataclasses import dataclass, field

from graphopt.analysis.shapes import controls_of
from graphopt.analysis.updates import DENSE_ADDS
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.pass_report import PassReport
from graphopt.passes.fuse_updates import Settings
from graphopt.passes.fuse_updates.expressions import (
    SUMS,
    Expressions,
    Sparse,
    inputs_of,
    is_real,
    recomputed,
    steps_with,
    summed,
)
from graphopt.passes.fuse_updates.guards import Check, Guards
from graphopt.passes.fuse_updates.rows import Table
from graphopt.rewrite.builder import Builder
from graphopt.rewrite.cleanup import retire

_DENSIFY = "UnsortedSegmentSum"
_KEEP_ZERO = frozenset({"Identity", "Neg", "Square", "Sqrt", "Mul", "Minimum", "Maximum"})


@dataclass
class _Change:
    """What a write adds to its variable. It is zero outside the gradient's rows, as a rule."""

    write: Node
    table: Table
    shape: tuple[int, ...]
    gradients: dict[Tensor, Sparse] = field(default_factory=dict)
    divisors: dict[Tensor, Table] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)  # the chain, without that of the divisors


def write_rows(graph: Graph, settings: Settings, report: PassReport) -> None:
    """Adding such a change to a variable becomes a scatter."""
    writes = [node for node in steps_with(graph, *DENSE_ADDS) if is_real(node.inputs[1])]
    if not writes or not steps_with(graph, _DENSIFY):
        return
    known, guards = Expressions(graph), Guards(graph)
    changes = [change for write in writes if (change := _change(known, write, settings))]
    scatters = {}
    for change in changes:
        report.rewrote("sparse write", change.write.name)
        scatters[change.write] = _scatter(known.beside(change.write.inputs[0].node), change, guards)
    graph.replace(scatters)
    guards.finish()
    dense = [tensor.node for change in changes for tensor in change.gradients]
    retire(graph, [*dense, *(node for change in changes for node in change.table.chain)])


def _change(known: Expressions, write: Node, settings: Settings) -> _Change | None:
    variable, value = write.inputs
    shape = known.table_shape(variable)
    if not known.is_plain(write) or shape is None or known.table_shape(value) != shape:
        return None
    change = _Change(write, Table.of(known, value), shape)
    chain, zero = set(change.table.chain), set[Tensor]()
    for source in change.table.sources:
        if source.node.op == _DENSIFY and (rows := known.sparse(source)):
            change.gradients[source] = rows
            zero.add(source)
    for node in change.table.chain:
        tables = [tensor for tensor in node.inputs if not known.is_scalar(tensor)]
        if node.op == "RealDiv" and node.inputs[0] in zero and node.inputs[1] not in zero:
            divisor = node.inputs[1]
            if divisor in tables:
                if divisor.node.op != "Sqrt" or divisor.node not in chain:
                    return None
                change.divisors[divisor] = Table.of(known, divisor)
        elif not zero.issuperset(node.inputs if node.op in SUMS else tables) or (
            node.op not in SUMS and node.op not in _KEEP_ZERO
        ):
            continue
        zero.add(node.output())
        change.nodes.append(node)
    ids = {rows.ids for rows in change.gradients.values()}
    if value not in zero or len(ids) > 1 or not all(t.is_stored for t in change.divisors.values()):
        return None
    return change if known.outweighs(value, ids.pop(), settings.min_bytes) else None


def _scatter(build: Builder, change: _Change, guards: Guards) -> Node:
    write, gradients, result = change.write, change.gradients, change.table.result
    first, *_ = gradients.values()
    ids, sums = summed(build, first.ids, *(rows.values for rows in gradients.values()))
    picked = {tensor: table.rows(build, ids) for tensor, table in change.divisors.items()}
    values = recomputed(build, change.nodes, picked | dict(zip(gradients, sums, strict=True)))(
        result
    )

    if change.nodes:
        # What the chain makes of an untouched row, with the divisors at their worst.
        least = {tensor: table.least(build) for tensor, table in change.divisors.items()}
        untouched = dict.fromkeys(gradients, build.constant(0, result.dtype))
        checks: list[Check] = [("zero", recomputed(build, change.nodes, least | untouched)(result))]
        checks += [("positive", scalar) for scalar in least.values()]
        whole = [*(tensor.node for tensor in gradients), *change.table.chain]
        given = inputs_of(whole)

        def long_way(body: Builder, inner: dict[Tensor, Tensor]) -> list[Tensor]:
            every = body("Range", body.constant(0, first.ids.dtype), change.shape[0], 1)
            return [every, recomputed(body, whole, {t: inner[t] for t in given})(result)]

        usual = [(ids, 1), (values, len(change.shape))]
        ids, values = guards.add(build, checks, usual, given, long_way)
    op = "ResourceScatterAdd" if DENSE_ADDS[write.op] > 0 else "ResourceScatterSub"
    return build.node(op, write.inputs[0], ids, values, after=controls_of(write))


def add_rows(graph: Graph, settings: Settings, report: PassReport) -> None:
    """A sum of a table and a sparse gradient, as a penalty causes, adds the rows in place."""
    densified = steps_with(graph, _DENSIFY)
    if not any(user.op in SUMS for node in densified for user in graph.users(node)):
        return
    known, found = Expressions(graph), dict[Node, tuple[Node, Tensor, Sparse]]()
    for node in densified:
        rows, users = known.sparse(node.output()), known.consumers(node.output())
        if not rows or len(users) != 1 or not known.is_plain(total := users[0]):
            continue
        others = [tensor for tensor in total.inputs if tensor.node is not node]
        if total.op not in SUMS or len(total.inputs) != 2 or len(others) != 1:
            continue
        if SUMS[total.op][total.inputs.index(others[0])] < 0 or not is_real(others[0]):
            continue
        fits = known.table_shape(others[0]) == known.table_shape(node.output())
        if fits and known.outweighs(node.output(), rows.ids, settings.min_bytes):
            found.setdefault(total, (node, others[0], rows))
    for total, (node, dense, _) in found.items():
        report.rewrote("rows added in place", total.name)
        build, dense = known.beside(total), next(t for t in total.inputs if t.node is not node)
        ids, (values,) = summed(build, node.inputs[1], node.inputs[0])
        op = "TensorScatterSub" if total.op == "Sub" else "TensorScatterAdd"
        column = build("ExpandDims", ids, 1)
        added = build.node(op, dense, column, values, after=total.controls, fresh=True)
        added.proto.attr.pop("bad_indices_policy", None)  # unknown before TensorFlow 2.18
        graph.replace({total: added})
        retire(graph, [node])
