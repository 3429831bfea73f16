"""The nodes that could join a variable on its ps task, and what each would cost there."""

import functools
import re
from collections.abc import Iterable, Iterator

from graphopt.analysis.costs import NO_COPY
from graphopt.analysis.effects import step_nodes
from graphopt.analysis.lookups import picks
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import shapes
from graphopt.graph import kernels, ops
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.passes.push_down.bad_ids import BadIds

LARGE_BYTES = 4096  # a smaller tensor costs about what its place in a pack does
MOST_NEIGHBOURS = 16  # of a node that serves one variable, and not the whole model
_FRINGE_NODES = 48

# Measured on one core, beside the figures in analysis/costs.py.
_DISPATCH_US = 1.0
_STREAMED_BYTES_PER_US = 16_000
_SLOWER = 4

VIEWS = frozenset(
    "Identity Reshape ExpandDims Squeeze StopGradient PreventGradient EnsureShape".split()  # noqa: SIM905
)
_SLOW = frozenset({"Pow", "Exp", "Expm1", "Log", "Log1p", "Tanh", "Sigmoid"})
ELEMENTWISE = _SLOW | frozenset(
    """Identity StopGradient Snapshot Cast ZerosLike OnesLike Add AddV2 AddN Sub Mul MulNoNan Div
    RealDiv DivNoNan FloorDiv FloorMod Neg Abs Sign Square SquaredDifference Sqrt Rsqrt Reciprocal
    SqrtGrad RsqrtGrad ReciprocalGrad TanhGrad SigmoidGrad Maximum Minimum ClipByValue Relu
    ReluGrad Floor Ceil Round Rint SelectV2 Equal NotEqual Less LessEqual Greater GreaterEqual
    LogicalAnd LogicalOr LogicalNot IsFinite IsNan IsInf""".split()  # noqa: SIM905
)
_ONE_PASS = (
    VIEWS
    | ELEMENTWISE
    | frozenset(
        """Const NoOp Shape Size Rank Fill Range Tile BroadcastTo ConcatV2 ConcatOffset Slice
    StridedSlice Split SplitV Pack Unpack CheckNumerics Select L2Loss Sum Mean Max Min Prod All Any
    EuclideanNorm""".split()  # noqa: SIM905
    )
)
# For some arguments, these give back the buffer that they were given.
_MAY_FORWARD = VIEWS | ops.CONTROL_FLOW | ops.FUNCTIONAL | {"IdentityN", "PlaceholderWithDefault"}
_MAY_FORWARD |= {"Cast", "Slice", "StridedSlice", "Split", "SplitV", "Unpack", "CheckNumerics"}
# These make a table's dense gradient from some rows and their ids.
_SPREADS = re.compile(r"UnsortedSegmentSum|ScatterNd|SparseSegment(Sum|Mean|SqrtN)Grad")


def spreads(op: str) -> bool:
    return bool(_SPREADS.fullmatch(op))


