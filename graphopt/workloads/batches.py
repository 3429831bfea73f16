"""Real feeds, from an .npz file whose keys name the graph's tensors."""

import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from graphopt.errors import WorkloadError
from graphopt.workloads.discovery import element
from graphopt.workloads.workload import Feed


def read_batches(path: Path, graph: Any) -> Callable[[int], Feed]:
    """Each key holds one batch, a stack of batches, or (as `name@0`) one of several."""
    numbered: dict[str, dict[int, Any]] = {}
    for key, array in _arrays(path).items():
        name, _, number = key.partition("@")
        tensor = element(graph, name if ":" in name else f"{name}:0", str(path))
        if number and not number.isdecimal():
            raise WorkloadError(f"{path}: in {key!r}, a batch's number must follow the @")
        stacked = not number and array.ndim - 1 == tensor.shape.rank
        array = _cast(array, tensor, f"{path}: {key}")
        shape = array.shape[1:] if stacked else array.shape
        if not tensor.shape.is_compatible_with(shape) or (stacked and not len(array)):
            raise WorkloadError(
                f"{path}: {key} has shape {array.shape}, but {tensor.name} takes "
                f"{tensor.shape}, or a stack of such batches"
            )
        new = dict(enumerate(array)) if stacked else {int(number or 0): array}
        if new.keys() & numbered.setdefault(tensor.name, {}).keys():
            raise WorkloadError(f"{path} gives {tensor.name} twice")
        numbered[tensor.name].update(new)
    count = max(map(len, numbered.values()))
    for name, batches in numbered.items():
        if sorted(batches) not in ([0], list(range(count))):
            raise WorkloadError(f"{path}: {name} needs one batch, or batches 0 to {count - 1}")
    return lambda step: {name: batches[step % len(batches)] for name, batches in numbered.items()}


def _arrays(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = {key: np.asarray(array) for key, array in archive.items()}
    except OSError as error:
        raise WorkloadError(f"cannot read {path}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise WorkloadError(f"{path} is not an .npz of plain arrays: {error}") from error
    if not arrays:
        raise WorkloadError(f"{path} holds no arrays")
    return arrays


def _cast(array: Any, tensor: Any, where: str) -> Any:
    """The array in the tensor's type, provided that nothing but float precision is lost."""
    if tensor.dtype == tf.string and array.dtype.kind in "SU":
        return (np.char.encode(array) if array.dtype.kind == "U" else array).astype(object)
    if (tensor.dtype.is_numeric or tensor.dtype.is_bool) and array.dtype.kind in "biufc":
        with np.errstate(invalid="ignore"):
            cast = array.astype(tensor.dtype.as_numpy_dtype, copy=False)
        if tensor.dtype.is_floating or tensor.dtype.is_complex or np.array_equal(cast, array):
            return cast
    raise WorkloadError(f"{where} holds {array.dtype} values that do not fit {tensor.dtype.name}")
