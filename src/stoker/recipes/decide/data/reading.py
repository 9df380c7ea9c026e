"""From a training table to checked examples in the cache, a few thousand rows at a time."""

import contextlib
import dataclasses
import json
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from stoker.decoding import decode
from stoker.errors import InputError
from stoker.inputs.cache import Arrays, Entry, Ragged, Writer, key_of, streamed
from stoker.inputs.chunks import in_chunks
from stoker.inputs.grids import column_key
from stoker.inputs.names import folded
from stoker.inputs.sniffing import sniff
from stoker.inputs.tables import Row, Table, read_table
from stoker.inputs.unpacking import content_key, unpacked
from stoker.recipes.decide.data.columns.answers import Spelling, usual_spellings
from stoker.recipes.decide.data.columns.choices import ChoiceCounts, declared
from stoker.recipes.decide.data.columns.infer_schema import answer_columns, as_the_teachers, infer_schema
from stoker.recipes.decide.data.examples import (
    HEADING,
    NO_ANSWER,
    ExampleReader,
    is_heading,
    wanted_columns,
    with_first,
)
from stoker.recipes.decide.data.schema import CHOICES_COLUMN, Example, Schema, store
from stoker.recipes.decide.data.splits import format1_tables
from stoker.recipes.decide.data.splits.identity import CellKeyReader, Cells
from stoker.recipes.decide.data.splits.origin import Origin, with_inherited
from stoker.recipes.decide.data.tasks import TaskSpec
from stoker.recipes.decide.data.teacher import Teacher
from stoker.runs.files import digest_of, writing

_SAMPLED_ROWS = 10_000


@dataclass(frozen=True)
class Source:
    """A table's answered rows, in the cache."""

    name: str
    key: str
    """A digest of all that decides how they were read."""
    arrays: Arrays
    cells: Cells
    notes: list[str]

    @classmethod
    def of(cls, path: Path, key: object, entry: Entry) -> "Source":
        cells = Cells(entry.facts["columns"], entry.arrays["cells"])
        return cls(str(path), digest_of(key), entry.arrays, cells, entry.facts["notes"])

    def __len__(self) -> int:
        return len(self.cells.keys)


class _Read(NamedTuple):
    example: Example
    cell_keys: list[int]
    place: str
    group: str = ""
    """As it is spelt, for the split of format 1."""


def read_training(spec: TaskSpec, teacher: Teacher | None, origin: Origin) -> tuple[Source, Schema]:
    assert spec.data is not None
    names = (
        "label question kind levels votes acceptable none text numeric categorical grid ignore group state"
    )
    settings = {
        name: getattr(spec, name) for name in [*names.split(), "repeats", "decimal", "encoding", "sheet"]
    }
    files = [path and content_key(path) for path in (spec.data, spec.choices, spec.unlabelled)]
    before = [origin.format1, origin.roles and dataclasses.asdict(origin.roles)]
    key = [settings, bool(spec.score_regression), files, teacher and teacher.digest, before]
    entry = streamed("examples", key, lambda writer: _write(writer, spec, teacher, origin))
    source, schema = Source.of(spec.data, key, entry), decode(Schema, entry.facts["schema"], "the cache")
    plain = [
        name for name in (*schema.text, *schema.numeric, *schema.categorical) if name not in schema.worded
    ]
    return source, dataclasses.replace(schema, never_blank=source.cells.never_blank(plain) * schema.folds)


def read_held_out(path: Path, spec: TaskSpec, schema: Schema, training: Source) -> Source:
    """The file of --val or --test."""

    def write(writer: Writer) -> dict[str, Any]:
        with _opened(path, wanted_columns(schema, labelled=True), None, spec, not schema.folds) as table:
            _add(writer, _answered(table, schema, spec), schema.folds)
        if not writer.length("cells"):
            raise _no_answers(table, [])
        return {"columns": list(map(column_key, table.columns)), "notes": table.notes()}

    key = [training.key, content_key(path)]
    return Source.of(path, key, streamed("scored", key, write))


