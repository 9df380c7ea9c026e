"""The pages that a span may link to, and what speaks for each."""

import dataclasses
import functools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from scipy import sparse

from stoker.inputs.chunks import in_chunks
from stoker.recipes.tag.data.documents import Page
from stoker.recipes.tag.data.portable.decoding import Floats
from stoker.recipes.tag.data.portable.units import Ints
from stoker.recipes.tag.links import addresses, terms
from stoker.recipes.tag.links.pages import Listed
from stoker.recipes.tag.links.ranking import DEFAULTS, Ranker
from stoker.recipes.tag.links.terms import Matrix
from stoker.runs.files import read_json, write_json

FACTS, COUNTS = "targets.json", "targets.safetensors"
_CSR = ("data", "indices", "indptr")
_SHORTLIST = 40
_MOST_TARGETS = 5
_LEAST_SCORE = 0.02
_SCORES_AT_ONCE = 1 << 18
_BARE_ADDRESS = re.compile(r"https?://\S+")
_DATE = re.compile(r"(?<!\d)([12]\d{3})[-/]([01]?\d)[-/]([0-3]?\d)(?!\d)")


@dataclass(frozen=True, eq=False)
class Draft:
    """An article, as far as it bears on where its links go."""

    page: Page
    topic: Matrix
    day: int | None

    @classmethod
    def of(cls, text: str, page: Page) -> "Draft":
        date = _DATE.search(f"{page.date} {page.address} {page.file}")
        day = None if date is None else round(365.25 * int(date[1]) + 30.4 * int(date[2]) + int(date[3]))
        return cls(page, terms.matrix_of([terms.topic(page.title, text)]), day)


@dataclass(frozen=True)
class Mention:
    text: str
    context: str
    draft: Draft

    @property
    def phrase(self) -> str:
        return " ".join(terms.words_of(self.text)) or self.text


def mentions_in(text: str, draft: Draft, spans: Iterable[Sequence[Any]]) -> list[Mention]:
    return [Mention(text[start:end], terms.context(text, start, end), draft) for start, end, *_ in spans]


def rows_of(mentions: Sequence[Mention]) -> dict[str, Matrix]:
    """[mention, term]"""
    return {
        "anchors": terms.matrix_of(terms.spelling(mention.text) for mention in mentions),
        "contexts": terms.matrix_of(terms.words_and_pairs(mention.context) for mention in mentions),
    }


