"""Finds the units that work on a table, and fuses those on the parts of one partitioned table."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from graphopt.analysis.joining import sums_in_any_order
from graphopt.analysis.lookups import idle_mask
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import constant, shapes, static, variable_of
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.pass_report import PassReport
from graphopt.rewrite.matching import Match, Matcher, through_identities
from graphopt.rewrite.rules import Rule, partitioned_forms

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


@dataclass(eq=False)
class Unit:
    """A rule's work on a whole table. `ids[i]` goes with `rows[name][i]`."""

    parts: list[Part]
    layout: str  # how ids map to the parts: "mod" or "range"
    ids: list[Tensor]
    rows: dict[str, list[Tensor]]
    output: Node | None
    routing: list[Node]  # the nodes that the engine's own routing replaces

    @property
    def rule(self) -> Rule:
        return self.parts[0].rule

    @property
    def kind(self) -> str:
        """Its merge, or "update" if it has none."""
        return next(iter(self.rule.merge.values()), "update")

    @property
    def subject(self) -> str:
        return (self.output or self.parts[0].anchor).name

    @property
    def inputs(self) -> list[Tensor]:
        return [*self.ids, *(tensor for tensors in self.rows.values() for tensor in tensors)]


@dataclass
class _Source:
    """Ids for a part, and their rows, with the reshaping on the way taken off."""

    ids: Tensor
    values: Tensor | None


