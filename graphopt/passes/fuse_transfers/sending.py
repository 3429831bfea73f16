"""Builds the packs, and has each user take its tensor from one."""

from collections import defaultdict
from typing import Any

from graphopt.analysis.frames import Frame, frames
from graphopt.analysis.traffic import Crossing
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.pass_report import PassReport
from graphopt.passes.fuse_transfers.links import Links
from graphopt.rewrite.builder import Builder
from graphopt.rewrite.packing import send_as_one

Arrivals = defaultdict[Node, dict[Tensor | Node, Tensor | Node]]  # by user, by what it took
Bundles = defaultdict[tuple[Device | None, Device | None, Any], list[Tensor]]


def send_packs(
    graph: Graph, links: Links, packs: list[list[Crossing]], cast: str | None, report: PassReport
) -> None:
    context = frames(graph)
    messages = [
        _Message(graph, links, group, context.of(group[0].carried).frame) for group in packs
    ]
    arrivals: Arrivals = defaultdict(dict)
    for message in messages:
        message.bundle_for_gpus(arrivals)
    for message in messages:  # only now, so that all the bundles' shapes are inferred at once
        message.send(cast, arrivals, report)
    for user, moved in arrivals.items():
        graph.substitute(user, moved)


class _Message:
    def __init__(self, graph: Graph, links: Links, group: list[Crossing], frame: Frame) -> None:
        self._graph, self._frame = graph, frame
        self._scope = graph.fresh_scope("graphopt/pack")
        members = self._members = [crossing for crossing in group if not crossing.is_control]
        self._signals = [crossing for crossing in group if crossing.is_control]
        first = members[0]
        self._start = links.device_for(first.tensor.node, first.source)
        self._end = links.device_for(first.users[0], first.destination)
        self._on_device = links.device_carrier(first)
        self._users = {member.tensor: member.users for member in members}  # of what it carries
        self._bundles: Bundles = defaultdict(list)
        for member in members:
            if any(ends := links.gpu_ends(member)):
                self._bundles[*ends, member.tensor.dtype].append(member.tensor)

    def bundle_for_gpus(self, arrivals: Arrivals) -> None:
        """The tensors that come from one GPU or go to one are joined and split there, so that they
        take one copy. Where a host turns out to have no GPU, the same ops run on its CPU."""
        for (start, end, dtype), tensors in self._bundles.items():
            if len(tensors) == 1:
                continue
            scope = self._graph.fresh_scope(f"{self._scope}/bundle")
            builders = self._builders(scope, start or self._start, end or self._end)
            sent = send_as_one(tensors, (), *builders, None, dtype)
            for tensor in tensors:
                for user in self._users.pop(tensor):
                    arrivals[user][tensor] = sent.received[tensor]
            self._users |= {t: self._graph.consumers(t) for t in (sent.wire, *sent.beside)}

    def send(self, cast: str | None, arrivals: Arrivals, report: PassReport) -> None:
        signals = [crossing.tensor.node for crossing in self._signals]
        builders = self._builders(self._scope, self._start, self._end)
        sent = send_as_one(list(self._users), signals, *builders, cast, self._on_device)
        for tensor, users in self._users.items():
            for user in users:
                arrivals[user][tensor] = sent.received[tensor]
        for crossing in self._signals:
            for user in crossing.users:
                arrivals[user][crossing.carried] = sent.signal
        riders = f" and {len(signals)} control edges" if signals else ""
        report.rewrote("pack", sent.wire.node.name, f"{len(self._members)} tensors{riders}")

    def _builders(self, scope: str, start: Device, end: Device) -> tuple[Builder, Builder]:
        graph, frame = self._graph, self._frame
        return Builder(graph, scope, start, frame), Builder(graph, f"{scope}/unpack", end, frame)
