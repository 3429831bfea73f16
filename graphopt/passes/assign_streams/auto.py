"""The policy `auto`: covers each GPU's work with chains, and shares those out by their cost."""

import itertools
from collections.abc import Iterator

import tensorflow as tf
from networkx.utils import UnionFind

from graphopt.analysis.frames import frames
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.pass_report import PassReport
from graphopt.passes.assign_streams.chains import chain_cover, contract
from graphopt.passes.assign_streams.estimate import Step, Tasks
from graphopt.passes.assign_streams.units import Plan, Slot, Unit, Units

_WORTHWHILE = 0.95  # of one stream's makespan; the estimates cannot resolve a smaller gain
_SEARCH_BUDGET = 200_000  # vertices and edges simulated while improving one GPU's plan
_SEARCHED_CHAINS = 32


def plan(graph: Graph, units: Units, step: Step, streams: int, report: PassReport) -> Plan:
    by_cost: Plan = {}
    by_modulo: Plan = {}
    for gpu, (blocks, block_of) in _blocks(graph, units, step).items():
        tasks, vertex = contract(blocks)
        chain = chain_cover(tasks)
        shared_out = _improve(tasks, chain, _deal(tasks, chain, streams), streams)
        helps = _makespan(tasks, chain, shared_out) < _WORTHWHILE * sum(tasks.cost)
        for unit, block in block_of.items():
            by_cost[unit] = Slot(gpu, shared_out[chain[vertex[block]]] if helps else 0)
            by_modulo[unit] = Slot(gpu, chain[vertex[block]] % streams)

    # Only the whole step shows what the GPUs wait for outside themselves.
    modulo = step.makespan(by_modulo)
    report.details["modulo_makespan_us"] = round(modulo, 1)
    candidates = [(step.makespan(by_cost), by_cost), (modulo, by_modulo)]
    makespan, best = min(candidates, key=lambda candidate: candidate[0])
    if makespan < _WORTHWHILE * step.makespan({}):
        return best
    report.skip(units.all[0].nodes[0].name, "more streams would not shorten the estimated step")
    return {}


def _blocks(graph: Graph, units: Units, step: Step) -> dict[Device, tuple[Tasks, dict[Unit, int]]]:
    """For each GPU, the DAG of its blocks, and each unit's block.

    A block is a unit, or the units of one loop or around one variant, which are dear to copy. It
    stands where its first node does. Edges that then point back, as those between colocated
    gradients do, are left out.
    """
    context = frames(graph)
    joined: UnionFind[object] = UnionFind()
    for node, unit in zip(step.order, step.units, strict=True):
        if unit and (frame := context.of(node).frame):
            joined.union(unit, (unit.gpu, frame[0]))
        for tensor in node.inputs if unit else ():
            source = units.of.get(tensor.node)
            if unit and source and source.gpu == unit.gpu and tensor.dtype == tf.variant:
                joined.union(unit, source)

    costs: dict[Device, list[float]] = {}
    numbers: dict[object, int] = {}
    block_of: dict[Device, dict[Unit, int]] = {}
    for node, unit in zip(step.order, step.units, strict=True):
        if unit:
            cost = costs.setdefault(unit.gpu, [])
            block = numbers.setdefault(joined[unit] if unit in joined.parents else unit, len(cost))
            cost += [0.0] * (block == len(cost))
            cost[block] += step.cost[node]
            block_of.setdefault(unit.gpu, {})[unit] = block

    found = {gpu: (Tasks(cost), block_of[gpu]) for gpu, cost in costs.items()}
    for task, unit in enumerate(step.units):
        for other, copy in step.tasks.after[task].items():
            if unit and (user := step.units[other]) and user.gpu == unit.gpu:
                tasks, blocks = found[unit.gpu]
                if blocks[unit] < blocks[user]:
                    tasks.link(blocks[unit], blocks[user], copy)
    return found


def _deal(tasks: Tasks, chain: list[int], streams: int) -> list[int]:
    """Each chain's stream. The most urgent chain goes first, to where it would end soonest."""
    left = _chain_costs(tasks, chain)
    stream_of = [-1] * len(left)
    free, promised = [0.0] * streams, [0.0] * streams
    end = [0.0] * len(tasks)

    def ready(task: int, index: int) -> float:
        sources = tasks.before[task].items()
        arrivals = (end[s] + copy * (stream_of[chain[s]] != index) for s, copy in sources)
        return max(arrivals, default=0.0)

    urgency = tasks.paths_to_end()
    for task in sorted(range(len(tasks)), key=lambda task: -urgency[task]):
        if stream_of[chain[task]] < 0:
            starts = [max(ready(task, s), free[s] + promised[s]) for s in range(streams)]
            stream_of[chain[task]] = starts.index(min(starts))
            promised[stream_of[chain[task]]] += left[chain[task]]
        index, cost = stream_of[chain[task]], tasks.cost[task]
        end[task] = free[index] = max(ready(task, index), free[index]) + cost
        promised[index] -= cost
    return stream_of


def _improve(tasks: Tasks, chain: list[int], stream_of: list[int], streams: int) -> list[int]:
    """Moves and swaps the heaviest chains for as long as that helps, within a fixed budget."""
    weights = _chain_costs(tasks, chain)
    heaviest = sorted(range(len(weights)), key=lambda each: -weights[each])[:_SEARCHED_CHAINS]

    def changes() -> Iterator[dict[int, int]]:
        for one, index in itertools.product(heaviest, range(streams)):
            if stream_of[one] != index:
                yield {one: index}
        for one, other in itertools.combinations(heaviest, 2):
            if stream_of[one] != stream_of[other]:
                yield {one: stream_of[other], other: stream_of[one]}

    tries = _SEARCH_BUDGET // (len(tasks) + sum(map(len, tasks.after)))
    best, improved = _makespan(tasks, chain, stream_of), True
    while improved:
        improved = False
        for change in itertools.islice(changes(), tries):
            tries -= 1
            trial = [change.get(each, index) for each, index in enumerate(stream_of)]
            if (makespan := _makespan(tasks, chain, trial)) < best:
                best, stream_of, improved = makespan, trial, True
    return stream_of


def _chain_costs(tasks: Tasks, chain: list[int]) -> list[float]:
    costs = [0.0] * (max(chain) + 1)
    for task, cost in enumerate(tasks.cost):
        costs[chain[task]] += cost
    return costs


def _makespan(tasks: Tasks, chain: list[int], stream_of: list[int]) -> float:
    return tasks.makespan([stream_of[each] for each in chain])
