"""Puts a deadline on calls to a cluster, and turns their failures into short errors."""

import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, wait
from functools import partial
from typing import Any

import tensorflow as tf

from graphopt.cluster.devices import task_of
from graphopt.cluster.health import PROBE_S, ailments, blame, in_background
from graphopt.cluster.tasks import Cluster, Task
from graphopt.errors import ClusterError, GraphOptError, WorkloadError

Beat = Callable[[], None]

# How long to wait for a session to close. Once the request is in, the tasks finish it unwatched.
_CLOSE_S = 10.0
_CLOSE_AFTER_INTERRUPT_S = 3.0
_CLOSE_AFTER_FAULT_S = 0.5

_INPUT_OP = re.compile(r"IteratorGetNext|MakeIterator|OneShotIterator|ReaderRead|End of sequence")
_OWN_BATCHES = (
    ". That is the input pipeline, which must repeat and run on the cluster's tasks; a graph can "
    "be given its iterator's outputs in workload.batches instead"
)


class Watchdog:
    """TensorFlow's calls ignore Ctrl-C and can outlast their own timeouts, so they run in threads.

    `tasks` are those that the run uses; `client` is the one that its sessions connect to.
    """

    def __init__(
        self, cluster: Cluster, tasks: Sequence[Task], client: Task, timeout_s: float
    ) -> None:
        self.cluster, self.tasks, self.client, self.timeout_s = cluster, tasks, client, timeout_s
        self._close_s = _CLOSE_S
        self._incarnations: dict[str, int] = {}

    def call[T](self, what: str, work: Callable[[], T]) -> T:
        return self.call_all(what, [lambda _: work()])[0]

    def call_all[T](self, what: str, works: Sequence[Callable[[Beat], T]]) -> list[T]:
        """Runs `works` at once. Each time one calls its argument, the deadline starts anew."""
        last_beat, given_up = time.monotonic(), False

        def beat() -> None:
            nonlocal last_beat
            if given_up:
                raise CancelledError
            last_beat = time.monotonic()

        futures = [in_background(partial(work, beat)) for work in works]
        try:
            while (left := last_beat + self.timeout_s - time.monotonic()) > 0:
                done, running = wait(futures, left, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                if not running:
                    return [future.result() for future in futures]
            failure = None
        except tf.errors.OpError as error:
            failure = error
        except KeyboardInterrupt:
            self._close_s = _CLOSE_AFTER_INTERRUPT_S
            raise
        finally:
            given_up = True
        raise self._explain(what, failure)

    def close(self, session: Any) -> None:
        """Frees what the session holds on the tasks, as far as they still answer."""
        wait([in_background(session.close)], self._close_s)

    def session_config(self, tasks: Sequence[Task] | None = None) -> Any:
        """Settings under which a session keeps clear of any other job on the cluster."""
        return tf.compat.v1.ConfigProto(
            isolate_session_state=True,  # its own variables, tables and queues, freed on close
            device_filters=[str(task) for task in tasks or self.tasks],
            operation_timeout_in_ms=int(self.timeout_s * 1000),
            allow_soft_placement=True,  # for ops without a GPU kernel; devices are checked apart
        )

    def list_devices(self) -> list[str]:
        """The devices that the client task sees."""
        self._incarnations = self.call("listing devices", partial(self._devices, self.tasks))
        return list(self._incarnations)

    def _devices(self, tasks: Sequence[Task]) -> dict[str, int]:
        """With the number that each drew when its task started. Blocks if one is out of reach."""
        target = self.cluster.target_of(self.client)
        with tf.Graph().as_default() as graph:
            nothing = tf.no_op()
        session = tf.compat.v1.Session(target, graph, self.session_config(tasks))
        try:
            session.run(nothing)  # `list_devices` would keep the GIL while it waits for a task
            return {device.name: device.incarnation for device in session.list_devices()}
        finally:
            self.close(session)

    def _explain(self, what: str, error: Any) -> GraphOptError:
        """`error` is TensorFlow's, or None where the deadline passed."""
        late = error is None or isinstance(error, tf.errors.DeadlineExceededError)
        lost = isinstance(error, tf.errors.UnavailableError | tf.errors.AbortedError)
        ailing = ailments(self.cluster, self.tasks)
        if not (ailing or late or lost):
            hint = _OWN_BATCHES if _INPUT_OP.search(error.message) else ""
            return WorkloadError(f"{what} failed: {_gist(error)}{hint}")
        self._close_s = _CLOSE_AFTER_FAULT_S
        if ailing := ailing or self._ask_client():
            return ClusterError(f"{what} failed: {blame(self.cluster, ailing)}")
        if late:
            return ClusterError(
                f"{what} took more than cluster.timeout_s={self.timeout_s:g}, though every task "
                "answers. Raise it, unless the graph waits on an empty queue"
            )
        return ClusterError(f"{what} lost its connection: {_gist(error)}")

    def _ask_client(self) -> dict[Task, str]:
        """What is wrong, as the client task sees it, with tasks that do answer this process."""
        calls = {
            task: in_background(partial(self._devices, [self.client, task])) for task in self.tasks
        }
        wait(calls.values(), PROBE_S)
        seen = {task: c.result() for task, c in calls.items() if c.done() and not c.exception()}
        if self.client not in seen:  # it is too busy to tell
            return {}
        cut_off = f"is cut off from {self.cluster.describe(self.client)}"
        return {task: cut_off for task in self.tasks if task not in seen} | {
            task: "was restarted"
            for task, devices in seen.items()
            for name, incarnation in devices.items()
            if task_of(name) == task and self._incarnations.get(name, incarnation) != incarnation
        }


def _gist(error: Any) -> str:
    """The runtime's own words, without the Python stack and gRPC's debugging data."""
    while isinstance(error.__context__, tf.errors.OpError):
        error = error.__context__
    message = error.message.partition("Additional GRPC error")[0]
    message = re.sub(r"\[\[\{\{node (\S+?)\}\}\]\]", r"(node \1)", message)
    return " ".join(message.split())[:400]
