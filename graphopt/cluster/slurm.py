"""Where Slurm has put a job's tasks.

TensorFlow's resolver sorts the hosts as text, which puts node10 before node8. Slurm numbers its
tasks in the order of its own list.
"""

import itertools
import os
import re

from graphopt.config.cluster import MAX_TASKS
from graphopt.errors import ConfigError

_MOST = 2 * MAX_TASKS  # of two jobs
_RANGES = re.compile(r"\[([^\]]*)\]")


def slurm_tasks(port: int) -> tuple[list[str], int]:
    """Each task's address, host by host, and this process's place among them."""
    nodes = _variable("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST")
    per_node = _variable("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
    try:
        hosts, counts = _hosts(nodes), _counts(per_node)
        addresses = [
            f"{host}:{port + slot}"
            for host, count in zip(hosts, counts, strict=True)
            for slot in _limited(range(count))
        ]
        # Unlike the rank, these two also hold where `srun` deals tasks out to hosts in turn.
        node, slot = os.environ.get("SLURM_NODEID"), os.environ.get("SLURM_LOCALID")
        own = sum(counts[: int(node)]) + int(slot) if node and slot else None
        own = int(_variable("SLURM_PROCID")) if own is None else own
        return addresses, range(len(addresses)).index(own)
    except ValueError:
        raise ConfigError(
            f"cluster.spec=slurm: cannot find this task among the nodes {nodes:.80} "
            f"with the tasks {per_node:.80}"
        ) from None


def _variable(*names: str) -> str:
    """A step's own, or in a batch script the job's."""
    if found := next(filter(None, map(os.environ.get, names)), None):
        return found
    raise ConfigError(f"cluster.spec=slurm needs a Slurm job: {names[-1]} is not set")


def _hosts(nodes: str) -> list[str]:
    """As in "node[8-11],rack[1-2]-gpu[01,03]"."""
    hosts: list[str] = []
    for name in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", nodes):
        pieces = enumerate(_RANGES.split(name))
        choices = [_numbers(piece) if index % 2 else [piece] for index, piece in pieces]
        hosts += map("".join, itertools.islice(itertools.product(*choices), _MOST + 1))
    return _limited(hosts)


def _numbers(ranges: str) -> list[str]:
    bounds = (each.split("-") for each in ranges.split(","))
    return [
        str(number).zfill(len(ends[0]))
        for ends in bounds
        for number in _limited(range(int(ends[0]), int(ends[-1]) + 1))
    ]


def _counts(per_node: str) -> list[int]:
    """As in "2(x3),1"."""
    parts = (part.removesuffix(")").partition("(x") for part in per_node.split(","))
    return [int(count) for count, _, times in parts for _ in _limited(range(int(times or 1)))]


def _limited[T: (range, list[str])](items: T) -> T:
    if items[_MOST:]:
        raise ConfigError(f"cluster.spec=slurm: a cluster has at most {_MOST} tasks")
    return items