@contextlib.contextmanager
def _opened(
    path: Path, wanted: list[str], lines_as: str | None, spec: TaskSpec, format1: bool
) -> Iterator[Table]:
    read = format1_tables.read_table if format1 else read_table
    with unpacked(path) as plain:
        yield read(sniff(plain, spec.encoding, spec.sheet), wanted, lines_as)


def _answered(table: Table, schema: Schema, spec: TaskSpec) -> Iterator[_Read]:
    first, rows = with_first(table.rows)
    reader = ExampleReader(table, first, schema, spec.decimal, True, Spelling(schema, exact=not schema.folds))
    keys = CellKeyReader(table, first, schema, spec.decimal, table.columns)
    for row in rows:
        if is_heading(example := reader.read(row), schema.label_ids) and schema.folds:
            table.oddities[HEADING] += 1
        elif example.is_answered:
            yield _Read(example, keys.read(row, example), table.place(row))
        else:
            table.oddities[NO_ANSWER] += 1
    reader.require_filled()


def _write(writer: Writer, spec: TaskSpec, teacher: Teacher | None, origin: Origin) -> dict[str, Any]:
    assert spec.data is not None
    wanted = [spec.label, CHOICES_COLUMN, *spec.votes, *filter(None, [spec.acceptable, spec.state])]
    lone_text = teacher.lone_text if teacher else None
    wanted += [*teacher.schema.answers.names, *teacher.schema.columns] if teacher else []
    with _opened(spec.data, wanted, lone_text, spec, origin.format1) as table:
        spec = as_the_teachers(table, spec, teacher.schema.answers) if teacher else spec
        answers, label_columns = answer_columns(table, spec, teacher.schema.answers if teacher else None)
        spec = with_inherited(table, spec, origin.roles, answers.names) if origin.roles else spec
        schema = declared(spec, answers, teacher.schema if teacher else None)
        with _scratch() as spool:
            sample, stride = _sample(
                table, [] if teacher or schema.kind == "several" else label_columns, spool
            )
            if not origin.format1:  # a heading would hide that a column goes with the answers
                sample = [row for row in sample if _has_input(row, label_columns)] or sample
            schema, notes = infer_schema(table, sample, stride, spec, schema, origin)
            labels = (row.cells[column] for row in sample for column in label_columns if not answers.votes)
            reading = _TrainingReader(spec, schema, teacher, table.columns, usual_spellings(labels, schema))
            spool.seek(0)
            rows = (Row(*json.loads(line)) for line in spool)
            _add(writer, reading.read(table, rows, bool(label_columns)), schema.folds)
    notes += table.notes()
    if spec.unlabelled is not None and teacher is not None:
        wanted = [*wanted_columns(schema, labelled=False), *teacher.schema.columns]
        with _opened(spec.unlabelled, wanted, lone_text, spec, origin.format1) as more:
            _add(writer, reading.read(more, more.rows, labelled=False), schema.folds)
        notes += more.notes()
    if not writer.length("cells"):
        raise _no_answers(table, label_columns)
    return {
        "schema": dataclasses.asdict(reading.schema(table.name, writer.length("cells"))),
        "columns": list(map(column_key, table.columns)),
        "notes": notes + reading.counts.notes(),
    }


