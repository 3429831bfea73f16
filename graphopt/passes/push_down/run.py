"""The steps of push_down, in order."""

from graphopt.graph.graph import Graph
from graphopt.pass_report import PassReport
from graphopt.passes.push_down import Settings
from graphopt.passes.push_down.bags import find_bags
from graphopt.passes.push_down.carriers import carry_only_rows
from graphopt.passes.push_down.gradients import expand_on_ps, find_expansions
from graphopt.passes.push_down.metrics import add_at_once
from graphopt.passes.push_down.parts import work_by_parts
from graphopt.passes.push_down.pooling import pool_on_ps
from graphopt.passes.push_down.reads import gather_on_ps
from graphopt.passes.push_down.rows import SCOPE, Builders
from graphopt.passes.push_down.whole import work_beside_variables
from graphopt.rewrite.cleanup import retire


def run(graph: Graph, settings: Settings, report: PassReport) -> None:
    gather_on_ps(graph, report)  # first, since it makes lookups that can then be pooled
    add_at_once(graph, report)
    carry_only_rows(graph)
    work_by_parts(graph, report)
    work_beside_variables(graph, report)
    bags = find_bags(graph, report)
    if not bags:
        return
    expansions, builders = find_expansions(graph, bags, report), Builders(graph)
    pool_on_ps(graph, bags, builders, report)
    expand_on_ps(graph, expansions, builders, report)
    retire(graph, (), [node for node in graph if node.name.startswith(SCOPE)])  # any left unused
