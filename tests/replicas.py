"""What tests of mirrored steps do on each worker."""

from collections import Counter

import numpy as np
import tensorflow as tf

import graphopt
from graphopt import tf_private
from graphopt.cluster.traced import Variables


def worker_of(strategy):
    return getattr(strategy.cluster_resolver, "task_id", None) or 0


def replica_id():
    return tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int32)


def all_reduce(how, values, options=None):
    return tf.distribute.get_replica_context().all_reduce(how, values, options)


def write_each(write, variables, gradients):
    """Calls `write(variable, gradient)` on each replica's own copy."""

    def on_all(strategy, gradients):
        for variable, gradient in zip(variables, gradients, strict=True):
            strategy.extended.update(variable, write, (gradient,), group=False)

    tf.distribute.get_replica_context().merge_call(on_all, (gradients,))


def settings(*words):
    return [f"passes.fuse_collectives.{word}" for word in words]


def rewrites(report, name="fuse_collectives"):
    return [each for done in report.passes if done.name == name for each in done.rewrites]


def assert_identical(replicas):
    """Bit for bit."""
    for other in replicas[1:]:
        assert [each.tobytes() for each in other] == [each.tobytes() for each in replicas[0]]


class Both:
    """A step and its optimized form, which share their variables."""

    def __init__(self, strategy, step, overrides=()):
        self._strategy, self.plain = strategy, step
        self.optimized = graphopt.optimize(step, overrides)
        self.nodes = []  # that the optimized step was run as

    def compare(self, *args, tolerance=1e-5):
        """Takes one step of each from the same state. Gives the optimized one's results."""
        variables = Variables(self.plain.get_concrete_function(*args))
        before = variables.read()

        def outcome(step):
            variables.write(before)
            results = self._strategy.experimental_local_results(step(*args))
            results = tf.nest.flatten(results, expand_composites=True)
            return [np.asarray(e) for e in (*results, *variables.read().values()) if e is not None]

        expected, found = outcome(self.plain), []
        if self.nodes:
            found += outcome(self.optimized)
        else:
            self.nodes = nodes_run(lambda: found.extend(outcome(self.optimized)))
        for ours, stock in zip(found, expected, strict=True):
            assert (ours.dtype, ours.shape) == (stock.dtype, stock.shape)
            if stock.dtype.kind in "iu":
                np.testing.assert_array_equal(ours, stock)
            else:
                np.testing.assert_allclose(*np.float64([ours, stock]), tolerance, tolerance)
        return found[: len(found) - len(before)]

    @property
    def ops(self):
        return Counter(node.op for node in self.nodes)

    @property
    def collectives(self):
        """On each replica."""
        total = sum(count for op, count in self.ops.items() if op.startswith("Collective"))
        return total / len(self._strategy.extended.worker_devices)

    @property
    def details(self):
        return [each.detail for each in rewrites(self.optimized.report)]


def nodes_run(call):
    """Those of the largest function that `call` runs, as Grappler and the placer left them."""
    functions = tf_private.partition_graphs_of(call).function_graphs
    found = ([n for part in each.partition_graphs for n in part.node] for each in functions)
    return max(found, key=len)


def states(strategy, variables):
    """For each local replica, the values of its variables."""
    tensors = (v if isinstance(v, tf.Variable) else v.value for v in variables)  # Keras 3 wraps
    parts = map(strategy.experimental_local_results, tensors)
    return [[part.numpy() for part in replica] for replica in zip(*parts, strict=True)]
