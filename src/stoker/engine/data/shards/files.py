"""From a pattern to its files, and from a file to its bytes, on this machine or in a bucket."""

import fnmatch
import functools
import glob
import io
import os
import posixpath
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from stoker.errors import InputError, StokerError, warn
from stoker.inputs.patterns import BRACES, WILDCARD
from stoker.runs.buckets import Bucket, Changed, NoSuchObject, Unreachable, is_url, shown

T = TypeVar("T")
Cancel = threading.Event
"""Once it is set, a thread's next read raises `CancelledError`."""

_PATIENCE_SECONDS = 15 * 60
_LONGEST_PAUSE_SECONDS = 5.0


@dataclass(frozen=True)
class File:
    place: str
    """Its absolute path, or its URL."""
    size: int
    stamp: str
    """Changes with every write: the file's times, or the object's ETag."""

    @property
    def is_remote(self) -> bool:
        return is_url(self.place)

    def now(self) -> "File":
        """An object stays as it was listed, as each read of it insists on that ETag."""
        return self if self.is_remote else _local_file(self.place)

    def read(self, start: int, stop: int, cancel: Cancel) -> bytes:
        if cancel.is_set():
            raise CancelledError
        try:
            if self.is_remote:
                return _patiently(lambda: Bucket(self.place).read("", (start, stop), self.stamp), cancel)
            with Path(self.place).open("rb") as file:
                file.seek(start)
                return file.read(stop - start)
        except Changed:
            raise self.changed() from None
        except (OSError, NoSuchObject) as error:
            raise _unreadable(self.place, error) from None

    def changed(self) -> InputError:
        how = f"was cut from {self.size:,} to {size:,} bytes" if (size := self.now().size) < self.size else ""
        return InputError(
            f"The shard {self.place} {how or 'has changed'} while in use. Restore it, and start again."
        )


class Stream(io.RawIOBase):
    """A file's bytes, fetched at least `ahead` at a time."""

    def __init__(self, file: File, cancel: Cancel, ahead: int = 0) -> None:
        self._file, self._cancel, self._ahead = file, cancel, ahead
        self._position, self._held_from, self._held = 0, 0, b""

    def hold(self, start: int, stop: int) -> None:
        """Fetch these bytes in one request, for the reads to come."""
        self._held_from, self._held = start, self._file.read(start, stop, self._cancel)
        if len(self._held) < stop - start:
            raise self._file.changed()

    def readinto(self, buffer: Any) -> int:
        start, size = self._position, self._file.size
        if (stop := min(start + len(buffer), size)) <= start:
            return 0
        if start < self._held_from or stop > self._held_from + len(self._held):
            self.hold(start, max(stop, min(start + self._ahead, size)))
        buffer[: stop - start] = memoryview(self._held)[start - self._held_from : stop - self._held_from]
        self._position = stop
        return stop - start

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def _patiently(request: Callable[[], T], cancel: Cancel) -> T:
    """Wait for a store that is away."""
    deadline, pause = time.monotonic() + _PATIENCE_SECONDS, 0.1
    while True:
        try:
            return request()
        except Unreachable as error:
            minutes = f"{_PATIENCE_SECONDS / 60:g} minutes"
            if time.monotonic() > deadline:
                raise StokerError(f"{error} Gave up after {minutes}. Start again once it is back.") from None
            # Without the object's name, so that Python shows it once.
            warn(f"Waiting for shards, for up to {minutes}: {str(error).partition(': ')[2]}")
        if cancel.wait(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS)):
            raise CancelledError


def _unreadable(place: str, error: Exception) -> InputError:
    missing = isinstance(error, FileNotFoundError | NoSuchObject)
    cause = "is missing" if missing else f"cannot be read ({getattr(error, 'strerror', None) or error})"
    return InputError(f"The shard {place} {cause}. Restore it, and start again.")


def _local_file(path: str) -> File:
    try:
        found = Path(path).stat()
    except OSError as error:
        raise _unreadable(path, error) from None
    return File(path, found.st_size, f"{found.st_mtime_ns}-{found.st_ctime_ns}")


