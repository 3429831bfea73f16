"""Starts one task's tf.distribute.Server in this process."""

import contextlib
import os
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from graphopt.cluster.tasks import Cluster, Task, split_address
from graphopt.errors import ClusterError
from graphopt.graph.streams import session_config


def start_server(
    cluster: Cluster, task: Task, gpus: int = 0, streams: int = 1, loopback: bool = False
) -> Any:
    """Serves `task` until the process ends, with `streams` logical devices for each GPU."""
    config = _device_config(0 if task.job == "ps" else gpus, streams)
    try:
        server = tf.distribute.Server(
            cluster.spec, task.job, task.number, protocol="grpc", config=config, start=False
        )
    except tf.errors.UnknownError:
        raise ClusterError(f"cannot serve {cluster.describe(task)}: the port is taken") from None
    if loopback:
        confine_to_loopback(split_address(cluster.address(task))[1])
    server.start()
    return server


def gpus_present() -> int:
    return len(tf.config.list_physical_devices("GPU"))


def require_gpus(gpus: int) -> None:
    if (present := gpus_present()) < gpus:
        raise ClusterError(f"the run needs {gpus} GPUs on a worker; this machine has {present}")


def _device_config(gpus: int, streams: int) -> Any:
    """Logical GPUs, or without a GPU their stand-ins: CPU:1 for GPU:0, CPU:2 for GPU:1..."""
    if not (gpus and gpus_present()):
        return tf.compat.v1.ConfigProto(device_count={"CPU": 1 + gpus * streams, "GPU": 0})
    require_gpus(gpus)
    config = session_config(streams)
    config.gpu_options.allow_growth = True  # local workers share the GPUs
    config.gpu_options.visible_device_list = ",".join(map(str, range(gpus)))
    return config


@contextlib.contextmanager
def kept_on_loopback(port: int) -> Iterator[None]:
    """For a strategy, which starts a server, offers no hook, and returns only once it has heard
    from every task. A thread confines the server in the meantime."""
    connected = threading.Event()

    def watch() -> None:
        while not (bind_listeners_to_loopback(port) or connected.wait(0.0002)):
            pass

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        connected.set()
        watcher.join()
    confine_to_loopback(port)


def confine_to_loopback(port: int) -> None:
    """TensorFlow listens on every interface, whatever host its address names."""
    if not bind_listeners_to_loopback(port):
        raise ClusterError("cannot keep a task on loopback: that needs Linux 5.7 or later")
    if _has_outside_peer(port):
        raise ClusterError(f"another host connected to port {port} while its task was starting")


def bind_listeners_to_loopback(port: int) -> bool:
    """Whether this process has a socket listening on the port, and now on loopback alone."""
    confined = False
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # not a socket, or not one that we may bind
            found = socket.socket(fileno=int(descriptor))
            try:
                listens = found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if listens and found.family != socket.AF_UNIX and found.getsockname()[1] == port:
                    if found.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16) != b"lo\0":
                        found.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
                    confined = True
            finally:
                found.detach()
    return confined


def _has_outside_peer(port: int) -> bool:
    """Whether a connection came in during the moment before the port was confined."""
    established, half_open = "01", "03"
    for table in Path("/proc/net").glob("tcp*"):
        for row in table.read_text().splitlines()[1:]:
            local, peer, state = row.split()[1:4]
            ours = local.endswith(f":{port:04X}") and state in (established, half_open)
            if ours and local.partition(":")[0] != peer.partition(":")[0]:
                return True
    return False
