"""Reading a row's answer: a label, a set of them, votes or probabilities."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from stoker.errors import InputError
from stoker.inputs.literals import structured
from stoker.inputs.names import folded
from stoker.inputs.numbers import NumberReader, is_missing, parse_number
from stoker.inputs.tables import Row, Table, cell_text
from stoker.recipes.decide.data.schema import MOST_CHOICES, Schema

YES_NO = ["no", "yes"]
_YES = set("yes y true t ja oui si sí sim wahr vrai".split())
_NO = set("no n false f nein non não nee falsch faux".split())

Answer = tuple[dict[str, float] | None, list[str] | None]
"""The soft label (answer: probability), and the acceptable answers."""


def items_of(cell: str, separator: str) -> list[str]:
    items = structured(cell)
    return [text for item in (cell.split(separator) if items is None else items) if (text := cell_text(item))]


def separator_of(cells: Sequence[str]) -> str:
    plain = [cell for cell in cells if not cell.startswith(("[", "{"))]
    return next((mark for mark in "|;," if any(mark in cell for cell in plain)), "|")


class Spelling:
    """Maps a variant spelling to its choice: Yes to yes, 1.0 to 1, 3 to the fourth choice."""

    def __init__(self, schema: Schema, usual: dict[str, str] | None = None, exact: bool = False) -> None:
        """In training, `usual` maps folded forms to spellings, and new answers are added to it.

        With `exact`, case counts, as it did for a run of format 1.
        """
        self._exact, self._kind, self._none = schema.label_ids, schema.kind, (schema.none or "").casefold()
        self._usual, self._folds = usual, not exact
        self._others = {self._plain(name): name for name in schema.label_ids}
        if schema.answers.numbered:
            self._others |= {str(number): name for number, name in enumerate(schema.choices)}
        self._offered = dict[str, str]()

    def _plain(self, name: str) -> str:
        if name.casefold() == self._none:
            return self._none
        if self._kind == "yes-no" and name.lower() in _YES | _NO:
            return YES_NO[name.lower() in _YES]
        return folded(name) if self._folds or name.lower() in ("true", "false") else without_point_zero(name)

    def of_offers(self, names: Sequence[str]) -> list[str]:
        """Normalise a row's choices, and spell its answer to match. Names differing in case stay apart."""
        self._offered = {}
        spelt = [self(name, learn=False) for name in names]
        spelt = list(names) if self._folds and len(set(spelt)) < len(set(names)) else spelt
        if self._folds:
            self._offered = dict(zip([*map(folded, names), *names], spelt * 2, strict=True))
        return spelt

    def __call__(self, name: str, learn: bool = True) -> str:
        if self._offered and (offered := self._offered.get(name, self._offered.get(folded(name)))):
            return offered
        if name in self._exact:
            return name
        if (plain := self._plain(name)) in self._others:
            return self._others[plain]
        if self._usual is not None:
            spell = self._usual.setdefault if learn else self._usual.get
            return spell(plain, without_point_zero(name))
        return plain if self._kind == "score" else name


def without_point_zero(name: str) -> str:
    return re.sub(r"^(-?\d+)\.0+$", r"\1", name)


def usual_spellings(cells: Iterable[str], schema: Schema) -> dict[str, str]:
    """The commonest spelling of each answer, by its folded form."""
    counts = Counter[str]()
    for cell, count in Counter(cells).items():
        listed = schema.kind == "several" or structured(cell) is not None
        for name in items_of(cell, schema.answers.separator) if listed else [cell]:
            counts[without_point_zero(name)] += count
    return {folded(name): name for name in sorted(counts, key=lambda name: (counts[name], name))}


