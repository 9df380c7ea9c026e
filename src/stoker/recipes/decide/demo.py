"""The demo: one model for three tasks, on data that needs no download."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stoker.runs.files import write_text

_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")

TASKS = {
    "move": """\
generator = "stoker.recipes.decide.tictactoe:positions"
question = "Where should x play?"
""",
    "digit": """\
data = "digit-train.csv"
test = "digit-test.csv"
label = "digit"
grid = "8x8"
question = "Which digit is this?"
""",
    "wine": """\
data = "wine-train.csv"
test = "wine-test.csv"
label = "cultivar"
question = "Which cultivar is this wine from?"
""",
}
WEIGHTS = {"move": 6, "digit": 3, "wine": 1}
SETTINGS = {"steps": 2500, "batch_size": 64}
_TO_TRY = (
    '{"board": "x.o/.x./..o", "choices": ["top centre", "middle left", "middle right", "bottom left"]}\n'
)


def write_demo(folder: Path) -> tuple[Path, dict[str, Any], Path]:
    """Write the demo's files, and return its training data, its settings and a file to try."""
    from sklearn.datasets import load_digits, load_wine

    digits, wine = load_digits(), load_wine()
    tables = {
        "digit": ([*digits.feature_names, "digit"], _rows(digits.data.astype(int), digits.target, _DIGITS)),
        "wine": (
            [*wine.feature_names, "cultivar"],
            _rows(wine.data, wine.target, ("first", "second", "third")),
        ),
    }
    for name, (header, shuffled) in tables.items():
        rows = list(shuffled)
        for split, part in (("test", rows[: len(rows) // 4]), ("train", rows[len(rows) // 4 :])):
            text = io.StringIO()
            csv.writer(text, lineterminator="\n").writerows([header, *part])
            write_text(folder / f"{name}-{split}.csv", text.getvalue())
    return write_tasks(folder / "tasks.toml", TASKS), SETTINGS, write_text(folder / "board.jsonl", _TO_TRY)


def write_tasks(path: Path, names: Iterable[str]) -> Path:
    return write_text(
        path, "\n".join(f"[tasks.{name}]\n{TASKS[name]}weight = {WEIGHTS[name]}\n" for name in names)
    )


def _rows(values: Any, targets: Any, names: Sequence[str]) -> Iterator[list[Any]]:
    return ([*values[row], names[targets[row]]] for row in np.random.default_rng(0).permutation(len(targets)))
