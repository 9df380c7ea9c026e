"""From the user's files to checked, split and cached windows, a few documents at a time."""

import dataclasses
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from stoker.errors import InputError, listing
from stoker.inputs.cache import Entry, Ragged, Writer, streamed
from stoker.inputs.chunks import in_chunks
from stoker.inputs.unpacking import content_key
from stoker.recipes.tag.config import Config
from stoker.recipes.tag.documents import Document, Span
from stoker.recipes.tag.reading import SUFFIXES, Reader
from stoker.recipes.tag.windows import Encoded, Ints, Windower, article_key

MOST_LABELS = 1000
_MOST_HELD_OUT = 2000


@dataclass(frozen=True)
class Split:
    """Some of a file's documents."""

    stored: Ragged
    chosen: Ints
    fingerprint: str

    def __iter__(self) -> Iterator[Document]:
        return map(self.__getitem__, range(len(self.chosen)))

    def __getitem__(self, number: int) -> Document:
        fields = json.loads(self.stored.text(self.chosen[number]))
        return Document(**fields | {"spans": [Span(*span) for span in fields["spans"]]})


@dataclass(frozen=True)
class Corpus:
    splits: dict[str, Split]
    labels: list[str]
    notes: list[str]


def read_corpus(data: Path, config: Config) -> Corpus:
    paths = config.split_paths(data)
    entries = {name: _parsed(path, config) for name, path in paths.items()}
    labels = sorted(entries["train"].facts["labels"])
    chosen = {name: np.arange(len(entry.arrays["articles"])) for name, entry in entries.items()}
    notes = [note for entry in entries.values() for note in entry.facts["notes"]]
    for name, entry in itertools.islice(entries.items(), 1, None):
        if unknown := sorted(entry.facts["labels"].keys() - set(labels)):
            notes.append(
                f"{paths[name]}: spans labelled {listing(unknown)}, never seen in training, count as missed"
            )
        if twins := int(np.isin(entry.arrays["texts"], entries["train"].arrays["texts"]).sum()):
            notes.append(f"{paths[name]}: {twins:,} texts also occur in the training data")
    if "val" not in entries:
        entries["val"], held = entries["train"], _hold_out(entries["train"], data)
        texts, has_spans = (entries["train"].arrays[name] for name in ("texts", "has_spans"))
        copies = np.isin(texts, texts[held]) & ~held
        if copies.any() and (has_spans & ~held & ~copies).any():
            notes.append(f"{data}: {copies.sum():,} copies of held-out texts were left out of training")
        else:
            copies[:] = False
        chosen |= {"train": np.flatnonzero(~held & ~copies), "val": np.flatnonzero(held)}
    splits = {name: _split(entry, chosen[name]) for name, entry in entries.items()}
    sizes = ", ".join(f"{len(chosen[name]):,} {name}" for name in ("train", "val", "test") if name in chosen)
    return Corpus(splits, labels, [*notes, f"Texts: {sizes}; labels: {listing(labels, 12)}"])


def read_corpus_file(path: Path, config: Config) -> tuple[Split, dict[str, Any]]:
    """All of one file or folder, with its "labels" and "notes"."""
    entry = _parsed(path, config)
    return _split(entry, np.arange(len(entry.arrays["articles"]))), entry.facts


def _split(entry: Entry, chosen: Ints) -> Split:
    content = xxhash.xxh3_64_hexdigest(entry.arrays["contents"][chosen].data)
    return Split(Ragged.named(entry.arrays, "documents"), chosen, f"{len(chosen)} texts, {content}")


def _parsed(path: Path, config: Config) -> Entry:
    def write(writer: Writer) -> dict[str, Any]:
        reader, labels = Reader(True, config.encoding, config.label_names), Counter[str]()
        for chunk in in_chunks((document for document, _ in reader.read(path)), characters=Document.size):
            writer.add_ragged("documents", Ragged.of_texts(json.dumps(vars(d), default=str) for d in chunk))
            writer.add("articles", np.array([article_key(d) for d in chunk]))
            writer.add("texts", np.array([article_key(dataclasses.replace(d, article=None)) for d in chunk]))
            contents = (
                json.dumps([d.text, d.spans, d.words, d.ids, d.article, d.is_article]).encode() for d in chunk
            )
            writer.add("contents", np.array([xxhash.xxh3_64_intdigest(c) for c in contents], np.uint64))
            writer.add("has_spans", np.array([bool(d.spans) for d in chunk]))
            labels.update(span.label for d in chunk for span in d.spans)
            if len(labels) > MOST_LABELS:
                raise InputError(
                    f"{path} has more labels than the limit of {MOST_LABELS:,}: {listing(labels)}."
                )
        if not labels:
            found = f"{writer.length('articles'):,} texts"
            raise InputError(
                f"{path} has no link or span in its {found}, so there is nothing to learn or score."
            )
        return {"labels": labels, "notes": reader.notes(path)}

    return streamed("documents", [content_key(path, SUFFIXES), config.encoding, config.label_names], write)


def _hold_out(entry: Entry, path: Path) -> np.ndarray:
    """A tenth of the articles with spans and a tenth of the others, by hash and not by the run's seed."""
    articles = entry.arrays["articles"]
    marked = np.unique(articles[entry.arrays["has_spans"]])
    if len(marked) < 2:
        raise InputError(
            f"{path} has spans in one article only, so none can be held out. Add more, or pass --val."
        )
    others = np.setdiff1d(articles, marked)
    share = min(0.1, _MOST_HELD_OUT / (len(marked) + len(others)))
    return np.isin(
        articles, [*marked[: max(1, round(share * len(marked)))], *others[: int(share * len(others))]]
    )


def encode_split(split: Split, windower: Windower) -> tuple[Encoded, int]:
    """The windows, and how many spans do not begin and end with a word."""

    def write(writer: Writer) -> dict[str, Any]:
        start = ragged_spans = 0
        for chunk in in_chunks(split, characters=Document.size):
            encoded, texts = windower.encode(chunk, start)
            encoded.write(writer)
            start += sum(len(text) + 1 for text in texts)
            whole = [np.isin(encoded.spans[:, side], encoded.words[:, side]) for side in (0, 1)]
            ragged_spans += int((~(whole[0] & whole[1])).sum())
        return {"ragged_spans": ragged_spans}

    entry = streamed("windows", [split.fingerprint, windower.digest], write)
    return Encoded.stored(entry.arrays), entry.facts["ragged_spans"]


def place_of(split: Split, data: Encoded, window: int) -> str:
    """The window's document, and the part of its text that the window answers for."""
    first, after = data.places.starts[window : window + 2]
    number = int(np.searchsorted(data.starts, data.words[first, 0], side="right")) - 1
    start, end = np.array([data.words[first, 0], data.words[after - 1, 1]]) - data.starts[number]
    return f"{split[number].place}, characters {start:,} to {end:,}"