class UnitFinder:
    def __init__(self, graph: Graph, report: PassReport) -> None:
        self._graph, self._report = graph, report
        self._where, self._shapes = placement(graph), shapes(graph)
        self._claimed: set[Node] = set()
        self._looked_up: set[Node | None] = set()

    def find(self, rules: Iterable[Rule], nodes: list[Node]) -> list[Unit]:
        units: list[Unit] = []
        for rule in rules:
            anchors, matcher = (
                rule.pattern.anchor_ops(),
                Matcher(self._graph, self._where, rule.pattern),
            )
            parts = []
            for node in nodes:
                if node.op in anchors and node not in self._claimed:
                    match = matcher.at(node.output())
                    if match and (part := self._part(rule, match, node)):
                        self._claimed.update(n for n in match.nodes if n.op != "Const")
                        parts.append(part)
            units += self._fuse(parts)
        return units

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

    def _fuse(self, parts: list[Part]) -> Iterator[Unit]:
        """Parts whose ids come from the same DynamicPartitions become one unit."""
        sources = {part: self._sources(part) for part in parts}
        siblings: defaultdict[tuple[Node, ...], list[Part]] = defaultdict(list)
        for part, (pairs, _) in sources.items():
            siblings[tuple(through_identities(p.ids)[0].node for p in pairs)].append(part)
        for splitters, group in siblings.items():
            if all(node.op == "DynamicPartition" for node in splitters):
                group.sort(key=lambda part: through_identities(sources[part][0][0].ids)[0].port)
                if unit := self._whole_table(group, [sources[part] for part in group]):
                    yield unit
                    continue
            for part in group:
                pairs, passed = sources[part]
                rows = {n: [t] for t, n in part.split_inputs.items() if part.rule.split[n] == "row"}
                if not part.rule.merge:
                    rows = {part.rule.role("row")[0]: [p.values for p in pairs if p.values]}
                output = part.anchor if part.rule.merge else None
                yield Unit([part], "range", [pair.ids for pair in pairs], rows, output, passed)

    def _sources(self, part: Part) -> tuple[list[_Source], list[Node]]:
        """An update of a shared table takes a concatenation of its lookups' ids and gradients."""
        if part.rule.merge:
            return [_Source(part.ids, None)], []
        passed: list[Node] = []

        def unwrapped(tensor: Tensor) -> Tensor:
            while _keeps_values(tensor) and self._is_private(tensor):
                passed.append(tensor.node)
                tensor = tensor.node.inputs[0]
            return tensor

        def is_concat(tensor: Tensor) -> bool:
            node = tensor.node
            is_own = node.op == "ConcatV2" and self._is_private(tensor)
            return is_own and constant(self._graph, node.inputs[-1]) == 0

        found, pending = [], [(part.ids, part.match.tensors[part.rule.role("row")[0]])]
        while pending:
            ids, values = map(unwrapped, pending.pop())
            pieces = ids.node.inputs[:-1], values.node.inputs[:-1]
            if is_concat(ids) and is_concat(values) and len(pieces[0]) == len(pieces[1]):
                passed += [ids.node, values.node]
                pending += reversed(list(zip(*pieces, strict=True)))
            else:
                found.append(_Source(ids, values))
        return found, passed

    def _is_private(self, tensor: Tensor) -> bool:
        return tensor.node not in self._graph.pinned and len(self._graph.consumers(tensor)) == 1

    def _whole_table(
        self, parts: list[Part], sources: list[tuple[list[_Source], list[Node]]]
    ) -> Unit | None:
        """The parts as one unit, if TensorFlow's routing is all that lies around them."""
        count, total, rule = len(parts), sum(part.shape[0] for part in parts), parts[0].rule
        even = [(total // count + (i < total % count), *parts[0].shape[1:]) for i in range(count)]
        if [part.shape for part in parts] != even or "sum" in rule.merge.values():
            return None
        if len({part.store for part in parts}) < count:
            return None
        routing = [node for _, passed in sources for node in passed]

        def shares(form: str, tensors: list[Tensor | None]) -> list[Match]:
            """A match for each part, all of one split, or nothing."""
            matches = []
            for index, tensor in enumerate(tensors):
                pattern = partitioned_forms()[form]
                matcher = Matcher(
                    self._graph, self._where, pattern, part=index, parts=count, rows=total
                )
                if tensor is None or not (match := matcher.at(tensor)):
                    return []
                matches.append(match)
            for name in ("ids", "values", "assignment"):
                if len({_origin(match, name) for match in matches}) > 1:
                    return []
            routing.extend(node for match in matches for node in match.nodes)
            return matches

        def unmasked(rows: Tensor | None) -> Tensor | None:
            product, passed = through_identities(rows) if rows else (None, [])
            if product and product.node.op == "Mul":
                taken, mask = product.node.inputs
                if made_by := idle_mask(self._graph, mask):
                    routing.extend([*passed, product.node, *made_by])
                    return taken
            return rows

        ids, values, layouts, output = [], [], set(), None
        for pairs in zip(*(pairs for pairs, _ in sources), strict=True):
            layout, split = "mod", shares("mod", [pair.ids for pair in pairs])
            if not split:
                layout, split = "range", shares("range", [pair.ids for pair in pairs])
            if not split or len(split[0].tensors["share"].node.dtypes) != count:
                return None
            if rule.merge:
                output = self._stitch_of(parts[0])
                follows = shares("stitch", [output.output() if output else None] * count)
                wrong = [
                    through_identities(match.tensors["share"])[0].node is not part.anchor
                    or self._stitch_of(part) is not output
                    for match, part in zip(follows, parts, strict=False)
                ]
                routing += [node for part in parts for node in part.postprocessing]
            else:
                follows, wrong = shares("row", [unmasked(pair.values) for pair in pairs]), []
                values += [match.tensors["values"] for match in follows[:1]]
            if not follows or any(wrong):
                return None
            if _origin(follows[0], "assignment") != _origin(split[0], "assignment"):
                return None
            ids.append(split[0].tensors["ids"])
            layouts.add(layout)
        routing = [node for node in dict.fromkeys(routing) if node is not output]
        if len(layouts) > 1 or any(node in self._graph.pinned for node in routing):
            return None
        for part in parts:
            part.postprocessing = []
        rows = {} if rule.merge else {rule.role("row")[0]: values}
        return Unit(parts, layouts.pop(), ids, rows, output, routing)

    def _stitch_of(self, part: Part) -> Node | None:
        """The one node that takes the part's result, past any Identities."""
        node = part.anchor
        while len(users := self._graph.consumers(node.output())) == 1:
            if node in self._graph.pinned:
                return None
            if (node := users[0]).op != "Identity":
                return node
        return None


def _written(handle: Tensor) -> Node | None:
    return variable_of(handle.node.inputs[0] if handle.node.op == "Assign" else handle)


def _keeps_values(tensor: Tensor) -> bool:
    node = tensor.node
    widens = node.op == "Cast" and (node.inputs[0].dtype, tensor.dtype) == (tf.int32, tf.int64)
    return widens or node.op in ("Reshape", "Identity")


def _origin(match: Match, name: str) -> Tensor | None:
    return through_identities(match.tensors[name])[0] if name in match.tensors else None
