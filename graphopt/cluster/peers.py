"""Mirrored workers each run the same program. This lets them take the same decisions."""

import contextlib
import itertools
import json
import time
from functools import partial
from typing import Any

import tensorflow as tf

from graphopt import tf_private
from graphopt.cluster.health import ailments, blame, in_background
from graphopt.cluster.tasks import MIRRORED_JOBS, Cluster, Task
from graphopt.errors import ClusterError

_POLL_S = 1.0  # Ctrl-C is seen only between two waits
_FAREWELL_S = 5.0
_GONE = "has given up, and its own output says why"
_rounds = itertools.count()


class Peers:
    """A process that has none. Values must be JSON data, and a tuple comes back as a list."""

    is_first = True

    def share[T](self, value: T) -> list[T]:
        """Each worker's value, in the same order on all."""
        return [value]

    def merge(self, found: dict[str, str]) -> dict[str, str]:
        """What any worker found."""
        return {key: text for each in self.share(found) for key, text in each.items()}

    def leave(self) -> None:
        """Waits a moment, so that this process does not end before the others have heard it."""


ALONE = Peers()


class _Workers(Peers):
    """They talk through the strategy's coordination service, which unlike a collective works
    whatever steps are under way, and can time out."""

    def __init__(self, cluster: Cluster, own: Task, timeout_s: float) -> None:
        self._cluster, self._own, self._timeout_s = cluster, own, timeout_s
        self._tasks = sorted(task for task in cluster.tasks if task.job in MIRRORED_JOBS)
        self.is_first = own == self._tasks[0]
        self._is_over = False

    def share[T](self, value: T) -> list[T]:
        said = self._round([value], self._timeout_s)
        if gone := {task: _GONE for task, words in said.items() if not words}:
            self._is_over = True
            raise ClusterError(blame(self._cluster, gone))
        return [value for (value,) in said.values()]

    def leave(self) -> None:
        if not self._is_over:
            with contextlib.suppress(ClusterError):
                self._round([], _FAREWELL_S)

    def _round(self, words: list[Any], timeout_s: float) -> dict[Task, list[Any]]:
        """A worker that says nothing is leaving."""
        key, deadline = f"graphopt/{next(_rounds)}", time.monotonic() + timeout_s
        # This has no deadline. Reading it back has one, and shows that it arrived.
        in_background(partial(tf_private.publish, f"{key}{self._own}", json.dumps(words)))
        try:
            return {task: json.loads(self._read(key, task, deadline)) for task in self._tasks}
        except tf.errors.OpError as error:
            cause = blame(self._cluster, ailments(self._cluster, self._tasks))
            raise ClusterError(f"the workers lost touch: {cause or error.message}") from None

    def _read(self, key: str, task: Task, deadline: float) -> str:
        while time.monotonic() < deadline:
            with contextlib.suppress(tf.errors.DeadlineExceededError):
                return tf_private.published(f"{key}{task}", _POLL_S)
        absent = {task: "did not come this far; every worker must run the same program"}
        cause = blame(self._cluster, ailments(self._cluster, self._tasks) or absent)
        raise ClusterError(f"after {self._timeout_s:g} s, {cause}")


def find_peers(timeout_s: float) -> Peers:
    """The workers of this process's MultiWorkerMirroredStrategy, if it has one."""
    if (server := tf_private.collective_server()) is None:
        return ALONE
    cluster = Cluster(tf.train.ClusterSpec(server.cluster).as_dict())
    return _Workers(cluster, Task(server.job_name, server.task_index), timeout_s)
