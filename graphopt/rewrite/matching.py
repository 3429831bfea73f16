"""Matches a pattern upward from one node, in time that does not depend on the graph's size."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from graphopt.analysis.lookups import table_filled_by
from graphopt.analysis.placement import Placement
from graphopt.analysis.shapes import constant, constant_sources, shapes, variable_of
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor, input_args
from graphopt.rewrite.patterns import Call, Choice, Literal, Name, Port, Term, evaluate
from graphopt.rewrite.rules import Pattern


@dataclass(frozen=True)
class Match:
    tensors: Mapping[str, Tensor]  # by the pattern's names
    nodes: tuple[Node, ...] = ()  # matched ops, and the Identities and constants between them

    def including(self, *nodes: Node) -> Match:
        return replace(self, nodes=(*self.nodes, *nodes))

    def naming(self, name: str, tensor: Tensor) -> Match:
        return replace(self, tensors={**self.tensors, name: tensor})


def through_identities(tensor: Tensor) -> tuple[Tensor, list[Node]]:
    passed = []
    while tensor.node.op == "Identity":
        passed.append(tensor.node)
        tensor = tensor.node.inputs[0]
    return tensor, passed


class Matcher:
    """`numbers` give the pattern its `part`, `parts` and `rows`, where it has such."""

    def __init__(self, graph: Graph, where: Placement, pattern: Pattern, **numbers: int) -> None:
        self._graph, self._where, self._pattern, self._numbers = graph, where, pattern, numbers

    def at(self, tensor: Tensor) -> Match | None:
        for found in self._term(Name(self._pattern.anchor), tensor, Match({}), tensor.port):
            if all(self._is_beside(name, found) for name in self._pattern.where):
                return replace(found, nodes=tuple(dict.fromkeys(found.nodes)))
        return None

    def _term(self, term: Term, tensor: Tensor, match: Match, port: int = 0) -> Iterator[Match]:
        match term:
            case Name("_", _):
                yield match
            case Name(name, _):
                yield from self._name(name, tensor, match, port)
            case Choice(options):
                for option in options:
                    yield from self._term(option, tensor, match, port)
            case Port(inner, number):
                wanted = self._numbers.get("part", 0) if number is None else number
                yield from self._term(inner, tensor, match, wanted)
            case Literal(value):
                if np.array_equal(constant(self._graph, tensor), value):  # type: ignore[arg-type]
                    yield match.including(*constant_sources(tensor))
            case Call(op, args):
                source, passed = (tensor, []) if op == "Identity" else through_identities(tensor)
                if source.node.op == op and source.port == port:
                    match = match.including(*passed, source.node)
                    if args is None:
                        yield match
                    elif (inputs := self._inputs_for(args, source.node)) is not None:
                        yield from self._all(list(zip(args, inputs, strict=True)), match)

    def _all(self, pairs: list[tuple[Term, Tensor]], match: Match) -> Iterator[Match]:
        if not pairs:
            yield match
            return
        for extended in self._term(*pairs[0], match):
            yield from self._all(pairs[1:], extended)

    def _inputs_for(self, args: Sequence[Term], node: Node) -> list[Tensor] | None:
        """The input for each argument. Of a starred list, that is this part's."""
        widths = [self._numbers.get("parts", 1) if _is_starred(arg) else 1 for arg in args]
        if sum(widths) != len(node.inputs):
            return None
        inputs, start = [], 0
        for arg, width in zip(args, widths, strict=True):
            inputs.append(node.inputs[start + self._numbers.get("part", 0) * _is_starred(arg)])
            start += width
        return inputs

    def _name(self, name: str, tensor: Tensor, match: Match, port: int) -> Iterator[Match]:
        definition = self._pattern.terms.get(name)
        source, passed = through_identities(tensor)
        if (bound := match.tensors.get(name)) is not None:
            known = through_identities(bound)[0]
            if definition is None:
                if source == known:
                    yield match if tensor == bound else match.including(*passed)
                elif self._are_equal_constants(tensor, bound):
                    yield match.including(*constant_sources(tensor))
            elif source.node is known.node and source.port == (port or known.port):
                yield match.including(*passed)
            return
        # An entry stands for its node, whichever output was asked for first.
        named = tensor if definition is None else source if port == 0 else source.node.output()
        if definition is not None and isinstance(definition, Port):
            named = source
        if (checked := self._meets_conditions(name, named, match.naming(name, named))) is None:
            return
        yield from (
            [checked] if definition is None else self._term(definition, tensor, checked, port)
        )

    def _are_equal_constants(self, first: Tensor, second: Tensor) -> bool:
        values = [constant(self._graph, tensor) for tensor in (first, second)]
        return values[0] is not None and np.array_equal(*values)  # type: ignore[arg-type]

    def _meets_conditions(self, name: str, tensor: Tensor, match: Match) -> Match | None:
        node = tensor.node
        for kind, wanted in self._pattern.where.get(name, {}).items():
            match kind:
                case "rank" if shapes(self._graph).rank(tensor) != wanted:
                    return None
                case "dtype" if not node.dtypes or tensor.dtype.name != wanted:
                    return None
                case "name" if not re.search(wanted, node.name):
                    return None
                case "attrs" if not all(_has(node, key, value) for key, value in wanted.items()):
                    return None
                case "value":
                    number = evaluate(str(wanted), {"rows": 1, "parts": 1, **self._numbers})
                    if not np.array_equal(constant(self._graph, tensor), number):  # type: ignore[arg-type]
                        return None
                    match = match.including(*constant_sources(tensor))
                case "indexes":
                    if (table := self._indexed_by(tensor)) is None:
                        return None
                    match = match.naming(wanted, table)
                case "fills":
                    if (
                        table := table_filled_by(self._graph, node, self._where.host(node))
                    ) is None:
                        return None
                    match = match.naming(wanted, table)
        return match

    def _indexed_by(self, tensor: Tensor) -> Tensor | None:
        """The variable whose rows an op picks with these ids."""
        for user in self._graph.consumers(tensor):
            if user.op == "Identity" and (table := self._indexed_by(user.output())):
                return table
            args = zip(input_args(user.op), user.inputs, strict=False)
            indexed = any(arg.name == "indices" and taken == tensor for arg, taken in args)
            if indexed and "Nd" not in user.op and user.handles():
                table = user.inputs[0]
                while table.node.op == "Assign":  # gives back the variable that it wrote
                    table = table.node.inputs[0]
                if variable_of(table):
                    return table
        return None

    def _is_beside(self, name: str, match: Match) -> bool:
        other = self._pattern.where[name].get("beside", name)
        if name not in match.tensors or other not in match.tensors:
            return True
        return len({self._where.host(match.tensors[n].node) for n in (name, other)}) == 1


def _is_starred(term: Term) -> bool:
    return isinstance(term, Name) and term.starred


def _has(node: Node, name: str, wanted: Any) -> bool:
    """An op that lacks the attribute has nothing to contradict."""
    attr = node.attr(name)
    if attr is None or (kind := attr.WhichOneof("value")) is None:
        return True
    value = getattr(attr, kind)
    if kind == "type":
        value = tf.as_dtype(value).name
    return bool((value.decode(errors="replace") if kind == "s" else value) == wanted)
