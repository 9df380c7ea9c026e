"""`decide` on public data, beside its baselines.

Somewhere under DATA are banking77/, adult/, clinc150/, vader_tweets/ and KOTE's files.
"""

import csv
import gzip
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.reporting import chosen_jobs, print_table, read_summary, run_stoker
from stoker.recipes.decide import demo

Runs = Iterator[tuple[str, list[object]]]
"""The name of each run, and its arguments to `stoker train decide`."""


def find(data: Path, pattern: str) -> Path:
    return next(data.rglob(pattern), None) or sys.exit(f"There is no {pattern} under {data}.")


def read(source: Path) -> list[dict[str, str]]:
    with (gzip.open if source.suffix == ".gz" else open)(source, "rt", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write(folder: Path, splits: Mapping[str, list[dict[str, str]]]) -> list[object]:
    """Returns the arguments that name the files."""
    arguments: list[object] = []
    for name, rows in splits.items():
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        arguments += [f"--{name}"] * (name != "train") + [folder / f"{name}.csv"]
    return arguments


def tenth_held_out(data: Path, name: str) -> dict[str, list[dict[str, str]]]:
    """Validation is the first tenth of a seeded permutation."""
    rows = read(find(data, f"{name}/train.csv*"))
    held = set(np.random.default_rng(0).permutation(len(rows))[: len(rows) // 10].tolist())
    return {
        "train": [row for number, row in enumerate(rows) if number not in held],
        "val": [row for number, row in enumerate(rows) if number in held],
        "test": read(find(data, f"{name}/test.csv*")),
    }


def banking77(data: Path, folder: Path) -> Runs:
    files = write(folder, tenth_held_out(data, "banking77"))
    yield "run", [*files, "--label", "category", "--max-error", 0.02, "--budget", "15m"]


def frozen(data: Path, folder: Path) -> Runs:
    files = write(folder, tenth_held_out(data, "banking77"))
    yield "run", [*files, "--label", "category", "--max-error", 0.02, "--preset", "fast"]


def unseen(data: Path, folder: Path) -> Runs:
    """Banking77, with every fifth intent in the test rows alone."""
    splits = tenth_held_out(data, "banking77")
    new = sorted({row["category"] for row in splits["train"]})[::5]
    splits |= {name: [row for row in splits[name] if row["category"] not in new] for name in ("train", "val")}
    yield "run", [*write(folder, splits), "--label", "category", "--preset", "fast", "--none", "other"]


def adult(data: Path, folder: Path) -> Runs:
    yield "run", [*write(folder, tenth_held_out(data, "adult")), "--label", "income", "--budget", "3m"]


def clinc150(data: Path, folder: Path) -> Runs:
    splits = {name: read(find(data, f"clinc150/{name}.csv")) for name in ("train", "val", "test")}
    splits["train"] = [row for row in splits["train"] if row["intent"] != "oos"]
    encoder = ["--encoder", "sentence-transformers/all-mpnet-base-v2", "--freeze-encoder"]
    yield "run", [*write(folder, splits), "--label", "intent", "--none", "oos", *encoder, "--budget", "15m"]


def vader(data: Path, folder: Path) -> Runs:
    rows, digits = read(find(data, "vader_tweets/votes.csv")), {"train": "3456789", "val": "2", "test": "01"}
    files = write(folder, {name: [row for row in rows if row["id"][-1] in digits[name]] for name in digits})
    yield "run", [*files, "--votes", "votes_*", "--levels", *range(-4, 5)]


def kote(data: Path, folder: Path) -> Runs:
    train, val, test = (find(data, f"kote-{name}.tsv.gz") for name in ("train", "dev", "test"))
    answers = ["--label", "labels", "--kind", "several", "--choices", find(data, "kote-labels.txt")]
    encoder = ["--encoder", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"]
    yield "run", [train, "--val", val, "--test", test, *answers, *encoder]


def joint(data: Path, folder: Path) -> Runs:
    """The demo, and each of its tasks alone for the steps that it has there."""
    tasks, settings, _ = demo.write_demo(folder)
    batch = ["--batch-size", settings["batch_size"]]
    yield "together", [tasks, *batch, "--steps", settings["steps"]]
    for name, weight in demo.WEIGHTS.items():
        steps = settings["steps"] * weight // sum(demo.WEIGHTS.values())
        yield name, [demo.write_tasks(folder / f"{name}.toml", [name]), *batch, "--steps", steps]


JOBS: dict[str, Callable[[Path, Path], Runs]] = {
    job.__name__: job for job in (banking77, frozen, unseen, adult, clinc150, vader, kote, joint)
}


def lines(summary: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, float]]]:
    for name, task in summary.get("tasks", {}).items():
        yield f"Stoker, {name}", task["metrics"]
    if "tasks" not in summary:
        yield "Stoker", summary["metrics"] | summary.get("abstention", {})
        yield from summary["baselines"].items()
    for title, table in summary.get("tables", {}).items():
        yield from ((f"{title}: {name.strip()}", scores) for name, scores in table.items())


def main() -> None:
    table = []
    for job, data, folder in chosen_jobs(__doc__, list(JOBS)):
        for name, arguments in JOBS[job](data, folder):
            measured = run_stoker(
                "train", "decide", *arguments, "--out", folder / name, cache=folder / "cache"
            )
            print(measured.output, file=sys.stderr)
            for number, (model, scores) in enumerate(lines(read_summary(folder / name))):
                figures = ", ".join(
                    f"{key} {value:.4g}" for key, value in scores.items() if value is not None
                )
                table.append([f"{job}/{name}", model, figures, *(["", ""] if number else measured.cost)])
    print_table(["Run", "Model", "Scores", "Time", "Peak memory"], table)


if __name__ == "__main__":
    main()
