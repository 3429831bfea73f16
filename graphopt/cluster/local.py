"""A cluster of real gRPC tasks on this machine, which no other host can reach."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import wait
from typing import Any, Self

from graphopt.cluster.child import Child, ChildEnded, start_launcher
from graphopt.cluster.tasks import Cluster, Task
from graphopt.errors import ClusterError

__all__ = ["LocalCluster", "loopback_address", "start_launcher"]

_servers: list[Any] = []  # in a task's process: a server stops when nothing refers to it


@contextlib.contextmanager
def loopback_address() -> Iterator[str]:
    """Its port is bound but not listening: our task can take it, and the kernel skips it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield f"127.0.0.1:{holder.getsockname()[1]}"


class LocalCluster(Cluster):
    """`with LocalCluster({"ps": 2, "worker": 1}) as cluster: Session(cluster.target)`.

    Each task outside the job "ps" has `gpus * streams` logical GPUs. On a machine without a GPU,
    CPU:k+1 stands in for GPU:k.
    """

    def __init__(
        self,
        jobs: Mapping[str, int],
        gpus: int = 0,
        streams: int = 1,
        timeout_s: float = 120,
        op_libraries: Sequence[str] = (),
    ) -> None:
        super().__init__({job: [] for job in jobs})
        self._jobs, self._gpus, self._streams = dict(jobs), gpus, streams
        self._timeout_s = timeout_s
        self._op_libraries = [os.path.abspath(os.path.expanduser(each)) for each in op_libraries]
        self._processes: dict[Task, Child] = {}
        self._ports = contextlib.ExitStack()

    def __enter__(self) -> Self:
        try:
            for job, count in self._jobs.items():
                self.spec[job] = [
                    self._ports.enter_context(loopback_address()) for _ in range(count)
                ]
            self.start(*self.tasks)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for task in list(self._processes):
            self.kill(task)
        self._ports.close()

    def start(self, *tasks: Task) -> None:
        """Starts tasks, or starts them again after `kill`, and waits until they serve."""
        for task in tasks:
            self._processes[task] = Child(silent=True)
            self._processes[task].send(
                _serve, Cluster(self.spec), task, self._gpus, self._streams, self._op_libraries
            )
        deadline = time.monotonic() + self._timeout_s
        for task in tasks:
            try:
                if not wait([self._processes[task].fileno()], max(deadline - time.monotonic(), 0)):
                    raise ClusterError("it did not start within cluster.timeout_s")
                self._processes[task].receive()
            except ClusterError as error:
                cause = "its process ended" if isinstance(error, ChildEnded) else error
                raise ClusterError(f"{self.describe(task)} failed: {cause}") from None

    def kill(self, task: Task) -> None:
        self._processes.pop(task).kill()

    def pid(self, task: Task) -> int:
        return self._processes[task].pid


def _serve(cluster: Cluster, task: Task, gpus: int, streams: int, op_libraries: list[str]) -> None:
    from graphopt.cluster.server import start_server
    from graphopt.graph.ops import load_libraries

    load_libraries(op_libraries)
    _servers.append(start_server(cluster, task, gpus, streams, loopback=True))
