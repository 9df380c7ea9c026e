"""From a source to its texts, one at a time: lines, table columns, nested fields and data sets."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from stoker.errors import InputError, listing, suggest
from stoker.inputs.grids import column_key
from stoker.inputs.sniffing import Sniffed, sniff
from stoker.inputs.tables import cell_text, read_table
from stoker.inputs.unpacking import TABLE_SUFFIXES, content_key, files_in
from stoker.recipes.distill.sources import Source

SUFFIXES = TABLE_SUFFIXES | {".md", ".text"}
_USUAL_FIELD = "text"
# So that a misspelt field is refused without reading all of a large file.
_ROWS_TO_FIND_A_FIELD = 10_000

Records = Iterable[tuple[int, Mapping[str, Any]]]
_key = functools.lru_cache(maxsize=4096)(column_key)


class Reader:
    def __init__(self, source: Source, encoding: str | None) -> None:
        self._source, self._encoding = source, encoding
        self._fields = source.fields or (_USUAL_FIELD,)
        self._found: set[str] = set()
        self._oddities: Counter[tuple[str, str]] = Counter()
        self._notes: list[str] = []
        self.place = source.name
        """Of the text that was given last."""

    def cache_key(self) -> object:
        """Changes whenever `texts` could give something else. A data set on the hub counts by its name."""
        source, place = self._source, Path(self._source.name)
        local = source.path is not None or place.is_absolute()
        content = content_key(place, SUFFIXES | {".arrow"}) if local else source.dataset
        return [content, source.subset, source.split, source.fields, source.cap, self._encoding]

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
        for file in files_in(source.path, SUFFIXES, self._notes.append):
            files += 1
            yield from self._of_file(sniff(file, self._encoding))
        if not files:
            raise InputError(f"{source.name} holds no file that ends in {listing(sorted(SUFFIXES), 20)}.")
        if self._found and (missing := [field for field in self._fields if field not in self._found]):
            self._notes.append(f"{source.name}: no row has the field {listing(missing)}")

    def _of_file(self, found: Sniffed) -> Iterator[list[str]]:
        name = found.file.name
        if found.is_blank():
            return iter(())
        if not found.has_records and found.is_table_with(self._fields):
            return self._of_table(found)
        self._notes += found.notes()
        if found.has_records:
            return self._picked(found.records(), name, found.unit)
        return self._of_lines(found.lines(), name)

    def _of_lines(self, lines: Iterable[str], name: str) -> Iterator[list[str]]:
        for number, line in enumerate(lines, 1):
            if text := cell_text(line):
                self.place = f"{name}, line {number}"
                yield [text]
            else:
                self._oddities[name, "empty lines were left out"] += 1

    def _of_table(self, found: Sniffed) -> Iterator[list[str]]:
        table = read_table(found, self._fields)
        records = ((row.line, dict(zip(table.columns, row.cells, strict=True))) for row in table.rows)
        try:
            yield from self._picked(records, table.name, table.unit)
        finally:  # a cap may end the reading early
            self._notes += table.notes()

    def _picked(self, records: Records, name: str, unit: str) -> Iterator[list[str]]:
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
            self._found.update(field for field, _ in found)
            self.place = f"{name}, {unit} {number}"
            texts = [_text(value, field, self.place) for field, value in found]
            if empty := waiting + (not any(texts)):
                self._oddities[name, "rows have no text"] += empty
            yield from ([] for _ in range(waiting))
            yield [text for text in texts if text]
            waiting = 0
        if waiting:
            raise InputError(
                f'{name} has no column or field "{self._fields[0]}". {suggest(self._fields[0], offered)} '
                "Name the one that holds the text with --field."
            )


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
        raise InputError('A data set by name needs an extra. Run: pip install "stoker[datasets]"') from None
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
            f'The data set "{source.name}" cannot be read: {cause}\n'
            "Check its name, subset and split, and the connection."
        ) from error
