"""The process that local tasks are forked from, so that TensorFlow is imported only once.

It runs no TensorFlow op itself, so there is no thread pool, gRPC channel or CUDA context for a
fork to break. Each request is a socket that arrives on standard input; the task forked for it
reads its settings there, answers there, and lives only as long as that socket is open.
"""

import contextlib
import json
import os
import select
import signal
import socket
import sys
import threading

from graphopt.cluster.tasks import Cluster, Task
from graphopt.errors import ClusterError


def main() -> None:
    threading.Thread(target=_end_with_owner, daemon=True).start()
    from graphopt.cluster.server import start_server

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the tasks
    requests = socket.socket(fileno=sys.stdin.fileno())
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as link:
            if os.fork():
                continue
            try:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                with link.makefile("rw") as lines:
                    print(os.getpid(), file=lines, flush=True)
                    spec, task, gpus, streams = json.loads(lines.readline())
                    try:
                        _server = start_server(Cluster(spec), Task(*task), gpus, streams, True)
                    except ClusterError as error:
                        print(error, file=lines, flush=True)
                    else:
                        print("ready", file=lines, flush=True)
                        with contextlib.suppress(OSError):
                            lines.read()
            finally:
                os._exit(0)
    _end_with_owner()


def _end_with_owner() -> None:
    """However the owner ends, its socket closes. SIGKILL also ends a task that is frozen."""
    hangup = select.poll()
    hangup.register(sys.stdin, select.POLLHUP)
    hangup.poll()
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
