"""Steps a `tf.function` on one of several mirrored workers, which all do the same at once."""

from functools import partial
from typing import Any

import tensorflow as tf

from graphopt import tf_private
from graphopt.cluster.collectives import collectives_run
from graphopt.cluster.stepper import Observation
from graphopt.cluster.tasks import Cluster, Task
from graphopt.cluster.traced import TracedStepper, Variables
from graphopt.cluster.watchdog import Watchdog
from graphopt.pass_report import Transfer

_EVERYONE = "all replicas"


class WorkerWatchdog(Watchdog):
    def __init__(self, cluster: Cluster, own: Task, timeout_s: float) -> None:
        serving = cluster.tasks if len(cluster.tasks) > 1 else []  # a lone worker has no server
        super().__init__(cluster, serving, own, timeout_s)

    def _ask_client(self) -> dict[Task, str]:
        return {}  # that is this process, which has probed the others already


class ReplicatedStepper(TracedStepper):
    def __init__(
        self, name: str, function: Any, dataset: Any, strategy: Any, watchdog: Watchdog
    ) -> None:
        args = () if dataset is None else (iter(_distributed(dataset, strategy)),)
        super().__init__(name, function, function.get_concrete_function(*args), args, watchdog)
        self.variables = Variables(self.trace, skip=tf_private.ordering_tokens(strategy))
        self._own = str(watchdog.client)
        several = strategy.num_replicas_in_sync > 1
        self._other_replicas = strategy.extended.worker_devices[1:] if several else ()

    def observe(self, trace: bool) -> Observation:
        """One transfer for each collective that this worker's first replica takes part in."""
        count = partial(collectives_run, self.trace, self._args, self._other_replicas)
        found = self._call("counting the collectives of", count)
        return Observation(tuple(Transfer(n, self._own, _EVERYONE, b) for n, b in found), None)


def _distributed(dataset: Any, strategy: Any) -> Any:
    """Each replica takes whole batches, as a parameter server's worker does.

    Each worker starts further on, so that a step's batches differ. Sharding would have each one
    make all workers' batches, and slow the step that is being timed.
    """
    made = dataset() if callable(dataset) else dataset
    if not isinstance(made, tf.data.Dataset):  # the factory has distributed it
        return made

    def own(context: Any) -> Any:
        replicas = context.num_replicas_in_sync // context.num_input_pipelines
        return made.skip(context.input_pipeline_id * replicas)

    return strategy.distribute_datasets_from_function(own)
