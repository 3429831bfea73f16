"""Fuses the matches on the parts of one partitioned table into a unit."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import tensorflow as tf

from graphopt.analysis.lookups import idle_mask
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import constant
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.passes.fuse_and_shard.parts import Part
from graphopt.rewrite.matching import Match, Matcher, through_identities
from graphopt.rewrite.rules import Rule, partitioned_forms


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


def units_of(graph: Graph, parts: list[Part]) -> Iterator[Unit]:
    """Parts whose ids come from the same DynamicPartitions become one unit."""
    sources = {part: _sources(graph, part) for part in parts}
    siblings: defaultdict[tuple[Node, ...], list[Part]] = defaultdict(list)
    for part, (pairs, _) in sources.items():
        siblings[tuple(through_identities(p.ids)[0].node for p in pairs)].append(part)
    for splitters, group in siblings.items():
        if all(node.op == "DynamicPartition" for node in splitters):
            group.sort(key=lambda part: through_identities(sources[part][0][0].ids)[0].port)
            if unit := _whole_table(graph, group, [sources[part] for part in group]):
                yield unit
                continue
        for part in group:
            pairs, passed = sources[part]
            rows = {n: [t] for t, n in part.split_inputs.items() if part.rule.split[n] == "row"}
            if not part.rule.merge:
                rows = {part.rule.role("row")[0]: [p.values for p in pairs if p.values]}
            output = part.anchor if part.rule.merge else None
            yield Unit([part], "range", [pair.ids for pair in pairs], rows, output, passed)


def _sources(graph: Graph, part: Part) -> tuple[list[_Source], list[Node]]:
    """An update of a shared table takes a concatenation of its lookups' ids and gradients."""
    if part.rule.merge:
        return [_Source(part.ids, None)], []
    passed: list[Node] = []

    def unwrapped(tensor: Tensor) -> Tensor:
        while _keeps_values(tensor) and _is_private(graph, tensor):
            passed.append(tensor.node)
            tensor = tensor.node.inputs[0]
        return tensor

    def is_concat(tensor: Tensor) -> bool:
        node = tensor.node
        is_own = node.op == "ConcatV2" and _is_private(graph, tensor)
        return is_own and constant(graph, node.inputs[-1]) == 0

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


def _is_private(graph: Graph, tensor: Tensor) -> bool:
    return tensor.node not in graph.pinned and len(graph.consumers(tensor)) == 1


def _whole_table(
    graph: Graph, parts: list[Part], sources: list[tuple[list[_Source], list[Node]]]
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
            matcher = Matcher(graph, placement(graph), pattern, part=index, parts=count, rows=total)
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
            if made_by := idle_mask(graph, mask):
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
            output = _stitch_of(graph, parts[0])
            follows = shares("stitch", [output.output() if output else None] * count)
            wrong = [
                through_identities(match.tensors["share"])[0].node is not part.anchor
                or _stitch_of(graph, part) is not output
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
    if len(layouts) > 1 or any(node in graph.pinned for node in routing):
        return None
    for part in parts:
        part.postprocessing = []
    rows = {} if rule.merge else {rule.role("row")[0]: values}
    return Unit(parts, layouts.pop(), ids, rows, output, routing)


def _stitch_of(graph: Graph, part: Part) -> Node | None:
    """The one node that takes the part's result, past any Identities."""
    node = part.anchor
    while len(users := graph.consumers(node.output())) == 1:
        if node in graph.pinned:
            return None
        if (node := users[0]).op != "Identity":
            return node
    return None


def _keeps_values(tensor: Tensor) -> bool:
    node = tensor.node
    widens = node.op == "Cast" and (node.inputs[0].dtype, tensor.dtype) == (tf.int32, tf.int64)
    return widens or node.op in ("Reshape", "Identity")


def _origin(match: Match, name: str) -> Tensor | None:
    return through_identities(match.tensors[name])[0] if name in match.tensors else None
