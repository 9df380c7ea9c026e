"""The demo's data: the handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI)."""

import csv
import io
import os
from pathlib import Path
from typing import Any

import numpy as np

ABOUT = "reading 1,797 handwritten digits of 8 by 8 pixels, which ship with scikit-learn"
_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_TEST_ROWS = 450


def write_demo(folder: Path) -> tuple[Path, dict[str, Any], Path]:
    """Write the demo's files, and return its training data, its settings and a file to try."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    for name, rows in (("train", order[_TEST_ROWS:]), ("test", order[:_TEST_ROWS])):
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow([*digits.feature_names, "digit"])
        writer.writerows([*digits.data[row].astype(int), _NAMES[digits.target[row]]] for row in rows)
        partial = folder / f".{name}-{os.getpid()}"  # another demo may be reading the file
        partial.write_text(text.getvalue(), encoding="utf-8")
        partial.replace(folder / f"{name}.csv")
    return folder / "train.csv", {"label": "digit", "test": folder / "test.csv"}, folder / "test.csv"
