"""The devices that a graph calls for, and how they map to those that a cluster has."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from graphopt.cluster.tasks import Cluster, Task
from graphopt.config.cluster import MAX_GPUS, MAX_TASKS, ClusterConfig
from graphopt.errors import ClusterError, ConfigError, GraphError
from graphopt.graph.devices import Device


@dataclass(frozen=True)
class Needs:
    """What a run needs of a cluster."""

    tasks: tuple[Task, ...]  # all that take part
    workers: tuple[Task, ...]  # those that step; sessions connect to the first
    gpus: int = 0  # on each task outside the job "ps"
    streams: int = 1  # logical devices on each GPU

    @property
    def jobs(self) -> dict[str, int]:
        return {task.job: task.number + 1 for task in sorted(self.tasks)}


def all_nodes(graph_def: Any) -> Iterator[Any]:
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def task_of(device: str, default: Task | None = None) -> Task | None:
    """`default` is the worker, which gets what names no job, or its job and no task."""
    spec = Device.parse(device)
    if not spec.job or (default and spec.job == default.job and spec.task is None):
        return default
    return Task(spec.job, spec.task or 0)


def main_worker(graph_def: Any) -> Task:
    """The task outside the job "ps" that has the most nodes."""
    named = Counter(task_of(node.device) for node in all_nodes(graph_def))
    ranked = (task for task, _ in named.most_common() if task and task.job != "ps")
    return next(ranked, Task("worker", 0))


def needs_of(stock: Any, optimized: Any, config: ClusterConfig, streams: int) -> Needs:
    first = main_worker(stock)
    devices = {node.device for graph in (stock, optimized) for node in all_nodes(graph)}
    named = {task for device in devices if (task := task_of(device, first))}
    for device in sorted(devices):
        spec = Device.parse(device)
        if spec.type not in (None, "CPU", "GPU") or spec.replica:
            raise GraphError(f"cannot run on {device}: only CPUs and GPUs of replica 0 are set up")
        if (spec.task or 0) >= MAX_TASKS:
            raise GraphError(f"cannot run on {device}: a job has at most {MAX_TASKS} tasks")
    if config.workers > 1 and any(task.job == first.job and task != first for task in named):
        raise ConfigError(f"cluster.workers must be 1: the graph spans several {first.job} tasks")
    span = max(config.workers, first.number + 1)
    workers = [Task(first.job, (first.number + k) % span) for k in range(config.workers)]

    gpus = math.ceil(gpus_named(optimized) / streams)
    if gpus > MAX_GPUS:
        raise GraphError(f"the graph names {gpus} GPUs on a worker; the most is {MAX_GPUS}")
    if config.gpus is not None and config.gpus < gpus:
        raise ConfigError(f"cluster.gpus is {config.gpus}, but the graph uses {gpus} on a worker")
    return Needs(tuple(sorted({*named, *workers})), tuple(workers), config.gpus or gpus, streams)


def gpus_named(graph_def: Any) -> int:
    """One more than the highest GPU that the graph names outside the job "ps"."""
    specs = map(Device.parse, {node.device for node in all_nodes(graph_def)})
    gpus = [spec for spec in specs if spec.type == "GPU" and spec.job != "ps"]
    return max(((spec.number or 0) + 1 for spec in gpus), default=0)


def check_tasks(cluster: Cluster, needs: Needs) -> None:
    for task in needs.tasks:
        if task.number >= cluster.shape.get(task.job, 0):
            raise ClusterError(
                f"the run needs {task}, but the cluster's tasks are {cluster.summary}"
            )


def check_devices(cluster: Cluster, needs: Needs, devices: Sequence[str], gpus: int) -> bool:
    """Checks that each worker has `gpus` logical GPUs. Returns whether CPUs stand in for them."""
    have = Counter((task_of(device), Device.parse(device).type) for device in devices)
    for task in needs.tasks:
        if not have[task, "CPU"]:
            raise ClusterError(
                f"{cluster.describe(needs.workers[0])} does not know of {task}: "
                "the tasks were started with another cluster spec"
            )
    emulated = gpus > 0 and not any(have[task, "GPU"] for task in needs.workers)
    for task in needs.workers:
        count = have[task, "CPU"] - 1 if emulated else have[task, "GPU"]
        if count < gpus:
            raise ClusterError(
                f"the graph needs GPU:{gpus - 1} on {cluster.describe(task)}, which has {count} "
                f"logical GPUs; serve it with cluster.gpus={needs.gpus} "
                f"passes.assign_streams.num_streams={needs.streams}"
            )
    return emulated


def move_nodes(graph_def: Any, move: Callable[[Device], Device]) -> None:
    """Gives each node the device `move(its own)`, in place."""
    moved = functools.cache(lambda device: str(move(Device.parse(device))))
    for node in all_nodes(graph_def):
        node.device = moved(node.device)


def spread_gpus(graph_def: Any, streams: int) -> None:
    """Moves GPU g to its first stream, lest the stock graph's GPUs all be streams of GPU 0."""

    def move(spec: Device) -> Device:
        if spec.type != "GPU" or spec.job == "ps":
            return spec
        return spec._replace(number=(spec.number or 0) * streams)

    move_nodes(graph_def, move)


def emulate_gpus(graph_def: Any) -> None:
    """Moves each worker's GPU:k to CPU:k+1, and the ps tasks' GPUs to their CPU, in place."""

    def move(spec: Device) -> Device:
        if spec.type != "GPU":
            return spec
        index = 0 if spec.job == "ps" else (spec.number or 0) + 1
        return spec._replace(type="CPU", number=index)

    move_nodes(graph_def, move)


def follows_gpu_request(node: Any) -> bool:
    """Whether the node asks for a worker's GPU, and no colocation overrules that."""
    spec = Device.parse(node.device)
    return spec.type == "GPU" and spec.job != "ps" and "_class" not in node.attr


def check_placement(asked: dict[str, str], partition_graphs: Sequence[Any], worker: Task) -> None:
    """Fails if soft placement took all the work of a logical GPU to another device of its task.

    `asked` has the device of each node that was meant for a logical GPU. Single nodes may well
    move: some ops have no GPU kernel, and others follow their variable.
    """
    used = set()
    witnesses: dict[Any, Any] = {}
    for partition in partition_graphs:
        for node in partition.node:
            ran = _place(node.device, worker)
            used.add(ran)
            if node.name in asked and (meant := _place(asked[node.name], worker))[0] == ran[0]:
                witnesses.setdefault(meant, node)
    for meant, node in witnesses.items():
        if meant not in used:
            raise ClusterError(
                f"nothing ran on {asked[node.name]}: {node.name} was moved to {node.device}"
            )


def _place(device: str, worker: Task) -> tuple[Task | None, str | None, int]:
    return task_of(device, worker), Device.parse(device).type, Device.parse(device).number or 0
