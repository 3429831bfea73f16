"""Tables that are zero outside a sparse gradient's rows, and the rows that stand for them."""

from dataclasses import dataclass, field

from graphopt.graph.node import Node, Tensor
from graphopt.passes.fuse_updates import Settings
from graphopt.passes.fuse_updates.expressions import (
    DENSIFY,
    SUMS,
    Expressions,
    Sparse,
    inputs_of,
    recomputed,
)
from graphopt.passes.fuse_updates.guards import Check, Guards
from graphopt.passes.fuse_updates.rows import Table
from graphopt.rewrite.builder import Builder

_KEEP_ZERO = frozenset({"Identity", "Neg", "Abs", "Square", "Sqrt", "Mul", "Minimum", "Maximum"})


@dataclass
class Change:
    """A table that elementwise ops make of gradients with one list of ids."""

    table: Table
    shape: tuple[int, ...]
    gradients: dict[Tensor, Sparse]
    divisors: dict[Tensor, Table] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)  # the chain, without that of the divisors

    @classmethod
    def of(cls, known: Expressions, value: Tensor, min_bytes: int) -> Change | None:
        if (shape := known.table_shape(value)) is None:
            return None
        table = Table.of(known, value)
        made_dense = [source for source in table.sources if source.node.op == DENSIFY]
        change = cls(table, shape, {t: rows for t in made_dense if (rows := known.sparse(t))})
        zero = set(change.gradients)
        for node in table.chain:
            if change._keeps_zero(known, node, zero):
                zero.add(node.output())
                change.nodes.append(node)
        ids = {rows.ids for rows in change.gradients.values()}
        fits = value in zero and len(ids) == 1 and known.outweighs(value, ids.pop(), min_bytes)
        return change if fits else None

    def _keeps_zero(self, known: Expressions, node: Node, zero: set[Tensor]) -> bool:
        """As a rule. `rows` checks what the scalars and the divisors really make of a zero."""
        tables = [tensor for tensor in node.inputs if not known.is_scalar(tensor)]
        if node.op in SUMS:
            return zero.issuperset(node.inputs)
        if node.op != "RealDiv":
            return node.op in _KEEP_ZERO and zero.issuperset(tables)
        dividend, divisor = node.inputs
        if dividend not in zero or divisor not in tables:
            return dividend in zero
        below = Table.of(known, divisor)
        if is_positive := bool(below.chain and below.is_stored and below.is_root):
            self.divisors[divisor] = below
        return is_positive

    @property
    def first(self) -> Sparse:
        return next(iter(self.gradients.values()))

    @property
    def replaced(self) -> list[Node]:
        return [*(tensor.node for tensor in self.gradients), *self.table.chain]

    def rows(self, build: Builder, guards: Guards, settings: Settings) -> list[Tensor]:
        """Distinct ids and their rows. In a step where the rest is not zero, that is all rows."""
        result = self.table.result
        ids, sums = self.first.summed(build, *(rows.values for rows in self.gradients.values()))
        picked = {tensor: table.rows(build, ids) for tensor, table in self.divisors.items()}
        picked |= zip(self.gradients, sums, strict=True)
        values = recomputed(build, self.nodes, picked)(result)
        if set(inputs_of(self.nodes)) <= self.gradients.keys():
            return [ids, values]

        # What the chain makes of an untouched row, with the divisors at their worst.
        least = {
            tensor: table.least(build, ids, settings) for tensor, table in self.divisors.items()
        }
        untouched = dict.fromkeys(self.gradients, build.constant(0, result.dtype))
        checks: list[Check] = [("zero", recomputed(build, self.nodes, least | untouched)(result))]
        checks += [("positive", scalar) for scalar in least.values()]
        given = inputs_of(self.replaced)

        def long_way(body: Builder, inner: dict[Tensor, Tensor]) -> list[Tensor]:
            every = body("Range", body.constant(0, ids.dtype), self.shape[0], 1)
            return [every, recomputed(body, self.replaced, {t: inner[t] for t in given})(result)]

        return guards.add(build, checks, [(ids, 1), (values, len(self.shape))], given, long_way)
