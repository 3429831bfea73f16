"""A table that is sent whole, only for another host to pick rows from it, stays on its host."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import or_

from graphopt.analysis.effects import needs, step_nodes
from graphopt.analysis.frames import TOP, frames
from graphopt.analysis.lookups import SPARSE_POOL, ids_of, picks
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import controls_of, shapes, static, storage_of
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.graph.order import propagate
from graphopt.pass_report import PassReport
from graphopt.passes.push_down.bad_ids import BadIds
from graphopt.passes.push_down.rows import Builders, Refused, flat
from graphopt.rewrite.builder import Builder
from graphopt.rewrite.cleanup import retire

_METADATA = ("Shape", "Size", "Rank")
# Sending this much takes about as long as one more message does.
_SMALL_TABLE_BYTES = 1 << 16


@dataclass(eq=False)
class _Read:
    node: Node  # a ReadVariableOp or a ref variable
    aliases: list[Node]  # the node, and the Identities that pass its value on
    gathers: list[Node] = field(default_factory=list)  # these three use it on another host
    metadata: list[Node] = field(default_factory=list)
    others: list[Node] = field(default_factory=list)
    dedup: bool = False  # the ids may outnumber the table's rows
    direct: bool = False  # the gathers can go to the variable, with no read of all of it
    shape: tuple[int, ...] | None = None
    guarded: list[Node] = field(default_factory=list)  # gathers that may be on a GPU
    waiters: list[Node] = field(default_factory=list)  # wait for it, and for the gathers anyway

    @property
    def is_resource(self) -> bool:
        return self.node.op == "ReadVariableOp"


def gather_on_ps(graph: Graph, report: PassReport) -> None:
    reads = list(_remote_reads(graph))
    if not reads:
        return
    order, builders, accepted = _Order(graph, reads), Builders(graph), list[_Read]()
    bad_ids = BadIds(graph)
    # The largest first: once some rows are fetched, a small table's join them for nothing.
    for read in sorted(reads, key=lambda read: -shapes(graph).estimated_bytes(read.node.output())):
        try:
            _plan(graph, read, order, has_company=bool(accepted) and accepted[0].direct)
            if any(map(bad_ids.keep_home, read.gathers)):
                raise Refused("a GPU gives zeros for a bad index, where the ps would fail")
            read.guarded = list(filter(bad_ids.need_guard, read.gathers))
            accepted.append(read)
        except Refused as reason:
            for alias in read.aliases:
                if any(user.inputs[0].node is alias for user in read.gathers):
                    report.skip(alias.output().name, str(reason))
    for read in filter(set(accepted).__contains__, reads):
        how = "from the variable" if read.direct else "from its read"
        for gather in read.gathers:
            report.rewrote("gather on the ps", gather.name, how)
        _rewrite(graph, read, builders, bad_ids)


def _remote_reads(graph: Graph) -> Iterator[_Read]:
    where, step = placement(graph), step_nodes(graph)
    for node in graph:
        if node not in step or not (node.op == "ReadVariableOp" or node.op in ops.REF_VARIABLES):
            continue
        read = _Read(node, [node])
        for alias in read.aliases:
            for user in graph.consumers(alias.output()):
                if user.op == "Identity":
                    read.aliases.append(user)
                elif where.host(user) == where.host(node):
                    continue
                elif user.op in _METADATA:
                    read.metadata.append(user)
                elif picks(user.op) and user.inputs[0].node is alias:
                    read.gathers.append(user)
                else:
                    read.others.append(user)
        if any(gather in step for gather in read.gathers):
            yield read


class _Order:
    """How the writes to each table are ordered with its reads and gathers."""

    def __init__(self, graph: Graph, reads: list[_Read]) -> None:
        self._graph = graph
        self._writes: defaultdict[Hashable, list[Node]] = defaultdict(list)
        for node in graph:
            for tensor in node.inputs if ops.has_effect(node.op) else ():
                if tensor.is_handle:
                    self._writes[storage_of(tensor)].append(node)
        marked = dict.fromkeys(
            node
            for read in reads
            for node in (*self.writes(read), *read.gathers, *self.after_read(read))
        )
        bits = self._bits = {node: 1 << index for index, node in enumerate(marked)}

        def marks_above(node: Node, known: dict[Node, int]) -> int:
            return reduce(or_, (known[source] for source in node.sources()), bits.get(node, 0))

        def surely_above(node: Node, known: dict[Node, int]) -> int:
            # The ops inside a call, a loop or a branch wait only for the inputs that they use.
            sources = node.controls if node.op in ops.FUNCTIONAL else node.sources()
            return reduce(or_, (known[source] for source in sources), bits.get(node, 0))

        self._above = propagate(graph, 0, marks_above)
        self._surely_above = propagate(graph, 0, surely_above)

    def surely_follows(self, node: Node, marked: Node) -> bool:
        return bool(self._surely_above[node] & self._bits[marked])

    def follows(self, node: Node, marked: Node) -> bool:
        return bool(self._above[node] & self._bits[marked])

    def writes(self, read: _Read) -> list[Node]:
        return self._writes[
            storage_of(read.node.inputs[0] if read.node.inputs else read.node.output())
        ]

    def after_read(self, read: _Read) -> list[Node]:
        """Once one of these has run, writes no longer change what the gathers see."""
        if read.is_resource:
            return [read.node]
        return [*read.gathers, *read.others, *_waiters(self._graph, read)]

    def can_read_late(self, read: _Read) -> bool:
        """Whether no write can come between the read and a gather."""
        in_loop = frames(self._graph).of(read.node).frame  # its iterations overlap
        for write in self.writes(read):
            was_after = any(self.follows(write, node) for node in self.after_read(read))
            if was_after and in_loop:
                return False
            for gather in read.gathers:
                if was_after and not self.surely_follows(write, gather):
                    return False
                if self.follows(gather, write) and not self.follows(gather.inputs[0].node, write):
                    return False
        return True


def _waiters(graph: Graph, read: _Read) -> list[Node]:
    return [user for alias in read.aliases for user in graph.users(alias) if alias in user.controls]


def _plan(graph: Graph, read: _Read, order: _Order, has_company: bool) -> None:
    known, context, needed = shapes(graph), frames(graph), needs(graph)
    table = read.node.output()
    gathers = [gather for gather in read.gathers if gather in step_nodes(graph)]
    if any(graph.is_fed(alias) for alias in read.aliases):
        raise Refused("the table's value may be fed")
    whole = [*read.others, *(alias for alias in read.aliases[1:] if alias in graph.fetches)]
    if any(needed[user] >= needed[gather] for user in whole for gather in gathers):
        raise Refused("the step needs the whole table there anyway")

    plain = all(ids_of(graph, gather) for gather in read.gathers)
    picked = sum(known.estimated_bytes(gather.output()) for gather in gathers)
    if known.size(table) is not None and picked >= known.estimated_bytes(table):
        is_small = known.estimated_bytes(table) <= _SMALL_TABLE_BYTES
        if not plain or (is_small and not (has_company and picked <= _SMALL_TABLE_BYTES)):
            raise Refused("the table is smaller than the rows taken from it")
        read.dedup = not is_small

    late = order.can_read_late(read)
    if not late and not read.is_resource:
        raise Refused("a write to the ref variable could come before the gather")
    nameless = not any(alias in graph.pinned for alias in read.aliases)
    read.direct = read.is_resource and late and plain and nameless
    if read.direct:
        read.shape = static(known.of(table)) if context.of(table) == TOP else None
        read.waiters = [
            waiter
            for waiter in _waiters(graph, read)
            if all(order.surely_follows(waiter, gather) for gather in read.gathers)
        ]


def _rewrite(graph: Graph, read: _Read, builders: Builders, bad_ids: BadIds) -> None:
    ps = builders.beside(read.node)
    for alias in read.aliases[1:]:
        if alias.proto.device != str(ps.device):
            graph.move(alias, ps.device)
    for waiter in read.waiters:
        graph.rewire(waiter, controls=[c for c in waiter.controls if c not in read.aliases])
    replacements = {}
    for gather in read.gathers:
        look_up = partial(_gather, read, gather, builders, ps)
        if gather in read.guarded:
            shape, worker = _table_shape(read, gather, ps), builders.beside(gather)
            replacements[gather] = bad_ids.gather(gather, shape, look_up, worker)
        elif read.direct or read.dedup or SPARSE_POOL.fullmatch(gather.op):
            replacements[gather] = look_up(gather.inputs[1])
        else:
            graph.move(gather, ps.device)
    for node in read.metadata:
        if read.shape is not None and node.op == "Shape":
            worker = builders.beside(node)
            value = worker.constant(read.shape, node.output().dtype)
            replacements[node] = worker.node("Identity", value, after=_controls(node), fresh=True)
        else:
            graph.move(node, ps.device)
    orphans = [source for old in replacements for source in old.sources() if source.op == "Const"]
    graph.replace(replacements)
    retire(graph, read.aliases if read.direct else (), orphans)


def _controls(user: Node) -> list[Node]:
    """The control inputs of a node, and of the read and its Identities above it."""
    found = controls_of(user)
    while user.op != "ReadVariableOp" and user.inputs:
        user = user.inputs[0].node
        found += user.controls
    return found


def _table_shape(read: _Read, gather: Node, ps: Builder) -> Tensor:
    """As the step finds it, since a restore may have made the table longer."""
    if not read.direct:
        return ps("Shape", gather.inputs[0])
    return ps("VariableShape", read.node.inputs[0], after=_controls(gather))


def _gather(read: _Read, old: Node, builders: Builders, ps: Builder, ids: Tensor) -> Node:
    table, _, *rest = old.inputs
    worker, cpu = builders.beside(old), builders.beside(old, on_cpu=True)

    def lookup(ids: Tensor) -> Node:
        if not read.direct:
            return ps.node("GatherV2", table, ids, 0, after=controls_of(old), fresh=True)
        handle = read.node.inputs[0]
        return ps.node("ResourceGather", handle, ids, dtype=table.dtype, after=_controls(old))

    if SPARSE_POOL.fullmatch(old.op):
        distinct, index = cpu.node("Unique", ids, out_idx=ids.dtype).outputs
        return worker.copy(old, [lookup(distinct).output(), index, *rest])
    if not read.dedup:
        return lookup(ids)
    distinct, index = cpu.node("Unique", flat(cpu, ids)).outputs
    index = cpu("Reshape", index, cpu("Shape", ids))
    return worker.node("GatherV2", lookup(distinct).output(), index, 0, fresh=True)
