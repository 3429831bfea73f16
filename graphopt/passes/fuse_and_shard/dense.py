"""Finds the dense variables that make one ps task much busier than the rest, and splits them."""

from collections import Counter

from graphopt.analysis.effects import initializers, step_nodes
from graphopt.analysis.frames import TOP, frames
from graphopt.analysis.placement import placement
from graphopt.analysis.shapes import shapes, static, variable_of
from graphopt.analysis.traffic import crossings
from graphopt.graph import ops
from graphopt.graph.graph import Graph
from graphopt.graph.node import Node
from graphopt.pass_report import PassReport
from graphopt.passes.fuse_and_shard import Settings
from graphopt.passes.fuse_and_shard.groups import (
    ASSIGNS,
    COPY_HINT,
    DENSE_UPDATE,
    PROBES,
    NotUnderstood,
    VariableGroup,
    check_movable,
)
from graphopt.passes.fuse_and_shard.layouts import Shard, bytes_of, split

_BUSY = 2  # times the mean traffic of the other tasks
_READS = ("ReadVariableOp", "Identity")


def dense_shards(graph: Graph, settings: Settings, report: PassReport) -> list[Shard]:
    where, known = placement(graph), shapes(graph)
    load = dict.fromkeys(where.servers(), 0)
    if len(load) < 2 or (settings.num_shards or 0) < 2:
        return []
    sent_whole = Counter[Node]()
    for crossing in (each for each in crossings(graph) if not each.is_control):
        size, source = known.estimated_bytes(crossing.tensor), crossing.tensor
        for end in load.keys() & {crossing.source, crossing.destination}:
            load[end] += size
        while source.node.op in _READS:
            source = source.node.inputs[0]
        if (variable := variable_of(source)) and crossing.source in load:
            sent_whole[variable] += size

    shards, moved = [], {new.handle for new in graph.new_variables}
    for variable, size in sent_whole.most_common():
        host, shape = where.host(variable), static(known.stored(variable.output()))
        if variable in moved or host not in load or not shape or shape[0] < 2 or not all(shape):
            continue
        group, total = VariableGroup([variable], shape), sum(load.values())
        is_busy = load[host] > _BUSY * (total - load[host]) / (len(load) - 1)
        if not is_busy or bytes_of((group,)) < settings.min_bytes:
            continue
        busy = f"{host} carried {load[host] / total:.0%} of the ps traffic"
        try:
            is_trained = _collect(graph, group)
        except NotUnderstood as error:
            report.skip(variable.name, f"{busy}, but the variable {error}")
            continue
        traffic = size + is_trained * bytes_of((group,))
        load[host] -= traffic
        own = split(graph, (group,), settings, load, traffic)
        report.rewrote("variable sharded", variable.name, f"{len(own)} shards; {busy}")
        shards += own
        moved.update(group.variables)
    return shards


def _collect(graph: Graph, group: VariableGroup) -> bool:
    """Adds the optimizer's slots and the step's reads. Gives whether the step updates it."""
    step, where, is_trained = step_nodes(graph), placement(graph), False
    for variable in group.variables:
        check_movable(graph, variable)
        if shapes(graph).stored(variable.output()) != group.shape:
            raise NotUnderstood(variable, "of another shape is updated with it")
        for user in graph.consumers(variable.output()):
            if frames(graph).of(user) != TOP or user.op in ops.CONTROL_FLOW:
                raise NotUnderstood(user, "uses it in a loop or a branch")
            if DENSE_UPDATE.fullmatch(user.op) and variable.output() in user.handles():
                _check_update(graph, user, group)
                slots = (handle.node for handle in user.handles())
                group.variables += [slot for slot in slots if slot not in group.variables]
                is_trained |= user in step
            elif user.op in ASSIGNS and user.inputs[0].node is variable:
                if user in step and user not in initializers(graph):
                    raise NotUnderstood(user, "writes all of it in the step")
                if user.dtypes and graph.consumers(user.output()):
                    raise NotUnderstood(user)
            elif user.handles() and user.op not in {*PROBES, COPY_HINT, "ReadVariableOp"}:
                raise NotUnderstood(user)
            elif user in step and user.op not in {*PROBES, COPY_HINT}:
                _add_read(graph, user, group)
    if any(where.device(variable).type not in (None, "CPU") for variable in group.variables):
        raise NotUnderstood(group.variables[0], "of it is on a GPU")
    return is_trained


def _check_update(graph: Graph, update: Node, group: VariableGroup) -> None:
    where = placement(graph)
    if update.dtypes and (update in graph.pinned or graph.consumers(update.output())):
        raise NotUnderstood(update, "hands on the new value")
    for tensor in update.inputs:
        if tensor in update.handles():
            if tensor.node.op not in ops.VARIABLES:
                raise NotUnderstood(update)
        elif (rank := shapes(graph).rank(tensor)) not in (0, len(group.shape)):
            raise NotUnderstood(update, "takes a value of unknown rank")
        elif rank and where.host(tensor.node) == where.host(update):
            raise NotUnderstood(tensor.node, "makes its update on its own task")


def _add_read(graph: Graph, first: Node, group: VariableGroup) -> None:
    """The shards are joined where the value is used, or they would meet on the busy task."""
    where, step = placement(graph), step_nodes(graph)
    own, reads, users = where.host(group.variables[0]), [], []
    pending = [first]
    for node in pending:
        if node.op in _READS and where.host(node) == own:
            reads.append(node)
            pending += [user for user in graph.consumers(node.output()) if user in step]
        elif where.host(node) == own:
            raise NotUnderstood(node, "uses all of it on its own task")
        else:
            users.append(node)
    if users:
        group.read_on.update(dict.fromkeys(reads or users, where[users[0]].cpu))
