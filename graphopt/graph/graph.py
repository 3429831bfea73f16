"""A TensorFlow graph on networkx, with the edits that keep it valid."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import networkx as nx
from tensorflow.core.framework.graph_pb2 import GraphDef

from graphopt.errors import GraphError
from graphopt.graph import opaque
from graphopt.graph.devices import Device
from graphopt.graph.library import Library
from graphopt.graph.node import Arg, Node, Tensor
from graphopt.graph.protos import TIE, copy_of
from graphopt.graph.streams import streams_in
from graphopt.pass_report import Piece


@dataclass
class NewVariable:
    """A variable that a pass made, with what a MetaGraph's collections need to list it."""

    handle: Node
    initializer: Node
    snapshot: Node
    like: str  # the replaced variable whose collections it joins
    rows: range | None = None  # its rows, if it is a slice of a table that checkpoints hold
    total_rows: int = 0


class Graph:
    """Nodes, an edge wherever one waits for another, and the names that callers rely on.

    Iteration is always in the order of insertion, so every result is reproducible.
    """

    def __init__(
        self, graph_def: Any, closed: bool = False, library: Library | None = None
    ) -> None:
        self.name = "graph"  # or that of its function
        self.closed = closed  # a function's body: nothing inside it can be fetched or fed
        # For a body that a session may run in part: the outer roots that need each of its fetches.
        self.wanted_by: dict[str, frozenset[Node]] = {}
        # And the caller's side effects that come before each of its arguments.
        self.given_after: dict[str, frozenset[Hashable]] = {}
        self.client: Device | None = None  # the task that runs it, where the caller knows that
        self.portable = False  # any worker may run it, outside a session, so it names none
        self.gpus: int | None = None  # on each worker, where that is known
        # Shared with the graphs of its functions, so it may hold more than this graph calls.
        if library is None:
            library = Library(graph_def.library.function, graph_def.versions.producer)
        self.library = library
        self.fetches: dict[Node, None] = {}  # the step, which is what the passes speed up
        self.roots: dict[Node, None] = {}  # all that may be run by name, the fetches included
        self.snapshots: set[Node] = set()  # roots that only their variable's own entry names
        self.feeds: dict[Tensor, None] = {}
        self.pinned: dict[Node, None] = {}  # all whose names must stay, roots and feeds included
        self.layouts: dict[str, list[Piece]] = {}  # where replaced variables went
        self.new_variables: list[NewVariable] = []
        self.streams_per_gpu = streams_in(graph_def)
        self.version = 0
        self.facts: dict[object, Any] = {}  # the analyses' caches

        self.shell = GraphDef()  # everything but the nodes
        self.shell.CopyFrom(graph_def)
        self._nodes: dict[str, Node] = {}
        self._followers: defaultdict[Node, dict[Node, None]] = defaultdict(dict)
        self._name_counts: Counter[str] = Counter()
        self._past_names: set[str] = set()
        self.dag: nx.DiGraph[Node] = nx.DiGraph()
        self._load(list(self.shell.node))
        del self.shell.node[:]

    @property
    def runs_whole(self) -> bool:
        return self.closed and not self.wanted_by

    def _load(self, protos: list[Any]) -> None:
        functions = {f.signature.name: f.signature for f in self.shell.library.function}
        unknown = opaque.output_types(self.shell)
        for proto in protos:
            node = Node(proto)
            if self._nodes.setdefault(node.name, node) is not node:
                raise GraphError(f"two nodes are named {node.name!r}")
            if node.op in functions:
                node.resolve_dtypes(Arg.all_of(functions[node.op].output_arg))
            elif node.name in unknown:
                node.assume_dtypes(unknown[node.name])
        for node in self:
            try:
                self._resolve(node)
            except GraphError as error:
                raise GraphError(f"node {node.name!r} is broken: {error}") from None
        self.dag.add_nodes_from(self)
        self.dag.add_edges_from((source, node) for node in self for source in node.sources())

    def _resolve(self, node: Node) -> None:
        names = list(node.proto.input)
        node.inputs = tuple([self.tensor(name) for name in names if name[:1] != "^"])
        if len(names) > len(node.inputs):
            node.controls = tuple(self.node(name[1:]) for name in names if name[:1] == "^")
        if "_class" in node.proto.attr:
            marks = [mark for mark in node.proto.attr["_class"].list.s if mark.startswith(TIE)]
            node.ties = tuple(self.node(m[len(TIE) :].decode(errors="replace")) for m in marks)
            for leader in node.ties:
                self._followers[leader][node] = None

    def to_graph_def(self) -> Any:
        graph_def = copy_of(self.shell)
        graph_def.node.extend([self.node_def(node) for node in self])
        return graph_def

    def node_def(self, node: Node) -> Any:
        """The node's NodeDef, brought up to date."""
        proto = node.proto
        if node.edited:
            proto.name = node.name
            proto.input[:] = [t.name if t.port else t.node.name for t in node.inputs]
            proto.input.extend(f"^{control.name}" for control in node.controls)
            if node.ties:
                proto.attr["_class"].list.s[:] = [TIE + tie.name.encode() for tie in node.ties]
            elif "_class" in proto.attr:
                del proto.attr["_class"]
            node.edited = False
        return proto

    # Reading

    def __iter__(self) -> Iterator[Node]:
        return iter(self._nodes.values())

    def __len__(self) -> int:
        return len(self._nodes)

    def __contains__(self, node: Node) -> bool:
        return self._nodes.get(node.name) is node

    def find(self, name: str) -> Node | None:
        return self._nodes.get(name)

    def node(self, name: str) -> Node:
        try:
            return self._nodes[name]
        except KeyError:
            raise GraphError(f"the graph has no node named {name!r}") from None

    def tensor(self, name: str) -> Tensor:
        """The tensor "node:port", or "node" for port 0."""
        node_name, _, port = name.partition(":")
        node = self.node(node_name)
        number = int(port) if port.isdecimal() else -1 if port else 0
        if not 0 <= number < len(node.dtypes):
            raise GraphError(f"node {node_name!r} has no output {port or '0'}")
        return Tensor(node, number)

    def users(self, node: Node) -> list[Node]:
        """The nodes that wait for it, by data or control."""
        return list(self.dag.successors(node))

    def consumers(self, tensor: Tensor) -> list[Node]:
        return [user for user in self.dag.successors(tensor.node) if tensor in user.inputs]

    def followers(self, node: Node) -> list[Node]:
        """The nodes that name it in their `_class`."""
        return [other for other in self._followers.get(node, ()) if other is not node]

    # Declaring how the graph is used

    def declare(
        self, fetches: Iterable[str] = (), feeds: Iterable[str] = (), keep: Iterable[str] = ()
    ) -> None:
        for name in fetches:
            node = self.tensor(name).node if ":" in name else self.node(name)
            self.fetches[node] = self.roots[node] = self.pinned[node] = None
        for name in keep:
            node = self.node(name.partition(":")[0])
            self.roots[node] = self.pinned[node] = None
        for name in feeds:
            tensor = self.tensor(name)
            self.feeds[tensor] = self.pinned[tensor.node] = None
        self.version += 1

    def is_fed(self, node: Node) -> bool:
        return node in self.pinned and any(tensor in self.feeds for tensor in node.outputs)

    # Editing

    def supply(self, node_defs: Iterable[Any]) -> None:
        """Copies the functions that these nodes need from `library` into the graph itself."""
        own = self.shell.library.function
        known = {function.signature.name for function in own}
        for function in self.library.used_by(node_defs):
            if function.signature.name not in known:
                own.append(function)

    def fresh_name(self, stem: str) -> str:
        """A name that no node has or had, so that a stale name fails instead of misleading."""
        name = stem
        while name in self._nodes or name in self._past_names:
            self._name_counts[stem] += 1
            name = f"{stem}_{self._name_counts[stem]}"
        return name

    def fresh_scope(self, stem: str) -> str:
        """A prefix for the nodes of one rewrite."""
        scope = self.fresh_name(stem)
        self._past_names.add(scope)
        return scope

    def add(self, proto: Any, inputs: Iterable[Tensor] = (), controls: Iterable[Node] = ()) -> Node:
        """Adds the NodeDef under a fresh name. Its own inputs and `_class` are ignored."""
        proto.name = self.fresh_name(proto.name)
        node = self._nodes[proto.name] = Node(proto)
        self.dag.add_node(node)
        self.rewire(node, inputs, controls)
        return node

    def rewire(
        self,
        node: Node,
        inputs: Iterable[Tensor] | None = None,
        controls: Iterable[Node] | None = None,
    ) -> None:
        new_inputs = node.inputs if inputs is None else tuple(inputs)
        new_controls = node.controls if controls is None else tuple(dict.fromkeys(controls))
        after = dict.fromkeys([*(tensor.node for tensor in new_inputs), *new_controls])
        before = set(node.sources())
        gained = [source for source in after if source not in before]
        if gone := [source for source in gained if source not in self]:
            raise ValueError(f"{node} cannot wait for {gone[0]}, which is not in the graph")
        for source in before.difference(after):
            self.dag.remove_edge(source, node)
        for source in gained:
            self.dag.add_edge(source, node)
        node.inputs, node.controls, node.edited = new_inputs, new_controls, True
        self.version += 1

    def substitute(self, user: Node, changes: Mapping[Any, Any]) -> None:
        """Swaps one node's inputs (tensor for tensor) and control inputs (node for node)."""
        inputs = [changes.get(tensor, tensor) for tensor in user.inputs]
        self.rewire(user, inputs, [changes.get(control, control) for control in user.controls])

    def redirect(
        self, tensors: Mapping[Tensor, Tensor], controls: Mapping[Node, Iterable[Node]] = {}
    ) -> None:
        """Makes every user of each key use its value. Each user is rewired once."""
        olds = dict.fromkeys([*(tensor.node for tensor in tensors), *controls])
        for user in dict.fromkeys(user for old in olds for user in self.dag.successors(old)):
            self.rewire(
                user,
                [tensors.get(tensor, tensor) for tensor in user.inputs],
                [new for control in user.controls for new in controls.get(control, (control,))],
            )

    def replace(self, replacements: Mapping[Node, Node]) -> None:
        """Each new node takes over the old one's users, name and role; the old one is removed."""
        self.redirect(
            {t: new.output(t.port) for old, new in replacements.items() for t in old.outputs},
            {old: [new] for old, new in replacements.items()},
        )
        for old, new in replacements.items():
            if old in self.pinned:
                for role in (self.fetches, self.roots, self.pinned):
                    if old in role:
                        role[new] = role.pop(old)
                for tensor in old.outputs:
                    if tensor in self.feeds:
                        self.feeds[new.output(tensor.port)] = self.feeds.pop(tensor)
            self.remove(old)
            self._set_name(new, old.name)

    def remove(self, node: Node) -> None:
        if node in self.pinned or self.dag.out_degree(node):
            raise ValueError(f"{node} is still in use")
        self.release_followers(node)
        self.tie(node, ())
        self.dag.remove_node(node)
        del self._nodes[node.name]
        self._past_names.add(node.name)
        self.version += 1

    def rename(self, node: Node, stem: str) -> None:
        if node in self.pinned:
            raise ValueError(f"{node} must keep its name")
        self._set_name(node, self.fresh_name(stem))

    def _set_name(self, node: Node, name: str) -> None:
        del self._nodes[node.name]
        self._past_names.add(node.name)
        self._nodes[name] = node
        node.name = name
        for affected in (node, *self.dag.successors(node), *self.followers(node)):
            affected.edited = True
        self.version += 1

    def set_device(self, node: Node, device: Device | str) -> None:
        """Changes its request alone. Its ties and the handles it takes still come first."""
        node.proto.device = str(device)
        self.version += 1

    def move(self, node: Node, device: Device | str) -> None:
        """Takes the node out of its colocation group and puts it on `device`."""
        self.release_followers(node)
        self.tie(node, ())
        self.set_device(node, device)

    def tie(self, node: Node, leaders: Iterable[Node]) -> None:
        for leader in node.ties:
            self._followers[leader].pop(node, None)
        node.ties, node.edited = tuple(dict.fromkeys(leaders)), True
        for leader in node.ties:
            self._followers[leader][node] = None
        self.version += 1

    def release_followers(self, node: Node) -> None:
        """Keeps the nodes colocated with it where they are, and together, without it."""
        followers = self.followers(node)
        if not followers:
            return
        heirs = [tie for tie in node.ties if tie is not node]
        heirs += [tensor.node for tensor in node.handles()]
        # A device that names its task holds them together by itself.
        heirs = heirs or ([] if Device.parse(node.proto.device).task is not None else followers[:1])
        for follower in followers:
            others = [tie for tie in follower.ties if tie is not node]
            self.tie(follower, [tie for tie in (*others, *heirs) if tie is not follower])
            follower.proto.device = node.proto.device or follower.proto.device


def analysis[T](compute: Callable[[Graph], T]) -> Callable[[Graph], T]:
    """Caches a function of a graph until the next edit.

    A pass may keep a result while it edits: it goes on describing the graph as it was.
    """

    @functools.wraps(compute, updated=())
    def cached(graph: Graph) -> T:
        version, result = graph.facts.get(compute, (None, None))
        if version != graph.version:
            result = compute(graph)
            graph.facts[compute] = (graph.version, result)
        return cast(T, result)

    return cached
