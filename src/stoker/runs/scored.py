"""scored.jsonl: the held-out rows behind a run's final scores, by which two runs are compared."""

import itertools
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stoker.runs.files import Damaged, digest_of, replacing, to_json

_MOST_ROWS, _MOST_CHARACTERS = 100_000, 300


@dataclass(frozen=True)
class ScoredRow:
    key: str
    """A digest of the input and the true answer. Rows of two runs with one key are the same row."""
    place: str
    input: str
    answer: str
    prediction: str
    sums: dict[str, tuple[float, float]]
    """By metric, what the row adds to its numerator and to its denominator. The first metric is the main."""
    line: dict[str, Any] = field(default_factory=dict)
    """For `evaluate --out`. It is not stored."""
    content: str = ""
    """Once stored: a digest of the whole input and answer, which are cut short there."""


def write_scored(path: Path, rows: Iterable[ScoredRow]) -> None:
    def short(value: object) -> object:
        is_long = isinstance(value, str) and len(value) > _MOST_CHARACTERS
        return f"{str(value)[: _MOST_CHARACTERS - 1]}…" if is_long else value

    with replacing(path) as partial:
        partial.touch(0o600)  # the rows may be from a file that only its owner can read
        with partial.open("w", encoding="utf-8") as file:
            for row in itertools.islice(rows, _MOST_ROWS):
                stored = {name: short(value) for name, value in vars(row).items() if name != "line"}
                print(to_json(stored | {"content": digest_of([row.input, row.answer])}), file=file)


def read_scored(path: Path) -> list[ScoredRow]:
    """Empty if the run has none, or they are another user's."""
    if not os.access(path, os.R_OK):
        return []
    try:
        with path.open(encoding="utf-8") as file:
            return [ScoredRow(**json.loads(line)) for line in file]
    except (ValueError, TypeError) as error:
        raise Damaged(f"{path} cannot be read ({error}). Delete it to compare without the rows.") from None
