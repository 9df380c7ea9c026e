"""From documents to the encoder's windows. Training, evaluation and prediction all use this code."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import InputError
from stoker.inputs.cache import Arrays, Ragged, Writer, key_of
from stoker.inputs.names import folded
from stoker.recipes.tag.data.documents import Document, Span, joined
from stoker.recipes.tag.data.portable.cutting import Cutter, overlapping
from stoker.recipes.tag.data.portable.units import Form, Ints, Normal, Units, pairs
from stoker.runs.files import digest_of


@dataclass(frozen=True)
class Encoded:
    """Documents, concatenated. Offsets count characters from the start of the first."""

    windows: Ragged
    """Token ids, with the encoder's special tokens."""
    places: Ragged
    """For each window, the token positions of the words that it predicts. One window predicts each word."""
    words: Ints
    """[word, (start, end)]. Where a model tags characters, each counts as a word."""
    keys: Ints
    """A hash of each word, whatever its case."""
    firsts: NDArray[np.bool_]
    """The words that cannot continue a span: the first of a text, or of an article's paragraph."""
    tags: NDArray[np.int32]
    """0 outside a span; 1 + 2 × label on its first word, and 2 + 2 × label on the others."""
    tokens: Ints
    """[token, (start, end)]: the units of token-level metrics. They are the file's own tokens, if any."""
    spans: Ints
    """[span, (start, end, label)]"""
    starts: Ints
    """Of each document."""
    articles: Ints
    """A hash of each document's article."""

    def windows_with_spans(self) -> Ints:
        starts = self.places.starts
        filled = np.flatnonzero(np.diff(starts))
        return filled[np.maximum.reduceat(self.tags, starts[filled]) > 0]

    def shifted(self, start: int) -> "Encoded":
        """With offsets from `start`."""
        moved = {name: getattr(self, name) + start for name in ("words", "tokens", "starts")}
        return dataclasses.replace(self, spans=self.spans + np.array([start, start, 0]), **moved)

    def write(self, writer: Writer) -> None:
        for name, value in vars(self).items():
            (writer.add_ragged if isinstance(value, Ragged) else writer.add)(name, value)

    @classmethod
    def stored(cls, arrays: Arrays) -> "Encoded":
        names = [field.name for field in dataclasses.fields(cls)]
        values: list[Any] = [Ragged.named(arrays, n) if f"{n}_starts" in arrays else arrays[n] for n in names]
        return cls(*values)


def article_key(document: Document) -> int:
    return key_of(document.article or str(document.ids or " ".join(document.text.casefold().split())))


class Windower:
    def __init__(
        self,
        tokenizer: Any,
        max_tokens: int,
        vocabulary: int,
        labels: Sequence[str],
        form: Form = "NFKC",
        units: Units = "words",
    ) -> None:
        self._cutter, self._vocabulary, self._labels = Cutter(tokenizer, max_tokens), vocabulary, list(labels)
        self._form, self._units = form, units
        # A model of format 1 may have several spellings of a label, which then keep their own numbers.
        self._numbers = {spell(name): n for spell in (folded, str) for n, name in enumerate(labels)}
        settings = [max_tokens, vocabulary, self._labels, form, units]
        self.digest = digest_of([self._cutter.tokenizer.to_str(), *settings])

    def label_id(self, label: str) -> int:
        """A label's id. An unknown label gets the id after the last."""
        return self._numbers.get(label, self._numbers.get(folded(label), len(self._labels)))

    def text_of(self, document: Document) -> str:
        """The text that the document's offsets refer to."""
        return (
            as_tagged(document, self._units) if document.ids is None else self._spell_out(document)[0]
        ).text

    def _spell_out(self, document: Document) -> tuple[Document, Ints, Ints]:
        """Give a pre-tokenised window its tokens as a text. Also returns its ids and offsets."""
        ids, before, after = document.ids or [], self._cutter.before, self._cutter.after
        if beyond := [id_ for id_ in ids if not 0 <= id_ < self._vocabulary]:
            raise InputError(
                f"{document.place}: the id {beyond[0]} is beyond the encoder's {self._vocabulary:,} tokens. "
                "Name the --encoder whose tokenizer made these windows."
            )
        first = len(before) * (ids[: len(before)] == before)
        last = len(ids) - len(after) * (ids[len(ids) - len(after) :] == after)
        pieces = [self._cutter.tokenizer.id_to_token(id_) or "?" for id_ in ids[first:last]]
        ends = np.cumsum([len(piece) + 1 for piece in pieces], dtype=np.int64) - 1
        offsets = np.stack([ends - np.array([len(piece) for piece in pieces], np.int64), ends], axis=1)
        given = range(first, last) if document.words is None else (at for at, _ in document.words)
        words = [(int(offsets[at - first, 0]), int(ends[at - first])) for at in given if first <= at < last]
        spans = [
            Span(int(offsets[max(start, first) - first, 0]), int(ends[min(end, last) - first - 1]), label)
            for start, end, label in document.spans
            if max(start, first) < min(end, last)
        ]
        spelt = dataclasses.replace(document, text=" ".join(pieces), words=words, spans=spans)
        return spelt, np.array(ids[first:last], np.int64), offsets

    def encode(self, documents: Sequence[Document], start: int = 0) -> tuple[Encoded, list[str]]:
        """The encoded documents, with offsets from `start`, and their texts."""
        documents = [as_tagged(document, self._units) for document in documents]
        normals = [Normal.of(document.text, self._form) for document in documents]
        tokenised = self._cutter.tokenizer.encode_batch([n.text for n in normals], add_special_tokens=False)
        parts, texts = [], []
        for document, normal, found in zip(documents, normals, tokenised, strict=True):
            ids, offsets = np.array(found.ids, np.int64), pairs(found.offsets)
            if document.ids is not None:
                document, ids, offsets = self._spell_out(document)
                normal = Normal.of(document.text, None)
            parts.append(self._encode(document, normal, ids, offsets, start))
            texts.append(document.text)
            start += len(document.text) + 1
        windows, places = (Ragged.of((row for part in parts for row in part[n]), np.int32) for n in (0, 1))
        return Encoded(windows, places, *map(np.concatenate, list(zip(*parts, strict=True))[2:])), texts

    def _encode(
        self, document: Document, normal: Normal, ids: Ints, offsets: Ints, start: int
    ) -> tuple[Any, ...]:
        own = None if document.words is None else pairs(document.words)
        units = normal.units(self._units) if own is None else normal.from_given(own)
        cut = self._cutter.cut(normal.text, ids, offsets, units)
        words = normal.to_given(cut.units)
        firsts = np.arange(len(words)) == 0
        firsts[cut.breaks] = document.is_article

        spans = pairs([(span.start, span.end, self.label_id(span.label)) for span in document.spans], 3)
        within = overlapping(words, spans)
        begins = np.diff(within, prepend=-1) != 0
        tags = np.where(within < 0, 0, 2 + 2 * np.append(spans[:, 2], 0)[within] - begins).astype(np.int32)
        spelt = (normal.text[begin:end].casefold() for begin, end in cut.units.tolist())
        keys = np.fromiter(map(key_of, spelt), np.int64)
        tokens = normal.to_given(cut.tokens) if own is None else own
        shifted = words + start, keys, firsts, tags, tokens + start, spans + np.array([start, start, 0])
        return cut.windows, cut.positions, *shifted, np.array([start]), np.array([article_key(document)])


def as_tagged(document: Document, units: Units) -> Document:
    return joined(document) if units == "characters" else document
