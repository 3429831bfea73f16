"""Work on a whole variable goes to the variable's task, where that costs the task less than
sending the variable and receiving the result: penalties, norms, decay, averages, clipping."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from graphopt.analysis.costs import TRANSFER_US, transfer_us
from graphopt.analysis.cut import AWAY, HOME, Net, cheapest
from graphopt.analysis.effects import step_nodes
from graphopt.analysis.lookups import picks, table_filled_by
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import shapes, static
from graphopt.analysis.traffic import crossings
from graphopt.graph import kernels, ops
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.graph.order import is_back_edge, topological
from graphopt.pass_report import PassReport
from graphopt.passes.push_down.bad_ids import BadIds
from graphopt.passes.push_down.regions import (
    LARGE_BYTES,
    MOST_NEIGHBOURS,
    Regions,
    spreads,
    streaming_us,
)
from graphopt.passes.push_down.rows import Builders
from graphopt.rewrite.builder import Builder

_PACKED_US = 5.0  # for one more tensor or signal in a message
_OWN_SUM_US = 30.0  # for a gradient that is summed by id apart from the other tables'


@dataclass(eq=False)
class _Move:
    seed: Tensor
    home: Device
    anchor: Node  # on the server
    nodes: list[Node]
    saving_us: float  # of the step, in which the work takes as long on either host


def work_beside_variables(graph: Graph, report: PassReport) -> None:
    regions, moves = Regions(graph), list[_Move]()
    weighed: defaultdict[Device, set[Node]] = defaultdict(set)
    for seed, home, anchor in list(_seeds(graph)):
        server = regions.host(anchor)
        if not weighed[server].isdisjoint([seed.node, *regions.consumers(seed)]):
            continue
        if not (core := regions.core(seed, home)):
            continue
        weighed[server].update(core)
        nodes = [*core, *regions.fringe(core, home)]
        cut = cheapest(list(_nets(graph, regions, nodes, home, server)))
        moved = [node for index, node in enumerate(nodes) if index in cut.moved]
        if any(node in core for node in moved):
            regions.moved.update(dict.fromkeys(moved, server))
            wire_us = cut.saving / 1000 + sum(map(regions.work_us, moved))
            moves.append(_Move(seed, home, anchor, moved, wire_us))
    if not moves:
        return
    added = _hops(graph, regions.host) - _hops(graph, placement(graph).host)
    if sum(move.saving_us for move in moves) < added * TRANSFER_US:
        for move in moves:
            report.skip(move.seed.name, "working beside it saves less than its round trip costs")
        return
    _apply(graph, regions, moves, report)


def _seeds(graph: Graph) -> Iterator[tuple[Tensor, Device, Node]]:
    """The tensors of a variable's size that come from its task or go there, each with the other
    host and a node on that task."""
    where, known = placement(graph), shapes(graph)
    if not (servers := set(where.servers())):
        return
    stored = {
        (where.host(node), static(known.stored(node.output())))
        for node in graph
        if node.op in ops.VARIABLES
    }
    looked_up = {
        (where.host(node), known.stored(node.inputs[0]))
        for node in step_nodes(graph)
        if picks(node.op)
    }
    for crossing in crossings(graph):
        tensor, users = crossing.tensor, crossing.users
        leaves = crossing.source in servers
        if crossing.is_control or leaves == (crossing.destination in servers):
            continue
        server, home = crossing.source, crossing.destination
        if not leaves:
            server, home = home, server
        is_small = known.estimated_bytes(tensor) < LARGE_BYTES
        if known.size(tensor) is None or (is_small and (server, known.of(tensor)) not in looked_up):
            continue
        if picks(tensor.node.op) or any(spreads(user.op) for user in users):
            continue  # a batch's rows, whose repeats fuse_and_shard drops
        is_table = leaves and any(picks(user.op) and user.inputs[0] == tensor for user in users)
        if is_table or (server, known.of(tensor)) in stored:
            yield tensor, home, tensor.node if leaves else users[0]


def _nets(
    graph: Graph, regions: Regions, nodes: list[Node], home: Device, server: Device
) -> Iterator[Net]:
    """What the server pays, in nanoseconds: for each node that it runs, and each transfer."""
    numbers, sides = {node: n for n, node in enumerate(nodes)}, {home: HOME, server: AWAY}

    def members(some: list[Node]) -> frozenset[int]:
        places = (numbers.get(node, sides.get(regions.host(node))) for node in some)
        return frozenset(place for place in places if place is not None)

    def net(among: frozenset[int], cost_us: float) -> Net:
        return Net(among, round(1000 * cost_us))

    tensors: list[Tensor] = []
    for node, number in numbers.items():
        yield net(frozenset({HOME, number}), regions.work_us(node))
        if spreads(node.op) and table_filled_by(graph, node, server):
            # fuse_and_shard sends each distinct row once, along the route of its lookup.
            rows = max(map(regions.size_bytes, node.inputs))
            yield net(
                frozenset({HOME, number}), _wire_us(min(rows, regions.size_bytes(node.output())))
            )
            yield net(frozenset({AWAY, number}), _OWN_SUM_US)
            tensors += node.outputs
        else:
            tensors += (*node.inputs, *node.outputs)
    for tensor in dict.fromkeys(tensors):
        size = regions.size_bytes(tensor)
        if size < LARGE_BYTES and graph.dag.out_degree(tensor.node) > MOST_NEIGHBOURS:
            continue  # such as a learning rate: one transfer serves all the variables
        cost_us = _PACKED_US + _wire_us(size)
        source, users = members([tensor.node]), members(regions.consumers(tensor))
        if tensor.node in graph.fetches:
            users |= {HOME}
        if source:
            yield net(source | users, cost_us)
        else:  # a third host sends it to each side that uses it
            yield from (net(users | {side}, cost_us) for side in (HOME, AWAY))
        if regions.is_live(tensor):
            yield net(users - {AWAY} | {HOME}, streaming_us(size))
    step = step_nodes(graph)
    for awaited in dict.fromkeys(each for node in nodes for each in (node, *node.controls)):
        if graph.dag.out_degree(awaited) <= MOST_NEIGHBOURS:
            waiters = [u for u in graph.users(awaited) if u in step and awaited in u.controls]
            yield net(members([awaited, *waiters]), _PACKED_US)


def _wire_us(size_bytes: int) -> float:
    return transfer_us(size_bytes) - TRANSFER_US


def _hops(graph: Graph, host: Callable[[Node], Device]) -> int:
    """The most transfers that follow one another in a step."""
    step, hosts, hops = step_nodes(graph), dict[Node, Device](), dict[Node, int]()
    for node in topological(graph):
        if node in step:
            here = hosts[node] = host(node)
            # A constant is copied to where it is used.
            sources = (s for s in node.sources() if not is_back_edge(s, node))
            sources = (s for s in sources if s.op != "Const" or s.controls)
            hops[node] = max([hops[s] + (hosts[s] != here) for s in sources], default=0)
    return max(hops.values())


def _apply(graph: Graph, regions: Regions, moves: list[_Move], report: PassReport) -> None:
    builders, bad_ids = Builders(graph), BadIds(graph)
    guarded = {node for move in moves for node in move.nodes if bad_ids.need_guard(node)}
    _copy_live_inputs(graph, regions, moves, builders)
    replacements: dict[Node, Node] = {}
    for move in moves:
        for node in move.nodes:
            server = builders.beside(move.anchor, in_frame_of=node)
            if node in guarded and picks(node.op):
                replacements[node] = _guarded_gather(node, server, bad_ids)
                continue
            if node in guarded:
                bad_ids.segment_sum(node)
            can_run = server.device.type != "GPU" or kernels.runs_on(node, "GPU")
            graph.move(node, server.device if can_run else server.device.cpu)
        report.rewrote("work beside its variable", move.seed.name, f"{len(move.nodes)} ops")
    graph.replace(replacements)
    # What an earlier step could not do for a table is done now.
    sent_still = {crossing.name for crossing in crossings(graph)}
    kept_home = {tensor.name for node in regions.moved for tensor in node.inputs} - sent_still
    report.skipped[:] = [skip for skip in report.skipped if skip.subject not in kept_home]


def _copy_live_inputs(
    graph: Graph, regions: Regions, moves: list[_Move], builders: Builders
) -> None:
    """Sending a ref variable's value made one copy, which all its users on that host saw. The ref
    itself was sent for each user, once that user's control inputs had run."""
    where = placement(graph)
    sent = dict.fromkeys(
        (tensor, move.home)
        for move in moves
        for node in move.nodes
        for tensor in node.inputs
        if regions.is_live(tensor)
    )
    copies = [
        (tensor, user, builders.beside(tensor.node))
        for tensor, home in sent
        for user in graph.consumers(tensor)
        if where.host(user) == home
    ]
    for tensor, user, build in copies:
        copy = build("Snapshot", tensor, after=user.controls if tensor.is_ref else ())
        graph.substitute(user, {tensor: copy})


def _guarded_gather(old: Node, server: Builder, bad_ids: BadIds) -> Node:
    table, _, *axis = old.inputs
    shape = server("Shape", table)
    return bad_ids.gather(
        old, shape, lambda good: server.copy(old, [table, good, *axis], old.controls), server
    )
