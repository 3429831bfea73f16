"""A cluster of real gRPC tasks on this machine, which no other host can reach."""

import atexit
import contextlib
import functools
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import Self

from graphopt.cluster.tasks import Cluster, Task
from graphopt.errors import ClusterError

_IMPORT_S = 300  # for the launcher to import TensorFlow, which no task's timeout should count


@functools.cache
def start_launcher() -> socket.socket:
    """Starts the process that tasks are forked from. Call it early to hide its import time.

    It serves nothing, is shared by this process's clusters, and ends with this process.
    """
    if sys.platform != "linux":
        raise ClusterError("a local cluster needs Linux; use cluster=remote or mode=optimize")
    _keep_loopback_from_proxies()
    ours, theirs = socket.socketpair()
    with theirs:
        launcher = subprocess.Popen(
            [sys.executable, "-P", "-m", "graphopt.cluster.launcher"],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=None if os.environ.get("GRAPHOPT_TASK_LOGS") else subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for the owner, which then stops the tasks
        )
    atexit.register(launcher.wait)
    atexit.register(ours.shutdown, socket.SHUT_RDWR)
    return ours


def _keep_loopback_from_proxies() -> None:
    """gRPC would send even the local tasks' traffic to a proxy that the environment names."""
    if os.environ.keys() & {"grpc_proxy", "https_proxy", "http_proxy"}:
        exempt = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", ""))  # noqa: SIM112
        os.environ["no_grpc_proxy"] = f"127.0.0.1,{exempt}".rstrip(",")  # noqa: SIM112


class _TaskProcess:
    def __init__(self, settings: object) -> None:
        self._link, theirs = socket.socketpair()
        self._link.settimeout(_IMPORT_S)
        self._lines = self._link.makefile("rw")
        try:
            with theirs:
                socket.send_fds(start_launcher(), [b"."], [theirs.fileno()])
            print(json.dumps(settings), file=self._lines, flush=True)
            self.pid = int(self._lines.readline())
        except OSError, ValueError:
            start_launcher.cache_clear()
            raise ClusterError("cannot start local tasks; GRAPHOPT_TASK_LOGS=1 shows why") from None

    def answer(self, timeout_s: float) -> str:
        self._link.settimeout(max(timeout_s, 0.001))
        try:
            return self._lines.readline().strip() or "its process ended"
        except OSError:
            return "it did not start within cluster.timeout_s"

    def kill(self) -> None:
        if not self._ended(0):  # once it has ended, its id may be another process's
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self._ended(5000)
        self._lines.close()
        self._link.close()

    def _ended(self, wait_ms: int) -> bool:
        hangup = select.poll()
        hangup.register(self._link, select.POLLHUP)
        return bool(hangup.poll(wait_ms))


class LocalCluster(Cluster):
    """`with LocalCluster({"ps": 2, "worker": 1}) as cluster: Session(cluster.target)`.

    Each task outside the job "ps" has `gpus * streams` logical GPUs. On a machine without a GPU,
    CPU:k+1 stands in for GPU:k.
    """

    def __init__(
        self, jobs: Mapping[str, int], gpus: int = 0, streams: int = 1, timeout_s: float = 120
    ) -> None:
        super().__init__({job: [] for job in jobs})
        self._jobs, self._gpus, self._streams = dict(jobs), gpus, streams
        self._timeout_s = timeout_s
        self._processes: dict[Task, _TaskProcess] = {}
        self._ports = contextlib.ExitStack()

    def __enter__(self) -> Self:
        try:
            for job, count in self._jobs.items():
                self.spec[job] = [f"127.0.0.1:{self._reserve_port()}" for _ in range(count)]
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
            self._processes[task] = _TaskProcess([self.spec, task, self._gpus, self._streams])
        deadline = time.monotonic() + self._timeout_s
        for task in tasks:
            answer = self._processes[task].answer(deadline - time.monotonic())
            if answer != "ready":
                raise ClusterError(f"{self.describe(task)} failed: {answer}")

    def kill(self, task: Task) -> None:
        self._processes.pop(task).kill()

    def pid(self, task: Task) -> int:
        return self._processes[task].pid

    def _reserve_port(self) -> int:
        """Held bound but not listening: our task can take the port, and the kernel skips it."""
        holder = self._ports.enter_context(socket.socket())
        holder.bind(("127.0.0.1", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return int(holder.getsockname()[1])
