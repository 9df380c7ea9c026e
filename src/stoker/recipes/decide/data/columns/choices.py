"""Which choices and questions a task has: those that were declared, and those that its rows show."""

import dataclasses
from collections import Counter
from pathlib import Path

from stoker.errors import InputError, listing, suggest
from stoker.inputs.numbers import parse_number
from stoker.inputs.tables import Row, Table, cell_text, open_table
from stoker.recipes.decide.data.columns.answers import YES_NO
from stoker.recipes.decide.data.examples import question_key
from stoker.recipes.decide.data.schema import MOST_CHOICES, AnswerColumns, Example, Schema
from stoker.recipes.decide.data.tasks import TaskSpec

# A choice that fewer rows offer is read by the text encoder, as a new one would be.
_LEAST_OFFERS = 5
# Yes-or-no questions are outputs of their own if nearly all rows ask one that this many rows ask.
_LEAST_ASKED, _NEARLY_ALL = 50, 0.95
_MOST_COUNTED = 500_000


def declared(spec: TaskSpec, answers: AnswerColumns, teacher: Schema | None) -> Schema:
    """What is known of the answers before a row is read. Any choices in the result are all there are."""
    kind = spec.kind or ("score" if spec.levels else teacher.kind if teacher else "one")
    none = cell_text(spec.none) or (teacher.none if teacher else None)
    if teacher and (teacher.kind == "several") != (kind == "several"):
        raise InputError(f'The teacher answers questions of the kind "{teacher.kind}", and not "{kind}".')
    if none and kind in ("score", "several"):
        raise InputError(f'A question of the kind "{kind}" has no "none of these". Drop --none.')
    if spec.acceptable and kind == "several":
        raise InputError('A question of the kind "several" has no acceptable answers. Drop --acceptable.')
    if spec.score_regression and kind != "score":
        raise InputError("--score-regression needs --kind score.")
    described = _read_choices(spec.choices, spec) if spec.choices else {}
    choices = list(map(cell_text, spec.levels)) or list(described) or answers.voted
    numbered = bool(described) and choices == list(described) and not any(map(str.isdecimal, described))
    if kind == "yes-no":
        choices = YES_NO
    elif teacher and teacher.closed and not choices:
        choices, numbered = teacher.choices, teacher.answers.numbered
    for name in (name for name in answers.voted if name not in choices and name != none):
        raise InputError(f'--votes has a column for "{name}", which is no choice. {suggest(name, choices)}')
    return Schema(
        spec.question or (teacher.question if teacher else spec.label),
        kind,
        dataclasses.replace(answers, numbered=numbered and none not in choices[:-1]),
        choices=[name for name in choices if name != none],
        descriptions=(teacher.descriptions if teacher else {}) | {n: d for n, d in described.items() if d},
        none=none,
    )


def _read_choices(path: Path, spec: TaskSpec) -> dict[str, str]:
    with open_table(path, ["choice", "description"], spec.encoding, lines_as="choice") as table:
        found = (table.find(name) for name in ("choice", spec.label, "name"))
        name = next((column for column in found if column is not None), None)
        name = table.require("choice", "Or list them in a .txt file.") if name is None else name
        description, described = table.find("description"), dict[str, str]()
        for row in (row for row in table.rows if row.cells[name]):
            if row.cells[name] in described or len(described) == MOST_CHOICES:
                cause = "is listed twice" if row.cells[name] in described else "is past the limit of 10,000"
                raise InputError(f'{table.place(row)}: the choice "{row.cells[name][:80]}" {cause}.')
            described[row.cells[name]] = "" if description is None else row.cells[description]
    if len(described) < 2:
        raise InputError(f"{path} lists {len(described)} choices, and a decision needs two.")
    return described


