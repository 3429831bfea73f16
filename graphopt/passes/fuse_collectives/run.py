"""Plans each group's messages once, and builds them on each of its local replicas."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import astuple

from graphopt.analysis.collectives import (
    DATA,
    GROUP_KEY,
    INSTANCE_KEY,
    Collective,
    SparseAllReduce,
    chains,
    is_ordered,
)
from graphopt.analysis.shapes import Shapes, constant
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.pass_report import PassReport
from graphopt.passes.fuse_collectives import Settings
from graphopt.passes.fuse_collectives.exchange import exchange
from graphopt.passes.fuse_collectives.plan import Message, Planner, kind_of
from graphopt.passes.fuse_collectives.reductions import Sums, reduce_together
from graphopt.passes.fuse_collectives.repeats import format_of, needless_sums
from graphopt.passes.fuse_collectives.signature import Link, fingerprint
from graphopt.passes.fuse_collectives.stacks import spell_out_cuts
from graphopt.rewrite.cleanup import retire

type Chain = Sequence[Collective]


def run(graph: Graph, settings: Settings, report: PassReport) -> None:
    for group in _groups(graph):
        replicas = _groups(graph)[group]  # as the groups before it have left them
        first = replicas[0][0].first.name
        if not graph.runs_whole:
            report.skip(first, "a session may run only some of the collectives")
        elif len({tuple(kind_of(graph, each) for each in chain) for chain in replicas}) > 1:
            report.skip(first, "the replicas do not run the same collectives")
        else:
            _Fusion(graph, replicas, settings, report).run()
            graph.facts.pop(Shapes, None)  # the stock exchange hid the shapes of its results


def _groups(graph: Graph) -> dict[Hashable, list[Chain]]:
    """The chains of the local replicas, by the key of their group."""
    groups: defaultdict[Hashable, list[Chain]] = defaultdict(list)
    for chain in chains(graph).values():
        node = next(each.first for each in chain if is_ordered(each.first))
        groups[str(constant(graph, node.inputs[GROUP_KEY]))].append(chain)
    return groups


class _Fusion:
    def __init__(
        self, graph: Graph, replicas: list[Chain], settings: Settings, report: PassReport
    ) -> None:
        self._graph, self._replicas, self._report = graph, replicas, report
        planner = Planner(graph, replicas, settings)
        self._messages = planner.messages()
        # The first message that differs from stock's is the one to sign.
        numbered = list(enumerate(self._messages))
        changed = (n for n, each in numbered if each != (n,) or planner.exchanged(each))
        self._start = next(changed, len(numbered))
        self._formats = {
            message: [format_of(graph, self._sparse(p), settings.sum_repeats) for p in tables]
            for message in self._messages
            if (tables := planner.exchanged(message))
        }
        kinds = [kind_of(graph, each) for each in replicas[0]]
        self._fingerprint = fingerprint((astuple(settings), kinds, self._messages, self._formats))
        self._results: dict[Tensor, Tensor] = {}
        self._ends: dict[Node, list[Node]] = {}  # what to wait for in place of each replaced node

    def run(self) -> None:
        graph = self._graph
        self._tell()
        if self._start == len(self._messages):
            return
        needless: dict[Tensor, Tensor] = {}
        for message, formats in self._formats.items():
            for place, form in zip(message, formats, strict=False):
                for gradient in self._sparse(place) if form.is_summed else ():
                    needless |= needless_sums(graph, gradient)
        spell_out_cuts(graph, (each.rows for chain in self._replicas for each in _sparse(chain)))
        for chain in self._replicas:
            self._rebuild(chain)
        graph.redirect(needless)
        graph.redirect(self._results, self._ends)
        retire(graph, self._ends, [tensor.node for tensor in (*needless, *self._results)])
        # Later passes would infer the shapes in two branches a table again and again.
        graph.shell.library.ClearField("function")
        graph.supply(node.proto for node in graph)

    def _sparse(self, place: int) -> list[SparseAllReduce]:
        return _sparse([chain[place] for chain in self._replicas])

    def _rebuild(self, chain: Chain) -> None:
        graph, start = self._graph, self._start
        order = {node for each in chain for node in each.nodes}
        # The signed message takes the key of stock's, where a worker on another plan will meet it.
        key, own = (chain[p].first.inputs[INSTANCE_KEY] for p in (start, self._messages[start][0]))
        for node in dict.fromkeys(graph.consumers(key) + graph.consumers(own)):
            if node in order:  # a loop's body must hand its keys on as it got them
                graph.substitute(node, {key: own, own: key})
        previous = [chain[start - 1].nodes[-1]] if start else []
        for number, message in enumerate(self._messages[start:], start):
            members = [chain[place] for place in message]
            first = members[0].first
            waits = [c for each in members for c in _controls(each) if c not in order]
            stays = kind_of(graph, members[0]) is None  # no message passes it
            is_signed = not stays and first.inputs[INSTANCE_KEY] == key
            if len(message) == 1 and not is_signed and message not in self._formats:
                graph.rewire(first, controls=[*(first.controls if stays else waits), *previous])
                previous = [members[0].nodes[-1]]
                continue
            link = Link.beside(graph, first)
            previous = [self._send(link, message, members, [*waits, *previous], number == start)]
            self._ends |= {node: previous for each in members for node in each.nodes}

    def _send(
        self, link: Link, message: Message, members: Chain, after: list[Node], is_first: bool
    ) -> Node:
        gradients, plan = _sparse(members), self._fingerprint
        sums = Sums(link, [each.first for each in members[len(gradients) :]])
        after = [*after, *sums.waits]
        if not gradients:
            pieces, end = reduce_together(link, sums, after, plan, is_first)
            self._results |= sums.results(pieces)
            return end
        formats = self._formats.get(message) or [format_of(self._graph, gradients, False)]
        arrived, total, end = exchange(link, gradients, formats, sums.flats, after, plan)
        if total:
            self._results |= sums.results(sums.split(total))
        for gradient, (ids, rows) in zip(gradients, arrived, strict=True):
            given = [rows, ids, *filter(None, [gradient.dense_shape])]
            self._results |= zip(gradient.branch.outputs, given, strict=True)
        return end

    def _tell(self) -> None:
        for message in self._messages:
            first = self._replicas[0][message[0]]
            if formats := self._formats.get(message):
                summed = sum(form.is_summed for form in formats)
                detail = f"{len(formats)} sparse gradients, {summed} with repeated ids summed"
                if riders := len(message) - len(formats):
                    detail += f", and {riders} dense sums"
                self._report.rewrote("shared exchange", first.first.name, detail)
            elif len(message) > 1:
                self._report.rewrote("shared all-reduce", first.first.name, f"{len(message)} sums")
            elif isinstance(first, SparseAllReduce):
                setting = "passes.fuse_collectives.min_tables"
                self._report.skip(first.first.name, "too few sparse gradients go with it", setting)


def _sparse(collectives: Chain) -> list[SparseAllReduce]:
    return [each for each in collectives if isinstance(each, SparseAllReduce)]


def _controls(collective: Collective) -> list[Node]:
    """With those of the node that measures a sparse gradient, which goes when its gather does."""
    nodes = [*collective.nodes, *(each.first.inputs[DATA].node for each in _sparse([collective]))]
    return [control for node in nodes for control in node.controls]
