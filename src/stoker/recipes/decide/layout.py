"""From a training table and the settings to a schema: which column says what."""

import dataclasses
import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Sequence

from stoker.errors import InputError, listing
from stoker.inputs.grids import column_key
from stoker.inputs.numbers import NumberReader
from stoker.inputs.tables import Row, Table
from stoker.recipes.decide.answers import separator_of
from stoker.recipes.decide.columns import Verdict, column_kinds, is_identifier, mirrors, named_columns
from stoker.recipes.decide.grids import infer_grid, size_of
from stoker.recipes.decide.schema import CHOICES_COLUMN, QUESTION_COLUMN, AnswerColumns, Schema
from stoker.recipes.decide.tasks import TaskSpec

_SHOWN = {
    "text": "Text columns",
    "numeric": "Numeric columns",
    "categorical": "Categorical columns",
    "ignore": "Columns left out",
}


def answer_columns(table: Table, spec: TaskSpec) -> tuple[AnswerColumns, list[int]]:
    """And the places of those that the table has. Only with a teacher may it have none."""
    votes = list(dict.fromkeys(column for pattern in spec.votes for column in _matching(table, pattern)))
    if len(votes) == 1:
        raise InputError(
            "--votes needs a column for each choice. For a probability of yes, use --kind yes-no."
        )
    places = votes + ([table.require(spec.acceptable, "Mend --acceptable.")] if spec.acceptable else [])
    if not votes and (table.find(spec.label) is not None or not (places or spec.teacher)):
        places.append(table.require(spec.label, "Name the column of answers with --label."))
    names = [table.columns[column] for column in votes]
    # What all the names begin with, up to a mark, is no part of a choice: votes_yes, votes_no.
    shared = re.match(r".*[\s_.:]|", os.path.commonprefix(names))  # noqa: RUF071
    voted = [name[shared.end() :] or name for name in names] if shared else names
    if len(spec.levels) == len(voted) and set(spec.levels) != set(voted):
        voted = list(spec.levels)
    return AnswerColumns(spec.label, names, voted, spec.acceptable), places


def _matching(table: Table, pattern: str) -> list[int]:
    keys = map(column_key, table.columns)
    found = [place for place, key in enumerate(keys) if fnmatch.fnmatchcase(key, column_key(pattern))]
    return found if found and table.find(pattern) is None else [table.require(pattern, "Mend --votes.")]


def infer_schema(
    table: Table, sample: Sequence[Row], spec: TaskSpec, schema: Schema
) -> tuple[Schema, list[str]]:
    """`schema` with the columns that the model reads, and notes on them."""
    label = None if schema.answers.votes else table.find(spec.label)
    size, named = size_of(spec.grid), {"state": spec.state, "group": spec.group}
    named["grid"] = None if size else spec.grid
    roles = {role: table.require(name, f"Mend --{role}.") for role, name in named.items() if name}
    answers = [table.find(name) for name in (*schema.answers.names, spec.label)]
    inputs = {column_key(name) for name in (*spec.text, *spec.numeric, *spec.categorical)}
    offers = None if CHOICES_COLUMN in inputs else table.find(CHOICES_COLUMN)
    taken = {place for place in (*answers, offers, *roles.values()) if place is not None}
    given, asked = named_columns(table, taken, spec), table.find(QUESTION_COLUMN)
    grid = [roles["grid"]] if "grid" in roles else []
    if size:
        free = (c for c in range(len(table.columns)) if c not in taken and c not in given and c != asked)
        grid = [column for column in free if not is_identifier(table, column)]
    kinds = column_kinds(table, sample, label, {*taken, *grid}, spec, alone=not (grid or spec.state))
    for column in [column for column in kinds if kinds[column].kind == "grid"]:
        if grid:
            kinds[column] = Verdict("ignore", "a task reads one grid")
        else:
            grid = [column]
            del kinds[column]
    asks = asked in kinds and asked not in given and _is_a_question(asked, kinds, bool(grid or spec.state))
    kinds = {column: verdict for column, verdict in kinds.items() if not (asks and column == asked)}
    names: dict[str, list[str]] = defaultdict(list)
    for column, verdict in kinds.items():
        names[verdict.kind].append(table.columns[column])
    lists = [table.find(spec.acceptable or ""), label if schema.kind == "several" else None]
    separator = separator_of([row.cells[column] for column in lists if column is not None for row in sample])
    numeric = [table.require(name) for name in names["numeric"]] + (grid if size else [])
    schema = dataclasses.replace(
        schema,
        answers=dataclasses.replace(schema.answers, separator=separator),
        text=names["text"],
        numeric=names["numeric"],
        categorical=names["categorical"],
        grid=infer_grid(table, sample, grid, size) if grid else None,
        state=spec.state,
        question_column="trained" if asks else "optional" if asked is None else "unread",
        decimal=NumberReader(table, numeric, sample, spec.decimal).usual,
    )
    return schema, _notes(table, sample, label, kinds, schema)


def _is_a_question(column: int, kinds: dict[int, Verdict], other_state: bool) -> bool:
    """Where the questions are all the text there is, as in a quiz, they are the state."""
    others = {verdict.kind for place, verdict in kinds.items() if place != column} - {"ignore"}
    if kinds[column].reason in ("constant", "empty", "an identifier") or kinds[column].kind == "numeric":
        return False
    return "text" in others or (kinds[column].kind == "categorical" and bool(others or other_state))


def _notes(
    table: Table, sample: Sequence[Row], label: int | None, kinds: dict[int, Verdict], schema: Schema
) -> list[str]:
    shown: dict[str, list[str]] = defaultdict(list)
    for column, verdict in kinds.items():
        shown[verdict.kind].append(table.columns[column] + f" ({verdict.reason})" * bool(verdict.reason))
    notes = [f"{title}: {listing(shown[kind], 12)}" for kind, title in _SHOWN.items() if shown[kind]]
    if grid := schema.grid:
        content = f"the symbols {listing(grid.symbols, 12)}" if grid.symbols else "numbers"
        notes.append(f"Grid of {grid.height} by {grid.width}, of {content}, in: {listing(grid.columns, 3)}")
    if schema.question_column == "trained":
        notes.append("Each row asks its own question")
    return notes + [
        f'Column "{table.columns[column]}" matches the answers one to one. '
        "If it is not known in advance, --ignore it."
        for column, verdict in kinds.items()
        if verdict.kind != "ignore" and label is not None and mirrors(sample, column, label)
    ]
