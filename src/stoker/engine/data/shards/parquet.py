"""Parquet shards. Their footer tells the rows, and a row group can be read only from its start."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow
import pyarrow.parquet

from stoker.engine.data.shards.files import Cancel, File, Stream
from stoker.engine.data.shards.formats import Row, damaged
from stoker.errors import InputError, listing

_MAGIC = b"PAR1"
_FETCH_BYTES = 4 << 20


@contextlib.contextmanager
def _explained(file: File) -> Iterator[None]:
    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        raise damaged(file, str(error).strip().partition("\n")[0]) from error


def read_footer(file: File, cancel: Cancel) -> bytes:
    tail = file.read(max(0, file.size - 8), file.size, cancel)
    start = file.size - 8 - int.from_bytes(tail[:4], "little")
    if tail[4:] != _MAGIC or start < len(_MAGIC):
        raise damaged(file, "it does not end as Parquet does; in a cloned dataset, run git lfs pull")
    return file.read(start, file.size, cancel)


@functools.lru_cache(maxsize=16)
def _metadata(footer: bytes) -> tuple[Any, list[int]]:
    """With the first row of each row group, and then the number of rows."""
    metadata = pyarrow.parquet.read_metadata(pyarrow.BufferReader(_MAGIC + footer))
    rows = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
    return metadata, [0, *itertools.accumulate(rows)]


def _columns(metadata: Any, group: int) -> list[Any]:
    return [*map(metadata.row_group(group).column, range(metadata.num_columns))]


def pieces(file: File, footer: bytes, block_bytes: int) -> Iterator[tuple[int, int]]:
    """The rows and the estimated bytes of each run of row groups that fills at least one block."""
    with _explained(file):
        metadata, starts = _metadata(footer)
        names = metadata.schema.to_arrow_schema().names
    if twice := {name for name in names if names.count(name) > 1}:
        raise InputError(f"{file.place} has several columns named {listing(sorted(twice))}. Rename them.")
    rows = size = 0
    for group, (start, stop) in enumerate(itertools.pairwise(starts)):
        rows += stop - start
        # Numbers take far less room in the file than in memory.
        size += sum(max(own.total_uncompressed_size, 8 * own.num_values) for own in _columns(metadata, group))
        if rows and (size >= block_bytes or stop == starts[-1]):
            yield rows, size
            rows = size = 0


def unpack(file: File, footer: bytes, first: int, counts: Sequence[int], cancel: Cancel) -> Iterator[Any]:
    """From row `first` on, blocks of `counts` rows in Arrow's own format. One is in memory at a time."""
    with _explained(file):
        metadata, starts = _metadata(footer)
        stop = first + sum(counts)
        groups = [n for n, (a, b) in enumerate(itertools.pairwise(starts)) if max(a, first) < min(b, stop)]
        stream, chunks = Stream(file, cancel), [own for n in groups for own in _columns(metadata, n)]
        offsets = [own.dictionary_page_offset or own.data_page_offset for own in chunks]
        end = max(offset + own.total_compressed_size for offset, own in zip(offsets, chunks, strict=True))
        if end - min(offsets) <= 4 * _FETCH_BYTES:  # or each column would be a request
            stream.hold(min(offsets), end)
        reader = pyarrow.parquet.ParquetFile(
            stream,
            metadata=metadata,
            buffer_size=_FETCH_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        batches = reader.iter_batches(max(counts), groups, use_threads=False)
        held: list[Any] = []
        skip = first - starts[groups[0]]
        for count in counts:
            while sum(map(len, held)) < skip + count:
                held.append(next(batches))
            table = pyarrow.Table.from_batches(held).replace_schema_metadata(None)
            yield _serialized(table.slice(skip, count).combine_chunks())
            held, skip = table.slice(skip + count).to_batches(), 0


def _serialized(table: Any) -> Any:
    sink = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _is_numbers(column: Any) -> bool:
    kind = column.type
    return (pyarrow.types.is_integer(kind) or kind in ("float32", "float64")) and not column.null_count


def _reader_of(column: Any) -> Callable[[int], Any]:
    """From a row to its value. Numbers, lists of them and texts are read from Arrow's buffers, for speed."""
    if _is_numbers(column):
        return memoryview(column.to_numpy()).__getitem__
    if pyarrow.types.is_list(column.type) and not column.null_count and _is_numbers(column.values):
        ends, numbers = memoryview(column.offsets.to_numpy()), column.values.to_numpy()
        return lambda row: numbers[ends[row] : ends[row + 1]].tolist()
    if pyarrow.types.is_string(column.type) and not column.null_count:
        _, offsets, data = column.buffers()
        ends, text = memoryview(offsets).cast("i")[column.offset :], memoryview(data or b"")
        return lambda row: str(text[ends[row] : ends[row + 1]], "utf-8")
    return lambda row: column[row].as_py()


class Records:
    """A block that `unpack` made."""

    def __init__(self, file: File, data: bytes, rows_before: int) -> None:
        self._file, self._rows_before = file, rows_before
        batch = pyarrow.ipc.open_stream(data).read_next_batch()
        self._columns = list(zip(batch.schema.names, map(_reader_of, batch.columns), strict=True))

    def __getitem__(self, row: int) -> Row:
        try:
            return {name: value_at(row) for name, value_at in self._columns}
        except (ValueError, OverflowError) as error:
            raise InputError(
                f"{self.place(row)} cannot be read ({error}). Fix it, and resume with mended_rows=True."
            ) from None

    def place(self, row: int) -> str:
        return f"{self._file.place}, row {self._rows_before + row + 1}"
