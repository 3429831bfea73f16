"""Puts this process under a `tf.distribute` strategy, for good."""

import contextlib
import os
from typing import Any

import tensorflow as tf

from graphopt import tf_private
from graphopt.cluster.local import loopback_address
from graphopt.cluster.server import gpus_present, kept_on_loopback, require_gpus
from graphopt.cluster.tasks import Cluster, Task, split_address


def local_strategy(cluster: Cluster, variable_partitioner: Any = None) -> Any:
    """Makes this process a local cluster's coordinator. No other host can reach it."""
    os.environ.setdefault("GRPC_FAIL_FAST", "use_caller")  # lets it notice a lost worker
    with loopback_address() as address, kept_on_loopback(split_address(address)[1]):
        resolver = _resolver(Cluster({**cluster.spec, "chief": [address]}), Task("chief", 0))
        return tf.distribute.ParameterServerStrategy(resolver, variable_partitioner)


def mirrored_strategy(cluster: Cluster, task: Task, gpus: int | None, loopback: bool) -> Any:
    """Makes this process one of the cluster's mirrored workers, once they have all called it.

    A lone worker gets what a program for one host would use: MirroredStrategy, or with one
    device no strategy at all.
    """
    devices = _replica_devices(gpus)
    if len(cluster.tasks) == 1:
        if len(devices) == 1:
            return tf.distribute.get_strategy()
        return tf.distribute.MirroredStrategy(devices)
    port = split_address(cluster.address(task))[1]
    with (
        kept_on_loopback(port) if loopback else contextlib.nullcontext(),
        tf_private.mirroring_on(devices),
        tf_private.connecting_without_the_gil(),
    ):
        return tf.distribute.MultiWorkerMirroredStrategy(_resolver(cluster, task))


def _replica_devices(gpus: int | None) -> list[str]:
    """That many GPUs, or all for None. Without a GPU, CPU:k+1 stands in for GPU:k."""
    if gpus is None:
        gpus = gpus_present()
    if gpus and gpus_present():
        require_gpus(gpus)
        used = tf.config.list_physical_devices("GPU")[:gpus]
        tf.config.set_visible_devices(used, "GPU")
        for gpu in used:
            tf.config.experimental.set_memory_growth(gpu, True)  # local workers share the GPUs
        return [f"/device:GPU:{index}" for index in range(gpus)]
    tf.config.set_visible_devices([], "GPU")
    logical = [tf.config.LogicalDeviceConfiguration()] * (1 + gpus)
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)
    return [f"/device:CPU:{index + 1}" for index in range(gpus)] or ["/device:CPU:0"]


def _resolver(cluster: Cluster, task: Task) -> Any:
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(cluster.spec),
        task_type=task.job,
        task_id=task.number,
        rpc_layer="grpc",
    )
