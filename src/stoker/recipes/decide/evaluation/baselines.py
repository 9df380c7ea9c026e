"""What a few lines of scikit-learn would score on the same rows."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker.inputs.cache import Arrays, Entry, Ragged, cached
from stoker.recipes.decide.data.prepare import Prepared, sample_of
from stoker.recipes.decide.data.schema import stored_examples
from stoker.recipes.decide.evaluation.metrics import Floats, Ints, softmax

NAMES = {
    "tfidf": "TF-IDF with logistic regression",
    "boosting": "gradient boosting",
    "centroids": "the nearest mean of each answer's rows",
    "prior": "the answers' shares",
}
_MOST_BOOSTED_CATEGORIES = 250
# Beyond these, fitting takes longer than training does: boosting grows a tree for each choice in each round.
_MOST_CHOICES = {"tfidf": 1000, "boosting": 200}
_MOST_CROSSED_TERMS = 2_000_003  # beyond which they share weights
_MIN_SOFT_LABEL = 0.01
_COSINE_SCALE = 10  # calibration corrects it
_MIN_PROBABILITY = 1e-12

Inputs = Callable[[Arrays, Ints], Any]
"""Some rows of a split, as an estimator takes them."""
Maker = Callable[[Prepared], tuple[Callable[[Ints], Any], Inputs]]
"""Gives a function from the labels to an estimator for them, and the estimator's inputs."""


def baseline_logits(data: Prepared) -> dict[str, dict[str, Floats]]:
    """Each baseline's logits, [row, column], of the task's own choices, for each held-out split."""
    makers: dict[str, Maker] = {"tfidf": _tfidf} if len(data.lexicon.keys) and data.schema.choices else {}
    if data.schema.has_record or data.schema.grid:
        makers["boosting"] = _boosting
    if quick := [name for name in makers if len(data.schema.label_ids) > _MOST_CHOICES[name]]:
        makers = {name: make for name, make in makers.items() if name not in quick} | {
            "centroids": _centroids
        }
    key = [data.fingerprints, data.schema.kind, data.schema.none]
    return {
        name: dict(cached(name, key, functools.partial(_fit, data, make)).arrays)
        for name, make in (makers or {"prior": _prior}).items()
    }


def quick_classifiers(data: Prepared) -> list[tuple[Callable[[Ints], Any], Inputs]]:
    """Those that an audit can afford to fit many times."""
    has_columns = data.schema.has_record or data.schema.grid
    boosts = has_columns and len(data.schema.label_ids) <= _MOST_CHOICES["boosting"]
    return [_centroids(data), *([_boosting(data)] if boosts else [])]


def _fit(data: Prepared, make: Maker) -> Entry:
    from sklearn.exceptions import ConvergenceWarning

    train, known = data.splits["train"], len(data.schema.label_ids)
    rows, (estimator_for, inputs) = sample_of(np.arange(data.size("train"))), make(data)
    label_ids, soft_labels = (Ragged.named(train, name).take(rows) for name in ("answers", "shares"))
    owners = np.repeat(np.arange(len(rows)), np.diff(label_ids.starts))
    held = {s: inputs(data.splits[s], np.arange(data.size(s))) for s in data.splits.keys() - {"train"}}
    probabilities, features = {s: np.zeros((data.size(s), known)) for s in held}, inputs(train, rows)

    def fit(owners: Ints, labels: Ints, weights: Floats) -> dict[str, Floats]:
        """A soft label is one weighted copy of its row for each answer."""
        found = {s: np.zeros((data.size(s), max(known, 2))) for s in held}
        classes, estimator = np.unique(labels), estimator_for(labels) if len(labels) else None
        if estimator is not None and len(classes) > 1:
            estimator.fit(features[owners], labels, sample_weight=weights)
        for split, table in found.items():
            table[:, classes] = estimator.predict_proba(held[split]) if estimator and len(classes) > 1 else 1
        return found

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        if data.schema.kind != "several":
            kept = (label_ids.values < known) & (soft_labels.values >= _MIN_SOFT_LABEL)
            fitted = fit(owners[kept], label_ids.values[kept], soft_labels.values[kept])
            probabilities = {split: table[:, :known] for split, table in fitted.items()}
        for column in range(known if data.schema.kind == "several" else 0):
            true = np.isin(
                np.arange(len(rows)), owners[(label_ids.values == column) & (soft_labels.values >= 0.5)]
            )
            offered = _offering(train, rows, column)
            for split, table in fit(offered, true[offered].astype(int), np.ones(len(offered))).items():
                probabilities[split][:, column] = table[:, 1]
    return Entry({split: _logits(p, data) for split, p in probabilities.items()}, {})


def _offering(train: Arrays, rows: Ints, column: int) -> Ints:
    """The positions among `rows` of those that offer the choice."""
    offers = Ragged.named(train, "offered").take(rows)
    counts = np.diff(offers.starts)
    return np.union1d(
        np.flatnonzero(counts == 0), np.repeat(np.arange(len(rows)), counts)[offers.values == column]
    )


