"""What a task reads and answers, and one row as it was read."""

import functools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from stoker.inputs.cache import Arrays, Ragged
from stoker.inputs.grids import column_key
from stoker.inputs.numbers import Decimal
from stoker.recipes.decide.config import QuestionKind, Repeats
from stoker.recipes.decide.data.values import Vocabulary, hash_of

CHOICES_COLUMN = "choices"
QUESTION_COLUMN = "question"
MOST_CHOICES = 10_000

ColumnKind = Literal["text", "numeric", "categorical", "ignore"]
COLUMN_KINDS: tuple[ColumnKind, ...] = ("text", "numeric", "categorical", "ignore")


@dataclass(frozen=True)
class Roles:
    """The roles that a run gave its table's columns. A run started from it with --init inherits them."""

    named: dict[str, ColumnKind] = field(default_factory=dict)
    """The kinds that were set by a flag."""
    inferred: dict[str, ColumnKind] = field(default_factory=dict)
    group: str | None = None
    grid: str | None = None
    grid_cells: list[str] = field(default_factory=list)
    repeats: Repeats | None = None
    salt: str = ""
    read_all: bool = False
    """For a bare model of format 1: whether any column that is not listed was left out."""

    @functools.cached_property
    def kinds(self) -> dict[str, ColumnKind]:
        return {column_key(name): kind for name, kind in self.inferred.items()}


@dataclass(frozen=True)
class Grid:
    columns: list[str]
    """One that holds the whole grid, or one for each cell."""
    height: int
    width: int
    symbols: list[str] = field(default_factory=list)
    """What a cell can hold. Without any, it holds a number."""
    mean: float = 0.0
    deviation: float = 1.0


@dataclass(frozen=True)
class AnswerColumns:
    label: str
    votes: list[str] = field(default_factory=list)
    voted: list[str] = field(default_factory=list)
    """The choice of each column of votes."""
    acceptable: str | None = None
    separator: str = "|"
    """Between the items of a list in a cell."""
    numbered: bool = False
    """Whether an answer may be a choice's number, from 0."""

    @property
    def names(self) -> list[str]:
        return (self.votes or [self.label]) + ([self.acceptable] if self.acceptable else [])


@dataclass(frozen=True)
class Schema:
    question: str
    kind: QuestionKind
    answers: AnswerColumns
    text: list[str] = field(default_factory=list)
    numeric: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    grid: Grid | None = None
    state: str | None = None
    """The column that the user's own encoder reads."""
    question_column: Literal["required", "trained", "optional", "unread"] = "optional"
    """Whether all, some or none of the training rows had their own, or the column has another use."""
    reads_offers: bool = True
    """False if the column of choices has another use."""
    questions: list[str] = field(default_factory=list)
    """The rows' own questions that have a learned embedding."""
    choices: list[str] = field(default_factory=list)
    """The choices that have a learned embedding. A score's are in level order."""
    descriptions: dict[str, str] = field(default_factory=dict)
    none: str | None = None
    levels: list[float] = field(default_factory=list)
    """The value of each of a score's choices."""
    closed: bool = True
    """Whether every training row chose among all the choices."""
    knots: list[list[float]] = field(default_factory=list)
    """For each numeric column, the rising values between which the model interpolates."""
    categories: list[list[str]] = field(default_factory=list)
    """For each categorical column, its vocabulary."""
    decimal: Decimal | None = None
    """The mark of the training file, if it showed one."""
    worded: list[str] = field(default_factory=list)
    """The numeric columns in which a word counts as a missing value."""
    never_blank: list[str] = field(default_factory=list)
    """The columns that had no missing value in training."""
    folds: bool = False
    """Whether variant spellings of a value are normalised. Format 1 did not do so."""
    roles: Roles | None = None
    hashed: bool = False
    """Whether `categories` and `questions` hold hashes, as they do in a model folder."""
    asks_apart: bool = False
    """Whether each recurring yes-or-no question is an output of its own, and no part of the text."""

    @property
    def salt(self) -> str:
        return self.roles.salt if self.roles else ""

    @functools.cached_property
    def category_hashes(self) -> list[list[str]]:
        return [self._hashes(values) for values in self.categories]

    @functools.cached_property
    def question_hashes(self) -> list[str]:
        return self._hashes(self.questions)

    def _hashes(self, values: list[str]) -> list[str]:
        return values if self.hashed else [hash_of(value, self.salt) for value in values]

    @functools.cached_property
    def known_categories(self) -> list[Vocabulary]:
        return [Vocabulary(hashes, self.salt) for hashes in self.category_hashes]

    @functools.cached_property
    def known_questions(self) -> Vocabulary:
        return Vocabulary(self.question_hashes, self.salt)

    @property
    def columns(self) -> list[str]:
        others = (self.grid.columns if self.grid else []) + ([self.state] if self.state else [])
        return [*self.text, *self.numeric, *self.categorical, *others]

    @property
    def has_record(self) -> bool:
        return bool(self.numeric or self.categorical)

    @property
    def rows_ask(self) -> bool:
        return self.question_column in ("required", "trained")

    @property
    def joins_question(self) -> bool:
        """Whether the text encoder reads a row's question along with its text."""
        return self.rows_ask and not self.asks_apart

    @property
    def outputs(self) -> list[str]:
        """What has an embedding to compare the state with. Questions are in the order of their indices."""
        return [self.question, *self.question_hashes] if self.asks_apart else self.choices

    @property
    def choice_texts(self) -> list[str]:
        return [choice_text(name, self.descriptions.get(name, "")) for name in self.choices]

    @property
    def takes_new_choices(self) -> bool:
        return bool(self.text) and self.kind in ("one", "several")

    @functools.cached_property
    def label_ids(self) -> dict[str, int]:
        """Each choice's index in a row's logits, with "none of these" last. A row's new choices follow."""
        return {name: index for index, name in enumerate(self.choices + ([self.none] if self.none else []))}


