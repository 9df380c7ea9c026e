"""Reading a table's rows into examples. Training, evaluation and prediction all use this code."""

import itertools
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence

from stoker.errors import InputError, listing, suggest
from stoker.inputs.numbers import Decimal, NumberReader, is_missing
from stoker.inputs.tables import Row, Table
from stoker.recipes.decide.data.columns.answers import AnswerReader, Spelling, read_offers
from stoker.recipes.decide.data.columns.grids import read_grid
from stoker.recipes.decide.data.schema import CHOICES_COLUMN, QUESTION_COLUMN, Example, Schema
from stoker.recipes.decide.data.values import category_value, is_word, text_value

NO_ANSWER = "have no answer, and were left out"
HEADING = "have no input, and an answer that no other row has, and were left out"
_ROWS_THAT_SETTLE_THE_DECIMAL_MARK = 5000


def with_first(rows: Iterable[Row]) -> tuple[list[Row], Iterator[Row]]:
    """The first rows, to infer the number format from, and an iterator over all rows, those included."""
    rest = iter(rows)
    first = list(itertools.islice(rest, _ROWS_THAT_SETTLE_THE_DECIMAL_MARK))
    return first, itertools.chain(first, rest)


def wanted_columns(schema: Schema, labelled: bool) -> list[str]:
    return [*schema.columns, CHOICES_COLUMN, *(schema.answers.names if labelled else ())]


def shown_columns(schema: Schema, table: Table) -> list[str]:
    """Those that a person needs to see, to judge a row's answer."""
    asked = [QUESTION_COLUMN] if schema.rows_ask and table.find(QUESTION_COLUMN) is not None else []
    return [*schema.columns, *asked]


def is_heading(example: Example, answers: Container[str]) -> bool:
    """Such as "Section 2,,": a row of nothing but an answer, which is not among those of the real rows."""
    return example.is_blank and example.offered is None and any(a not in answers for a in example.answers)


def same_question(one: str, other: str) -> bool:
    return question_key(one) == question_key(other)


def question_key(question: str) -> str:
    return " ".join(question.casefold().rstrip("?").split())


def is_trained_question(question: str, schema: Schema) -> bool:
    """Whether it has an embedding from training. A row that asks nothing asks the task's."""
    usual = not question or (same_question(question, schema.question) and not schema.asks_apart)
    return usual or bool(schema.known_questions.index(question_key(question)))


class ExampleReader:
    def __init__(
        self,
        table: Table,
        first: Sequence[Row],
        schema: Schema,
        decimal: Decimal | None,
        labelled: bool,
        spell: Spelling | None = None,
    ) -> None:
        self._table, self._schema, self._spell = table, schema, spell or Spelling(schema)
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
        self._needed = set(schema.never_blank)
        self._worded = {table.require(name) for name in schema.worded}
        self.words = Counter[str]()
        """For each numeric column, how many words were read as missing values."""
        self.unfilled, self._filled_rows = list(schema.never_blank), 0
        """The columns of `never_blank` that have had no value here so far."""

    def read(self, row: Row) -> Example:
        table, schema = self._table, self._schema
        offered = None if self._offers is None else read_offers(table, row, self._offers, self._spell)
        answer, acceptable = (None, None) if self._answers is None else self._answers.read(row)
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
        texts = (text_value(row.cells[c]) if schema.folds else row.cells[c] for c in self._text)
        named = list(zip(schema.text, texts, strict=True))
        text = "\n".join(cell if len(named) == 1 else f"{name}: {cell}" for name, cell in named if cell)
        numbers = [self._number(row, column) for column in self._numeric]
        cells = (row.cells[column] for column in self._categorical)
        categories = [category_value(c) if schema.folds else " ".join(c.casefold().split()) for c in cells]
        values = dict(
            zip([*schema.numeric, *schema.categorical], [*numbers, *categories], strict=True), **dict(named)
        )
        example = Example(
            text=f"{question}\n{text}" if question and text else text,
            numbers=numbers,
            categories=categories,
            grid=read_grid(table, row, self._grid, schema.grid, self._numbers) if schema.grid else [],
            state="".join(row.cells[column] for column in self._state),
            question=question,
            offered=offered,
            answer=answer,
            acceptable=acceptable,
            lacks=[name for name, value in values.items() if value in ("", None) and name in self._needed],
        )
        if not example.is_blank:
            self._filled_rows += 1
            self.unfilled = [name for name in self.unfilled if values[name] in ("", None)]
            for name in example.lacks:
                table.oddities[f'have no "{name}", which training rows had, so the model abstains'] += 1
        return example

    def _number(self, row: Row, column: int) -> float | None:
        cell = row.cells[column]
        if column in self._worded and is_word(cell) and not is_missing(cell):
            name = self._table.columns[column]
            self.words[name] += 1
            self._table.oddities[f'have a word in the numeric column "{name}", which counts as a gap'] += 1
            return None
        value = self._numbers.read(row, column)
        return value if value == value else None

    def require_filled(self) -> None:
        """Call after the last row: refuses a column that was always blank, unless there is only one row."""
        if self.unfilled and self._filled_rows > 1:
            names = listing(f'"{name}"' for name in self.unfilled)
            raise InputError(
                f"{self._table.name}: column {names} is blank in every row, unlike in training. "
                f"Fill it in. If it is not known in time, train again with --ignore {names}."
            )

    def require_answerable(self, row: Row, example: Example) -> None:
        """Refuse what a trained model has no way to read."""
        schema, place = self._schema, self._table.place(row)
        if (new := example.new_choices(schema)) and not schema.takes_new_choices:
            cause = "this task's choices are fixed" if schema.text else "this task reads no text"
            raise InputError(
                f'{place}: the choice "{new[0]}" was not seen in training, and {cause}. '
                + suggest(new[0], schema.label_ids)
            )
        if example.offered is None and not schema.choices:
            raise InputError(f'{place}: this task has no choices of its own. Give the row its "choices".')
        if schema.question_column == "required" and not example.question:
            raise InputError(f'{place}: every training row had a "question". Give this one its own.')
        if not schema.text and not is_trained_question(example.question, schema):
            raise InputError(
                f'{place}: the question "{example.question[:80]}" was not seen in training, and this task '
                "reads no text. Fix it, or rename the column if it is no question."
            )
