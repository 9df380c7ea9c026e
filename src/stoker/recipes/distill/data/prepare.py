"""The corpus: tokenised once into the cache, and its windows less those that are held out."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from stoker.errors import InputError, listing
from stoker.inputs.cache import Entry, Ragged, Writer, key_of, streamed
from stoker.inputs.chunks import in_chunks
from stoker.kit.holdout import Keys, quantile_of
from stoker.kit.lineage import Trained
from stoker.recipes.distill.data.reading import Reader
from stoker.recipes.distill.data.sources import Source
from stoker.recipes.distill.data.vocabulary import Vocabulary
from stoker.recipes.distill.data.windows import Ids, Windower, passages
from stoker.runs.files import digest_of

NO_KEYS: Keys = np.empty(0, np.int64)
_BLOCK = 1 << 18
# The run's record of its training texts is kept in memory. Beyond this many windows it holds a sample.
_MOST_LISTED = 1 << 21


def tokenized(source: Source, windower: Windower, encoding: str | None, kind: type[Reader] = Reader) -> Entry:
    """Each array has a row for each window. Only a text's first window has the text."""
    reader, tokenizer = kind(source, encoding), windower.tokenizer

    def write(writer: Writer) -> dict[str, Any]:
        digest, texts, long = xxhash.xxh3_64(), 0, 0
        counts = np.zeros(max(tokenizer.get_vocab().values()) + 1, np.int64)
        placed = (
            (part, document, reader.place)
            for row in reader.documents()
            for document in [reader.key("\n".join(row))]
            for text in row
            for part in passages(text)
        )
        for triples in in_chunks(placed, characters=lambda triple: len(triple[0])):
            chunk, documents, places = zip(*triples, strict=True)
            cut = [windower.cut(ids) for ids in windower.ids(chunk)]
            windows, each = Ragged.of(itertools.chain.from_iterable(cut), np.int32), list(map(len, cut))
            keys = np.array([reader.key(text) for text in chunk], np.int64)
            writer.add_ragged("windows", windows)
            writer.add("keys", keys.repeat(each))
            writer.add_ragged("places", Ragged.of_texts(places).take(np.arange(len(chunk)).repeat(each)))
            writer.add("documents", np.array(documents, np.int64).repeat(each))
            firsts = (text * (n == 0) for text, count in zip(chunk, each, strict=True) for n in range(count))
            writer.add_ragged("texts", Ragged.of_texts(firsts))
            digest.update(np.array([key_of(text) for text in chunk], np.int64).data)
            counts += np.bincount(windows.values, minlength=len(counts))
            texts, long = texts + sum(n > 0 for n in each), long + sum(n > 1 for n in each)
        if not texts:
            raise InputError(f"{source.name} holds no text.")
        writer.add("counts", counts)
        told = f"{source.name}: {texts:,} texts, {writer.length('windows'):,} tokens"
        told += f"; {long:,} long texts are read in several windows" if long else ""
        facts = {"texts": texts, "fingerprint": digest.hexdigest(), "fields": sorted(reader.found)}
        return facts | {"notes": [*reader.notes(), told]}

    settings = [kind is Reader, digest_of(tokenizer.to_str()), windower.max_tokens]
    return streamed("corpus", [reader.cache_key(), *settings], write)


def blocks(entry: Entry) -> Iterator[tuple[int, Keys, Keys]]:
    """Its windows in blocks: the block's first index, and the keys of the windows' texts and documents."""
    keys, documents = entry.arrays["keys"], entry.arrays["documents"]
    for at in range(0, len(keys), _BLOCK):
        yield at, keys[at : at + _BLOCK], documents[at : at + _BLOCK]


def window_indices(entry: Entry, texts: Keys, documents: Keys = NO_KEYS) -> NDArray[np.int64]:
    """The indices of the windows of these texts and documents."""
    found = (at + np.flatnonzero(np.isin(t, texts) | np.isin(d, documents)) for at, t, d in blocks(entry))
    return np.concatenate(list(found))


