"""A run that began in format 1 goes on with the same rows, in files that are read otherwise today."""

import json

import numpy as np
import openpyxl
import pandas as pd
import pytest

from stoker.recipes.decide.config import Config
from stoker.recipes.decide.data.prepare import prepare_all
from stoker.recipes.decide.data.splits.origin import Origin
from stoker.recipes.decide.data.tasks import read_tasks

HEADER = ["label", "size", "town"]
ROWS = [["ab"[n // 20], n * n % 37 / 10, ["Zürich", "São Paulo", "Oslo"][n % 3]] for n in range(40)]


def write_text(path, rows, encoding="utf-8"):
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows), encoding=encoding)


def write_workbook(path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Data")
    for row in [["A title"], HEADER, *ROWS, ["Total", "=SUM(B3:B42)"]]:
        sheet.append(row)
    sheet.merge_cells("A3:A9")
    book.save(path)


def write_nested(path):
    rows = ({"label": a, "case": {"size": b, "place": {"town": c}}} for a, b, c in ROWS)
    path.write_text("\n".join(map(json.dumps, rows)))


WRITERS = {
    "windows.csv": lambda path: write_text(path, [HEADER, *ROWS], "cp1252"),
    "errors.csv": lambda path: write_text(
        path, [HEADER, *ROWS, ["#N/A", 1, "Oslo"], ["a", "#REF!", "#N/A"], ["b", 2, "\\N"]]
    ),
    "totals.csv": lambda path: write_text(
        path, [HEADER, ["Part 1", "", ""], *ROWS, HEADER, ["Total", 71, ""]]
    ),
    "unnamed.csv": lambda path: write_text(path, [["label", "", "town"], *ROWS]),
    "single.parquet": lambda path: (
        pd.DataFrame(ROWS, columns=HEADER).astype({"size": np.float32}).to_parquet(path)
    ),
    "merged.xlsx": write_workbook,
    "nested.jsonl": write_nested,
}
# What a run of format 1 on each file recorded for its training rows.
RECORDED = {
    "errors.csv": "39 rows, 239589fe340cf8a6",
    "merged.xlsx": "32 rows, ffa2e50729aca99d",
    "nested.jsonl": "36 rows, 4e62dee67f02c6ee",
    "single.parquet": "36 rows, 3a474f0c2a137f93",
    "totals.csv": "38 rows, f32179abfea7860e",
    "unnamed.csv": "36 rows, 22676c58cb2a1d9f",
    "windows.csv": "36 rows, 06b50137d8248acc",
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_rows_have_the_fingerprint_that_the_run_recorded(tmp_path, name):
    WRITERS[name](tmp_path / name)
    specs = read_tasks(tmp_path / name, Config())
    data = prepare_all(specs, {"main": None}, {"main": Origin(format1=True)})["main"]
    assert data.fingerprints["train"] == RECORDED[name]