@dataclass(frozen=True)
class Pattern:
    folder: str
    """The part before any wildcard, as an absolute path or a URL."""
    rest: str

    @classmethod
    def all_of(cls, given: str | os.PathLike[str]) -> Iterator["Pattern"]:
        """One for each way to fill in its braces."""
        for text in _without_braces(os.fspath(given)):
            if is_url(text) and not Bucket(text).prefix:
                raise InputError(f'{shown(text)} names no file. Add a pattern, such as "/*.parquet".')
            parts = (Bucket(text).url if is_url(text) else Path(text).expanduser().as_posix()).split("/")
            fixed = 0
            while fixed < len(parts) - 1 and not _is_wild("/".join(parts[: fixed + 1])):
                fixed += 1
            folder = "/".join([*parts[:fixed], ""])
            folder = folder if is_url(text) else Path(os.path.abspath(folder)).as_posix()  # noqa: PTH100
            yield cls(folder.rstrip("/"), "/".join(parts[fixed:]))

    def __str__(self) -> str:
        return f"{self.folder}/{self.rest}"


def _is_wild(text: str) -> bool:
    return bool(WILDCARD.search(text)) and (is_url(text) or not Path(text).exists())


def _without_braces(text: str) -> list[str]:
    if not (found := BRACES.search(text)) or (not is_url(text) and Path(text).exists()):
        return [text]
    first, last, words = found.groups()
    fills = words.split(",") if words else [f"{n:0{len(first)}}" for n in range(int(first), int(last) + 1)]
    if not fills:
        raise InputError(f"{shown(text)}: write the lower number first.")
    return [whole for fill in fills for whole in _without_braces(text.replace(found[0], fill, 1))]


def list_files(patterns: Sequence[Pattern]) -> dict[str, File]:
    """By name, in order. A name is relative to the patterns' folder, so that the shards may move."""
    objects_in = functools.cache(_objects_in)
    files: dict[str, File] = {}
    for pattern in patterns:
        if not is_url(str(pattern)):
            found = _on_disk(pattern)
        elif len(patterns) == 1 and not _is_wild(str(pattern)):  # its folder may be vast
            found = _one_object(str(pattern))
        else:
            found = _matching(pattern, objects_in(pattern.folder))
        if not found:
            raise InputError(
                f'No shard matches {pattern}. Name the files by a pattern, such as "corpus/*.parquet".'
            )
        files |= {file.place: file for file in found}
    folders = [f"{pattern.folder}/" for pattern in patterns]
    shared = posixpath.dirname(os.path.commonprefix(folders))  # noqa: RUF071
    return {place[len(shared) :].lstrip("/"): files[place] for place in sorted(files)}


def _objects_in(folder: str) -> dict[str, File]:
    listed = _patiently(Bucket(folder).list, Cancel())
    return {found.key: File(f"{folder}/{found.key}", found.size, found.etag) for found in listed}


def _one_object(url: str) -> list[File]:
    try:
        found = _patiently(lambda: Bucket(url).stat(""), Cancel())
    except NoSuchObject:
        return []
    return [File(url, found.size, found.etag)]


def _matching(pattern: Pattern, objects: dict[str, File]) -> list[File]:
    if not _is_wild(str(pattern)):
        return [objects[pattern.rest]] if pattern.rest in objects else []
    return [file for key, file in objects.items() if _matches(key.split("/"), pattern.rest.split("/"))]


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """As `glob` does on a disk: only ** crosses folders, and no wildcard matches a leading dot."""
    if not parts or not pattern:
        return not parts and pattern in ([], ["**"])
    shows = not parts[0].startswith(".") or pattern[0].startswith(".")
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or (shows and _matches(parts[1:], pattern))
    return shows and fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _on_disk(pattern: Pattern) -> list[File]:
    rest = pattern.rest if _is_wild(str(pattern)) else glob.escape(pattern.rest)
    names = glob.glob(rest, root_dir=f"{pattern.folder}/", recursive=True)  # noqa: PTH207
    paths = (Path(f"{pattern.folder}/", name) for name in names)
    return [_local_file(path.as_posix()) for path in paths if not path.is_dir()]
