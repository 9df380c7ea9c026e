"""Which rows train and which are scored: none is scored that the model, or one before it, has trained on."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from stoker.errors import InputError
from stoker.kit.holdout import Keys, hold_out
from stoker.kit.lineage import Lineage
from stoker.recipes.decide.data.reading import Source
from stoker.recipes.decide.data.schema import CHOICES_COLUMN, QUESTION_COLUMN, Schema
from stoker.recipes.decide.data.splits import format1
from stoker.recipes.decide.data.splits.identity import GAP, keys_of, kind_of, row_kinds
from stoker.recipes.decide.data.splits.origin import Origin
from stoker.recipes.decide.data.splits.repeats import occurrence_keys, recurring
from stoker.recipes.decide.data.tasks import TaskSpec
from stoker.recipes.decide.evaluation.metrics import Bools, Ints

_MIN_ANSWERED = 20
_MIN_LEFT_OF_VAL = 20
_FEW_STATES = 20
_MAX_HELD_OUT = 5000
# Calibration holds several arrays of a logit for each validation row and choice.
_MAX_HELD_OUT_LOGITS = 5_000_000
_IF_REAL = "If equal rows are separate cases, and not copies, pass --repeats real."


@dataclass(frozen=True)
class Part:
    source: Source
    rows: Ints


class Split:
    """One task's training, validation and test rows."""

    def __init__(
        self,
        spec: TaskSpec,
        schema: Schema,
        source: Source,
        files: Mapping[str, Source],
        origin: Origin,
        teachers: Lineage,
    ) -> None:
        """`files` has those of --val and --test. `teachers` is what the teacher trained on."""
        assert schema.roles is not None
        self._spec, self._source, self._origin, self._teachers = spec, source, origin, teachers
        self._answers, self._group = source.arrays["answers"], schema.roles.group
        self._kind, self._group_kind = _kinds(schema, source, self._group)
        cells = source.cells.select(self._kind)
        self._states = keys_of(cells)
        self._recurs = np.full(len(self._states), schema.roles.repeats == "real")
        if schema.roles.repeats is None:
            self._recurs = recurring(cells, self._states, self._answers, source.arrays["simple"])
        self._own_keys, self._shared_keys = self._keys(self._states)[:2]
        self._training = np.ones(len(self._states), bool)
        self.scored, self.notes = dict[str, Part](), list[str]()
        if origin.format1:
            self._as_format1(files, bool(schema.text))
            return
        if self._recurs.any():
            self.notes.append(
                f"{len(np.unique(self._states[self._recurs])):,} states really recur, so every split may "
                "have them. If their rows are copies, pass --repeats copies"
            )
        for name in (name for name in ("test", "val") if name in files):
            self._add_file(name, files[name])
        if "val" not in self.scored:
            self._hold_out(min(_MAX_HELD_OUT, _MAX_HELD_OUT_LOGITS // max(1, len(schema.choices))))

    @property
    def parts(self) -> dict[str, Part]:
        return {"train": Part(self._source, np.flatnonzero(self._training)), **self.scored}

    @property
    def trained(self) -> dict[str, Keys]:
        """The keys of the training rows, by kind."""
        groups = (
            {self._group_kind: self._group_keys(self._group_kind)[self._training]} if self._group_kind else {}
        )
        return {self._kind: self._own_keys[self._training], **groups}

    def records(self, name: str) -> Keys:
        """For each row of a split, a key that only its copies share."""
        part = self.parts[name]
        if part.source is self._source:
            return self._shared_keys[part.rows]
        keys = part.source.cells.of(self._kind)
        return np.where(self._really_recur(keys), np.arange(len(keys)), keys)[part.rows]

    def keep_out_of(self, other: "Split") -> None:
        """Leave the rows that this task scores out of another's training, as the two share weights."""
        if not other._source.cells.has(self._kind):
            return
        theirs, parts = other._source.cells.of(self._kind), self.scored.values()
        scored = np.concatenate([p.source.cells.of(self._kind)[p.rows] for p in parts])
        copies = other._training & ~other._recurs & np.isin(theirs, scored[~self._really_recur(scored)])
        copies &= ~other._would_remove_a_label(copies)
        if copies.any():
            other._training &= ~copies
            other.notes.append(
                f"{copies.sum():,} rows were left out of training, as another task scores them"
            )

    def _keys(self, states: Keys) -> tuple[Keys, Keys, Bools]:
        """As `occurrence_keys`, with the state's own key for the rows that do not recur."""
        own, shared, first, rows = states.copy(), states.copy(), np.ones(len(states), bool), self._recurs
        if rows.any():
            own[rows], shared[rows], first[rows] = occurrence_keys(states[rows], self._answers[rows])
        return own, shared, first

    def _really_recur(self, states: Keys) -> Bools:
        return np.isin(states, self._states[self._recurs]) | self._recurs.all()

    def _group_keys(self, kind: str) -> Keys:
        """A row without a group is one of its own."""
        cells = self._source.cells.select(kind)
        return np.where((cells == GAP).all(axis=1), self._shared_keys, keys_of(cells))

    def _would_remove_a_label(self, leaving: Bools) -> Bools:
        return leaving & ~np.isin(self._answers, self._answers[self._training & ~leaving])

    def _add_file(self, name: str, file: Source) -> None:
        states = file.cells.of(self._kind)
        copyable, kept = ~self._really_recur(states), np.ones(len(states), bool)

        def leave_out(rows: Bools, cause: str) -> None:
            if (rows := rows & kept & copyable).any():
                kept[rows] = False
                self.notes.append(f"{file.name}: {rows.sum():,} rows {cause}, and are not scored")

        for lineage, whose in (
            (self._origin.lineage, "the model of --init"),
            (self._teachers, "the teacher"),
        ):
            if keys := file.cells.row_keys(row_kinds(lineage)):
                leave_out(lineage.trained_on(keys), f"were trained on by {whose}")
            if not kept.any():
                raise InputError(f"{file.name}: {whose} trained on all these rows. Give --{name} new ones.")
        if test := self.scored.get("test"):
            tested = test.source.cells.of(self._kind)[test.rows]
            leave_out(np.isin(states, tested), "are test rows too")
        # Copies leave training, unless that would take most of its rows, or all of an answer's.
        copies = self._training & np.isin(self._states, states[kept & copyable])
        staying = copies if copies.sum() > self._training.sum() / 2 else self._would_remove_a_label(copies)
        leave_out(np.isin(states, self._states[staying]), "are copies of rows that training cannot spare")
        if name == "val" and kept.sum() < min(_MIN_LEFT_OF_VAL, len(kept) / 2):
            self.notes.append(f"{file.name} has too few rows left, so training rows are held out instead")
            return
        if not kept.any():
            raise InputError(
                f"{file.name}: every row is also in {self._source.name}. Give --test other rows. {_IF_REAL}"
            )
        if (copies := self._training & np.isin(self._states, states[kept & copyable])).any():
            self._training &= ~copies
            self.notes.append(f"{copies.sum():,} copies of rows of {file.name} were left out of training")
        self.scored[name] = Part(file, np.flatnonzero(kept))

    def _hold_out(self, max_rows: int) -> None:
        answered, held = self._source.arrays["answered"], np.zeros(len(self._states), bool)
        keys = self._group_keys(self._group_kind) if self._group_kind else self._shared_keys
        pool = self._training & answered if answered.sum() >= _MIN_ANSWERED else self._training
        unseen = self._unseen(self._origin.lineage, presumed=self._origin.new_data)
        untaught = self._unseen(self._teachers, presumed=True) | ~answered
        if untaught[pool].sum() < min(max_rows, max(1, round(0.05 * pool.sum()))):
            raise InputError(
                f"The teacher trained on nearly all answered rows of {self._source.name}, which leaves too "
                "few to validate on. Pass --val with rows that it never saw."
            )
        held[pool] = hold_out(
            keys[pool], max_rows=max_rows, unseen=(unseen & untaught)[pool], classes=self._answers[pool]
        )
        if not held.any():
            units, advice = ("groups", "") if self._group else ("distinct rows", f" {_IF_REAL}")
            raise InputError(
                f"{self._source.name} has too few {units} to hold any out. Add rows, or pass --val.{advice}"
            )
        # Rows that only the teacher answers, and copies in other groups.
        copies = np.isin(keys, keys[held]) | np.isin(self._shared_keys, self._shared_keys[held])
        copies &= self._training & ~held
        staying = self._would_remove_a_label(copies | held) & copies
        held &= ~np.isin(self._shared_keys, self._shared_keys[staying])
        self._training &= ~held & ~(copies & ~staying)
        if left_out := int((copies & ~staying).sum()):
            self.notes.append(f"{left_out:,} rows that go with validation rows were left out of training")
        self.scored["val"] = Part(self._source, np.flatnonzero(held))

    def _unseen(self, lineage: Lineage, presumed: bool) -> Bools:
        """The rows known not to have been trained on; with `presumed`, all not known to have been."""
        seen, keys = np.zeros(len(self._states), bool), self._source.cells.row_keys(lineage.kinds)
        for kind in keys.keys() & row_kinds(lineage):
            own, _, first = self._keys(keys[kind])
            # The earlier run may have judged the repeats otherwise.
            seen |= lineage.trained_on({kind: keys[kind]}) & first
            seen |= lineage.trained_on({kind: occurrence_keys(keys[kind], self._answers)[0]})
            keys[kind] = own
        if not keys:
            return ~seen & (presumed or not lineage.generations)
        return ~seen & (~lineage.trained_on(keys) if presumed else lineage.unseen(keys))

    def _as_format1(self, files: Mapping[str, Source], has_text: bool) -> None:
        self.scored = {name: Part(file, np.arange(len(file))) for name, file in files.items()}
        if "val" not in files:
            own = format1.own_splits(self._source.arrays, has_text, self._spec.group is not None)
            self._training = np.isin(np.arange(len(self._states)), own["train"])
            self.scored["val"] = Part(self._source, own["val"])


def _kinds(schema: Schema, source: Source, group: str | None) -> tuple[str, str | None]:
    """The kind of key of a row, and that of the groups which validation takes whole, if there are any."""
    states = kind_of("groups", schema.columns)
    few = len(np.unique(source.cells.of(states))) <= _FEW_STATES
    # Among few states, it is a row's own question and choices that make it what it is.
    asked = [QUESTION_COLUMN] * schema.rows_ask + [CHOICES_COLUMN] * (few and not schema.closed)
    groups = kind_of("groups", [group]) if group else states if asked and not few else None
    return kind_of("rows", [*schema.columns, *asked]), groups
