"""Finds out whether tasks are there, without the unbounded waits of TensorFlow's own calls."""

import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from functools import partial

from graphopt.cluster.tasks import Cluster, Task, split_address
from graphopt.errors import ClusterError

PROBE_S = 2.0
# How every HTTP/2 conversation opens. The kernel accepts a connection for a frozen process too,
# so only a reply shows that the task is alive.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_SETTINGS_FRAME = b"\x04"
_SILENT = "does not answer (frozen, or cut off)"


def in_background[T](work: Callable[[], T]) -> Future[T]:
    """Unlike an executor's thread, this one does not hold up the exit if `work` never returns."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def ailments(cluster: Cluster, tasks: Iterable[Task]) -> dict[Task, str]:
    """What is wrong with each task that does not answer."""
    probes = {task: in_background(partial(_probe, cluster.address(task))) for task in tasks}
    wait(probes.values(), PROBE_S)
    found = {task: probe.result() if probe.done() else _SILENT for task, probe in probes.items()}
    return {task: ailment for task, ailment in found.items() if ailment}


def wait_for_tasks(cluster: Cluster, tasks: Iterable[Task], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while absent := ailments(cluster, tasks):
        if time.monotonic() > deadline:
            raise ClusterError(f"after cluster.timeout_s={timeout_s:g}, {blame(cluster, absent)}")
        tasks = absent
        time.sleep(0.2)


def blame(cluster: Cluster, ailing: Mapping[Task, str]) -> str:
    lines = [f"{cluster.describe(task)} {ailment}" for task, ailment in ailing.items()]
    return "; ".join(lines[:3]) + (f"; and {len(lines) - 3} more" if lines[3:] else "")


def _probe(address: str) -> str | None:
    try:
        with socket.create_connection(split_address(address), PROBE_S) as connection:
            connection.sendall(_GREETING)
            reply = connection.recv(9, socket.MSG_WAITALL)
    except TimeoutError:
        return _SILENT
    except ConnectionError:
        return "is not running"
    except OSError as error:
        return f"cannot be reached ({error.strerror})"
    return None if reply[3:4] == _SETTINGS_FRAME else "is not a TensorFlow server"
