"""NumPy's .npz files as tables. The first axis of each array is the rows, and nothing is unpickled."""

import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import InputError, listing
from stoker.inputs.grids import MOST_COLUMNS, Line, require_names

_ROWS_AT_ONCE = 256
_DAMAGED = (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error, tokenize.TokenError)


def are_arrays(members: Collection[str]) -> bool:
    """Whether a zip archive with these members is an .npz file."""
    return bool(members) and all(name.endswith(".npy") for name in members)


def is_npz(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return are_arrays(archive.namelist())


def npz(path: Path, name: str) -> Iterator[Line]:
    """The column names and then the rows. An array of 2 axes is several columns; one of 3 holds grids."""
    arrays = _load(path, name)
    if len({array.shape[:1] for array in arrays.values()}) > 1 or not all(a.ndim for a in arrays.values()):
        shapes = listing([f"{key} {list(array.shape)}" for key, array in arrays.items()])
        raise InputError(
            f"{name}: the arrays need one length, the number of rows, and their shapes are {shapes}. "
            "Save each split in a file of its own, with nothing but its columns."
        )
    columns = [column for key, array in arrays.items() for column in _columns(key, array, name)]
    require_names(names := [key for key, _ in columns], name)
    yield 0, list(names)
    for start in range(0, len(next(iter(arrays.values()))), _ROWS_AT_ONCE):
        cells = (_values(array[start : start + _ROWS_AT_ONCE]) for _, array in columns)
        yield from enumerate(map(list, zip(*cells, strict=True)), start + 1)


def _load(path: Path, name: str) -> dict[str, NDArray[Any]]:
    try:
        with np.load(path, allow_pickle=False) as file:
            return {key: np.asarray(file[key]) for key in file.files}
    except _DAMAGED as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{name} has an array of Python objects, and Stoker unpickles nothing. "
                "Save it as text or numbers, as with array.astype(str)."
            ) from error
        raise InputError(f"{name} cannot be read as arrays ({error}). Copy or save it again.") from error


def _columns(key: str, array: NDArray[Any], name: str) -> list[tuple[str, NDArray[Any]]]:
    if fields := array.dtype.names:
        return [column for field in fields for column in _columns(field, array[field], name)]
    shape, array = array.shape, array.squeeze(tuple(a for a in range(1, array.ndim) if array.shape[a] == 1))
    if array.ndim > 3 or (array.ndim == 2 and array.shape[1] > MOST_COLUMNS) or 0 in shape[1:]:
        raise InputError(
            f'{name}: the array "{key}" has the shape {list(shape)}. Reshape it to [rows], '
            f"[rows, up to {MOST_COLUMNS:,} columns] or [rows, height, width]."
        )
    return [(f"{key}_{n}", own) for n, own in enumerate(array.T)] if array.ndim == 2 else [(key, array)]


def _values(array: NDArray[Any]) -> list[Any]:
    if array.dtype.kind == "f" and array.itemsize != 8:  # through its text, so that 0.1 stays 0.1
        array = array.astype(str).astype(np.float64)
    return (array.astype("datetime64[us]") if array.dtype.kind == "M" else array).tolist()
