"""The corpus: tokenised once into the cache, with a sample of its texts held out."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from stoker.errors import InputError, Say, listing
from stoker.inputs.cache import Entry, Ragged, Writer, key_of, streamed
from stoker.inputs.chunks import in_chunks
from stoker.recipes.distill.reading import Reader
from stoker.recipes.distill.sources import Source
from stoker.recipes.distill.vocabulary import Vocabulary
from stoker.recipes.distill.windows import Ids, Windower, passages
from stoker.runs.files import digest_of

# Every evaluation runs the teacher, so these are few.
MOST_HELD_OUT = 256
_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT_SHARE = 0.15
_BLOCK = 1 << 20


class Sample:
    """The distinct texts with the lowest keys: a random draw that depends on neither order nor repeats.

    A document's key comes first, so that its passages or turns are drawn together.
    """

    def __init__(self) -> None:
        self._texts: dict[tuple[int, int], str] = {}

    def add(self, documents: Iterable[int], texts: Iterable[str]) -> None:
        self._texts.update(((key, key_of(text)), text) for key, text in zip(documents, texts, strict=True))
        self._texts = dict(sorted(self._texts.items())[:MOST_HELD_OUT])

    @property
    def documents(self) -> list[int]:
        return [document for document, _ in self._texts]

    @property
    def texts(self) -> list[str]:
        return list(self._texts.values())


def sample_of(sources: Sequence[Source], encoding: str | None, say: Say) -> list[str]:
    """The texts of --val or --test that are scored."""
    sample, count = Sample(), 0
    for source in sources:
        reader = Reader(source, encoding)
        for chunk in in_chunks((part for text in reader.texts() for part in passages(text)), characters=len):
            sample.add(map(key_of, chunk), chunk)
            count += len(chunk)
        for note in reader.notes():
            say(note)
    names = listing(source.name for source in sources)
    if not count:
        raise InputError(f"{names} holds no text.")
    if count > len(sample.texts):
        say(f"{names}: {len(sample.texts):,} of the {count:,} texts are scored")
    return sample.texts


def _tokenized(source: Source, windower: Windower, encoding: str | None) -> Entry:
    reader, tokenizer = Reader(source, encoding), windower.tokenizer

    def write(writer: Writer) -> dict[str, Any]:
        sample, digest, texts, long = Sample(), xxhash.xxh3_64(), 0, 0
        counts = np.zeros(max(tokenizer.get_vocab().values()) + 1, np.int64)
        placed = (
            (part, document, reader.place)
            for row in reader.documents()
            for document in [key_of("\n".join(row))]
            for text in row
            for part in passages(text)
        )
        for triples in in_chunks(placed, characters=lambda triple: len(triple[0])):
            chunk, documents, places = zip(*triples, strict=True)
            cut = [windower.cut(ids) for ids in windower.ids(chunk)]
            windows, each = Ragged.of(itertools.chain.from_iterable(cut), np.int32), list(map(len, cut))
            keys = np.array([key_of(text) for text in chunk], np.int64)
            writer.add_ragged("windows", windows)
            writer.add("keys", keys.repeat(each))
            writer.add_ragged("places", Ragged.of_texts(places).take(np.arange(len(chunk)).repeat(each)))
            writer.add("documents", np.array(documents, np.int64).repeat(each))
            sample.add(itertools.compress(documents, each), itertools.compress(chunk, each))
            digest.update(keys.data)
            counts += np.bincount(windows.values, minlength=len(counts))
            texts, long = texts + sum(n > 0 for n in each), long + sum(n > 1 for n in each)
        if not texts:
            raise InputError(f"{source.name} holds no text.")
        writer.add("counts", counts)
        writer.add_ragged("sample", Ragged.of_texts(sample.texts))
        writer.add("sampled_documents", np.array(sample.documents, np.int64))
        told = f"{source.name}: {texts:,} texts, {writer.length('windows'):,} tokens"
        told += f"; {long:,} long texts are read in several windows" if long else ""
        return {"texts": texts, "fingerprint": digest.hexdigest(), "notes": [*reader.notes(), told]}

    return streamed("corpus", [reader.cache_key(), digest_of(tokenizer.to_str()), windower.max_tokens], write)


def _places_of(wanted: Sequence[int], keys: NDArray[np.int64]) -> NDArray[np.int64]:
    among, blocks = np.array(wanted, np.int64), range(0, len(keys), _BLOCK)
    return np.concatenate([at + np.flatnonzero(np.isin(keys[at : at + _BLOCK], among)) for at in blocks])


class Part:
    """One source's windows, less those that are held out."""

    def __init__(
        self, entry: Entry, weight: float, held_keys: Sequence[int], held_documents: Sequence[int]
    ) -> None:
        self.windows, keys = Ragged.named(entry.arrays, "windows"), entry.arrays["keys"]
        self.places = Ragged.named(entry.arrays, "places")
        held = np.union1d(_places_of(held_keys, keys), _places_of(held_documents, entry.arrays["documents"]))
        self._kept_before = held - np.arange(len(held))
        counts = entry.arrays["counts"]
        self.counts = counts - np.bincount(self.windows.take(held).values, minlength=len(counts))
        self.size = len(keys) - len(held)
        self.turns = max(1, round(weight * self.size)) if self.size else 0
        """How many rows of an epoch are this source's."""

    def window_at(self, turn: int) -> int:
        """Each has its turn as often as the weight says. The turns of a fraction go to any, drawn anew."""
        whole = turn < self.turns - self.turns % self.size
        row = turn % self.size if whole else np.random.randint(self.size)
        return row + int(np.searchsorted(self._kept_before, row, side="right"))


