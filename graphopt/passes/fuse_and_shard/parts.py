"""Finds the matches of the rules that work on a table, one for each variable."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from graphopt.analysis.joining import sums_in_any_order
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import shapes, static, variable_of
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.pass_report import PassReport
from graphopt.rewrite.matching import Match, Matcher, through_identities
from graphopt.rewrite.rules import Rule

_LONGEST_CLIP = 32


@dataclass(eq=False)
class Part:
    """One match of a rule, on one variable or other stored tensor."""

    rule: Rule
    match: Match
    anchor: Node
    table: Tensor
    shape: tuple[int, ...]
    body: list[Node]  # what runs beside the table, and goes on doing so
    split_inputs: dict[Tensor, str]  # where the split inputs enter, with their names in the rule
    takers: list[Node]  # the nodes that take the split_inputs
    postprocessing: list[Node] = field(default_factory=list)  # such as the clip of max_norm

    @property
    def ids(self) -> Tensor:
        return self.match.tensors[self.rule.role("id")[0]]

    @property
    def store(self) -> Node | Tensor:
        return variable_of(self.table) or self.table

    @property
    def dtype(self) -> Any:
        variable = variable_of(self.table)
        return tf.as_dtype(variable.attr("dtype").type) if variable else self.table.dtype

    def dropped_waits(self, taker: Node) -> list[Node]:
        """The control inputs of the yielded entries that it takes, which the route replaces."""
        dropped = [t.node for t in taker.inputs if t in self.split_inputs and self.rule.yields]
        return [control for node in dropped for control in node.controls]


class PartFinder:
    def __init__(self, graph: Graph, report: PassReport) -> None:
        self._graph, self._report = graph, report
        self._where, self._shapes = placement(graph), shapes(graph)
        self._claimed: set[Node] = set()
        self._looked_up: set[Node | None] = set()

    def find(self, rule: Rule, nodes: list[Node]) -> Iterator[Part]:
        """The rule's matches among the nodes that no earlier match has claimed."""
        anchors = rule.pattern.anchor_ops()
        matcher = Matcher(self._graph, self._where, rule.pattern)
        for node in nodes:
            if node.op in anchors and node not in self._claimed:
                match = matcher.at(node.output())
                if match and (part := self._part(rule, match, node)):
                    self._claimed.update(n for n in match.nodes if n.op != "Const")
                    yield part

    def _part(self, rule: Rule, match: Match, anchor: Node) -> Part | None:
        table, ids = (match.tensors[rule.role(kind)[0]] for kind in ("table", "id"))
        host = self._where.host(table.node)
        if host == self._where.client or (rule.merge and host != self._where.host(anchor)):
            return None  # nothing crosses for it, or push_down's case
        source = through_identities(ids)[0].node
        if self._where.host(source) == host and (rule.merge or source.op == "Unique"):
            return None  # a step of an optimizer's own work
        if source in self._claimed and source.op == "Unique":
            return None  # routed already
        shape = static(self._shapes.stored(table))
        inner = [node for node in match.nodes if node.op != "Const"]
        yielded = {match.tensors[name]: source for name, source in rule.yields.items()}
        exits = {tensor.node for tensor in yielded} or {anchor}
        split = [name for name in (*rule.role("id"), *rule.role("row")) if name in match.tensors]
        split_inputs = yielded or {match.tensors[name]: name for name in split}
        users = dict.fromkeys(u for tensor in split_inputs for u in self._graph.consumers(tensor))
        takers = [user for user in users if (user in match.nodes) != bool(yielded)]
        body = [] if yielded else inner
        if yielded and not rule.merge:
            table = self._table_behind(table, takers)
        part = Part(rule, match, anchor, table, shape or (), body, split_inputs, takers)
        stays = "stitch" in rule.merge.values() and not self._find_postprocessing(part)
        if stays and source.op == "Unique":
            return None  # an optimizer's look at its slot
        if rule.merge:
            self._looked_up.add(variable_of(table))

        def leaks(node: Node) -> bool:
            outside = [u for u in self._graph.users(node) if u not in match.nodes]
            if node not in exits:
                return bool(outside) or node in self._graph.pinned
            return bool(yielded) and (
                node in self._graph.pinned
                or any(node in u.controls or not set(u.inputs) & set(yielded) for u in outside)
                or any(t.node is node and t not in yielded for u in outside for t in u.inputs)
            )

        reason = None
        if not shape or not all(shape):
            reason = "the table's shape is not static"
        elif self._where.device(table.node).type not in (None, "CPU"):
            reason = "the table is on a GPU, where bad ids raise no error"
        elif ids.dtype not in (tf.int32, tf.int64) or shape[0] > ids.dtype.max:
            reason = "the type of its ids is too narrow to be routed"
        elif "sum" in rule.merge.values() and not sums_in_any_order(part.dtype):
            reason = "partial sums of this type would lose precision"
        elif len(split_inputs) < len(yielded or split):
            reason = "one tensor is both its ids and its rows"
        elif any(map(leaks, inner)):
            reason = "a value inside the match is used outside it"
        elif yielded and any(self._where.host(taker) != host for taker in takers):
            reason = "the summed gradient is used away from its table"
        elif not rule.merge and not self._has_whole_rows(part):
            reason = "the update is not known to hold one whole row an id"
        elif stays:
            reason = "the rows are used on the table's own task"
        if reason:
            self._report.skip(anchor.name, reason)
        return None if reason else part

    def _table_behind(self, indexed: Tensor, takers: list[Node]) -> Tensor:
        """An update may index an optimizer slot first, or only slots. This is their table."""
        variables = [v for taker in takers for t in taker.handles() if (v := _written(t))]
        for variable in (*variables, *(tie for slot in variables for tie in slot.ties)):
            if variable in self._looked_up:
                tensor, stored = variable.output(), self._shapes.stored
                same_host = self._where.host(variable) == self._where.host(indexed.node)
                if same_host and stored(tensor) == stored(indexed):
                    return tensor
        return indexed

    def _has_whole_rows(self, part: Part) -> bool:
        """Scatters also take a scalar for all rows."""
        if part.rule.yields:
            rows = tf.TensorShape([None, *part.shape[1:]])
            sums = [t for t, name in part.split_inputs.items() if part.rule.split[name] == "row"]
            used = [v for taker in part.takers for t in taker.handles() if (v := _written(t))]
            alike = all(self._shapes.stored(v.output()) == part.shape for v in used)
            return alike and all(rows.is_compatible_with(self._shapes.of(t)) for t in sums)
        shape = self._shapes.of(part.match.tensors[part.rule.role("row")[0]])
        inner = (self._shapes.of(part.ids) or ())[1:]
        if shape is None or len(shape) < len(part.shape) or static(inner) is None:
            return False
        return shape[1 : len(inner) + 1] == inner

    def _find_postprocessing(self, part: Part) -> bool:
        """Collects what works on the rows before they leave, such as the clip of `max_norm`."""
        host, found = self._where.host(part.anchor), [part.anchor]
        for node in found:
            for user in self._graph.users(node):
                takes = any(tensor.node is node for tensor in user.inputs)
                if takes and user not in found and self._where.host(user) == host:
                    if not ops.is_pure(user.op) or len(found) > _LONGEST_CLIP:
                        return False
                    found.append(user)
        part.postprocessing = found[1:]
        others = [t for node in part.postprocessing for t in node.inputs if t.node not in found]
        size = self._shapes.estimated_size
        leaving = [n for n in found if any(u not in found for u in self._graph.users(n))]
        return all(size(tensor) <= part.shape[-1] for tensor in others) and (
            not leaving or any(size(n.output()) >= size(part.anchor.output()) for n in leaving)
        )


def _written(handle: Tensor) -> Node | None:
    return variable_of(handle.node.inputs[0] if handle.node.op == "Assign" else handle)
