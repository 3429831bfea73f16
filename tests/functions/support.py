"""A strategy binds its process to a cluster for good, so tests that need one run in a child."""

import functools
import importlib
import inspect

import numpy as np
import tensorflow as tf

import graphopt
from graphopt import tf_private
from graphopt.cluster.local import LocalCluster
from graphopt.cluster.strategy import local_strategy
from graphopt.cluster.traffic import transfers_in
from tests.harness import assert_same

SHARDED_ROWS = 1000  # tables of this many rows of 4 floats are split; smaller ones are not


class Job:
    """Two ps tasks, two workers, and this process as their coordinator."""

    def __init__(self):
        self.cluster = LocalCluster({"ps": 2, "worker": 2}).__enter__()
        self.shards = True
        split = tf.distribute.experimental.partitioners.MinSizePartitioner(SHARDED_ROWS * 8, 2)
        self.strategy = local_strategy(
            self.cluster,
            lambda shape, dtype: split(shape, dtype) if self.shards else [1] * len(shape),
        )
        self.coordinator = tf.distribute.coordinator.ClusterCoordinator(self.strategy)

    def variables(self, count=6, shape=(4,)):
        random = np.random.default_rng(0)
        with self.strategy.scope():
            return [tf.Variable(random.random(shape, np.float32)) for _ in range(count)]

    def iterator(self, batch):
        """Every worker gets the same batch again and again, so it is no matter which one runs."""
        source = lambda: tf.data.Dataset.from_tensors(batch).repeat()  # noqa: E731
        return iter(self.coordinator.create_per_worker_dataset(source))

    def run(self, step, *args, **kwargs):
        return self.coordinator.schedule(step, args, kwargs).fetch()

    def compare(self, build, *args, steps=2, run=None, **kwargs):
        """`build()` gives a step and its variables. Returns the optimized step."""
        (stock, expected), (step, actual) = build(), build()
        step, run = graphopt.optimize(step), run or self.run
        for _ in range(steps):
            results = [run(each, *args, **kwargs) for each in (stock, step)]
            tf.nest.assert_same_structure(*results, expand_composites=True)
            assert_same(*(tf.nest.flatten(r, expand_composites=True) for r in results))
            assert_same(values(expected), values(actual))
        assert step.report.changed, step.report
        return step


def values(variables):
    return [np.asarray(tf.convert_to_tensor(variable)) for variable in variables]


def directly(step, *args, **kwargs):
    return step(*args, **kwargs)


def transfers(step, *args):
    """Those that one call on the coordinator really makes."""
    graphs = tf_private.partition_graphs_of(lambda: step(*args)).function_graphs
    partitions = [partition for each in graphs for partition in each.partition_graphs]
    return transfers_in(tf.compat.v1.RunMetadata(partition_graphs=partitions))


def on_coordinator(test):
    """Runs `test(job, ...)` in the `child` fixture's process."""

    def remote(child, **kwargs):
        name = f"tests.functions.{inspect.getmodulename(inspect.getfile(test))}"
        child.call(_run, name, test.__name__, kwargs)

    first, *others = inspect.signature(test).parameters.values()
    remote.__signature__ = inspect.Signature([first.replace(name="child"), *others])
    remote.test = test
    return remote


_job = functools.cache(Job)


def _run(module, name, kwargs):
    _job().shards = True
    getattr(importlib.import_module(module), name).test(_job(), **kwargs)
