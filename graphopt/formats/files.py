"""Graph files: a GraphDef or a MetaGraphDef, binary or text, written back as it was read."""

import os
import re
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from graphopt.errors import GraphError, OutputError

MAX_BYTES = 2**31 - 1  # protobuf cannot parse more

# The suffix says little: `tf.io.write_graph` writes text to "graph.pb" unless told otherwise.
_FIRST_TEXT_FIELD = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*+)*+([a-z_]+)\s*[:{<]")
_TEXT_TYPES = {
    field.name.encode(): kind
    for kind in (GraphDef, MetaGraphDef)
    for field in kind.DESCRIPTOR.fields
}


@dataclass(frozen=True)
class GraphFile:
    """How a graph is stored, and the files of the user's that writing it must leave alone."""

    name: str
    text: bool = False
    inputs: tuple[Path, ...] = ()

    def destination(self, output: Path) -> Path:
        """`output` itself if it is named like a graph file, else a file in that folder."""
        suffixes = {".pb", ".pbtxt", ".meta", Path(self.name).suffix} - {""}
        try:
            is_file = output.suffix in suffixes and not output.is_dir()
            path = output if is_file else output / self.name
            real = Path(os.path.realpath(path))  # "new/../model.pb" does not exist yet
            if real.exists() and any(real.samefile(file) for file in self.inputs if file.exists()):
                raise OutputError(f"output: {path} is an input of this run; choose another place")
            if path.is_dir():
                raise OutputError(f"output: {path} is a folder")
            folder = next(parent for parent in path.absolute().parents if parent.exists())
        except OSError as error:
            raise OutputError(f"output: cannot write to {output}: {error.strerror}") from error
        if not folder.is_dir():
            raise OutputError(f"output: {folder} is a file, not a folder")
        if not os.access(folder, os.W_OK):
            raise OutputError(f"output: cannot write in {folder}")
        return path

    def write(self, graph: Any, output: Path) -> Path:
        path = self.destination(output)
        if self.text:
            data = text_format.MessageToString(graph).encode()
        else:
            data = graph.SerializeToString(deterministic=True)
        if len(data) > MAX_BYTES:
            raise OutputError(f"{path} would be over 2 GiB, which TensorFlow cannot read back")
        _write_atomically(path, data)
        return path


def read_graph(path: Path) -> tuple[Any, GraphFile]:
    """The GraphDef or MetaGraphDef in a file, and its form."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise GraphError(f"{path} is over 2 GiB, the most that a TensorFlow graph can hold")
        data = path.read_bytes()
    except OSError as error:
        raise GraphError(f"cannot read {path}: {error.strerror}") from error
    if not data.strip():
        raise GraphError(f"{path} is empty")
    start = _FIRST_TEXT_FIELD.match(data)
    text_type = _TEXT_TYPES.get(start[1]) if start else None
    graph = _parse_text(path, data, text_type) if text_type else _parse_binary(path, data)
    if not _nodes(graph):
        raise GraphError(f"{path} holds no nodes; is it truncated?")
    return graph, GraphFile(path.name, text=text_type is not None, inputs=(path,))


def _nodes(graph: Any) -> Any:
    return getattr(graph, "graph_def", graph).node


def _parse_text(path: Path, data: bytes, kind: Any) -> Any:
    try:
        return text_format.Parse(data.decode("utf-8-sig"), kind())
    except (text_format.ParseError, ValueError, RecursionError) as error:
        # The parser quotes the whole line, which can be megabytes of a constant.
        cause = re.sub(r" : '.*': ", ": ", str(error), count=1, flags=re.DOTALL)[:200]
        raise GraphError(f"{path} is truncated or damaged: {cause}") from error


def _parse_binary(path: Path, data: bytes) -> Any:
    kinds = (MetaGraphDef, GraphDef) if path.suffix == ".meta" else (GraphDef, MetaGraphDef)
    for kind in kinds:
        try:
            graph = kind.FromString(data)
        except DecodeError:
            continue
        # One message often parses as another, so look at what came out.
        if _nodes(graph) and all(node.name and node.op.isidentifier() for node in _nodes(graph)):
            return graph
    raise GraphError(f"{path} is truncated, or is not a GraphDef or MetaGraphDef (binary or UTF-8)")


def _write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from error
