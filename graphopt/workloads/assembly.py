"""Works out how to start and feed a graph, and refuses one that could only hang or fail."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphopt.config.workloads import WorkloadConfig
from graphopt.errors import WorkloadError
from graphopt.graph.ops import VARIABLES
from graphopt.workloads import discovery
from graphopt.workloads.batches import read_batches
from graphopt.workloads.checkpoints import restore_calls
from graphopt.workloads.discovery import element, listing, needed_by
from graphopt.workloads.synthetic import synthesise
from graphopt.workloads.workload import Call, Feed, Form, Target, Workload

_PLACEHOLDERS = {"Placeholder", "PlaceholderV2"}
_WAITS = re.compile(r"QueueDequeue\w*|(Map|OrderedMap)?Unstage\w*")
_FILLS = re.compile(r"QueueEnqueue\w*|(Map|OrderedMap)?Stage")
_CALLS_PYTHON = re.compile(r"(Eager)?PyFunc(Stateless)?")


def assemble(
    config: WorkloadConfig,
    target: Target,
    graph: Any,
    proto: Any,
    form: Form,
    fetches: Sequence[str],
    batch: Callable[[int], Feed] | None = None,
    synthetic: bool = False,
    setup: tuple[Call, ...] | None = None,
) -> Workload:
    """The workload for `proto`, of which `graph` is the `tf.Graph`.

    `batch` is the model's own source of feeds, and `synthetic` says that it makes them up.
    Without `setup`, the graph is searched for its initialisers.
    """
    fetches = tuple(dict.fromkeys(fetches or discovery.find_fetches(graph, proto)))
    step = [element(graph, name, "workload.fetches") for name in fetches]
    if config.batches:
        batch, synthetic = read_batches(Path(config.batches).expanduser(), graph), False
    feeds = tuple(batch(0)) if batch else ()
    needed = needed_by(step, set(feeds))
    unfed = [op for op in needed if op.type in _PLACEHOLDERS]
    workload = Workload(config.name, proto, fetches, feeds, (), lambda _: {}, False, form)
    if not target.runs:
        return workload

    if batch is None:
        batch, synthetic = synthesise(unfed, config.batch, config.seed), bool(unfed)
    elif unfed:
        source = config.batches or "the model's batch"
        raise WorkloadError(f"{source} has no values for {listing(op.name for op in unfed)}")
    if setup is None:
        setup = _setup(config, graph, proto, needed, batch(0))
    starting = needed_by(graph.as_graph_element(name) for call in setup for name in call.fetches)
    _check_runs(needed, starting)
    return replace(workload, feeds=tuple(batch(0)), setup=setup, batch=batch, synthetic=synthetic)


def _setup(
    config: WorkloadConfig, graph: Any, proto: Any, needed: list[Any], batch: Feed
) -> tuple[Call, ...]:
    named, checkpoint = getattr(config, "init", None), getattr(config, "checkpoint", None)
    if named is None:
        found = discovery.find_initialisers(graph, needed)
        variables = [op for holder, op in found.items() if holder.type in VARIABLES]
        others = [op for holder, op in found.items() if holder.type not in VARIABLES]
        stages = [discovery.grouped(graph, ops) for ops in (variables, others) if ops]
    else:
        found = discovery.find_initialisers(graph, ())
        stages = [[name] for name in named]
    calls = []
    for stage in stages:
        ops = needed_by(element(graph, name, "workload.init") for name in stage)
        asked = [op for op in ops if op.type in _PLACEHOLDERS]
        given = {t.name: batch[t.name] for op in asked for t in op.outputs if t.name in batch}
        rest = [op for op in asked if op.outputs[0].name not in given]
        calls.append(
            Call(tuple(stage), {**synthesise(rest, config.batch, config.seed)(0), **given})
        )
    if checkpoint:
        return (*calls, *restore_calls(checkpoint, graph, proto, found))
    bare = [op.name for op in needed if op.type in VARIABLES and op not in found]
    if bare and named is None:
        raise WorkloadError(
            f"nothing in the graph initialises {listing(bare)}; set workload.checkpoint"
        )
    return tuple(calls)


def _check_runs(needed: list[Any], starting: list[Any]) -> None:
    filled = any(_FILLS.fullmatch(op.type) for op in (*needed, *starting))
    for op in needed:
        if _WAITS.fullmatch(op.type) and not filled:
            cause = "waits for input that the step does not provide"
        elif _CALLS_PYTHON.fullmatch(op.type):
            cause = "calls Python code, which the cluster's tasks do not have"
        else:
            continue
        raise WorkloadError(
            f"{op.name} ({op.type}) {cause}; give its outputs in workload.batches, "
            "or only rewrite the graph with mode=optimize"
        )
