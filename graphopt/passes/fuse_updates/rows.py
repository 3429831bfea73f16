"""Where only some rows of a computed table are used, only those are computed."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphopt.analysis.effects import step_nodes
from graphopt.analysis.lookups import picks_rows
from graphopt.analysis.shapes import constant, controls_of
from graphopt.analysis.updates import READ
from graphopt.errors import GraphError
from graphopt.formats.function import Body
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.graph.order import topological
from graphopt.pass_report import PassReport
from graphopt.passes.fuse_updates import Settings
from graphopt.passes.fuse_updates.expressions import (
    Expressions,
    inputs_of,
    is_real,
    recomputed,
    steps_with,
)
from graphopt.passes.fuse_updates.guards import Check, Guards
from graphopt.rewrite.builder import Builder
from graphopt.rewrite.cleanup import retire

_RISING = frozenset({"Identity", "Sqrt", "Add", "AddV2"})


@dataclass(frozen=True)
class Table:
    """A tensor that `chain` makes, element by element, from scalars and the tables `sources`."""

    result: Tensor
    chain: list[Node]
    sources: list[Tensor]
    has_epsilon: bool  # it is one stored table, under a root and with a positive constant added

    @classmethod
    def of(cls, known: Expressions, result: Tensor) -> Table:
        chain = known.chain(result)
        taken = inputs_of(chain) if chain else [result]
        numbers = [known.number(tensor) or 0 for tensor in taken if known.is_scalar(tensor)]
        is_simple = len(taken) == 2 and all(node.op in _RISING for node in chain)
        sources = [tensor for tensor in taken if not known.is_scalar(tensor)]
        return cls(result, chain, sources, is_simple and min(numbers, default=0) > 0)

    @property
    def is_stored(self) -> bool:
        return all(source.node.op == READ for source in self.sources)

    @property
    def is_root(self) -> bool:
        """A root, or a root plus a scalar, is at its least where what is under it is."""
        return any(node.op == "Sqrt" for node in self._rising()[1])

    def rows(self, build: Builder, ids: Tensor) -> Tensor:
        picked = {source: build.gather(source, ids) for source in self.sources}
        return recomputed(build, self.chain, picked)(self.result)

    def least(self, build: Builder, ids: Tensor, settings: Settings) -> Tensor:
        """Its smallest element, or NaN. Ops that keep the order are applied to that one alone.

        An accumulator that is trusted is looked at in the rows of these ids only.
        """
        tensor, rising = self._rising()
        whole = recomputed(build, [node for node in self.chain if node not in rising], {})(tensor)
        if settings.trust_accumulators and self.has_epsilon:
            whole = build.gather(self.sources[0], ids)
        smallest = build("Min", build("Reshape", whole, [-1]), 0)
        return recomputed(build, rising, {tensor: smallest})(self.result)

    def _rising(self) -> tuple[Tensor, list[Node]]:
        """The last ops of the chain that keep the elements' order, and the table before them."""
        tables = {*self.sources, *(node.output() for node in self.chain)}
        tensor, rising = self.result, list[Node]()
        while tensor.node in self.chain and tensor.node.op in _RISING:
            if len(taken := [each for each in tensor.node.inputs if each in tables]) > 1:
                break
            rising.insert(0, tensor.node)
            tensor = taken[0]
        return tensor, rising


def gather_first(graph: Graph, settings: Settings, report: PassReport) -> None:
    gathers = [
        node
        for node in steps_with(graph, "GatherV2")
        if node.inputs[0].node.op not in (READ, "Identity") and is_real(node.inputs[0])
    ]
    if not gathers:
        return
    known, found = Expressions(graph), dict[Node, Table]()
    for gather in gathers:
        table, ids = Table.of(known, gather.inputs[0]), gather.inputs[1]
        if not (table.chain and table.is_stored and picks_rows(graph, gather)):
            continue
        nodes = {gather, *table.chain}
        is_private = all(set(known.consumers(node.output())) <= nodes for node in table.chain)
        is_free = known.is_plain(gather) and not controls_of(gather)
        if is_private and is_free and known.outweighs(table.result, ids, settings.min_bytes):
            found[gather] = table
    for gather, table in found.items():
        report.rewrote("rows picked first", gather.name)
        rows = table.rows(known.beside(table.sources[0].node), gather.inputs[1])
        orphans = list(gather.sources())
        graph.replace({gather: rows.node})
        retire(graph, table.chain, orphans)


@dataclass(frozen=True)
class _Division:
    """A branch that divides sparse rows by those of a table, unless that holds a zero or a NaN.

    To find out, Keras 3 works out all of the table, and makes five more passes over it.
    """

    branch: Node
    test: list[Node]
    divisor: Table
    usual: Body
    ranks: Sequence[int]


