"""From the user's files to checked, split and cached windows, a few documents at a time."""

import dataclasses
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from stoker.errors import InputError, Say, listing
from stoker.inputs.cache import Entry, Ragged, Writer, streamed
from stoker.inputs.chunks import in_chunks
from stoker.inputs.names import folded
from stoker.inputs.unpacking import content_key
from stoker.kit.holdout import Mask
from stoker.kit.lineage import Generation, Lineage, Trained
from stoker.recipes.tag.config import Config
from stoker.recipes.tag.data import format1
from stoker.recipes.tag.data.documents import LINK, Document, Page, Span, spans_inside_words
from stoker.recipes.tag.data.keys import TextKeys, paragraphs_of
from stoker.recipes.tag.data.portable.units import Ints
from stoker.recipes.tag.data.reading import SUFFIXES, Reader
from stoker.recipes.tag.data.splits import choose
from stoker.recipes.tag.data.unlabelled import HeldOut, read_unlabelled
from stoker.recipes.tag.data.windows import Encoded, Windower, article_key

MOST_LABELS = 1000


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
        page = fields["page"] and Page(*fields["page"])
        return Document(**fields | {"spans": [Span(*span) for span in fields["spans"]], "page": page})


@dataclass(frozen=True)
class Corpus:
    splits: dict[str, Split]
    labels: list[str]
    trained: Generation
    inside_words: float
    """The fraction of the training file's spans that begin or end inside a word."""
    has_links: bool
    """Whether the training file's spans are the links of Markdown or HTML articles, and no others."""
    unlabelled: Split | None = None

    @property
    def training(self) -> list[Split]:
        return [self.splits["train"], *filter(None, [self.unlabelled])]


def read_corpus(
    data: Path,
    config: Config,
    ancestors: Lineage,
    say: Say,
    known_labels: Sequence[str] = (),
    in_format: int = 2,
    teachers: Lineage | None = None,
) -> Corpus:
    """A label that is among the `known_labels` keeps that spelling. `teachers` is what a teacher saw."""
    paths = config.split_paths(data)
    entries = {name: _parsed(path, config, in_format) for name, path in paths.items()}
    for note in (note for entry in entries.values() for note in entry.facts["notes"]):
        say(note)
    train, keys = entries["train"], {name: TextKeys.of(entry.arrays) for name, entry in entries.items()}
    if in_format == 1:
        sizes = {name: len(own.articles) for name, own in keys.items()}
        chosen = format1.choose(_split(train, np.ones(sizes["train"], bool)), sizes)
    else:
        has_spans = {name: entry.arrays["has_spans"] for name, entry in entries.items()}
        chosen = choose(keys, has_spans, paths, ancestors, say, teachers)
    splits = {name: _split(entries.get(name, train), texts) for name, texts in chosen.items()}
    spellings = train.facts["labels"]
    labels = sorted(spellings) if in_format == 1 else _labels(spellings, known_labels)
    if in_format == 1:
        splits = {n: dataclasses.replace(s, fingerprint=format1.fingerprint(s)) for n, s in splits.items()}
    for name in list(paths)[1:]:
        _tell_unknown(entries[name].facts["labels"], labels, paths[name], say)
    counts = ", ".join(
        f"{chosen[name].sum():,} {name}" for name in ("train", "val", "test") if name in chosen
    )
    say(f"Texts: {counts}; labels: {listing(labels, 12)}")
    fraction = train.facts["inside_words"] / sum(spellings.values())
    trained = [keys["train"].generation(chosen["train"]), *(teachers.generations if teachers else ())]
    has_links = list(spellings) == [LINK] and train.facts["pages"] > 0
    if config.unlabelled is None:
        return Corpus(splits, labels, _as_one(trained), fraction, has_links)
    entry = _unlabelled(
        config.unlabelled, config, [splits[name] for name in sorted(splits.keys() - {"train"})]
    )
    every = np.ones(len(entry.arrays["articles"]), bool)
    for note in (*entry.facts["notes"], f"Texts for the teacher to label: {len(every):,}"):
        say(note)
    trained.append(TextKeys.of(entry.arrays).generation(every))
    return Corpus(splits, labels, _as_one(trained), fraction, has_links, _split(entry, every))


def _as_one(generations: Sequence[Generation]) -> Generation:
    """A student counts as trained on all that its teacher was. Of a kind not recorded, nothing is known."""
    unknown = Trained(np.empty(0, np.int64), 0)
    parts = {kind: [own.get(kind, unknown) for own in generations] for kind in generations[0]}
    return {
        kind: Trained(np.concatenate([part.keys for part in own]), min(part.listed_below for part in own))
        for kind, own in parts.items()
    }


def read_for_evaluation(
    path: Path, config: Config, labels: Sequence[str], lineage: Lineage, say: Say
) -> Split:
    """One file or folder, less the texts that the `lineage` trained on."""
    entry = _parsed(path, config)
    for note in entry.facts["notes"]:
        say(note)
    keys = TextKeys.of(entry.arrays)
    seen = keys.trained_on(lineage)
    if not (seen | keys.unseen(lineage)).all():
        say(f"The model has no full record of its training texts. The scores hold if none of {path} is one.")
    if not (entry.arrays["has_spans"] & ~seen).any():
        raise InputError(
            f"The model trained on every text of {path} that has a span. Name other texts, or pass "
            "--all-rows to score these."
        )
    if seen.any():
        say(f"{path}: {seen.sum():,} of {len(seen):,} texts were left out, as the model trained on them")
    _tell_unknown(entry.facts["labels"], labels, path, say)
    return _split(entry, ~seen)