class Regions:
    """`host` is where each node runs, with the moves that have been chosen so far."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._shapes = graph, shapes(graph)
        self._where, self._step = placement(graph), step_nodes(graph)
        self._bad_ids = BadIds(graph)
        self.moved: dict[Node, Device] = {}

    def host(self, node: Node) -> Device:
        return self.moved.get(node) or self._where.host(node)

    def consumers(self, tensor: Tensor) -> list[Node]:
        return [user for user in self._graph.consumers(tensor) if user in self._step]

    def core(self, seed: Tensor, home: Device) -> dict[Node, None]:
        """The nodes that tensors of its shape, or large ones, tie to this one. A batch's rows and
        ids end the search."""

        def ties(tensor: Tensor) -> bool:
            return self._is_large(tensor) or self._shapes.of(tensor) == self._shapes.of(seed)

        found: dict[Node, None] = {}
        pending, seen = [seed], {seed}
        for tensor in pending:
            users = (user for user in self.consumers(tensor) if tensor in _whole_inputs(user))
            for node in (tensor.node, *users):
                if node not in found and self._can_move(node, home):
                    found[node] = None
                    outputs = () if picks(node.op) else node.outputs
                    new = [t for t in _whole_inputs(node) if self._shapes.size(t) is not None]
                    new = [t for t in (*new, *outputs) if t not in seen and ties(t)]
                    seen.update(new)
                    pending += new
        return found

    def fringe(self, core: Iterable[Node], home: Device) -> list[Node]:
        """The small nodes around them, such as those between a norm and the tensor it scales."""
        nodes = list(core)
        count, seen = len(nodes), set(nodes)
        for node in nodes:
            if len(nodes) >= 2 * count + _FRINGE_NODES:
                break
            for other in self._neighbours(node):
                if other not in seen and self._is_small(other) and self._can_move(other, home):
                    nodes.append(other)
                seen.add(other)
        return nodes[count:]

    def size_bytes(self, tensor: Tensor) -> int:
        while self._shapes.size(tensor) is None and tensor.node.op in VIEWS:
            tensor = tensor.node.inputs[0]
        parts = tensor.node.inputs[:-1] if tensor.node.op == "ConcatV2" else (tensor,)
        return sum(map(self._shapes.estimated_bytes, parts))

    def work_us(self, node: Node) -> float:
        if node.op in NO_COPY or node.op in VIEWS:
            return _DISPATCH_US
        touched = (*node.outputs, *(() if picks(node.op) else node.inputs))
        passes = _SLOWER if node.op in _SLOW else 1
        return _DISPATCH_US + passes * streaming_us(max(map(self.size_bytes, touched), default=0))

    def is_live(self, tensor: Tensor) -> bool:
        """Whether it may share a ref variable's buffer, which a later write changes."""
        return tensor.is_ref or tensor.node in self._sharing_refs

    @functools.cached_property
    def _sharing_refs(self) -> set[Node]:
        found = [node for node in self._graph if node.op in ops.REF_VARIABLES]
        seen = set(found)
        for node in found:
            for user in self._graph.users(node):
                shares = user.op in _MAY_FORWARD or any(t.is_ref for t in user.outputs)
                is_beside = self._where.host(user) == self._where.host(node)
                takes = any(tensor.node is node for tensor in user.inputs)
                if shares and takes and is_beside and user not in seen:
                    seen.add(user)
                    found.append(user)
        return seen

    def _neighbours(self, node: Node) -> Iterator[Node]:
        yield from (tensor.node for tensor in _whole_inputs(node))
        yield from node.controls
        if not picks(node.op):
            yield from self._graph.users(node)

    def _is_large(self, tensor: Tensor) -> bool:
        return self.size_bytes(tensor) >= LARGE_BYTES

    def _is_small(self, node: Node) -> bool:
        if self._graph.dag.degree(node) > MOST_NEIGHBOURS or picks(node.op) or spreads(node.op):
            return False
        tensors = (*node.inputs, *node.outputs)
        return all(self._shapes.size(t) is not None and not self._is_large(t) for t in tensors)

    def _can_move(self, node: Node, home: Device) -> bool:
        op, graph = node.op, self._graph
        takes_ids = picks(op) or spreads(op)
        if not (op in _ONE_PASS or takes_ids) or not ops.is_pure(op):
            return False
        if node not in self._step or self.host(node) != home:
            return False
        if node in graph.pinned and (graph.closed or graph.is_fed(node)):
            return False
        if node.has_handles or node.handles() or not kernels.runs_on(node, "CPU"):
            return False
        if takes_ids and self._bad_ids.keep_home(node):
            return False
        # Beside a ref variable, it sees the value of its own moment. Only numbers can be copied.
        live = (tensor for tensor in node.inputs if self.is_live(tensor))
        if any(self.host(t.node) == home or not t.dtype.is_numeric for t in live):
            return False
        is_bounded = picks(op) or op in VIEWS or op == "ConcatV2"
        return is_bounded or all(self._shapes.size(tensor) is not None for tensor in node.outputs)


def streaming_us(size_bytes: int) -> float:
    return size_bytes / _STREAMED_BYTES_PER_US


def _whole_inputs(node: Node) -> tuple[Tensor, ...]:
    """All but the ids, and the rows that go with them."""
    return node.inputs[:1] if picks(node.op) else () if spreads(node.op) else node.inputs
