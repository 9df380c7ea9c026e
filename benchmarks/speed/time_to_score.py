"""The default run of `tag` beside three plain epochs: validation scores and CPU time.

DATA is as for benchmarks.tag. Of the links, every fifth training article is used.
"""

import resource

from benchmarks import tag
from benchmarks.reporting import chosen_jobs, print_table, run_stoker
from stoker.runs.events import read_events


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    table = []
    for name, data, folder in chosen_jobs(__doc__, list(tag.FLAGS)):
        train, val, _ = tag.splits(name, data, folder)
        if name == "links":
            articles, train = sorted(train.rglob("*.md"))[::5], folder / "some"
            train.mkdir()
            for article in articles:
                article.rename(train / f"{article.parent.name}-{article.name}")
        for run, flags in (("plain", ["--epochs", 3]), ("default", [])):
            command = ["train", "tag", train, "--val", val, "--eval-every", 100_000, *flags]
            before = cpu_seconds()
            run_stoker(*command, "--out", folder / run, cache=folder / f"{run}-cache")
            *_, last = (e for e in read_events(folder / run / "metrics.jsonl") if e["event"] == "eval")
            scores = [f"{last['metrics'][key]:.3f}" for key in ("token_f1", "span_f1")]
            table.append([name, run, last["step"], *scores, f"{cpu_seconds() - before:.0f} s"])
    print_table(["Data", "Run", "Steps", "Token F1", "Span F1", "CPU time"], table)


if __name__ == "__main__":
    main()
