"""SavedModel folders, from TensorFlow 1 or 2."""

import os
import shutil
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from graphopt.errors import GraphError, OutputError
from graphopt.formats.files import MAX_BYTES
from graphopt.graph import ops
from graphopt.graph.library import Library
from graphopt.graph.protos import copy_of

INIT_SIGNATURE = "__saved_model_init_op"
_BINARY, _TEXT = "saved_model.pb", "saved_model.pbtxt"
_FINGERPRINT = "fingerprint.pb"  # hashes of the original graph, so it is left behind


def read_saved_model(folder: Path) -> Any:
    file = next((folder / name for name in (_BINARY, _TEXT) if (folder / name).is_file()), None)
    if file is None:
        raise GraphError(f"{folder} is not a SavedModel: it has no {_BINARY}")
    try:
        if file.stat().st_size > MAX_BYTES:
            raise GraphError(f"{file} is over 2 GiB, the most that a TensorFlow graph can hold")
        if file.name == _BINARY:
            model = SavedModel.FromString(file.read_bytes())
        else:
            model = text_format.Parse(file.read_text("utf-8-sig"), SavedModel())
    except OSError as error:
        raise GraphError(f"cannot read {file}: {error.strerror}") from error
    except DecodeError, text_format.ParseError, ValueError, RecursionError:
        raise GraphError(f"{file} is truncated or damaged") from None
    if not any(meta.graph_def.node for meta in model.meta_graphs):
        raise GraphError(f"{file} holds no graph; is it truncated?")
    return model


def has_objects(meta: Any) -> bool:
    """Whether it is from TensorFlow 2, whose loader reads only objects and their functions."""
    return bool(meta.HasField("object_graph_def"))


def keep_function_names(original: Any, rewritten: Any) -> None:
    """Objects know their functions by name, so each rewritten one takes its original's place."""
    library = Library(rewritten.library.function)
    for old, new in zip(original.node, rewritten.node, strict=True):
        if old.op in ops.CALLS and (name := old.attr["f"].func.name) != new.attr["f"].func.name:
            library[name].CopyFrom(library[new.attr["f"].func.name])
            library[name].signature.name = new.attr["f"].func.name = name
    needed = {function.signature.name for function in library.used_by(rewritten.node)}
    needed |= Library(original.library.function).keys()
    for index in reversed(range(len(rewritten.library.function))):
        if rewritten.library.function[index].signature.name not in needed:
            del rewritten.library.function[index]


@dataclass(frozen=True)
class SavedModelFolder:
    """The model that a MetaGraph came from, which is written again around its rewrite."""

    source: Path
    model: Any
    number: int  # of the MetaGraph
    given: Any  # the MetaGraph as the passes got it
    undo: Callable[[Any], None] | None  # takes back, in place, what was done to make `given`

    def destination(self, output: Path) -> Path:
        try:
            real = Path(os.path.realpath(output))
            if real.is_relative_to(self.source.resolve()):
                raise OutputError(f"output: {output} is in the input model; choose another place")
            if real.exists() and (not real.is_dir() or any(real.iterdir())):
                raise OutputError(f"output: a SavedModel needs a new or empty folder, not {output}")
            folder = next(parent for parent in real.parents if parent.exists())
        except OSError as error:
            raise OutputError(f"output: cannot write to {output}: {error.strerror}") from error
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise OutputError(f"output: cannot write in {folder}")
        return output

    def write(self, graph: Any, output: Path) -> Path:
        real = Path(os.path.realpath(self.destination(output)))
        model = copy_of(self.model)
        if graph != self.given:
            meta = model.meta_graphs[self.number]
            meta.CopyFrom(graph)
            if self.undo:
                self.undo(meta)
        if model.ByteSize() > MAX_BYTES:
            raise OutputError(f"{output} would be over 2 GiB, which TensorFlow cannot read back")
        partial = real.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            partial.mkdir(parents=True)
            for entry in self.source.iterdir():
                if entry.name not in (_BINARY, _TEXT, _FINGERPRINT):
                    _copy(entry, partial / entry.name)
            (partial / _BINARY).write_bytes(model.SerializeToString(deterministic=True))
            partial.rename(real)
        except OSError as error:
            raise OutputError(f"cannot write {output}: {error.strerror or error}") from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return output


def _copy(source: Path, target: Path) -> None:
    """Without the permissions, since a read-only folder could not be cleared after a failure."""
    if source.is_dir():
        target.mkdir()
        for entry in source.iterdir():
            _copy(entry, target / entry.name)
    else:
        shutil.copyfile(source, target)
