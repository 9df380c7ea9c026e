"""Which texts train, validate and test. None is scored that this model, an ancestor or a teacher saw."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from stoker.errors import InputError, Say
from stoker.kit.holdout import Mask, hold_out
from stoker.kit.lineage import Lineage
from stoker.kit.splits import choose_rows
from stoker.recipes.tag.data.keys import TextKeys

_MAX_HELD_OUT = 2000


def choose(
    keys: Mapping[str, TextKeys],
    has_spans: Mapping[str, Mask],
    paths: Mapping[str, Path],
    ancestors: Lineage,
    say: Say,
    teachers: Lineage | None = None,
) -> dict[str, Mask]:
    """By split, the texts of its file. A "val" that has no path is chosen from the training file."""
    whose = "the model of --init"
    if teachers is not None:
        whose = f"the teacher or {whose}" if ancestors.generations else "the teacher"
        ancestors = Lineage((*ancestors.generations, *teachers.generations))

    def choose_val(among: Mask) -> Mask:
        try:
            return _held_out(keys["train"], has_spans["train"], among, ancestors, paths["train"])
        except InputError:
            if teachers is None or keys["train"].unseen(teachers).all():
                raise
            raise InputError(
                f"The teacher may have trained on so many texts of {paths['train']} that too few are left to "
                "validate on. Pass --val with texts that it never saw."
            ) from None

    return choose_rows(keys, has_spans, choose_val, ancestors, say, "text", whose)


def _held_out(keys: TextKeys, has_spans: Mask, among: Mask, ancestors: Lineage, path: Path) -> Mask:
    """Hold out whole articles, such that both splits have spans."""
    article_has_spans = np.isin(keys.articles, keys.articles[has_spans & among])
    held, unseen = np.zeros(len(among), bool), keys.unseen(ancestors)
    for rows in (among, among & article_has_spans):  # where spans are rare, the first draw may have none
        held[rows] |= hold_out(
            keys.articles[rows],
            max_rows=_MAX_HELD_OUT,
            unseen=unseen[rows],
            classes=article_has_spans[rows].astype(np.int64),
        )
        if (held & has_spans).any():
            return held
    raise InputError(
        f"{path} has spans in one article only, so none can be held out. Add more, or pass --val."
    )
