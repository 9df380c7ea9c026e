"""The cache of prepared datasets: built once, keyed by content and settings, and read through memory maps."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from filelock import FileLock
from numpy.typing import DTypeLike, NDArray

from stoker.inputs.cache_versions import KINDS, versions_of
from stoker.inputs.eviction import MANIFEST, cap_bytes, evict, open_in_use, stored_entries
from stoker.runs.files import Damaged, checksum, digest_of, read_manifest, verify, write_manifest, writing
from stoker.runs.files import cache_folder as cache_folder

Arrays = Mapping[str, NDArray[Any]]
_HEADER_BYTES = 128  # NumPy pads its header so that the first axis can grow in place


@dataclass(frozen=True)
class Entry:
    arrays: Arrays
    facts: dict[str, Any]


def key_of(name: str) -> int:
    """A hash that fits an int64 array. Stored models hold these, so it may never change."""
    return xxhash.xxh3_64_intdigest(name.encode(errors="replace")) >> 1


class Writer:
    """Arrays that grow on disk, so that preparing data takes no memory for its result."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, BinaryIO] = {}
        self._headers: dict[str, dict[str, Any]] = {}

    def length(self, name: str) -> int:
        return self._headers[name]["shape"][0] if name in self._headers else 0

    def add(self, name: str, array: NDArray[Any]) -> None:
        """Append along the first axis."""
        with writing(self._folder):
            if name not in self._files:
                self._files[name] = (self._folder / f"{name}.npy").open("wb")
                self._headers[name] = {"descr": array.dtype.str, "fortran_order": False, "shape": (0,)}
                self._files[name].seek(_HEADER_BYTES)
            assert array.dtype.str == self._headers[name]["descr"], name
            self._headers[name]["shape"] = (self.length(name) + len(array), *array.shape[1:])
            self._files[name].write(np.ascontiguousarray(array).data if array.size else b"")

    def add_ragged(self, name: str, rows: "Ragged") -> None:
        self.add(f"{name}_starts", rows.starts[bool(self.length(f"{name}_starts")) :] + self.length(name))
        self.add(name, rows.values)

    def add_all(self, arrays: Arrays) -> None:
        """Plain arrays, and ragged ones as `Ragged.as_arrays` gives them."""
        for name, array in arrays.items():
            if f"{name}_starts" in arrays:
                self.add_ragged(name, Ragged.named(arrays, name))
            elif not name.endswith("_starts"):
                self.add(name, array)

    def _commit(self, facts: Mapping[str, Any]) -> None:
        checksums = {}
        with writing(self._folder):
            for name, file in self._files.items():
                file.seek(0)
                np.lib.format.write_array_header_1_0(file, self._headers[name])
                assert file.tell() == _HEADER_BYTES
                file.close()
                checksums[f"{name}.npy"] = checksum(self._folder / f"{name}.npy")
            # Not synced: whatever a power cut leaves fails its checksum, and is built again.
            write_manifest(self._folder / MANIFEST, {"facts": facts}, checksums)

    def _close(self) -> None:
        for file in self._files.values():
            with contextlib.suppress(OSError):
                file.close()


def cached(kind: str, key: object, build: Callable[[], Entry]) -> Entry:
    """As `streamed`, for arrays that are built in memory."""

    def write(writer: Writer) -> Mapping[str, Any]:
        writer.add_all((entry := build()).arrays)
        return entry.facts

    return streamed(kind, key, write)


def streamed(kind: str, key: object, write: Callable[[Writer], Mapping[str, Any]]) -> Entry:
    """The entry for `key`. Of several processes that ask at once, one writes it and the others wait."""
    path, most_bytes = cache_folder() / f"{kind}-{digest_of([versions_of(kind), key])}", cap_bytes()
    lock = FileLock(path.with_suffix(".lock"))
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    try:
        try:
            manifest, built = verify(path / MANIFEST), False
        except Damaged:
            manifest, built = _write(path, write), True
        arrays = {Path(name).stem: _memory_map(path / name) for name in manifest["files"]}
        with contextlib.suppress(OSError):
            os.utime(path)  # the time of last use, for eviction
    finally:
        lock.release()
    if built:
        evict(stored_entries(path.parent, KINDS), most_bytes)
    return Entry(arrays, manifest["facts"])


def _memory_map(path: Path) -> NDArray[Any]:
    """The map inherits the file's lock, so the entry is in use for as long as a view of the array lives."""
    with open_in_use(path) as file:
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        # As a plain array, which is much quicker to slice than np.memmap.
        return np.asarray(np.memmap(file, dtype, "r", _HEADER_BYTES, shape))


def _write(path: Path, write: Callable[[Writer], Mapping[str, Any]]) -> dict[str, Any]:
    with writing(path):
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir()
    writer = Writer(path)
    try:
        writer._commit(write(writer))
    except BaseException:
        writer._close()
        shutil.rmtree(path, ignore_errors=True)
        raise
    return read_manifest(path / MANIFEST)


@dataclass(frozen=True)
class Ragged:
    """Variable-length rows, concatenated in one array without padding."""

    values: NDArray[Any]
    starts: NDArray[np.int64]
    """Each row's offset in `values`, and then the total length."""

    @classmethod
    def of(cls, rows: Iterable[Sequence[Any] | NDArray[Any]], dtype: DTypeLike) -> "Ragged":
        arrays = [np.empty(0, dtype), *(np.asarray(row, dtype) for row in rows)]
        return cls(np.concatenate(arrays), np.cumsum([len(array) for array in arrays], dtype=np.int64))

    @classmethod
    def of_texts(cls, texts: Iterable[str]) -> "Ragged":
        return cls.of((np.frombuffer(text.encode(errors="replace"), np.uint8) for text in texts), np.uint8)

    @classmethod
    def named(cls, arrays: Arrays, name: str) -> "Ragged":
        return cls(arrays[name], arrays[f"{name}_starts"])

    def as_arrays(self, name: str) -> dict[str, NDArray[Any]]:
        return {name: self.values, f"{name}_starts": self.starts}

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, row: int) -> NDArray[Any]:
        return self.values[self.starts[row] : self.starts[row + 1]]

    def take(self, rows: NDArray[np.int64]) -> "Ragged":
        counts = self.starts[rows + 1] - self.starts[rows]
        starts = np.concatenate([[0], np.cumsum(counts)])
        return Ragged(
            self.values[np.repeat(self.starts[rows] - starts[:-1], counts) + np.arange(starts[-1])], starts
        )

    def text(self, row: int) -> str:
        return self[row].tobytes().decode()
