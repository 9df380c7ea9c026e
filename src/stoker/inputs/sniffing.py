"""A file's kind, by its content first. A pipe has no name, and a spreadsheet saves tables as .txt."""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from stoker.errors import InputError
from stoker.inputs import arrays, records
from stoker.inputs.grids import DELIMITERS, Line, column_key
from stoker.inputs.text import LONGEST_LINE, find_encoding, guess_note, read_lines
from stoker.inputs.unpacking import PlainFile

_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\[\s*"(?:[^"\\\n]|\\.)*"\s*(,\s*"|\]\s*\Z)')
"""An object, a list of objects, or a list of strings."""


@dataclass(frozen=True)
class Sniffed:
    file: PlainFile
    kind: Literal["parquet", "npz", "workbook", "json", "text"]
    encoding: str = "utf-8"
    guessed: bool = False
    start: str = ""
    """The start of a text file, without leading whitespace."""
    sheet: str | None = None

    @property
    def unit(self) -> str:
        return "line" if self.kind in ("json", "text") else "row"

    @property
    def has_records(self) -> bool:
        return self.kind in ("json", "parquet", "npz")

    def notes(self) -> list[str]:
        return [guess_note(self.file.name, self.encoding)] if self.guessed else []

    def lines(self) -> Iterator[str]:
        whole = self.kind == "json" and (self.start[:1] == "[" or self.file.suffix == ".json")  # on one line
        longest = records.LARGEST_JSON_DOCUMENT if whole else LONGEST_LINE
        return read_lines(self.file.path, self.file.name, self.encoding, longest)

    def typed_rows(self) -> Iterator[Line]:
        """Of a Parquet or .npz file: the column names, and then the rows."""
        return (arrays.npz if self.kind == "npz" else records.parquet)(self.file.path, self.file.name)

    def records(self, keep_blank: bool = False) -> Iterator[records.Record]:
        if self.kind in ("parquet", "npz"):
            return records.named_rows(self.typed_rows())
        return records.json_records(self.lines(), self.file.name, keep_blank)

    def is_blank(self) -> bool:
        return self.unit == "line" and not self.start and not any(line.strip() for line in self.lines())

    def is_table_with(self, columns: Collection[str]) -> bool:
        """Whether its first line names one of the `columns`, or its first lines have equally many tabs."""
        if self.kind == "workbook" or self.file.suffix in (".csv", ".tsv", ".tab"):
            return True
        lines = [*filter(None, self.start.split("\n"))][:20] or [""]
        for delimiter in DELIMITERS:
            header, *body = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            even = 2 * sum(len(row) == len(header) for row in body) >= len(body) > 0
            if {column_key(cell.strip('" ')) for cell in header} & set(map(column_key, columns)):
                is_prose = delimiter != "\t" and f"{delimiter} " in lines[0]  # "Images, text, and sound"
                return not is_prose or (even and not lines[0].rstrip().endswith((".", "!", "?", ":")))
            if delimiter == "\t" and even and any(header[1:]):
                return True
        return False


def sniff(file: PlainFile, encoding: str | None, sheet: str | None = None) -> Sniffed:
    if (head := file.head(4)) == b"\xd0\xcf\x11\xe0":
        raise InputError(f"{file.name} is an old or locked Excel file. Save it as xlsx, with no password.")
    if head == b"PK\x03\x04" and arrays.is_npz(file.path):
        return Sniffed(file, "npz")
    if head == b"\x93NUM":
        raise InputError(f"{file.name} is one array, with no name. Save it with np.savez(path, x=array).")
    if head in (b"PAR1", b"PK\x03\x04"):
        return Sniffed(file, "parquet" if head == b"PAR1" else "workbook", sheet=sheet)
    if file.suffix == ".parquet":
        raise InputError(f"{file.name} is not Parquet. Copy it again; in a cloned dataset, git lfs pull.")
    if file.suffix == ".npz":
        raise InputError(f"{file.name} holds no arrays. Copy it again, or save it with np.savez.")
    found, guessed = find_encoding(file.path, file.name, encoding)
    with file.path.open(encoding=found, errors="replace") as text:
        start = text.read(1 << 16).lstrip("\ufeff").lstrip()
    is_json = file.suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(start)
    return Sniffed(file, "json" if is_json else "text", found, guessed, start)
