"""From documents to the encoder's windows. Training, scoring and prediction share every line."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import regex
from numpy.typing import NDArray

from stoker.errors import InputError
from stoker.inputs.cache import Arrays, Ragged, Writer, key_of
from stoker.recipes.tag.documents import Document, Span
from stoker.runs.files import digest_of

Ints = NDArray[np.int64]

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# Letters and digits with their marks; or one character as a reader sees it, such as a joined emoji.
_WORD = regex.compile(
    rf"(?V1)[[\p{{L}}\p{{N}}_]--[{_UNSPACED}]][[\w\p{{N}}\u00ad]--[{_UNSPACED}]]*|(?![\s\p{{Cc}}\p{{Cf}}])\X"
)
_PARAGRAPH_BREAK = re.compile(r"\n[ \t\r]*\n")


@dataclass(frozen=True)
class Encoded:
    """Documents end to end. Offsets count characters from the start of the first."""

    windows: Ragged
    """Token ids, with the encoder's special tokens."""
    places: Ragged
    """For each window, where the words that it answers for begin. Every word has one such window."""
    words: Ints
    """[word, (start, end)]"""
    keys: Ints
    """A hash of each word, whatever its case."""
    firsts: NDArray[np.bool_]
    """The words into which no span may run on."""
    tags: NDArray[np.int32]
    """0 outside a span; 1 + 2 × label on its first word, and 2 + 2 × label on the others."""
    tokens: Ints
    """[token, (start, end)]: what token scores count. These are the file's own tokens, if it has any."""
    spans: Ints
    """[span, (start, end, label)]"""
    starts: Ints
    """Of each document."""
    articles: Ints
    """A hash of each document's article."""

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


def overlapping(ranges: Ints, spans: Ints) -> Ints:
    """For each range, the first of the sorted `spans` that it overlaps, or -1."""
    if not len(spans):
        return np.full(len(ranges), -1)
    after = np.minimum(np.searchsorted(spans[:, 1], ranges[:, 0], side="right"), len(spans) - 1)
    return np.where((spans[after, 0] < ranges[:, 1]) & (ranges[:, 0] < spans[after, 1]), after, -1)


def _pairs(values: Any, width: int = 2) -> Ints:
    return np.array(values, np.int64).reshape(-1, width)


