"""A labelled table on which frozen encoders are compared: texts with labels, or pairs with scores."""

import itertools
import math
import random
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, stats
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.preprocessing import normalize

from stoker.errors import InputError, Say, listing
from stoker.inputs.tables import Table, open_table
from stoker.recipes.verdicts import relation

Floats = NDArray[np.float64]

_TEXTS = (("text1", "text2"), ("sentence1", "sentence2"), ("text",), ("sentence",))
# The logistic regression keeps about 25 numbers for each of them and each label.
_MOST_NGRAMS = 100_000
_FOLDS = 5
_LEAST_ROWS = 10
_RESAMPLES = 1000


@dataclass(frozen=True)
class Probe:
    texts: list[str]
    """Of pairs, all the first texts and then all the second."""
    answers: NDArray[Any]

    @property
    def paired(self) -> bool:
        return len(self.texts) > len(self.answers)

    @property
    def metric(self) -> str:
        return "probe_spearman" if self.paired else "probe_accuracy"

    def outcomes(self, vectors: Any) -> Floats:
        """Each pair's cosine; or whether a linear model of other rows gets each row's label right."""
        if self.paired:
            first, second = normalize(vectors[: len(self.answers)]), normalize(vectors[len(self.answers) :])
            products = first.multiply(second) if sparse.issparse(vectors) else first * second
            return np.asarray(products.sum(axis=1), np.float64).ravel()
        vectors = normalize(centred(vectors))
        folds = StratifiedKFold(_FOLDS, shuffle=True, random_state=0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            found = cross_val_predict(LogisticRegression(C=10), vectors, self.answers, cv=folds)
        return (found == self.answers).astype(np.float64)

    def score(self, outcomes: Floats, rows: Any = slice(None)) -> float:
        if self.paired:
            return spearman(outcomes[rows], self.answers[rows])
        return float(outcomes[rows].mean())

    def compare(self, model: Floats, tf_idf: Floats) -> dict[str, Any]:
        """The summary's interval and verdict, from resampling the rows."""
        generator, count = np.random.default_rng(0), len(self.answers)
        draws = (generator.integers(count, size=count) for _ in range(_RESAMPLES))
        scores = np.array([[self.score(model, rows), self.score(tf_idf, rows)] for rows in draws])
        least, most = np.quantile(scores[:, 0] - scores[:, 1], [0.025, 0.975])
        return {
            "intervals": {self.metric: np.quantile(scores[:, 0], [0.025, 0.975]).tolist()},
            "verdict": f"On the probe's {count:,} rows, the frozen model {relation(least, most)} TF-IDF.",
        }


def centred(vectors: Any) -> Any:
    """Some encoders put all texts in a narrow cone. TF-IDF does not, and stays sparse."""
    return vectors if sparse.issparse(vectors) else vectors - vectors.mean(axis=0)


def spearman(first: NDArray[Any], second: NDArray[Any]) -> float:
    """0 where one side has no order."""
    if len(first) < 2 or not np.ptp(first) or not np.ptp(second):
        return 0.0
    return float(np.corrcoef(stats.rankdata(first), stats.rankdata(second))[0, 1])


def tf_idf(texts: list[str]) -> Any:
    """Fitted, on character n-grams, which serve any language."""
    settings = {"ngram_range": (1, 4), "sublinear_tf": True, "max_features": _MOST_NGRAMS}
    return TfidfVectorizer(analyzer="char_wb", **settings).fit(texts)


def read_probe(path: Path, label: str | None, encoding: str | None, most: int, say: Say) -> Probe:
    """Of a table with more than `most` rows, a seeded sample."""
    wanted = [*itertools.chain.from_iterable(_TEXTS), *([label] if label else ["label", "score"])]
    with open_table(path, wanted, encoding) as table:
        columns = _columns(table, label)
        paired, generator = len(columns) == 3, random.Random(0)
        rows: list[list[Any]] = []
        whole = gaps = 0
        for row in table.rows:
            cells: list[Any] = [row.cells[column] for column in columns]
            if not all(cells):
                gaps += 1
                continue
            if paired:
                cells[-1] = _similarity(cells[-1], table.place(row))
            whole += 1
            if len(rows) < most:
                rows.append(cells)
            elif (place := generator.randrange(whole)) < most:
                rows[place] = cells
    for note in table.notes():
        say(note)
    if gaps:
        say(f"{table.name}: {gaps:,} rows lack a text or an answer, and were left out")
    if whole > most:
        say(f"{table.name}: {most:,} of the {whole:,} rows are scored")
    counts = Counter(cells[-1] for cells in rows)
    usable = rows if paired else [cells for cells in rows if counts[cells[-1]] >= _FOLDS]
    if len(usable) < _LEAST_ROWS or len({cells[-1] for cells in usable}) < 2:
        needs = (
            f"{_LEAST_ROWS} pairs whose scores differ" if paired else f"two labels with {_FOLDS} rows each"
        )
        raise InputError(
            f'{table.name}: a probe needs {needs}, and the column "{table.columns[columns[-1]]}" has fewer. '
            "Add rows, or name the column of answers with --label."
        )
    if len(usable) < len(rows):
        say(
            f"{table.name}: {len(rows) - len(usable):,} rows of labels with under {_FOLDS} rows were left out"
        )
    *texts, answers = zip(*usable, strict=True)
    return Probe(list(itertools.chain.from_iterable(texts)), np.array(answers))


def _columns(table: Table, label: str | None) -> list[int]:
    """Those of the one or two texts, then that of the answer."""
    for names in _TEXTS:
        if all(table.find(name) is not None for name in names):
            usual = "score" if len(names) == 2 else "label"
            answer = table.require(label or usual, "Name the column of answers with --label.")
            return [*map(table.require, names), answer]
    raise InputError(
        f"{table.name} has the columns {listing(table.columns)}, and a probe needs text and label, "
        "or text1, text2 and score. Rename them."
    )


def _similarity(cell: str, place: str) -> float:
    try:
        if math.isfinite(number := float(cell.replace(",", "."))):
            return number
    except ValueError:
        pass
    raise InputError(f'{place}: "{cell}" is not a number. A pair\'s score says how alike its texts are.')
