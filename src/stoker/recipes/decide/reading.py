"""From a training table to checked examples in the cache, a few thousand rows at a time."""

import dataclasses
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from stoker.decoding import decode
from stoker.errors import InputError
from stoker.inputs.cache import Entry, Ragged, Writer, key_of, streamed
from stoker.inputs.chunks import in_chunks
from stoker.inputs.tables import Row, Table, open_table
from stoker.inputs.unpacking import content_key
from stoker.recipes.decide.answers import Spelling
from stoker.recipes.decide.choices import Tally, declared, near_twins
from stoker.recipes.decide.examples import NO_ANSWER, ExampleReader, wanted_columns, with_first
from stoker.recipes.decide.layout import answer_columns, as_the_teachers, infer_schema
from stoker.recipes.decide.schema import CHOICES_COLUMN, Example, Schema, store
from stoker.recipes.decide.tasks import TaskSpec
from stoker.recipes.decide.teacher import Teacher
from stoker.runs.files import writing

_SAMPLED_ROWS = 10_000


def state_key(example: Example) -> int:
    """The same under any question."""
    text = " ".join(example.text.removeprefix(f"{example.question}\n").casefold().split())
    return key_of(ascii([text, example.numbers, example.categories, example.grid, example.state]))


def reading_key(spec: TaskSpec, teacher: Teacher | None) -> list[Any]:
    """All that decides how the training rows are read."""
    names = (
        "label question kind levels votes acceptable none text numeric categorical grid ignore group state"
    )
    settings = {name: getattr(spec, name) for name in [*names.split(), "decimal", "encoding"]}
    files = [path and content_key(path) for path in (spec.data, spec.choices, spec.unlabelled)]
    return [settings, bool(spec.score_regression), files, teacher and teacher.digest]


def read_training(spec: TaskSpec, teacher: Teacher | None) -> tuple[Entry, Schema]:
    """The "examples", with keys of their "states", "groups" and "answers", and "notes" as a fact."""
    entry = streamed("examples", reading_key(spec, teacher), lambda writer: _write(writer, spec, teacher))
    return entry, decode(Schema, entry.facts["schema"], "the cache")


def _write(writer: Writer, spec: TaskSpec, teacher: Teacher | None) -> dict[str, Any]:
    assert spec.data is not None
    wanted = [spec.label, CHOICES_COLUMN, *spec.votes, *filter(None, [spec.acceptable, spec.state])]
    lone_text = teacher.lone_text if teacher else None
    wanted += [*teacher.schema.answers.names, *teacher.schema.columns] if teacher else []
    with open_table(spec.data, wanted, spec.encoding, lone_text) as table:
        spec = as_the_teachers(table, spec, teacher.schema.answers) if teacher else spec
        answers, places = answer_columns(table, spec, teacher.schema.answers if teacher else None)
        schema = declared(spec, answers, teacher.schema if teacher else None)
        with _scratch() as spool:
            sample = _sample(table, [] if teacher or schema.kind == "several" else places, spool)
            schema, notes = infer_schema(table, sample, spec, schema)
            tally = Tally(schema)
            spool.seek(0)
            rows = (Row(*json.loads(line)) for line in spool)
            _add(writer, _examples(table, rows, schema, spec, bool(places), teacher, tally))
    notes += table.notes()
    if spec.unlabelled is not None and teacher is not None:
        wanted = [*wanted_columns(schema, labelled=False), *teacher.schema.columns]
        with open_table(spec.unlabelled, wanted, spec.encoding, lone_text) as more:
            _add(writer, _examples(more, more.rows, schema, spec, False, teacher, tally))
        notes += more.notes()
    if not writer.length("states"):
        raise _no_answers(table, places)
    schema = tally.schema(table.name)
    return {"schema": dataclasses.asdict(schema), "notes": notes + tally.notes() + near_twins(schema.choices)}


def _examples(
    table: Table,
    rows: Iterable[Row],
    schema: Schema,
    spec: TaskSpec,
    labelled: bool,
    teacher: Teacher | None,
    tally: Tally,
) -> Iterator[tuple[Example, str, str]]:
    """Each with its group and its place."""
    first, rows = with_first(rows)
    reader, group = ExampleReader(table, first, schema, spec.decimal, labelled), table.find(spec.group or "")
    taught = teacher.answers(table, first, rows, spec.decimal) if teacher else ((row, None) for row in rows)
    spell = Spelling(schema)
    for row, probabilities in taught:
        example = reader.read(row)
        if probabilities is not None and not example.is_blank:
            example = dataclasses.replace(example, taught={spell(n): p for n, p in probabilities.items()})
        if example.is_answered or example.taught is not None:
            tally.add(table, row, example)
            yield example, "" if group is None else row.cells[group], table.place(row)
        else:
            table.oddities[NO_ANSWER] += 1


def _add(writer: Writer, grouped: Iterable[tuple[Example, str, str]]) -> None:
    for chunk in in_chunks(grouped):
        examples, groups, places = zip(*chunk, strict=True)
        writer.add_ragged("places", Ragged.of_texts(places))
        writer.add_ragged("examples", store(examples))
        writer.add("states", np.array([state_key(example) for example in examples]))
        writer.add("groups", np.array([key_of(group) if group else 0 for group in groups]))
        writer.add("answered", np.array([example.is_answered for example in examples]))
        # Rows with choices of their own need no answer to stay in training, and may all have another.
        strata = ("".join(example.answers[:1]) if example.offered is None else "" for example in examples)
        writer.add("answers", np.array([key_of(stratum) for stratum in strata]))


def _scratch() -> TextIO:
    with writing(Path(tempfile.gettempdir())):
        return tempfile.TemporaryFile("w+", encoding="ascii")


def _sample(table: Table, answers: list[int], spool: TextIO) -> list[Row]:
    """Evenly spaced rows with one of `answers`, if any are given. All rows go to `spool`."""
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
    return sample


def _no_answers(table: Table, answers: list[int]) -> InputError:
    where = f' with an answer in column "{table.columns[answers[0]]}"' if answers else ""
    return InputError(f"{table.name} has no row{where}.")