def divide_rows(graph: Graph, settings: Settings, report: PassReport) -> None:
    branches = [n for n in steps_with(graph, "StatelessIf") if n.inputs[0].node.op == "Any"]
    if not branches:
        return
    known, guards = Expressions(graph), Guards(graph)
    divisions = [found for branch in branches if (found := _division(known, branch))]
    for division in divisions:
        report.rewrote("division by row", division.branch.name)
        _rewrite(known.beside(division.divisor.sources[0].node), division, guards, settings)
    guards.finish()
    tests = [node for each in divisions for node in (*each.test, *each.divisor.chain)]
    retire(graph, [*tests, *(each.branch for each in divisions)])


def _division(known: Expressions, branch: Node) -> _Division | None:
    graph, test, tensor = known.graph, list[Node](), branch.inputs[0]
    while tensor.node.op == "Any":
        test[:0] = [tensor.node.inputs[1].node, tensor.node]
        tensor = tensor.node.inputs[0]
    if tensor.node.op != "LogicalOr":
        return None
    checks = {each.node.op: each.node for each in tensor.node.inputs}
    if checks.keys() != {"Equal", "IsNan"}:
        return None
    divisor, zero = checks["Equal"].inputs
    test = [zero.node, *checks.values(), tensor.node, *test]
    if checks["IsNan"].inputs[0] != divisor or known.number(zero) != 0 or not is_real(divisor):
        return None
    table, nodes = Table.of(known, divisor), [*test, branch]
    if any(constant(graph, node.output()) is None for node in test if not node.inputs):
        return None
    if any(not known.is_plain(node) or node.controls for node in nodes):
        return None
    # A root is positive wherever it is neither zero nor NaN.
    if divisor.node.op != "Sqrt" or not table.chain or not table.is_stored:
        return None
    if graph.library.why_whole(branch) or not known.is_scalar(branch.inputs[0]):
        return None
    try:
        usual = Body(graph.library[branch.attr("else_branch").func.name], graph.library)
    except GraphError:
        return None
    ranks = [rank for t in branch.outputs if (rank := known.shapes.rank(t)) is not None]
    if len(ranks) < len(branch.outputs) or not _uses_rows(usual, branch, divisor, test):
        return None
    return _Division(branch, list(dict.fromkeys(test)), table, usual, ranks)


def _uses_rows(body: Body, branch: Node, divisor: Tensor, test: list[Node]) -> bool:
    """Whether the function takes only rows of the divisor, and nothing of the test."""
    inner, needed, picks = body.graph, step_nodes(body.graph), 0
    for argument, tensor in zip(body.arguments, branch.inputs[1:], strict=True):
        for user in filter(needed.__contains__, inner.users(argument)):
            if tensor.node in test and tensor.node.op != "Const":
                return False
            is_pick = picks_rows(inner, user) and user.inputs[1].node is not argument
            if tensor == divisor and not is_pick:
                return False
            picks += tensor == divisor
    return picks == 1 and all(
        ops.is_pure(node.op) and node.op not in ops.FUNCTIONAL and not node.controls
        for node in body.nodes
    )


def _rewrite(build: Builder, division: _Division, guards: Guards, settings: Settings) -> None:
    branch, body, divisor = division.branch, division.usual, division.divisor
    made = dict(zip((node.output() for node in body.arguments), branch.inputs[1:], strict=True))
    needed, checks = step_nodes(body.graph), list[Check]()
    for node in topological(body.graph):
        if node in needed and node not in body.graph.pinned:
            inputs = [made[tensor] for tensor in node.inputs]
            if node.op == "Identity":
                results = inputs
            elif inputs[:1] == [divisor.result]:
                results = [divisor.rows(build, inputs[1])]
                checks.append(("positive", divisor.least(build, inputs[1], settings)))
            elif node.op == "Const" and all(u.op == "GatherV2" for u in body.graph.users(node)):
                results = [build.constant(constant(body.graph, node.output()))]
            else:
                results = build.copy(node, inputs).outputs
            made.update(zip(node.outputs, results, strict=True))

    whole = [*divisor.chain, *division.test, branch]
    taken = inputs_of(whole)
    constants = [t.node for t in taken if t.node.op == "Const" and _is_fixed(build.graph, t.node)]
    whole = list(dict.fromkeys([*constants, *whole]))

    def long_way(inside: Builder, inner: dict[Tensor, Tensor]) -> list[Tensor]:
        given = {tensor: inner[tensor] for tensor in taken if tensor.node not in constants}
        return list(map(recomputed(inside, whole, given), branch.outputs))

    given = [tensor for tensor in taken if tensor.node not in constants]
    usual = [(made[t], rank) for t, rank in zip(body.results, division.ranks, strict=True)]
    results = guards.add(build, checks, usual, given, long_way)
    build.graph.redirect(
        dict(zip(branch.outputs, results, strict=True)), {branch: [results[0].node]}
    )


def _is_fixed(graph: Graph, constant: Node) -> bool:
    return graph.closed and not constant.controls
