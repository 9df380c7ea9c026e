"""Which texts are for training, validation and test. None is scored that this model or an ancestor saw."""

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
) -> dict[str, Mask]:
    """By split, the texts of its file. A "val" that has no path is chosen from the training file."""

    def choose_val(among: Mask) -> Mask:
        return _held_out(keys["train"], has_spans["train"], among, ancestors, paths["train"])

    return choose_rows(keys, has_spans, choose_val, ancestors, say, "text")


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
