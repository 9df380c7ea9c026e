"""From what the user names (a file, a folder, an archive, a pipe) to plain files.

A member of an archive is copied under a name of ours, so nothing can land outside the scratch folder.
"""

import bz2
import contextlib
import gzip
import lzma
import os
import re
import select
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from stoker.errors import InputError, listing
from stoker.runs.files import checksum, digest_of

TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx"}
MOST_EXPANSION = 1000
_ALWAYS_ALLOWED_BYTES = 1 << 26
_MOST_LAYERS = 3
_SPELL_SECONDS = 0.1
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh[1-9]1AY": bz2.open, b"\xfd7zXZ": lzma.open}
_BROKEN = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError, RuntimeError)
_PACKED = re.compile(r"\.(gz|bz2|xz)$", re.IGNORECASE)


@dataclass(frozen=True)
class PlainFile:
    path: Path
    name: str
    """For messages: the path as given, then that within each archive."""
    suffix: str
    """In lower case, under any compression."""

    def head(self, size: int) -> bytes:
        with self.path.open("rb") as file:
            return file.read(size)


def suffix_of(name: str) -> str:
    return PurePosixPath(_PACKED.sub("", name)).suffix.lower()


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[PlainFile]:
    """The one table in `path`, where "-" is standard input."""
    if path.is_dir():
        tables = sorted(file.name for file in path.iterdir() if _is_table(file.name))
        raise InputError(f"{path} is a folder. Name one file{': ' + listing(tables) if tables else ''}.")

    def only_table(names: list[str]) -> list[str]:
        tables = [name for name in names if _is_table(name)]
        if len(tables) != 1:
            found = f"{len(tables)} tables ({listing(tables)})" if tables else "no table"
            raise InputError(f"{path} holds {found}. Unpack it, and name the file to use.")
        return tables

    with contextlib.closing(_plain_files(path, only_table)) as files:
        yield next(files)


def files_in(path: Path, suffixes: Collection[str]) -> Iterator[PlainFile]:
    """A lone file, or those with `suffixes` in a folder or an archive, by name. Each lasts until the next."""

    def wanted(names: list[str]) -> list[str]:
        return sorted(name for name in names if suffix_of(name) in suffixes and not _is_hidden(name))

    for file in [path / name for name in wanted(_walk(path))] if path.is_dir() else [path]:
        yield from _plain_files(file, wanted)


def content_key(path: Path, suffixes: Collection[str] = ()) -> str:
    """Changes whenever reading `path` could give something else. A pipe's is new each time."""
    try:
        if path.is_dir():
            names = sorted(name for name in _walk(path) if suffix_of(name) in suffixes)
            return digest_of([str(path), [(name, checksum(path / name)) for name in names]])
        if path.is_file():
            return digest_of([str(path), checksum(path)])
    except OSError:
        pass  # reading says why
    return os.urandom(8).hex()


def _walk(folder: Path) -> list[str]:
    names = []
    for root, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not _is_hidden(name) and not _is_run(Path(root, name))]
        names += [Path(root, name).relative_to(folder).as_posix() for name in files]
    return names


def _is_run(folder: Path) -> bool:
    return (folder / "run.json").exists() and (folder / "metrics.jsonl").exists()


def _is_hidden(name: str) -> bool:
    parts = [part for part in PurePosixPath(name).parts if part != ".."]
    return any(part.startswith((".", "~$")) or part in ("__MACOSX", "node_modules") for part in parts)


def _is_table(name: str) -> bool:
    about = PurePosixPath(name.lower()).name.startswith(("readme", "license", "licence"))
    return suffix_of(name) in TABLE_SUFFIXES and not about and not _is_hidden(name)


def _plain_files(source: Path, choose: Callable[[list[str]], list[str]]) -> Generator[PlainFile, None, None]:
    name = "standard input" if str(source) == "-" else str(source)
    with tempfile.TemporaryDirectory(prefix="stoker-") as scratch:
        try:
            path = source if source.is_file() else _spool(source, Path(scratch) / "piped")
            allowed = max(_ALWAYS_ALLOWED_BYTES, MOST_EXPANSION * path.stat().st_size)
            yield from _Unpacker(name, Path(scratch), choose, allowed).open(path, name, layer=0)
        except FileNotFoundError:
            raise InputError(f"{name}: there is no such file.") from None
        except _BROKEN as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"{name} cannot be read ({cause}). Copy or save it again.") from error


def _spool(source: Path, copy: Path) -> Path:
    with sys.stdin.buffer if str(source) == "-" else source.open("rb") as pipe, copy.open("wb") as file:
        while chunk := _next_bytes(pipe):
            file.write(chunk)
    return copy


def _next_bytes(pipe: Any) -> bytes:
    """It waits in spells. A signal that comes just before a read, or to another thread, does not end it."""
    with contextlib.suppress(OSError, ValueError):  # not every system can wait on every stream
        while not select.select([pipe], [], [], _SPELL_SECONDS)[0]:
            pass
    return pipe.read1()


@dataclass
class _Unpacker:
    source: str
    scratch: Path
    choose: Callable[[list[str]], list[str]]
    allowed_bytes: int
    """What is left of the limit, over all members and layers."""

    def open(self, path: Path, name: str, layer: int) -> Iterator[PlainFile]:
        plain = PlainFile(path, name, suffix_of(name))
        with contextlib.ExitStack() as stack:
            if (members := self._members(plain, stack)) is None:
                yield plain
                return
            if layer == _MOST_LAYERS:
                raise InputError(f"{self.source} is packed more than {layer} times over. Unpack it first.")
            for inner_name, stream in members:
                copy = self.scratch / str(layer)
                with stream, copy.open("wb") as file:
                    while block := stream.read(1 << 20):
                        self._spend(file.write(block))
                yield from self.open(copy, inner_name, layer + 1)

    def _members(self, file: PlainFile, stack: contextlib.ExitStack) -> Iterable[tuple[str, Any]] | None:
        head = file.head(512)
        for magic, decompress in _DECOMPRESSORS.items():
            if re.match(magic, head):
                return [(file.name, decompress(file.path, "rb"))]
        if head.startswith(b"PK\x03\x04"):
            zipped = stack.enter_context(zipfile.ZipFile(file.path))
            if "[Content_Types].xml" in zipped.namelist():  # a workbook, which its own reader unpacks
                self._spend(sum(entry.file_size for entry in zipped.infolist()))
                return None
            names = [entry.filename for entry in zipped.infolist() if not entry.is_dir()]
            return ((f"{file.name}/{name}", zipped.open(name)) for name in self.choose(names))
        if head[257:263] in (b"ustar\0", b"ustar "):
            tar = stack.enter_context(tarfile.TarFile(file.path))
            entries = {entry.name.removeprefix("./"): entry for entry in tar if entry.isfile()}
            return (
                (f"{file.name}/{name}", tar.extractfile(entries[name])) for name in self.choose([*entries])
            )
        return None

    def _spend(self, size: int) -> None:
        self.allowed_bytes -= size
        if self.allowed_bytes < 0:
            raise InputError(
                f"{self.source} expands more than {MOST_EXPANSION:,} times. "
                "Unpack it yourself if you trust it."
            )