def read_offers(table: Table, row: Row, column: int, spell: Spelling) -> dict[str, str] | None:
    """The row's own choices, sorted, with their descriptions."""
    if not (cell := row.cells[column]):
        spell.of_offers([])
        return None
    items, pairs = structured(cell), list[tuple[Any, Any]]()
    if isinstance(items, dict):
        pairs = list(items.items())
    elif items and all(isinstance(item, dict) for item in items):
        pairs = [(item.get("choice", item.get("name")), item.get("description")) for item in items]
    elif (listed := items_of(cell, "|")) != [cell] or not cell.startswith(("[", "{")):
        pairs = [(item, None) for item in listed]
    names = spell.of_offers([cell_text(name) for name, _ in pairs])
    offers = {name: cell_text(description) for name, (_, description) in zip(names, pairs, strict=True)}
    nested = any(isinstance(description, list | dict) for _, description in pairs)
    if not 0 < len(offers) <= MOST_CHOICES or "" in offers or nested:
        raise InputError(
            f"{table.place(row)}: a row offers 1 to {MOST_CHOICES:,} choices, written as a|b, as "
            '["a", "b"] or as {"a": "its description"}.'
        )
    return dict(sorted(offers.items()))


class AnswerReader:
    def __init__(self, table: Table, first: Sequence[Row], schema: Schema, spell: Spelling) -> None:
        columns, advice = schema.answers, "It holds the answers."
        self._table, self._schema, self._spell = table, schema, spell
        # A file to score may give plain labels where training had votes, or one kind of column of two.
        has_label = table.find(columns.label) is not None
        voted = bool(columns.votes) and (table.find(columns.votes[0]) is not None or not has_label)
        self._votes = [table.require(name, advice) for name in columns.votes] if voted else []
        self._acceptable = table.find(columns.acceptable) if columns.acceptable else None
        optional = voted or (self._acceptable is not None and not has_label)
        self._label = None if optional else table.require(columns.label, advice)
        # Where "none applies" is written as [], an empty cell is no answer at all.
        self._lists_nothing = self._label is not None and any(row.cells[self._label] == "[]" for row in first)
        self._numbers = NumberReader(table, self._votes, first, None, schema.decimal)

    def read(self, row: Row) -> Answer:
        soft_label, acceptable = (None, None) if self._label is None else self._from_label(row, self._label)
        if self._votes:
            votes = [self._numbers.read(row, column) for column in self._votes]
            given = {name: n for name, n in zip(self._schema.answers.voted, votes, strict=True) if n == n}
            soft_label = self._soft_label(row, given) if given else None
        if self._acceptable is not None and (listed := self._names(row.cells[self._acceptable])):
            acceptable = sorted({*listed, *(acceptable or ())})
        return soft_label, acceptable

    def _names(self, cell: str) -> list[str]:
        return sorted(set(map(self._spell, items_of(cell, self._schema.answers.separator))))

    def _from_label(self, row: Row, column: int) -> Answer:
        cell, kind = row.cells[column], self._schema.kind
        if isinstance(given := structured(cell), dict):
            return self._soft_label(row, {self._spell(cell_text(name)): n for name, n in given.items()}), None
        if kind == "several":
            return (None if self._lists_nothing and not cell else dict.fromkeys(self._names(cell), 1.0)), None
        if given is not None:
            names = self._names(cell)
            return ({names[0]: 1.0}, None) if len(names) == 1 else (None, names or None)
        if not cell or (
            kind in ("yes-no", "score") and is_missing(cell) and cell not in self._schema.label_ids
        ):
            return None, None
        if kind != "yes-no" or self._spell(cell) in self._schema.label_ids:
            return {self._spell(cell): 1.0}, None
        probability = parse_number(cell.replace(",", "."), "point")
        if probability is None or not 0 <= probability <= 1:
            raise InputError(
                f'{self._table.place(row)}: "{cell[:40]}" is neither yes, no nor a probability of yes. '
                "Fix it, or drop --kind yes-no."
            )
        return self._soft_label(row, {"no": 1 - probability, "yes": probability}), None

    def _soft_label(self, row: Row, counts: dict[str, Any]) -> dict[str, float] | None:
        most = 1 if self._schema.kind == "several" else math.inf
        for name, count in counts.items():
            if count is not None and not (isinstance(count, int | float) and 0 <= count <= min(most, 1e300)):
                wanted = (
                    "a probability from 0 to 1" if most == 1 else "a count or a probability, of at least 0"
                )
                raise InputError(f'{self._table.place(row)}: "{name}" has {count!r:.40}, and needs {wanted}.')
        total = 1 if most == 1 else sum(count or 0 for count in counts.values())
        return {name: count / total for name, count in sorted(counts.items()) if count} if total else None