@dataclass(frozen=True, slots=True)
class Example:
    text: str
    """With the row's own question before it."""
    numbers: list[float | None]
    categories: list[str]
    grid: list[float | str | None]
    state: str
    question: str
    """Empty if it is the task's."""
    offered: dict[str, str] | None
    """The row's own choices, sorted, with their descriptions. None for all of the task's."""
    answer: dict[str, float] | None = None
    """The soft label. None if the row has no answer, or only acceptable ones."""
    acceptable: list[str] | None = None
    taught: dict[str, float] | None = None
    """The teacher's probabilities."""
    lacks: list[str] = field(default_factory=list)
    """The columns of `never_blank` that are blank here."""

    @property
    def is_blank(self) -> bool:
        filled = self.text or any(self.categories) or self.grid or self.state
        return not filled and all(number is None for number in self.numbers)

    @property
    def is_simple(self) -> bool:
        """Whether a separate case could look the same: only whole numbers, and two words at most."""
        numbers = (value for value in (*self.numbers, *self.grid) if isinstance(value, float))
        return len(self.text.split(maxsplit=2)) <= 2 and all(value.is_integer() for value in numbers)

    @property
    def is_answered(self) -> bool:
        return self.answer is not None or self.acceptable is not None

    @property
    def answers(self) -> list[str]:
        """Every answer that counts as right, the likeliest first."""
        soft_label = self.answer or {}
        return [*sorted(soft_label, key=lambda name: -soft_label[name]), *(self.acceptable or ())]

    def new_choices(self, schema: Schema) -> list[str]:
        return [name for name in self.offered or () if name not in schema.label_ids]

    def state_text(self, schema: Schema) -> str:
        """The text as the model reads it."""
        whole = schema.joins_question or not self.question
        return self.text if whole else self.text[len(self.question) + 1 :]

    def texts(self, schema: Schema) -> list[str]:
        """All that the text encoder reads: the state, then each new choice."""
        described, new = self.offered or {}, self.new_choices(schema)
        return [self.state_text(schema), *(choice_text(name, described[name]) for name in new)]


def choice_text(name: str, description: str = "") -> str:
    """The text to embed: card_arrival and CardArrival become words, and a mere "B" or "2" is dropped."""
    words = re.sub(r"_+|(?<=[a-z])(?=[A-Z])", " ", name)
    if not description:
        return words
    return description if len(name) == 1 or name.isdecimal() else f"{words}: {description}"


def store(examples: Iterable[Example]) -> Ragged:
    # A split's fingerprint is of these bytes, so a field that format 1 lacked is left off if empty.
    fields = ([getattr(e, name) for name in Example.__slots__][: None if e.lacks else -1] for e in examples)
    return Ragged.of_texts(map(json.dumps, fields))


def stored_examples(
    arrays: Arrays, rows: Iterable[int] | None = None, name: str = "examples"
) -> Iterator[Example]:
    stored = Ragged.named(arrays, name)
    return (Example(*json.loads(stored.text(row))) for row in (range(len(stored)) if rows is None else rows))
