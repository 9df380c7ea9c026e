"""Tables whose rows name their own fields: JSON, Parquet and data frames."""

import contextlib
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow.parquet

from stoker.errors import InputError
from stoker.inputs.grids import Line, column_key, require_names
from stoker.inputs.literals import DEEPEST, is_too_deep
from stoker.inputs.unpacking import require_unpackable

Record = tuple[int, dict[str, Any]]

LARGEST_JSON_DOCUMENT = 1 << 28
_BETWEEN_ROWS = re.compile(r"[\s,]*(?:\]\s*\[?\s*)*")


def json_records(lines: Iterator[str], name: str, keep_blank: bool = False) -> Iterator[Record]:
    """One object a line; failing that, objects that span lines, bare or in an array. A string is a "text"."""
    last = 0
    for number, line in enumerate(lines, 1):
        try:
            value = json.loads(line) if line.lstrip().startswith(("{", '"')) else None
        except (ValueError, RecursionError):
            value = None
        if value is not None:
            yield from ((blank, {}) for blank in range(last + 1, number) if keep_blank)
            yield (last := number), _as_record(value, line, f"{name}, line {number}")
        elif line.strip():
            yield from _spanning(itertools.chain([line], lines), name, number)


def _as_record(value: Any, source: str, place: str) -> dict[str, Any]:
    if isinstance(value, RecursionError) or is_too_deep(value, source):
        raise InputError(f"{place}: this JSON is nested too deeply. The limit is {DEEPEST} levels.")
    if isinstance(value, ValueError):
        raise InputError(f"{place}: this is not valid JSON ({getattr(value, 'msg', value)}). Fix the row.")
    if not isinstance(value, dict | str):
        raise InputError(f'{place}: a row must be an object, such as {{"text": "..."}}.')
    return {"text": value} if isinstance(value, str) else value


def _spanning(lines: Iterator[str], name: str, number: int) -> Iterator[Record]:
    document, most = io.StringIO(), LARGEST_JSON_DOCUMENT
    if any(document.write(line) and document.tell() > most for line in lines):
        raise InputError(f"{name}, line {number}: past {most:,} characters, JSON needs one object a line.")
    text, decoder = document.getvalue(), json.JSONDecoder()
    start, end = 0, text.find("[") + 1 if text.lstrip().startswith("[") else 0
    while (between := _BETWEEN_ROWS.match(text, end)) and between.end() < len(text):
        number, start = number + text.count("\n", start, between.end()), between.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            value = error
        yield number, _as_record(value, text[start:end], f"{name}, line {number}")


def rows_within(found: Iterator[Record], wanted: Collection[str]) -> list[dict[str, Any]]:
    """Of a file that is one object: the rows in its one list of objects, or those of its columns."""
    whole = first[0][1] if len(first := list(itertools.islice(found, 2))) == 1 else {}
    lists = [rows for rows in whole.values() if isinstance(rows, list) and set(map(type, rows)) == {dict}]
    if len(lists) == 1 and set(map(column_key, wanted)).isdisjoint(map(column_key, whole)):
        return lists[0]
    columns = [[*v.values()] if isinstance(v, dict) and "".join(v).isdecimal() else v for v in whole.values()]
    lengths = {len(v) if isinstance(v, list) and list not in map(type, v) else 0 for v in columns}
    return _by_row(whole, columns) if len(lengths) == 1 and 0 not in lengths else []


def _by_row(names: Collection[Any], columns: list[Any]) -> list[dict[str, Any]]:
    return [dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True)]


def records_of(rows: Any) -> Any:
    """A mapping for each row of a pandas, polars or Arrow table. Anything else stays as it is."""
    if not hasattr(rows, "columns"):
        return rows
    require_names(list(getattr(rows, "column_names", rows.columns)), "the data frame")
    if not hasattr(rows, "iloc"):
        return _by_row((table := pyarrow.table(rows)).column_names, [_values(c) for c in table.columns])
    rows = rows.reset_index([level for level in rows.index.names if level and level not in rows.columns])
    columns = [c.to_numpy(na_value=float("nan")) if c.dtype.kind == "f" else c for _, c in rows.items()]
    return _by_row(list(rows.columns), columns)


def _values(column: Any, classes: Mapping[int, str | None] | None = None) -> list[Any]:
    # Through its text, so that a 32-bit 0.1 stays 0.1.
    values = (column.cast("string").cast("float64") if column.type == "float32" else column).to_pylist()
    return _named(values, classes) if classes else values


def parquet(path: Path, name: str) -> Iterator[Line]:
    """The column names and then the rows, with a data frame's unnamed index under an empty name."""
    try:
        with path.open("rb") as stream, pyarrow.parquet.ParquetFile(stream) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            require_unpackable(path, name, sum(group.total_byte_size for group in groups))
            names = [column * (not column.startswith("__index_level")) for column in file.schema_arrow.names]
            require_names(names, name)
            classes = [*map(_class_names(file.schema_arrow.metadata or {}).get, names)]
            batches = (zip(*map(_values, batch, classes), strict=True) for batch in file.iter_batches(1024))
            yield from enumerate(map(list, itertools.chain([names], itertools.chain.from_iterable(batches))))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{name} cannot be read as Parquet ({error}). Copy or save it again.") from error


def named_rows(rows: Iterator[Line]) -> Iterator[Record]:
    _, names = next(rows)
    return ((n, {key: value for key, value in zip(names, row, strict=True) if key}) for n, row in rows)


def _class_names(metadata: Mapping[bytes, bytes]) -> dict[str, dict[int, str | None]]:
    """Hugging Face datasets store classes as numbers, with -1 for none, and their names in the schema."""
    found: dict[str, dict[int, str | None]] = {}
    with contextlib.suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
        for column, feature in json.loads(metadata[b"huggingface"])["info"]["features"].items():
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            names = inner["names"] if isinstance(inner, dict) and inner.get("_type") == "ClassLabel" else []
            if any(str(name) != str(n) for n, name in enumerate(names)):  # given no names, it writes numbers
                found[column] = {-1: None, **dict(enumerate(map(str, names)))}
    return found


def _named(value: Any, names: Mapping[int, str | None]) -> Any:
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    return names.get(value, value) if isinstance(value, int) else value
