"""Runs a graph and its rewrite side by side on real tasks."""

import contextlib

import numpy as np
import tensorflow as tf

import graphopt
from graphopt.cluster.traffic import transfers_in

v1 = tf.compat.v1
WORKER = "/job:worker/task:0"


def ps(task=0):
    return v1.device(f"/job:ps/task:{task}")


@contextlib.contextmanager
def model(ps_tasks=0):
    """A graph whose ops go to the worker, and its variables to `ps_tasks` tasks in turn."""
    setter = v1.train.replica_device_setter(ps_tasks, worker_device=WORKER)
    with tf.Graph().as_default() as graph, v1.device(setter or WORKER):
        v1.set_random_seed(1)
        yield graph


def session_config(grappler=True):
    config = v1.ConfigProto(isolate_session_state=True, operation_timeout_in_ms=60_000)
    config.graph_options.rewrite_options.disable_meta_optimizer = not grappler
    config.experimental.share_cluster_devices_in_session = True  # for calls across tasks
    return config


def names(items):
    return tf.nest.map_structure(lambda item: getattr(item, "name", item), items)


def assert_same(expected, actual, what=""):
    for old, new in zip(tf.nest.flatten(expected), tf.nest.flatten(actual), strict=True):
        old, new = np.asarray(old), np.asarray(new)
        assert (old.dtype, old.shape) == (new.dtype, new.shape), what
        if old.dtype.kind in "fc":
            np.testing.assert_allclose(new, old, rtol=2e-5, atol=1e-6, err_msg=what)
        else:
            np.testing.assert_array_equal(new, old, err_msg=what)


def snapshot_in(graph, name):
    """A ref table's snapshot has another name once the table is laid out anew."""
    try:
        return graph.get_tensor_by_name(name).name
    except KeyError:
        return name.replace(":", "_joined:")


class Both:
    """Sessions `stock` and `optimized`, whose variables start out equal."""

    def __init__(self, target, graph, fetches, overrides=(), feeds=(), grappler=True):
        self.fetches = names(fetches)
        self.result = graphopt.optimize_graph(graph, self.fetches, feeds, overrides)
        self.report = self.result.report
        self.nodes = {node.name: node for node in self.result.graph_def.node}
        with graph.as_default():
            self.meta = v1.train.export_meta_graph()
            self._variables = v1.global_variables() + v1.local_variables()
            self._snapshots = {v.op.name: v.to_proto().snapshot_name for v in self._variables}
        self.stock = self._open(target, self.meta, grappler)
        self.optimized = self._open(target, self.result.meta_graph_def, grappler)

    def _open(self, target, meta, grappler):
        with tf.Graph().as_default():
            v1.train.import_meta_graph(meta)
            session = v1.Session(target, config=session_config(grappler))
            session.run([v.initializer.name for v in self._variables])
            session.run(v1.get_collection(v1.GraphKeys.TABLE_INITIALIZERS))
        return session

    def __enter__(self):
        self.assert_same_state()
        return self

    def __exit__(self, *_):
        self.stock.close()
        self.optimized.close()

    def run(self, feed=None, fetches=None):
        """Runs both, and checks the results and then every variable. Returns the results."""
        fetches = self.fetches if fetches is None else names(fetches)
        feed = {names(key): value for key, value in (feed or {}).items()}
        expected = self.stock.run(fetches, feed)
        assert_same(expected, self.optimized.run(fetches, feed), "fetches")
        self.assert_same_state()
        return expected

    def fails(self, error, feed=None, fetches=None):
        """Both raise `error`."""
        feed = {names(key): value for key, value in (feed or {}).items()}
        for session in (self.stock, self.optimized):
            with np.testing.assert_raises(error):
                session.run(self.fetches if fetches is None else names(fetches), feed)

    def state(self, session):
        """Every original variable, read through the tensor that its collection entry names."""
        snapshots = self._snapshots.items()
        return session.run({key: snapshot_in(session.graph, name) for key, name in snapshots})

    def assert_same_state(self):
        expected, actual = self.state(self.stock), self.state(self.optimized)
        for name, value in expected.items():
            assert_same(value, actual[name], name)

    def transfers(self, feed=None, fetches=None):
        """Runs both, and returns the transfers that each really made."""
        feed = {names(key): value for key, value in (feed or {}).items()}
        options = v1.RunOptions(output_partition_graphs=True, trace_level=v1.RunOptions.FULL_TRACE)
        made = []
        for session in (self.stock, self.optimized):
            metadata = v1.RunMetadata()
            session.run(
                self.fetches if fetches is None else names(fetches), feed, options, metadata
            )
            made.append(transfers_in(metadata))
        return made

    def rewrites(self, name):
        return [r for done in self.report.passes if done.name == name for r in done.rewrites]

    def reasons(self):
        return " | ".join(skip.reason for done in self.report.passes for skip in done.skipped)
