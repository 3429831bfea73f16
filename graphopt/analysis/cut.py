"""The cheapest way to divide some nodes between two places, as a minimum cut."""

from collections.abc import Sequence
from typing import NamedTuple

from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

HOME, AWAY = -1, -2  # the two places, among nodes that are numbered from 0
_UNCUTTABLE = (1 << 30) - 1  # scipy counts flows in 32 bits


class Net(NamedTuple):
    """Its cost is paid once, unless all its members are in one place."""

    members: frozenset[int]
    cost: int


class Cut(NamedTuple):
    moved: frozenset[int]  # away: the fewest nodes that give the least cost
    saving: int  # against leaving every node at home


def cheapest(nets: Sequence[Net]) -> Cut:
    nets = [net for net in nets if len(net.members) > 1 and not net.members >= {HOME, AWAY}]
    at_home = sum(cost for members, cost in nets if AWAY in members)
    if not at_home:
        return Cut(frozenset(), 0)
    unit = 1 + 2 * at_home // _UNCUTTABLE
    nodes = 1 + max(max(net.members) for net in nets)
    size = nodes + 2 * len(nets) + 2
    edges = []
    for index, (members, cost) in enumerate(nets):  # Lawler's construction
        inlet, outlet = nodes + 2 * index, nodes + 2 * index + 1
        edges.append((inlet, outlet, min(-(-cost // unit), _UNCUTTABLE)))
        for member in members:
            edges += [(member % size, inlet, _UNCUTTABLE), (outlet, member % size, _UNCUTTABLE)]
    starts, ends, capacities = zip(*edges, strict=True)
    network = csr_array((capacities, (starts, ends)), shape=(size, size), dtype="int32")
    spare = network - maximum_flow(network, AWAY % size, HOME % size).flow
    reached = breadth_first_order(spare > 0, AWAY % size, return_predecessors=False)
    moved = frozenset(reached[reached < nodes].tolist())
    away = moved | {AWAY}
    cost = sum(net.cost for net in nets if 0 < len(net.members & away) < len(net.members))
    return Cut(moved, at_home - cost)
