"""Restores a user's checkpoint into a graph, with the graph's own saver where it has one."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from graphopt.errors import WorkloadError
from graphopt.formats.job_folder import latest_checkpoint
from graphopt.graph.ops import VARIABLES
from graphopt.workloads.discovery import RESTORE_OPS, element, listing, needed_by
from graphopt.workloads.workload import Call


def restore_calls(
    checkpoint: str, graph: Any, proto: Any, initialisers: Mapping[Any, Any]
) -> list[Call]:
    prefix = _prefix(Path(checkpoint).expanduser().absolute())
    try:
        reader = tf.train.load_checkpoint(prefix)
        saver = _saver(graph, proto)
        if saver is None:
            return _through_initialisers(reader, prefix, graph, initialisers)
        restore, filename = saver
        keys = [
            key.decode()
            for op in needed_by([restore])
            if op.type in RESTORE_OPS and (names := tf.get_static_value(op.inputs[1])) is not None
            for key in ([names] if isinstance(names, bytes) else names.flat)
        ]
        _check_fit(reader, prefix, keys, graph)
    except (tf.errors.OpError, ValueError, IndexError) as error:
        cause = getattr(error, "message", str(error)).splitlines()[0]
        raise WorkloadError(f"workload.checkpoint: cannot read {prefix}: {cause}") from error
    return [Call((restore.name,), {filename.name: prefix})]


def _prefix(path: Path) -> str:
    """People name a checkpoint by its folder, its prefix or any one of its files."""
    if path.is_dir():
        if (latest := latest_checkpoint(path)) is None:
            raise WorkloadError(f"workload.checkpoint: no checkpoint is recorded in {path}")
        return str(latest)
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path))
    if not Path(f"{prefix}.index").is_file() and not Path(prefix).is_file():
        raise WorkloadError(f"workload.checkpoint: there is no checkpoint at {path}")
    return prefix


def _saver(graph: Any, proto: Any) -> tuple[Any, Any] | None:
    """The op that restores, and the tensor that tells it the file."""
    saver = getattr(proto, "saver_def", None)
    if saver and saver.restore_op_name:
        names = saver.restore_op_name, saver.filename_tensor_name
        restore, filename = (element(graph, name, "the graph's saver") for name in names)
        return restore, filename
    for op in graph.get_operations():
        if op.name.endswith("/restore_all"):
            for reading in needed_by([op]):
                if reading.type in RESTORE_OPS:
                    return op, reading.inputs[0]
    return None


def _through_initialisers(
    reader: Any, prefix: str, graph: Any, initialisers: Mapping[Any, Any]
) -> list[Call]:
    """Without a saver, each saved value is fed to its variable's initialiser."""
    assigns = {op.name: assign for op, assign in initialisers.items() if op.type in VARIABLES}
    _check_fit(reader, prefix, list(assigns), graph)
    return [
        Call((assign.name,), {assign.inputs[1].name: reader.get_tensor(name)})
        for name, assign in assigns.items()
    ]


def _check_fit(reader: Any, prefix: str, keys: list[str], graph: Any) -> None:
    saved = reader.get_variable_to_shape_map()
    if missing := [key for key in dict.fromkeys(keys) if key not in saved]:
        raise WorkloadError(f"workload.checkpoint: {prefix} lacks {listing(missing)}")
    for op in graph.get_operations():
        if op.type in VARIABLES and op.name in saved:
            shape = tf.TensorShape(op.get_attr("shape"))
            if shape.rank and not shape.is_compatible_with(saved[op.name]):
                raise WorkloadError(
                    f"workload.checkpoint: {op.name} has shape {saved[op.name]} in {prefix}, "
                    f"but {shape.as_list()} in the graph"
                )
