"""Lines of `predict` as JSON Lines, CSV, Parquet or a fan chart, by the name of the file."""

import csv
import io
import itertools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker.recipes.forecast import plots

Line = dict[str, Any]

CHARTS = (".png", ".svg", ".pdf")
_ROWS_A_GROUP = 10_000


def written(lines: Iterator[Line], out: Path | None) -> Iterator[str | bytes]:
    suffix = out.suffix.lower() if out else ""
    if suffix in CHARTS:
        plots.fans(list(lines)).savefig(image := io.BytesIO(), format=suffix[1:])
        return iter([image.getvalue()])
    if suffix == ".parquet":
        return _parquet(map(_flat, lines))
    return _csv(map(_flat, lines)) if suffix == ".csv" else map(json.dumps, lines)


def _flat(line: Line, prefix: str = "") -> Line:
    """Inner keys become columns such as cumulative_var_0.01."""
    flat = {}
    for key, value in line.items():
        flat.update(_flat(value, f"{prefix}{key}_") if isinstance(value, dict) else {prefix + key: value})
    return flat


def _csv(rows: Iterator[Line]) -> Iterator[str]:
    def row_of(cells: Any) -> str:
        csv.writer(text := io.StringIO()).writerow(cells)
        return text.getvalue().removesuffix("\r\n")

    for number, row in enumerate(rows):
        if number == 0:
            yield row_of(row)
        if row["asset"].startswith(("=", "+", "-", "@", "\t", "\r")):  # a spreadsheet would run it
            row["asset"] = "'" + row["asset"]
        yield row_of(row.values())


def _parquet(rows: Iterator[Line]) -> Iterator[bytes]:
    import pyarrow
    import pyarrow.parquet

    groups = map(pyarrow.Table.from_pylist, iter(lambda: list(itertools.islice(rows, _ROWS_A_GROUP)), []))
    first = next(groups)
    with tempfile.TemporaryFile() as file:
        with pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
            for group in itertools.chain([first], groups):
                writer.write_table(group)
        file.seek(0)
        yield from iter(lambda: file.read(1 << 20), b"")
