"""Turns model-building code into a workload, as a training script's scaffolding would."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from graphopt.config.workloads import WorkloadConfig
from graphopt.formats.files import GraphFile
from graphopt.workloads.assembly import assemble
from graphopt.workloads.discovery import element
from graphopt.workloads.workload import Feed, Target, Workload

v1 = tf.compat.v1


@contextmanager
def distributed_graph(config: WorkloadConfig, target: Target) -> Iterator[None]:
    """A fresh, seeded default graph whose variables go to the ps tasks in turn."""
    setter = v1.train.replica_device_setter(target.ps, worker_device="/job:worker/task:0")
    with tf.Graph().as_default(), v1.device(setter):
        v1.set_random_seed(config.seed)
        yield


def finish(
    config: WorkloadConfig,
    target: Target,
    fetches: list[Any],
    batch: Callable[[int], Mapping[Any, Any]] | None,
    synthetic: bool = True,
) -> Workload:
    """Adds initialisers and a saver to the default graph, and exports it."""
    graph = v1.get_default_graph()
    if not graph.finalized:
        v1.add_to_collection(v1.GraphKeys.INIT_OP, v1.global_variables_initializer())
        local_init = tf.group(v1.local_variables_initializer(), v1.tables_initializer())
        v1.add_to_collection(v1.GraphKeys.LOCAL_INIT_OP, local_init)
    savers = v1.get_collection(v1.GraphKeys.SAVERS)
    if not savers and not graph.finalized and v1.global_variables():
        savers = [v1.train.Saver(sharded=True)]
    proto = v1.train.export_meta_graph(saver_def=savers[0].saver_def if savers else None)
    names = [getattr(fetch, "name", fetch) for fetch in fetches]
    named_batch = None if batch is None else lambda step: _by_name(batch(step), graph)
    form = GraphFile(f"{config.name}.meta")
    return assemble(config, target, graph, proto, form, names, named_batch, synthetic)


def _by_name(feed_dict: Mapping[Any, Any], graph: Any) -> Feed:
    """A `feed_dict`, with its sparse tensors taken apart and its keys as tensor names."""
    feed = {}
    for key, value in feed_dict.items():
        if isinstance(key, tf.SparseTensor):
            parts = (key.indices, key.values, key.dense_shape)
            feed.update({part.name: array for part, array in zip(parts, value, strict=True)})
        else:
            name = str(getattr(key, "name", key))
            feed[element(graph, name if ":" in name else f"{name}:0", "a batch").name] = value
    return feed
