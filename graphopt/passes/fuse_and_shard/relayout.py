"""Makes the variables of a new layout, and moves every use of the old ones there."""

from collections import defaultdict

import tensorflow as tf

from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import shapes
from graphopt.graph.graph import Graph, NewVariable
from graphopt.graph.node import Node, Tensor
from graphopt.pass_report import Piece
from graphopt.passes.fuse_and_shard.groups import (
    ASSIGNS,
    COPY_HINT,
    DENSE_UPDATE,
    PROBES,
    VariableGroup,
)
from graphopt.passes.fuse_and_shard.keys import Slot
from graphopt.passes.fuse_and_shard.layouts import Shard
from graphopt.passes.fuse_and_shard.parts import Part
from graphopt.passes.fuse_and_shard.variables import Moved, Variable
from graphopt.rewrite.builder import Builder
from graphopt.rewrite.copying import copy_subgraph


class Relayout:
    def __init__(self, graph: Graph, shards: list[Shard]) -> None:
        self._graph, self._where = graph, placement(graph)
        self._groups: dict[Node | Tensor, VariableGroup] = {}
        self._shards: dict[Slot, Shard] = {}
        self._spans: defaultdict[VariableGroup, list[tuple[int, Slot, int]]] = defaultdict(list)
        self._copies: defaultdict[Node, list[Node]] = defaultdict(list)
        for shard in shards:
            first = shard.slice_of[0] if shard.slice_of else shard.pieces[0][0]
            row = first.shape[1:]
            shape = (sum(len(rows) for _, rows in shard.pieces), *row)
            shard.variables = [
                Variable(self._graph, f"{old.name}/{shard.label}", shard.device, old, shape)
                for old in first.variables
            ]
            slot = Slot(
                shard.variables[0].handle, shard.device, shard.variables[0].dtype, row, True
            )
            self._shards[slot], offset = shard, 0
            for group, rows in shard.pieces:
                self._groups[group.variables[0]] = group
                self._spans[group].append((rows.start, slot, offset))
                offset += len(rows)

    # For the stages

    def spans(self, part: Part) -> list[tuple[int, Slot, int]]:
        """The first row, the slot and the offset there of each piece, if the part has moved."""
        return self._spans.get(self._groups.get(part.store), [])  # type: ignore[arg-type]

    def table_for(self, part: Part, slot: Slot) -> Tensor:
        return self._view(self._groups[part.store], part.table, slot)

    def _view(self, group: VariableGroup, tensor: Tensor, slot: Slot) -> Tensor:
        role, is_handle = group.views[tensor]
        variable = self._shards[slot].variables[role]
        return variable.handle.output() if is_handle else variable.value

    def copy_update(
        self, part: Part, slot: Slot, split_inputs: dict[Tensor, Tensor], there: Builder
    ) -> None:
        """One group's update, on the new variables, serves all the groups in them."""
        group = self._groups[part.store]
        taken = [tensor for node in group.update for tensor in node.inputs]
        views = {t: self._view(group, t, slot) for t in taken if t in group.views}
        copies = copy_subgraph(there, group.update, views | split_inputs)
        for node, copy in copies.items():
            self._graph.rewire(copy, controls=[*copy.controls, *part.dropped_waits(node)])
        for served, _ in self._shards[slot].pieces:
            for old, like in zip(served.update, group.update, strict=True):
                self._copies[old].append(copies[like])

    def old_updates(self) -> list[Node]:
        """Hands their control edges to the copies, and gives the nodes to retire."""
        self._graph.redirect({}, self._copies)
        old = dict.fromkeys(self._copies)
        pending = list(old)
        for node in pending:  # with the unused reads that optimizers leave after a write
            pending += [user for user in self._graph.users(node) if user not in old]
            old.update(dict.fromkeys(self._graph.users(node)))
        return pending

    # For everything else that used the old variables

    def move_users(self) -> None:
        graph, swaps, old_variables = self._graph, dict[Node, Node](), list[Node]()
        for group in self._spans:
            moved = [self._moved(group, role) for role in range(len(group.variables))]
            for each in moved:
                self._move_users_of(each, group, swaps)
                graph.layouts[each.old.name] = [
                    Piece(rows.start, rows.stop, variable.handle.name, there.start)
                    for rows, variable, there in each.pieces
                ]
                if each.written:
                    self._register(each.written, each.old)
            for read, device in group.read_on.items():
                if read.op == "Identity":
                    graph.move(read, device)
            for read in filter(graph.__contains__, group.bypassed):
                for role in (graph.roots, graph.pinned):
                    role.pop(read, None)
                graph.rename(read, f"{read.name}_joined")  # a feed of it would be ignored
            old_variables += group.variables
        for shard in self._shards.values():
            first, rows, total = shard.slice_of or (shard.pieces[0][0], None, 0)
            for variable, old in zip(shard.variables, first.variables, strict=True):
                self._register(variable, old, rows, total)
        graph.replace(swaps)
        graph.redirect({}, dict.fromkeys(old_variables, ()))
        for old in old_variables:
            graph.pinned.pop(old, None)
            graph.remove(old)

    def _moved(self, group: VariableGroup, role: int) -> Moved:
        moved = Moved(group.variables[role], group.shape)
        ends = [start for start, _, _ in self._spans[group][1:]] + [group.shape[0]]
        for (start, slot, offset), end in zip(self._spans[group], ends, strict=True):
            variable = self._shards[slot].variables[role]
            moved.pieces.append((range(start, end), variable, range(offset, offset + end - start)))
        if any(len(rows) < variable.shape[0] for rows, variable, _ in moved.pieces):
            device = moved.pieces[0][1].build.device
            name = f"{moved.old.name}/written_to_{self._shards[slot].label}"
            moved.written = Variable(self._graph, name, device, moved.old, ())
        return moved

    def _move_users_of(self, moved: Moved, group: VariableGroup, swaps: dict[Node, Node]) -> None:
        graph, node = self._graph, moved.old
        for user in graph.consumers(node.output()):
            after, device = user.controls, group.read_on.get(user) or self._where[node].cpu
            build = Builder(graph, f"{node.name}/whole", device)
            if DENSE_UPDATE.fullmatch(user.op) and node.output() in user.handles():
                if user not in swaps:
                    swaps[user] = self._split_update(user, group)
            elif user.op in ASSIGNS and user.inputs[0].node is node:
                writes = moved.write(build, user.inputs[1], after)
                swaps[user] = build.node("NoOp", after=writes, fresh=True)
                for variable, write in zip(moved.variables, writes, strict=True):
                    variable.initializers.setdefault(node, write)  # a variable's first Assign
            elif user.op == COPY_HINT:
                swaps[user] = build.node("NoOp", after=after, fresh=True)
            elif user.op in PROBES:
                swaps[user] = build.node("Identity", moved.is_initialized(build, after), fresh=True)
            elif user.op == "ReadVariableOp":
                swaps[user] = build.node("Identity", moved.read(build, after), fresh=True)
            else:  # takes a ref's value
                graph.substitute(user, {node.output(): moved.read(build, after)})

    def _split_update(self, update: Node, group: VariableGroup) -> Node:
        """A copy for each shard. The gradient is cut where it is made."""
        graph, scope = self._graph, f"{update.name}/sharded"
        shards = [self._shards[slot] for _, slot, _ in self._spans[group]]
        sizes, shares = [shard.variables[0].shape[0] for shard in shards], {}
        for tensor in update.inputs:
            if tensor in update.handles():
                role = group.variables.index(tensor.node)
                shares[tensor] = [shard.variables[role].handle.output() for shard in shards]
            elif shapes(graph).rank(tensor):
                maker = Builder(graph, scope, self._where[tensor.node].cpu)
                shares[tensor] = maker.split(tensor, maker.constant(sizes, tf.int64), len(sizes))
        copies: list[Node] = []
        for index, shard in enumerate(shards):
            own = {tensor: pieces[index] for tensor, pieces in shares.items()}
            copies += copy_subgraph(Builder(graph, scope, shard.device), [update], own).values()
        return Builder(graph, scope, self._where.client.cpu).node("NoOp", after=copies, fresh=True)

    def _register(
        self, variable: Variable, like: Node, rows: range | None = None, total: int = 0
    ) -> None:
        writes = variable.initializers.values()
        initializer = variable.build.node("NoOp", after=writes, fresh=True)
        new = NewVariable(variable.handle, initializer, variable.value.node, like.name, rows, total)
        self._graph.new_variables.append(new)
        for node in (new.handle, new.initializer, new.snapshot):
            self._graph.pinned[node] = None
        self._graph.roots.update(dict.fromkeys((new.initializer, new.snapshot)))
