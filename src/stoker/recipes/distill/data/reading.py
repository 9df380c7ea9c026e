"""From a source to its texts, one at a time: lines, table columns, nested fields, shards and datasets."""

import contextlib
import csv
import functools
import itertools
import re
from collections import Counter
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from stoker.engine.public import Shards
from stoker.errors import InputError, listing, suggest
from stoker.inputs.cache import key_of
from stoker.inputs.grids import DELIMITERS, column_key
from stoker.inputs.records import rows_within
from stoker.inputs.sniffing import Sniffed, sniff
from stoker.inputs.tables import cell_text, read_table
from stoker.inputs.unpacking import TABLE_SUFFIXES, content_key, files_in
from stoker.recipes.distill.data.sources import Source

SUFFIXES = TABLE_SUFFIXES | {".md", ".text"}
NO_TEXT = "rows have no text"
_USUAL_FIELD = "text"
_ROWS_THAT_SHOW_COLUMNS = 20
_MOST_TITLE_LINES = 3
_COLUMN_NAME = re.compile(r"([^\W\d][\w.-]*( [\w()-]+){0,2})?(?<!\.)")
# So that a misspelt field is refused without reading all of a large file.
_ROWS_TO_FIND_A_FIELD = 10_000

Records = Iterable[tuple[int | str, Mapping[str, Any]]]
_key = functools.lru_cache(maxsize=4096)(column_key)


class Reader:
    def __init__(self, source: Source, encoding: str | None, keep_blank: bool = False) -> None:
        """With `keep_blank`, an empty line or row is a row too."""
        self._source, self._encoding, self._keep_blank = source, encoding, keep_blank
        self._fields = source.fields or (_USUAL_FIELD,)
        self.found: set[str] = set()
        """The fields that a row has had."""
        self._oddities: Counter[tuple[str, str]] = Counter()
        self._notes: list[str] = []
        self.place = source.name
        """The file and line of the last text that was yielded."""
        self.file = source.name
        """The file of the last row that was yielded."""

    @staticmethod
    def key(text: str) -> int:
        """The same for a text and its copies, whatever their case and spaces."""
        return key_of(" ".join(text.casefold().split()))

    def cache_key(self) -> object:
        """Changes whenever `texts` could give something else. A dataset on the hub counts by its name."""
        source, path = self._source, Path(self._source.name)
        if source.is_shards:
            return [[*map(vars, self._shards.files.values())], source.fields, source.cap]
        local = source.path is not None or path.is_absolute()
        content = content_key(path, SUFFIXES | {".arrow"}) if local else source.dataset
        return [content, source.subset, source.split, source.fields, source.sheet, source.cap, self._encoding]

    @functools.cached_property
    def _shards(self) -> Shards:
        return Shards(self._source.path or "")

    def notes(self) -> list[str]:
        """What the user should know about the reading so far."""
        notes = [*self._notes, *(f"{name}: {n:,} {what}" for (name, what), n in self._oddities.items())]
        return notes if len(notes) <= 10 else [*notes[:9], f"and {len(notes) - 9:,} more notes of that kind"]

    def texts(self) -> Iterator[str]:
        return itertools.chain.from_iterable(self.documents())

    def documents(self) -> Iterator[list[str]]:
        """As `rows`, up to the cap."""
        left = self._source.cap
        with contextlib.closing(self.rows()) as rows:
            for texts in rows:
                yield texts[:left]
                if left is not None and (left := left - len(texts)) <= 0:
                    return

    def rows(self) -> Generator[list[str], None, None]:
        """The texts of each line or record."""
        source, files = self._source, 0
        if source.path is None:
            yield from self._picked(_dataset_records(source), source.name, "row")
            return
        if source.is_shards and not self._keep_blank:  # shards pass over blank lines
            for name, records in self._shards.file_by_file():
                yield from self._picked(records, name, unit=None)
            return
        for file in files_in(source.path, SUFFIXES, self._notes.append):
            files, self.file = files + 1, file.name
            yield from self._of_file(sniff(file, self._encoding, source.sheet))
        if not files:
            raise InputError(f"{source.name} holds no file that ends in {listing(sorted(SUFFIXES), 20)}.")

    def _of_file(self, found: Sniffed) -> Iterator[list[str]]:
        name = found.file.name
        if found.is_blank():
            return self._of_lines(found.lines(), name) if self._keep_blank else iter(())
        if not found.has_records and self._is_table(found):
            return self._of_table(found)
        self._notes += found.notes()
        if found.file.suffix == ".json" and found.start[:1] == "{":  # such as {"data": [...]}
            outer = [field.replace("[]", "").partition(".")[0] for field in self._fields]
            if rows := rows_within(found.records(), [*outer, *self._fields]):
                return self._picked(enumerate(rows, 1), name, "row")
        if found.has_records:
            return self._picked(found.records(self._keep_blank), name, found.unit)
        return self._of_lines(found.lines(), name)

    def _is_table(self, found: Sniffed) -> bool:
        return found.is_table_with(self._fields) or _has_columns(found.start)

    def _of_lines(self, lines: Iterable[str], name: str) -> Iterator[list[str]]:
        for number, line in enumerate(lines, 1):
            if text := cell_text(line):
                self.place = f"{name}, line {number}"
                yield [text]
            else:
                self._oddities[name, NO_TEXT] += 1
                yield from [[]] * self._keep_blank

    def _of_table(self, found: Sniffed) -> Iterator[list[str]]:
        table = read_table(found, self._fields, keep_blank=self._keep_blank)
        records = ((row.line, dict(zip(table.columns, row.cells, strict=True))) for row in table.rows)
        try:
            yield from self._picked(records, table.name, table.unit)
        finally:  # a cap may end the reading early
            self._notes += table.notes()

    def _picked(self, records: Records, name: str, unit: str | None) -> Iterator[list[str]]:
        """Without a `unit`, each record comes after its place instead of its number."""
        paths = {field: [_key(part) for part in field.replace("[]", "").split(".")] for field in self._fields}
        offered: dict[str, None] = {}
        any_found, waiting = False, 0  # rows without the fields wait until one shows that the file has them
        for number, record in records:
            found = [(field, value) for field, path in paths.items() for value in _values(record, path)]
            if not (any_found := any_found or bool(found)):
                offered |= dict.fromkeys(_text_fields(record, ""))
                if (waiting := waiting + 1) == _ROWS_TO_FIND_A_FIELD:
                    break
                continue
            self.found.update(field for field, _ in found)
            self.place = f"{name}, {unit} {number}" if unit else str(number)
            texts = [_text(value, field, self.place) for field, value in found]
            if empty := waiting + (not any(texts)):
                self._oddities[name, NO_TEXT] += empty
            yield from ([] for _ in range(waiting))
            yield [text for text in texts if text]
            waiting = 0
        if waiting:
            raise InputError(
                f'{name} has no column or field "{self._fields[0]}". {suggest(self._fields[0], offered)} '
                "Name the one that holds the text with --field. A table needs a header; if each line is "
                'one text, make "text" the first line.'
            )


