"""`num_shards` and `merge_tables`: chooses new variables for tables, and moves their uses there."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

import tensorflow as tf

from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import shapes
from graphopt.graph import ops
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph, NewVariable
from graphopt.graph.node import Node, Tensor
from graphopt.pass_report import PassReport, Piece
from graphopt.passes.fuse_and_shard import Settings
from graphopt.passes.fuse_and_shard.groups import (
    ASSIGNS,
    COPY_HINT,
    PROBES,
    GroupFinder,
    NotUnderstood,
    VariableGroup,
)
from graphopt.passes.fuse_and_shard.routing import Slot
from graphopt.passes.fuse_and_shard.stages import Stage
from graphopt.passes.fuse_and_shard.units import Part
from graphopt.passes.fuse_and_shard.variables import Moved, Variable
from graphopt.rewrite.builder import Builder
from graphopt.rewrite.copying import copy_subgraph


@dataclass(eq=False)
class _Shard:
    """A new group: one variable for each of the old ones' roles."""

    label: str
    device: Device
    pieces: list[tuple[VariableGroup, range]]
    slice_of: tuple[VariableGroup, range, int] | None = (
        None  # the table's first part, rows, and length
    )
    variables: list[Variable] = field(default_factory=list)


class Relayout:
    def __init__(self, graph: Graph, report: PassReport) -> None:
        self._graph, self._report, self._where = graph, report, placement(graph)
        self._groups: dict[Node | Tensor, VariableGroup] = {}
        self._shards: dict[Slot, _Shard] = {}
        self._spans: defaultdict[VariableGroup, list[tuple[int, Slot, int]]] = defaultdict(list)
        self._copies: defaultdict[Node, list[Node]] = defaultdict(list)

    def choose(self, stages: list[Stage], settings: Settings) -> None:
        tables = self._understood_tables(stages)
        shards = []
        if settings.num_shards:
            large = []
            for table, stages_of_parts in tables.items():
                name = table[0].variables[0].name
                if _bytes(table) < settings.min_bytes:
                    self._report.skip(name, "too small to shard", "passes.fuse_and_shard.min_bytes")
                elif not _are_alike(table, stages_of_parts):
                    self._report.skip(name, "its parts are not updated alike")
                else:
                    large.append(table)
            shards += self._split(large, settings.num_shards)
            tables = {table: stage for table, stage in tables.items() if table not in large}
        if settings.merge_tables:
            shards += self._merge(tables)
        self._make_variables(shards)

    def _understood_tables(
        self, stages: list[Stage]
    ) -> dict[tuple[VariableGroup, ...], list[Hashable]]:
        """Each table's groups, and for each of those the stage that updates it."""
        lookups: defaultdict[Node | Tensor, list[Part]] = defaultdict(list)
        updates: defaultdict[Node | Tensor, list[Part]] = defaultdict(list)
        stage_of: dict[Node | Tensor, Stage] = {}
        together: dict[tuple[Node | Tensor, ...], None] = {}
        for stage in stages:
            for unit in stage.units:
                together[tuple(part.store for part in unit.parts)] = None
                for part in unit.parts:
                    (updates if stage.kind == "update" else lookups)[part.store].append(part)
                    stage_of.update({part.store: stage} if stage.kind == "update" else {})
        finder, taken = GroupFinder(self._graph), set[Node | Tensor]()
        taken.update(new.handle for new in self._graph.new_variables)  # if the pass is listed twice
        tables: dict[tuple[VariableGroup, ...], list[Hashable]] = {}
        for stores in sorted(together, key=len, reverse=True):
            variables = [store for store in stores if isinstance(store, Node)]
            if taken.intersection(stores) or len(variables) < len(stores):
                continue
            taken.update(stores)
            try:
                table = tuple(finder.of(v, lookups[v], updates[v]) for v in variables)
            except NotUnderstood as error:
                self._report.skip(variables[0].name, str(error))
                continue
            self._groups.update(zip(variables, table, strict=True))
            tables[table] = [stage_of.get(variable) for variable in variables]
        return tables

    def _split(self, tables: list[tuple[VariableGroup, ...]], count: int) -> list[_Shard]:
        """Even ranges of rows, each on the task that holds the least so far."""
        moving = {v for table in tables for group in table for v in group.variables}
        load = dict.fromkeys(self._where.servers(), 0)
        for node in self._graph:
            if node.op in ops.VARIABLES and node not in moving and self._where.host(node) in load:
                shape = shapes(self._graph).stored(node.output()) or ()
                load[self._where.host(node)] += math.prod(dim or 1 for dim in shape) * _size(node)
        shards = []
        for table in sorted(tables, key=_bytes, reverse=True):
            total = sum(group.shape[0] for group in table)
            number, used = min(count, total), Counter[Device]()
            for index in range(number):
                rows = range(total * index // number, total * (index + 1) // number)
                host = min(load, key=lambda host: (used[host], load[host]))
                used[host] += 1
                load[host] += _bytes(table) * len(table[0].variables) // number
                pieces, start = [], 0
                for group in table:
                    own = range(max(rows.start - start, 0), min(rows.stop - start, group.shape[0]))
                    pieces += [(group, own)] if own else []
                    start += group.shape[0]
                label = f"shard_{index}_of_{number}"
                shards.append(_Shard(label, host.cpu, pieces, (table[0], rows, total)))
            self._report.rewrote("table sharded", table[0].variables[0].name, f"{number} shards")
        return shards

    def _merge(self, tables: dict[tuple[VariableGroup, ...], list[Hashable]]) -> list[_Shard]:
        alike: defaultdict[Hashable, list[VariableGroup]] = defaultdict(list)
        for table, stages in tables.items():
            for group, stage in zip(table, stages, strict=True):
                alike[self._where.host(group.variables[0]), stage, group.signature].append(group)
        shards = []
        for members in alike.values():
            first = members[0].variables[0]
            if len(members) == 1:
                self._report.skip(first.name, "no other table on its task has its width and update")
                continue
            content = repr([(group.variables[0].name, group.shape) for group in members])
            label = f"merged_{hashlib.sha256(content.encode()).hexdigest()[:8]}"
            pieces = [(group, range(group.shape[0])) for group in members]
            shards.append(_Shard(label, self._where[first].cpu, pieces))
            self._report.rewrote("tables merged", first.name, f"{len(members)} tables")
        return shards

    def _make_variables(self, shards: list[_Shard]) -> None:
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

    def move_maintenance(self) -> None:
        graph, swaps, old_variables = self._graph, dict[Node, Node](), list[Node]()
        for group in self._spans:
            moved = [self._moved(group, role) for role in range(len(group.variables))]
            for each in moved:
                self._move_users(each, swaps)
                graph.layouts[each.old.name] = [
                    Piece(rows.start, rows.stop, variable.handle.name, there.start)
                    for rows, variable, there in each.pieces
                ]
                if each.written:
                    self._register(each.written, each.old)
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

    def _move_users(self, moved: Moved, swaps: dict[Node, Node]) -> None:
        graph, node = self._graph, moved.old
        build = Builder(graph, f"{moved.old.name}/whole", self._where[moved.old].cpu)
        for user in graph.consumers(node.output()):
            after = user.controls
            if user.op in ASSIGNS:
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


def _size(variable: Node) -> int:
    return int(tf.as_dtype(variable.attr("dtype").type).size)


def _bytes(table: tuple[VariableGroup, ...]) -> int:
    return sum(math.prod(group.shape) * _size(group.variables[0]) for group in table)


def _are_alike(table: tuple[VariableGroup, ...], stages: list[Hashable]) -> bool:
    """A shard may take rows from several parts, and then one update must serve them all."""
    return len({group.signature for group in table}) == len(set(stages)) == 1
