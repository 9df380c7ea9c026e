"""From a table to checked examples in the cache, a few thousand rows at a time."""

import dataclasses
import itertools
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from stoker.errors import InputError, listing
from stoker.inputs.cache import Arrays, Entry, Ragged, Writer, key_of, streamed
from stoker.inputs.numbers import NumberReader
from stoker.inputs.tables import Row, Table, open_table
from stoker.inputs.unpacking import content_key
from stoker.recipes.decide.columns import column_kinds, mirrors
from stoker.recipes.decide.config import Config
from stoker.recipes.decide.schema import CHOICES_COLUMN, MOST_CHOICES, Example, Schema, read_examples
from stoker.runs.files import writing

ROWS_AT_ONCE = 2048
_SAMPLED_ROWS = 10_000
_SHOWN = {
    "text": "Text columns",
    "numeric": "Numeric columns",
    "categorical": "Categorical columns",
    "ignore": "Columns left out",
}


def in_chunks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    rest = iter(examples)
    while chunk := list(itertools.islice(rest, ROWS_AT_ONCE)):
        yield chunk


def store(examples: Iterable[Example]) -> Ragged:
    return Ragged.of_texts(
        json.dumps([e.text, e.numbers, e.categories, e.offered, e.label]) for e in examples
    )


def stored_examples(arrays: Arrays, rows: Iterable[int] | None = None) -> Iterator[Example]:
    stored = Ragged.named(arrays, "examples")
    return (Example(*json.loads(stored.text(row))) for row in (range(len(stored)) if rows is None else rows))


def state_key(example: Example) -> int:
    return key_of(ascii([" ".join(example.text.casefold().split()), example.numbers, example.categories]))


def read_training(path: Path, config: Config) -> Entry:
    """The examples, the keys of their "states" and "answers", and as facts a "schema" and "notes"."""

    def write(writer: Writer) -> dict[str, Any]:
        with open_table(path, [config.label], config.encoding) as table, _scratch() as spool:
            label = table.require(config.label, "Name the column of answers with --label.")
            schema, notes = _infer_schema(table, _sample(table, label, spool), label, config)
            spool.seek(0)
            rows = (Row(*json.loads(line)) for line in spool)
            answers, offered = set[str](), set[str]()
            for chunk in in_chunks(read_examples(table, rows, schema, config.decimal, labelled=True)):
                writer.add_ragged("examples", store(chunk))
                writer.add("states", np.array([state_key(example) for example in chunk]))
                writer.add("answers", np.array([key_of(str(example.label)) for example in chunk]))
                answers.update(str(example.label) for example in chunk)
                offered.update(name for example in chunk for name in example.offered or ())
                if len(answers | offered) > MOST_CHOICES:
                    raise InputError(
                        f"{table.name} has more choices than the limit of {MOST_CHOICES:,}. "
                        f'Is "{config.label}" the column of answers?'
                    )
        if len(answers) < 2:
            raise InputError(
                f'{table.name}: every answer in column "{config.label}" is "{min(answers)}". '
                "A decision needs two."
            )
        schema = dataclasses.replace(schema, choices=sorted(answers | offered))
        return {
            "schema": dataclasses.asdict(schema),
            "notes": notes + table.notes() + _near_twins(schema.choices),
        }

    return streamed("examples", [content_key(path), reading_settings(config)], write)


def reading_settings(config: Config) -> dict[str, Any]:
    names = "label question text numeric categorical ignore decimal encoding"
    return {name: getattr(config, name) for name in names.split()}


def _scratch() -> TextIO:
    with writing(Path(tempfile.gettempdir())):
        return tempfile.TemporaryFile("w+", encoding="ascii")


def _sample(table: Table, label: int, spool: TextIO) -> list[Row]:
    """Evenly spaced rows with an answer. All rows go to `spool`, to be read once the columns are known."""
    sample: list[Row] = []
    stride, count = 1, 0
    with writing(Path(tempfile.gettempdir())):
        for row in table.rows:
            spool.write(json.dumps([row.line, row.cells]) + "\n")
            if row.cells[label]:
                if count % stride == 0:
                    sample.append(row)
                count += 1
            if len(sample) > _SAMPLED_ROWS:
                sample, stride = sample[::2], 2 * stride
        spool.flush()
    if not sample:
        raise InputError(f'{table.name} has no row with an answer in column "{table.columns[label]}".')
    return sample


def _infer_schema(
    table: Table, sample: Sequence[Row], label: int, config: Config
) -> tuple[Schema, list[str]]:
    is_input = CHOICES_COLUMN in map(str.lower, config.text + config.numeric + config.categorical)
    verdicts = column_kinds(table, sample, label, None if is_input else table.find(CHOICES_COLUMN), config)
    named: dict[str, list[str]] = defaultdict(list)
    shown: dict[str, list[str]] = defaultdict(list)
    for column, verdict in verdicts.items():
        named[verdict.kind].append(table.columns[column])
        shown[verdict.kind].append(table.columns[column] + f" ({verdict.reason})" * bool(verdict.reason))
    question = config.question or config.label
    schema = Schema(config.label, question, named["text"], named["numeric"], named["categorical"])
    numbers = NumberReader(table, [table.require(name) for name in schema.numeric], sample, config.decimal)
    notes = [f"{title}: {listing(shown[kind], 12)}" for kind, title in _SHOWN.items() if shown[kind]]
    notes += [
        f'Column "{table.columns[column]}" matches the answers one to one. '
        "If it is not known in advance, --ignore it."
        for column, verdict in verdicts.items()
        if verdict.kind != "ignore" and mirrors(sample, column, label)
    ]
    return dataclasses.replace(schema, decimal=numbers.usual), notes


def _near_twins(choices: Iterable[str]) -> list[str]:
    spellings = defaultdict(list)
    for choice in choices:
        spellings[choice.casefold()].append(f'"{choice}"')
    twins = [" and ".join(group) for group in spellings.values() if len(group) > 1]
    return [f"These answers differ only in case, and count as different: {listing(twins)}"] if twins else []
