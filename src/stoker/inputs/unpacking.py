"""From what the user names (a file, a compressed file, an archive, a pipe) to one plain file."""

import bz2
import contextlib
import gzip
import lzma
import re
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from stoker.errors import InputError, listing

TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx"}
MOST_EXPANSION = 1000
_ALWAYS_ALLOWED_BYTES = 1 << 26
_MOST_LAYERS = 4
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh[1-9]1AY": bz2.open, b"\xfd7zXZ": lzma.open}
_BROKEN = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError, RuntimeError)


@dataclass(frozen=True)
class PlainFile:
    path: Path
    suffix: str
    """Of the innermost name, in lower case."""

    def head(self, size: int) -> bytes:
        with self.path.open("rb") as file:
            return file.read(size)


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[PlainFile]:
    """The one table in `path`, where "-" is standard input. Nothing lands outside a scratch folder."""
    with tempfile.TemporaryDirectory(prefix="stoker-") as scratch:
        try:
            plain = _unpack(path, Path(scratch))
        except FileNotFoundError:
            raise InputError(f"{path}: there is no such file.") from None
        except (OSError, *_BROKEN) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"{path} cannot be read ({cause}). Copy or save it again.") from error
        yield plain


def _unpack(source: Path, scratch: Path) -> PlainFile:
    path, name = source, PurePosixPath(source.name)
    if path.is_dir():
        tables = sorted(file.name for file in path.iterdir() if _is_table(file.name))
        raise InputError(f"{path} is a folder. Name one file{': ' + listing(tables) if tables else ''}.")
    if not path.is_file():
        path = scratch / "piped"
        with sys.stdin.buffer if str(source) == "-" else source.open("rb") as pipe, path.open("wb") as copy:
            shutil.copyfileobj(pipe, copy)
    allowed = max(_ALWAYS_ALLOWED_BYTES, MOST_EXPANSION * path.stat().st_size)
    for layer in range(_MOST_LAYERS):
        with contextlib.ExitStack() as stack:
            inner = _open_inner(source, path, name, allowed, stack)
            if inner is None:
                return PlainFile(path, name.suffix.lower())
            stream, name = inner
            path = scratch / str(layer)
            with path.open("wb") as copy:
                while block := stream.read(1 << 20):
                    _check_size(source, copy.tell() + copy.write(block), allowed)
    raise InputError(f"{source} is packed more than {_MOST_LAYERS - 1} times over. Unpack it first.")


def _open_inner(
    source: Path, path: Path, name: PurePosixPath, allowed: int, stack: contextlib.ExitStack
) -> tuple[IO[bytes], PurePosixPath] | None:
    head = PlainFile(path, "").head(512)
    for magic, decompress in _DECOMPRESSORS.items():
        if re.match(magic, head):
            inner_name = name if name.suffix.lower() in TABLE_SUFFIXES else PurePosixPath(name.stem)
            return stack.enter_context(decompress(path, "rb")), inner_name
    if head.startswith(b"PK\x03\x04"):
        zipped = stack.enter_context(zipfile.ZipFile(path))
        _check_size(source, sum(entry.file_size for entry in zipped.infolist()), allowed)
        if "[Content_Types].xml" in zipped.namelist():
            return None  # a workbook
        member = _only_table(source, zipped.namelist())
        return stack.enter_context(zipped.open(member)), PurePosixPath(member)
    if head[257:263] in (b"ustar\0", b"ustar "):
        tar = stack.enter_context(tarfile.TarFile(path))
        member = _only_table(source, [entry.name for entry in tar if entry.isfile()])
        stream = tar.extractfile(member)
        assert stream is not None
        return stream, PurePosixPath(member)
    return None


def _check_size(source: Path, size: int, allowed: int) -> None:
    if size > allowed:
        raise InputError(
            f"{source} expands more than {MOST_EXPANSION:,} times. Unpack it yourself if you trust it."
        )


def _is_table(name: str) -> bool:
    path = PurePosixPath(name.lower())
    aside = path.name.startswith((".", "~$", "readme", "license", "licence")) or "__macosx" in path.parts
    return not aside and bool(TABLE_SUFFIXES.intersection(path.suffixes))


def _only_table(source: Path, names: list[str]) -> str:
    tables = [name for name in names if _is_table(name)]
    if len(tables) != 1:
        found = f"{len(tables)} tables ({listing(tables)})" if tables else "no table"
        raise InputError(f"{source} holds {found}. Unpack it, and name the file to use.")
    return tables[0]
