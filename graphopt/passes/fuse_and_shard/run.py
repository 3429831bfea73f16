"""The steps of fuse_and_shard, in order."""

from dataclasses import replace

from graphopt.analysis.effects import step_nodes
from graphopt.analysis.placement import placement
from graphopt.graph.graph import Graph
from graphopt.pass_report import PassReport
from graphopt.passes.fuse_and_shard import Settings
from graphopt.passes.fuse_and_shard.columns import rejoin, side_by_side
from graphopt.passes.fuse_and_shard.dense import dense_shards
from graphopt.passes.fuse_and_shard.folding import Folds
from graphopt.passes.fuse_and_shard.layouts import table_shards
from graphopt.passes.fuse_and_shard.relayout import Relayout
from graphopt.passes.fuse_and_shard.stages import Stage, form_stages
from graphopt.passes.fuse_and_shard.tables import TableRewriter, bypass_routing
from graphopt.passes.fuse_and_shard.units import Unit, UnitFinder
from graphopt.rewrite.cleanup import retire
from graphopt.rewrite.fixed_point import apply_rules
from graphopt.rewrite.rules import Rule, load_rules


def run(graph: Graph, settings: Settings, report: PassReport) -> None:
    if graph.closed:  # only the graph that makes a variable can lay it out anew
        settings = replace(settings, num_shards=None, merge_tables=False)
    loaded = load_rules(settings.rules)
    if settings.num_shards:
        Relayout(graph, dense_shards(graph, settings, report)).move_users()
    _rewrite_tables(graph, [rule for rule in loaded.rules if rule.role("table")], settings, report)
    others = [rule for rule in loaded.rules if not rule.role("table")]
    apply_rules(graph, others, loaded.partitions, report)


def _rewrite_tables(
    graph: Graph, rules: list[Rule], settings: Settings, report: PassReport
) -> None:
    step = step_nodes(graph)
    # A variable can move only if every use of it does, also those outside the step.
    nodes = [node for node in graph if settings.relays_variables or node in step]
    units = UnitFinder(graph, report).find(rules, nodes)
    if not units:
        return
    bypass_routing(graph, units)
    stages = form_stages(graph, units, settings.dedup, report)
    where = placement(graph)
    shards = table_shards(graph, stages, settings, report) if settings.relays_variables else []
    relayout = Relayout(graph, shards)
    rewriter = TableRewriter(graph, relayout, report)

    def gains(unit: Unit, stage: Stage) -> bool:
        if any(relayout.spans(part) for part in unit.parts):
            return True
        if unit.parts[0].anchor not in step or unit.kind == "sum":
            return False
        if any(where.host(t.node) != where.host(unit.ids[0].node) for t in unit.inputs):
            report.skip(unit.subject, "its gradient is made away from its ids")
            return False
        lone = len(stage.units) == len(unit.parts) == len(unit.ids) == 1
        if lone and (not stage.dedup or unit.ids[0].node.op == "Unique"):
            report.skip(unit.subject, "nothing to fuse it with, and no repeated ids to drop")
            return False
        return True

    for stage in stages:
        stage.units = [unit for unit in stage.units if gains(unit, stage)]
    if not (stages := [stage for stage in stages if stage.units]):
        return
    folds = Folds(graph, units)
    side_by_side(graph, stages, folds.reshapes)
    rewriter.rewrite(stages)
    relayout.move_users()
    folds.apply(report)
    rejoin(graph, report)
    retire(graph, filter(None, (graph.find(name) for stage in stages for name in stage.hidden)))
