"""The spans that may be right, and what the second stage knows of each."""

import functools
import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .decoding import Floats
from .units import Ints, pairs

Ranges = Sequence[Sequence[int]]
Columns = dict[str, Any]

_LEAST_PROBABILITY = 0.003
_LEAST_LINKED = 0.1
_MOST_WORDS = 200
_ADDRESS = re.compile(r"https?://[^\s<>]*[^\s<>.,;:!?)\"']")


def spelt(text: str, words: Ints) -> list[str]:
    return [unicodedata.normalize("NFKC", text[start:end]).casefold() for start, end in words.tolist()]


@dataclass(frozen=True)
class Tagged:
    """One text, with the encoder's log-probabilities."""

    text: str
    words: Ints
    firsts: NDArray[np.bool_]
    log_probs: Floats
    code: Ranges = ()
    linked: Ranges = ()
    """The links that it has already. These and its inline `code` count characters."""

    @functools.cached_property
    def spelt(self) -> list[str]:
        return spelt(self.text, self.words)

    @functools.cached_property
    def links(self) -> Ints:
        return self._in_words(self.linked)

    @functools.cached_property
    def elements(self) -> dict[str, Ints]:
        addresses = [address.span() for address in _ADDRESS.finditer(self.text)]
        return {"code": self._in_words(self.code), "address": self._in_words(addresses)}

    def phrases(self, spans: Ints) -> list[str]:
        return [" ".join(self.spelt[first:after]) for first, after in spans[:, :2].tolist()]

    def _in_words(self, ranges: Ranges) -> Ints:
        starts, ends = pairs(ranges).T
        found = np.stack(
            [self.words[:, 1].searchsorted(starts, "right"), self.words[:, 0].searchsorted(ends)], 1
        )
        return found[found[:, 0] < found[:, 1]]


class Phrases:
    def __init__(self, counts: Mapping[str, Sequence[int]], beginnings: Sequence[str] | None = None) -> None:
        """`counts` has for each phrase how many training articles link it, and how many have it.

        With the `beginnings` of the phrases, both are hashes, as `stored` gives them.
        """
        self._counts, self._key = counts, str if beginnings is None else _hash
        found = (own[: gap.start()] for own in counts for gap in re.finditer(" |$", own))
        self._beginnings = set(found if beginnings is None else beginnings)

    def stored(self) -> dict[str, Any]:
        """The arguments for a copy that holds no text."""
        hashed = _hash if self._key is str else str
        counts = {hashed(phrase): own for phrase, own in self._counts.items()}
        return {"counts": dict(sorted(counts.items())), "beginnings": sorted(map(hashed, self._beginnings))}

    def counts(self, phrase: str) -> Sequence[int]:
        return self._counts.get(self._key(phrase), (0, 0))

    def matches(self, words: Sequence[str], firsts: NDArray[np.bool_]) -> Iterator[tuple[int, int, str]]:
        for first, phrase in enumerate(words):
            after = first + 1
            while (key := self._key(phrase)) in self._beginnings:
                if key in self._counts:
                    yield first, after, phrase
                if after == len(words) or firsts[after]:
                    break
                phrase, after = f"{phrase} {words[after]}", after + 1


def _hash(phrase: str) -> str:
    return hashlib.blake2b(phrase.encode(errors="replace"), digest_size=8).hexdigest()


class _Chain:
    """The words' probabilities of one label, read as a Markov chain: a span begins, goes on, and stops."""

    def __init__(self, tagged: Tagged, label: int) -> None:
        begins, follows = np.exp(tagged.log_probs[:, 1 + 2 * label : 3 + 2 * label].astype(float)).T
        self.inside, lasts = begins + follows, np.roll(tagged.firsts, -1)
        self.before, self.after = np.roll(self.inside, 1) * ~tagged.firsts, np.roll(self.inside, -1) * ~lasts
        self.begins = begins + np.maximum(0, follows - self.before) + 1e-6
        self.goes_on = (np.roll(follows, -1) * ~lasts / (self.inside + 1e-9)).clip(1e-4, 0.98)

    def likely_spans(self) -> Iterator[Ints]:
        firsts, reached = np.arange(len(self.begins)), self.begins
        for more in range(_MOST_WORDS):
            kept = (reached > _LEAST_PROBABILITY) & (firsts + more < len(self.begins))
            if not len(firsts := firsts[kept]):
                break
            reached, goes_on = reached[kept], self.goes_on[firsts + more]
            yield firsts[reached * (1 - goes_on) > _LEAST_PROBABILITY, None] + [0, more + 1]
            reached = reached * goes_on

    def columns(self, spans: Ints) -> Columns:
        firsts, lasts, sums = spans[:, 0], spans[:, 1] - 1, functools.partial(_sums, spans)
        stops, lengths = 1 - self.goes_on[lasts], lasts + 1 - firsts
        through = np.exp(sums(np.log(self.goes_on))) / self.goes_on[lasts]
        return {
            "chain": _logit(self.begins[firsts] * through * stops),
            "begins": _logit(self.begins[firsts]),
            "ends": _logit(self.inside[lasts] * stops),
            "stops": np.log(stops),
            "mean_inside": _logit(sums(self.inside) / lengths),
            "inside_before": self.before[firsts],
            "inside_after": self.after[lasts],
            "length": np.log(lengths),
            "one_word": lengths == 1,
        }


def _logit(probabilities: Any) -> Any:
    clipped = probabilities.clip(1e-4, 1 - 1e-4)
    return np.log(clipped / (1 - clipped))


def _sums(spans: Ints, values: Any) -> Any:
    totals = np.append(0, np.cumsum(values))
    return totals[spans[:, 1]] - totals[spans[:, 0]]


