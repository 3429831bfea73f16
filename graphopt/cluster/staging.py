"""Readies a graph for a benchmark. Both graphs get the same treatment, and no output shows it."""

import zlib
from collections.abc import Sequence
from typing import Any

from graphopt.cluster.devices import all_nodes, move_nodes, task_of
from graphopt.cluster.tasks import Task
from graphopt.errors import WorkloadError
from graphopt.graph import ops
from graphopt.graph.devices import Device
from graphopt.graph.protos import copy_of, references
from graphopt.graph.reach import file_writer, nodes_run

_LOOPS = ops.ENTER | ops.LOOPS


def refuse_file_writes(graph_def: Any, fetches: Sequence[str], fed: Sequence[str]) -> None:
    """A benchmark's state must never reach the user's checkpoints or logs."""
    if node := file_writer(graph_def, fetches, fed):
        raise WorkloadError(
            f"the step or its set-up would run {node.name} ({node.op}), which writes files. "
            "Leave it out of the fetches, or use mode=optimize"
        )


def has_private_state(graph_def: Any, fetches: Sequence[str], worker: Task) -> bool:
    """Whether a worker's copy of the step may use more state than other tasks' variables."""
    for node in nodes_run(graph_def, fetches):
        definition = ops.op_def(node.op)
        holds_state = not node.input and (definition is None or definition.is_stateful)
        if node.op in ops.VARIABLES:
            if task_of(node.device, worker) == worker:
                return True
        elif holds_state:
            return True
    return False


def may_draw_out_of_order(graph_def: Any, fetches: Sequence[str]) -> bool:
    """A loop's iterations overlap, and then race for the numbers of a random op, seeded or not."""
    kinds = {node.op for node in nodes_run(graph_def, fetches)}
    return bool(kinds & _LOOPS) and any(map(ops.takes_seeds, kinds))


def with_serial_loops(graph_def: Any) -> Any:
    copy = copy_of(graph_def)
    for node in all_nodes(copy):
        if node.op in _LOOPS:
            node.attr["parallel_iterations"].i = 1
    return copy


def seed_random_ops(graph_def: Any) -> None:
    """Gives each unseeded random op a seed that depends on its name alone, in place."""
    for node in all_nodes(graph_def):
        if ops.is_unseeded(node):
            name = [*node.experimental_debug_info.original_node_names, node.name][0]  # if inlined
            node.attr["seed"].i, node.attr["seed2"].i = 1, zlib.crc32(name.encode())


def worker_copy(graph_def: Any, first: Task, worker: Task) -> Any:
    """The graph as `worker` would have built it. Imported under a prefix beside the original, it
    shares the variables and tables on other tasks."""
    copy = copy_of(graph_def)
    for node in copy.node:
        by_name = "use_node_name_sharing" in node.attr and node.attr["use_node_name_sharing"].b
        if (node.op in ops.REF_VARIABLES or by_name) and not node.attr["shared_name"].s:
            node.attr["shared_name"].s = node.name.encode()
        if not Device.parse(node.device).job and "_class" not in node.attr:
            node.device = str(Device.parse(node.device)._replace(job=worker.job))
    move_nodes(
        copy, lambda spec: spec._replace(task=worker.number) if spec.job == first.job else spec
    )
    if copy.library != graph_def.library:
        rename_functions(copy, f"_{worker.job}_{worker.number}")
    return copy


def on_one_host(graph_def: Any, worker: Task) -> Any:
    """A copy with every node on `worker`. What a ps task ran on a GPU goes to its CPU."""
    copy = copy_of(graph_def)
    homes: dict[bytes, Task | None] = {}
    for node in copy.node:  # one name on two tasks is two resources, and must stay so
        if "shared_name" in node.attr and (name := node.attr["shared_name"].s):
            task = task_of(node.device, worker)
            if homes.setdefault(name, task) != task:
                node.attr["shared_name"].s += f"_on_{task}".encode()

    def move(spec: Device) -> Device:
        if spec.job == "ps":
            spec = spec.cpu if spec.type else spec
        return spec._replace(job=worker.job, task=worker.number) if spec.job else spec

    move_nodes(copy, move)
    return copy


def rename_functions(graph_def: Any, suffix: str) -> None:
    names = {function.signature.name for function in graph_def.library.function}
    for function in graph_def.library.function:
        function.signature.name += suffix
    graph_def.library.ClearField("gradient")
    for node in all_nodes(graph_def):
        if node.op in names:
            node.op += suffix
        for called in references(node):
            if called.name in names:
                called.name += suffix
