"""Makes small constants where they are used, instead of sending them."""

from collections import defaultdict

from graphopt.analysis.effects import step_nodes
from graphopt.analysis.gpus import gpus
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import shapes
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.kernels import runs_on
from graphopt.graph.node import Node
from graphopt.graph.order import topological
from graphopt.pass_report import PassReport
from graphopt.rewrite.builder import Builder
from graphopt.rewrite.cleanup import retire

_SMALL_BYTES = 4096
# Cheap, and sure to give the same bits wherever they run.
_FOLDABLE = frozenset(
    [
        "Const",
        "Identity",
        "Cast",
        "Neg",
        "Add",
        "AddV2",
        "Sub",
        "Mul",
        "RealDiv",
        "Pack",
        "ConcatV2",
        "StridedSlice",
        "Reshape",
        "ExpandDims",
        "Fill",
    ]
)


def copy_constants(graph: Graph, report: PassReport, by_device: bool = False) -> None:
    """To each host that uses them, or with `by_device` to each side of a host with a GPU."""
    where, step, on_gpu = placement(graph), step_nodes(graph), gpus(graph)
    place = on_gpu.device if by_device else where.host
    constants: dict[Node, None] = {}
    for node in topological(graph):
        foldable = node in step and node.op in _FOLDABLE and node not in graph.pinned
        if foldable and all(tensor.node in constants for tensor in node.inputs):
            constants[node] = None

    spots: dict[Node, tuple[Device, Device]] = {}  # place and request, of what was moved or made

    def spot(node: Node) -> tuple[Device, Device]:
        if node in spots:
            return spots[node]
        return place(node), where[node] if on_gpu.may_run(node) else where[node].cpu

    spots.update({node: spot(node) for node in constants})  # before the graph changes

    def is_small(node: Node) -> bool:
        known = shapes(graph)
        tensors = (node.output(), *node.inputs)
        return all(
            known.size(t) is not None and known.estimated_bytes(t) <= _SMALL_BYTES for t in tensors
        )

    copied = []
    for node in reversed(constants):  # a copy's own inputs are then wanted on its host too
        users: defaultdict[Device, list[Node]] = defaultdict(list)
        for user in graph.users(node):
            if (user in step or user in spots) and node not in user.controls:
                users[spot(user)[0]].append(user)
        away = [host for host in users if host != spot(node)[0]]
        # Only a GPU that can make it may be asked to.
        away = [h for h in away if spot(users[h][0])[1].type != "GPU" or runs_on(node, "GPU")]
        if not away or not is_small(node):
            continue
        if len(users) == 1:
            spots[node] = (away[0], spot(users[away[0]][0])[1])
            graph.move(node, spots[node][1])
            report.rewrote("constant moved", node.name)
            continue
        for host in away:
            device = spot(users[host][0])[1]
            copy = Builder(graph, f"{node.name}/copy", device).copy(node, after=node.controls)
            spots[copy] = (host, device)
            for user in users[host]:
                graph.substitute(user, {node.output(): copy.output()})
        copied.append(node)
        report.rewrote("constant copied", node.name, f"to {len(away)} places")
    retire(graph, copied)
