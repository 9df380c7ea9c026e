"""Whether validation rows also occur in training."""

import numbers
import os
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from stoker.engine.data.fingerprints import row_digest
from stoker.engine.data.permutation import permute
from stoker.engine.data.seeds import seed_all
from stoker.engine.data.shards.source import Shards
from stoker.engine.task import Rows, Task
from stoker.errors import listing
from stoker.explain.findings import Finding

_READING_SECONDS = 20
_MOST_ROWS = 1 << 21


def leakage(task: Task) -> Finding:
    if task.val is None:
        return Finding("leakage", None, "The task has no validation rows.")
    held, trained = _digests(task.val), _digests(task.rows)
    distinct = [len({digests[kind] for digests in trained.values()}) for kind in (0, 1)]
    if distinct[0] == 1 < len(trained):
        return Finding("leakage", None, "The rows are drawn at random, or hold nothing that can be compared.")
    kind = int(distinct[1] >= 0.9 * distinct[0])  # by their inputs, if those tell the rows apart
    twins = {digests[kind]: index for index, digests in trained.items()}
    leaked = [
        f"{at} is training row {twins[own[kind]]}" for at, own in sorted(held.items()) if own[kind] in twins
    ]
    whole = (len(held), len(trained)) == (len(task.val), len(task.rows))
    compared = "" if whole else f" Time allowed comparing {len(held):,} with {len(trained):,} training rows."
    if not leaked:
        return Finding(
            "leakage", True, f"None of {len(held):,} validation rows occurs in training.{compared}"
        )
    return Finding(
        "leakage",
        False,
        f"{len(leaked):,} of {len(held):,} validation rows occur in training: row {listing(leaked, 3)}. "
        f"Remove copies before splitting.{compared}",
    )


def _digests(rows: Rows) -> dict[int, tuple[str, str]]:
    """Of each whole row, and of it without its single numbers, as a copy may have another id or label."""
    found, deadline = {}, time.monotonic() + _READING_SECONDS
    first = np.arange(min(len(rows), _MOST_ROWS))
    for index in (first if isinstance(rows, Shards) else permute(first, len(rows), seed=0)).tolist():
        seed_all(0)  # so that copies get the same random transforms
        parts = _parts(rows[index])
        large = [
            part for part in parts if not isinstance(part, numbers.Number) and getattr(part, "shape", 1) != ()
        ]
        found[index] = row_digest(parts), row_digest(large)
        if time.monotonic() > deadline:
            break
    return found


def _parts(row: Any) -> list[Any]:
    parts = [row[key] for key in sorted(row, key=str)] if isinstance(row, Mapping) else row
    parts = parts if isinstance(parts, list | tuple) else [row]
    return [os.fspath(part) if isinstance(part, os.PathLike) else part for part in parts]
