"""The rows of a run that began in format 1, which goes on with them."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import xxhash

from stoker.inputs.sniffing import Sniffed
from stoker.kit.holdout import Mask
from stoker.recipes.tag.data import reading
from stoker.recipes.tag.data.conll import NEW_DOCUMENT, Layout
from stoker.recipes.tag.data.documents import Document, from_record
from stoker.recipes.tag.data.windows import article_key

_MOST_HELD_OUT = 2000


class Reader(reading.Reader):
    """It takes rejected rows too, and a line's last column for its tag."""

    def _layout(self, found: Sniffed) -> Layout | None:
        layout = super()._layout(found)
        return layout and dataclasses.replace(layout, tag=-1)

    def _records(self, found: Sniffed) -> Iterator[Document]:
        for number, (line, record) in enumerate(found.records(), 1):
            yield from_record(
                record, number, f"{found.file.name}, {found.unit} {line}", self.label_names, True
            )


def choose(train: Iterable[Document], sizes: Mapping[str, int]) -> dict[str, Mask]:
    """A tenth of the articles with spans and a tenth of the others are for validation, unless it is given."""
    chosen = {name: np.ones(size, bool) for name, size in sizes.items()}
    if "val" in chosen:
        return chosen
    facts = (
        (article_key(d), article_key(dataclasses.replace(d, article=None)), bool(d.spans))
        for d in map(_as_it_was_read, train)
    )
    articles, texts, has_spans = map(np.array, zip(*facts, strict=True))
    marked = np.unique(articles[has_spans])
    others = np.setdiff1d(articles, marked)
    fraction = min(0.1, _MOST_HELD_OUT / (len(marked) + len(others)))
    held = np.isin(
        articles, [*marked[: max(1, round(fraction * len(marked)))], *others[: int(fraction * len(others))]]
    )
    copies = np.isin(texts, texts[held]) & ~held
    copies &= (has_spans & ~held & ~copies).any()
    return chosen | {"train": ~held & ~copies, "val": held}


def fingerprint(documents: Iterable[Document]) -> str:
    contents = (
        json.dumps([d.text, d.spans, d.words, d.ids, d.article, d.is_article]).encode()
        for d in map(_as_it_was_read, documents)
    )
    digests = np.fromiter(map(xxhash.xxh3_64_intdigest, contents), np.uint64)
    return f"{len(digests)} texts, {xxhash.xxh3_64_hexdigest(digests.data)}"


def _as_it_was_read(document: Document) -> Document:
    is_new = (document.article or "").startswith(NEW_DOCUMENT)
    return dataclasses.replace(document, article=None) if is_new else document
