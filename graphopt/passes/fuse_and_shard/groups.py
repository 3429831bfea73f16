"""Works out everything that touches a table's variable, to see whether it can be laid out anew.

A group is the variable with its optimizer slots. Its update is the row-wise ops that join them.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from graphopt.analysis.effects import NONE, needs, union
from graphopt.analysis.frames import TOP, frames
from graphopt.analysis.shapes import shapes, storage_of
from graphopt.graph import ops
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph, analysis
from graphopt.graph.node import Node, Tensor, input_args
from graphopt.graph.order import topological
from graphopt.passes.fuse_and_shard.parts import Part

ASSIGNS = frozenset({"Assign", "AssignVariableOp"})
PROBES = frozenset({"IsVariableInitialized", "VarIsInitializedOp"})
COPY_HINT = "DisableCopyOnRead"  # a saver's way to spare a copy, which changes no value
DENSE_UPDATE = re.compile(r"(Resource)?Apply\w+|Assign(Add|Sub)(VariableOp)?")  # element by element
_ROW_WISE = re.compile(
    r"(Resource)?(SparseApply\w+|Scatter(Add|Sub|Mul|Div|Update|Min|Max))|ResourceGather|GatherV2"
    r"|Assign(Add|Sub)?(VariableOp)?|ReadVariableOp|Identity|Add(V2)?|Sub|Mul|(Real)?Div|Neg|Sqrt"
    r"|Rsqrt|Square|Pow|Maximum|Minimum|Abs|Sign|Cast"
)
_SCALAR_DEPTH = 12


class NotUnderstood(Exception):
    """Names the node that keeps a variable as it is."""

    def __init__(self, node: Node, what: str = "is a consumer that is not understood") -> None:
        super().__init__(f"stays as it is, since a {node.op} {what}")
        self.node = node


@dataclass(eq=False)
class VariableGroup:
    variables: list[Node]  # the table's own first
    shape: tuple[int, ...]
    part: Part | None = None  # its update's match
    update: list[Node] = field(default_factory=list)  # in running order
    signature: Hashable = None  # equal for groups that one update can serve together
    views: dict[Tensor, tuple[int, bool]] = field(default_factory=dict)  # (variable, is its handle)
    bypassed: list[Node] = field(default_factory=list)  # reads that the step will no longer use
    read_on: dict[Node, Device] = field(default_factory=dict)  # where the step joins a dense value


def check_movable(graph: Graph, variable: Node) -> None:
    if variable in graph.roots or graph.is_fed(variable):
        raise NotUnderstood(variable, "of it is fetched or fed")
    if _handle_counts(graph)[storage_of(variable.output())] > 1:
        raise NotUnderstood(variable, "elsewhere in the graph names the same variable")


@analysis
def _handle_counts(graph: Graph) -> Counter[Hashable]:
    return Counter(storage_of(node.output()) for node in graph if node.op in ops.VARIABLES)


class GroupFinder:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._shapes, self._needs = graph, shapes(graph), needs(graph)
        self._context = frames(graph)
        self._position = {node: index for index, node in enumerate(topological(graph))}
        self._scalars: dict[Tensor, Hashable] = {}

    def of(self, variable: Node, lookups: list[Part], updates: list[Part]) -> VariableGroup:
        """Raises NotUnderstood."""
        group = VariableGroup([], (lookups + updates)[0].shape)
        self._join(group, variable)
        if len(updates) > 1:
            raise NotUnderstood(updates[1].anchor, "is a second update of it")
        gathers = {node for part in lookups for node in part.body}
        for part in lookups:
            if part.table not in group.views or any(node.controls for node in part.body):
                raise NotUnderstood(part.anchor, "reads it in a loop, a branch or a fixed order")
        if updates:
            group.part = updates[0]
            self._collect_update(group, updates[0], gathers)
        reading = union(self._needs[node] for node in (*gathers, *group.update))
        for user in self.users(group):
            if user not in gathers and user not in group.update:
                self._check_maintenance(user, reading)
        reads = (view.node for view, (_, is_handle) in group.views.items() if not is_handle)
        group.bypassed = [read for read in reads if self._needs[read] & reading]
        for read in filter(self._graph.pinned.__contains__, group.bypassed):
            if read in self._graph.fetches or read not in self._graph.snapshots:
                raise NotUnderstood(read, "that its lookups use is fetched by name")
        for member in group.variables:
            check_movable(self._graph, member)
        group.signature = (
            group.shape[1:],
            tuple((v.op, v.attr("dtype").type, v.attr("container").s) for v in group.variables),
            self._describe(group),
        )
        return group

    def users(self, group: VariableGroup) -> Iterator[Node]:
        views = {tensor.node for tensor in group.views}
        found = (user for tensor in list(group.views) for user in self._graph.users(tensor.node))
        return (user for user in dict.fromkeys(found) if user not in views)

    def _join(self, group: VariableGroup, variable: Node) -> None:
        """Adds the variable, and the plain reads that stand for its value."""
        if self._shapes.stored(variable.output()) != group.shape:
            raise NotUnderstood(variable, "of another shape is updated with it")
        role = len(group.variables)
        group.variables.append(variable)
        group.views[variable.output()] = (role, True)
        pending = [variable]
        for node in pending:
            for user in self._graph.users(node):
                is_read = user.op == "ReadVariableOp" or (
                    user.op == "Identity" and (node is not variable or variable.output().is_ref)
                )
                if is_read and not user.controls and user.inputs[0].node is node:
                    if self._graph.is_fed(user):
                        raise NotUnderstood(user, "of it may be fed")
                    group.views[user.output()] = (role, False)
                    pending.append(user)

    def _collect_update(self, group: VariableGroup, part: Part, gathers: set[Node]) -> None:
        graph = self._graph
        roots = union(self._needs[node] for node in part.takers)
        found = dict.fromkeys(part.takers)
        pending, seen_views = list(found), 0
        while pending or seen_views < len(group.views):
            if not pending:
                seen_views = len(group.views)
                more = [u for u in self.users(group) if self._needs[u] & roots and u not in gathers]
            else:
                node = pending.pop(0)
                if not _ROW_WISE.fullmatch(node.op) or self._context.of(node) != TOP:
                    raise NotUnderstood(node)
                if node in graph.pinned or roots == NONE:
                    raise NotUnderstood(node, "of its update is fetched by name, or never")
                takers = (u for t in node.outputs for u in graph.consumers(t) if self._needs[u])
                more = [*takers, *self._table_inputs(group, part, node)]
            pending += [node for node in dict.fromkeys(more) if node not in found]
            found.update(dict.fromkeys(more))
        group.update = sorted(found, key=self._position.__getitem__)

    def _table_inputs(self, group: VariableGroup, part: Part, node: Node) -> Iterator[Node]:
        """The node's sources that hold rows, and so belong to the update too."""
        for arg, tensor in zip(input_args(node.op), node.inputs, strict=True):
            if arg.name == "indices":
                source = tensor
                while source not in part.split_inputs and source.node.op == "Identity":
                    source = source.node.inputs[0]
                if source not in part.split_inputs:
                    raise NotUnderstood(node, "picks other rows than its update's")
            if tensor in group.views or tensor in part.split_inputs:
                continue
            if self._shapes.stored(tensor) == ():
                continue
            origin = tensor.node
            while origin.op in ("Identity", "ReadVariableOp") and not origin.controls:
                origin = origin.inputs[0].node
            if origin.op in ops.VARIABLES:
                self._join(group, origin)
            else:
                yield tensor.node

    def _check_maintenance(self, user: Node, reading: frozenset[Node]) -> None:
        """Saving, restoring and initialising work on whole values, which can be put together."""
        if self._needs[user] & reading:
            raise NotUnderstood(user, "uses all of it in the step")
        if user.op in ASSIGNS:
            if user.dtypes and self._graph.consumers(user.output()):
                raise NotUnderstood(user)
        elif user.op in ops.CONTROL_FLOW or (
            user.handles() and user.op not in PROBES | {"ReadVariableOp", COPY_HINT}
        ):
            raise NotUnderstood(user)
        if self._context.of(user) != TOP:
            raise NotUnderstood(user, "uses it in a loop or a branch")

    def _describe(self, group: VariableGroup) -> Hashable:
        """The update's structure, with nothing in it that is particular to this variable."""
        if group.part is None:
            return None
        split_inputs, order = (
            group.part.split_inputs,
            {node: i for i, node in enumerate(group.update)},
        )

        def source(tensor: Tensor) -> Hashable:
            if tensor.node in order:
                return order[tensor.node], tensor.port
            if tensor in split_inputs:
                kept = tensor.node.controls if group.part and group.part.rule.yields else ()
                return split_inputs[tensor], tensor.dtype, kept
            return ("view", group.views[tensor]) if tensor in group.views else self._scalar(tensor)

        return tuple(
            (_settings(node), *map(source, node.inputs), *(order.get(c, c) for c in node.controls))
            for node in group.update
        )

    def _scalar(self, tensor: Tensor, depth: int = _SCALAR_DEPTH) -> Hashable:
        """Optimizers work out a learning rate once for each variable; equal work is equal."""
        node = tensor.node
        repeatable = ops.is_pure(node.op) or node.op == "ReadVariableOp"
        if not depth or not repeatable or self._graph.is_fed(node):
            return tensor
        if tensor not in self._scalars:
            inputs = tuple(self._scalar(source, depth - 1) for source in node.inputs)
            self._scalars[tensor] = (_settings(node), tensor.port, inputs, node.controls)
        return self._scalars[tensor]


def _settings(node: Node) -> Hashable:
    attrs = node.proto.attr
    kept = sorted(key for key in attrs if not key.startswith("_"))
    return node.op, *((key, attrs[key].SerializeToString(deterministic=True)) for key in kept)
