"""Which texts are for training, validation and test. None is scored that this model or an ancestor saw."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from stoker.errors import InputError, Say
from stoker.kit.holdout import Mask, hold_out
from stoker.kit.lineage import Lineage
from stoker.recipes.tag.data.keys import TextKeys

_MOST_HELD_OUT = 2000
_NAMES = {"train": "training", "val": "validation", "test": "test"}


def choose(
    keys: Mapping[str, TextKeys],
    has_spans: Mapping[str, Mask],
    paths: Mapping[str, Path],
    ancestors: Lineage,
    say: Say,
) -> dict[str, Mask]:
    """By split, the texts of its file. A "val" that has no path is chosen from the training file."""
    keys, has_spans = {"val": keys["train"], **keys}, {"val": has_spans["train"], **has_spans}
    chosen = {name: np.ones(len(keys[name].articles), bool) for name in paths}

    def leave_out(name: str, texts: Mask, cause: str, way_out: str) -> None:
        if count := int((texts & chosen[name]).sum()):
            chosen[name] &= ~texts
            path = paths.get(name, paths["train"])
            if not (chosen[name] & has_spans[name]).any():
                raise InputError(
                    f"{path}: no {_NAMES[name]} text with a span is left without {cause}. {way_out}"
                )
            say(f"{path}: {count:,} {cause} were left out of {_NAMES[name]}")

    def leave_out_copies(name: str, of: str) -> None:
        if name in chosen and of in chosen:
            copies = keys[name].repeating(keys[of], chosen[of], among=chosen[name])
            leave_out(name, copies, f"copies of {_NAMES[of]} texts", f"Pass --{of} with other texts.")

    for name in list(paths)[1:]:
        seen, cause = keys[name].trained_on(ancestors), "texts that the model of --init trained on"
        leave_out(name, seen, cause, f"Pass --{name} with texts that it never saw.")
        if not (seen | keys[name].unseen(ancestors)).all():
            say(f"The model of --init has no full record of its texts. Scores hold if no {name} text is one.")
    leave_out_copies("train", of="test")
    if "val" in paths:
        leave_out_copies("val", of="test")
    else:
        chosen["val"] = _held_out(
            keys["train"], has_spans["train"], chosen["train"], ancestors, paths["train"]
        )
        chosen["train"] &= ~chosen["val"]
    leave_out_copies("train", of="val")
    return chosen


def _held_out(keys: TextKeys, has_spans: Mask, among: Mask, ancestors: Lineage, path: Path) -> Mask:
    """Whole articles, of which some on each side have spans."""
    is_marked = np.isin(keys.articles, keys.articles[has_spans & among])
    held, unseen = np.zeros(len(among), bool), keys.unseen(ancestors)
    for rows in (among, among & is_marked):  # where spans are rare, the first may have none
        held[rows] |= hold_out(
            keys.articles[rows],
            most=_MOST_HELD_OUT,
            unseen=unseen[rows],
            classes=is_marked[rows].astype(np.int64),
        )
        if (held & has_spans).any():
            return held
    raise InputError(
        f"{path} has spans in one article only, so none can be held out. Add more, or pass --val."
    )
