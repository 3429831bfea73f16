"""The steps of coalesce_control, in order."""

from collections import defaultdict

from graphopt.analysis.frames import frames
from graphopt.analysis.placement import placement
from graphopt.analysis.traffic import Crossing, crossings
from graphopt.graph import ops
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node
from graphopt.pass_report import PassReport
from graphopt.passes.coalesce_control import Settings
from graphopt.rewrite.builder import Builder

_THRESHOLD = "passes.coalesce_control.threshold"
# These do not pass deadness on from their control inputs as a hub would.
_SPECIAL = ops.MERGE | {"ControlTrigger"}


def run(graph: Graph, settings: Settings, report: PassReport) -> None:
    _gather_in(graph, settings.threshold, report)
    _fan_out(graph, settings.threshold, report)


def _gather_in(graph: Graph, threshold: int, report: PassReport) -> None:
    """A node's control inputs from one host meet there. Equal sets of sources share a hub."""
    where = placement(graph)
    waits: defaultdict[tuple[Node, Device], list[Node]] = defaultdict(list)
    for crossing in crossings(graph):
        for user in crossing.users if crossing.is_control else ():
            waits[user, crossing.source].append(crossing.tensor.node)

    hubs: dict[frozenset[Node], Node] = {}
    for (user, _), sources in waits.items():
        if user.op in _SPECIAL:
            report.skip(
                f"^{sources[0].name}", "it leads to a Merge, which treats a hub differently"
            )
        elif len(sources) < threshold or (len(sources) == 1 and sources[0].op == "NoOp"):
            for source in sources:
                report.skip(f"^{source.name}", "too few control edges for a hub", _THRESHOLD)
        else:
            key = frozenset(sources)
            if key not in hubs:
                name = f"{user.name}/control_before"
                hubs[key] = _hub(graph, name, where[sources[0]], sources)
                report.rewrote("hub before", hubs[key].name, f"{len(sources)} control edges")
            graph.rewire(user, controls=[hubs[key] if c in key else c for c in user.controls])


def _fan_out(graph: Graph, threshold: int, report: PassReport) -> None:
    """A node's edges to one host cross once and spread out there."""
    where, context = placement(graph), frames(graph)
    relays: defaultdict[Node, dict[object, object]] = defaultdict(dict)  # by user, by old source

    def is_worth_it(crossing: Crossing) -> bool:
        if crossing.is_control:
            return True
        # TensorFlow already sends a tensor once to each device. A relay makes that once a host.
        return len({where.device(user) for user in crossing.users}) > 1

    for crossing in crossings(graph):
        source = crossing.tensor.node
        users = [user for user in crossing.users if user.op not in _SPECIAL]
        if len(users) < max(threshold, 2) or not is_worth_it(crossing):
            continue
        if crossing.is_control:
            relay = _hub(graph, f"{source.name}/control_after", where[users[0]], [source])
            report.rewrote("hub after", relay.name, f"{len(users)} control edges")
        elif crossing.tensor.is_handle or source.op in ops.NEXT_ITERATION:
            continue
        else:
            frame = context.of(crossing.tensor).frame
            build = Builder(graph, source.name, where[users[0]].cpu, frame)
            relay = build.node("Identity", crossing.tensor)
            report.rewrote("relay", crossing.name, f"{len(users)} data edges")
        for user in users:
            relays[user][crossing.carried] = relay if crossing.is_control else relay.output()

    for user, moved in relays.items():
        graph.substitute(user, moved)


def _hub(graph: Graph, name: str, beside: Device, sources: list[Node]) -> Node:
    hub = Builder(graph, name, beside.cpu).node("NoOp", after=sources)
    graph.rename(hub, name)
    return hub
