"""The collectives that tf.distribute traces, and the order in which each replica runs them.

Every collective of a replica takes the same resource, its ordering token, so a trace chains them
with control edges.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from graphopt.graph import ops
from graphopt.graph.graph import Graph, analysis
from graphopt.graph.library import identities
from graphopt.graph.node import Node, Tensor
from graphopt.graph.order import topological
from graphopt.graph.protos import node_name

GATHER, REDUCE = "CollectiveGatherV2", "CollectiveReduceV2"
DATA, GROUP_SIZE, GROUP_KEY, INSTANCE_KEY, TOKEN = range(5)  # their inputs


@dataclass(frozen=True)
class AllReduce:
    """The sum of a dense tensor over the replicas."""

    first: Node

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (self.first,)


@dataclass(frozen=True)
class SparseAllReduce:
    """That of an IndexedSlices: a gather of lengths, then a branch that gathers rows and ids.

    The branch gives the rows, the ids and, if there is one, the dense shape.
    """

    first: Node
    branch: Node
    rows: Tensor
    ids: Tensor
    dense_shape: Tensor | None

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.first, self.branch


@dataclass(frozen=True)
class Other:
    """Any other collective, or a call, a loop or a branch that holds some."""

    first: Node

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (self.first,)


type Collective = AllReduce | SparseAllReduce | Other


def is_ordered(node: Node) -> bool:
    return node.op in (GATHER, REDUCE) and len(node.inputs) == TOKEN + 1


@analysis
def chains(graph: Graph) -> dict[Tensor, list[Collective]]:
    """For each ordering token, what takes it, first to last."""
    found: dict[Tensor, list[Collective]] = {n.inputs[TOKEN]: [] for n in graph if is_ordered(n)}
    for node in topological(graph) if found else ():
        if ops.is_pure(node.op):  # a loop's body only hands its tokens on
            continue
        for token in dict.fromkeys(tensor for tensor in node.inputs if tensor in found):
            chain, sparse = found[token], sparse_all_reduce(graph, node)
            if sparse and chain and chain[-1].first is sparse.first:
                chain[-1] = sparse
            elif node.op == REDUCE and is_ordered(node) and node.attr("merge_op").s == b"Add":
                chain.append(AllReduce(node))
            else:
                chain.append(Other(node))
    return found


def sparse_all_reduce(graph: Graph, branch: Node) -> SparseAllReduce | None:
    """The all-reduce that ends in this node, if it is one."""
    if branch.op != "If" or (lengths := _compared_lengths(branch.inputs[0].node)) is None:
        return None
    even, padded = (
        graph.library.get(branch.attr(key).func.name) for key in ("then_branch", "else_branch")
    )
    if even is None or padded is None or not _pads_and_gathers(padded):
        return None
    passed = dict(zip((a.name for a in even.signature.input_arg), branch.inputs[1:], strict=False))
    match _results(even, passed):
        case [(True, rows), (True, ids)]:
            found = SparseAllReduce(lengths, branch, rows, ids, None)
        case [(True, rows), (True, ids), (False, dense_shape)]:
            found = SparseAllReduce(lengths, branch, rows, ids, dense_shape)
        case _:
            return None
    measured = lengths.inputs[DATA].node
    is_of_ids = measured.op == "Const" or (measured.op == "Shape" and measured.inputs[0] == ids)
    compared = branch.inputs[0].node
    own = {branch, compared, *(tensor.node for tensor in compared.inputs)}
    is_private = all(
        own.issuperset(graph.consumers(node.output())) for node in {lengths, *own} - {branch}
    )
    return found if is_of_ids and is_private else None


def _compared_lengths(test: Node) -> Node | None:
    """The gather in `Max(gather) == Min(gather)`."""
    if test.op != "Equal" or [tensor.node.op for tensor in test.inputs] != ["Max", "Min"]:
        return None
    most, least = (tensor.node.inputs[0].node for tensor in test.inputs)
    return most if most is least and most.op == GATHER and is_ordered(most) else None


def _pads_and_gathers(function: Any) -> bool:
    made = Counter(proto.op for proto in function.node_def)
    return made[GATHER] == made["Pad"] == 2 and all(
        ops.is_pure(op) for op in made.keys() - {GATHER}
    )


def _results(function: Any, passed: dict[str, Tensor]) -> list[tuple[bool, Tensor]] | None:
    """For a function that only gathers: whether each result is gathered, and from what."""
    made = Counter(proto.op for proto in function.node_def)
    if made.pop(GATHER, 0) != 2 or made.keys() - {"Const", "Identity", "NoOp"}:
        return None
    copies = {proto.name: proto.input[0] for proto in identities(function)}
    gathers = {proto.name: proto.input[DATA] for proto in function.node_def if proto.op == GATHER}
    results = []
    for arg in function.signature.output_arg:
        name = node_name(function.ret.get(arg.name, ""))
        while name in copies:
            name = node_name(copies.pop(name))
        if (source := passed.get(gathers.get(name, name))) is None:
            return None
        results.append((name in gathers, source))
    return results
