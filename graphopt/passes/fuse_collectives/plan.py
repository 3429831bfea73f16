"""Which collectives travel together, and in what order.

Each worker decides alone, and a trace with static shapes lacks edges that another has: a `Shape`
becomes a constant. So the plan follows the flow of values and the sizes of variables, never the
static shape of a tensor.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import batched, groupby

import tensorflow as tf

from graphopt.analysis.collectives import (
    GROUP_KEY,
    GROUP_SIZE,
    INSTANCE_KEY,
    AllReduce,
    Collective,
    Other,
    SparseAllReduce,
)
from graphopt.analysis.shapes import constant, shapes
from graphopt.graph import ops
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.graph.order import topological
from graphopt.passes.fuse_collectives import Settings

# The places, in a replica's chain, of the collectives that it joins. Sparse ones come first.
type Message = tuple[int, ...]
type Places = int  # a set of them, as bits

_SHAPE_ONLY = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
_OPTIONS = ("communication_hint", "timeout_seconds", "is_stateless")
_REDUCE_OPTIONS = ("T", "final_op", "max_subdivs_per_device")


def kind_of(graph: Graph, collective: Collective) -> Hashable:
    """Equal for collectives that may be joined, and None for one that never is."""
    node = collective.first
    if isinstance(collective, Other) or (channel := _channel(graph, node)) is None:
        return None
    names = _REDUCE_OPTIONS if isinstance(collective, AllReduce) else ()
    return node.op, *channel, *(node.attr(name).SerializeToString() for name in names)


def _channel(graph: Graph, node: Node) -> tuple[int, int, *tuple[bytes, ...]] | None:
    """Its group's size and key, and the user's options."""
    size, key = (constant(graph, node.inputs[port]) for port in (GROUP_SIZE, GROUP_KEY))
    if size is None or key is None or size.ndim or key.ndim:
        return None
    return int(size), int(key), *(node.attr(name).SerializeToString() for name in _OPTIONS)


class Planner:
    """Plans for the local replicas of one group, whose chains have the same kinds."""

    def __init__(
        self, graph: Graph, replicas: Sequence[Sequence[Collective]], settings: Settings
    ) -> None:
        self._graph, self._replicas, self._settings = graph, replicas, settings
        self._kinds = [kind_of(graph, collective) for collective in replicas[0]]
        self._is_sparse = [isinstance(collective, SparseAllReduce) for collective in replicas[0]]
        self._place = {
            node: place
            for chain in replicas
            for place, collective in enumerate(chain)
            for node in collective.nodes
        }

    def messages(self) -> list[Message]:
        """Every place once, in the order to run them."""
        by_value, by_any = self._awaited(shapes_too=False), self._awaited(shapes_too=True)
        updated = self._updated_variables()
        messages: list[Message] = []
        for uses, run in groupby(range(len(self._kinds)), self._key_uses):
            places = list(run)
            joined: list[Message] = []
            if uses:
                levels = self._levels(places, by_value)
                if not _is_runnable(levels, by_any):
                    levels = self._levels(places, by_any)
                joined = [each for level in levels for each in self._join(level, updated)]
            gains = any(len(message) > 1 or self.exchanged(message) for message in joined)
            messages += joined if gains else [(place,) for place in places]
        return messages

    def exchanged(self, message: Message) -> list[int]:
        """Its sparse gradients, if they are enough for an exchange."""
        tables = [p for p in message if self._is_sparse[p] and self._kinds[p] is not None]
        return tables if len(tables) >= self._settings.min_tables else []

    def _key_uses(self, place: int) -> int:
        """0 for a collective that stays where it is.

        All calls of one tf.function in a trace have the same instance keys, and a key must keep
        its shape. So such a call's collectives are joined among themselves, alike in each call.
        """
        if self._kinds[place] is None:
            return 0
        return len(self._graph.consumers(self._replicas[0][place].first.inputs[INSTANCE_KEY]))

    def _awaited(self, shapes_too: bool) -> list[Places]:
        """For each place, the nearest earlier ones that it needs, apart from the token's order."""
        awaited = [0] * len(self._kinds)
        after: dict[Node, Places] = {}
        for node in topological(self._graph):
            sources = [tensor.node for tensor in node.inputs]
            if node.op in _SHAPE_ONLY and not shapes_too:
                sources = []
            place = self._place.get(node)
            sources += [c for c in node.controls if place is None or c not in self._place]
            after[node] = _union(after[source] for source in sources)
            if place is not None:
                awaited[place] |= after[node] & ~(1 << place)
                after[node] = 1 << place
        return awaited

    def _levels(self, places: list[int], awaited: list[Places]) -> list[list[int]]:
        """Independent sets, first to last, with each collective as late as it can be.

        A count that is constant in one trace is thus level with the sum that it divides.
        """
        runs: list[list[int]] = []  # sparse gradients that were reduced together stay together
        for place in places:
            follows = runs and self._is_sparse[place] and self._is_sparse[place - 1]
            if follows and not awaited[place] >> runs[-1][0]:
                runs[-1].append(place)
            else:
                runs.append([place])
        heights: defaultdict[int, int] = defaultdict(int)
        levels: defaultdict[int, list[int]] = defaultdict(list)
        for run in reversed(runs):
            height = max(heights[place] for place in run)
            levels[height] += run
            for earlier in _places(_union(awaited[place] for place in run)):
                heights[earlier] = max(heights[earlier], height + 1)
        return [sorted(levels[height]) for height in sorted(levels, reverse=True)]

    def _join(self, level: list[int], updated: list[dict[Node, Places]]) -> list[Message]:
        """A level's messages. Buckets go first, since each can leave as soon as it is full."""
        settings, whole = self._settings, _union(1 << place for place in level)
        alike: defaultdict[Hashable, list[int]] = defaultdict(list)
        for place in level:
            alike[self._kinds[place]].append(place)
        buckets: list[int] = []
        shared: dict[Message, float] = {}  # with the bytes of the variables that each is for
        exchanges: list[Message] = []
        for places in alike.values():
            if self._is_sparse[places[0]]:
                for tables in batched(places, settings.max_tables, strict=False):
                    exchanges += [tables] if self.exchanged(tables) else zip(tables)
                continue
            # A weight, unlike a moving average, also feeds the reductions beside its own.
            weights = {
                place: [v for v, fed in updated[place].items() if fed & whole & ~(1 << place)]
                for place in places
            }
            alone = [place for place in places if weights[place]]
            if alone and self._bytes_of(weights[alone[-1]]) <= settings.max_bucket_bytes:
                alone.pop()
            buckets += alone
            if rest := sorted({*places} - {*alone}):
                variables = {v: None for p in rest for v in weights[p] or updated[p]}
                shared[tuple(rest)] = self._bytes_of(variables)
        for number, tables in enumerate(exchanges):
            for sums in [each for each in shared if self._can_ride(each, shared[each], tables)]:
                exchanges[number] += sums
                del shared[sums]
        return [*zip(sorted(buckets)), *shared, *exchanges]

    def _can_ride(self, sums: Message, size: float, tables: Message) -> bool:
        """Whether each replica should add these up itself, from the exchange's gather of sizes.

        That saves a collective, but moves all replicas' values, and through host memory.
        """
        reduce, gather = (self._replicas[0][each[0]].first for each in (sums, tables))
        channel = _channel(self._graph, reduce)
        return (
            bool(self.exchanged(tables))
            and channel is not None
            and channel == _channel(self._graph, gather)
            and size * channel[0] < self._settings.max_gathered_bytes
            and reduce.output().dtype == tf.float32
            and reduce.attr("final_op").s == b"Id"
            and Device.parse(reduce.proto.device).type == "CPU"
        )

    def _updated_variables(self) -> list[dict[Node, Places]]:
        """For each dense all-reduce, the variables that its result is written to, with the places
        that each one's value feeds."""
        order = topological(self._graph)
        made_from: dict[Node, Places] = {}
        feeds: defaultdict[Node, Places] = defaultdict(int)
        for node in order:
            place = self._place.get(node)
            own = _union(made_from[source] for source in _value_sources(node))
            made_from[node] = own if place is None else (not self._is_sparse[place]) << place
        for node in reversed(order):
            if node in self._place:
                feeds[node] |= 1 << self._place[node]
            for source in _value_sources(node):
                feeds[source] |= feeds[node]
        updated: list[dict[Node, Places]] = [{} for _ in self._kinds]
        for node in order:
            if ops.has_effect(node.op) and node not in self._place:
                for variable in (t.node for t in node.inputs if t.node.op == "VarHandleOp"):
                    for place in _places(made_from[node]):
                        updated[place][variable] = feeds[variable]
        return updated

    def _bytes_of(self, variables: Iterable[Node]) -> float:
        """On one replica."""
        total = 0
        for variable in variables:
            dims = shapes(self._graph).stored(variable.output()) or ()
            size = tf.as_dtype(variable.attr("dtype").type).size
            total += size * math.prod(dim or 1 for dim in dims)
        return total / len(self._replicas)


def _is_runnable(levels: list[list[int]], awaited: list[Places]) -> bool:
    pending = 0
    for level in reversed(levels):
        pending |= _union(1 << place for place in level)
        if any(awaited[place] & pending for place in level):
            return False
    return True


def _value_sources(node: Node) -> list[Node]:
    return [] if node.op in _SHAPE_ONLY else list(map(_maker, node.inputs))


def _maker(tensor: Tensor) -> Node:
    """A custom gradient passes an all-reduce's inputs and results through one IdentityN."""
    while tensor.node.op == "IdentityN":
        tensor = tensor.node.inputs[tensor.port]
    return tensor.node


def _union(sets: Iterable[Places]) -> Places:
    return functools.reduce(operator.or_, sets, 0)


def _places(bits: Places) -> Iterator[int]:
    while bits:
        yield (place := bits.bit_length() - 1)
        bits ^= 1 << place
