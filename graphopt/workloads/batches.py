"""Real feeds, from an .npz file whose keys name the graph's tensors."""

import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from graphopt.errors import WorkloadError
from graphopt.workloads.discovery import element
from graphopt.workloads.workload import Feed

Aliases = Mapping[str, Sequence[str]]  # the tensors behind each input name of the signatures


class _Entry(NamedTuple):
    key: str
    tensor: Any
    number: int | None  # of its batch, if the key says
    array: Any

    @property
    def has_extra_axis(self) -> bool:
        return bool(self.array.ndim - 1 == self.tensor.shape.rank)


def read_batches(path: Path, graph: Any, aliases: Aliases) -> Callable[[int], Feed]:
    """Each key holds one batch, a stack of batches, or (as `name@0`) one of several."""
    entries = []
    for key, array in _arrays(path).items():
        name, _, number = key.partition("@")
        if number and not number.isdecimal():
            raise WorkloadError(f"{path}: in {key!r}, a batch's number must follow the @")
        for each in aliases.get(name, [name if ":" in name else f"{name}:0"]):
            tensor = element(graph, each, str(path), list(aliases))
            cast = _cast(array, tensor, f"{path}: {key}")
            entries.append(_Entry(key, tensor, int(number) if number else None, cast))
    sizes = {len(each.array) for each in entries if each.array.ndim and not each.has_extra_axis}
    numbered: dict[str, dict[int, Any]] = {}
    for entry in entries:
        new = _batches(entry, sizes, path)
        if new.keys() & numbered.setdefault(entry.tensor.name, {}).keys():
            raise WorkloadError(f"{path} gives {entry.tensor.name} twice")
        numbered[entry.tensor.name].update(new)
    count = max(map(len, numbered.values()))
    for name, batches in numbered.items():
        if sorted(batches) not in ([0], list(range(count))):
            raise WorkloadError(f"{path}: {name} needs one batch, or batches 0 to {count - 1}")
    return lambda step: {name: batches[step % len(batches)] for name, batches in numbered.items()}


def _batches(entry: _Entry, sizes: set[int], path: Path) -> dict[int, Any]:
    """By number. `sizes` are the lengths of the arrays that can only be one batch each."""
    key, tensor, number, array = entry
    fits, where = tensor.shape.is_compatible_with, f"{path}: {key} has shape {array.shape}"
    if fits(array.shape):
        return {number or 0: array}
    # A data frame gives a column as (N, 1).
    is_column = array.ndim > 1 and array.shape[-1] == 1
    as_column = is_column and fits(array.shape[:-1])
    as_stack = number is None and entry.has_extra_axis and len(array) and fits(array.shape[1:])
    if as_stack and array.ndim > 1 and len(array) > 1:
        whole, each = len(array) in sizes, array.shape[1] in sizes
        if (as_column and whole == each) or (whole and not each and not as_column):
            one = f"one batch of {len(array)} examples"
            raise WorkloadError(
                f"{where}, and {tensor.name} takes {tensor.shape}. That could be {one}, or "
                f"{len(array)} batches of {array.shape[1]}. Give one batch in the tensor's own "
                f"shape, or several as {key}@0, {key}@1 and so on"
            )
        as_stack = not (as_column and whole)
    if as_stack:
        return dict(enumerate(array))
    if as_column:
        return {number or 0: array[..., 0]}
    if is_column and number is None and len(array) and fits(array.shape[1:-1]):
        return dict(enumerate(array[..., 0]))
    raise WorkloadError(
        f"{where}, but {tensor.name} takes {tensor.shape}, or a stack of such batches"
    )


def _arrays(path: Path) -> dict[str, Any]:
    arrays, key = {}, None
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            for key in archive:
                arrays[key] = np.asarray(archive[key])
    except OSError as error:
        raise WorkloadError(f"cannot read {path}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        if "allow_pickle" in str(error):
            raise WorkloadError(
                f"{path}: {key} holds Python objects, which are not read, since unpickling can run "
                f"code. Save plain arrays: strings as {key}.astype(str), or .astype(bytes) if they "
                f"are bytes, and batches of varying size as {key}@0, {key}@1 and so on"
            ) from None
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
