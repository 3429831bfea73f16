"""A lone replica's all-reduce is one IdentityN of all its gradients, which ties them to the worker.

A penalised table's gradient is then made after it instead, from the rows that pass through.
"""

from graphopt.analysis.effects import step_nodes
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import shapes
from graphopt.analysis.updates import READ
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.graph.order import ancestors
from graphopt.passes.push_down.regions import ELEMENTWISE


def carry_only_rows(graph: Graph) -> None:
    """That gives its outputs other values, so nobody may be able to ask for them."""
    carriers = [n for n in step_nodes(graph) if n.op == "IdentityN" and n not in graph.pinned]
    for carrier in carriers if graph.runs_whole else ():
        given = list(carrier.inputs)
        found = {p: node for p, each in enumerate(given) if (node := _spread_in(graph, each))}
        if not found:
            continue
        graph.redirect({carrier.output(port): given[port] for port in found})
        rows = {port: spread.inputs[0] for port, spread in found.items()}
        graph.rewire(carrier, [rows.get(port, tensor) for port, tensor in enumerate(given)])
        shapes(graph).forget([carrier])
        # Each update still waits for all gradients: through the carrier, or a norm that they share.
        earlier = ancestors([carrier])
        for port, spread in found.items():
            if spread not in earlier:
                graph.substitute(spread, {rows[port]: carrier.output(port)})


def _spread_in(graph: Graph, gradient: Tensor) -> Node | None:
    """The op that spreads rows over it, if the rest is elementwise work on a remote variable."""
    known, where = shapes(graph), placement(graph)
    if known.size(gradient) is None:
        return None
    made = {gradient.node: None}
    pending = [gradient.node]
    for node in pending:
        for tensor in node.inputs if node.op in ELEMENTWISE else ():
            is_alike = known.of(tensor) == known.of(gradient) and tensor.dtype == gradient.dtype
            if is_alike and tensor.node not in made:
                made[tensor.node] = None
                pending.append(tensor.node)
    is_penalised = any(node.op == READ and where.host(node) != where.client for node in made)
    spreads = (node for node in made if node.op == "UnsortedSegmentSum")
    return next(spreads, None) if is_penalised else None
