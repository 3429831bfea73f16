"""Runs a `tf.function` on mirrored workers. All go through the whole run, in step."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any

import tensorflow as tf

from graphopt import tf_private
from graphopt.cluster.child import Child
from graphopt.cluster.devices import Needs
from graphopt.cluster.health import ailments, blame
from graphopt.cluster.mirrored import MirroredWorkers
from graphopt.cluster.peers import Peers, find_peers
from graphopt.cluster.remote import find_workers
from graphopt.cluster.replicated import ReplicatedStepper, WorkerWatchdog
from graphopt.cluster.server import gpus_present
from graphopt.cluster.stepper import ObservedStepper
from graphopt.cluster.strategy import mirrored_strategy
from graphopt.cluster.tasks import Cluster, Task, is_loopback
from graphopt.cluster.watchdog import Watchdog
from graphopt.config.run import RunConfig
from graphopt.config.schema import flatten
from graphopt.errors import ClusterError, ConfigError, WorkloadError
from graphopt.experiment.function_trial import FunctionTrial, check_settings
from graphopt.experiment.measuring import measure
from graphopt.experiment.result import Progress, RunResult
from graphopt.experiment.strategy_run import prepare
from graphopt.experiment.trial import Contestants, digest
from graphopt.workloads import StrategyWorkload, Workload

_LONGEST_RUN_S = 20 * 86400  # the workers keep the deadlines, step by step


def run_mirrored(
    workload: Workload | StrategyWorkload, config: RunConfig, progress: Progress
) -> RunResult:
    _check(workload, config)
    progress("start the cluster", 0, None)
    settings = config.cluster
    if settings.kind == "remote":
        cluster, own = find_workers(settings)
        with Child() as child:
            return child.call(_join, config, cluster, own, progress=progress)
    with MirroredWorkers(settings.workers, settings.gpus or 0, settings.timeout_s) as workers:
        call = partial(workers.call, timeout_s=_LONGEST_RUN_S, progress=progress)
        first: RunResult = call(_work_locally, config, Cluster(workers.spec))[0]
        return first


def _check(workload: Workload | StrategyWorkload, config: RunConfig) -> None:
    if not isinstance(workload, StrategyWorkload):
        raise ConfigError(
            f"workload={workload.name} is a graph, and cluster.strategy=mirrored takes a "
            "tf.function or a Keras model: criteo_tf2, or a factory that returns one"
        )
    check_settings(config)
    if getattr(config.workload, "shard_bytes", None):
        raise ConfigError("workload.shard_bytes: mirrored workers each hold every variable whole")
    if config.passes.assign_streams.num_streams > 1:
        raise ConfigError("passes.assign_streams.num_streams: a mirrored replica has one stream")


class _MirroredTrial(FunctionTrial):
    def outline(self) -> RunResult:
        return replace(super().outline(), mirrored=True)

    def stage(self, needs: Needs, watchdog: Watchdog) -> Contestants:
        contestants = super().stage(needs, watchdog)
        return contestants._replace(
            emulated_gpus=bool(self._config.cluster.gpus) and not gpus_present(),
            one_host=self._open_without_exchange,
        )

    @contextmanager
    def _open_without_exchange(self) -> Iterator[ObservedStepper]:
        with tf_private.sending_nothing():
            stepper = self._build("no-exchange")
        yield stepper


def _work_locally(strategy: Any, config: RunConfig, cluster: Cluster, progress: Progress) -> Any:
    own = Task("worker", getattr(strategy.cluster_resolver, "task_id", None) or 0)
    watchdog = WorkerWatchdog(cluster, own, config.cluster.timeout_s)
    result = _work(strategy, config, watchdog, find_peers(watchdog.timeout_s), progress)
    return None if own.number else result


def _join(config: RunConfig, cluster: Cluster, own: Task, progress: Progress) -> RunResult:
    watchdog = WorkerWatchdog(cluster, own, config.cluster.timeout_s)
    loopback = all(is_loopback(cluster.address(task)) for task in cluster.tasks)
    join = partial(mirrored_strategy, cluster, own, config.cluster.gpus, loopback)
    strategy = watchdog.call("waiting for the workers", join)
    peers = find_peers(watchdog.timeout_s)
    try:
        _check_alike(config, strategy, peers)
        return _work(strategy, config, watchdog, peers, progress)
    finally:
        peers.leave()


def _work(
    strategy: Any, config: RunConfig, watchdog: Watchdog, peers: Peers, progress: Progress
) -> RunResult:
    try:
        workload = prepare(config)
        progress("optimize", 0, None)
        stepper = partial(ReplicatedStepper, strategy=strategy, watchdog=watchdog)
        trial = _MirroredTrial(workload, config, strategy, stepper, watchdog)
        return measure(trial, trial.outline(), trial.needs(), watchdog, config, progress, peers)
    except (WorkloadError, tf.errors.OpError) as error:
        # Making a variable is a collective too, so a lost worker can show in the factory.
        is_runtime = any(isinstance(e, tf.errors.OpError) for e in (error, error.__cause__))
        if is_runtime and (ailing := ailments(watchdog.cluster, watchdog.tasks)):
            raise ClusterError(f"the run failed: {blame(watchdog.cluster, ailing)}") from None
        raise


def _check_alike(config: RunConfig, strategy: Any, peers: Peers) -> None:
    """Workers that differ would wait for one another, or time different things."""
    settings = flatten({**config.to_dict(), "tracking": {}})
    own = {key: digest(repr(value).encode()) for key, value in settings.items()}
    own |= {
        "graphopt's version": metadata.version("graphopt"),
        "TensorFlow's version": tf.__version__,
        "the number of GPUs": str(strategy.num_replicas_in_sync),
    }
    first, *others = peers.share(own)
    differing = {key for other in others for key, _ in first.items() ^ other.items()}
    if differing:
        raise ConfigError(
            f"the workers differ in {', '.join(sorted(differing)[:3])}; run one command on all"
        )
