"""Shards that are a stream of bytes, which may be compressed: text, JSON Lines and WebDataset tar."""

import array
import codecs
import contextlib
import io
import itertools
import json
import re
import tarfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal, Protocol

from stoker.engine.data.shards.files import Cancel, File, Stream
from stoker.errors import InputError

Row = dict[str, Any]
Kind = Literal["text", "json", "tar", "parquet"]
Cut = tuple[bytes, int, int]
"""A block's bytes, rows and lines."""

_KINDS: dict[str, Kind] = {"txt": "text", "text": "text", "tar": "tar"}
_KINDS |= {"jsonl": "json", "ndjson": "json", "json": "json"}
_CODECS = {"gz": "gzip", "zst": "zstd", "zstd": "zstd"}
_FETCH_BYTES = 4 << 20
_MEMBER = re.compile(r"(?P<key>(?:.*/)?[^./]+)\.(?P<field>[^/]+)")
_scan_json = json.JSONDecoder().scan_once  # type: ignore[attr-defined]
_FIELD_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "txt": lambda data: data.decode("utf-8-sig"),
    "json": json.loads,
    "cls": int,
}


class Block(Protocol):
    """Rows that are decoded only when they are asked for."""

    def __getitem__(self, row: int, /) -> Row: ...

    def place(self, row: int, /) -> str: ...


@dataclass(frozen=True)
class Format:
    kind: Kind
    codec: str | None = None

    @classmethod
    def of(cls, file: File) -> "Format":
        *before, last = re.sub(r"\.tgz$", ".tar.gz", file.place.lower()).split(".")
        if last == "parquet":
            return cls("parquet")
        codec = _CODECS.get(last) if before else None
        if (suffix := before[-1] if codec else last) not in _KINDS:
            raise InputError(
                f"{file.place} is no shard. Shards end in .parquet, or in .jsonl, .txt or .tar with .gz or "
                ".zst after that if compressed. Narrow the pattern, or convert the file."
            )
        return cls(_KINDS[suffix], codec)

    @contextlib.contextmanager
    def opened(self, file: File, cancel: Cancel) -> Iterator[BinaryIO]:
        """The file's bytes from the start, decompressed."""
        import pyarrow

        raw = Stream(file, cancel, _FETCH_BYTES)
        try:
            plain = pyarrow.CompressedInputStream(raw, self.codec) if self.codec else raw
            with io.BufferedReader(plain, 1 << 16) as stream:
                yield stream
        except (pyarrow.ArrowException, tarfile.TarError, OSError) as error:
            raise damaged(file, error) from error

    def cut(self, file: File, stream: BinaryIO, block_bytes: int, counts: Iterator[int]) -> Iterator[Cut]:
        """Blocks of whole rows: of as many as `counts` gives, and after that of about `block_bytes`."""
        if self.kind == "tar":
            return _cut_tar(file, stream, block_bytes, counts)
        return _cut_lines(stream, block_bytes, counts)

    def block(self, file: File, data: bytes, lines_before: int) -> Block:
        if self.kind == "tar":
            return _Samples(file, data)
        return _Lines(file, data, lines_before, self.kind == "json")


def damaged(file: File, cause: object) -> InputError:
    return InputError(f"The shard {file.place} is truncated or damaged ({cause}). Copy it again.")


def _filled(lines: list[bytes]) -> list[bytes]:
    return list(itertools.filterfalse(bytes.isspace, lines))


def _split(data: bytes) -> list[bytes]:
    """With their ends. `readlines` is several times as fast, but knows no carriage return."""
    data = data.removeprefix(codecs.BOM_UTF8)
    return data.splitlines(keepends=True) if b"\r" in data else io.BytesIO(data).readlines()


def _cut_lines(stream: BinaryIO, block_bytes: int, counts: Iterator[int]) -> Iterator[Cut]:
    while True:
        count, parts, rows, lines = next(counts, 0), [], 0, 0
        while rows < max(1, count) and (part := stream.read(0 if count else block_bytes) + stream.readline()):
            parts.append(part)
            rows, lines = rows + len(_filled(split := _split(part))), lines + len(split)
        if not rows:
            return
        yield b"".join(parts), rows, lines


def require_utf8(file: File, data: bytes, lines_before: int) -> None:
    fault = -1 if lines_before else data.find(b"\0", 0, 2)  # as UTF-16 begins
    try:
        if not data.isascii():
            data.decode()
    except UnicodeDecodeError as error:
        fault = error.start
    if fault >= 0:
        line = lines_before + len(_split(data[: fault + 1]))
        raise InputError(f"{file.place}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")