@dataclass(frozen=True)
class Corpus:
    parts: list[Part]
    val: list[str]
    fingerprint: str
    notes: list[str]

    @property
    def counts(self) -> NDArray[np.int64]:
        """Of each of the teacher's tokens in the training windows."""
        return np.sum([part.counts for part in self.parts], axis=0)


def read_corpus(
    sources: Sequence[Source], windower: Windower, encoding: str | None, val: list[str], test: list[str]
) -> Corpus:
    """Without `val`, some documents are held out. No copy of a held-out text is trained on."""
    entries = [_tokenized(source, windower, encoding) for source in sources]
    documents: list[int] = []
    if not val:
        sample = Sample()
        for entry in entries:
            stored = Ragged.named(entry.arrays, "sample")
            sample.add(entry.arrays["sampled_documents"].tolist(), map(stored.text, range(len(stored))))
        texts = sum(entry.facts["texts"] for entry in entries) if len(sample.texts) == MOST_HELD_OUT else None
        val = sample.texts[: max(1, int(_HELD_OUT_SHARE * (texts or len(sample.texts))))]
        documents = sample.documents[: len(val)]
        windows = sum(len(_places_of(documents, entry.arrays["documents"])) for entry in entries)
        # A few books would take a large part of the corpus with them.
        if windows > _MOST_HELD_OUT_SHARE * sum(len(entry.arrays["keys"]) for entry in entries):
            documents = []
    held = [key_of(text) for text in (*val, *test)], documents
    parts = [Part(entry, source.weight, *held) for entry, source in zip(entries, sources, strict=True)]
    if not any(part.size for part in parts):
        raise InputError(
            f"{listing(source.name for source in sources)}: no text is left to train on beside those that "
            "are held out. A line or a row is one text; give more of them."
        )
    fingerprints = [
        (e.facts["fingerprint"], source.weight) for e, source in zip(entries, sources, strict=True)
    ]
    kept, windows = sum(part.size for part in parts), sum(len(part.windows) for part in parts)
    notes = [note for entry in entries for note in entry.facts["notes"]]
    return Corpus(
        parts, val, digest_of(fingerprints), [*notes, f"Windows: {kept:,} train, {windows - kept:,} held out"]
    )


class Rows:
    """The training windows, in the student's ids."""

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

    def drawn(self, tokens: int) -> Iterator[Ids]:
        """About that many tokens' worth, from NumPy's global generator."""
        return (self[row] for row in np.random.randint(len(self), size=1 + int(tokens / self.mean_length)))


@dataclass(frozen=True)
class Noise:
    """Swaps tokens for any of the vocabulary, so that the student also meets those that are rare."""

    share: float
    tokens: NDArray[np.int64]
    frame: tuple[int, int]
    """How many special tokens open and close a window."""

    def __call__(self, window: Ids) -> Ids:
        changed = window.copy()
        inner = changed[self.frame[0] : len(changed) - self.frame[1]]
        swapped = np.random.random(len(inner)) < self.share
        inner[swapped] = np.random.choice(self.tokens, swapped.sum())
        return changed
