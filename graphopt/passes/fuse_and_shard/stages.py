"""Groups the units that run at the same point of the step, so that they can share their routing."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

from graphopt.analysis.effects import Traces, needs, union
from graphopt.analysis.frames import Context, frames, run_order
from graphopt.analysis.joining import join_key, sums_in_any_order
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import controls_of
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor
from graphopt.pass_report import PassReport
from graphopt.passes.fuse_and_shard.samplers import names_to_hide, past_samplers
from graphopt.passes.fuse_and_shard.units import Unit


@dataclass(eq=False)
class Stage:
    level: int  # how many units come before it
    kind: str
    dedup: bool
    home: Device  # where its ids are routed
    context: Context
    needed_by: frozenset[Node]
    units: list[Unit] = field(default_factory=list)
    blocks: list[list[Unit]] = field(default_factory=list)  # lookups that are laid side by side
    hidden: list[str] = field(default_factory=list)  # nodes that it makes wait for a sampler

    @property
    def waits(self) -> list[Node]:
        return list(dict.fromkeys(node for unit in self.units for node in waits(unit)))


def waits(unit: Unit) -> list[Node]:
    """The control inputs of the routing and the constants that the unit replaces."""
    own = set(unit.routing)
    matched = (node for part in unit.parts for node in part.match.nodes)
    constants = [node for node in matched if node.op == "Const" and unit.kind != "update"]
    return [c for node in (*unit.routing, *constants) for c in controls_of(node) if c not in own]


def _first_users(unit: Unit) -> list[Node]:
    """The first nodes that will wait for the stage's shared routing."""
    return [n for p in unit.parts for n in (p.takers if unit.kind == "update" else [p.anchor])]


def _feeders(unit: Unit) -> Iterator[Tensor | Node]:
    """All that the stage's shared nodes will wait for."""
    yield from unit.inputs
    yield from waits(unit)
    if unit.kind != "update":  # the replies are shared too
        for part in unit.parts:
            yield part.table.node
            yield from (control for node in part.body for control in node.controls)


def _dedups(unit: Unit, wanted: bool) -> bool:
    """An update that does not sum the rows of equal ids itself gets a sum in another order."""
    if unit.rule.yields:
        return True
    is_exact = unit.kind != "update" or sums_in_any_order(unit.parts[0].dtype)
    return wanted and unit.rule.dedup and is_exact


def form_stages(graph: Graph, units: list[Unit], dedup: bool, report: PassReport) -> list[Stage]:
    """Lookups come before the updates of their level. Units of one level never wait for one
    another, so joining them makes no cycle."""
    where, context, needed_by = placement(graph), frames(graph), needs(graph)
    first_users = {node for unit in units for node in _first_users(unit)}
    depth: dict[Node, int] = {}
    for node in run_order(graph):
        deepest = max([depth[source] for source in context.prerequisites(node)], default=0)
        depth[node] = deepest + (node in first_users)

    stages: dict[tuple[Hashable, Traces], Stage] = {}
    for unit in units:
        feeders, own = list(_feeders(unit)), _first_users(unit)
        level = max(depth[each.node if isinstance(each, Tensor) else each] for each in feeders)
        if any(depth[node] <= level for node in own):
            report.skip(unit.subject, "fusing its parts could make a cycle")
            continue
        roots = needed_by[unit.output] if unit.output else union(needed_by[node] for node in own)
        source = unit.ids[0].node
        host = where.client if source.op.startswith("Placeholder") else where.host(source)
        joining = join_key(graph, feeders, roots)
        stage = Stage(
            level,
            unit.kind,
            _dedups(unit, dedup),
            (where[source] if where.host(source) == host else host).cpu,
            joining.context,
            roots,
        )
        key = (
            *(stage.level, stage.kind, stage.dedup, host, joining.context, roots),
            context.of(unit.output) if unit.output else None,
            unit if unit.kind == "sum" or not roots else None,
        )
        stages.setdefault((key, joining.effects), stage).units.append(unit)
    joined = _join_across_samplers(graph, stages)
    return sorted(joined, key=lambda stage: (stage.level, stage.kind == "update"))


def _join_across_samplers(
    graph: Graph, stages: dict[tuple[Hashable, Traces], Stage]
) -> Iterator[Stage]:
    alike: dict[Hashable, dict[Stage, set[Node]]] = {}
    for (key, traces), stage in stages.items():
        others, samplers = past_samplers(graph, traces)
        alike.setdefault((key, others) if stage.kind == "stitch" else stage, {})[stage] = samplers
    for group in alike.values():
        first, *rest = group
        units = [unit for stage in group for unit in stage.units]
        lookups = (part.anchor for unit in units for part in unit.parts)
        if rest and (hidden := names_to_hide(graph, lookups, set().union(*group.values()))):
            yield replace(first, units=units, hidden=hidden)
        else:
            yield from group