def _logits(probabilities: Floats, data: Prepared) -> Floats:
    p = probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    if data.schema.kind == "several":
        return np.log(p / (1 - p))
    if data.schema.none is not None and not probabilities[:, -1].any():
        p[:, -1] = 0.5  # never an answer in training, so a threshold, which calibration moves
    return np.log(p)


def _tfidf(data: Prepared) -> tuple[Callable[[Ints], Any], Inputs]:
    from scipy.sparse import csr_matrix, hstack, identity
    from sklearn.linear_model import LogisticRegression

    def inputs(arrays: Arrays, rows: Ints) -> Any:
        terms, weights = (Ragged.named(arrays, name).take(rows) for name in ("terms", "term_weights"))
        count, questions = len(data.lexicon.keys), arrays["questions"][rows]
        if not data.schema.asks_apart:
            return csr_matrix((weights.values, terms.values, terms.starts), shape=(len(rows), count))
        # Each question has its own weights and its own intercept.
        width = min(_MOST_CROSSED_TERMS, count * (outputs := len(data.schema.outputs)))
        columns = (np.repeat(questions, np.diff(terms.starts)) * count + terms.values) % width
        crossed = csr_matrix((weights.values, columns, terms.starts), shape=(len(rows), width))
        return hstack([crossed, identity(outputs, format="csr")[questions]], "csr")

    # Labels that people disagree on, and rare ones among several, need the stronger penalty.
    noisy = data.schema.kind == "several" or np.any(data.splits["train"]["shares"] < 1)
    return lambda labels: LogisticRegression(C=3 if noisy else 20, max_iter=200), inputs


def _boosting(data: Prepared) -> tuple[Callable[[Ints], Any], Inputs]:
    from sklearn.ensemble import HistGradientBoostingClassifier

    train, schema = data.splits["train"], data.schema
    commonest = [
        np.argsort(-np.bincount(ids), kind="stable")[:_MOST_BOOSTED_CATEGORIES]
        for ids in train["categories"].T
    ]

    def inputs(arrays: Arrays, rows: Ints) -> Floats:
        numbers = np.array(
            [np.array(example.numbers, np.float64) for example in stored_examples(arrays, rows)]
        )
        numbers[:, [len(knots) == 1 for knots in schema.knots]] = 0  # it fails on a column without a value
        categories = [
            np.where(np.isin(ids, kept), ids, np.nan)
            for ids, kept in zip(arrays["categories"][rows].T, commonest, strict=True)
        ]
        return np.column_stack([*categories, numbers, arrays["grids"][rows], arrays["questions"][rows]])

    def estimator_for(labels: Ints) -> Any:
        # Its own validation split is stratified, and fails on an answer with few rows.
        early_stopping = "auto" if np.unique(labels, return_counts=True)[1].min() >= 10 else False
        return HistGradientBoostingClassifier(
            categorical_features=list(range(len(commonest))) or None,
            early_stopping=early_stopping,
            random_state=0,
        )

    return estimator_for, inputs


class _NearestMean:
    """Rocchio's classifier, with the interface of scikit-learn's, whose own makes sparse rows dense."""

    def fit(self, features: Any, labels: Ints, sample_weight: Floats | None = None) -> None:
        from scipy.sparse import csr_matrix
        from sklearn.preprocessing import normalize

        weights = np.ones(len(labels)) if sample_weight is None else sample_weight
        members = csr_matrix((weights, (np.unique(labels, return_inverse=True)[1], range(len(labels)))))
        self._means = normalize(members @ features)

    def predict_proba(self, features: Any) -> Floats:
        return softmax(_COSINE_SCALE * (features @ self._means.T).toarray())


def _centroids(data: Prepared) -> tuple[Callable[[Ints], Any], Inputs]:
    from scipy.sparse import csr_matrix, hstack
    from sklearn.preprocessing import normalize

    schema, terms = data.schema, _tfidf(data)[1]
    bins = np.cumsum([0, *(len(knots) + 1 for knots in schema.knots)])
    width = bins[-1] + sum(len(values) + 1 for values in schema.categories)

    def inputs(arrays: Arrays, rows: Ints) -> Any:
        """The terms, one-hot bins and categories, and a grid's cells."""
        numbers = np.nan_to_num(arrays["numbers"][rows].round() + 1).astype(int) + bins[:-1]
        marks = np.hstack([numbers, arrays["categories"][rows] + bins[-1]])
        starts = np.arange(len(rows) + 1) * marks.shape[1]
        record = csr_matrix((np.ones(marks.size), marks.ravel(), starts), shape=(len(rows), width))
        return normalize(hstack([terms(arrays, rows), record, csr_matrix(arrays["grids"][rows])], "csr"))

    return lambda labels: _NearestMean(), inputs


def _prior(data: Prepared) -> tuple[Callable[[Ints], Any], Inputs]:
    from sklearn.dummy import DummyClassifier

    return lambda labels: DummyClassifier(), lambda arrays, rows: np.zeros((len(rows), 1))
