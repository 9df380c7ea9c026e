"""Prepared data: built once, keyed by content and settings, and read through memory maps."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import DTypeLike, NDArray

from stoker.runs.files import Damaged, checksum, digest_of, sync, verify, write_manifest, writing

Arrays = Mapping[str, NDArray[Any]]
_MANIFEST = "entry.json"


@dataclass(frozen=True)
class Entry:
    arrays: Arrays
    facts: dict[str, Any]


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stoker"
    return Path(os.environ.get("STOKER_CACHE") or usual)


def cached(kind: str, key: object, build: Callable[[], Entry]) -> Entry:
    """The entry for `key`. Of several processes that ask at once, one builds it and the others wait."""
    path = cache_folder() / f"{kind}-{digest_of(key)}"
    lock = FileLock(path.with_suffix(".lock"))
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    try:
        try:
            manifest = verify(path / _MANIFEST)
        except Damaged:
            _write(path, build())
            manifest = verify(path / _MANIFEST)
    finally:
        lock.release()
    # As plain arrays over the map, which are much quicker to slice than np.memmap.
    arrays = {Path(name).stem: np.asarray(np.load(path / name, mmap_mode="r")) for name in manifest["files"]}
    return Entry(arrays, manifest["facts"])


def _write(path: Path, entry: Entry) -> None:
    with writing(path):
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir()
        files = {}
        for name, array in entry.arrays.items():
            file = path / f"{name}.npy"
            np.save(file, array, allow_pickle=False)
            sync(file)
            files[file.name] = checksum(file)
        write_manifest(path / _MANIFEST, {"facts": entry.facts}, files)


@dataclass(frozen=True)
class Ragged:
    """Rows of unequal length, end to end in one array."""

    values: NDArray[Any]
    starts: NDArray[np.int64]
    """One more than there are rows."""

    @classmethod
    def of(cls, rows: Iterable[Sequence[Any] | NDArray[Any]], dtype: DTypeLike) -> "Ragged":
        arrays = [np.empty(0, dtype), *(np.asarray(row, dtype) for row in rows)]
        return cls(np.concatenate(arrays), np.cumsum([len(array) for array in arrays], dtype=np.int64))

    @classmethod
    def of_texts(cls, texts: Iterable[str]) -> "Ragged":
        return cls.of((np.frombuffer(text.encode(), np.uint8) for text in texts), np.uint8)

    @classmethod
    def named(cls, arrays: Arrays, name: str) -> "Ragged":
        return cls(arrays[name], arrays[f"{name}_starts"])

    def as_arrays(self, name: str) -> dict[str, NDArray[Any]]:
        return {name: self.values, f"{name}_starts": self.starts}

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, row: int) -> NDArray[Any]:
        return self.values[self.starts[row] : self.starts[row + 1]]

    def text(self, row: int) -> str:
        return self[row].tobytes().decode()
