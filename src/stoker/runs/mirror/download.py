"""From the objects that a head lists to the files of a run folder. Every byte is checked."""

import contextlib
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path, PureWindowsPath
from typing import Any

import xxhash

from stoker.errors import InputError
from stoker.runs.buckets import Bucket, NoSuchObject
from stoker.runs.files import checksum, replacing, writing
from stoker.runs.mirror.head import SPARE, Entry, has_spare

Retrying = Callable[[Callable[[], Any]], Any]


class Downloads:
    def __init__(self, bucket: Bucket, root: Path, retrying: Retrying = lambda request: request()) -> None:
        self.damaged: list[Entry] = []
        """Those that are missing, or are not what was uploaded."""
        self._bucket, self._root, self._retrying = bucket, root, retrying
        self._whole: dict[str, Path] = {}

    def files(self, entries: dict[str, Entry]) -> None:
        """Those that are not here yet. A damaged object stays damaged, for the manifests to tell."""
        for path, entry in entries.items():
            if PureWindowsPath(path).anchor or ".." in PureWindowsPath(path).parts:
                raise InputError(f'{self._bucket.url} lists the file "{path}", which lies outside the run.')
            file = self._root / path
            if not (file.is_file() and checksum(file) == entry.checksum):
                with writing(file):
                    file.parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(NoSuchObject), replacing(file, durable=True) as partial:
                    self._fetch(entry, partial, [entry.key, entry.key + SPARE][: 1 + has_spare(path)])
            if path.startswith("frozen/") and entry not in self.damaged:
                self._whole[entry.checksum] = file

    def check(self, entries: Iterable[Entry], scratch: Path) -> None:
        """Read objects whose files are here already."""
        for entry in entries:
            with writing(scratch), contextlib.suppress(NoSuchObject):
                self._fetch(entry, scratch, [entry.key])
        scratch.unlink(missing_ok=True)

    def _fetch(self, entry: Entry, partial: Path, keys: list[str]) -> None:
        partial.unlink(missing_ok=True)
        if entry.checksum in self._whole:  # frozen weights are stored twice
            shutil.copyfile(self._whole[entry.checksum], partial)
            return
        for key in keys:
            with contextlib.suppress(NoSuchObject):
                self._retrying(lambda: self._bucket.download(key, partial))  # noqa: B023
                if checksum(partial) == entry.checksum:
                    return
        self.damaged.append(entry)
        if not partial.exists():
            raise NoSuchObject(entry.key)

    def log(self, pieces: Iterable[Entry], file: Path) -> None:
        """A damaged piece becomes a blank line of its length, as checkpoints point into the log."""
        with writing(file), file.open("r+b" if file.exists() else "w+b") as log:
            for piece in pieces:
                start = log.tell()
                if xxhash.xxh3_128_hexdigest(log.read(piece.size)) != piece.checksum:
                    log.seek(start)
                    log.write(self._piece(piece))
            log.truncate()

    def _piece(self, piece: Entry) -> bytes:
        with contextlib.suppress(NoSuchObject):
            data = self._retrying(lambda: self._bucket.read(piece.key))
            if xxhash.xxh3_128_hexdigest(data) == piece.checksum:
                return data
        self.damaged.append(piece)
        return b"\n".rjust(piece.size)


def keep_only(root: Path, paths: Iterable[str]) -> None:
    """Delete the other files of a local copy, and the folders that this empties."""
    kept = {root / path for path in paths}
    with writing(root):
        for path in sorted(root.rglob("*"), reverse=True):
            if not path.is_dir() and path not in kept:
                path.unlink()
            elif path.is_dir() and not path.is_symlink() and not any(path.iterdir()):
                path.rmdir()
