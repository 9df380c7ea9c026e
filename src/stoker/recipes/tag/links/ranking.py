"""A softmax over a span's likeliest targets and "none": a linear model, plus one small hidden layer."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import optimize, special

from stoker.recipes.tag.data.portable.decoding import Floats

# Each feature's weight in choosing the likeliest targets, which is also where fitting starts.
DEFAULTS = {
    "bias": -7.0,
    "known_phrase": -1.0,
    "share_of_phrase": 5.5,
    "times_of_phrase": 0.5,
    "times": 0.2,
    "anchors": 2.0,
    "contexts": 3.0,
    "name": 3.0,
    "last_part": 2.5,
    "is_title": 2.0,
    "name_in_context": 8.0,
    "has_number": -2.0,
    "same_number": 3.0,
    "in_similar_articles": 1.0,
    "days_apart": -0.5,
    "is_later": -3.0,
    "is_page": 1.0,
    "is_part": -0.5,
    "depth": -0.5,
}
_HIDDEN = 12
_PULL_TO_DEFAULTS, _PULL_TO_ZERO = 1.0, 3.0
_ITERATIONS = 200


@dataclass(frozen=True)
class Ranker:
    linear: list[float] = field(default_factory=lambda: [*DEFAULTS.values()])
    hidden: list[list[float]] = field(default_factory=lambda: [[] for _ in DEFAULTS])
    outputs: list[float] = field(default_factory=list)

    def probabilities(self, features: Floats, allowed: Any) -> Any:
        """[mention, target]. What they leave of 1 is the probability that none of the targets is right."""
        return np.exp(_forward(features, allowed, *map(np.array, vars(self).values()))[1][:, :-1])


def _forward(features: Floats, allowed: Any, linear: Any, hidden: Any, outputs: Any) -> tuple[Any, Any]:
    rows = features.reshape(-1, len(linear))
    states = np.tanh(rows @ hidden)
    logits = np.where(allowed, (rows @ linear + states @ outputs).reshape(allowed.shape), -np.inf)
    return states, special.log_softmax(np.pad(logits, [(0, 0), (0, 1)]), axis=1)


def _unpacked(weights: Any) -> tuple[Any, Any, Any]:
    count = len(DEFAULTS)
    return weights[:count], weights[count:-_HIDDEN].reshape(count, _HIDDEN), weights[-_HIDDEN:]


def loss_and_gradient(weights: Any, features: Floats, allowed: Any, is_right: Any) -> tuple[float, Any]:
    """With few links, the penalty keeps the linear weights near their defaults, and the others near 0."""
    (linear, hidden, outputs), rows = (
        _unpacked(weights.astype(features.dtype)),
        features.reshape(-1, len(DEFAULTS)),
    )
    states, log_probs = _forward(features, allowed, linear, hidden, outputs)
    errors = (np.exp(log_probs[:, :-1]) - is_right).ravel()
    of_hidden = rows.T @ (errors[:, None] * (1 - states * states)) * outputs
    gradient = np.concatenate([errors @ rows, of_hidden.ravel(), errors @ states])
    moved = np.append(linear - [*DEFAULTS.values()], weights[len(linear) :])
    pulls = np.where(np.arange(len(weights)) < len(linear), _PULL_TO_DEFAULTS, _PULL_TO_ZERO)
    likelihood = log_probs[np.column_stack([is_right, ~is_right.any(axis=1)])].sum(dtype=float)
    return pulls @ moved**2 / 2 - likelihood, gradient + pulls * moved


def fit_ranker(features: Floats, allowed: Any, is_right: Any) -> Ranker:
    """From [mention, target, feature], and two masks of [mention, target]."""
    start = np.append(
        [*DEFAULTS.values()], np.random.default_rng(0).normal(0, 0.1, (len(DEFAULTS) + 1) * _HIDDEN)
    )
    found = optimize.minimize(
        loss_and_gradient,
        start,
        (features, allowed, is_right),
        "L-BFGS-B",
        True,
        options={"maxiter": _ITERATIONS},
    )
    return Ranker(*(part.tolist() for part in _unpacked(found.x)))
