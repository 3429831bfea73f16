"""The cheapest way to divide some nodes between two hosts, as a minimum cut."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import networkx as nx

HOME, SERVER = -1, -2  # the two hosts, among nodes that are numbered from 0


class Net(NamedTuple):
    """Its cost is paid once, unless all its members are on one host."""

    members: frozenset[int]
    cost: int


class Cut(NamedTuple):
    moved: frozenset[int]  # to the server: the fewest nodes that give the least cost
    saving: int  # against leaving every node at home


def cheapest(nets: Sequence[Net]) -> Cut:
    return _solve(tuple(net for net in nets if len(net.members) > 1))


@functools.lru_cache(256)  # a model's tables are used in a few ways only
def _solve(nets: tuple[Net, ...]) -> Cut:
    network: nx.DiGraph[object] = nx.DiGraph()
    network.add_nodes_from((HOME, SERVER))
    for index, (members, cost) in enumerate(nets):
        # Lawler's construction. An edge with no capacity cannot be cut.
        entry, way_out = (index, "in"), (index, "out")
        network.add_edge(entry, way_out, capacity=cost)
        network.add_edges_from((member, entry) for member in members)
        network.add_edges_from((way_out, member) for member in members)
    least, (_, server_side) = nx.minimum_cut(
        network, HOME, SERVER, flow_func=nx.flow.boykov_kolmogorov
    )
    at_home = sum(cost for members, cost in nets if SERVER in members)
    moved = frozenset(each for each in server_side if isinstance(each, int) and each >= 0)
    return Cut(moved, at_home - least)
