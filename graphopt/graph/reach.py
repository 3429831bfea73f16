"""What running some nodes of a GraphDef would set off, inside its functions too."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from tensorflow.core.framework.types_pb2 import DT_STRING

from graphopt.graph.protos import node_name, references

_WRITES_FILES = {
    "Save",
    "SaveV2",
    "SaveSlices",
    "MergeV2Checkpoints",
    "WriteFile",
    "SaveDataset",
    "SaveDatasetV2",
    "DatasetToTFRecord",
    "ExperimentalDatasetToTFRecord",
    "SnapshotDataset",
    "SnapshotDatasetV2",
    "DistributedSave",
    "CreateSummaryFileWriter",
    "CreateSummaryDbWriter",
}
_CACHES = {"CacheDataset", "CacheDatasetV2"}  # they write files if given a name


def file_writer(graph_def: Any, fetches: Sequence[str], fed: Collection[str] = ()) -> Any:
    """The first NodeDef that would write a file, or None."""
    nodes = list(nodes_run(graph_def, fetches, fed))
    blank = {node.name for node in nodes if _is_empty_string(node)}
    blank -= {node.name for node in nodes if not _is_empty_string(node)}  # in another function
    for node in nodes:
        caches = node.op in _CACHES and node_name(node.input[1]) not in blank
        if caches or node.op in _WRITES_FILES:
            return node
    return None


def nodes_run(graph_def: Any, fetches: Sequence[str], fed: Collection[str] = ()) -> Iterator[Any]:
    """The ancestors of `fetches`, and the bodies of the functions that they call."""
    nodes = {node.name: node for node in graph_def.node}
    bodies = {function.signature.name: function for function in graph_def.library.function}
    names = [node_name(fetch) for fetch in fetches]
    calls: list[str] = []
    given = set(fed)
    while names or calls:
        if names and (node := nodes.pop(names.pop(), None)):
            names += (node_name(name) for name in node.input if not {name, f"{name}:0"} & given)
            reached = [node]
        elif calls and (body := bodies.pop(calls.pop(), None)):
            reached = body.node_def
        else:
            continue
        for node in reached:
            calls += [node.op, *(called.name for called in references(node))]
            yield node


def _is_empty_string(node: Any) -> bool:
    if node.op != "Const":
        return False
    value = node.attr["value"].tensor
    return value.dtype == DT_STRING and not any(value.string_val) and not value.tensor_content
