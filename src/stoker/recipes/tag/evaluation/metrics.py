"""Token and exact-span scores, with intervals from resampling articles."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from stoker.kit.bootstrap import bootstrap
from stoker.kit.summary import ScoredOn, Summary, Verdict
from stoker.recipes.tag.data.portable.cutting import overlapping
from stoker.recipes.tag.data.portable.units import Ints
from stoker.recipes.tag.data.windows import Encoded

LEVELS = ("token", "span")


def count(found: Ints, data: Encoded, by: Callable[[Ints, Ints], Ints], size: int) -> Ints:
    """[key, level, (true positives, predicted, gold)]; `by(starts, labels)` gives keys below `size`."""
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


def calibration_error(scores: NDArray[np.float64], right: NDArray[np.bool_]) -> float:
    """How far the spans' scores are from the fraction that is right, in ten bins of equal width."""
    gaps = np.bincount((scores * 10).astype(int).clip(max=9), scores - right)
    return float(np.abs(gaps).sum() / max(1, len(scores)))


def best_threshold(find: Callable[[float], Ints], data: Encoded, thresholds: Iterable[float]) -> float:
    """The one with the best mean of token F1 and span F1. A tie goes to the nearest to 0.5."""
    return max(thresholds, key=lambda value: (f1(total(find(value), data)).mean(), -abs(value - 0.5)))


def report(found: Ints, data: Encoded, labels: Sequence[str], split: str) -> Summary:
    counts = by_article(found, data)
    bounds = bootstrap(lambda articles: f1(counts[articles].sum(axis=0)).tolist(), len(counts))
    return Summary(
        scores(counts.sum(axis=0)),
        ScoredOn(split, len(data.starts), "texts", {"spans": len(data.spans)}),
        intervals={
            f"{level}_f1": pair for level, pair in zip(LEVELS, bounds, strict=True) if len(counts) > 1
        },
        details={"by_label": by_label(found, data, labels)},
    )


def compare(found: Ints, baseline: Ints, data: Encoded) -> Verdict:
    """The model's span F1 minus the dictionary's, on the same articles."""
    ours, theirs = (by_article(spans, data)[:, LEVELS.index("span")] for spans in (found, baseline))

    def gain(articles: Ints | slice = slice(None)) -> float:
        return float(f1(ours[articles].sum(axis=0)) - f1(theirs[articles].sum(axis=0)))

    if len(ours) < 2:
        return Verdict("One article is too few to compare the model with the dictionary.", gain())
    [interval] = bootstrap(lambda articles: [gain(articles)], len(ours))
    return Verdict.of_gain(gain(), interval, "the dictionary", "span F1")
