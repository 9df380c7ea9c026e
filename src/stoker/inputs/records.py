"""Files whose rows name their own fields: JSON Lines, JSON arrays and Parquet."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from stoker.errors import InputError
from stoker.inputs.literals import DEEPEST, is_too_deep
from stoker.inputs.unpacking import MOST_EXPANSION, allowed_bytes

Record = tuple[int, dict[str, Any]]

LARGEST_JSON_DOCUMENT = 1 << 28


def json_records(lines: Iterator[str], name: str, keep_blank: bool = False) -> Iterator[Record]:
    """One object a line; failing that, objects that span lines, bare or in one array."""
    last = 0
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line) if line.lstrip().startswith("{") else None
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            yield from _spanning(itertools.chain([line], lines), name, number)
            return
        yield from ((blank, {}) for blank in range(last + 1, number) if keep_blank)
        yield (last := number), _shallow(record, line, f"{name}, line {number}")


def _shallow(record: dict[str, Any], source: str, place: str) -> dict[str, Any]:
    if is_too_deep(record, source):
        raise _too_deep(place)
    return record


def _too_deep(place: str) -> InputError:
    return InputError(f"{place}: this JSON is nested too deeply. The limit is {DEEPEST} levels.")


def _spanning(lines: Iterator[str], name: str, number: int) -> Iterator[Record]:
    parts, size = [], 0
    while size <= LARGEST_JSON_DOCUMENT and (line := next(lines, None)) is not None:
        parts.append(line)
        size += len(line)
    if size > LARGEST_JSON_DOCUMENT:
        raise InputError(
            f"{name}, line {number}: this is no whole JSON object. "
            f"Past {LARGEST_JSON_DOCUMENT:,} characters, a file must have one object a line."
        )
    text, at, decoder = "".join(parts), 0, json.JSONDecoder()
    in_array = text.lstrip().startswith("[")
    while at < len(text):
        if text[at] in " \t\n," or (in_array and text[at] in "[]"):
            number += text[at] == "\n"
            at += 1
            continue
        try:
            record, end = decoder.raw_decode(text, at)
        except RecursionError:
            raise _too_deep(f"{name}, line {number}") from None
        except ValueError as error:
            cause = getattr(error, "msg", error)
            raise InputError(
                f"{name}, line {number}: this is not valid JSON ({cause}). Mend the row."
            ) from None
        if not isinstance(record, dict):
            raise InputError(f'{name}, line {number}: a row must be an object, such as {{"text": "..."}}.')
        yield number, _shallow(record, text[at:end], f"{name}, line {number}")
        number += text.count("\n", at, end)
        at = end


@contextlib.contextmanager
def open_parquet(path: Path, name: str) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            if sum(group.total_byte_size for group in groups) > allowed_bytes(path):
                raise InputError(
                    f"{name} expands more than {MOST_EXPANSION:,} times. "
                    "Save it without compression if you trust it."
                )
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{name} cannot be read as Parquet ({error}). Copy or save it again.") from error


def parquet_records(path: Path, name: str) -> Iterator[Record]:
    with open_parquet(path, name) as file:
        columns = [column for column in file.schema_arrow.names if not column.startswith("__index_level")]
        batches = file.iter_batches(batch_size=4096, columns=columns)
        classes = _class_names(file.schema_arrow.metadata or {})
        for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
            yield (
                number,
                record | {key: _named(record[key], classes[key]) for key in classes if key in record},
            )


def _class_names(metadata: Mapping[bytes, bytes]) -> dict[str, dict[int, str | None]]:
    """Hugging Face data sets store classes as numbers, with -1 for none, and their names in the schema."""
    found: dict[str, dict[int, str | None]] = {}
    with contextlib.suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
        for column, feature in json.loads(metadata[b"huggingface"])["info"]["features"].items():
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(inner, dict) and inner.get("_type") == "ClassLabel":
                names = list(map(str, inner["names"]))
                if names != list(map(str, range(len(names)))):  # what it writes when given no names
                    found[column] = {-1: None, **dict(enumerate(names))}
    return found


def _named(value: Any, names: Mapping[int, str | None]) -> Any:
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    return names.get(value, value) if isinstance(value, int) else value
