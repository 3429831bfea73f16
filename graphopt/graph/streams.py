"""How the streams of a GPU appear in a graph: stream s of GPU g is logical GPU g * streams + s."""

import contextlib
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from graphopt import tf_private
from graphopt.errors import GraphError
from graphopt.graph.devices import Device

MARK = "_stream_id"  # the stream that a node asks for
STAMP = "_streams_per_gpu"  # on nodes whose device number is already that of a stream


@contextlib.contextmanager
def stream(index: int) -> Iterator[None]:
    """Marks the ops made inside for stream `index` of their GPU. The innermost scope wins.

    The marks take effect once `passes.assign_streams.num_streams` is above 1.
    """
    if not hasattr(index, "__index__") or not 0 <= operator.index(index) < 1 << 63:
        raise GraphError(f"a stream is a whole number from 0 up, not {index!r}")
    if tf.executing_eagerly():  # no graph to mark, as under tf.config.run_functions_eagerly
        yield
        return
    mark = tf.compat.v1.AttrValue(i=operator.index(index))
    with tf_private.attr_scope(tf.compat.v1.get_default_graph(), {MARK: mark}):
        yield


def inherit_mark(proto: Any, caller: Any) -> None:
    """A scope around a call, a loop or a branch marks that op alone, but means the ops inside."""
    if MARK in caller.attr and MARK not in proto.attr:
        proto.attr[MARK].CopyFrom(caller.attr[MARK])


def has_streams(device: Device) -> bool:
    """Only workers split their GPUs."""
    return device.type == "GPU" and device.job != "ps"


def on_stream(gpu: Device, index: int, streams: int) -> Device:
    return gpu._replace(type="GPU", number=(gpu.number or 0) * streams + index)


def physical(device: Device, streams: int) -> Device:
    """The GPU that a stream belongs to. Any other device is itself."""
    if not has_streams(device):
        return device
    return device._replace(number=(device.number or 0) // streams)


def stamped_streams(protos: Iterable[Any]) -> int:
    """The streams a GPU that these NodeDefs were numbered for."""
    stamps = (proto.attr[STAMP].i for proto in protos if STAMP in proto.attr)
    return max(next(stamps, 1), 1)


def streams_in(graph_def: Any) -> int:
    """The streams a GPU that an optimized graph has, or 1."""
    bodies = (function.node_def for function in graph_def.library.function)
    return max(map(stamped_streams, (graph_def.node, *bodies)))


def session_config(streams: int) -> Any:
    """The ConfigProto that splits each visible GPU, and its memory, into that many devices."""
    config = tf.compat.v1.ConfigProto()
    if streams > 1:
        config.gpu_options.experimental.num_virtual_devices_per_gpu = streams
    return config
