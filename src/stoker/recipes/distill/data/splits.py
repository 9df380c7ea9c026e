"""Which texts train, and which are scored. None does both, in this run or across its ancestors."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import InputError, Say, listing
from stoker.inputs.cache import Entry, Ragged
from stoker.inputs.chunks import in_chunks
from stoker.kit.holdout import Keys, Mask, hold_out
from stoker.kit.lineage import Lineage, Trained
from stoker.recipes.distill.config import Config
from stoker.recipes.distill.data.prepare import NO_KEYS, Corpus, blocks, tokenized, window_indices
from stoker.recipes.distill.data.reading import Reader, require_fields
from stoker.recipes.distill.data.sources import Source
from stoker.recipes.distill.data.windows import Windower, passages
from stoker.recipes.distill.evaluation.probe import Probe, Texts, probe_of, read_probe
from stoker.runs.files import digest_of

KIND = "text"
"""The kind of the keys in a run's lineage."""
MOST_SCORED = 256
"""Few, as every evaluation runs the teacher."""
MOST_PROBE_ROWS = 2000
HELD_OUT_FRACTION = 0.05
_MAX_HELD_OUT_FRACTION = 0.15
# `hold_out` takes the lowest keys, so it chooses the same among this many of the lowest as among all.
_CANDIDATES = 20_000

Candidates = NDArray[np.int64]
"""[text, 4]: the key of its group, its own, its source and its first window; sorted so."""


@dataclass(frozen=True)
class Splits:
    corpus: Corpus
    val: list[str]
    test: list[str]
    probe: Probe | None
    fingerprints: dict[str, str]


def prepare(
    sources: Mapping[str, Sequence[Source]], windower: Windower, config: Config, ancestors: Lineage, say: Say
) -> Splits:
    ancestors = _complete(ancestors) if config.new_data else ancestors
    probe = None
    if not has_record(ancestors) and (config.probe or sources.keys() - {"train"}):
        say("The model of --init has no record of its texts. The scores hold if no scored text is one.")
    if config.probe is not None:
        seen = functools.partial(rows_trained_on, ancestors)
        way_out = "Pass a --probe that the model of --init never saw."
        probe = read_probe(config.probe, config, MOST_PROBE_ROWS, say, seen, way_out)
    test, test_keys = read_scored(sources.get("test", ()), config, say, ancestors)
    val, val_keys = read_scored(sources.get("val", ()), config, say, ancestors, test_keys)
    entries = read_corpus(sources["train"], windower, config, say)
    documents = NO_KEYS
    if not val:
        held, documents = _choose_val(entries, ancestors, test_keys)
        val, val_keys = texts_of(entries, held[:MOST_SCORED]), held[:, 1]
    scored = np.concatenate([val_keys, test_keys])
    if probe is not None:
        probe = _probe_to_hold_out(
            probe, Corpus.of(sources["train"], entries, scored, documents), entries, config, say
        )
        scored = np.concatenate([scored, _keys(probe.texts)])
    corpus = Corpus.of(sources["train"], entries, scored, documents)
    fingerprints = {"val": digest_of(val)} | ({"test": digest_of(test)} if test else {})
    fingerprints["held-out texts"] = digest_of([part.held.tolist() for part in corpus.parts])
    return Splits(corpus, val, test, probe, fingerprints)


def read_corpus(
    sources: Sequence[Source], windower: Windower, config: Config, say: Say, kind: type[Reader] = Reader
) -> list[Entry]:
    entries = [tokenized(source, windower, config.encoding, kind) for source in sources]
    for note in itertools.chain.from_iterable(entry.facts["notes"] for entry in entries):
        say(note)
    fields = (field for source in sources for field in source.fields)
    found = {field for entry in entries for field in entry.facts["fields"]}
    require_fields(fields, found, listing(source.name for source in sources))
    return entries


def _keys(texts: Sequence[str]) -> Keys:
    return np.array([Reader.key(part) for text in texts for part in passages(text)], np.int64)


def has_record(lineage: Lineage) -> bool:
    return all(KIND in each and len(each[KIND].keys) for each in lineage.generations)


def _complete(lineage: Lineage) -> Lineage:
    """Treat the key lists as complete, although that of a large corpus is a sample."""
    return Lineage(tuple({KIND: Trained(each[KIND].keys)} for each in lineage.generations if KIND in each))


def _trained_on(lineage: Lineage, keys: Keys) -> Mask:
    """Keys beyond what a sampled list covers count as trained on. A run without a list is ignored."""
    listed = tuple(each for each in lineage.generations if KIND in each and len(each[KIND].keys))
    return ~_unseen(Lineage(listed), keys)


def _unseen(lineage: Lineage, keys: Keys) -> Mask:
    """`lineage` is asked about one chunk after another, so its long sorted lists are cut down first."""

    def near(own: Trained) -> Trained:
        indices = np.searchsorted(own.keys, keys)
        return Trained(own.keys[indices[indices < len(own.keys)]], own.listed_below)

    cut = tuple({kind: near(own) for kind, own in each.items()} for each in lineage.generations)
    return Lineage(cut).unseen({KIND: keys})


def rows_trained_on(lineage: Lineage, rows: Sequence[Texts]) -> Mask:
    keys = Ragged.of(map(_keys, rows), np.int64)
    return np.logical_or.reduceat(_trained_on(lineage, keys.values), keys.starts[:-1])


