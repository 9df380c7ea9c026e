"""The lines of `predict` as JSON Lines, or as a table if the name of the file asks for one."""

import csv
import io
import itertools
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from stoker.errors import InputError
from stoker.inputs.chunks import in_chunks

Line = dict[str, Any]
Columns = dict[str, set[type]]

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_ROWS_A_GROUP = 10_000
# A spreadsheet would run such a text, unless it is a plain number.
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)[=+\-@\t\r]")


def written(lines: Iterable[Line], out: Path | None) -> Iterator[str | bytes]:
    """Lines of text, or pieces of a file that is not text."""
    suffix = out.suffix.lower() if out else ""
    if suffix in (".xlsx", ".xls"):
        raise InputError(f"--out {out}: Stoker writes no workbooks. End the name in .csv, which Excel opens.")
    if suffix not in (*_DELIMITERS, ".parquet"):
        yield from (json.dumps(line, default=str) for line in lines)
        return
    # The rows wait on disk, as the last may bring a new column.
    with tempfile.TemporaryFile("w+") as spool:
        columns: Columns = defaultdict(set)
        for row in map(_flat, lines):
            for name, value in row.items():
                columns[name].add(type(value))
            print(json.dumps(row, default=str), file=spool)
        spool.seek(0)
        rows = map(json.loads, spool)
        yield from (
            _parquet(rows, columns) if suffix == ".parquet" else _csv(rows, columns, _DELIMITERS[suffix])
        )


def _flat(line: Line, prefix: str = "") -> Line:
    """Inner keys become columns such as cumulative_var_0.01."""
    flat = {}
    for key, value in line.items():
        flat.update(_flat(value, f"{prefix}{key}_") if isinstance(value, dict) else {prefix + key: value})
    return flat


def _as_text(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _csv(rows: Iterable[Line], columns: Columns, delimiter: str) -> Iterator[str]:
    for values in itertools.chain([[*columns]], (map(row.get, columns) for row in rows)):
        cells = (f"'{v}" if isinstance(v, str) and _FORMULA.match(v) else _as_text(v) for v in values)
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
            for group in in_chunks(rows, _ROWS_A_GROUP):
                cells = [row | {name: _as_text(row.get(name)) for name in texts} for row in group]
                writer.write_table(pyarrow.Table.from_pylist(cells, schema))
        file.seek(0)
        yield from iter(lambda: file.read(1 << 20), b"")