def _covered(ranges: Ints, count: int) -> NDArray[np.bool_]:
    edges = (np.bincount(own, minlength=count + 1) for own in ranges.T)
    return np.cumsum(next(edges) - next(edges))[:count] > 0


def candidates(tagged: Tagged, phrases: Phrases) -> Ints:
    """[span, (first word, word after the last, label)]: the encoder's, code, addresses and known phrases.

    None overlaps a link that the text has, or repeats its words.
    """
    known = [
        (first, after)
        for first, after, phrase in phrases.matches(tagged.spelt, tagged.firsts)
        if phrases.counts(phrase)[0] > _LEAST_LINKED * (phrases.counts(phrase)[1] + 1)
    ]
    parts = [pairs(known), *tagged.elements.values(), *_Chain(tagged, 0).likely_spans()]
    spans = np.unique(np.concatenate(parts), axis=0)
    in_one_paragraph = _sums(spans + np.array([1, 0]), tagged.firsts) == 0
    is_free = _sums(spans, _covered(tagged.links, len(tagged.words))) == 0
    linked = set(tagged.phrases(tagged.links))
    is_new = np.array([phrase not in linked for phrase in tagged.phrases(spans)], bool)
    return np.pad(spans[in_one_paragraph & is_free & is_new], [(0, 0), (0, 1)])


def features(tagged: Tagged, spans: Ints, phrases: Phrases | None) -> Columns:
    """Without `phrases`, only what the encoder says."""
    columns = defaultdict[str, Any](lambda: np.zeros(len(spans)), bias=np.ones(len(spans)))
    for label in set(spans[:, 2].tolist()) or [0]:
        rows = spans[:, 2] == label
        for name, values in _Chain(tagged, label).columns(spans[rows]).items():
            columns[name][rows] = values
    if phrases is None:
        return columns
    groups = beyond_the_encoder(tagged, spans, phrases).values()
    return {name: values for group in (columns, *groups) for name, values in group.items()}


def beyond_the_encoder(tagged: Tagged, spans: Ints, phrases: Phrases) -> dict[str, Columns]:
    spelt = tagged.phrases(spans)
    return {
        "dictionary": _of_history(spelt, phrases),
        "spelling": _of_spelling(tagged, spans),
        "code and addresses": _of_elements(tagged, spans),
        "repeats": _of_repeats(tagged, spans, spelt),
    }


def _of_spelling(tagged: Tagged, spans: Ints) -> Columns:
    """An uncased encoder sees neither capitals nor spaces."""
    firsts, afters, sums, words = spans[:, 0], spans[:, 1], functools.partial(_sums, spans), tagged.spelt
    initials = [tagged.text[start] for start in tagged.words[:, 0].tolist()]
    capital, letter, digit = (
        np.array([*map(kind, initials)], bool) for kind in (str.isupper, str.isalnum, str.isdigit)
    )
    named = capital & ~tagged.firsts & ~np.roll(np.isin(initials, [*".!?:"]), 1)
    glued = tagged.words[:, 0] == np.roll(tagged.words[:, 1], 1)
    joins = glued & np.roll(letter, 1) & np.roll(glued & letter, -1) & ~np.isin(initials, [*"'’"])
    in_compound = np.append(joins | np.roll(joins, 1), False)  # by the word after the edge, as in crates.io
    in_name = np.append(capital & np.roll(named, 1) & ~tagged.firsts, False)
    depths = [(word in "([“") - (word in ")]”") for word in words]
    return {
        "first_capital": named[firsts],
        "capital_before": np.roll(named, 1)[firsts],
        "capital_after": np.roll(named, -1)[afters - 1],
        "cuts_name": 1.0 * in_name[firsts] + in_name[afters],
        "cuts_compound": 1.0 * in_compound[firsts] + in_compound[afters],
        "first_sign": ~letter[firsts],
        "last_sign": ~letter[afters - 1],
        "has_number": sums(digit) > 0,
        "unbalanced": (sums(depths) != 0) | (sums([word == '"' for word in words]) % 2 == 1),
    }


def _of_elements(tagged: Tagged, spans: Ints) -> Columns:
    columns, count = {}, len(tagged.words)
    for kind, ranges in tagged.elements.items():
        within = _covered(ranges + np.array([1, 0]), count + 1)
        columns[f"is_{kind}"] = np.isin(spans[:, :2] @ [count + 1, 1], ranges @ [count + 1, 1])
        columns[f"cuts_{kind}"] = within[spans[:, 0]] | within[spans[:, 1]]
        columns[f"has_{kind}"] = _sums(spans, _covered(ranges, count)) > 0
    return columns


def _of_repeats(tagged: Tagged, spans: Ints, spelt: Sequence[str]) -> Columns:
    """Writers link a phrase where it first stands."""
    places = dict[str, int]()
    for first, _, phrase in Phrases(dict.fromkeys(spelt, ())).matches(tagged.spelt, tagged.firsts):
        places.setdefault(phrase, first)
    is_new = np.zeros(len(tagged.words), bool)
    is_new[[*{word: at for at, word in reversed([*enumerate(tagged.spelt)])}.values()]] = True
    return {
        "stood_earlier": np.array([places[own] for own in spelt]) < spans[:, 0],
        "new_words": _sums(spans, is_new) / (spans[:, 1] - spans[:, 0]),
    }


def _of_history(spelt: Sequence[str], phrases: Phrases) -> Columns:
    linked, seen = pairs([phrases.counts(own) for own in spelt]).T
    return {
        "known": linked > 0,
        "linked_fraction": linked / (seen + 1),
        "log_linked_fraction": (np.log((linked + 0.1) / (seen + 1)) + 2) * (linked > 0),
    }