def _labels(counts: Mapping[str, int], known: Iterable[str]) -> list[str]:
    """Of the spellings of one label, the commonest."""
    spellings = defaultdict[str, Counter[str]](Counter)
    for label, count in sorted(counts.items()):
        spellings[folded(label)][label.strip()] += count
    kept = {folded(label): label for label in known}
    return sorted(kept.get(key, own.most_common(1)[0][0]) for key, own in spellings.items())


def _tell_unknown(found: Iterable[str], labels: Sequence[str], path: Path, say: Say) -> None:
    known = set(map(folded, labels))
    if unknown := sorted(label for label in found if folded(label) not in known):
        say(f"{path}: spans labelled {listing(unknown)}, never seen in training, count as missed")


def _split(entry: Entry, texts: Mask) -> Split:
    chosen = np.flatnonzero(texts)
    # Articles count by which texts share one, as their names may hold a path or a line's number.
    _, firsts, which = np.unique(entry.arrays["articles"][chosen], return_index=True, return_inverse=True)
    content = xxhash.xxh3_64_hexdigest(entry.arrays["contents"][chosen].tobytes() + firsts[which].tobytes())
    return Split(Ragged.named(entry.arrays, "documents"), chosen, f"{len(chosen)} texts, {content}")


def _parsed(path: Path, config: Config, in_format: int = 2) -> Entry:
    def write(writer: Writer) -> dict[str, Any]:
        kind = format1.Reader if in_format == 1 else Reader
        reader = kind(True, config.encoding, config.label_names, config.sheet)
        labels, inside_words, pages = Counter[str](), 0, 0
        for chunk in in_chunks((document for document, _ in reader.read(path)), characters=Document.size):
            _write_documents(writer, chunk)
            labels.update(span.label for d in chunk for span in d.spans)
            inside_words += sum(map(spans_inside_words, chunk))
            pages += sum(d.page is not None for d in chunk)
            if len(labels) > MOST_LABELS and len(set(map(folded, labels))) > MOST_LABELS:
                raise InputError(
                    f"{path} has more labels than the limit of {MOST_LABELS:,}: {listing(labels)}."
                )
        if not labels:
            found = f"{writer.length('articles'):,} texts"
            raise InputError(
                f"{path} has no link or span in its {found}, so there is nothing to learn or score."
            )
        if in_format > 1:
            _refuse_suffixes(labels, path)
        return {"labels": labels, "inside_words": inside_words, "pages": pages, "notes": reader.notes(path)}

    settings = [config.encoding, config.label_names, config.sheet, in_format]
    return streamed("documents", [content_key(path, SUFFIXES), *settings], write)


def _unlabelled(path: Path, config: Config, held_out: Sequence[Split]) -> Entry:
    def write(writer: Writer) -> dict[str, Any]:
        reader = Reader(False, config.encoding, config.label_names, config.sheet)
        documents = read_unlabelled(reader, path, HeldOut(itertools.chain(*held_out)))
        for chunk in in_chunks(documents, characters=Document.size):
            _write_documents(writer, chunk)
        if not writer.length("articles"):
            raise InputError(f"{path} has no text but that of validation and test. Name other texts.")
        return {"notes": reader.notes(path)}

    settings = [config.encoding, config.sheet, [split.fingerprint for split in held_out]]
    return streamed("documents", ["unlabelled", content_key(path, SUFFIXES | {".txt"}), *settings], write)


def _write_documents(writer: Writer, chunk: Sequence[Document]) -> None:
    writer.add_ragged("documents", Ragged.of_texts(json.dumps(vars(d), default=str) for d in chunk))
    writer.add("articles", np.array([article_key(d) for d in chunk]))
    paragraphs = list(map(paragraphs_of, chunk))
    writer.add_ragged("paragraphs", Ragged.of(map(list, paragraphs), np.int64))
    writer.add("lengths", np.array([n for own in paragraphs for n in own.values()], np.int32))
    contents = (json.dumps([d.text, d.spans, d.words, d.ids, d.is_article]).encode() for d in chunk)
    writer.add("contents", np.array([xxhash.xxh3_64_intdigest(c) for c in contents], np.uint64))
    writer.add("has_spans", np.array([bool(d.spans) for d in chunk]))


def _refuse_suffixes(labels: Collection[str], path: Path) -> None:
    for label in labels:
        if label.endswith(("-B", "_B")) and f"{label[:-1]}I" in labels:
            raise InputError(
                f'{path} has the labels "{label}" and "{label[:-1]}I", which would cut each span in two. '
                f"Write such tags as B-{label[:-2]} and I-{label[:-2]}."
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


def place_of(splits: Sequence[Split], data: Encoded, window: int) -> str:
    """The window's document, and the part of its text that the window predicts."""
    first, after = data.places.starts[window : window + 2]
    number = int(np.searchsorted(data.starts, data.words[first, 0], side="right")) - 1
    start, end = np.array([data.words[first, 0], data.words[after - 1, 1]]) - data.starts[number]
    for split in splits:
        if number < len(split.chosen):
            break
        number -= len(split.chosen)
    return f"{split[number].place}, characters {start:,} to {end:,}"