class Part:
    """One source's windows, less those that are `held` out."""

    def __init__(self, entry: Entry, weight: float, held: NDArray[np.int64]) -> None:
        self._entry, self.held = entry, held
        self.windows, keys = Ragged.named(entry.arrays, "windows"), entry.arrays["keys"]
        self.places = Ragged.named(entry.arrays, "places")
        self._kept_before = held - np.arange(len(held))
        counts = entry.arrays["counts"]
        self.counts = counts - np.bincount(self.windows.take(held).values, minlength=len(counts))
        self.size = len(keys) - len(held)
        self.turns = max(1, round(weight * self.size)) if self.size else 0
        """How many items of an epoch come from this source: its size times its weight."""

    def window_at(self, turn: int) -> int:
        """Each window comes up `weight` times an epoch. A weight's fractional part is drawn at random."""
        whole = turn < self.turns - self.turns % self.size
        row = turn % self.size if whole else np.random.randint(self.size)
        return row + int(np.searchsorted(self._kept_before, row, side="right"))

    def keys(self, below: float) -> Iterator[Keys]:
        """Of the training texts, up to that quantile."""
        for at, keys, _ in blocks(self._entry):
            kept = np.delete(keys, self.held[(self.held >= at) & (self.held < at + len(keys))] - at)
            yield kept[quantile_of(kept) <= below]


@dataclass(frozen=True)
class Corpus:
    parts: list[Part]
    fingerprint: str

    @classmethod
    def of(
        cls, sources: Sequence[Source], entries: Sequence[Entry], texts: Keys, documents: Keys
    ) -> "Corpus":
        """Without those texts, wherever they occur, and without those documents."""
        weighted = [(entry, source.weight) for entry, source in zip(entries, sources, strict=True)]
        parts = [Part(entry, weight, window_indices(entry, texts, documents)) for entry, weight in weighted]
        if not any(part.size for part in parts):
            raise InputError(
                f"{listing(source.name for source in sources)}: no text is left to train on beside those "
                "that are held out, or are in --val or --test. A line or a row is one text; give more."
            )
        return cls(parts, digest_of([(entry.facts["fingerprint"], weight) for entry, weight in weighted]))

    def sizes(self) -> str:
        kept, held = sum(part.size for part in self.parts), sum(len(part.held) for part in self.parts)
        return f"Windows: {kept:,} train, {held:,} held out"

    def trained(self) -> Trained:
        below = min(1.0, _MOST_LISTED / sum(part.size for part in self.parts))
        keys = np.concatenate([keys for part in self.parts for keys in part.keys(below)])
        keys.sort()
        return Trained(keys, below)

    @property
    def counts(self) -> NDArray[np.int64]:
        """How often each of the teacher's tokens occurs in the training windows."""
        return np.sum([part.counts for part in self.parts], axis=0)


class Rows:
    """The training dataset: windows in the student's token ids."""

    def __init__(self, corpus: Corpus, vocabulary: Vocabulary, windower: Windower) -> None:
        self._parts, self._vocabulary = corpus.parts, vocabulary
        self._ends = np.cumsum([part.turns for part in corpus.parts])
        self._max_tokens, self._closing = windower.max_tokens, len(windower.after)
        self.fingerprint = digest_of([corpus.fingerprint, vocabulary.teacher_ids.tolist()])
        tokens = sum(part.counts.sum() * part.turns / part.size for part in corpus.parts if part.size)
        self.mean_length = float(tokens / len(self))

    def __len__(self) -> int:
        return int(self._ends[-1])

    def _locate(self, row: int) -> tuple[Part, int]:
        number = int(np.searchsorted(self._ends, row, side="right"))
        part = self._parts[number]
        return part, part.window_at(row - int(self._ends[number]) + part.turns)

    def place(self, row: int) -> str:
        part, window = self._locate(row)
        return part.places.text(window)

    def __getitem__(self, row: int) -> Ids:
        part, window = self._locate(row)
        ids = self._vocabulary.translate(part.windows[window])
        del ids[self._max_tokens - self._closing : len(ids) - self._closing]  # split tokens may overfill it
        return np.array(ids, np.int32)
