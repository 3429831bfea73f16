"""Where TensorFlow will run each node."""

import functools
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import combinations

from graphopt.graph import ops
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph, analysis
from graphopt.graph.node import Node

_METADATA_OPS = frozenset({"Shape", "Size", "Rank"})
_ANY = Device()


class Placement:
    """`placement[node]` is the request that the node's colocation group really follows.

    It may leave fields open, as the graph does. Giving it to a new node puts that node alongside.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._requests = _requests(graph)
        self.groups = _colocation_groups(graph, self._requests)  # those of two nodes or more
        self._group_of = {node: group for group in self.groups for node in group}
        for group in self.groups:
            self._requests.update(dict.fromkeys(group, self._group_request(group)))
        self._named = sorted({d.host for d in set(self._requests.values()) if d.job}, key=str)
        self.client = self._find_client()  # the task that runs the step, and takes open requests
        self._resolve = functools.cache(self._resolve_host)
        self._follow_neighbours()

    def __getitem__(self, node: Node) -> Device:
        return self._requests[node]

    def host(self, node: Node) -> Device:
        """The task, in one spelling for all its nodes."""
        return self._resolve(self._requests[node])

    def device(self, node: Node) -> Device:
        """The task and the device on it. An open device type stays open."""
        request = self._requests[node]
        number = None if request.type is None else request.number or 0
        return Device(*self._resolve(request)[:3], request.type, number)

    def group(self, node: Node) -> list[Node]:
        return self._group_of.get(node, [node])

    def servers(self) -> list[Device]:
        """The tasks other than the client that hold variables, and their named peers."""
        jobs = {self.host(node).job for node in self._requests if node.op in ops.VARIABLES}
        hosts = {self._resolve(host) for host in self._named if host.job in jobs} - {self.client}
        return sorted(hosts, key=lambda host: (host.job, host.replica or 0, host.task))

    def _group_request(self, group: list[Node]) -> Device:
        def precedence(node: Node) -> int:
            # Importing gives a tied node its leader's device, and a handle's user goes to it.
            if any(tie is not node for tie in node.ties):
                return 2
            return bool(node.handles())

        wishes = dict.fromkeys(map(self._requests.__getitem__, group))
        if not all(one.agrees_with(other) for one, other in combinations(wishes, 2)):
            wishes = dict.fromkeys(self._requests[node] for node in sorted(group, key=precedence))
        request = _ANY
        for wish in wishes:
            if request.agrees_with(wish):
                request = request.filled_from(wish)
        return request

    def _find_client(self) -> Device:
        if self._graph.client is not None:
            return self._graph.client
        if self._graph.closed and not any(host.job != "ps" for host in self._named):
            return _ANY  # whichever worker calls the function
        storage = {self._requests[n].job for n in self._graph if n.op in ops.VARIABLES}
        counts = Counter(d.host for d in self._requests.values() if d.job not in (None, "ps"))
        ranked = [host for host, _ in counts.most_common()]
        host = next((h for h in ranked if h.job not in storage), ranked[0] if ranked else _ANY)
        if host.job is None:
            return Device("worker", None, 0) if self._named else _ANY
        peers = [h for h in ranked if h.job == host.job and h.task is not None]
        host = peers[0] if peers else host
        return Device(host.job, host.replica or None, host.task or 0)

    def _resolve_host(self, request: Device) -> Device:
        host = request.host._replace(replica=request.replica or None)
        is_client = host.agrees_with(self.client) if self.client.job else host.job == "localhost"
        if host == _ANY or is_client:
            return self.client
        job = host.job or next((h.job for h in self._named if h.task == host.task), None)
        return Device(job, host.replica, host.task or 0)

    def _follow_neighbours(self) -> None:
        """The placer's heuristics for nodes whose request leaves it a choice."""
        graph = self._graph
        free = [n for n, d in self._requests.items() if d.task is None or d.type is None]
        free = [node for node in free if node not in self._group_of]
        for node in free:
            if follows_input(graph, node):
                self._join(node, node.inputs[0].node)
        for node in free:
            if not node.inputs and len(node.dtypes) == 1 and node.op not in ops.PLACEHOLDERS:
                users = graph.users(node)
                if len({self.device(user) for user in users}) == 1:
                    self._join(node, users[0])

    def _join(self, node: Node, neighbour: Node) -> None:
        own, theirs = self._requests[node], self._requests[neighbour]
        if own != theirs and own.agrees_with(theirs) and own.agrees_with(self.device(neighbour)):
            self._requests[node] = own.filled_from(theirs)


def follows_input(graph: Graph, node: Node) -> bool:
    """Whether the placer puts it beside its input, if its request allows."""
    is_bare = node.op == "Identity" and not node.proto.device and not node.controls
    return node.op in _METADATA_OPS or (is_bare and graph.dag.out_degree(node) == 1)


def is_generator(node: Node) -> bool:
    """The placer leaves these for last, and puts each beside its users if they share a device."""
    has_no_sources = not node.inputs and not node.controls
    return has_no_sources and len(node.dtypes) == 1 and not node.output().is_ref


def _requests(graph: Graph) -> dict[Node, Device]:
    """Importing a graph gives a tied node the device of its first leader that has one."""
    requests = {node: Device.parse(node.proto.device) for node in graph}
    for node in () if graph.closed else graph:
        for tie in node.ties:
            if tie is not node and (wish := requests[tie]) != _ANY:
                requests[node] = wish
                break
    return requests


@dataclass(eq=False, slots=True)
class _Group:
    host: Device
    members: list[Node]


def _colocation_groups(graph: Graph, requests: dict[Node, Device]) -> list[list[Node]]:
    """A handle overrules its user's request. Soft placement drops a tie between two hosts."""
    group_of: dict[Node, _Group] = {}

    def join(leader: Node, node: Node, overrules: bool) -> None:
        theirs = group_of.get(leader) or _Group(requests[leader].host, [leader])
        own = group_of.get(node)
        if own is theirs or leader is node:
            return
        own = own or _Group(requests[node].host, [node])
        if theirs.host.agrees_with(own.host):
            host = theirs.host.filled_from(own.host)
        elif overrules:
            host = theirs.host
        else:
            return
        kept, merged = (own, theirs) if len(own.members) > len(theirs.members) else (theirs, own)
        kept.host = host
        kept.members += merged.members
        for member in (leader, node, *merged.members):
            group_of[member] = kept

    stores = [node for node in graph if node.has_handles]
    takers = {user for store in stores for user in graph.dag.successors(store)}
    for node in graph:
        if node in takers and node.op not in _MULTI_DEVICE:  # the ops inside go to the handles
            for tensor in node.handles():
                join(tensor.node, node, overrules=True)
    for node in graph:
        for tie in node.ties:
            join(tie, node, overrules=False)
    groups: defaultdict[_Group, list[Node]] = defaultdict(list)
    for node in filter(group_of.__contains__, graph):
        groups[group_of[node]].append(node)
    return list(groups.values())


_MULTI_DEVICE = ops.FUNCTIONAL | {"TPUPartitionedCall"}

placement = analysis(Placement)