@dataclass(frozen=True)
class Targets:
    urls: list[str] = field(default_factory=list)
    titles: list[str | None] = field(default_factory=list)
    """None for a target that is known only from links to it."""
    phrases: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    """For each phrase, its targets and how many articles linked it to each."""
    citations: list[tuple[int, int]] = field(default_factory=list)
    """Each training article with each target that it links to, or is."""
    own: list[tuple[int, int]] = field(default_factory=list)
    """Each training article with the target that it is."""
    days: list[int] = field(default_factory=list)
    """Of each training article. One without a date counts as new."""
    top: str = ""
    """The name of the training folder."""
    home: str = ""
    """The folder within it that has the most articles."""
    ranker: Ranker = field(default_factory=Ranker)
    counts: Mapping[str, Matrix] = field(
        default_factory=lambda: rows_of([]) | {"topics": terms.matrix_of([])}
    )
    """The terms of the targets' "anchors" and "contexts", and of the training articles' "topics"."""

    def save(self, folder: Path) -> None:
        facts = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.name != "counts"}
        write_json(folder / FACTS, facts | {"ranker": vars(self.ranker)}, indent=None)
        arrays = {f"{name}.{part}": getattr(own, part) for name, own in self.counts.items() for part in _CSR}
        (folder / COUNTS).write_bytes(safetensors.numpy.save(arrays))

    @classmethod
    def load(cls, folder: Path) -> "Targets":
        facts, arrays, counts = read_json(folder / FACTS), safetensors.numpy.load_file(folder / COUNTS), {}
        for name in cls().counts:
            parts = tuple(arrays[f"{name}.{part}"] for part in _CSR)
            counts[name] = sparse.csr_array(parts, (len(parts[2]) - 1, terms.WIDTH))
            counts[name].check_format()  # SciPy's products do not check their indices
        return cls(**{**facts, "ranker": Ranker(**facts["ranker"]), "counts": counts})

    def with_pages(self, pages: Iterable[Listed]) -> "Targets":
        """A page that is known already gets the title and the spelling that are given."""
        urls, titles, numbers = dict(enumerate(self.urls)), dict(enumerate(self.titles)), dict(self.numbers)
        for page in pages:
            number = numbers.setdefault(addresses.key_of_address(page.url), len(urls))
            urls[number], titles[number] = page.url, page.title or titles.get(number) or ""
        new = terms.matrix_of([[]] * (len(urls) - len(self.urls)))
        longer = {name: sparse.vstack([self.counts[name], new], "csr") for name in ("anchors", "contexts")}
        return dataclasses.replace(
            self, urls=[*urls.values()], titles=[*titles.values()], counts={**self.counts, **longer}
        )

    def place_of(self, draft: Path) -> str:
        """Its path within the training folder. One from elsewhere is taken to be meant for `home`."""
        parts = draft.parts
        if self.top in parts[:-1]:
            return "/".join(parts[len(parts) - parts[-2::-1].index(self.top) - 1 :])
        return posixpath.join(self.home, draft.name)

    def suggest(self, mentions: Sequence[Mention]) -> list[list[dict[str, Any]]]:
        """For each, {"url", "score"}, best first."""
        found = []
        for own, shortlists, features in self.features(mentions):
            scores = self.ranker.probabilities(features, shortlists >= 0)
            for mention, numbers, row in zip(own, shortlists, scores, strict=True):
                best = [
                    at for at in np.argsort(-row, kind="stable")[:_MOST_TARGETS] if row[at] >= _LEAST_SCORE
                ]
                ranked = [(self._url(numbers[at], mention), row[at]) for at in best]
                if _BARE_ADDRESS.fullmatch(text := mention.text):
                    is_whole = text.count("(") == text.count(")") and (text[-1].isalnum() or text[-1] in "/)")
                    ranked = [(text, 1)] * (is_whole and addresses.is_usable(text))
                found.append([{"url": url, "score": float(score)} for url, score in ranked])
        return found

    def commonest(self, mention: Mention) -> str | None:
        """The address that the phrase was linked to most often: the baseline."""
        own = set(self._self_links.of(mention.draft.page))
        counts = Counter({n: count for n, count in self.phrases.get(mention.phrase, ()) if n not in own})
        return next((self._url(number, mention) for number, _ in counts.most_common(1)), None)

    def _url(self, number: int, mention: Mention) -> str:
        return addresses.seen_from(self.urls[number], mention.draft.page.file)

    def features(self, mentions: Sequence[Mention]) -> Iterator[tuple[list[Mention], Ints, Floats]]:
        """Some mentions at a time; their likeliest targets, or -1; and [mention, target, feature]."""
        of_draft = functools.lru_cache(1)(self._of_draft)
        for chunk in in_chunks(mentions, 1 + _SCORES_AT_ONCE // (1 + len(self.urls))):
            drafts = [of_draft(mention.draft) for mention in chunk]
            columns = {name: np.stack([own[name] for own in drafts]) for name in drafts[0]}
            columns |= self._of_targets | self._of_mentions(chunk)
            rough: Any = sum(np.float32(weight) * columns[name] for name, weight in DEFAULTS.items())
            rough[columns["is_itself"]] = -np.inf
            size = min(_SHORTLIST, len(self.urls))
            at = np.arange(len(chunk))[:, None], np.argpartition(-rough, size - 1, axis=1)[:, :size]
            taken = [np.broadcast_to(columns[name], rough.shape)[at] for name in DEFAULTS]
            yield chunk, np.where(columns["is_itself"][at], -1, at[1]), np.stack(taken, 2, dtype=np.float32)

    def _of_mentions(self, mentions: Sequence[Mention]) -> dict[str, Any]:
        """[mention, target], or [mention, 1]"""
        rows, like = rows_of(mentions), self._likeness
        numbers = terms.matrix_of(terms.numbers(mention.text) for mention in mentions)
        history, is_title = np.zeros((2, len(mentions), len(self.urls)), np.float32)
        for row, phrase in enumerate(mention.phrase for mention in mentions):
            is_title[row, self._by_title.get(phrase, [])] = 1
            for number, count in self.phrases.get(phrase, ()):
                history[row, number] = count
        times = history.sum(axis=1, keepdims=True)
        return {
            "known_phrase": times > 0,
            "share_of_phrase": history / (times + 1),
            "times_of_phrase": np.log1p(history),
            "anchors": like["anchors"](rows["anchors"]),
            "contexts": like["contexts"](rows["contexts"]),
            "name": like["names"](rows["anchors"]),
            "last_part": like["last_parts"](rows["anchors"]),
            "is_title": is_title,
            "name_in_context": like["words"](rows["contexts"]),
            "has_number": np.diff(numbers.indptr)[:, None] > 0,
            "same_number": like["numbers"](numbers),
        }

    def _of_draft(self, draft: Draft) -> dict[str, Any]:
        """[target]. A target that no article has counts as new, and as linked by a typical one."""
        (articles, cited), days, count = self._citations.T, np.array(self.days, np.int64), len(self.urls)
        day = days.max(initial=0) if draft.day is None or not days.any() else draft.day
        likeness = self._likeness["topics"](draft.topic)[0]
        weights = np.where(likeness < 0.999, likeness, 0) ** 4  # an article says nothing about itself
        is_new = np.bincount(cited, minlength=count) == 0
        shares = np.bincount(cited, weights[articles], count) / max(weights.sum(), 1e-30)
        apart = np.where(is_new, 365.0, np.inf)
        np.minimum.at(apart, cited, np.abs(days[articles] - day))
        is_later, is_itself = np.zeros((2, count), bool)
        is_later[self._own[:, 1]] = days[self._own[:, 0]] > day
        is_itself[self._self_links.of(draft.page)] = True
        return {
            "in_similar_articles": (np.log(shares + 0.002 * is_new + 1e-4) / 3 + 2).astype(np.float32),
            "days_apart": (np.log(apart + 20) - 6).astype(np.float32) * bool(days.any()),
            "is_later": is_later,
            "is_itself": is_itself,
        }

    @functools.cached_property
    def _of_targets(self) -> dict[str, Any]:
        return {
            "bias": np.float32(1),
            "times": np.log1p(np.bincount(self._citations[:, 1], minlength=len(self.urls)), dtype=np.float32),
            "is_page": np.array([title is not None for title in self.titles]),
            "is_part": np.array(["#" in url or "?" in url for url in self.urls]),
            "depth": np.log1p([addresses.depth_of(url) for url in self.urls], dtype=np.float32) - 1,
        }

    @functools.cached_property
    def numbers(self) -> dict[str, int]:
        return {addresses.key_of_address(url): number for number, url in enumerate(self.urls)}

    @functools.cached_property
    def _by_title(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for number, title in enumerate(self.titles):
            found[" ".join(terms.words_of(title or ""))].append(number)
        return found

    @functools.cached_property
    def _citations(self) -> Ints:
        return np.array(self.citations, np.int64).reshape(-1, 2)

    @functools.cached_property
    def _own(self) -> Ints:
        return np.array(self.own, np.int64).reshape(-1, 2)

    @functools.cached_property
    def _likeness(self) -> dict[str, terms.Likeness]:
        names = [
            f"{title or ''} {terms.address_text(url)}"
            for url, title in zip(self.urls, self.titles, strict=True)
        ]
        lasts = [title or addresses.last_part(url) for url, title in zip(self.urls, self.titles, strict=True)]
        rows = {
            "names": map(terms.spelling, names),
            "words": map(terms.words_of, names),
            "numbers": map(terms.numbers, names),
            "last_parts": map(terms.spelling, lasts),
        }
        counts = {**self.counts, **{name: terms.matrix_of(own) for name, own in rows.items()}}
        return {name: terms.Likeness(own) for name, own in counts.items()}

    @functools.cached_property
    def _self_links(self) -> addresses.SelfLinks:
        titles = [title or "" for title in self.titles]
        return addresses.SelfLinks(self.urls, titles, [self.urls[number] for _, number in self.own])