class _Lines:
    """A row is a line that is not blank."""

    def __init__(self, file: File, data: bytes, lines_before: int, is_json: bool) -> None:
        self._file, self._lines_before, self._is_json = file, lines_before, is_json
        self._rows = _filled(lines := _split(data))
        self._numbers: Sequence[int] = range(len(lines))
        if len(self._rows) < len(lines):
            self._numbers = array.array("I", (number for number, line in enumerate(lines) if line.strip()))

    def __getitem__(self, row: int) -> Row:
        text = self._rows[row].decode()
        if not self._is_json:
            return {"text": text.rstrip("\r\n")}
        try:  # the scanner alone takes half the time of `loads`
            value, end = _scan_json(text, 0)
            if type(value) is dict and text[end:] == "\n":
                return value
        except (StopIteration, ValueError, RecursionError):
            pass
        try:
            if isinstance(value := json.loads(text), dict):
                return value
            cause = "it is not an object"
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", str(error))
        raise InputError(
            f'{self.place(row)}: a row is one JSON object on one line, such as {{"text": "..."}} ({cause}). '
            "If the file is truncated, copy it again. Else fix the line, and resume with mended_rows=True."
        )

    def place(self, row: int) -> str:
        return f"{self._file.place}, line {self._lines_before + self._numbers[row] + 1}"


def _members(file: File, tar: tarfile.TarFile) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    """With key and field: a/001.seg.png is the field seg.png of the sample a/001."""
    for member in iter(tar.next, None):
        if member.isdir() or not (named := _MEMBER.fullmatch(member.name.removeprefix("./"))):
            continue
        if not member.isreg() or member.issparse():
            raise InputError(
                f"{file.place}: {member.name} is a link or a sparse file. Pack the shard again with "
                "tar --sort=name --dereference --hard-dereference."
            )
        yield named["key"], named["field"].lower(), member


class _Recording:
    """Keeps what tarfile reads, from the offset `start` on."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.start, self.data = stream, 0, bytearray()

    def read(self, size: int) -> bytes:
        self.data += (data := self._stream.read(size))
        return data

    def take(self, stop: int) -> bytes:
        taken = bytes(self.data[: stop - self.start])
        del self.data[: stop - self.start]
        self.start = stop
        return taken


def _cut_tar(file: File, stream: BinaryIO, block_bytes: int, counts: Iterator[int]) -> Iterator[Cut]:
    recording: Any = _Recording(stream)
    keys, last, fields = set[str](), "", set[str]()
    rows, count = 0, next(counts, 0)
    with tarfile.open(fileobj=recording, mode="r|") as tar:
        for key, field, member in _members(file, tar):
            if field in fields if key == last else key in keys:
                raise InputError(
                    f'{file.place}: the files of sample "{key}" are apart, or one is there twice. Pack the '
                    "shard again with tar --sort=name."
                )
            if key != last:
                if rows == count if count else rows and member.offset - recording.start >= block_bytes:
                    yield recording.take(member.offset), rows, 0
                    rows, count = 0, next(counts, 0)
                keys.add(last := key)
                rows, fields = rows + 1, set()
            fields.add(field)
        data = recording.take(tar.offset)
    # tarfile takes a missing or a garbled header for the end.
    rest = recording.data + stream.read(_FETCH_BYTES)
    if len(rest) < tarfile.BLOCKSIZE or rest.strip(b"\0"):
        raise damaged(file, f"the archive does not end as it should, at byte {recording.start:,}")
    if rows:
        yield data, rows, 0


class _Samples:
    """A row is the files that share a key."""

    def __init__(self, file: File, data: bytes) -> None:
        self._file, self._data = file, data
        spans: dict[str, list[tuple[str, int, int]]] = {}
        for key, field, member in _members(file, tarfile.TarFile(fileobj=io.BytesIO(data))):
            spans.setdefault(key, []).append((field, member.offset_data, member.offset_data + member.size))
        self._samples = list(spans.items())

    def __getitem__(self, row: int) -> Row:
        key, spans = self._samples[row]
        sample: Row = {"__key__": key}
        for field, start, stop in spans:
            try:
                sample[field] = _FIELD_DECODERS.get(field.rpartition(".")[2], bytes)(self._data[start:stop])
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{self._file.place}: {key}.{field} cannot be read ({error}). Fix it, and resume with "
                    "mended_rows=True."
                ) from None
        return sample

    def place(self, row: int) -> str:
        return f"{self._file.place}, sample {self._samples[row][0]}"
