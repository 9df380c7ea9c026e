"""The public datasets, split as the benchmark uses them."""

import csv
import gzip
import json
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np

Rows = list[dict[str, str]]
SHOTS = 10


def find(data: Path, pattern: str) -> Path:
    return next(data.rglob(pattern), None) or sys.exit(f"There is no {pattern} under {data}.")


def read(source: Path) -> Rows:
    with (gzip.open if source.suffix == ".gz" else open)(source, "rt", newline="", encoding="utf-8") as file:
        return list(map(json.loads, file) if source.suffix == ".jsonl" else csv.DictReader(file))


def write(folder: Path, splits: Mapping[str, Rows]) -> list[object]:
    """Returns the arguments that name the files."""
    arguments: list[object] = []
    for name, rows in splits.items():
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        arguments += [f"--{name}"] * (name != "train") + [folder / f"{name}.csv"]
    return arguments


def tenth_held_out(data: Path, name: str) -> dict[str, Rows]:
    """Validation is the first tenth of a seeded permutation."""
    rows = read(find(data, f"{name}/train.csv*"))
    held = set(np.random.default_rng(0).permutation(len(rows))[: len(rows) // 10].tolist())
    return {
        "train": [row for number, row in enumerate(rows) if number not in held],
        "val": [row for number, row in enumerate(rows) if number in held],
        "test": read(find(data, f"{name}/test.csv*")),
    }


def intents(data: Path, name: str) -> dict[str, Rows]:
    """Banking77, or CLINC150 without its out-of-scope rows, with the columns text and label."""
    if name == "banking77":
        splits = tenth_held_out(data, name)
    else:
        splits = {split: read(find(data, f"{name}/{split}.csv")) for split in ("train", "val", "test")}
    pairs = {split: [tuple(row.values()) for row in rows] for split, rows in splits.items()}
    return {split: [{"text": t, "label": y} for t, y in own if y != "oos"] for split, own in pairs.items()}


def few_shots(rows: Rows, shots: int = SHOTS) -> Rows:
    """Each label's first rows in a seeded permutation."""
    seen, kept = Counter[str](), []
    for row in (rows[number] for number in np.random.default_rng(0).permutation(len(rows))):
        seen[row["label"]] += 1
        kept += [row] * (seen[row["label"]] <= shots)
    return kept


def nlupp(data: Path, split: str, unseen: bool) -> Rows:
    """A yes-or-no row for each text and question. Every fifth question is unseen."""
    questions = read(find(data, "nlupp/questions.csv"))
    asked = [own for number, own in enumerate(questions) if (number % 5 == 0) == unseen]
    return [
        {"text": row["text"], "question": own["question"], "label": str(own["intent"] in row["intents"])}
        for row in read(find(data, f"nlupp/{split}.jsonl"))
        for own in asked
    ]
