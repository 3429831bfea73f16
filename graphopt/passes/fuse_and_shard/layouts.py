"""Chooses the new variables of `num_shards` and `merge_tables`: their rows and their tasks."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

import tensorflow as tf

from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import shapes
from graphopt.errors import ConfigError
from graphopt.graph import ops
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.pass_report import PassReport
from graphopt.passes.fuse_and_shard import Settings
from graphopt.passes.fuse_and_shard.groups import GroupFinder, NotUnderstood, VariableGroup
from graphopt.passes.fuse_and_shard.parts import Part
from graphopt.passes.fuse_and_shard.stages import Stage
from graphopt.passes.fuse_and_shard.variables import Variable

_MESSAGE_BYTES = 2**31 - 2**16  # what gRPC carries, less room for the tensor's name and shape

Parts = tuple[VariableGroup, ...]  # of one table


@dataclass(eq=False)
class Shard:
    """A new group: one variable for each of the old ones' roles."""

    label: str
    device: Device
    pieces: list[tuple[VariableGroup, range]]
    slice_of: tuple[VariableGroup, range, int] | None = None  # first part, rows, and whole length
    variables: list[Variable] = field(default_factory=list)


def table_shards(
    graph: Graph, stages: list[Stage], settings: Settings, report: PassReport
) -> list[Shard]:
    tables, large, shards = _understood_tables(graph, stages, report), [], []
    for table, updated_in in tables.items() if settings.num_shards else ():
        name = table[0].variables[0].name
        if bytes_of(table) < settings.min_bytes:
            report.skip(name, "too small to shard", "passes.fuse_and_shard.min_bytes")
        # A shard may take rows from several parts, and then one update must serve them all.
        elif len({group.signature for group in table}) > 1 or len(set(updated_in)) > 1:
            report.skip(name, "its parts are not updated alike")
        else:
            large.append(table)
    load = _stored_bytes(graph, {v for table in large for group in table for v in group.variables})
    for table in sorted(large, key=bytes_of, reverse=True):
        own = split(graph, table, settings, load, bytes_of(table) * len(table[0].variables))
        report.rewrote("table sharded", table[0].variables[0].name, f"{len(own)} shards")
        shards += own
        del tables[table]
    return shards + (_merge(graph, tables, report) if settings.merge_tables else [])


def split(
    graph: Graph, table: Parts, settings: Settings, load: dict[Device, int], weight: int
) -> list[Shard]:
    """Even ranges of rows, each on the task with the least `load`, which `weight` is added to."""
    total = sum(group.shape[0] for group in table)
    count, used, shards = min(settings.num_shards or 1, total), Counter[Device](), []
    row_bytes, where = bytes_of(table) // total, placement(graph)
    for index in range(count):
        rows = range(total * index // count, total * (index + 1) // count)
        host = min(load, key=lambda host: (used[host], load[host]))
        used[host] += 1
        load[host] += weight // count
        pieces, start = [], 0
        for group in table:
            own = range(max(rows.start - start, 0), min(rows.stop - start, group.shape[0]))
            pieces += [(group, own)] if own else []
            start += group.shape[0]
        sent = [len(own) for group, own in pieces if where.host(group.variables[0]) != host]
        if max(sent, default=0) * row_bytes > _MESSAGE_BYTES or len(rows) > tf.int32.max:
            least = math.ceil(total / max(_MESSAGE_BYTES // row_bytes, 1))
            raise ConfigError(
                f"passes.fuse_and_shard.num_shards={settings.num_shards} gives "
                f"{table[0].variables[0].name} shards of {len(rows) * row_bytes / 2**30:.1f} GiB, "
                f"and one message between tasks holds under 2 GiB. Use at least {least}"
            )
        shards.append(Shard(f"shard_{index}_of_{count}", host.cpu, pieces, (table[0], rows, total)))
    return shards


def bytes_of(table: Parts) -> int:
    return sum(math.prod(group.shape) * _element_bytes(group.variables[0]) for group in table)


def _element_bytes(variable: Node) -> int:
    return int(tf.as_dtype(variable.attr("dtype").type).size) or 1


def _stored_bytes(graph: Graph, without: set[Node]) -> dict[Device, int]:
    where = placement(graph)
    load = dict.fromkeys(where.servers(), 0)
    for node in graph:
        if node.op in ops.VARIABLES and node not in without and where.host(node) in load:
            shape = shapes(graph).stored(node.output()) or ()
            load[where.host(node)] += math.prod(dim or 1 for dim in shape) * _element_bytes(node)
    return load


def _understood_tables(
    graph: Graph, stages: list[Stage], report: PassReport
) -> dict[Parts, list[Hashable]]:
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
    finder, taken = GroupFinder(graph), set[Node | Tensor]()
    taken.update(new.handle for new in graph.new_variables)  # if the pass is listed twice
    tables: dict[Parts, list[Hashable]] = {}
    for stores in sorted(together, key=len, reverse=True):
        variables = [store for store in stores if isinstance(store, Node)]
        if taken.intersection(stores) or len(variables) < len(stores):
            continue
        taken.update(stores)
        try:
            table = tuple(finder.of(v, lookups[v], updates[v]) for v in variables)
            tables[table] = [stage_of.get(variable) for variable in variables]
        except NotUnderstood as error:
            report.skip(variables[0].name, f"the table {error}")
    return tables


def _merge(graph: Graph, tables: dict[Parts, list[Hashable]], report: PassReport) -> list[Shard]:
    where, shards = placement(graph), []
    alike: defaultdict[Hashable, list[VariableGroup]] = defaultdict(list)
    for table, stages in tables.items():
        for group, stage in zip(table, stages, strict=True):
            alike[where.host(group.variables[0]), stage, group.signature].append(group)
    for members in alike.values():
        first = members[0].variables[0]
        if len(members) == 1:
            report.skip(first.name, "no other table on its task has its width and update")
        elif sum(group.shape[0] for group in members) > tf.int32.max:
            report.skip(first.name, "32-bit ids could not reach all rows of the merged table")
        else:
            content = repr([(group.variables[0].name, group.shape) for group in members])
            label = f"merged_{hashlib.sha256(content.encode()).hexdigest()[:8]}"
            pieces = [(group, range(group.shape[0])) for group in members]
            shards.append(Shard(label, where[first].cpu, pieces))
            report.rewrote("tables merged", first.name, f"{len(members)} tables")
    return shards
