"""Inferring a schema from a training table and the settings: the role of each column."""

import dataclasses
import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from stoker.errors import InputError, listing
from stoker.inputs.grids import column_key
from stoker.inputs.names import folded
from stoker.inputs.numbers import NumberReader, parse_number
from stoker.inputs.tables import Row, Table
from stoker.recipes.decide.config import TaskConfig
from stoker.recipes.decide.data.columns.answers import separator_of
from stoker.recipes.decide.data.columns.grids import infer_grid, size_of
from stoker.recipes.decide.data.columns.kinds import (
    ASKED,
    InferredKind,
    Sample,
    inferred_kinds,
    named_columns,
    with_lone_text,
)
from stoker.recipes.decide.data.columns.leaks import ANSWER_AGAIN, IDENTIFIER, has_id_name
from stoker.recipes.decide.data.examples import same_question
from stoker.recipes.decide.data.schema import (
    CHOICES_COLUMN,
    QUESTION_COLUMN,
    AnswerColumns,
    ColumnKind,
    Roles,
    Schema,
)
from stoker.recipes.decide.data.splits import format1
from stoker.recipes.decide.data.splits.origin import Origin
from stoker.recipes.decide.data.tasks import TaskSpec

_SHOWN = {
    "text": "Text columns",
    "numeric": "Numeric columns",
    "categorical": "Categorical columns",
    "ignore": "Columns left out",
}


def as_the_teachers(table: Table, spec: TaskSpec, teacher: AnswerColumns) -> TaskSpec:
    """Unless the settings name the label columns, use the teacher's, so that they never become inputs."""
    if spec.label != TaskConfig.label or spec.votes or spec.acceptable or table.find(spec.label) is not None:
        return spec
    votes = tuple(name for name in teacher.votes if table.find(name) is not None)
    acceptable = teacher.acceptable if table.find(teacher.acceptable or "") is not None else None
    return dataclasses.replace(spec, label=teacher.label, votes=votes, acceptable=acceptable)


def answer_columns(
    table: Table, spec: TaskSpec, teacher: AnswerColumns | None
) -> tuple[AnswerColumns, list[int]]:
    """The label columns, and the indices of those in the table. Only with a teacher may there be none."""
    votes = list(dict.fromkeys(column for pattern in spec.votes for column in _matching(table, pattern)))
    if len(votes) == 1:
        raise InputError(
            "--votes needs a column for each choice. For a probability of yes, use --kind yes-no."
        )
    indices = votes + ([table.require(spec.acceptable, "Fix --acceptable.")] if spec.acceptable else [])
    optional = indices or (teacher is not None and spec.label == teacher.label)
    if not votes and (table.find(spec.label) is not None or not optional):
        indices.append(table.require(spec.label, "Name the column of answers with --label."))
    names = [table.columns[column] for column in votes]
    # Strip the common prefix, up to a separator: votes_yes and votes_no are yes and no.
    prefix = os.path.commonprefix(names)  # noqa: RUF071
    shared = re.match(r".*(?:[\s_:]|(?<!\d)\.)|", prefix)
    voted = [name[shared.end() :] or name for name in names] if shared else names
    levels = {column_key(level): level for level in spec.levels}
    if len(levels) == len(voted) and not levels.keys() & set(map(column_key, voted)):
        voted = list(spec.levels)
    elif teacher is not None and not levels and names == teacher.votes:
        voted = teacher.voted
    voted = [levels.get(column_key(name), name) for name in voted]
    return AnswerColumns(spec.label, names, voted, spec.acceptable), indices


def _matching(table: Table, pattern: str) -> list[int]:
    keys = map(column_key, table.columns)
    found = [index for index, key in enumerate(keys) if fnmatch.fnmatchcase(key, column_key(pattern))]
    return found if found and table.find(pattern) is None else [table.require(pattern, "Fix --votes.")]