def require_fields(fields: Iterable[str], found: Collection[str], name: str) -> None:
    """Files may differ in their fields, but one that all lack is misspelt. Plain lines have none."""
    if found and (missing := [field for field in fields if field not in found]):
        raise InputError(f'No row of {name} has the field "{missing[0]}". Correct or drop that --field.')


def _has_columns(start: str) -> bool:
    """Whether one of the first lines is a row of names, and the next lines have as many cells."""
    lines = [line for line in start.splitlines() if line.strip()][:_ROWS_THAT_SHOW_COLUMNS]
    for at, mark in itertools.product(range(min(len(lines), 1 + _MOST_TITLE_LINES)), DELIMITERS):
        header, *body = csv.reader(lines[at:], delimiter=mark, skipinitialspace=True)
        if (
            len(header) > 1 + (f"{mark} " in lines[at])  # prose has a space after its commas too
            and len(body) > 1 + at
            and header[-1] != ""  # a verse ends in a comma
            and any(header[:-1])
            and all(map(_COLUMN_NAME.fullmatch, header))
            and sum(len(row) == len(header) for row in body) >= 0.8 * len(body)
        ):
            return True
    return False


def _text(value: object, field: str, place: str) -> str:
    if isinstance(value, Mapping):
        inner = listing(_text_fields(value, f"{field}.")) or "none does"
        raise InputError(f'{place}: "{field}" holds an object. Name a field in it that holds text ({inner}).')
    return cell_text(value)


def _values(value: Any, path: list[str]) -> Iterator[Any]:
    """All that lies at `path`, through any lists on the way."""
    if isinstance(value, list):
        for item in value:
            yield from _values(item, path)
    elif not path:
        yield value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            parts = _key(key).split(".")  # a column's own name may hold a dot
            if parts == path[: len(parts)]:
                yield from _values(inner, path[len(parts) :])


def _text_fields(value: Any, path: str) -> Iterator[str]:
    """The fields under `path` that hold text, as a user would write them."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _text_fields(inner, f"{path}{key}.")
    elif isinstance(value, list) and value:
        yield from _text_fields(value[0], f"{path[:-1]}[].")
    elif isinstance(value, str):
        yield path[:-1]


def _dataset_records(source: Source) -> Records:
    try:
        import datasets
    except ModuleNotFoundError:
        raise InputError('A dataset by name needs an extra. Run: pip install "stoker[datasets]"') from None
    folder = Path(source.name)
    try:
        if (folder / "dataset_dict.json").exists():
            splits = datasets.load_from_disk(source.name)
            if source.split not in splits:
                raise ValueError(f'it has no split "{source.split}", but {listing(splits)}')
            rows = splits[source.split]
        elif (folder / "state.json").exists():
            rows = datasets.load_from_disk(source.name)
        else:
            rows = datasets.load_dataset(source.name, source.subset, split=source.split, streaming=True)
        yield from enumerate(rows, 1)
    except Exception as error:  # the library passes on whatever its readers and the network raise
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise InputError(
            f'The dataset "{source.name}" cannot be read: {cause}\n'
            "Check its name, subset and split, and the connection."
        ) from error