def read_scored(
    sources: Sequence[Source],
    config: Config,
    say: Say,
    ancestors: Lineage,
    test: Keys = NO_KEYS,
    kind: type[Reader] = Reader,
) -> tuple[list[str], Keys]:
    """Read --val or --test: the texts to score, which are those with the lowest keys, and all keys."""
    sample, every, left_out = dict[int, str](), [NO_KEYS], 0
    for source in sources:
        reader = kind(source, config.encoding)
        for chunk in in_chunks((part for text in reader.texts() for part in passages(text)), characters=len):
            every.append(keys := np.array([*map(reader.key, chunk)], np.int64))
            known = _trained_on(ancestors, keys) | np.isin(keys, test)
            left_out += int(known.sum())
            sample.update(itertools.compress(zip(keys.tolist(), chunk, strict=True), ~known))
            sample = dict(sorted(sample.items())[:MOST_SCORED])
        for note in reader.notes():
            say(note)
    names, count = listing(source.name for source in sources), sum(map(len, every))
    why = " or ".join(
        ["are in --test"] * bool(len(test)) + ["trained the model of --init"] * bool(config.init)
    )
    if sources and not sample:
        raise InputError(f"All texts of {names} {why}. Name others." if count else f"{names} holds no text.")
    if left_out:
        say(f"{names}: {left_out:,} texts {why}, and were left out")
    if count - left_out > len(sample):
        say(f"{names}: {len(sample):,} of the {count:,} texts are scored")
    return list(sample.values()), np.concatenate(every)


def lowest(
    entries: Sequence[Entry], by_document: bool, count: int, eligible: Callable[[Keys], Mask] | None = None
) -> Candidates:
    """The distinct texts whose groups have the lowest keys."""
    found = np.empty((0, 4), np.int64)
    for source, entry in enumerate(entries):
        for at, keys, documents in blocks(entry):
            groups = documents if by_document else keys
            rows = np.flatnonzero(groups <= found[-1, 0]) if len(found) == count else np.arange(len(keys))
            rows = rows[eligible(keys[rows])] if eligible else rows
            new = np.column_stack([groups[rows], keys[rows], np.full(len(rows), source), at + rows])
            found = np.concatenate([found, new])
            found = found[np.unique(found[:, :2], axis=0, return_index=True)[1][:count]]
    return found


def texts_of(entries: Sequence[Entry], texts: Candidates) -> list[str]:
    return [Ragged.named(entries[source].arrays, "texts").text(window) for source, window in texts[:, 2:]]


def is_small_part(entries: Sequence[Entry], documents: Keys) -> bool:
    """Whether these documents can be held out whole: a few books could be most of the corpus."""
    windows = sum(len(window_indices(entry, NO_KEYS, documents)) for entry in entries)
    return windows <= _MAX_HELD_OUT_FRACTION * sum(len(entry.arrays["keys"]) for entry in entries)


def _choose_val(entries: Sequence[Entry], ancestors: Lineage, test: Keys) -> tuple[Candidates, Keys]:
    """The validation texts, and their documents if those can be held out whole."""

    def is_new(keys: Keys) -> Mask:
        return _unseen(ancestors, keys) & ~np.isin(keys, test)

    # These only count towards the held-out fraction.
    seen = lowest(entries, False, _CANDIDATES, lambda keys: ~_unseen(ancestors, keys))[:, 0]

    def held(by_document: bool) -> Candidates:
        texts = lowest(entries, by_document, _CANDIDATES, is_new)
        groups = np.concatenate([texts[:, 0], seen])
        unseen = np.arange(len(groups)) < len(texts)
        return texts[
            hold_out(groups, fraction=HELD_OUT_FRACTION, max_rows=MOST_SCORED, unseen=unseen)[unseen]
        ]

    with contextlib.suppress(InputError):  # too few whole documents are new
        if len(texts := held(by_document=True)) and is_small_part(entries, texts[:, 0]):
            return texts, texts[:, 0]
    if not len(texts := held(by_document=False)):
        raise InputError(
            "The corpus has too few texts, beside any of --test, to train on some and hold out others. "
            "A line or a row is one text; give more of them."
        )
    return texts, NO_KEYS


def _probe_to_hold_out(
    probe: Probe, corpus: Corpus, entries: Sequence[Entry], config: Config, say: Say
) -> Probe:
    """The probe's rows whose texts can leave training, which has to keep half of the corpus."""
    wanted, windows = _keys(probe.texts), Counter[int]()
    for entry, part in zip(entries, corpus.parts, strict=True):
        windows.update(entry.arrays["keys"][np.setdiff1d(window_indices(entry, wanted), part.held)].tolist())
    spare_windows, shared = sum(part.size for part in corpus.parts) // 2, len(windows)
    rows: list[tuple[Texts, Any]] = []
    for texts, answer in zip(probe.rows, probe.answers, strict=True):
        if (needed := sum(windows[key] for key in set(_keys(texts).tolist()))) <= spare_windows:
            spare_windows -= needed
            rows.append((texts, answer))
            for key in _keys(texts).tolist():
                del windows[key]
    if shared:
        say(f"{shared - len(windows):,} texts are left out of training, as they are in {config.probe}")
    if len(rows) == len(probe.answers):
        return probe
    say(
        f"{config.probe}: {len(probe.answers) - len(rows):,} rows are left out, so that their texts can train"
    )
    return probe_of(rows, probe.paired, str(config.probe), "Add texts to the corpus, or drop --probe.", say)
