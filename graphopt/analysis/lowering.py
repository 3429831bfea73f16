"""What each result of a branch or a loop is made from.

A session replaces an If, a Case or a While by the nodes of its functions, and then runs only those
that the fetches need. So one result can be had without the inputs and the effects of another.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import networkx as nx

from graphopt.graph import ops
from graphopt.graph.graph import Graph, analysis
from graphopt.graph.node import Node
from graphopt.graph.ops import is_lowered
from graphopt.graph.protos import node_name

Origins = frozenset[int | str]  # positions of inputs, and names of the side effects inside
_LOWERABLE = ops.BRANCHES | ops.LOOPS
_BRANCH_KEYS = ("then_branch", "else_branch", "branches")


@analysis
def lowered(graph: Graph) -> dict[Node, list[Origins]]:
    """For each such node, the origins of its outputs, and last of a control edge from it."""
    nodes = [n for n in graph if n.op in _LOWERABLE and is_lowered(n.proto)]
    if graph.runs_whole or not nodes:
        return {}
    tracer = _Tracer(graph.shell.library.function, graph.facts.setdefault(_Tracer, {}))
    found = {node: tracer.ports(node.proto, len(node.inputs)) for node in nodes}
    return {n: ports for n, ports in found.items() if ports and len(ports) == len(n.outputs) + 1}


def positions(origins: Iterable[int | str]) -> list[int]:
    return sorted(each for each in origins if isinstance(each, int))


class _Tracer:
    def __init__(self, functions: Iterable[Any], known: dict[str, list[Origins] | None]) -> None:
        self._functions = {function.signature.name: function for function in functions}
        self._known = known

    def ports(self, proto: Any, inputs: int) -> list[Origins] | None:
        try:
            trace = self._loop if proto.op in ops.LOOPS else self._branch
            return trace(proto, inputs)
        except LookupError, ValueError, RecursionError, nx.NetworkXUnfeasible:
            return None  # damaged functions, which TensorFlow will refuse

    def _branch(self, proto: Any, inputs: int) -> list[Origins]:
        values = [proto.attr[key] for key in _BRANCH_KEYS if key in proto.attr]
        names = [func.name for value in values for func in value.list.func or [value.func]]
        passed = [frozenset({position}) for position in range(1, inputs)]
        results = zip(*(self._function(name, inputs - 1) for name in names), strict=True)
        return [_substituted(frozenset().union(*either), passed) | {0} for either in results]

    def _loop(self, proto: Any, inputs: int) -> list[Origins]:
        test = self._function(proto.attr["cond"].func.name, inputs)
        *carried, waited = self._function(proto.attr["body"].func.name, inputs)
        every_turn = waited.union(*test)
        if len(carried) != inputs:
            raise ValueError
        shared = {origins: origins for origins in carried}  # one object compares at once
        carried = [shared[origins] for origins in carried]
        always = _through_turns(every_turn, carried)
        ports = [_through_turns({position}, carried, always) for position in range(inputs)]
        return [*ports, always.union(*ports)]

    def _function(self, name: str, inputs: int) -> list[Origins]:
        if name not in self._known:
            self._known[name] = None  # in case it calls itself
            self._known[name] = self._trace(self._functions[name])
        found = self._known[name]
        if not found or len(self._functions[name].signature.input_arg) != inputs:
            raise ValueError
        return found

    def _trace(self, function: Any) -> list[Origins]:
        signature, protos = function.signature, {p.name: p for p in function.node_def}
        made: dict[str, list[Origins]] = {
            arg.name: [frozenset({position})] for position, arg in enumerate(signature.input_arg)
        }

        def of(name: str) -> Origins:
            ports = made[node_name(name)]
            return ports[-1 if len(ports) == 1 or name[0] == "^" else int(name.split(":")[-1])]

        order: nx.DiGraph[str] = nx.DiGraph()
        order.add_nodes_from(protos)
        order.add_edges_from((node_name(i), p.name) for p in function.node_def for i in p.input)
        for proto in (protos[name] for name in nx.topological_sort(order) if name in protos):
            given = [of(name) for name in proto.input if name[:1] != "^"]
            waits = frozenset().union(*(of(name) for name in proto.input if name[:1] == "^"))
            is_nested = proto.op in _LOWERABLE and is_lowered(proto)
            if is_nested and (ports := self.ports(proto, len(given))):
                made[proto.name] = [_substituted(origins, given) | waits for origins in ports]
            else:
                own = [f"{signature.name}/{proto.name}"] if ops.leaves_trace(proto) else []
                made[proto.name] = [waits.union(own, *given)]
        results = [of(function.ret.get(arg.name, "")) for arg in signature.output_arg]
        return [*results, frozenset().union(*(of(f"^{n}") for n in function.control_ret.values()))]


def _through_turns(
    start: Iterable[int | str], carried: Sequence[Origins], known: Origins = frozenset()
) -> Origins:
    """With all that each loop variable among them is made from in earlier turns."""
    found = known.union(start)
    new = found - known
    while new:
        new = frozenset().union(*{carried[position] for position in positions(new)}) - found
        found |= new
    return found


def _substituted(origins: Origins, given: Sequence[Origins]) -> Origins:
    """With the origins of each input in place of its position."""
    return frozenset().union(*{given[o] if isinstance(o, int) else (o,) for o in origins})
