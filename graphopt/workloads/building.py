"""Turns model-building code into a workload, as a training script's scaffolding would."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from graphopt.config.workloads import WorkloadConfig
from graphopt.formats.files import GraphFile
from graphopt.workloads.workload import Call, Target, Workload

v1 = tf.compat.v1


@contextmanager
def distributed_graph(config: WorkloadConfig, target: Target) -> Iterator[None]:
    """A fresh, seeded default graph whose variables go to the ps tasks in turn."""
    setter = v1.train.replica_device_setter(target.ps, worker_device="/job:worker/task:0")
    with tf.Graph().as_default(), v1.device(setter):
        v1.set_random_seed(config.seed)
        yield


def finish(
    config: WorkloadConfig, fetches: list[Any], batch: Callable[[int], Mapping[Any, Any]]
) -> Workload:
    """Adds initialisers and a saver to the default graph, and exports it."""
    init = v1.global_variables_initializer()
    local_init = tf.group(v1.local_variables_initializer(), v1.tables_initializer())
    v1.add_to_collection(v1.GraphKeys.INIT_OP, init)
    v1.add_to_collection(v1.GraphKeys.LOCAL_INIT_OP, local_init)
    saver = v1.train.Saver(sharded=True)

    def named_batch(step: int) -> dict[str, Any]:
        return {tensor.name: value for tensor, value in batch(step).items()}

    return Workload(
        name=config.name,
        graph=saver.export_meta_graph(),
        fetches=tuple(fetch.name for fetch in fetches),
        feeds=tuple(named_batch(0)),
        setup=(Call((init.name,)), Call((local_init.name,))),
        batch=named_batch,
        synthetic=True,
        form=GraphFile(f"{config.name}.meta"),
    )
