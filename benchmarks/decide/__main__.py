"""`decide` on public data, beside its baselines and rivals.

Somewhere under DATA are banking77/, adult/, clinc150/, nlupp/, vader_tweets/ and KOTE's files.
The jobs of few examples need `pip install setfit`.
"""

import functools
import resource
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.decide import rivals
from benchmarks.decide.files import few_shots, find, intents, nlupp, read, tenth_held_out, write
from benchmarks.reporting import chosen_jobs, print_table, read_summary, run_stoker
from stoker.recipes.decide import demo

Runs = Iterator[tuple[str, list[object]]]
"""The name of each run, and its arguments to `stoker train decide`."""


def banking77(data: Path, folder: Path) -> Runs:
    files = write(folder, tenth_held_out(data, "banking77"))
    yield "run", [*files, "--label", "category", "--max-error", 0.02, "--budget", "15m"]


def frozen(data: Path, folder: Path) -> Runs:
    files = write(folder, tenth_held_out(data, "banking77"))
    yield "run", [*files, "--label", "category", "--max-error", 0.02, "--preset", "fast"]


def few(name: str, data: Path, folder: Path) -> Runs:
    """Ten rows of each intent, which have to serve for validation too."""
    splits = intents(data, name)
    yield "run", write(folder, {"train": few_shots(splits["train"]), "test": splits["test"]})


def questions(data: Path, folder: Path) -> Runs:
    """NLU++ as yes-or-no rows, with every fifth question in the test rows alone."""
    test = [row for new in (False, True) for row in nlupp(data, "test", unseen=new)]
    files = write(folder, {"train": nlupp(data, "train", unseen=False), "test": test})
    yield "run", [*files, "--kind", "yes-no"]


def unseen(data: Path, folder: Path) -> Runs:
    """Banking77, with every fifth intent in the test rows alone."""
    splits = tenth_held_out(data, "banking77")
    new = sorted({row["category"] for row in splits["train"]})[::5]
    splits |= {name: [row for row in splits[name] if row["category"] not in new] for name in ("train", "val")}
    yield "run", [*write(folder, splits), "--label", "category", "--preset", "fast", "--none", "other"]


def adult(data: Path, folder: Path) -> Runs:
    yield "run", [*write(folder, tenth_held_out(data, "adult")), "--label", "income", "--coverage", 0.95]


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
    job.__name__: job for job in (banking77, frozen, unseen, questions, adult, clinc150, vader, kote, joint)
}
JOBS |= {f"few-{name}": functools.partial(few, name) for name in ("banking77", "clinc150")}
RIVALS = {
    "unseen": rivals.cosine_to_names,
    "questions": rivals.cosine_to_questions,
    "few-banking77": rivals.setfit,
    "few-clinc150": rivals.setfit,
}


def lines(summary: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, float]]]:
    for name, task in summary.get("tasks", {}).items():
        yield f"Stoker, {name}", task["metrics"]
    if "tasks" not in summary:
        yield "Stoker", summary["metrics"] | summary.get("abstention", {})
        if "prediction_sets" in summary:
            yield "Stoker's sets", summary["prediction_sets"]
        yield from summary["baselines"].items()
    for title, table in summary.get("tables", {}).items():
        yield from ((f"{title}: {name.strip()}", scores) for name, scores in table.items())


def children_cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> None:
    table = []

    def add(run: str, model: str, scores: Mapping[str, float], *cost: str) -> None:
        figures = ", ".join(f"{key} {value:.4g}" for key, value in scores.items() if value is not None)
        table.append([run, model, figures, *cost, *[""] * (3 - len(cost))])

    for job, data, folder in chosen_jobs(__doc__, list(JOBS)):
        for name, arguments in JOBS[job](data, folder):
            before = children_cpu_seconds()
            measured = run_stoker(
                "train", "decide", *arguments, "--out", folder / name, cache=folder / "cache"
            )
            print(measured.output, file=sys.stderr)
            cost = [f"{children_cpu_seconds() - before:.0f} s", *measured.cost]
            for number, (model, scores) in enumerate(lines(read_summary(folder / name))):
                add(f"{job}/{name}", model, scores, *([] if number else cost))
        before = children_cpu_seconds()
        for model, scores in RIVALS[job](data, folder) if job in RIVALS else ():
            spent = children_cpu_seconds() - before
            add(job, model, scores, *[f"{spent:.0f} s"] * (spent > 1))
    print_table(["Run", "Model", "Scores", "CPU time", "Time", "Peak memory"], table)


if __name__ == "__main__":
    main()
