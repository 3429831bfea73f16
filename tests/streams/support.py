"""Models on GPUs, and a way to run them and their rewrites on CPUs that stand in for those."""

import tensorflow as tf

import graphopt
from graphopt.cluster.devices import emulate_gpus, spread_gpus
from graphopt.graph.devices import Device
from graphopt.graph.streams import streams_in
from tests.harness import Both, names

v1 = tf.compat.v1
HAS_GPU = bool(tf.config.list_physical_devices("GPU"))


def gpu(index=0):
    return v1.device(f"/device:GPU:{index}")


def settings(streams=2, policy="marked", pipeline="assign_streams"):
    prefix = "passes.assign_streams"
    return [
        f"pipeline=[{pipeline}]",
        f"{prefix}.num_streams={streams}",
        f"{prefix}.policy={policy}",
    ]


def assign(graph, fetches, streams=2, policy="marked", feeds=(), more=()):
    return graphopt.optimize_graph(
        graph, names(fetches), feeds, [*settings(streams, policy), *more]
    )


def gpus_of(result):
    """The logical GPU of each node that names one."""
    devices = {node.name: Device.parse(node.device) for node in result.graph_def.node}
    return {name: device.number for name, device in devices.items() if device.type == "GPU"}


def figures(result):
    return next(done.details for done in result.report.passes if done.name == "assign_streams")


class OnStreams(Both):
    """Runs without soft placement, so a device that the worker lacks is an error."""

    def _open(self, target, meta, grappler):
        staged = type(meta)()
        staged.CopyFrom(meta)
        if streams_in(staged.graph_def) == 1:
            spread_gpus(staged.graph_def, self.result.streams_per_gpu)
        if not HAS_GPU:
            emulate_gpus(staged.graph_def)
        return super()._open(target, staged, grappler)

    def ran_on(self, feed=None):
        """The logical GPU on which each node of the optimized step really ran."""
        metadata = v1.RunMetadata()
        feed = {names(key): value for key, value in (feed or {}).items()}
        options = v1.RunOptions(output_partition_graphs=True)
        self.stock.run(self.fetches, feed)
        self.optimized.run(self.fetches, feed, options, metadata)
        nodes = (node for part in metadata.partition_graphs for node in part.node)
        devices = {node.name: Device.parse(node.device) for node in nodes}
        if HAS_GPU:
            return {name: d.number for name, d in devices.items() if d.type == "GPU"}
        return {name: d.number - 1 for name, d in devices.items() if d.number}
