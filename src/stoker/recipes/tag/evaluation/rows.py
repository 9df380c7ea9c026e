"""Where a model is wrong: each scored text, and the commonest confusions of labels."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from stoker.recipes.tag.data.documents import Document
from stoker.recipes.tag.data.portable.cutting import overlapping
from stoker.recipes.tag.data.portable.decoding import Floats
from stoker.recipes.tag.data.portable.units import Ints
from stoker.recipes.tag.data.windows import Encoded
from stoker.recipes.tag.evaluation import metrics
from stoker.report.pictures import Listing
from stoker.runs.files import digest_of
from stoker.runs.scored import ScoredRow

_MOST_CONFUSIONS = 15
_OTHER_LABEL = "another label"


def scored_rows(
    documents: Iterable[Document],
    texts: Iterable[str],
    found: Ints,
    data: Encoded,
    log_probs: Floats,
    labels: Sequence[str],
) -> Iterator[ScoredRow]:
    """A text's loss is the mean NLL of its words' tags, by the encoder alone."""
    names, size = [*labels, _OTHER_LABEL], len(data.starts)
    counts = metrics.count(found, data, lambda at, _: np.searchsorted(data.starts, at, "right") - 1, size)
    owners, known = (
        np.searchsorted(data.starts, data.words[:, 0], "right") - 1,
        data.tags < log_probs.shape[1],
    )
    losses = np.bincount(owners[known], -log_probs[known, data.tags[known]], size)
    words = np.bincount(owners[known], minlength=size)

    def within(spans: Ints, start: int, text: str) -> list[dict[str, Any]]:
        first, after = np.searchsorted(spans[:, 0], [start, start + len(text)])
        own = (spans[first:after] - [start, start, 0]).tolist()
        return [{"start": a, "end": b, "label": names[label], "text": text[a:b]} for a, b, label in own]

    def spelt(spans: list[dict[str, Any]]) -> str:
        return "; ".join(span["text"] + f" ({span['label']})" * (len(labels) > 1) for span in spans)

    for number, (document, text, start) in enumerate(zip(documents, texts, data.starts, strict=True)):
        true, given = (within(spans, start, text) for spans in (data.spans, found))
        sums = {
            f"{level}_f1": (2.0 * both, float(predicted + gold))
            for level, (both, predicted, gold) in zip(
                metrics.LEVELS[::-1], counts[number, ::-1].tolist(), strict=True
            )
        }
        line = {
            "place": document.place,
            "id": document.id,
            "text": text,
            "right": true == given,
            "loss": float(losses[number] / words[number]) if words[number] else None,
            "missed": spelt([span for span in true if span not in given]),
            "wrong": spelt([span for span in given if span not in true]),
            "answer": true,
            "prediction": given,
        }
        yield ScoredRow(digest_of([text, true]), document.place, text, spelt(true), spelt(given), sums, line)


def confusions(found: Ints, data: Encoded, labels: Sequence[str]) -> list[dict[str, Any]]:
    """What became of the true spans that were not found, and the predictions where there was none."""
    names, counts = [*labels, _OTHER_LABEL], Counter[tuple[str, str]]()
    for span, at in zip(data.spans.tolist(), overlapping(data.spans, found).tolist(), strict=True):
        if at < 0:
            counts[names[span[2]], "no span"] += 1
        elif (given := found[at].tolist()) != span:
            counts[names[span[2]], names[given[2]] + ", with other bounds" * (given[:2] != span[:2])] += 1
    counts.update(("no span", names[label]) for label in found[overlapping(found, data.spans) < 0, 2])
    commonest = sorted(counts, key=lambda pair: (-counts[pair], pair))[:_MOST_CONFUSIONS]
    return [{"answer": a, "prediction": b, "spans": counts[a, b]} for a, b in commonest]


def as_listings(confused: list[dict[str, Any]]) -> list[Listing]:
    rows = [[*own.values()] for own in confused]
    return [Listing("Commonest confusions", ["true span", "prediction", "spans"], rows, bars=2)] * bool(rows)
