"""Which fetches need each node, and which side effects come before it.

Joining two nodes makes whoever runs one run the other. That goes unnoticed only if both are
needed by the same fetches and follow the same side effects.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from graphopt.analysis.lowering import Origins, lowered, positions
from graphopt.graph import ops
from graphopt.graph.graph import Graph, analysis
from graphopt.graph.node import Node, Tensor
from graphopt.graph.order import ancestors, propagate

Nodes = frozenset[Node]
Traces = frozenset[Hashable]  # nodes with an effect, or the effects inside one result
Edge = tuple[Node, Tensor | Node]  # a user, and its input or the source of its control edge
NONE: Nodes = frozenset()
_MOST_EFFECTS = 1024


def union[T](sets: Iterable[frozenset[T]]) -> frozenset[T]:
    """Reuses an operand where it can, so that long chains share one set."""
    distinct = set(sets)
    if len(distinct) <= 1:
        return distinct.pop() if distinct else frozenset()
    largest = max(distinct, key=len)
    return largest if all(other <= largest for other in distinct) else largest.union(*distinct)


@analysis
def step_nodes(graph: Graph) -> dict[Node, None]:
    """The nodes that the declared fetches need."""
    return ancestors(graph.fetches)


@analysis
def initializers(graph: Graph) -> set[Node]:
    """The assignments whose value follows from no input and no variable, and that await neither."""

    def varies(node: Node, known: dict[Node, bool]) -> bool:
        is_source = node.op in ops.VARIABLES or node.op in ops.PLACEHOLDERS or graph.is_fed(node)
        return is_source or any(known[source] for source in node.sources())

    varying = propagate(graph, False, varies)
    return {
        node
        for node in graph
        if node.op in ("Assign", "AssignVariableOp")
        and not any(varying[source] for source in (node.inputs[1].node, *node.controls))
    }


class Needs(dict[Node, Nodes]):
    """For each node, the roots that need it, along the edges that count.

    A declared feed may cut the graph, so what lies above one is needed by that feed instead.
    """

    def __init__(self, graph: Graph, counts: Callable[[Node, Node], bool] | None = None) -> None:
        self._graph, self._counts, self._lowered = graph, counts, lowered(graph)
        self._fed = {tensor.node for tensor in graph.feeds}
        self._whole = frozenset(list(graph.fetches)[:1])
        self._edges = _edges_out(graph) if self._lowered else {}
        self._inputs: dict[Node, dict[Tensor, Nodes]] = {}  # of the lowered nodes
        self.results: dict[Node, list[Nodes]] = {}  # of their functions, and last their effects
        super().__init__(propagate(graph, NONE, self._of_node, backward=True))

    def through(self, user: Node, source: Tensor | Node) -> Nodes:
        """The roots that need one input of the user, or one of its control edges."""
        return self._through(user, source, self)

    def _through(self, user: Node, source: Tensor | Node, known: dict[Node, Nodes]) -> Nodes:
        if user not in self._inputs or isinstance(source, Node) or not known[user]:
            return known[user]
        # An input that no result in use is made from runs with nothing else.
        return self._inputs[user].get(source) or frozenset({source.node})

    def _of_node(self, node: Node, known: dict[Node, Nodes]) -> Nodes:
        graph, counts = self._graph, self._counts
        if graph.closed and node in graph.fetches:
            return self._whole if graph.runs_whole else graph.wanted_by.get(node.name) or _own(node)
        if self._lowered:
            edges = [e for e in self._edges[node] if counts is None or counts(node, e[0])]
            roots = union([self._through(user, source, known) for user, source in edges])
        else:
            users = graph.dag.successors(node)
            roots = union([known[user] for user in users if counts is None or counts(node, user)])
        named = _own(node) if node in graph.roots and not graph.closed else NONE
        if node in self._lowered:
            self._look_inside(node, edges, named, known)
        roots = roots | named if named else roots
        return _own(node) if roots and node in self._fed and any(node.sources()) else roots

    def _look_inside(
        self, node: Node, edges: list[Edge], named: Nodes, known: dict[Node, Nodes]
    ) -> None:
        ports = self._lowered[node]
        wanted = [named] * len(ports)
        for user, source in edges:
            port = source.port if isinstance(source, Tensor) else -1
            wanted[port] |= self._through(user, source, known)
        inputs: defaultdict[Tensor, Nodes] = defaultdict(frozenset)
        carried = [NONE] * len(node.inputs)
        used: defaultdict[Nodes, set[int | str]] = defaultdict(set)
        for roots, origins in zip(wanted, ports, strict=True):
            used[roots] |= origins
        for roots, either in used.items():
            for position in positions(either) if roots else ():
                inputs[node.inputs[position]] |= roots
                carried[position] |= roots
        self._inputs[node] = {} if node in self._fed else inputs
        self.results[node] = [*carried, union(wanted)] if node.op in ops.LOOPS else wanted


class Effects(dict[Node, Traces]):
    """For each node, the last side effects before it (itself, if it has one).

    A graph that runs whole has all of its effects anyway, so there only those that may block count.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._lowered = graph, lowered(graph)
        self._outputs: dict[Node, list[Traces]] = {}  # of the lowered nodes
        none: Traces = NONE
        super().__init__(propagate(graph, none, self._of_node))

    def of(self, source: Tensor | Node) -> Traces:
        """Those before one tensor, or before a control edge from a node."""
        return self._of(source, self)

    def arguments(self, node: Node) -> list[Traces]:
        """Those before each argument of a lowered node's functions, in any turn of a loop."""
        return [self.of(t) for t in (node.outputs if node.op in ops.LOOPS else node.inputs[1:])]

    def _of(self, source: Tensor | Node, known: dict[Node, Traces]) -> Traces:
        node, port = (source.node, source.port) if isinstance(source, Tensor) else (source, -1)
        return self._outputs[node][port] if node in self._outputs else known[node]

    def _of_node(self, node: Node, known: dict[Node, Traces]) -> Traces:
        graph = self._graph
        if node in self._lowered:
            self._look_inside(node, known)
        counts = ops.may_block(node.op) if graph.runs_whole else ops.leaves_trace(node.proto)
        if counts or node in known[node]:
            return _own(node)
        if node.name in graph.given_after:
            return graph.given_after[node.name]
        if self._lowered:
            sources: list[Tensor | Node] = [*node.inputs, *node.controls]
            found = union([self._of(source, known) for source in sources])
        else:
            found = union([known[source] for source in graph.dag.predecessors(node)])
        # Past a limit, the node stands for all the effects before it.
        return found if len(found) <= _MOST_EFFECTS else _own(node)

    def _look_inside(self, node: Node, known: dict[Node, Traces]) -> None:
        inputs = [self._of(tensor, known) for tensor in node.inputs]
        waits = [self._of(control, known) for control in node.controls]

        def before(origins: Origins) -> Traces:
            inside = frozenset(each for each in origins if isinstance(each, str))
            own = [frozenset({(node, inside)})] if inside else []
            return union([*own, *waits, *(inputs[position] for position in positions(origins))])

        self._outputs[node] = [before(origins) for origins in self._lowered[node]]


needs, effects = analysis(Needs), analysis(Effects)


def _own(node: Node) -> Nodes:
    return frozenset({node})


def _edges_out(graph: Graph) -> dict[Node, list[Edge]]:
    edges: dict[Node, list[Edge]] = {node: [] for node in graph}
    for user in graph:
        for tensor in user.inputs:
            edges[tensor.node].append((user, tensor))
        for control in user.controls:
            edges[control].append((user, control))
    return edges
