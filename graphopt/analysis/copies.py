"""The tensors and control signals that a step copies to or from a GPU."""

from collections.abc import Callable

from graphopt.analysis.effects import step_nodes
from graphopt.analysis.folding import Folding
from graphopt.analysis.gpus import gpus
from graphopt.analysis.traffic import Crossing, crossings, messages
from graphopt.graph import kernels
from graphopt.graph.devices import Device
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node, Tensor


def memory_crossings(graph: Graph, device: Callable[[Node], Device]) -> list[Crossing]:
    """The edges on one GPU between a kernel that uses host memory and one that does not."""
    found: dict[Tensor, Crossing] = {}
    for user in step_nodes(graph):
        if (here := device(user)).type != "GPU":
            continue
        for port, tensor in enumerate(user.inputs):
            if device(tensor.node) == here and kernels.changes_memory(user, port):
                users = found.setdefault(tensor, Crossing(tensor, here, here)).users
                if user not in users:
                    users.append(user)
    return list(found.values())


def estimated_copies(graph: Graph) -> int | None:
    """After TensorFlow's own optimizations, with no GPU on a ps task that names none.

    None unless the workers are known to have GPUs.
    """
    if not graph.gpus or not kernels.has_gpu_support():
        return None
    device, folding = gpus(graph).device, Folding(graph)
    found = [c for c in crossings(graph, device) if "GPU" in (c.source.type, c.destination.type)]
    within = [c for c in memory_crossings(graph, device) if not folding.is_constant(c.tensor.node)]
    fetched = [
        n for n in graph.fetches if n.dtypes and device(n).type == "GPU" and not graph.closed
    ]
    return len(messages(graph, [*found, *within])) + len(fetched)
