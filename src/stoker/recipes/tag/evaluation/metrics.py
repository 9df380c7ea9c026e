"""Token and exact-span scores, with intervals from resampling articles."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.kit.verdicts import relation
from stoker.recipes.tag.data.portable.cutting import overlapping
from stoker.recipes.tag.data.portable.units import Ints
from stoker.recipes.tag.data.windows import Encoded

LEVELS = ("token", "span")
_RESAMPLES = 1000


def count(found: Ints, data: Encoded, by: Callable[[Ints, Ints], Ints], size: int) -> Ints:
    """[key, level, (right, found, true)], where `by(starts, labels)` gives keys below `size`."""
    found_labels, true_labels = (
        np.append(spans[:, 2], -1)[overlapping(data.tokens, spans)] for spans in (found, data.spans)
    )
    tokens = [
        (data.tokens[chosen, 0], labels[chosen])
        for labels, chosen in (
            (true_labels, (true_labels >= 0) & (found_labels == true_labels)),
            (found_labels, found_labels >= 0),
            (true_labels, true_labels >= 0),
        )
    ]
    nearest = np.append(data.spans, [[-1, -1, -1]], axis=0)[np.searchsorted(data.spans[:, 0], found[:, 0])]
    spans = [(s[:, 0], s[:, 2]) for s in (found[(nearest == found).all(axis=1)], found, data.spans)]
    counts = [np.bincount(by(starts, labels), minlength=size) for starts, labels in tokens + spans]
    return np.stack(counts, axis=1).reshape(size, 2, 3)


def total(found: Ints, data: Encoded) -> Ints:
    return count(found, data, lambda starts, _: np.zeros_like(starts), 1)[0]


def by_article(found: Ints, data: Encoded) -> Ints:
    articles, numbers = np.unique(data.articles, return_inverse=True)
    return count(
        found, data, lambda at, _: numbers[np.searchsorted(data.starts, at, "right") - 1], len(articles)
    )


def by_label(found: Ints, data: Encoded, labels: Sequence[str]) -> dict[str, dict[str, float]]:
    counts = count(found, data, lambda _, label: label, len(labels) + 1)
    return {
        label: scores(row) | {"spans": int(row[1, 2])} for label, row in zip(labels, counts, strict=False)
    }


def f1(counts: Ints) -> NDArray[np.float64]:
    return 2 * counts[..., 0] / np.maximum(1, counts[..., 1] + counts[..., 2])


def scores(counts: Ints) -> dict[str, float]:
    return {
        f"{level}_{name}": float(value)
        for level, row in zip(LEVELS, counts, strict=True)
        for name, value in (
            ("precision", row[0] / max(1, row[1])),
            ("recall", row[0] / max(1, row[2])),
            ("f1", f1(row)),
        )
    }


def best_threshold(find: Callable[[float], Ints], data: Encoded, thresholds: Iterable[float]) -> float:
    """For the mean of token F1 and span F1. Of equals, the nearest to a half."""
    return max(thresholds, key=lambda value: (f1(total(find(value), data)).mean(), -abs(value - 0.5)))


def _resampled_f1(counts: Ints) -> NDArray[np.float64]:
    """[resample, level]. The draws depend only on the number of articles, so two models' are paired."""
    chance, flat = np.random.default_rng(0), counts.reshape(len(counts), -1)
    draws = (
        np.bincount(chance.integers(len(flat), size=len(flat)), minlength=len(flat))
        for _ in range(_RESAMPLES)
    )
    return f1(np.array([times @ flat for times in draws]).reshape(-1, 2, 3))


def report(found: Ints, data: Encoded, labels: Sequence[str], split: str) -> dict[str, Any]:
    counts = by_article(found, data)
    bounds = np.quantile(_resampled_f1(counts), [0.025, 0.975], axis=0).T.tolist()
    return {
        "metrics": scores(counts.sum(axis=0)),
        "intervals": {
            f"{level}_f1": pair for level, pair in zip(LEVELS, bounds, strict=True) if len(counts) > 1
        },
        "by_label": by_label(found, data, labels),
        "scored_on": {"split": split, "rows": len(data.starts), "unit": "texts", "spans": len(data.spans)},
    }


def compare(found: Ints, baseline: Ints, data: Encoded) -> dict[str, Any]:
    """The model's span F1 less the dictionary's, on the same articles."""
    ours, theirs = by_article(found, data), by_article(baseline, data)
    gain = float(f1(ours.sum(axis=0))[1] - f1(theirs.sum(axis=0))[1])
    if len(ours) < 2:
        return {"gain": gain, "verdict": "One article is too few to compare the model with the dictionary."}
    low, high = np.quantile((_resampled_f1(ours) - _resampled_f1(theirs))[:, 1], [0.025, 0.975]).tolist()
    verdict = (
        f"The model {relation(low, high)} the dictionary: {gain:+.3f} span F1 "
        f"(95% interval {low:+.3f} to {high:+.3f})."
    )
    return {"gain": gain, "gain_interval": [low, high], "verdict": verdict}
