"""Reading a table's rows by a task's schema. Training, scoring and prediction share every line."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from stoker.errors import InputError, suggest
from stoker.inputs.numbers import Decimal, NumberReader
from stoker.inputs.tables import Row, Table
from stoker.recipes.decide.answers import AnswerReader, Spelling, read_offers
from stoker.recipes.decide.grids import read_grid
from stoker.recipes.decide.schema import CHOICES_COLUMN, QUESTION_COLUMN, Example, Schema

NO_ANSWER = "have no answer, and were left out"
_ROWS_THAT_SETTLE_THE_DECIMAL_MARK = 5000


def with_first(rows: Iterable[Row]) -> tuple[list[Row], Iterator[Row]]:
    """Enough rows to settle how numbers are written, and then all rows, those included."""
    rest = iter(rows)
    first = list(itertools.islice(rest, _ROWS_THAT_SETTLE_THE_DECIMAL_MARK))
    return first, itertools.chain(first, rest)


def wanted_columns(schema: Schema, labelled: bool) -> list[str]:
    return [*schema.columns, CHOICES_COLUMN, *(schema.answers.names if labelled else ())]


def same_question(one: str, other: str) -> bool:
    return question_key(one) == question_key(other)


def question_key(question: str) -> str:
    return " ".join(question.casefold().rstrip("?").split())


class ExampleReader:
    def __init__(
        self, table: Table, first: Sequence[Row], schema: Schema, decimal: Decimal | None, labelled: bool
    ) -> None:
        self._table, self._schema, self._spell = table, schema, Spelling(schema)
        self._text, self._numeric, self._categorical, self._grid, self._state = (
            [table.require(name, "The model was trained with it.") for name in names]
            for names in (
                schema.text,
                schema.numeric,
                schema.categorical,
                schema.grid.columns if schema.grid else (),
                [schema.state] if schema.state else (),
            )
        )
        self._offers = table.find(CHOICES_COLUMN) if schema.reads_offers else None
        self._question = None if schema.question_column == "unread" else table.find(QUESTION_COLUMN)
        cells = self._grid if len(self._grid) > 1 else []
        self._numbers = NumberReader(table, self._numeric + cells, first, decimal, schema.decimal)
        self._answers = AnswerReader(table, first, schema, self._spell) if labelled else None

    def read(self, row: Row) -> Example:
        table, schema = self._table, self._schema
        answer, acceptable = (None, None) if self._answers is None else self._answers.read(row)
        offered = None if self._offers is None else read_offers(table, row, self._offers, self._spell)
        for name in [*(answer or ()), *(acceptable or ())] if offered is not None else ():
            if offered is not None and name not in offered and name != schema.none:
                way_out = "Add it" if schema.none is None else f'Add it, or answer "{schema.none}"'
                way_out = "Give the choice itself, and not its number" if name.isdecimal() else way_out
                raise InputError(
                    f'{table.place(row)}: the answer "{name}" is not among the row\'s choices. {way_out}. '
                    "If that column lists no choices, --ignore it."
                )
        question = "" if self._question is None else row.cells[self._question]
        if not schema.rows_ask and same_question(question, schema.question):
            question = ""
        named = [(name, row.cells[column]) for name, column in zip(schema.text, self._text, strict=True)]
        text = "\n".join(cell if len(named) == 1 else f"{name}: {cell}" for name, cell in named if cell)
        values = [self._numbers.read(row, column) for column in self._numeric]
        return Example(
            text=f"{question}\n{text}" if question and text else text,
            numbers=[value if value == value else None for value in values],
            categories=[" ".join(row.cells[column].casefold().split()) for column in self._categorical],
            grid=read_grid(table, row, self._grid, schema.grid, self._numbers) if schema.grid else [],
            state="".join(row.cells[column] for column in self._state),
            question=question,
            offered=offered,
            answer=answer,
            acceptable=acceptable,
        )

    def require_answerable(self, row: Row, example: Example) -> None:
        """Refuse what a trained model has no way to read."""
        schema, place = self._schema, self._table.place(row)
        if (new := example.new_choices(schema)) and not schema.takes_new_choices:
            cause = "this task's choices are fixed" if schema.text else "this task reads no text"
            raise InputError(
                f'{place}: the choice "{new[0]}" was not seen in training, and {cause}. '
                + suggest(new[0], schema.places)
            )
        if example.offered is None and not schema.choices:
            raise InputError(f'{place}: this task has no choices of its own. Give the row its "choices".')
        if schema.question_column == "required" and not example.question:
            raise InputError(f'{place}: every training row had a "question". Give this one its own.')
        known = [schema.question, *schema.questions]
        if (
            example.question
            and not schema.text
            and not any(same_question(example.question, q) for q in known)
        ):
            raise InputError(
                f'{place}: the question "{example.question[:80]}" was not seen in training, and this task '
                f"reads no text. {suggest(example.question, known)} Rename the column if it is no question."
            )


def answered_examples(table: Table, schema: Schema, decimal: Decimal | None) -> Iterator[Example]:
    """Rows without an answer are counted in the table's oddities, and left out."""
    first, rows = with_first(table.rows)
    for example in map(ExampleReader(table, first, schema, decimal, labelled=True).read, rows):
        if example.is_answered:
            yield example
        else:
            table.oddities[NO_ANSWER] += 1
