"""Learning the targets from the training articles, and scoring them on others."""

import dataclasses
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from stoker.errors import Say
from stoker.kit.summary import Metrics
from stoker.recipes.tag.config import MIN_TARGET_SCORE
from stoker.recipes.tag.data.documents import Document, Page
from stoker.recipes.tag.links import terms
from stoker.recipes.tag.links.addresses import from_top, is_usable, key_of_address, own_addresses
from stoker.recipes.tag.links.pages import Listed
from stoker.recipes.tag.links.ranking import Ranker, fit_ranker
from stoker.recipes.tag.links.targets import Draft, Mention, Targets, mentions_in, rows_of

_MOST_LINKS = 100_000
_FOLDS, _LINKS_TO_FIT_ON = 10, 5000
_LEAD_CHARACTERS = 300


class _Link(NamedTuple):
    mention: Mention
    url: str
    article: int


def _links_of(document: Document, draft: Draft, article: int) -> list[_Link]:
    pairs = zip(mentions_in(document.text, draft, document.spans), draft.page.addresses, strict=True)
    return [_Link(own, from_top(url, draft.page.file), article) for own, url in pairs if is_usable(url)]


def _articles(documents: Iterable[Document]) -> Iterator[tuple[Document, Draft]]:
    return ((own, Draft.of(own.text, own.page)) for own in documents if own.page is not None)


def learn_targets(documents: Iterable[Document], listed: Sequence[Listed], top: str, say: Say) -> Targets:
    links, leads = list[_Link](), list[Mention]()
    for number, (document, draft) in enumerate(_articles(documents)):
        if len(links) > _MOST_LINKS:
            say(f"Targets are learnt from the first {number:,} articles, which have {len(links):,} links")
            break
        links += _links_of(document, draft, number)
        leads.append(Mention("", terms.context(document.text, 0, _LEAD_CHARACTERS), draft))
    pages = [lead.draft.page for lead in leads]
    found = own_addresses(pages, sorted({link.url for link in links})) | _listed_addresses(pages, listed)
    if unknown := sum(page.file not in found for page in pages):
        say(f"{unknown:,} articles are no targets, as their addresses are unknown; --pages can give them")
    own = [_Link(leads[n], found[page.file], n) for n, page in enumerate(pages) if page.file in found]
    folders = Counter(posixpath.dirname(page.file) for page in pages)
    gathered = _Gathered(links, own, [lead.draft for lead in leads], listed)
    home = max(folders, key=folders.__getitem__, default="")
    return dataclasses.replace(gathered.targets(), ranker=gathered.ranker(), top=top, home=home)


def _listed_addresses(pages: Sequence[Page], listed: Sequence[Listed]) -> dict[str, str]:
    """By file. The table may name it from a folder above the training folder."""
    files, found = {page.file for page in pages}, {}
    for row in listed:
        parts = row.file.replace("\\", "/").split("/")
        if file := next((own for at in range(len(parts)) if (own := "/".join(parts[at:])) in files), None):
            found[file] = row.url
    return found


