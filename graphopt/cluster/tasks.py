"""The addresses of a cluster's tasks."""

from dataclasses import dataclass
from typing import NamedTuple

MIRRORED_JOBS = ("chief", "worker")  # an evaluator takes no part in their steps


class Task(NamedTuple):
    job: str
    number: int

    def __str__(self) -> str:
        return f"/job:{self.job}/task:{self.number}"


@dataclass
class Cluster:
    spec: dict[str, list[str]]  # each job's "host:port"s, as tf.train.ClusterSpec takes them

    @property
    def shape(self) -> dict[str, int]:
        return {job: len(addresses) for job, addresses in self.spec.items()}

    @property
    def summary(self) -> str:
        return ", ".join(f"{count} {job}" for job, count in self.shape.items())

    @property
    def tasks(self) -> list[Task]:
        return [Task(job, number) for job, count in self.shape.items() for number in range(count)]

    @property
    def target(self) -> str:
        """A session target: the first worker, or the first task where there is no such job."""
        return self.target_of(Task("worker", 0) if "worker" in self.spec else self.tasks[0])

    def address(self, task: Task) -> str:
        return self.spec[task.job][task.number]

    def target_of(self, task: Task) -> str:
        return f"grpc://{self.address(task)}"

    def describe(self, task: Task) -> str:
        return f"{task} at {self.address(task)}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def is_loopback(address: str) -> bool:
    return split_address(address)[0] in ("localhost", "127.0.0.1", "::1")
