"""The report's pictures: some held-out passages with their spans, and scores by threshold."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from stoker.recipes.tag.data.portable.units import Ints
from stoker.recipes.tag.data.windows import Encoded
from stoker.recipes.tag.evaluation import metrics
from stoker.report.pictures import Chart, Passages, Series, Stretch

_PASSAGES = 8
_CHARACTERS = 700
_CHARACTERS_BEFORE = 100


def passages(texts: Iterable[str], found: Ints, data: Encoded, labels: Sequence[str]) -> Passages:
    """Excerpts of the first texts that have a gold or predicted span, from shortly before it."""
    names = [*labels, "another label"]

    def marked() -> Iterator[list[Stretch]]:
        for text, start in zip(texts, data.starts.tolist(), strict=True):
            ours, true = (_within(spans, start, start + len(text)) for spans in (found, data.spans))
            if ours or true:
                yield list(_stretches(text, ours, true, names))

    return Passages("Spans in the first held-out texts", list(itertools.islice(marked(), _PASSAGES)))


def _within(spans: Ints, start: int, end: int) -> set[tuple[int, ...]]:
    own = spans[np.searchsorted(spans[:, 0], start) : np.searchsorted(spans[:, 0], end)]
    return set(map(tuple, (own - [start, start, 0]).tolist()))


def _stretches(
    text: str, found: set[tuple[int, ...]], true: set[tuple[int, ...]], names: Sequence[str]
) -> Iterator[Stretch]:
    """A wrongly predicted span hides the part of a gold span that it covers."""
    first = min(found | true)[0]
    begin = (
        0 if first <= _CHARACTERS_BEFORE else text.find(" ", first - _CHARACTERS_BEFORE, first) + 1 or first
    )
    end = min(len(text), begin + _CHARACTERS)
    owners: list[tuple[int, ...] | None] = [None] * (end - begin)
    for span in (*(true - found), *found):
        for at in range(span[0], min(span[1], end)):
            owners[at - begin] = span
    yield Stretch("… " * bool(begin))
    for owner, pairs in itertools.groupby(zip(owners, text[begin:end], strict=True), lambda pair: pair[0]):
        part = "".join(letter for _, letter in pairs)
        if owner is None:
            yield Stretch(part)
        else:
            label = names[owner[2]] * (len(names) > 2)
            yield Stretch(
                part, "missed" if owner not in found else "right" if owner in true else "wrong", label
            )
    yield Stretch(" …" * (end < len(text)))


def threshold_curves(
    find: Callable[[float], Ints], data: Encoded, thresholds: Sequence[float], chosen: float
) -> Chart:
    scores = [metrics.scores(metrics.total(find(threshold), data)) for threshold in thresholds]
    series = [
        Series.of(name, thresholds, [own[f"span_{name.lower()}"] for own in scores])
        for name in ("F1", "precision", "recall")
    ]
    marker = Series.of("", [chosen] * 2, [0, 1], "dashed")
    return Chart(
        "Exact spans on validation, by threshold", "threshold (dashed is chosen)", "", [*series, marker]
    )
