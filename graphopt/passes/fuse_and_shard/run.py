"""The steps of fuse_and_shard, in order."""

from dataclasses import replace

from graphopt.analysis.effects import step_nodes
from graphopt.analysis.placement import placement
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Tensor
from graphopt.pass_report import PassReport
from graphopt.passes.fuse_and_shard import Settings
from graphopt.passes.fuse_and_shard.columns import rejoin, side_by_side
from graphopt.passes.fuse_and_shard.dense import dense_shards
from graphopt.passes.fuse_and_shard.folding import Folds
from graphopt.passes.fuse_and_shard.layouts import table_shards
from graphopt.passes.fuse_and_shard.parts import PartFinder
from graphopt.passes.fuse_and_shard.relayout import Relayout
from graphopt.passes.fuse_and_shard.stages import Stage, form_stages
from graphopt.passes.fuse_and_shard.tables import TableRewriter, bypass_routing
from graphopt.passes.fuse_and_shard.units import Unit, units_of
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
    finder = PartFinder(graph, report)
    units = [unit for rule in rules for unit in units_of(graph, list(finder.find(rule, nodes)))]
    if not units:
        return
    bypass_routing(graph, units)
    stages = form_stages(graph, units, settings.dedup, report)
    where = placement(graph)
    shards = table_shards(graph, stages, settings, report) if settings.relays_variables else []
    relayout = Relayout(graph, shards)
    rewriter = TableRewriter(graph, relayout, report)

    matched = {node for unit in units for part in unit.parts for node in part.match.nodes}

    def is_there(tensors: list[Tensor], unit: Unit) -> bool:
        return len({where.host(t.node) for t in (*tensors, *(p.table for p in unit.parts))}) == 1

    def needs_each_row(unit: Unit) -> bool:
        """Keras 3 squares a gradient's rows beside the table, before it sums them."""
        rows = [tensor for tensors in unit.rows.values() for tensor in tensors]
        near = [n for t in rows for n in (t.node, *graph.consumers(t)) if n not in matched]
        squares = [node.output() for node in near if node.op == "Square"]
        return any(is_there([t], unit) and not is_there([*t.node.inputs], unit) for t in squares)

    def gains(unit: Unit, stage: Stage) -> bool:
        if any(relayout.spans(part) for part in unit.parts):
            return True
        if unit.parts[0].anchor not in step or unit.kind == "sum":
            return False
        if (
            unit.kind == "update"
            and unit.ids[0].node.op in ops.BRANCHES
            and is_there(unit.ids, unit)
        ):
            return False  # a step of an optimizer's own work
        if unit.kind == "update" and needs_each_row(unit):
            report.skip(unit.subject, "the optimizer works on each repeat of an id, so all cross")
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
