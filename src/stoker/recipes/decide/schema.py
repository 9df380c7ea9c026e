"""What a model reads and answers, and the reading of a table's rows by it."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from stoker.errors import InputError
from stoker.inputs.numbers import Decimal, NumberReader
from stoker.inputs.tables import Row, Table, cell_text

CHOICES_COLUMN = "choices"
MOST_CHOICES = 10_000
_ROWS_THAT_SETTLE_THE_DECIMAL_MARK = 5000


@dataclass(frozen=True)
class Schema:
    label: str
    question: str
    text: list[str]
    numeric: list[str]
    categorical: list[str]
    choices: list[str] = field(default_factory=list)
    """Those seen in training, sorted."""
    knots: list[list[float]] = field(default_factory=list)
    """For each numeric column, the rising values between which the model interpolates."""
    categories: list[list[str]] = field(default_factory=list)
    """For each categorical column, the values with a vector of their own."""
    decimal: Decimal | None = None
    """The mark of the training file, if it showed one."""

    @property
    def columns(self) -> list[str]:
        return [*self.text, *self.numeric, *self.categorical]

    @property
    def has_record(self) -> bool:
        return bool(self.numeric or self.categorical)


@dataclass(frozen=True, slots=True)
class Example:
    text: str
    numbers: list[float | None]
    categories: list[str]
    offered: list[str] | None
    """The row's own choices, sorted; None for all of the model's."""
    label: str | None

    @property
    def is_blank(self) -> bool:
        return not self.text and not any(self.categories) and all(n is None for n in self.numbers)


def read_examples(
    table: Table, rows: Iterable[Row], schema: Schema, decimal: Decimal | None, labelled: bool
) -> Iterator[Example]:
    """With `labelled`, rows without an answer are counted in the table's oddities and left out."""
    advice = "The model was trained with it."
    text, numeric, categorical = (
        [table.require(name, advice) for name in names]
        for names in (schema.text, schema.numeric, schema.categorical)
    )
    label = table.require(schema.label, "It holds the answers.") if labelled else None
    offers = (
        None
        if CHOICES_COLUMN in map(str.lower, [*schema.columns, schema.label])
        else table.find(CHOICES_COLUMN)
    )
    rest = iter(rows)
    first = list(itertools.islice(rest, _ROWS_THAT_SETTLE_THE_DECIMAL_MARK))
    numbers = NumberReader(table, numeric, first, decimal, schema.decimal)
    known = _respellings(schema.choices)
    for row in itertools.chain(first, rest):
        answer = None if label is None else known(row.cells[label])
        if answer == "":
            table.oddities["have no answer, and were left out"] += 1
            continue
        offered = None if offers is None else _offered(table, row, row.cells[offers])
        offered = offered and sorted(set(map(known, offered)))
        if offered is not None and answer is not None and answer not in offered:
            raise InputError(
                f'{table.place(row)}: the answer "{answer}" is not among the row\'s choices. Add it.'
            )
        named = [(name, row.cells[column]) for name, column in zip(schema.text, text, strict=True)]
        values = [numbers.read(row, column) for column in numeric]
        yield Example(
            text="\n".join(cell if len(text) == 1 else f"{name}: {cell}" for name, cell in named if cell),
            numbers=[value if value == value else None for value in values],
            categories=[" ".join(row.cells[column].casefold().split()) for column in categorical],
            offered=offered,
            label=answer,
        )


def _respellings(choices: list[str]) -> Callable[[str], str]:
    """To the choice that another program spelt otherwise: True for true, 1.0 for 1."""

    def plain(name: str) -> str:
        return name.lower() if name.lower() in ("true", "false") else re.sub(r"^(-?\d+)\.0+$", r"\1", name)

    exact, by_plain = set(choices), {plain(name): name for name in choices}
    return lambda name: name if name in exact else by_plain.get(plain(name), name)


def _offered(table: Table, row: Row, cell: str) -> list[str] | None:
    if not cell:
        return None
    try:
        items = json.loads(cell) if cell.startswith("[") else cell.split("|")
    except (ValueError, RecursionError):
        items = []
    choices = sorted({cell_text(item) for item in items} - {""})
    if not 0 < len(choices) <= MOST_CHOICES:
        raise InputError(
            f"{table.place(row)}: a row offers 1 to {MOST_CHOICES:,} choices, written as a|b or "
            'as ["a", "b"].'
        )
    return choices
