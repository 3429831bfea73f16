"""Mirrored workers on this machine, which no other host can reach."""

import contextlib
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any, Self

from graphopt.cluster.child import Child, ChildEnded, Listener
from graphopt.cluster.health import blame
from graphopt.cluster.local import loopback_address
from graphopt.cluster.tasks import Cluster, Task
from graphopt.errors import ClusterError

_GRACE_S = 1.0  # after one worker's error, for the others to end their calls too

_strategy: Any = None  # in a worker's process


class MirroredWorkers(Cluster):
    """`with MirroredWorkers(2) as workers: workers.call(function, *args)`.

    Each worker is a process with a replica on each of `gpus` GPUs, or one on its CPU. On a machine
    without a GPU, CPU:k+1 stands in for GPU:k. Only the first worker's output is shown.
    """

    def __init__(self, count: int, gpus: int = 0, timeout_s: float = 120) -> None:
        super().__init__({"worker": []})
        self._count, self._gpus, self._timeout_s = count, gpus, timeout_s
        self._processes: dict[Task, Child] = {}
        self._held = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self._processes.clear()
        self._held.close()

    def call[T](
        self,
        function: Callable[..., T],
        *args: Any,
        timeout_s: float | None = None,
        progress: Listener | None = None,
    ) -> list[T]:
        """Calls `function(strategy, *args)` on all workers at once, and gives their results.

        With `progress`, the function gets that keyword too; the first worker's calls of it are
        passed on. The first error is raised. Workers that it leaves waiting, or that are late, are
        killed, and the next call starts new ones.
        """
        if not self._processes:
            self._start()
        for process in self._processes.values():
            process.send(_with_strategy, function, *args, reports=progress is not None)
        return self._results(timeout_s or self._timeout_s, progress)

    def pid(self, task: Task) -> int:
        return self._processes[task].pid

    def _start(self) -> None:
        try:
            hold = self._held.enter_context
            self.spec["worker"] = [hold(loopback_address()) for _ in range(self._count)]
            for task in self.tasks:
                self._processes[task] = hold(Child(silent=task.number > 0))
                self._processes[task].send(_join, Cluster(self.spec), task, self._gpus)
            self._results(self._timeout_s, None)
        except BaseException:
            self.__exit__()
            raise

    def _results(self, timeout_s: float, progress: Listener | None) -> list[Any]:
        busy: dict[Any, Task] = {child.fileno(): task for task, child in self._processes.items()}
        results: dict[Task, Any] = {}
        errors: list[Exception] = []
        ended: dict[Task, str] = {}
        deadline = time.monotonic() + timeout_s
        try:
            while busy and (ready := wait(list(busy), max(deadline - time.monotonic(), 0))):
                task = busy[ready[0]]
                try:
                    reply = self._processes[task].receive(None if task.number else progress)
                    if not reply:
                        continue
                    results[task] = reply[0]
                except ChildEnded:
                    ended[task] = "is not running"
                except Exception as error:
                    errors.append(error)
                del busy[ready[0]]
                if errors or ended:
                    deadline = min(deadline, time.monotonic() + _GRACE_S)
        finally:
            if busy or ended:
                self.__exit__()
        if ended:  # the rest may have ended because the first did
            raise ClusterError(blame(self, dict([next(iter(ended.items()))])))
        if errors:
            raise errors[0]
        if busy:
            late = dict.fromkeys(busy.values(), f"took more than {timeout_s:g} s")
            raise ClusterError(blame(self, late))
        return [results[task] for task in self.tasks]


def _join(cluster: Cluster, task: Task, gpus: int) -> None:
    from graphopt.cluster.strategy import mirrored_strategy

    global _strategy
    _strategy = mirrored_strategy(cluster, task, gpus, loopback=True)


def _with_strategy[T](function: Callable[..., T], *args: Any, **keywords: Any) -> T:
    return function(_strategy, *args, **keywords)
