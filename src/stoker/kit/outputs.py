"""The lines of `predict` as JSON Lines, or as a table if the name of the file asks for one."""

import csv
import io
import itertools
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from stoker.errors import InputError
from stoker.inputs.chunks import in_chunks
from stoker.kit.workbooks import workbook
from stoker.runs.files import writing

Line = dict[str, Any]
Columns = dict[str, set[type]]

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_ROWS_PER_GROUP = 10_000
_MAX_EMPTY_CELLS = 200
# A spreadsheet would run such a text, unless it is a plain number.
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)[=+\-@\t\r]")


def written(lines: Iterable[Line], out: Path | None) -> Iterator[str | bytes]:
    """Lines of text, or pieces of a file that is not text."""
    suffix = out.suffix.lower() if out else ""
    if suffix in (".xls", ".xlsm", ".xlsb", ".ods"):
        raise InputError(f"--out {out}: end the name in .xlsx for a workbook.")
    if not is_table(out):
        yield from map(_json, lines)
        return
    # The rows wait on disk, as the last may bring a new column.
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryFile("w+") as spool:
        columns = _columns(_spooled(lines, spool))
        spool.seek(0)
        is_ascii = not any("\\u" in line for line in spool)
        spool.seek(0)
        rows = (_flat(line, whole=columns) for line in map(json.loads, spool))
        if suffix == ".parquet":
            yield from _parquet(rows, columns)
        elif suffix == ".xlsx":
            yield from workbook([*columns], ([*map(_as_cell, map(row.get, columns))] for row in rows))
        else:
            texts = _csv(rows, columns, _DELIMITERS[suffix])
            # Without the byte order mark, Excel reads a file in the system's own encoding.
            yield "\ufeff" * (not is_ascii) + next(texts)
            yield from texts


def is_table(out: Path | None) -> bool:
    return out is not None and out.suffix.lower() in (*_DELIMITERS, ".parquet", ".xlsx")


def _json(line: Line) -> str:
    """A number that is not finite becomes null, as JSON has no NaN."""
    try:
        return json.dumps(line, default=str, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(line, default=str), parse_constant=lambda _: None))


def _spooled(lines: Iterable[Line], spool: IO[str]) -> Iterator[Line]:
    for line in lines:
        print(_json(line), file=spool)
        yield line


def _columns(lines: Iterable[Line]) -> Columns:
    """The columns and the types in each. An object whose keys vary by row stays one column."""
    found: dict[str, Columns] = defaultdict(lambda: defaultdict(set))
    widest: dict[str, int] = defaultdict(int)
    for key, value in (item for line in lines for item in line.items()):
        cells = _flat({key: value})
        widest[key] = max(widest[key], len(cells))
        for name, cell in cells.items():
            found[key][name].add(str if isinstance(cell, int) and abs(cell) >> 63 else type(cell))
    columns: Columns = {}
    for key, own in found.items():
        columns |= own if len(own) <= widest[key] + _MAX_EMPTY_CELLS else {key: {dict}}
    return columns


def _flat(line: Line, prefix: str = "", whole: Collection[str] = ()) -> Line:
    """Inner keys become columns such as cumulative_var_0.01."""
    flat = {}
    for key, value in line.items():
        opens = isinstance(value, dict) and key not in whole
        flat.update(_flat(value, f"{prefix}{key}_") if opens else {str(_as_text(prefix + key)): value})
    return flat


def _as_text(value: object) -> str | None:
    """A lone surrogate, as from a file name that is not UTF-8, becomes an escape sequence."""
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()


def _as_cell(value: object) -> str | float | None:
    return value if isinstance(value, int | float) else _as_text(value)


def _csv(rows: Iterable[Line], columns: Columns, delimiter: str) -> Iterator[str]:
    for values in itertools.chain([[*columns]], (map(row.get, columns) for row in rows)):
        cells = (_as_text(f"'{v}" if isinstance(v, str) and _FORMULA.match(v) else v) for v in values)
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerow(cells)
        yield text.getvalue().removesuffix("\r\n")


def _parquet(rows: Iterable[Line], columns: Columns) -> Iterator[bytes]:
    """A column of lists or of mixed kinds holds JSON."""
    import pyarrow
    import pyarrow.parquet

    def type_of(kinds: set[type]) -> Any:
        plain = (({bool}, pyarrow.bool_()), ({int}, pyarrow.int64()), ({int, float}, pyarrow.float64()))
        return next((own for held, own in plain if kinds - {type(None)} <= held), pyarrow.string())

    schema = pyarrow.schema({name: type_of(kinds) for name, kinds in columns.items()})
    texts = [field.name for field in schema if field.type == pyarrow.string()]
    with tempfile.TemporaryFile() as file:
        with pyarrow.parquet.ParquetWriter(file, schema) as writer:
            for group in in_chunks(rows, _ROWS_PER_GROUP):
                cells = [row | {name: _as_text(row.get(name)) for name in texts} for row in group]
                writer.write_table(pyarrow.Table.from_pylist(cells, schema))
        file.seek(0)
        yield from iter(lambda: file.read(1 << 20), b"")
