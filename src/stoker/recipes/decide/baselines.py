"""What a few lines of scikit-learn would score on the same rows."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker.inputs.cache import Arrays, Entry, Ragged, cached
from stoker.recipes.decide.data import Prepared, sample_of
from stoker.recipes.decide.metrics import Floats, Ints
from stoker.recipes.decide.reading import stored_examples

NAMES = {"tfidf": "TF-IDF with logistic regression", "boosting": "gradient boosting"}
_MOST_BOOSTED_CATEGORIES = 250

Inputs = Callable[[Arrays, Ints], Any]
"""Some rows of a split, as an estimator takes them."""


def baseline_scores(data: Prepared) -> dict[str, dict[str, Floats]]:
    """Each baseline's log-probabilities, [row, choice], for each held-out split."""
    makers = {"tfidf": _tfidf} if len(data.lexicon.keys) else {}
    if data.schema.has_record:
        makers["boosting"] = _boosting
    return {
        name: dict(cached(name, data.fingerprints, functools.partial(_fit, data, make)).arrays)
        for name, make in makers.items()
    }


def _fit(data: Prepared, make: Callable[[Prepared, Ints], tuple[Any, Inputs]]) -> Entry:
    from sklearn.exceptions import ConvergenceWarning

    train = data.splits["train"]
    rows = sample_of(np.arange(data.size("train")))
    estimator, inputs = make(data, train["labels"][rows])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        estimator.fit(inputs(train, rows), train["labels"][rows])
    scores = {}
    for split in data.splits.keys() - {"train"}:
        probabilities = np.zeros((data.size(split), len(data.schema.choices)))
        probabilities[:, estimator.classes_] = estimator.predict_proba(
            inputs(data.splits[split], np.arange(data.size(split)))
        )
        scores[split] = np.log(np.maximum(probabilities, 1e-12))
    return Entry(scores, {})


def _tfidf(data: Prepared, labels: Ints) -> tuple[Any, Inputs]:
    from scipy.sparse import csr_matrix
    from sklearn.linear_model import LogisticRegression

    def inputs(arrays: Arrays, rows: Ints) -> Any:
        terms, weights = (Ragged.named(arrays, name).take(rows) for name in ("terms", "term_weights"))
        return csr_matrix(
            (weights.values, terms.values, terms.starts), shape=(len(rows), len(data.lexicon.keys))
        )

    return LogisticRegression(C=20, max_iter=200), inputs


def _boosting(data: Prepared, labels: Ints) -> tuple[Any, Inputs]:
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
        return np.column_stack([numbers, *categories])

    categorical = [False] * len(schema.numeric) + [True] * len(schema.categorical)
    # Its own validation split is stratified, and fails on an answer with few rows.
    early_stopping = "auto" if np.unique(labels, return_counts=True)[1].min() >= 10 else False
    estimator = HistGradientBoostingClassifier(
        categorical_features=categorical, early_stopping=early_stopping, random_state=0
    )
    return estimator, inputs
