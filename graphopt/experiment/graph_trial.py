"""The trial of a workload that is a graph, run through sessions."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from graphopt.api import optimize_graph
from graphopt.api.gpus import with_gpus
from graphopt.cluster import devices, staging
from graphopt.cluster.devices import Needs
from graphopt.cluster.session import Program, open_session
from graphopt.cluster.stepper import ObservedStepper, Opener, Tensors
from graphopt.cluster.variables import Layouts, variables_of
from graphopt.cluster.watchdog import Watchdog
from graphopt.compiler.driver import refuse_new_layouts
from graphopt.config.run import RunConfig
from graphopt.errors import ConfigError
from graphopt.experiment.result import Measurement, RunResult, StoredVariable
from graphopt.experiment.trial import Contestants, check_room_for_one_host, digest, memory_bytes
from graphopt.formats.saved_model import SavedModelFolder, has_objects
from graphopt.graph.opaque import importable
from graphopt.graph.streams import streams_in
from graphopt.pass_report import GraphStats
from graphopt.workloads import Workload

# Batches are made before any timing and then cycled through, up to this number and size.
_BATCHES = 64
_BATCH_BYTES = 1 << 28
_COPIES_TO_VERIFY = 4  # of the variables, that verification holds at once


class GraphTrial:
    def __init__(self, workload: Workload, config: RunConfig) -> None:
        self._workload, self._config = workload, config
        if isinstance(workload.form, SavedModelFolder):
            refuse_new_layouts(config, "the SavedModel")
        is_local_run = config.mode == "benchmark" and config.cluster.kind == "local"
        if is_local_run and config.cluster.gpus is None:  # its workers get only the named GPUs
            config = with_gpus(config, 0)
        self._result = optimize_graph(
            workload.graph, workload.fetches, workload.feeds, config=config, keep=workload.setup_ops
        )
        self._proto = self._result.meta_graph_def or self._result.graph_def
        self._batches: Sequence[Tensors] = ()

    def outline(self) -> RunResult:
        workload, report = self._workload, self._result.report
        serialized = self._proto.SerializeToString(deterministic=True)
        return RunResult(
            workload=workload.name,
            tensorflow_version=tf.__version__,
            input_hash=digest(workload.graph.SerializeToString(deterministic=True)),
            optimized_hash=digest(serialized),
            optimized_graph=serialized,
            optimized_suffix=".meta" if self._result.meta_graph_def else ".pb",
            report=report,
            baseline=_estimate(workload.graph_def, report.before, {}),
            optimized=_estimate(self._result.graph_def, report.after, report.layouts),
            synthetic_feeds=workload.synthetic,
            remarks=workload.remarks,
        )

    def needs(self) -> Needs:
        stock, optimized = self._workload.graph_def, self._result.graph_def
        for graph_def in (stock, optimized):
            staging.refuse_file_writes(graph_def, self._workload.fetches, self._workload.feeds)
            staging.refuse_file_writes(graph_def, self._workload.setup_ops, ())
        needs = devices.needs_of(
            stock, optimized, self._config.cluster, self._result.streams_per_gpu
        )
        if self._config.verify.enabled:
            _check_memory(_state_bytes(stock))
        self._batches = _make_batches(self._workload, max(_BATCHES, self._config.verify.steps))
        return needs

    def stage(self, needs: Needs, watchdog: Watchdog) -> Contestants:
        stock = importable(self._workload.graph_def)
        optimized = importable(self._result.graph_def)
        logical_gpus = devices.gpus_named(optimized)
        if streams_in(stock) == 1:
            devices.spread_gpus(stock, needs.streams)
        present = watchdog.list_devices()
        emulated = devices.check_devices(watchdog.cluster, needs, present, logical_gpus)

        programs = [
            self._program("stock", stock, {}, emulated),
            self._program("optimized", optimized, self._result.report.layouts, emulated),
        ]

        def openers(edit: Callable[[Any], Any]) -> tuple[Opener, Opener]:
            edited = (replace(each, graph_def=edit(each.graph_def)) for each in programs)
            first, second = (partial(open_session, p, needs.workers, watchdog) for p in edited)
            return first, second

        racy = staging.may_draw_out_of_order(stock, self._workload.fetches)
        repeatable = openers(staging.with_serial_loops) if racy else None

        def one_host() -> AbstractContextManager[ObservedStepper]:
            """Each worker has a whole model, so that all still compete for what they share."""
            check_room_for_one_host(_state_bytes(stock), len(needs.workers))
            moved = staging.on_one_host(programs[0].graph_def, needs.workers[0])
            program = replace(programs[0], name="one-host", graph_def=moved)
            return open_session(program, needs.workers, watchdog)

        return Contestants(*openers(lambda graph_def: graph_def), emulated, repeatable, one_host)

    def write(self, output: Path) -> Path:
        return self._workload.form.write(self._proto, output)

    def _program(self, name: str, graph_def: Any, layouts: Layouts, emulated: bool) -> Program:
        on_gpus = [node for node in graph_def.node if devices.follows_gpu_request(node)]
        if emulated:
            devices.emulate_gpus(graph_def)
        staging.seed_random_ops(graph_def)
        return Program(
            name,
            graph_def,
            setup=[(call.fetches, call.feed) for call in self._workload.setup],
            fetches=self._workload.fetches,
            batches=self._batches,
            layouts=layouts,
            on_gpus={node.name: node.device for node in on_gpus},
            dependency_optimizer=self._config.timing.dependency_optimizer,
            eager_calls=self._result.meta_graph_def is not None and has_objects(self._proto),
        )


def _estimate(graph_def: Any, stats: GraphStats, layouts: Layouts) -> Measurement:
    worker = devices.main_worker(graph_def)
    variables = tuple(
        StoredVariable(
            name,
            str(devices.task_of(each.node.device, worker)),
            tuple(each.shape) if each.shape.is_fully_defined() else None,
            each.bytes,
        )
        for name, each in variables_of(graph_def, layouts).items()
    )
    return Measurement(stats.nodes, stats.control_edges, stats.transfers, variables=variables)


def _make_batches(workload: Workload, most: int) -> list[Tensors]:
    batches: list[Tensors] = []
    size = 0
    while len(batches) < most and size < _BATCH_BYTES:
        batches.append(workload.batch(len(batches)))
        size += sum(np.asarray(value).nbytes for value in batches[-1].values())
    return batches


def _state_bytes(graph_def: Any) -> int:
    return sum(variable.bytes for variable in variables_of(graph_def, {}).values())


def _check_memory(state_bytes: int) -> None:
    memory = memory_bytes()
    if state_bytes * _COPIES_TO_VERIFY > memory:
        raise ConfigError(
            f"verifying {state_bytes / 1e9:.1f} GB of variables takes {_COPIES_TO_VERIFY} times "
            f"as much memory, and this machine has {memory / 1e9:.0f} GB. Verify a smaller "
            "version of the model, and run this one with verify.enabled=false"
        )