class _Gathered:
    def __init__(
        self, links: list[_Link], own: list[_Link], drafts: Sequence[Draft], listed: Sequence[Listed]
    ) -> None:
        """`own` has a link to each article, with the article's first sentences as its context."""
        self._links, self._own, self._every, self._listed = links, own, links + own, listed
        self._keys = [key_of_address(link.url) for link in self._every]
        self._phrases = [link.mention.phrase for link in links]
        self._rows = rows_of([link.mention for link in self._every])
        self._topics = sparse.vstack([terms.matrix_of([]), *(draft.topic for draft in drafts)], "csr")
        newest = max((draft.day or 0 for draft in drafts), default=0)
        self._days = [draft.day or newest for draft in drafts]

    def targets(self, without_fold: int | None = None) -> Targets:
        linking = [row for row, link in enumerate(self._links) if link.article % _FOLDS != without_fold]
        rows = [*linking, *range(len(self._links), len(self._every))]
        spellings = defaultdict[str, Counter[str]](Counter)
        for row in rows:
            spellings[self._keys[row]][self._every[row].url] += 1
        numbers = {key: number for number, key in enumerate(spellings)}
        citations = [(self._every[row].article, numbers[self._keys[row]]) for row in rows]
        phrases, own = defaultdict[str, Counter[int]](Counter), citations[len(linking) :]
        uses = zip((self._phrases[row] for row in linking), citations, strict=False)
        for phrase, (_, number) in dict.fromkeys(uses):
            phrases[phrase][number] += 1
        titles = {n: link.mention.draft.page.title for (_, n), link in zip(own, self._own, strict=True)}
        summing = sparse.csr_array(
            (np.ones(len(rows), np.float32), ([number for _, number in citations], rows)),
            (len(numbers), len(self._every)),
        )
        return Targets(
            [counts.most_common(1)[0][0] for counts in spellings.values()],
            [titles.get(number) for number in range(len(numbers))],
            {phrase: list(counts.items()) for phrase, counts in phrases.items()},
            sorted(set(citations)),
            own,
            self._days,
            counts={name: summing @ counts for name, counts in self._rows.items()} | {"topics": self._topics},
        ).with_pages(self._listed)

    def ranker(self) -> Ranker:
        """Fitted on some articles at a time, whose own links are left out of the targets' histories."""
        parts, count = list[list[Any]](), 0
        for fold in sorted({link.article % _FOLDS for link in self._links}):
            rows = [row for row, link in enumerate(self._links) if link.article % _FOLDS == fold]
            targets, rows = self.targets(fold), rows[: _LINKS_TO_FIT_ON - count]
            right = iter([targets.numbers.get(self._keys[row], -2) for row in rows])
            for own, shortlists, features in targets.features([self._links[row].mention for row in rows]):
                is_right = shortlists == np.array([next(right) for _ in own])[:, None]
                parts.append([features, shortlists >= 0, is_right])
            if (count := count + len(rows)) == _LINKS_TO_FIT_ON:
                break
        if not (width := max((part[0].shape[1] for part in parts), default=0)):
            return Ranker()
        return fit_ranker(
            *(np.concatenate([_padded(a, width) for a in own]) for own in zip(*parts, strict=True))
        )


def _padded(array: Any, width: int) -> Any:
    return np.pad(array, [(0, (width - size) * (axis == 1)) for axis, size in enumerate(array.shape)])


def score_targets(targets: Targets, documents: Iterable[Document]) -> dict[str, Mapping[str, Metrics]]:
    """On the authors' spans: how often the first target is right, beside the phrase's commonest address."""
    counts = {name: Counter[str]() for name in ("model", "commonest address")}
    for document, draft in _articles(documents):
        links = _links_of(document, draft, 0)
        for link, ranked in zip(links, targets.suggest([link.mention for link in links]), strict=True):
            key = key_of_address(link.url)
            best: dict[str, Any] = ranked[0] if ranked else {"url": None, "score": 0}
            commonest = targets.commonest(link.mention)
            answers = (best["url"], best["score"] >= MIN_TARGET_SCORE), (commonest, commonest is not None)
            for own, (url, is_sure) in zip(counts.values(), answers, strict=True):
                is_right = url is not None and key_of_address(from_top(url, draft.page.file)) == key
                is_known = key in targets.numbers
                own.update(links=1, known=is_known, right=is_right and is_known)
                own.update(sure=is_sure, sure_and_right=is_sure and is_right)
    table = {
        name: {
            "links": own["links"],
            "known": own["known"],
            "right_if_known": own["right"] / own["known"] if own["known"] else None,
            "applied": own["sure"],
            "right_if_applied": own["sure_and_right"] / own["sure"] if own["sure"] else None,
        }
        for name, own in counts.items()
        if own["links"]
    }
    return {"first target": table} if table else {}
