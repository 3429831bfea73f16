"""What a library call can learn of the workers' GPUs from the process that makes it."""

from collections import Counter
from copy import copy, deepcopy
from dataclasses import replace
from typing import Any

import tensorflow as tf

from graphopt import tf_private
from graphopt.config.optimizer import OptimizerConfig
from graphopt.errors import ConfigError
from graphopt.graph.devices import Device
from graphopt.graph.library import Library
from graphopt.graph.streams import has_streams, stamped_streams
from graphopt.pass_report import PassReport

_STREAMS = "passes.assign_streams.num_streams"


def reserve_streams(strategy: Any, num_streams: int) -> None:
    """Has a ParameterServerStrategy make one replica for each GPU, and not for each of its streams.

    Call it before you make a dataset or trace a step.
    """
    if not isinstance(strategy, tf.distribute.ParameterServerStrategy):
        raise ConfigError("only a ParameterServerStrategy needs its streams reserved")
    logical = _logical_gpus()
    if num_streams < 1 or logical % num_streams:
        raise ConfigError(f"a worker's {logical} logical GPUs are not {num_streams} for each GPU")
    tf_private.set_replicas_per_worker(strategy, logical // num_streams)


def for_session(settings: OptimizerConfig, runs_here: bool) -> OptimizerConfig:
    """A graph that runs elsewhere may find a GPU there, although this process sees none."""
    seen = len(tf.config.get_visible_devices("GPU"))
    return with_gpus(settings, seen if seen or runs_here else None)


def for_function(settings: OptimizerConfig, library: Library) -> tuple[OptimizerConfig, PassReport]:
    """Under a strategy this process sees the workers' devices. The report says why the function
    can have no streams, if it cannot."""
    logical, report = _logical_gpus(), PassReport("assign_streams")
    streams = settings.passes.assign_streams.num_streams
    # With no GPU and no cluster, the function may be meant for another process.
    is_known = logical or _workers_devices()
    if streams > 1 and is_known and logical < (needed := streams * max(_gpus_named(library), 1)):
        reason = (
            f"its streams need {needed} logical GPUs on a worker, which has {logical}; under "
            "ParameterServerStrategy, call graphopt.reserve_streams"
        )
        report.skip("function", reason, _STREAMS)
        settings, streams = deepcopy(settings), 1
        settings.passes.assign_streams["num_streams"] = streams
    return with_gpus(settings, logical // streams), report


def with_gpus[C: OptimizerConfig](settings: C, seen: int | None) -> C:
    """Fills in `cluster.gpus`, unless it was given."""
    if settings.cluster.gpus is not None or seen is None:
        return settings
    settings = copy(settings)
    settings.cluster = replace(settings.cluster, gpus=seen)
    return settings


def _logical_gpus() -> int:
    """On each worker, which is this process if it knows of no others."""
    devices = _workers_devices() or _devices()
    return min(Counter(d.host for d in devices if has_streams(d)).values(), default=0)


def _devices() -> list[Device]:
    return [Device.parse(device.name) for device in tf.config.list_logical_devices()]


def _workers_devices() -> list[Device]:
    return [device for device in _devices() if device.job == "worker"]


def _gpus_named(library: Library) -> int:
    bodies = (f.node_def for f in library.values() if stamped_streams(f.node_def) == 1)
    devices = {Device.parse(proto.device) for body in bodies for proto in body}
    return max(((device.number or 0) + 1 for device in devices if has_streams(device)), default=0)
