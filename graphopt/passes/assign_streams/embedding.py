"""The policy `embedding`: each independent branch that starts at a lookup gets a stream."""

import heapq
from dataclasses import dataclass, field

from networkx.utils import UnionFind

from graphopt.analysis.lookups import GATHERS, table_of
from graphopt.graph import ops
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node
from graphopt.pass_report import PassReport
from graphopt.passes.assign_streams.estimate import Step
from graphopt.passes.assign_streams.gradients import follow_forward, is_gradient
from graphopt.passes.assign_streams.units import Plan, Slot, Units

_SPLITS = frozenset({"Split", "SplitV", "Unpack"})  # how fused lookups hand out their rows


@dataclass(eq=False)
class Branch:
    """Nodes that follow from the same lookups, and the smaller branches that meet in them."""

    gpu: Device
    parts: list[Branch]
    cost: float  # with that of its parts
    nodes: list[Node] = field(default_factory=list)


def plan(graph: Graph, units: Units, step: Step, streams: int, report: PassReport) -> Plan:
    forward = _forward(step)
    by_gpu: dict[Device, list[Branch]] = {}
    for branch in _branches(forward, units, step):
        by_gpu.setdefault(branch.gpu, []).append(branch)
    chosen: Plan = {}
    for gpu, roots in by_gpu.items():
        for node, index in _deal(roots, streams).items():
            chosen.setdefault(units.of[node], Slot(gpu, index))
    if not any(slot.stream for slot in chosen.values()):
        reason = "no GPU has two independent embedding branches"
        report.skip(units.all[0].nodes[0].name, reason, "passes.assign_streams.policy")
        return {}
    for node in reversed(forward):  # weights and the like, that serve one stream
        if (unit := units.of.get(node)) and unit not in chosen:
            users = [units.of.get(user) for user in graph.users(node) if user in forward]
            slots = {chosen.get(user) for user in users if user}
            if len(slots) == 1 and (slot := slots.pop()) and slot.gpu == unit.gpu:
                chosen[unit] = slot
    follow_forward(graph, units, chosen)
    return chosen


def _forward(step: Step) -> dict[Node, None]:
    """The step's nodes that no gradient comes before, in order."""
    found: dict[Node, None] = {}
    for node in step.order:
        sources = (source for source in node.sources() if source.op not in ops.NEXT_ITERATION)
        if not is_gradient(node) and all(source in found for source in sources):
            found[node] = None
    return found


def _branches(forward: dict[Node, None], units: Units, step: Step) -> list[Branch]:
    """The largest branches, which never meet one another on their GPU."""
    embedded: set[Node] = set()
    branch_of: dict[Node, Branch] = {}
    met: UnionFind[Branch] = UnionFind()
    tops: dict[Branch, Branch] = {}  # the latest branch of each set in `met`
    for node in forward:
        rows = [t for t in node.inputs if t.node in embedded and t.dtype.is_floating]
        if not (rows or (table_of(node) and node.output().dtype.is_floating)):
            continue
        embedded.add(node)
        unit = units.of.get(node)
        if unit is None or not unit.is_named or node.op in _SPLITS:
            continue
        sources = [] if node.op in GATHERS else [branch_of.get(tensor.node) for tensor in rows]
        keys = dict.fromkeys(met[part] for part in sources if part and part.gpu == unit.gpu)
        parts = [tops.pop(key) for key in keys]
        cost = sum(part.cost for part in parts)
        branch = parts[0] if len(parts) == 1 else Branch(unit.gpu, parts, cost)
        met.union(branch, *parts)
        tops[met[branch]] = branch_of[node] = branch
        branch.nodes.append(node)
        branch.cost += step.cost[node]
    return [branch for branch in tops.values() if branch.cost]


def _deal(roots: list[Branch], streams: int) -> dict[Node, int]:
    """Takes branches apart until the streams can share them, then fills the emptiest stream."""
    share = sum(root.cost for root in roots) / streams
    pending = [(-root.cost, number, root) for number, root in enumerate(roots)]
    heapq.heapify(pending)
    opened: list[Branch] = []
    whole: list[Branch] = []
    count = len(pending)
    while pending:
        branch = heapq.heappop(pending)[2]
        too_few = len(pending) + len(whole) + 1 < streams
        too_heavy = branch.cost > share and 2 * sum(p.cost for p in branch.parts) > branch.cost
        if branch.parts and (too_few or too_heavy):
            opened.append(branch)
            for part in branch.parts:
                heapq.heappush(pending, (-part.cost, count := count + 1, part))
        else:
            whole.append(branch)

    loads = [0.0] * streams
    stream_of: dict[Branch, int] = {}
    for branch in whole:
        index = loads.index(min(loads))
        loads[index] += branch.cost
        subtree = [branch]
        for member in subtree:
            subtree += member.parts
        stream_of.update(dict.fromkeys(subtree, index))
    for branch in reversed(opened):  # where branches meet, the heaviest needs no copy
        stream_of[branch] = stream_of[max(branch.parts, key=lambda part: part.cost)]
    return {node: index for branch, index in stream_of.items() for node in branch.nodes}
