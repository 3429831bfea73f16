"""A Python process to call functions in, for work that changes TensorFlow's state for good."""

import os
import select
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Self

from graphopt.cluster.quiet import import_tensorflow
from graphopt.errors import ClusterError, GraphOptError


class Child:
    """`with Child() as child: child.call(function, *args)`. It ends when this process does."""

    def __init__(self) -> None:
        self._link, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the owner, which then stops it
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        self._link.close()

    def call[T](
        self, function: Callable[..., T], *args: Any, progress: Callable[..., None] | None = None
    ) -> T:
        """All must be picklable but `progress`, which the function gets by that keyword."""
        try:
            self._link.send((function, args, progress is not None))
            while (reply := self._link.recv())[0] == "progress" and progress:
                progress(*reply[1])
        except EOFError, ConnectionError:
            status = self._process.wait()
            raise ClusterError(f"the coordinator's process ended with status {status}") from None
        if reply[0] == "error":
            raise reply[1]
        result: T = reply[1]
        return result


def _serve(link: Connection[Any, Any]) -> None:
    def progress(*args: Any) -> None:
        link.send(("progress", args))

    while True:
        reply: tuple[str, object]
        try:
            function, args, reports = link.recv()
            reply = "result", function(*args, **({"progress": progress} if reports else {}))
        except EOFError:
            os._exit(0)
        except GraphOptError as error:
            reply = "error", error
        except BaseException:
            reply = "error", RuntimeError(f"in the child process:\n{traceback.format_exc()}")
        sys.stdout.flush()
        link.send(reply)


def _end_with_owner(descriptor: int) -> None:
    hangup = select.poll()
    hangup.register(descriptor, select.POLLHUP)
    hangup.poll()
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with_owner, args=[int(sys.argv[1])], daemon=True).start()
    import_tensorflow()
    _serve(Connection(int(sys.argv[1])))