def infer_schema(
    table: Table, sample: Sequence[Row], stride: int, spec: TaskSpec, schema: Schema, origin: Origin
) -> tuple[Schema, list[str]]:
    """`schema` with the columns that the model reads, and notes on them."""
    label = None if schema.answers.votes else table.find(spec.label)
    size, named = size_of(spec.grid), {"state": spec.state, "group": spec.group}
    named["grid"] = None if size else spec.grid
    roles = {role: table.require(name, f"Fix --{role}.") for role, name in named.items() if name}
    answered = [table.find(name) for name in (*schema.answers.names, spec.label)]
    answers = _likeliest(table, sample, schema.answers)
    claimed = [*spec.text, *spec.numeric, *spec.categorical, *spec.ignore, *schema.answers.names]
    inputs = set(map(column_key, [*claimed, *filter(None, named.values())]))
    offers = None if CHOICES_COLUMN in inputs else table.find(CHOICES_COLUMN)
    taken = {index for index in (*answered, offers, *roles.values()) if index is not None}
    given, asked = named_columns(table, taken, spec), table.find(QUESTION_COLUMN)
    grid = [roles["grid"]] if "grid" in roles else []
    if size:
        free = (c for c in range(len(table.columns)) if c not in taken and c not in given and c != asked)
        grid = [column for column in free if not has_id_name(table.columns[column])]
    answers = answers if origin.format1 else list(map(folded, answers))
    voted = bool(schema.answers.votes)
    kinds = _kinds(Sample(table, sample, answers, stride, voted), {*taken, *grid}, given, spec.label, origin)
    if not (grid or spec.state or any(own.kind == "grid" for own in kinds.values())):
        kinds = with_lone_text(table, kinds)
    for column in [column for column in kinds if kinds[column].kind == "grid"]:
        if grid:
            kinds[column] = InferredKind("ignore", "a task reads one grid")
        else:
            grid = [column]
            del kinds[column]
    asks = asked in kinds and asked not in given and _is_a_question(asked, kinds, bool(grid or spec.state))
    unvaried = asked in kinds and kinds[asked].reason in ("constant", "empty")
    if asked is not None and unvaried and sample[0].cells[asked]:
        unvaried = spec.question is None or same_question(spec.question, sample[0].cells[asked])
        schema = dataclasses.replace(schema, question=spec.question or sample[0].cells[asked])
    kinds = {column: own for column, own in kinds.items() if not ((asks or unvaried) and column == asked)}
    names: dict[str, list[str]] = defaultdict(list)
    for column, own in kinds.items():
        names[own.kind].append(table.columns[column])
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
        question_column="trained" if asks else "optional" if asked is None or unvaried else "unread",
        reads_offers=CHOICES_COLUMN not in inputs,
        decimal=NumberReader(table, numeric, sample, spec.decimal).usual,
        folds=not origin.format1,
    )
    schema = dataclasses.replace(schema, roles=_roles(table, kinds, spec, schema, origin.roles))
    return schema, _notes(table, kinds, schema)


def _kinds(
    sample: Sample, taken: Collection[int], given: dict[int, InferredKind], label: str, origin: Origin
) -> dict[int, InferredKind]:
    """Of each column that is not `taken`: as the settings say, else as its cells suggest."""
    columns = [column for column in range(len(sample.table.columns)) if column not in taken]
    open_ = [column for column in columns if column not in given]
    if origin.format1:
        found = format1.inferred_kinds(sample, open_, label)
    else:
        inputs = [column for column in columns if given.get(column) != InferredKind("ignore", ASKED)]
        found = inferred_kinds(sample, open_, inputs, label, origin.roles)
    return dict(sorted((found | given).items()))


def _roles(
    table: Table, kinds: dict[int, InferredKind], spec: TaskSpec, schema: Schema, before: Roles | None
) -> Roles:
    # A column that this table lacks may be back in the next.
    named = {name: kind for name, kind in (before or Roles()).named.items() if table.find(name) is None}
    # This run's labels must not become inputs if a later run asks another question.
    inferred: dict[str, ColumnKind] = dict.fromkeys(schema.answers.names, "ignore")
    for column, own in kinds.items():
        if own.kind != "grid" and own.reason not in ("empty", "constant"):  # more rows may fill those
            (named if own.reason == ASKED else inferred)[table.columns[column]] = own.kind
    cells = schema.grid.columns if schema.grid and size_of(spec.grid) else []
    return Roles(named, inferred, spec.group, spec.grid, cells, spec.repeats)


def _likeliest(table: Table, sample: Sequence[Row], columns: AnswerColumns) -> list[str]:
    """Each row's label as it is written, or its column with the most votes."""
    if not columns.votes:
        label = table.find(columns.label)
        return ["" if label is None else row.cells[label] for row in sample]
    indices = {name: table.require(name) for name in columns.votes}

    def most_voted(row: Row) -> str:
        return max(
            indices, key=lambda name: parse_number(row.cells[indices[name]].replace(",", "."), "point") or 0
        )

    return [most_voted(row) for row in sample]


def _is_a_question(column: int, kinds: dict[int, InferredKind], other_state: bool) -> bool:
    """If the questions are the only text, as in a quiz, they are an ordinary text input instead."""
    others = {own.kind for index, own in kinds.items() if index != column} - {"ignore"}
    if kinds[column].reason in ("constant", "empty", IDENTIFIER) or kinds[column].kind == "numeric":
        return False
    return "text" in others or (kinds[column].kind == "categorical" and bool(others or other_state))


def _notes(table: Table, kinds: dict[int, InferredKind], schema: Schema) -> list[str]:
    shown: dict[str, list[str]] = defaultdict(list)
    for column, own in kinds.items():
        shown[own.kind].append(table.columns[column] + f" ({own.reason})" * bool(own.reason))
    notes = [f"{title}: {listing(shown[kind], 12)}" for kind, title in _SHOWN.items() if shown[kind]]
    if grid := schema.grid:
        content = f"the symbols {listing(grid.symbols, 12)}" if grid.symbols else "numbers"
        notes.append(f"Grid of {grid.height} by {grid.width}, of {content}, in: {listing(grid.columns, 3)}")
    if voted := dict(zip(schema.answers.votes, schema.answers.voted, strict=True)):
        notes.append(f"Votes: {listing([f'{column} for {name}' for column, name in voted.items()], 12)}")
    if schema.rows_ask:
        notes.append("Each row asks its own question")
    if any(own.reason in (ANSWER_AGAIN, IDENTIFIER) for own in kinds.values()):
        notes.append("To read such a column all the same, name it with --numeric, --categorical or --text")
    return notes
