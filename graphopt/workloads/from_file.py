"""`workload=file`: a graph that the user's own job wrote."""

from dataclasses import replace
from pathlib import Path

from graphopt.config.workloads import FileConfig
from graphopt.errors import WorkloadError
from graphopt.formats.job_folder import find_graph
from graphopt.workloads import from_saved_model, ps_tasks
from graphopt.workloads.assembly import assemble
from graphopt.workloads.discovery import imported
from graphopt.workloads.workload import Target, Workload

_SAVED_MODEL = ("saved_model.pb", "saved_model.pbtxt")


def load(config: FileConfig, target: Target) -> Workload:
    path = Path(config.path or "").expanduser()
    if path.name in _SAVED_MODEL:
        return from_saved_model.load(config, target, path.parent)
    if path.is_dir() and any((path / name).is_file() for name in _SAVED_MODEL):
        return from_saved_model.load(config, target, path)
    if config.signatures:
        raise WorkloadError(f"workload.signatures: {path} is not a SavedModel folder")
    proto, form, source, checkpoint = find_graph(path)
    remarks = [] if source == path else [f"The graph is that of {source}."]
    if checkpoint and not config.checkpoint and target.runs:
        config = replace(config, checkpoint=str(checkpoint))
        remarks.append(f"The variables were restored from {checkpoint}.")
    graph_def = getattr(proto, "graph_def", proto)
    graph = imported(graph_def, source)
    remarks += ps_tasks.remarks(graph_def, target.deal)
    placed = ps_tasks.spread(proto, [node.name for node in graph_def.node], target.deal)
    workload = assemble(config, target, graph, placed, form, config.fetches, may_cut=True)
    return replace(workload, remarks=(*remarks, *workload.remarks))
