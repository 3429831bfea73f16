"""`workload=file`: a graph that the user's own job wrote."""

from pathlib import Path

from graphopt.config.workloads import FileConfig
from graphopt.errors import WorkloadError
from graphopt.formats.files import read_graph
from graphopt.workloads import from_saved_model
from graphopt.workloads.assembly import assemble
from graphopt.workloads.discovery import imported
from graphopt.workloads.workload import Target, Workload


def load(config: FileConfig, target: Target) -> Workload:
    path = Path(config.path or "").expanduser()
    if path.is_dir():
        return from_saved_model.load(config, target, path)
    if path.name in ("saved_model.pb", "saved_model.pbtxt"):
        return from_saved_model.load(config, target, path.parent)
    if config.signatures:
        raise WorkloadError(f"workload.signatures: {path} is not a SavedModel folder")
    proto, form = read_graph(path)
    graph = imported(getattr(proto, "graph_def", proto), path)
    return assemble(config, target, graph, proto, form, config.fetches)
