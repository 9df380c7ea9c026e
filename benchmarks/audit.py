"""`stoker audit` on data with 5% wrong labels: Banking77, beside cleanlab, and WNUT-17.

    pip install cleanlab
    python -m benchmarks.audit DATA

Half of Banking77's swaps are at random, and half for the intent whose words are most alike. cleanlab gets
five-fold probabilities of a logistic regression on the same encoder's embeddings. Both are timed in CPU
seconds, as whole programs. The labels that a dataset itself has wrong count against all.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.decide.files import Rows, find, read, write
from benchmarks.decide.rivals import embedded
from benchmarks.reporting import print_table, read_summary, run_stoker

SWAPPED = 0.05


def swapped(texts: list[str], labels: list[str], seed: int) -> list[str]:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.preprocessing import normalize

    names, terms = sorted(set(labels)), TfidfVectorizer(sublinear_tf=True).fit_transform(texts)
    centres = normalize(np.vstack([np.asarray(terms[np.equal(labels, name)].mean(axis=0)) for name in names]))
    nearest = dict(
        zip(names, np.array(names)[(centres @ centres.T - np.eye(len(names))).argmax(1)], strict=True)
    )
    rng, found = random.Random(seed), list(labels)
    for count, row in enumerate(rng.sample(range(len(labels)), round(SWAPPED * len(labels)))):
        others = [name for name in names if name != labels[row]]
        found[row] = str(nearest[labels[row]]) if count % 2 else rng.choice(others)
    return found


def cleanlab_scores(folder: Path) -> None:
    """Of train.csv, into cleanlab.json. Its regression has the penalty that did best on other swaps."""
    from cleanlab.rank import get_label_quality_scores
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    rows = read(folder / "train.csv")
    labels = np.unique([row["label"] for row in rows], return_inverse=True)[1]
    vectors, regression = embedded([row["text"] for row in rows]), LogisticRegression(C=20, max_iter=400)
    p = cross_val_predict(regression, vectors, labels, cv=5, method="predict_proba")
    methods = ("self_confidence", "normalized_margin")
    scores = {name: (-get_label_quality_scores(labels, p, method=name)).tolist() for name in methods}
    (folder / "cleanlab.json").write_text(json.dumps(scores))


def cpu_seconds(program: Callable[[], object]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    program()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def trained(folder: Path, texts: list[str], labels: list[str], test: Rows) -> str:
    """The test accuracy."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = [
        {"text": " ".join(text.split()), "label": label} for text, label in zip(texts, labels, strict=True)
    ]
    files = write(folder, {"train": rows, "test": test})
    run_stoker("train", "decide", *files, "--preset", "fast", "--out", folder / "run", cache=folder / "cache")
    return f"{read_summary(folder / 'run')['metrics']['accuracy']:.2%}"


def banking77(data: Path, folder: Path) -> Iterator[list[object]]:
    from sklearn.metrics import average_precision_score

    train, test = (read(find(data, f"banking77/{split}.csv*")) for split in ("train", "test"))
    test = [{"text": row["text"], "label": row["category"]} for row in test]
    texts, true = [row["text"] for row in train], [row["category"] for row in train]
    labels, noisy = swapped(texts, true, seed=0), folder / "swapped"
    wrong = np.not_equal(labels, true)
    yield ["Test accuracy with the swapped labels", trained(noisy, texts, labels, test)]

    def audit(cache: str) -> None:
        run_stoker("audit", noisy / "run", "--out", noisy / "audit.jsonl", cache=noisy / cache)

    rival = [sys.executable, "-m", "benchmarks.audit", noisy, "--cleanlab"]
    yield ["cleanlab, CPU seconds", f"{cpu_seconds(lambda: subprocess.run(rival, check=True)):.0f}"]
    yield ["Stoker, CPU seconds, with the run's embeddings", f"{cpu_seconds(lambda: audit('cache')):.0f}"]
    yield ["Stoker, CPU seconds, with an empty cache", f"{cpu_seconds(lambda: audit('empty')):.0f}"]
    lines, scores = read(noisy / "audit.jsonl"), np.zeros(len(labels))
    scores[[line["line"] - 2 for line in lines]] = [line["score"] for line in lines]
    rivals = json.loads((noisy / "cleanlab.json").read_text())
    for name, own in {"Stoker": scores, **{f"cleanlab, {k}": v for k, v in rivals.items()}}.items():
        yield [f"{name}, average precision", f"{average_precision_score(wrong, own):.3f}"]
    checked, accepted = list(labels), list(labels)
    for line in lines[: wrong.sum()]:
        checked[line["line"] - 2] = true[line["line"] - 2]
    for line in (likely := [line for line in lines if line["score"] > 0.5]):
        accepted[line["line"] - 2] = line["suggested"]
    found = wrong.sum() - np.not_equal(checked, true).sum()
    yield [f"Swapped labels among the first {wrong.sum()} rows", found]
    yield ["Test accuracy once those are mended", trained(folder / "checked", texts, checked, test)]
    name = f"Test accuracy with the {len(likely)} suggestions above 0.5, unchecked"
    yield [name, trained(folder / "accepted", texts, accepted, test)]
    yield ["Test accuracy with the original labels", trained(folder / "original", texts, true, test)]


def wnut17(data: Path, folder: Path) -> Iterator[list[object]]:
    """Of the spans, 2.5% are dropped and 2.5% get another label. The audit may not list a dropped one."""
    from sklearn.metrics import average_precision_score

    from stoker.recipes.tag.data.reading import Reader

    documents = [document for document, _ in Reader(True).read(find(data, "wnut17-train.conll"))]
    rng, labels = random.Random(0), sorted({span.label for own in documents for span in own.spans})
    wrong, rows = {}, []
    for line, document in enumerate(documents, 1):
        spans = []
        for span in document.spans:
            if (draw := rng.random()) < SWAPPED:
                wrong |= dict.fromkeys(((line, at) for at in range(span.start, span.end)), (line, span.start))
                span = span._replace(label=rng.choice([name for name in labels if name != span.label]))
            spans += [span] * (draw >= SWAPPED / 2)
        rows.append(json.dumps({"text": document.text, "spans": spans}) + "\n")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_text("".join(rows))
    run_stoker("train", "tag", folder / "train.jsonl", "--out", folder / "run", cache=folder / "cache")
    run_stoker("audit", folder / "run", "--out", folder / "audit.jsonl", cache=folder / "cache")
    left, hits, lines = set(wrong.values()), [], read(folder / "audit.jsonl")
    count = len(left)
    for own in lines:
        hits.append((span := wrong.get((own["line"], own["start"]))) in left)
        left.discard(span)
    precision = average_precision_score(hits, [own["score"] for own in lines]) * sum(hits) / count
    yield ["Average precision", f"{precision:.3f}"]
    yield [f"Changed spans among the first {count} lines", sum(hits[:count])]
    yield ["Changed spans that are listed at all", sum(hits)]


JOBS = {"banking77": banking77, "wnut17": wnut17}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/audit"))
    parser.add_argument("--only", choices=list(JOBS))
    parser.add_argument("--cleanlab", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.cleanlab:
        cleanlab_scores(arguments.data)
    else:
        names = [arguments.only] if arguments.only else JOBS
        rows = [[name, *row] for name in names for row in JOBS[name](arguments.data, arguments.out / name)]
        print_table(["Job", "Figure", "Value"], rows)


if __name__ == "__main__":
    main()
