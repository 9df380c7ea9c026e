"""`decide` on Banking77 and Adult, beside its baselines.

DATA holds banking77/{train,test}.csv and adult/{train,test}.csv.gz.
"""

import csv
import gzip
import sys
from pathlib import Path

import numpy as np

from benchmarks.reporting import chosen_jobs, print_table, read_summary, run_stoker

JOBS = {"banking77": (".csv", "category", "15m"), "adult": (".csv.gz", "income", "3m")}


def split(source: Path, folder: Path) -> None:
    """Validation is the first tenth of a seeded permutation."""
    with (gzip.open if source.suffix == ".gz" else open)(source, "rt", newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    held = set(np.random.default_rng(0).permutation(len(rows))[: len(rows) // 10].tolist())
    for name in ("train", "val"):
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            kept = (row for number, row in enumerate(rows) if (number in held) == (name == "val"))
            csv.writer(file).writerows([header, *kept])


def main() -> None:
    table = []
    for name, data, folder in chosen_jobs(__doc__, list(JOBS)):
        suffix, label, budget = JOBS[name]
        split(data / name / f"train{suffix}", folder)
        measured = run_stoker(
            *("train", "decide", folder / "train.csv", "--val", folder / "val.csv", "--label", label),
            *("--test", data / name / f"test{suffix}", "--budget", budget, "--out", folder / "run"),
            cache=folder / "cache",
        )
        print(measured.output, file=sys.stderr)
        summary = read_summary(folder / "run")
        for model, scores in {"Stoker": summary["metrics"], **summary["baselines"]}.items():
            figures = [
                f"{scores['accuracy']:.2%}",
                *(f"{scores[key]:.3f}" for key in ("nll", "brier", "ece")),
            ]
            table.append([name, model, *figures, *(measured.cost if model == "Stoker" else ["", ""])])
    print_table(["Data", "Model", "Accuracy", "NLL", "Brier", "ECE", "Time", "Peak memory"], table)


if __name__ == "__main__":
    main()
