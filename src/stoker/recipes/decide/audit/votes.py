"""What the other rows say of a row's label.

The run's own model has partly learnt each wrong label, and so has a fine-tuned encoder. So quick classifiers
on the pretrained encoder's embeddings, the n-grams and the columns each predict a fold from the others.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.recipes.decide.evaluation.metrics import Bools, Floats, Ints, softmax

FOLDS = 5
_MOST_FITTED = 50_000
_NEIGHBOURS, _NEIGHBOUR_TEMPERATURE = 20, 0.05
# The share of wrong labels that is assumed at first. Ranks hardly depend on it.
_WRONG = 0.05
_ROUNDS = 10


@dataclass(frozen=True)
class Voter:
    estimator_for: Callable[[Ints], Any]
    """From the labels to a scikit-learn classifier for them."""
    features: Any
    """[row, feature]"""
    least: float = 1e-12
    """Added to its probabilities, whose logarithms are blended."""


def on_embeddings(vectors: Any, is_one_of_many: bool) -> list[Voter]:
    """Where each choice is a problem of its own, only the first, as the others would take too long."""
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.linear_model import LogisticRegression
    from sklearn.neighbors import KNeighborsClassifier
    from sklearn.preprocessing import normalize

    def neighbours(labels: Ints) -> Any:
        def weights(distances: Floats) -> Floats:
            return softmax(-(distances**2) / 2 / _NEIGHBOUR_TEMPERATURE)  # of the cosines

        return KNeighborsClassifier(min(_NEIGHBOURS, len(labels)), weights=weights, algorithm="brute")

    voters = [
        Voter(lambda labels: LogisticRegression(C=20, max_iter=50, tol=1e-3), vectors),
        Voter(lambda labels: LinearDiscriminantAnalysis("lsqr", shrinkage=0.3), vectors, 1e-30),
        Voter(neighbours, normalize(vectors - vectors.mean(axis=0)), 0.01),
    ]
    return voters[:1] if is_one_of_many else voters


def held_out_logits(voter: Voter, rows: Ints, labels: Ints, classes: int, folds: Ints) -> Floats:
    """[row, class], each by a classifier that saw no row of its fold."""
    p = np.zeros((len(rows), classes))
    for fold in np.unique(folds):
        fitted = np.random.default_rng(fold).permutation(np.flatnonzero(folds != fold))[:_MOST_FITTED]
        held, seen = np.flatnonzero(folds == fold), np.unique(labels[fitted])
        p[np.ix_(held, seen)] = 1
        if 1 < len(seen) < len(fitted):
            with warnings.catch_warnings(action="ignore"):  # of rare classes, and of fits that are cut short
                estimator = voter.estimator_for(labels[fitted])
                estimator.fit(voter.features[rows[fitted]], labels[fitted])
                p[np.ix_(held, seen)] = estimator.predict_proba(voter.features[rows[held]])
        alone = held[~np.isin(labels[held], seen)]  # no other fold knows their class, which is no fault
        p[alone, labels[alone]] = p[alone].max(axis=1)
    return np.log(np.nan_to_num(p) + voter.least)


def blended(logits: Sequence[Floats], labels: Ints, offered: Bools) -> Floats:
    """The probabilities of the true classes, under the weights that best explain the labels, some wrong."""
    from scipy.optimize import minimize

    parts = np.stack([own - own.mean(axis=1, keepdims=True) for own in logits]).astype(np.float32)
    parts /= np.maximum(parts.std(axis=(1, 2), keepdims=True), 1e-6)
    rows, by_chance = np.arange(len(labels)), _WRONG * _frequencies(labels, offered.shape[1])[labels]

    def probabilities(weights: Floats) -> Floats:
        return softmax(np.where(offered, np.tensordot(weights.astype(np.float32), parts, 1), -np.inf))

    def loss(weights: Floats) -> tuple[float, Floats]:
        p = probabilities(weights)
        right = (1 - _WRONG) * p[rows, labels].astype(float)
        slopes = parts[:, rows, labels] - np.einsum("vrc,rc->vr", parts, p)
        return -np.log(right + by_chance).mean(), -(slopes * right / (right + by_chance)).mean(axis=1)

    start, bounds = np.ones(len(parts)), [(0, 20)] * len(parts)
    best = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": 20})
    return probabilities(best.x).astype(float)


def true_classes(p: Floats, labels: Ints) -> Floats:
    """The probabilities once the row's own label is known too.

    How often each class is labelled as each other is estimated by expectation-maximisation, so that a pair of
    classes that people mix up needs less evidence. No row counts towards the estimate that it is judged by.
    """
    classes = p.shape[1]
    assumed = (1 - _WRONG) * np.eye(classes) + _WRONG * _frequencies(labels, classes)  # [true, label]
    prior = assumed * (weight := 2 * len(labels) / classes)
    likelihoods = assumed[:, labels].T
    for _ in range(_ROUNDS):
        posterior = _normalized(p * likelihoods)
        np.add.at(counts := np.zeros((classes, classes)), labels, posterior)  # [label, true]
        others = np.maximum(counts[labels] - posterior, 0)
        likelihoods = (others + prior[:, labels].T) / (counts.sum(axis=0) + weight)
    return _normalized(p * likelihoods)


def _frequencies(labels: Ints, classes: int) -> Floats:
    return _normalized(np.bincount(labels, minlength=classes).astype(float) + 1)


def _normalized(values: Floats) -> Floats:
    return values / np.maximum(values.sum(axis=-1, keepdims=True), 1e-300)
