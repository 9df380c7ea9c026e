"""From what the user names (a file, a folder, an archive, a pipe) to plain files."""

import bz2
import contextlib
import errno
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
from collections.abc import Callable, Collection, Generator, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from stoker.errors import InputError, Say, listing
from stoker.inputs.arrays import are_arrays
from stoker.runs.files import checksum, digest_of

TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx"}
_MOST_EXPANSION, _ALWAYS_ALLOWED_BYTES, _MOST_LAYERS = 1000, 1 << 26, 3
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh[1-9]1AY": bz2.open, b"\xfd7zXZ": lzma.open}
_BROKEN = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError, RuntimeError)
_HIDDEN = re.compile(r"(^|/)(\.(?!\.?/)|~\$|(__MACOSX|node_modules|lost\+found)(/|$))")
_ABOUT = re.compile(  # what describes a collection, and is no part of it
    r"(?i)(^|/)((readme([^a-z\d/][^/]*)?|licen[cs]e([._-][\w.-]+)?|(?-i:LICEN[CS]E [^/]*))\.(md|txt|text)"
    r"|readme\.xlsx|(dataset_infos?|metadata)\.json)$"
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
    return PurePosixPath(re.sub(r"\.(gz|bz2|xz)$", "", name.lower())).suffix


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[PlainFile]:
    """The one table in `path`, where "-" is standard input."""

    def only_table(names: list[str]) -> list[str]:
        tables = [name for name in names if suffix_of(name) in TABLE_SUFFIXES and not _HIDDEN.search(name)]
        if len(tables := [name for name in tables if not _ABOUT.search(name)] or tables) == 1 and not folder:
            return tables
        cause = "is a folder. Name" if folder else f"holds {len(tables)} tables. Unpack it, and name"
        raise InputError(f"{path} {cause} one file{': ' * bool(tables)}{listing(sorted(tables))}.")

    with _explained(str(path)):
        if folder := path.is_dir():
            only_table([file.name for file in path.iterdir()])
    with contextlib.closing(_plain_files(path, only_table)) as files:
        yield next(files)


def files_in(
    path: Path, suffixes: Collection[str], say: Say, *, readmes: bool = False, skip_broken: bool = False
) -> Iterator[PlainFile]:
    """A lone file, or those with `suffixes` in a folder or an archive, by name. Each lasts until the next."""

    def wanted(names: list[str]) -> list[str]:
        shown = sorted(name for name in names if not _HIDDEN.search(name))
        taken = [n for n in shown if suffix_of(n) in suffixes and (readmes or not _ABOUT.search(n))]
        if others := sorted({*shown} - {*taken}):
            samples = listing(sorted({suffix_of(name): name for name in reversed(others)}.values()))
            say(_as_text(f"{path}: {len(others):,} other files are not read, such as {samples}"))
        return taken

    return _plain_files(path, wanted, skip=say if skip_broken else None)


def content_key(path: Path, suffixes: Collection[str] = ()) -> str:
    """Changes whenever reading `path` could give something else. A pipe's is new each time."""
    with contextlib.suppress(OSError):  # reading says why
        if path.is_dir():
            names = sorted(name for name in _walk(path) if suffix_of(name) in suffixes)
            return digest_of([str(path), [(name, checksum(path / name)) for name in names]])
        if path.is_file():
            return digest_of([str(path), checksum(path)])
    return os.urandom(8).hex()


def require_unpackable(packed: Path, name: str, size: int) -> None:
    if size > max(_ALWAYS_ALLOWED_BYTES, _MOST_EXPANSION * packed.stat().st_size):
        raise InputError(f"{name} expands more than {_MOST_EXPANSION:,} times. Unpack it if you trust it.")


def _walk(top: Path) -> Iterator[str]:
    waiting, seen, real_top = [top], set[Path](), top.resolve()
    while waiting:
        entries = [path for path in sorted(waiting.pop(0).iterdir()) if not _HIDDEN.search(path.name)]
        yield from (path.relative_to(top).as_posix() for path in entries if not path.is_dir())
        for path in filter(Path.is_dir, entries):
            # A link that leads back, or to a folder that is read anyway, would give files twice.
            nested = real_top.is_relative_to(real := path.resolve()) or real.is_relative_to(real_top)
            is_run = (path / "run.json").exists() and (path / "metrics.jsonl").exists()
            if not (real in seen or (nested and path.is_symlink()) or is_run):
                seen.add(real)
                waiting.append(path)


def _as_text(name: str) -> str:
    """A file's name need not be UTF-8, and what is written about it must be."""
    return os.fsencode(name).decode(errors="backslashreplace")


@contextlib.contextmanager
def _explained(name: str, skip: Say | None = None) -> Iterator[None]:
    try:
        yield
    except (InputError, *_BROKEN) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise  # no fault of the file
        cause = f" cannot be read ({getattr(error, 'strerror', None) or error}). Copy or save it again."
        cause = ": there is no such file." if isinstance(error, FileNotFoundError) else cause
        message = _as_text(str(error) if isinstance(error, InputError) else name + cause)
        if skip is None:
            raise InputError(message) from error
        skip(f"{message} It is skipped.")


def _plain_files(
    source: Path, choose: Callable[[list[str]], list[str]], skip: Say | None = None
) -> Generator[PlainFile, None, None]:
    """A member of an archive is copied under a name of ours, so none can land outside the scratch folder."""
    name, size = "standard input" if str(source) == "-" else str(source), 0

    def unpack(path: Path, within: str, layer: int) -> Iterator[PlainFile]:
        nonlocal size
        plain = PlainFile(path, _as_text(within), suffix_of(within))
        with contextlib.ExitStack() as stack:
            members = _members(plain, stack)
            is_workbook = members is not None and members.keys() & {"[Content_Types].xml", "content.xml"}
            if members is None or is_workbook or (plain.head(2) == b"PK" and are_arrays(members)):
                require_unpackable(outer, name, size := size + sum(n for n, _ in (members or {}).values()))
                yield plain
                return
            if layer == _MOST_LAYERS:
                raise InputError(f"{name} is packed more than {layer} times over. Unpack it first.")
            for member in [""] if "" in members else choose([*members]):
                with _explained(inner := f"{within}/{member}".rstrip("/"), skip if member else None):
                    with members[member][1]() as stream, Path(scratch, str(layer)).open("wb") as copy:
                        while block := stream.read(1 << 20):
                            require_unpackable(outer, name, size := size + copy.write(block))
                    yield from unpack(Path(copy.name), inner, layer + 1)

    with tempfile.TemporaryDirectory(prefix="stoker-") as scratch, _explained(name):
        if source.is_dir():
            for member in choose([*_walk(source)]):
                with _explained(name, skip):
                    yield from _plain_files(source / member, choose, skip)
        else:
            outer = source if source.is_file() else _spool(source, Path(scratch, "piped"))
            yield from unpack(outer, name, 0)


def _members(file: PlainFile, stack: contextlib.ExitStack) -> dict[str, tuple[int, Any]] | None:
    """Each one's stated size, and what opens it. A compressed file has one member, with no name."""
    head = file.head(512)
    for magic in (magic for magic in _DECOMPRESSORS if re.match(magic, head)):
        return {"": (0, partial(_DECOMPRESSORS[magic], file.path, "rb"))}
    if head.startswith(b"PK\x03\x04"):
        zipped = stack.enter_context(zipfile.ZipFile(file.path))
        return {m.filename: (m.file_size, partial(zipped.open, m)) for m in zipped.filelist if not m.is_dir()}
    if head[257:263] in (b"ustar\0", b"ustar "):
        tar = stack.enter_context(tarfile.TarFile(file.path))
        return {m.name.removeprefix("./"): (m.size, partial(tar.extractfile, m)) for m in tar if m.isfile()}
    return None


def _spool(source: Path, copy: Path) -> Path:
    """Copy a pipe to a file. It polls, as a blocking read can miss a signal such as Ctrl-C."""
    with sys.stdin.buffer if str(source) == "-" else source.open("rb") as pipe, copy.open("wb") as file:
        while True:
            with contextlib.suppress(OSError, ValueError):  # not every system can wait on every stream
                if not select.select([pipe], [], [], 0.1)[0]:
                    continue
            if not file.write(pipe.read1()):  # type: ignore[union-attr]
                return copy
