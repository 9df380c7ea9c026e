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
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from stoker.errors import InputError, Say, listing
from stoker.runs.files import checksum, digest_of

TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx"}
MOST_EXPANSION = 1000
_ALWAYS_ALLOWED_BYTES = 1 << 26
_MOST_LAYERS = 3
_SPELL_SECONDS = 0.1
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh[1-9]1AY": bz2.open, b"\xfd7zXZ": lzma.open}
_BROKEN = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError, RuntimeError)
_PACKED = re.compile(r"\.(gz|bz2|xz)$", re.IGNORECASE)
# What describes a collection, and is no part of it.
_ABOUT = re.compile(
    r"(?i)(readme([\W_].*)?|licen[cs]e([._-][\w.-]+)?|(?-i:LICEN[CS]E .*))\.(md|txt|text)"
    r"|readme\.xlsx|(dataset_infos?|metadata)\.json"
)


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
        tables = sorted(
            file.name for file in path.iterdir() if _is_table(file.name) and not _is_about(file.name)
        )
        raise InputError(f"{path} is a folder. Name one file{': ' + listing(tables) if tables else ''}.")

    def only_table(names: list[str]) -> list[str]:
        tables = [name for name in names if _is_table(name)]
        tables = [name for name in tables if not _is_about(name)] or tables
        if len(tables) != 1:
            found = f"{len(tables)} tables ({listing(tables)})" if tables else "no table"
            raise InputError(f"{path} holds {found}. Unpack it, and name the file to use.")
        return tables

    with contextlib.closing(_plain_files(path, only_table)) as files:
        yield next(files)


def files_in(
    path: Path, suffixes: Collection[str], say: Say, *, readmes: bool = False, skip_broken: bool = False
) -> Iterator[PlainFile]:
    """A lone file, or those with `suffixes` in a folder or an archive, by name. Each lasts until the next.

    `say` learns which files are left out. With `skip_broken`, so is one of many that cannot be read.
    """

    def wanted(names: list[str]) -> list[str]:
        shown = sorted(name for name in names if not _is_hidden(name))
        taken = [name for name in shown if suffix_of(name) in suffixes and (readmes or not _is_about(name))]
        if others := sorted({*shown} - {*taken}):
            one_of_each_kind = sorted({suffix_of(name): name for name in reversed(others)}.values())
            say(f"{path}: {len(others):,} other files are not read, such as {listing(one_of_each_kind)}")
        return taken

    skip = say if skip_broken else None
    if not path.is_dir():
        yield from _plain_files(path, wanted, skip)
        return
    for name in wanted(_walk(path)):
        try:
            yield from _plain_files(path / name, wanted, skip)
        except InputError as error:
            if skip is None:
                raise
            skip(f"{error} It is skipped.")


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
    names, seen = [], set[Path]()
    for root, folders, files in os.walk(folder, followlinks=True):
        inner = [Path(root, name) for name in sorted(folders) if not _is_hidden(name)]
        folders.clear()
        for path in inner:
            # A link that leads back, or to a folder that is read anyway, would give files twice.
            again = path.resolve() in seen or (
                path.is_symlink() and _is_nested(path.resolve(), folder.resolve())
            )
            if not again and not _is_run(path):
                seen.add(path.resolve())
                folders.append(path.name)
        names += [Path(root, name).relative_to(folder).as_posix() for name in files]
    return names


def _is_nested(one: Path, other: Path) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)


def _is_run(folder: Path) -> bool:
    return (folder / "run.json").exists() and (folder / "metrics.jsonl").exists()


def _is_hidden(name: str) -> bool:
    parts = [part for part in PurePosixPath(name).parts if part != ".."]
    return any(part.startswith((".", "~$")) or part in ("__MACOSX", "node_modules") for part in parts)


def _is_about(name: str) -> bool:
    return bool(_ABOUT.fullmatch(PurePosixPath(name).name))


def _is_table(name: str) -> bool:
    return suffix_of(name) in TABLE_SUFFIXES and not _is_hidden(name)


def _plain_files(
    source: Path, choose: Callable[[list[str]], list[str]], skip: Say | None = None
) -> Generator[PlainFile, None, None]:
    name = "standard input" if str(source) == "-" else str(source)
    with tempfile.TemporaryDirectory(prefix="stoker-") as scratch:
        try:
            path = source if source.is_file() else _spool(source, Path(scratch) / "piped")
            yield from _Unpacker(name, Path(scratch), choose, skip, allowed_bytes(path)).open(
                path, name, layer=0
            )
        except FileNotFoundError:
            raise InputError(f"{name}: there is no such file.") from None
        except _BROKEN as error:
            raise InputError(_unreadable(name, error)) from error


def _unreadable(name: str, error: Exception) -> str:
    return f"{name} cannot be read ({getattr(error, 'strerror', None) or error}). Copy or save it again."


def too_expansive(name: str) -> InputError:
    return InputError(
        f"{name} expands more than {MOST_EXPANSION:,} times. If you trust it, save it uncompressed."
    )


def allowed_bytes(packed: Path) -> int:
    """The most that a file may unpack to."""
    return max(_ALWAYS_ALLOWED_BYTES, MOST_EXPANSION * packed.stat().st_size)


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
    skip: Say | None
    """Learns of an archive's broken member, which otherwise ends the reading."""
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
            for inner_name, opened in members:
                try:
                    yield from self.open(self._copy(opened, layer), inner_name, layer + 1)
                except _BROKEN as error:
                    if self.skip is None or inner_name == name:
                        raise
                    self.skip(f"{_unreadable(inner_name, error)} It is skipped.")

    def _copy(self, opened: Callable[[], Any], layer: int) -> Path:
        copy = self.scratch / str(layer)
        with opened() as stream, copy.open("wb") as file:
            while block := stream.read(1 << 20):
                self._spend(file.write(block))
        return copy

    def _members(self, file: PlainFile, stack: contextlib.ExitStack) -> Iterable[tuple[str, Any]] | None:
        head = file.head(512)
        for magic, decompress in _DECOMPRESSORS.items():
            if re.match(magic, head):
                return [(file.name, partial(decompress, file.path, "rb"))]
        if head.startswith(b"PK\x03\x04"):
            zipped = stack.enter_context(zipfile.ZipFile(file.path))
            if "[Content_Types].xml" in zipped.namelist():  # a workbook, which its own reader unpacks
                self._spend(sum(entry.file_size for entry in zipped.infolist()))
                return None
            names = [entry.filename for entry in zipped.infolist() if not entry.is_dir()]
            return ((f"{file.name}/{name}", partial(zipped.open, name)) for name in self.choose(names))
        if head[257:263] in (b"ustar\0", b"ustar "):
            tar = stack.enter_context(tarfile.TarFile(file.path))
            entries = {entry.name.removeprefix("./"): entry for entry in tar if entry.isfile()}
            return (
                (f"{file.name}/{name}", partial(tar.extractfile, entries[name]))
                for name in self.choose([*entries])
            )
        return None

    def _spend(self, size: int) -> None:
        self.allowed_bytes -= size
        if self.allowed_bytes < 0:
            raise too_expansive(self.source)
