"""Which rows train, validate and test. None is scored that the model or an ancestor trained on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from stoker.errors import InputError, Say
from stoker.kit.holdout import MAX_ROWS, Keys, Mask, hold_out
from stoker.kit.lineage import Generation, Lineage, Trained

_LONG_NAMES = {"train": "training", "val": "validation", "test": "test"}


class FileRows(Protocol):
    """The rows of one file, with the recipe's rule for what is a copy."""

    def trained_on(self, lineage: Lineage) -> Mask: ...

    def unseen(self, lineage: Lineage) -> Mask: ...

    def repeating(self, other: Self, theirs: Mask, among: Mask) -> Mask:
        """Which of the rows `among` these are copies of the rows `theirs` of `other`."""


Rows = TypeVar("Rows", bound=FileRows)


def choose_rows(
    files: Mapping[str, Rows],
    labelled: Mapping[str, Mask],
    choose_val: Callable[[Mask], Mask],
    ancestors: Lineage,
    say: Say,
    unit: str,
    whose: str = "the model of --init",
) -> dict[str, Mask]:
    """By split, the rows of its file. Each split must keep some `labelled` ones.

    Without a file for "val", `choose_val` picks it among the remaining rows of the training file.
    `whose` names the `ancestors` in messages.
    """
    chosen = {name: np.ones_like(labelled[name]) for name in files}

    def leave_out(name: str, rows: Mask, cause: str, advice: str) -> None:
        if not (count := (rows & chosen[name]).sum()):
            return
        if not (usable := chosen[name] & labelled[name])[~rows].any():
            raise InputError(
                f"All {usable.sum():,} {'' if labelled[name].all() else 'labelled '}{name} {unit}s are "
                f"{cause}, so no {_LONG_NAMES[name]} {unit} is left to use. {advice}"
            )
        chosen[name] &= ~rows
        say(f"{count:,} {name} {unit}s are left out, as they are {cause}")

    def leave_out_copies(name: str, of: str) -> None:
        if name in files and of in chosen:
            copies = files[name].repeating(files.get(of, files["train"]), chosen[of], chosen[name])
            leave_out(name, copies, f"copies of {of} {unit}s", f"Pass --{of} with other {unit}s.")

    for name in (name for name in ("val", "test") if name in files):
        seen, cause = files[name].trained_on(ancestors), f"{unit}s that {whose} trained on"
        leave_out(name, seen, cause, f"Pass --{name} with {unit}s that it never saw.")
        if not (seen | files[name].unseen(ancestors)).all():
            say(
                f"{whose.capitalize()} has no full record of its {unit}s. "
                f"Scores hold if it trained on no {name} {unit}."
            )
    leave_out_copies("train", of="test")
    leave_out_copies("val", of="test")
    if "val" not in files:
        chosen["val"] = choose_val(chosen["train"])
        chosen["train"] &= ~chosen["val"]
    leave_out_copies("train", of="val")
    return chosen


@dataclass(frozen=True)
class _KeyedRows:
    """Rows that are copies if their keys are equal."""

    kind: str
    keys: Keys

    def trained_on(self, lineage: Lineage) -> Mask:
        return lineage.trained_on({self.kind: self.keys})

    def unseen(self, lineage: Lineage) -> Mask:
        return lineage.unseen({self.kind: self.keys})

    def repeating(self, other: Self, theirs: Mask, among: Mask) -> Mask:
        return np.isin(self.keys, other.keys[theirs])


@dataclass(frozen=True)
class Splits:
    rows: dict[str, Mask]
    """By split, the rows of its file. A held-out "val" has those of the training file."""
    trained: Generation
    """For `Launch.fit`."""

    def select(self, files: Mapping[str, Any]) -> dict[str, Any]:
        """Each split's rows, from an array for each file."""
        return {name: files.get(name, files["train"])[rows] for name, rows in self.rows.items()}


def split_by_keys(
    keys: Mapping[str, Keys],
    ancestors: Lineage,
    say: Say,
    *,
    kind: str = "row",
    unit: str = "row",
    max_held_out: int = MAX_ROWS,
) -> Splits:
    """From a key for each row of each file. `kind` names the keys in the lineage."""
    files = {name: _KeyedRows(kind, np.asarray(own, np.int64)) for name, own in keys.items()}
    train = files["train"]

    def choose_val(among: Mask) -> Mask:
        held = np.zeros_like(among)
        held[among] = hold_out(
            train.keys[among], max_rows=max_held_out, unseen=train.unseen(ancestors)[among]
        )
        if not held.any():
            raise InputError(
                f"The training data has too few {unit}s to hold any out. Add {unit}s, or pass --val."
            )
        return held

    every_row = {name: np.ones(len(own), bool) for name, own in keys.items()}
    rows = choose_rows(files, every_row, choose_val, ancestors, say, unit)
    return Splits(rows, {kind: Trained(train.keys[rows["train"]])})
