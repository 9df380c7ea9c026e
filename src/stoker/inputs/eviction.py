"""What the cache holds, and removing entries that no process is using.

A process that uses a file holds a shared flock on it, which ends with the process. A file is removed only
under an exclusive one.
"""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from stoker.errors import InputError
from stoker.runs.files import Damaged, read_manifest, writing

MANIFEST = "entry.json"
_DEFAULT_CAP_GB = 20
_ENTRY = re.compile(r"(?P<entry>(?P<kind>\w+)-[0-9a-f]{16})(\.lock)?")
_GENERATED, _GENERATED_LOCK = "generated", ".stoker.lock"
_GENERATED_FILE = re.compile(r".+-[0-9a-f]{16}\.jsonl")
PIECE, INDEX = "shards", "shard-index"
"""Kinds whose entries are single files, in a folder of the kind's name."""
_SINGLE_FILE = re.compile(r"[0-9a-f]{16}(\.partial)?")


def cap_bytes() -> float:
    given = os.environ.get("STOKER_CACHE_GB") or _DEFAULT_CAP_GB
    with contextlib.suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 1e9
    raise InputError(f'STOKER_CACHE_GB: "{given}" is not a number of gigabytes. Write it like 50 or 0.5.')


def _flock(file: BinaryIO, exclusive: bool) -> None:
    if sys.platform != "win32":  # Windows itself refuses to delete a file that is open or mapped
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)


def open_in_use(path: Path, mode: str = "rb") -> BinaryIO:
    """Safe from eviction until the file, and every memory map of it, is closed."""
    file: BinaryIO = path.open(mode)  # type: ignore[assignment]
    with contextlib.suppress(OSError):  # a file system without flock, where `remove` removes nothing
        _flock(file, exclusive=False)
    return file


def generated_folder(cache: Path) -> Path:
    """For a generator's rows, as NAME-DIGEST.jsonl. Safe from eviction while this process lives."""
    with writing(folder := cache / _GENERATED):
        folder.mkdir(parents=True, exist_ok=True)
        _in_use_until_exit(folder / _GENERATED_LOCK)
    return folder


@functools.cache
def _in_use_until_exit(path: Path) -> BinaryIO:
    return open_in_use(path, "a+b")


@dataclass(frozen=True)
class Stored:
    """An entry's folder, or a file of generated rows or of shards."""

    path: Path
    kind: str
    size_bytes: int
    used_at: float

    def remove(self) -> bool:
        """False, with nothing removed, if a process is building or using it."""
        try:
            with contextlib.ExitStack() as locks:
                if self.kind == _GENERATED:
                    _flock(locks.enter_context(self.path.with_name(_GENERATED_LOCK).open("ab")), True)
                    self.path.unlink(missing_ok=True)
                    return True
                if self.kind in (PIECE, INDEX):
                    # Under its builder's lock, as a file is there for a moment before it is in use.
                    locks.enter_context(FileLock(lock := self.path.with_suffix(".lock"), timeout=0))
                    locks.callback(lock.unlink, missing_ok=True)
                    if sys.platform != "win32":
                        _flock(locks.enter_context(self.path.open("r+b")), True)
                    self.path.unlink()
                    return True
                locks.enter_context(FileLock(lock := self.path.with_suffix(".lock"), timeout=0))
                files = _own_files(self.path)  # again, as a build may have ended since the listing
                for file in files if sys.platform != "win32" else ():
                    _flock(locks.enter_context(file.open("r+b")), True)
                for file in files:
                    file.unlink()
                with contextlib.suppress(OSError):  # a file that is not Stoker's keeps the folder
                    self.path.rmdir()
                with contextlib.suppress(OSError):
                    lock.unlink()  # filelock sends a process that was waiting for it to a new file
        except OSError:  # filelock's Timeout is one too
            return False
        return True


def _own_files(entry: Path) -> list[Path]:
    """The manifest comes last, so that a removal that is cut short leaves a recognisable entry."""
    return [*entry.glob("*.npy"), *entry.glob(f".{MANIFEST}.partial"), *entry.glob(MANIFEST)]


def _has_manifest(entry: Path) -> bool:
    try:
        return "facts" in read_manifest(entry / MANIFEST)
    except (Damaged, InputError):
        return False


def _found(cache: Path, kinds: Collection[str]) -> Iterator[tuple[Path, str, list[Path]]]:
    names = (_ENTRY.fullmatch(path.name) for path in cache.glob("*-*"))
    for entry, kind in {(cache / name["entry"], name["kind"]) for name in names if name}:
        # A build that was killed leaves its lock file, and no manifest.
        if (kind in kinds and entry.with_suffix(".lock").exists()) or _has_manifest(entry):
            yield entry, kind, _own_files(entry)
    for file in (cache / _GENERATED).glob("*.jsonl"):
        if _GENERATED_FILE.fullmatch(file.name):
            yield file, _GENERATED, [file]


def stored_entries(cache: Path, kinds: Collection[str]) -> list[Stored]:
    """What any version of Stoker wrote, least recently used first. The folder may hold other things too."""
    entries = []
    for path, kind, files in _found(cache, kinds):
        with contextlib.suppress(OSError):  # another process is removing it
            if not path.is_symlink():
                used_at = (path if path.exists() else path.with_suffix(".lock")).stat().st_mtime
                entries.append(Stored(path, kind, sum(f.stat().st_size for f in files), used_at))
    for kind in (PIECE, INDEX):
        for path in (path for path in (cache / kind).glob("*") if _SINGLE_FILE.fullmatch(path.name)):
            with contextlib.suppress(OSError):
                entries.append(Stored(path, kind, (found := path.stat()).st_size, found.st_mtime))
    return sorted(entries, key=lambda entry: entry.used_at)


def evict(entries: list[Stored], most_bytes: float) -> None:
    excess = sum(entry.size_bytes for entry in entries) - most_bytes
    for entry in sorted(entries, key=lambda entry: entry.kind == INDEX):  # small, and dear to make again
        if excess > 0 and entry.remove():
            excess -= entry.size_bytes
