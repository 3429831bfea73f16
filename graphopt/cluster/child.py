"""A Python process to call functions in, for work that changes TensorFlow's state for good."""

import atexit
import contextlib
import functools
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from multiprocessing import Pipe
from typing import Any, Self

import cloudpickle

from graphopt.errors import ClusterError

_IMPORT_S = 300  # for the launcher to import TensorFlow, which no task's timeout should count
_STDOUT, _STDERR = 1, 2

type Listener = Callable[..., None]


@functools.cache
def start_launcher() -> socket.socket:
    """Starts the process that children are forked from. Call it early to hide its import time.

    It serves nothing, is shared by this process's children, and ends with this process.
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
            start_new_session=True,  # Ctrl-C is for the owner, which then stops its children
        )
    atexit.register(launcher.wait)
    atexit.register(ours.shutdown, socket.SHUT_RDWR)
    return ours


def _keep_loopback_from_proxies() -> None:
    """gRPC would send even the local tasks' traffic to a proxy that the environment names."""
    if os.environ.keys() & {"grpc_proxy", "https_proxy", "http_proxy"}:
        exempt = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", ""))  # noqa: SIM112
        os.environ["no_grpc_proxy"] = f"127.0.0.1,{exempt}".rstrip(",")  # noqa: SIM112


class ChildEnded(ClusterError):
    """The process ended while a call was under way."""


class Child:
    """`with Child() as child: child.call(function, *args)`. It ends when this process does.

    It starts in this process's folder and environment, and unless `silent`, shares its output.
    """

    def __init__(self, silent: bool = False) -> None:
        self._link, theirs = Pipe()
        try:
            with theirs:
                outputs = [] if silent else [_STDOUT, _STDERR]
                socket.send_fds(start_launcher(), [b"."], [theirs.fileno(), *outputs])
            if not self._link.poll(_IMPORT_S):
                raise TimeoutError
            self.pid: int = self._link.recv()
            self._link.send((os.getcwd(), sys.path, dict(os.environ)))
        except OSError, EOFError:
            start_launcher.cache_clear()
            raise ClusterError("cannot start local tasks; GRAPHOPT_TASK_LOGS=1 shows why") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def fileno(self) -> int:
        """Readable when `receive` would not wait."""
        return self._link.fileno()

    def call[T](
        self, function: Callable[..., T], *args: Any, progress: Listener | None = None
    ) -> T:
        """All must be picklable but `progress`, which the function gets by that keyword."""
        self.send(function, *args, reports=progress is not None)
        while not (reply := self.receive(progress)):
            pass
        result: T = reply[0]
        return result

    def send(self, function: Callable[..., Any], *args: Any, reports: bool = False) -> None:
        """Starts a call."""
        with contextlib.suppress(ConnectionError):  # `receive` tells
            self._link.send_bytes(cloudpickle.dumps((function, args, reports)))

    def receive(self, progress: Listener | None = None) -> tuple[Any, ...]:
        """Takes the call's next message. Gives `(result,)` if that was its last, or else `()`."""
        try:
            kind, content = self._link.recv()
        except EOFError, ConnectionError:
            raise ChildEnded("the process that ran the step ended without a word") from None
        if kind == "error":
            raise content
        if kind == "result":
            return (content,)
        if progress:
            progress(*content)
        return ()

    def kill(self) -> None:
        if not self._ended(0):  # once it has ended, its id may be another process's
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
            self._ended(5000)
        self._link.close()

    def _ended(self, wait_ms: int) -> bool:
        if self._link.closed:
            return True
        hangup = select.poll()
        hangup.register(self._link, select.POLLHUP)
        return bool(hangup.poll(wait_ms))