class Windower:
    def __init__(self, tokenizer: Any, max_tokens: int, vocabulary: int, labels: Sequence[str]) -> None:
        self._tokenizer = type(tokenizer).from_str(tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # "[SEP]" in a user's text is text
        sample = self._tokenizer.encode("a")
        real = np.flatnonzero(np.array(sample.special_tokens_mask) == 0)
        self._before, self._after = sample.ids[: real[0]], sample.ids[real[-1] + 1 :]
        self._room = max_tokens - len(self._before) - len(self._after)
        self._vocabulary, self._labels = vocabulary, {label: number for number, label in enumerate(labels)}
        self.digest = digest_of([self._tokenizer.to_str(), max_tokens, vocabulary, list(labels)])

    def spell_out(self, document: Document) -> tuple[Document, Ints, Ints]:
        """A pre-tokenised window with its pieces for a text; and its ids and offsets."""
        ids = document.ids or []
        if beyond := [id_ for id_ in ids if not 0 <= id_ < self._vocabulary]:
            raise InputError(
                f"{document.place}: the id {beyond[0]} is beyond the encoder's {self._vocabulary:,} tokens. "
                "Name the --encoder whose tokenizer made these windows."
            )
        first = len(self._before) * (ids[: len(self._before)] == self._before)
        last = len(ids) - len(self._after) * (ids[len(ids) - len(self._after) :] == self._after)
        pieces = [self._tokenizer.id_to_token(id_) or "?" for id_ in ids[first:last]]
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
        """With offsets from `start`; and the texts. Unknown labels get the number after the last."""
        safe = [document.text.encode(errors="replace").decode() for document in documents]  # lone surrogates
        parts, texts = [], []
        for document, found in zip(
            documents, self._tokenizer.encode_batch(safe, add_special_tokens=False), strict=True
        ):
            ids, offsets = np.array(found.ids, np.int64), _pairs(found.offsets)
            if document.ids is not None:
                document, ids, offsets = self.spell_out(document)
            parts.append(self._encode(document, ids, offsets, start))
            texts.append(document.text)
            start += len(document.text) + 1
        windows, places = (Ragged.of((row for part in parts for row in part[n]), np.int32) for n in (0, 1))
        return Encoded(windows, places, *map(np.concatenate, list(zip(*parts, strict=True))[2:])), texts

    def _encode(self, document: Document, ids: Ints, offsets: Ints, start: int) -> tuple[Any, ...]:
        text = document.text
        words = _pairs([w.span() for w in _WORD.finditer(text)] if document.words is None else document.words)
        # Offsets may overlap or take in a leading space, and a character may have no token at all.
        marked = np.flatnonzero([bool(text[begin:end].strip()) for begin, end in offsets.tolist()])
        reach = np.stack([offsets[marked, 0], np.maximum.accumulate(offsets[marked, 1])], axis=1)
        owners = overlapping(words, reach)
        words, owners = words[owners >= 0], marked[owners[owners >= 0]]

        breaks = np.unique(
            np.searchsorted(words[:, 0], [found.end() for found in _PARAGRAPH_BREAK.finditer(text)])
        )
        breaks = breaks[(breaks > 0) & (breaks < len(words))]
        firsts = np.arange(len(words)) == 0
        firsts[breaks] = document.is_article
        # Many tokenizers drop line breaks, so a separator marks each paragraph's end.
        last_words = words[breaks - 1] if self._after else words[:0]
        ends = np.unique(marked[np.searchsorted(reach[:, 0], last_words[:, 1]) - 1] + 1)
        ids, owners = (
            np.insert(ids, ends, self._after[-1:] or 0),
            owners + np.searchsorted(ends, owners, "right"),
        )

        windows, places = [], []
        for begin, end, own_begin, own_end in cut(len(ids), ends + np.arange(len(ends)), self._room):
            own = owners[np.searchsorted(owners, own_begin) : np.searchsorted(owners, own_end)]
            if len(own):
                windows.append(np.concatenate([self._before, ids[begin:end], self._after]))
                places.append(own - begin + len(self._before))

        spans = _pairs(
            [(s.start, s.end, self._labels.get(s.label, len(self._labels))) for s in document.spans], 3
        )
        within = overlapping(words, spans)
        begins = np.diff(within, prepend=-1) != 0
        tags = np.where(within < 0, 0, 2 + 2 * np.append(spans[:, 2], 0)[within] - begins).astype(np.int32)
        keys = np.array([key_of(text[begin:end].casefold()) for begin, end in words.tolist()], np.int64)
        tokens = offsets[marked] if document.words is None else _pairs(document.words)
        shifted = words + start, keys, firsts, tags, tokens + start, spans + np.array([start, start, 0])
        return windows, places, *shifted, np.array([start]), np.array([article_key(document)])


def cut(count: int, separators: Ints, room: int) -> Iterator[tuple[int, int, int, int]]:
    """Windows over `count` tokens: each one's range, and the range that it answers for.

    A window ends with a paragraph if one ends in its second half. Otherwise the next overlaps it by a
    quarter, so that every word has context on both sides.
    """
    begin = own_begin = 0
    while begin + room < count:
        end = begin + room
        last = int(np.searchsorted(separators, end, side="right")) - 1
        if last >= 0 and separators[last] >= begin + room // 2:
            end = int(separators[last])
            yield begin, end, own_begin, end
            begin = own_begin = end + 1
        else:
            yield begin, end, own_begin, end - room // 8
            begin, own_begin = end - room // 4, end - room // 8
    yield begin, count, own_begin, count
