"""What else one could use on a job's files. Each function gives names and scores."""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.decide.files import nlupp, read

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
Scores = Iterator[tuple[str, dict[str, float]]]


def embedded(texts: Sequence[str]) -> np.ndarray:
    """By plain transformers: mean-pooled, and of unit length."""
    import torch
    import transformers

    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(ENCODER),
        transformers.AutoModel.from_pretrained(ENCODER),
    )
    distinct, vectors = sorted(set(texts), key=lambda text: (len(text), text)), {}
    for start in range(0, len(distinct), 32):
        inputs = tokenizer(some := distinct[start : start + 32], padding=True, return_tensors="pt")
        with torch.no_grad():
            sums = (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(dim=1)
        vectors.update(zip(some, torch.nn.functional.normalize(sums).numpy(), strict=True))
    return np.stack([vectors[text] for text in texts])


def cosine_to_names(data: Path, folder: Path) -> Scores:
    """On the rows of unseen intents, among all. It knows no intent better than another."""
    test, seen = read(folder / "test.csv"), {row["category"] for row in read(folder / "train.csv")}
    names, rows = sorted({row["category"] for row in test}), [r for r in test if r["category"] not in seen]
    vectors = embedded([name.replace("_", " ") for name in names] + [row["text"] for row in rows])
    chosen = np.array(names)[(vectors[len(names) :] @ vectors[: len(names)].T).argmax(axis=1)]
    yield "Cosine to the names, unseen answer", {"accuracy": np.mean(chosen == [r["category"] for r in rows])}


def cosine_to_questions(data: Path, folder: Path) -> Scores:
    """On the unseen questions: the AUROC of all their rows together, and the mean of each question's."""
    from sklearn.metrics import roc_auc_score

    import stoker

    rows = nlupp(data, "test", unseen=True)
    texts, questions, labels = (np.array([row[key] for row in rows]) for key in ("text", "question", "label"))

    def aurocs(scores: np.ndarray) -> dict[str, float]:
        each = [roc_auc_score(labels[questions == own], scores[questions == own]) for own in set(questions)]
        return {"auroc": roc_auc_score(labels, scores), "mean_auroc": np.mean(each)}

    answers = stoker.load(folder / "run").predict(rows)
    answered = {"answered": np.mean([not line["abstain"] for line in answers])}
    yield "Stoker, unseen", aurocs(np.array([line["probabilities"]["yes"] for line in answers])) | answered
    vectors = embedded([*texts, *questions])
    yield "Cosine to the question, unseen", aurocs((vectors[: len(rows)] * vectors[len(rows) :]).sum(axis=1))


def setfit(data: Path, folder: Path) -> Scores:
    program = [
        sys.executable,
        "-m",
        "benchmarks.decide.with_setfit",
        folder / "train.csv",
        folder / "test.csv",
    ]
    output = subprocess.run(program, check=True, stdout=subprocess.PIPE, text=True).stdout
    yield "SetFit", {"accuracy": json.loads(output.splitlines()[-1])[0]}
