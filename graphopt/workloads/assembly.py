"""Works out how to start and feed a graph, and refuses one that could only hang or fail."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphopt.config.workloads import WorkloadConfig
from graphopt.errors import WorkloadError
from graphopt.formats.meta_graph import input_names
from graphopt.graph.ops import VARIABLES
from graphopt.workloads import discovery
from graphopt.workloads.batches import read_batches
from graphopt.workloads.checkpoints import restore_calls
from graphopt.workloads.discovery import element, listing, needed_by
from graphopt.workloads.pipelines import Cut, cut_dead_pipelines
from graphopt.workloads.synthetic import synthesise
from graphopt.workloads.waits import check_runs
from graphopt.workloads.workload import Call, Feed, Form, Target, Workload

_PLACEHOLDERS = {"Placeholder", "PlaceholderV2"}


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
    signatures: Sequence[str] = (),
    may_cut: bool = False,
) -> Workload:
    """The workload for `proto`, of which `graph` is the `tf.Graph`.

    `batch` is the model's own source of feeds, and `synthetic` says that it makes them up.
    Without `setup`, the graph is searched for its initialisers. Batches may use the input names of
    the `signatures`, or of all if none is named. With `may_cut`, feeds are made up for an input
    pipeline that cannot run here.
    """
    fetches = tuple(dict.fromkeys(fetches or discovery.find_fetches(graph, proto)))
    step = [element(graph, name, "workload.fetches") for name in fetches]
    aliases = input_names(getattr(proto, "signature_def", {}), signatures)
    if config.batches:
        batch, synthetic = read_batches(Path(config.batches).expanduser(), graph, aliases), False
    feeds = tuple(batch(0)) if batch else ()
    needed = needed_by(step, set(feeds))
    workload = Workload(config.name, proto, fetches, feeds, (), lambda _: {}, False, form)
    if not target.runs:
        return replace(workload, remarks=_unknown_ops(needed))

    cut = Cut()
    if may_cut and batch is None and not target.remote:
        cut = cut_dead_pipelines(graph, needed)
        needed = needed_by(step, set(cut.names))
    unfed = [op.outputs[0] for op in needed if op.type in _PLACEHOLDERS]
    if batch is None:
        batch = synthesise([*unfed, *cut.dense], config.batch, config.seed, cut.sparse)
        synthetic = bool(unfed or cut.names)
    elif unfed:
        known_as = {name: alias for alias, names in aliases.items() for name in names}
        missing = listing(known_as.get(tensor.name, tensor.op.name) for tensor in unfed)
        raise WorkloadError(f"{config.batches or "the model's batch"} has no values for {missing}")
    if setup is None:
        setup = _setup(config, graph, proto, needed, batch(0))
    starting = needed_by(graph.as_graph_element(name) for call in setup for name in call.fetches)
    check_runs(needed, starting)
    feeds, remarks = tuple(batch(0)), tuple(cut.remarks)
    return replace(
        workload, feeds=feeds, setup=setup, batch=batch, synthetic=synthetic, remarks=remarks
    )


def _unknown_ops(needed: list[Any]) -> tuple[str, ...]:
    kinds = listing(dict.fromkeys(filter(None, map(discovery.unknown_op, needed))))
    remark = f"Ops that this TensorFlow does not know were kept as they are: {kinds}."
    return (remark,) if kinds else ()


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
        rest = [op.outputs[0] for op in asked if op.outputs[0].name not in given]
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
