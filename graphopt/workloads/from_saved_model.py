"""`workload=file` with a SavedModel folder: a step runs the chosen signatures."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from graphopt.config.workloads import FileConfig
from graphopt.errors import WorkloadError
from graphopt.formats.meta_graph import assets_of, output_names
from graphopt.formats.saved_model import INIT_SIGNATURE, SavedModelFolder, read_saved_model
from graphopt.graph.graph import Graph
from graphopt.pass_report import PassReport
from graphopt.passes.inline_calls import Settings
from graphopt.passes.inline_calls.run import run as inline_calls
from graphopt.workloads import ps_tasks
from graphopt.workloads.assembly import assemble
from graphopt.workloads.checkpoints import restore_calls
from graphopt.workloads.discovery import imported, listing
from graphopt.workloads.workload import Call, Target, Workload

_DEFAULT_SIGNATURE = "serving_default"


def load(config: FileConfig, target: Target, folder: Path) -> Workload:
    if config.fetches or config.init is not None:
        raise WorkloadError(
            "a SavedModel takes workload.signatures, not workload.fetches or workload.init"
        )
    model = read_saved_model(folder)
    number, signatures = _choose(model, config.signatures)
    meta = model.meta_graphs[number]
    fetches = [name for key in signatures for name in output_names(meta.signature_def[key])]
    graph = imported(meta.graph_def, folder)
    placed = ps_tasks.spread(meta, [op.name for op in graph.get_operations()], target.deal)
    undo = None if placed is meta else partial(ps_tasks.forget_tasks, placed)
    form = SavedModelFolder(folder, model, number, placed, undo)
    setup = None
    if target.runs:
        graph = _without_calls(graph, meta, fetches, folder)
        setup = _setup(config, folder.absolute(), graph, meta)
    workload = assemble(
        config, target, graph, placed, form, fetches, setup=setup, signatures=signatures
    )
    remarks = ps_tasks.remarks(meta.graph_def, target.deal)
    return replace(workload, remarks=(*remarks, *workload.remarks))


def _without_calls(graph: Any, meta: Any, fetches: list[str], folder: Path) -> Any:
    """Made-up ids need the sizes of the tables that they index, which calls would hide."""
    flat = Graph(meta.graph_def)
    flat.declare(fetches)
    inline_calls(flat, Settings(), inlined := PassReport("inline_calls"))
    return imported(flat.to_graph_def(), folder) if inlined.rewrites else graph


def _choose(model: Any, wanted: list[str]) -> tuple[int, list[str]]:
    """The MetaGraph that has the signatures, the one for serving if several do."""
    offered = {
        number: sorted(key for key in meta.signature_def if not key.startswith("__saved_model_"))
        for number, meta in enumerate(model.meta_graphs)
    }
    every = sorted({key for keys in offered.values() for key in keys})
    if not every:
        raise WorkloadError("the SavedModel has no signatures; save it with signatures=")
    chosen = wanted or (every if len(every) == 1 else [_DEFAULT_SIGNATURE])
    fitting = [number for number, keys in offered.items() if set(chosen) <= set(keys)]
    if not fitting:
        raise WorkloadError(
            f"no graph in the SavedModel has the signatures {listing(chosen)}; "
            f"set workload.signatures from: {listing(every)}"
        )
    serving = (n for n in fitting if "serve" in model.meta_graphs[n].meta_info_def.tags)
    return next(serving, fitting[0]), chosen


def _setup(config: FileConfig, folder: Path, graph: Any, meta: Any) -> tuple[Call, ...]:
    """What TensorFlow's loader does: restore the variables, then run the init op on the assets."""
    calls = []
    if meta.saver_def.restore_op_name:
        checkpoint = config.checkpoint or str(folder / "variables" / "variables")
        calls += restore_calls(checkpoint, graph, meta, {})
    init = [
        name
        for key in ("saved_model_main_op", "legacy_init_op")
        if key in meta.collection_def
        for name in meta.collection_def[key].node_list.value
    ]
    if INIT_SIGNATURE in meta.signature_def:
        init = output_names(meta.signature_def[INIT_SIGNATURE])
    assets = {a.tensor_info.name: str(folder / "assets" / a.filename) for a in assets_of(meta)}
    return (*calls, Call(tuple(init[:1]), assets)) if init else tuple(calls)
