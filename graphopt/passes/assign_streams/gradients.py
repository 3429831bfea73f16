"""Sends gradient ops where their forward ops went. Only their names tell which those are."""

import re
from collections import defaultdict
from collections.abc import Iterator

from graphopt.graph.graph import Graph
from graphopt.graph.node import Node
from graphopt.graph.order import topological
from graphopt.passes.assign_streams.units import Plan, Slot, Unit, Units

_GRADIENT = re.compile(r"(?:^|/)(gradients(?:_\d+)?|gradient_tape)/")
_GRAD_SCOPE = re.compile(r"_grad(?:_\d+)?/")


def is_gradient(node: Node) -> bool:
    return bool(_GRADIENT.search(node.name))


def follow_forward(graph: Graph, units: Units, plan: Plan) -> None:
    """Adds the gradient ops that the plan leaves out."""
    scopes: defaultdict[str, set[Slot]] = defaultdict(set)
    for node, unit in units.of.items():
        if not is_gradient(node) and node.inputs:
            for scope in (node.name, node.name.rpartition("/")[0]):
                scopes[scope].add(plan.get(unit) or unit.first_stream)

    def slots(nodes: list[Node]) -> set[Slot]:
        return {plan[unit] for node in nodes if (unit := units.of.get(node)) in plan and unit}

    for node in topological(graph):
        own = units.of.get(node)
        if own is None or own in plan or not all(map(is_gradient, own.nodes)):
            continue
        sources = [tensor.node for tensor in node.inputs]
        forward = [source for source in sources if not is_gradient(source)]
        clues = (*_by_name(graph, units, plan, node, scopes), slots(forward), slots(sources))
        slot = next((next(iter(clue)) for clue in clues if len(clue) == 1), None)
        if slot and _may_go(own, slot):
            plan[own] = slot


def _by_name(
    graph: Graph, units: Units, plan: Plan, node: Node, scopes: dict[str, set[Slot]]
) -> Iterator[set[Slot]]:
    """tf.gradients makes "gradients/<op>_grad/...", and a tape "gradient_tape/<scope>/..."."""
    for start in _GRADIENT.finditer(node.name):
        rest = node.name[start.end() :]
        if start[1] == "gradient_tape":
            yield scopes.get(rest.rpartition("/")[0], set())
            continue
        for end in _GRAD_SCOPE.finditer(rest):
            if forward := graph.find(rest[: end.start()]):
                unit = units.of.get(forward) or units.of[node]
                yield {plan.get(unit) or unit.first_stream}


def _may_go(unit: Unit, slot: Slot) -> bool:
    """To another GPU of its host only if it asked for none."""
    if slot.gpu == unit.gpu:
        return True
    return slot.gpu.host == unit.gpu.host and not unit.is_named
