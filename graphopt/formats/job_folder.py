"""What a training job leaves behind: a model folder, its checkpoints, and TensorBoard's events."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from graphopt.errors import GraphError
from graphopt.formats.files import GraphFile, read_graph

_CHECKPOINT_FILE = re.compile(r"\.(index|data-\d+-of-\d+)$")
_EVENTS = "*tfevents*"  # as TensorBoard tells them


class Found(NamedTuple):
    graph: Any  # a GraphDef or a MetaGraphDef
    form: GraphFile
    source: Path
    checkpoint: Path | None = None  # its prefix


def find_graph(path: Path) -> Found:
    """From a graph file, an event file, a checkpoint or a model folder."""
    prefix = Path(_CHECKPOINT_FILE.sub("", str(path)))
    if path.is_dir():
        return _in_folder(path, latest_checkpoint(path))
    if (prefix != path or not path.exists()) and Path(f"{prefix}.index").is_file():
        return _in_folder(path.parent, prefix)
    if not (path.is_file() and path.match(_EVENTS)):
        return Found(*read_graph(path), path)
    if found := _in_events(path):
        return found
    raise GraphError(f"the event file {path} holds no graph; a job writes that only as it starts")


def latest_checkpoint(folder: Path) -> Path | None:
    """The folder's own record names absolute paths, which a copy of the folder does not have."""
    state = tf.train.get_checkpoint_state(str(folder)) if (folder / "checkpoint").exists() else None
    if state:
        recorded = Path(state.model_checkpoint_path)
        for prefix in (folder / recorded.name, recorded):
            if Path(f"{prefix}.index").is_file() or prefix.is_file():
                return prefix
    return next((index.with_suffix("") for index in _latest_first(folder, "*.index")), None)


def _in_folder(folder: Path, checkpoint: Path | None) -> Found:
    """A MetaGraph is best, since it names the train op and the saver."""
    files = [Path(f"{checkpoint}.meta")] if checkpoint else []
    files += [*_latest_first(folder, "*.meta"), folder / "graph.pbtxt", folder / "graph.pb"]
    files = [file for file in files if file.is_file()]
    events = [*_latest_first(folder, _EVENTS), *_latest_first(folder, f"train/{_EVENTS}")]
    if files:
        found: Found | None = Found(*read_graph(files[0]), files[0])
    else:
        found = next(filter(None, map(_in_events, events)), None)
    if found is None:
        raise GraphError(
            f"{folder} is not a SavedModel, and has no .meta file, graph.pbtxt or event file with "
            "a graph" + (". A TensorFlow 2 checkpoint holds only values" if checkpoint else "")
        )
    form = replace(found.form, inputs=(*files, *events))
    return Found(found.graph, form, found.source, checkpoint)


def _latest_first(folder: Path, pattern: str) -> list[Path]:
    """By the step or the time in their names."""

    def numbers(file: Path) -> tuple[list[int], str]:
        return [int(number) for number in re.findall(r"\d+", file.name)], file.name

    return sorted(filter(Path.is_file, folder.glob(pattern)), key=numbers, reverse=True)


def _in_events(path: Path) -> Found | None:
    last = {event.WhichOneof("what"): event for event in _events(path)}
    for field, kind, name in (
        ("meta_graph_def", MetaGraphDef, "graph.meta"),
        ("graph_def", GraphDef, "graph.pb"),
    ):
        if field in last:
            try:
                graph = kind.FromString(getattr(last[field], field))
            except DecodeError:
                raise GraphError(f"the graph in {path} is damaged") from None
            return Found(graph, GraphFile(name, inputs=(path,)), path)
    return None


def _events(path: Path) -> Iterator[Any]:
    try:
        with contextlib.suppress(tf.errors.DataLossError, DecodeError):  # a job killed mid-record
            yield from tf.compat.v1.train.summary_iterator(str(path))
    except tf.errors.OpError as error:
        raise GraphError(f"cannot read {path}: {error.message}") from None