class _TrainingReader:
    """Reads the training rows, and collects the statistics that need all of them."""

    def __init__(
        self,
        spec: TaskSpec,
        schema: Schema,
        teacher: Teacher | None,
        columns: Sequence[str],
        spellings: dict[str, str],
    ) -> None:
        self._spec, self._teacher, self._columns, self.counts = spec, teacher, columns, ChoiceCounts(schema)
        self._usual = spellings if schema.folds else None
        # Until it is known which numeric columns have words, all may.
        self._schema = dataclasses.replace(schema, worded=schema.numeric if schema.folds else [])
        self._words, self._answers = Counter[str](), {*schema.label_ids}

    def read(self, table: Table, rows: Iterable[Row], labelled: bool) -> Iterator[_Read]:
        (first, rows), schema, decimal = with_first(rows), self._schema, self._spec.decimal
        spell = Spelling(schema, self._usual, exact=not schema.folds)
        reader = ExampleReader(table, first, schema, decimal, labelled, spell)
        keys = CellKeyReader(table, first, schema, decimal, self._columns)
        group = table.find(self._spec.group or "")
        teacher = self._teacher
        taught = teacher.answers(table, first, rows, decimal) if teacher else ((row, None) for row in rows)
        doubtful = list[tuple[Row, _Read]]()
        for row, probabilities in taught:
            example = reader.read(row)
            if probabilities is not None and not example.is_blank:
                example = dataclasses.replace(example, taught={spell(n): p for n, p in probabilities.items()})
            if not example.is_answered and example.taught is None:
                table.oddities[NO_ANSWER] += 1
                continue
            named = "" if group is None else row.cells[group]
            read = _Read(example, keys.read(row, example), table.place(row), named)
            if schema.folds and is_heading(example, self._answers):
                doubtful.append((row, read))
                continue
            self._answers.update(example.answers if example.offered is None else ())
            self.counts.add(table, row, example)
            yield read
        for row, read in doubtful:
            if is_heading(read.example, self._answers):
                table.oddities[HEADING] += 1
            else:
                self.counts.add(table, row, read.example)
                yield read
        self._words += reader.words

    def schema(self, source: str, rows: int) -> Schema:
        for name in (name for name, count in self._words.items() if count >= rows):
            raise InputError(f'{source}: column "{name}" has words and no number. Drop it from --numeric.')
        return dataclasses.replace(self.counts.schema(source), worded=sorted(self._words))


def _has_input(row: Row, answers: list[int]) -> bool:
    return any(cell for column, cell in enumerate(row.cells) if column not in answers)


def _add(writer: Writer, rows: Iterable[_Read], folds: bool) -> None:
    for chunk in in_chunks(rows):
        examples, cell_keys, places, groups = zip(*chunk, strict=True)
        writer.add_ragged("places", Ragged.of_texts(places))
        writer.add_ragged("examples", store(examples))
        writer.add("cells", np.array(cell_keys, np.int64))
        writer.add("groups", np.array([key_of(group) if group else 0 for group in groups]))
        writer.add("answered", np.array([example.is_answered for example in examples]))
        writer.add("simple", np.array([example.is_simple for example in examples]))
        # Rows with choices of their own need no answer to stay in training, and may all have another.
        strata = ("".join(example.answers[:1]) if example.offered is None else "" for example in examples)
        writer.add("answers", np.array([key_of(folded(s) if folds else s) for s in strata]))


def _scratch() -> TextIO:
    with writing(Path(tempfile.gettempdir())):
        return tempfile.TemporaryFile("w+", encoding="ascii")


def _sample(table: Table, answers: list[int], spool: TextIO) -> tuple[list[Row], int]:
    """Copy all rows to `spool`. Returns an evenly spaced sample of the labelled ones, and its stride."""
    sample: list[Row] = []
    stride, count = 1, 0
    with writing(Path(tempfile.gettempdir())):
        for row in table.rows:
            spool.write(json.dumps([row.line, row.cells]) + "\n")
            if not answers or any(row.cells[column] for column in answers):
                if count % stride == 0:
                    sample.append(row)
                count += 1
            if len(sample) > _SAMPLED_ROWS:
                sample, stride = sample[::2], 2 * stride
        spool.flush()
    if not sample:
        raise _no_answers(table, answers)
    return sample, stride


def _no_answers(table: Table, answers: list[int]) -> InputError:
    where = f' with an answer in column "{table.columns[answers[0]]}"' if answers else ""
    return InputError(f"{table.name} has no row{where}.")