class ChoiceCounts:
    """Counts the choices and questions of the training rows."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._common, self._varied, self._answered = set[str](), set[str](), set[str]()
        self._offers, self._questions = Counter[str](), Counter[str]()
        self._descriptions = dict[str, str]()
        self._closed, self._rows = True, 0

    def add(self, table: Table, row: Row, example: Example) -> None:
        schema, names = self._schema, [*example.answers, *(example.taught or ())]
        fixed = schema.choices and (example.offered is None or not schema.takes_new_choices)
        for name in [*names, *(example.offered or ())] if fixed else ():
            if name not in schema.label_ids:
                whose = "that were listed" if example.taught is None else "of the teacher and the settings"
                counting = " Their numbers count from 0." * (schema.answers.numbered and name.isdecimal())
                raise InputError(
                    f'{table.place(row)}: "{name[:80]}" is not among the choices {whose}. '
                    f"{suggest(name, schema.label_ids)}{counting}"
                )
        if example.offered is None or not schema.takes_new_choices:
            self._common.update(names, example.offered or ())
        if len(self._answered) < 2:
            self._answered.update(names if names or schema.kind != "several" else [""])
        self._closed &= example.offered is None
        self._rows += 1
        self._questions[question_key(example.question)] += 1
        for name, description in (example.offered or {}).items():
            self._offers[name] += 1
            if description and self._descriptions.setdefault(name, description) != description:
                self._varied.add(name)  # such as the letters of a quiz, where only the description counts
        if len(self._common) > MOST_CHOICES:
            raise InputError(
                f"{table.name} has more choices than the limit of {MOST_CHOICES:,}. "
                f'Is "{schema.answers.label}" the column of answers?'
            )
        if len(self._offers) + len(self._questions) > _MOST_COUNTED:
            self._offers, self._questions = (
                Counter(dict(count.most_common(_MOST_COUNTED // 4)))
                for count in (self._offers, self._questions)
            )
            self._descriptions = {n: d for n, d in self._descriptions.items() if n in self._offers}

    def notes(self) -> list[str]:
        seen = self._common | self._offers.keys()
        if unused := [name for name in self._schema.choices if name not in seen]:
            return [f"No row has these choices, which the model learns never to give: {listing(unused)}"]
        return []

    def schema(self, source: str) -> Schema:
        schema = self._schema
        if len(self._answered) < 2 and not self._varied:
            raise InputError(f'{source}: every answer is "{"".join(self._answered)}". A decision needs two.')
        frequent = {name for name, count in self._offers.most_common(MOST_CHOICES) if count >= _LEAST_OFFERS}
        choices = schema.choices or sorted((self._common | (frequent - self._varied)) - {schema.none})
        levels = list[float]()
        if schema.kind == "score":
            choices, levels = _ordered(choices, bool(schema.choices), source)
        least = 2 if schema.text else 1  # with text, a rare question still reaches the encoder
        questions = [text for text, count in self._questions.most_common(MOST_CHOICES) if count >= least]
        descriptions = self._descriptions | schema.descriptions
        required = schema.rows_ask and "" not in self._questions
        recurring = sum(count for count in self._questions.values() if count >= _LEAST_ASKED)
        plain = schema.kind == "yes-no" and bool(schema.text) and schema.none is None and schema.folds
        apart = plain and required and recurring >= _NEARLY_ALL * self._rows
        return dataclasses.replace(
            schema,
            choices=choices,
            levels=levels,
            descriptions={name: descriptions[name] for name in choices if name in descriptions},
            questions=sorted(set(questions) - {"", "" if apart else question_key(schema.question)}),
            closed=self._closed,
            question_column="required" if required else schema.question_column,
            asks_apart=apart,
        )


def _ordered(choices: list[str], given: bool, source: str) -> tuple[list[str], list[float]]:
    """A score's choices and their values: the numbers that they spell, or else their ranks from 0."""
    values = {name: parse_number(name.replace(",", "."), "point") for name in choices}
    numbers = {name: value for name, value in values.items() if value is not None}
    if len(numbers) == len(choices):
        choices = choices if given else sorted(choices, key=numbers.__getitem__)
        return choices, [numbers[name] for name in choices]
    if not given:
        raise InputError(
            f"{source}: the levels {listing(choices)} have no order of their own. "
            "List them with --levels, from the lowest."
        )
    return choices, [float(rank) for rank in range(len(choices))]
