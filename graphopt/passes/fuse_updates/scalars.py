"""Works out once what each variable's update works out again: a decayed rate, a bias correction."""

from collections import defaultdict
from collections.abc import Hashable

from graphopt.analysis.effects import step_nodes
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import shapes
from graphopt.analysis.updates import READ
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.graph.order import topological
from graphopt.pass_report import PassReport
from graphopt.rewrite.cleanup import retire

# A session may ask for any tensor by name, so a pair that is alike by chance keeps its names.
_LEAST_NAMED_COPIES = 3


def share_scalars(graph: Graph, report: PassReport) -> None:
    least = 2 if graph.closed else _LEAST_NAMED_COPIES
    groups = [group for group in _alike(graph) if len(group) >= least]
    repeats = {node: first for first, *others in groups for node in others}
    merged = [node for group in groups for node in group]
    constants = [t.node for node in merged for t in node.inputs if t.node.op == "Const"]
    for first, *others in groups:
        report.rewrote("shared scalar", first.name, f"{len(others) + 1} copies")
    graph.redirect(
        {old.output(): new.output() for old, new in repeats.items()},
        {old: [new] for old, new in repeats.items()},
    )
    retire(graph, [*merged, *constants])


def _alike(graph: Graph) -> list[list[Node]]:
    """Arithmetic on scalar variables and constants, in groups that are sure to have one value."""
    known, step, where = shapes(graph), step_nodes(graph), placement(graph)
    groups: defaultdict[Hashable, list[Node]] = defaultdict(list)
    meaning: dict[Node, Hashable] = {}
    of_variables: set[Node] = set()

    def meaning_of(tensor: Tensor) -> Hashable:
        return meaning.get(tensor.node, tensor)

    for node in topological(graph):
        is_plain = node.op == READ or (ops.is_pure(node.op) and node.op not in ops.FUNCTIONAL)
        if not is_plain or node not in step or len(node.dtypes) != 1:
            continue
        if node.op != READ and not all(tensor.node in meaning for tensor in node.inputs):
            continue
        if node.has_handles or known.of(node.output()) != ():
            continue
        if node.op == READ or any(tensor.node in of_variables for tensor in node.inputs):
            of_variables.add(node)
        if node.op == READ or node in graph.pinned:
            meaning[node] = node
            continue
        attrs = sorted(
            (name, value.SerializeToString(deterministic=True))
            for name, value in node.proto.attr.items()
            if name != "_class"
        )
        inputs = tuple(map(meaning_of, node.inputs))
        group = groups[node.op, where[node], inputs, frozenset(node.controls), tuple(attrs)]
        group.append(node)
        meaning[node] = group[0]
    return [group for group in groups.values() if group[0] in of_variables]
