"""What a few lines of scikit-learn would score on the same rows."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker.inputs.cache import Arrays, Entry, Ragged, cached
from stoker.recipes.decide.data import Prepared, stored_examples
from stoker.recipes.decide.metrics import Floats, Ints

NAMES = {"tfidf": "TF-IDF with logistic regression", "boosting": "gradient boosting"}
MOST_ROWS = 50_000
_MOST_BOOSTED_CATEGORIES = 250


def baseline_scores(data: Prepared) -> dict[str, dict[str, Floats]]:
    """Each baseline's log-probabilities, [row, choice], for each held-out split."""
    makers = {"tfidf": _tfidf} if len(data.lexicon.keys) else {}
    if data.schema.has_record:
        makers["boosting"] = _boosting
    return {
        name: dict(cached(name, data.fingerprints, functools.partial(_fit, data, make)).arrays)
        for name, make in makers.items()
    }


def _fit(data: Prepared, make: Callable[[Prepared, Ints], tuple[Any, Callable[[Arrays], Any]]]) -> Entry:
    from sklearn.exceptions import ConvergenceWarning

    train = data.splits["train"]
    rows = np.sort(np.random.default_rng(0).permutation(data.size("train"))[:MOST_ROWS])
    estimator, inputs = make(data, train["labels"][rows])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        estimator.fit(inputs(train)[rows], train["labels"][rows])
    scores = {}
    for split in data.splits.keys() - {"train"}:
        probabilities = np.zeros((data.size(split), len(data.schema.choices)))
        probabilities[:, estimator.classes_] = estimator.predict_proba(inputs(data.splits[split]))
        scores[split] = np.log(np.maximum(probabilities, 1e-12))
    return Entry(scores, {})


def _tfidf(data: Prepared, labels: Ints) -> tuple[Any, Callable[[Arrays], Any]]:
    from scipy.sparse import csr_matrix
    from sklearn.linear_model import LogisticRegression

    def inputs(arrays: Arrays) -> Any:
        terms = Ragged.named(arrays, "terms")
        parts = arrays["term_weights"], terms.values, terms.starts
        return csr_matrix(parts, shape=(len(terms), len(data.lexicon.keys)), copy=True)

    return LogisticRegression(C=20, max_iter=200), inputs


def _boosting(data: Prepared, labels: Ints) -> tuple[Any, Callable[[Arrays], Any]]:
    from sklearn.ensemble import HistGradientBoostingClassifier

    train, schema = data.splits["train"], data.schema
    commonest = [
        np.argsort(-np.bincount(ids), kind="stable")[:_MOST_BOOSTED_CATEGORIES]
        for ids in train["categories"].T
    ]

    def raw_numbers(arrays: Arrays) -> Floats:
        numbers = [example.numbers for example in stored_examples(arrays)]
        return np.array(numbers, np.float64).reshape(len(numbers), len(schema.numeric))

    def inputs(arrays: Arrays) -> Floats:
        categories = [
            np.where(np.isin(ids, kept), ids, np.nan)
            for ids, kept in zip(arrays["categories"].T, commonest, strict=True)
        ]
        return np.column_stack([raw_numbers(arrays), *categories])

    categorical = [False] * len(schema.numeric) + [True] * len(schema.categorical)
    # Its own validation split is stratified, and fails on an answer with few rows.
    early_stopping = "auto" if np.unique(labels, return_counts=True)[1].min() >= 10 else False
    estimator = HistGradientBoostingClassifier(
        categorical_features=categorical, early_stopping=early_stopping, random_state=0
    )
    return estimator, inputs
