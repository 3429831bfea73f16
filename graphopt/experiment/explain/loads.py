"""The load on each ps task, and whether one has more than its share."""

import re
import statistics
from collections import Counter
from dataclasses import dataclass

from graphopt.experiment import summary
from graphopt.experiment.explain.breakdown import Breakdown
from graphopt.experiment.explain.work import SEVERAL, Kind, Step
from graphopt.experiment.result import Measurement, RunResult

_UNEVEN = 1.5  # times an even share
_LEAST_BYTES = 100_000  # above an even share; fewer cost less than one message
_LEAST_OF_STEP = 0.05


@dataclass(frozen=True)
class Load:
    transfers: int
    bytes: int  # sent and received in a step
    stored_bytes: int
    busy_ms: float | None


@dataclass(frozen=True)
class Imbalance:
    task: str
    variable: str | None  # the one that causes at least half of the task's load
    excess_bytes: int  # a step, above an even share
    text: str


def host_name(host: str) -> str:
    """ "ps 0" for "/job:ps/task:0"."""
    return re.sub(r"/(job|task|device):|/replica:0", " ", host).replace("  ", " ").strip()


def ps_tasks(result: RunResult) -> list[str]:
    ends = {end for t in result.baseline.transfers for end in (t.source, t.destination)}
    named = {f"/job:ps/task:{number}" for number in range(result.cluster.get("ps", 0))}
    hosts = {*named, *ends, *result.baseline.stored_bytes, *result.optimized.stored_bytes}
    return sorted((h for h in hosts if h.startswith("/job:ps/")), key=lambda h: (len(h), h))


def loads_of(side: Measurement, tasks: list[str], times: Breakdown | None) -> dict[str, Load]:
    messages, sizes = Counter[str](), Counter[str]()
    for transfer in side.transfers:
        for end in (transfer.source, transfer.destination):
            messages[end] += 1
            sizes[end] += transfer.bytes
    return {
        task: Load(
            messages[task],
            sizes[task],
            side.stored_bytes.get(task, 0),
            times.busy_ms(task) if times else None,
        )
        for task in tasks
    }


def find_imbalance(
    loads: dict[str, Load], result: RunResult, step: Step | None
) -> Imbalance | None:
    side = result.optimized
    if len(loads) < 2 or not side.counted:
        return None
    sizes = {task: float(load.bytes) for task, load in loads.items()}
    if task := _overloaded(sizes, _LEAST_BYTES):
        variable = _most_read(task, side, step)
        excess = round(sizes[task] - statistics.mean(sizes.values()))
        if result.has_bytes:
            return Imbalance(task, variable, excess, _carries(task, loads) + _blame(variable))
        if variable:  # its size is known, where those of other transfers are guesses
            text = f"{host_name(task)} sends the most, above all the variable {variable}, whole."
            return Imbalance(task, variable, excess, text)
    busy = {task: load.busy_ms or 0.0 for task, load in loads.items()}
    if step and side.times and (task := _overloaded(busy, _LEAST_OF_STEP * side.times.median_ms)):
        spent: dict[str, float] = {}
        for op in step.ops:
            if op.task == task and step.kind(op) != Kind.WAITING:
                spent[step.owner(op)] = spent.get(step.owner(op), 0) + op.ms
        variable = _main_cause(spent)
        text = (
            f"{host_name(task)} does {busy[task] / sum(busy.values()):.0%} of the ps tasks' "
            f"work, {busy[task]:.1f} ms a step"
        )
        return Imbalance(task, variable, 0, text + _blame(variable))
    return None


def balance(loads: dict[str, Load], result: RunResult, step: Step | None) -> str | None:
    """What there is to say of tasks that have no imbalance."""
    if len(loads) < 2 or not (result.has_bytes and any(load.bytes for load in loads.values())):
        return None
    task = max(loads, key=lambda each: loads[each].bytes)
    blame = _blame(_most_read(task, result.optimized, step))
    return f"No task has enough extra load to matter. At most, {_carries(task, loads)}{blame}"


def _carries(task: str, loads: dict[str, Load]) -> str:
    own, total = loads[task].bytes, sum(load.bytes for load in loads.values())
    share = f"{own / total:.0%} of the ps tasks' bytes"
    return f"{host_name(task)} carries {share}, {summary.size(own)} a step"


def _most_read(task: str, side: Measurement, step: Step | None) -> str | None:
    return _main_cause(dict(step.bytes_read(task) if step else _sent_whole(side, task)))


def _overloaded(amounts: dict[str, float], least_excess: float) -> str | None:
    task, even = max(amounts, key=amounts.__getitem__), statistics.mean(amounts.values())
    return task if amounts[task] >= max(_UNEVEN * even, even + least_excess) else None


def _sent_whole(side: Measurement, task: str) -> Counter[str]:
    """With no trace, a variable is known by a message of its very size."""
    sent = Counter(transfer.bytes for transfer in side.transfers if transfer.source == task)
    unexplained = sum(size * count for size, count in sent.items())
    read: Counter[str] = Counter()
    for variable in side.variables:
        if variable.host == task and sent[variable.bytes]:
            sent[variable.bytes] -= 1
            read[variable.name] += variable.bytes
    read[SEVERAL] = unexplained - read.total()
    return read


def _main_cause(amounts: dict[str, float]) -> str | None:
    name = max(amounts, key=amounts.__getitem__, default=SEVERAL)
    return name if name != SEVERAL and 0 < sum(amounts.values()) <= 2 * amounts[name] else None


def _blame(variable: str | None) -> str:
    return f", mostly for the variable {variable}." if variable else ", for no one variable."
