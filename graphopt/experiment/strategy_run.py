"""Runs a `tf.function`. A strategy binds its process to a cluster for good, so each run gets new
processes."""

import logging
from dataclasses import replace
from functools import partial

import tensorflow as tf

from graphopt.api import reserve_streams
from graphopt.cluster.child import Child
from graphopt.cluster.local import LocalCluster
from graphopt.cluster.quiet import wants_quiet
from graphopt.cluster.scheduled import ScheduledStepper
from graphopt.cluster.strategy import local_strategy
from graphopt.cluster.tasks import Cluster, Task
from graphopt.cluster.watchdog import Watchdog
from graphopt.config.run import RunConfig
from graphopt.errors import ConfigError
from graphopt.experiment.function_trial import FunctionTrial, check_settings
from graphopt.experiment.measuring import measure, target_of
from graphopt.experiment.one_host import open_here
from graphopt.experiment.result import Progress, RunResult
from graphopt.workloads import StrategyWorkload, load_workload


def run_on_coordinator(config: RunConfig, progress: Progress) -> RunResult:
    check_settings(config)
    progress("start the cluster", 0, None)
    jobs = {"ps": config.cluster.ps_tasks, "worker": config.cluster.workers}
    devices = config.cluster.gpus or 0, config.passes.assign_streams.num_streams
    tasks = LocalCluster(jobs, *devices, config.cluster.timeout_s, config.cluster.op_libraries)
    with tasks as cluster, Child() as child:
        return child.call(_coordinate, config, Cluster(cluster.spec), progress=progress)


def _coordinate(config: RunConfig, cluster: Cluster, progress: Progress) -> RunResult:
    workload = prepare(config)
    progress("optimize", 0, None)
    strategy = local_strategy(cluster, workload.partitioner)
    reserve_streams(strategy, streams := config.passes.assign_streams.num_streams)
    if streams > 1 and strategy.num_replicas_in_sync > 1:
        raise ConfigError(
            "a tf.function with streams is compared on cluster.gpus=1 only, since stock's "
            "replicas would all run on the streams of the first GPU"
        )
    watchdog = Watchdog(cluster, cluster.tasks, Task("worker", 0), config.cluster.timeout_s)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    stepper = partial(ScheduledStepper, coordinator=coordinator, watchdog=watchdog)
    trial = FunctionTrial(workload, config, strategy, stepper, watchdog)
    outline = replace(trial.outline(), estimated_bytes=True)
    trial.one_host = partial(open_here, workload, outline, config.cluster.workers, watchdog)
    return measure(trial, outline, trial.needs(), watchdog, config, progress)


def prepare(config: RunConfig) -> StrategyWorkload:
    """Readies a new process for the run."""
    if wants_quiet():
        logging.disable(logging.WARNING)
    if not config.timing.dependency_optimizer:
        tf.config.optimizer.set_experimental_options({"dependency_optimization": False})
    workload = load_workload(config.workload, replace(target_of(config, None), under_strategy=True))
    assert isinstance(workload, StrategyWorkload)
    return workload
