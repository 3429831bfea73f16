"""The process that children are forked from, so that TensorFlow is imported only once.

It runs no TensorFlow op itself, so there is no thread pool, gRPC channel or CUDA context for a
fork to break. Each request is a socket that arrives on standard input, with the descriptors for
the child's output. The child forked for it takes its calls there, and answers there.
"""

import contextlib
import gc
import os
import select
import signal
import socket
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from graphopt.cluster.quiet import import_tensorflow
from graphopt.errors import GraphOptError


def main() -> None:
    threading.Thread(target=_end_with_owner, daemon=True).start()
    import_tensorflow()
    gc.freeze()  # or each child's collector would walk, and so copy, all of TensorFlow's objects
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the children
    requests = socket.socket(fileno=sys.stdin.fileno())
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        if not os.fork():
            try:
                _become_child(*descriptors)
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
    _end_with_owner()


def _become_child(descriptor: int, *outputs: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for standard, replacement in enumerate([os.open(os.devnull, os.O_RDONLY), *outputs]):
        os.dup2(replacement, standard)
        os.close(replacement)
    os.set_inheritable(descriptor, False)
    np.random.seed()  # or every child would draw the same numbers
    link: Connection[Any, Any] = Connection(descriptor)
    link.send(os.getpid())
    folder, sys.path[:], environment = link.recv()
    with contextlib.suppress(OSError):
        os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    _serve(link)


def _serve(link: Connection[Any, Any]) -> None:
    def progress(*args: Any) -> None:
        link.send(("progress", args))

    while True:
        reply: tuple[str, object]
        try:
            function, args, reports = link.recv()
            reply = "result", function(*args, **({"progress": progress} if reports else {}))
        except GraphOptError as error:
            reply = "error", error
        except BaseException:
            reply = "error", RuntimeError(f"in the child process:\n{traceback.format_exc()}")
        sys.stdout.flush()
        link.send(reply)  # fails, and so ends this process, once the owner has let go


def _end_with_owner() -> None:
    """However the owner ends, its socket closes. SIGKILL also ends a child that is frozen."""
    hangup = select.poll()
    hangup.register(sys.stdin, select.POLLHUP)
    hangup.poll()
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
