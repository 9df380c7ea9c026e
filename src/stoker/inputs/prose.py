"""An article's prose without its markup: the text, its links, and the way back to the source."""

import bisect
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker.inputs.templates import is_computed

BREAK = "\n\n"

_VOID = set("area base br col embed hr img input link meta param source track wbr".split())
_BLOCKS = set(
    "address article aside blockquote body caption center dd details dialog div dl dt fieldset figcaption "
    "figure footer form h1 h2 h3 h4 h5 h6 header hr html li main menu nav ol p pre section summary table "
    "tbody td tfoot th thead tr ul".split()
)
_NOT_PROSE = set(
    "aside audio button canvas dialog footer h1 h2 h3 h4 h5 h6 header iframe math menu nav noscript object "
    "pre rp rt script select style svg template textarea th title video".split()
)
_NAVIGATION_ROLES = {"banner", "complementary", "contentinfo", "menu", "navigation", "search"}
_NAVIGATION_NAMES = {"breadcrumb", "breadcrumbs", "footer", "menu", "nav", "navbar", "navigation", "toc"}
_ENDED_BY_ITS_LIKE = {"a", "dd", "dt", "li", "p", "td", "th", "tr"}
_UNREAD_NAMES = {
    "footnote-backref",
    "footnote-ref",
    "headerlink",
    "screen-reader-text",
    "sr-only",
    "visually-hidden",
}
_HEADINGS = {f"h{level}" for level in range(1, 7)}
_CELLS = {"td", "th"}
_CODE = ("code", "kbd", "samp", "tt")
_MARKS = dict.fromkeys(_CODE, "code") | dict.fromkeys(("b", "em", "i", "strong"), "emphasis")
_ADDRESS_FIELDS = ("canonical_url", "canonical", "url", "permalink", "path")


class _Inline(NamedTuple):
    """An element such as emphasis: the text in it, and its source with the delimiters."""

    start: int
    end: int
    source_start: int
    source_end: int


@dataclass(frozen=True)
class Prose:
    text: str
    """With a blank line between paragraphs, and single spaces within them."""
    links: list[tuple[int, int]]
    addresses: list[str]
    """Of each link. Empty where a template computes it."""
    code: list[tuple[int, int]]
    emphasis: list[tuple[int, int]]
    title: str
    address: str
    """The article's own, if it states one."""
    slug: str
    """What its front matter puts in its address, in place of the file's name."""
    date: str
    """As its front matter or its <meta> has it."""
    misplaced_links: int
    """How many lie inside code or inside another <a>."""
    _pieces: list[tuple[int, int, int, int]]
    """Runs of text without a space: start, end, and the same in the source."""
    _edges: list[tuple[int, _Inline]]
    """In order, the first and the last character of each inline element."""

    def source_range(self, start: int, end: int) -> tuple[int, int]:
        """What to wrap in the source to link `text[start:end]`."""
        first, last = (
            self._pieces[bisect.bisect_right(self._pieces, at, key=lambda piece: piece[0]) - 1]
            for at in (start, end - 1)
        )
        source_start = first[2] + (start - first[0]) * _is_verbatim(first)
        source_end = last[3] - (last[1] - end) * _is_verbatim(last)
        low, high = (bisect.bisect_left(self._edges, (at,)) for at in (start, end))
        for _, inline in self._edges[low:high]:
            if not inline.start <= start < end <= inline.end:  # a link may stand inside, but not cross
                source_start = min(source_start, inline.source_start)
                source_end = max(source_end, inline.source_end)
        return source_start, source_end


def _is_verbatim(piece: tuple[int, int, int, int]) -> bool:
    return piece[1] - piece[0] == piece[3] - piece[2]


@dataclass
class _Open:
    tag: str
    source_start: int
    first_piece: int
    skipped: bool
    in_main: bool
    link: int | None
    """Tells this link from the next."""
    has_header: bool = False
    title: list[str] | None = None
    """Where its text goes, if that may be the article's title."""


@dataclass
class ProseBuilder:
    """Takes tags and text in the order of the source, from Markdown and HTML alike."""

    only_main: bool = False
    _stack: list[_Open] = field(default_factory=lambda: [_Open("", 0, 0, False, False, None)])
    _open_tags: Counter[str] = field(default_factory=Counter)
    _tables: list[_Open] = field(default_factory=list)
    _parts: list[str] = field(default_factory=list)
    _length: int = 0
    _gap: str = BREAK
    """What goes before the next piece of text."""
    _links: list[tuple[int, int]] = field(default_factory=list)
    _last_link: int | None = None
    _pieces: list[tuple[int, int, int, int]] = field(default_factory=list)
    _edges: list[tuple[int, _Inline]] = field(default_factory=list)
    _hrefs: dict[int, str] = field(default_factory=dict)
    _addresses: list[str] = field(default_factory=list)
    _marks: dict[str, list[tuple[int, int]]] = field(default_factory=lambda: defaultdict(list))
    _titles: dict[str, list[str]] = field(default_factory=dict)
    _canonical: str = ""
    _published: str = ""
    _misplaced_links: int = 0

    def open(self, tag: str, attributes: Mapping[str, str | None], at: int, href: str = "") -> None:
        href = (href or attributes.get("href") or "").strip()
        if tag == "a":
            self._hrefs[at] = "" if is_computed(href) else href
            self._misplaced_links += any(self._open_tags[outer] for outer in ("a", *_CODE))
        elif tag == "link" and attributes.get("rel") == "canonical":
            self._canonical = href
        elif tag == "meta" and attributes.get("property") == "article:published_time":
            self._published = attributes.get("content") or ""
        if tag == "p" or tag in _HEADINGS:
            self._close_heading(at)
        top = self._stack[-1].tag
        if (tag == top and tag in _ENDED_BY_ITS_LIKE) or (top in _CELLS and tag in (*_CELLS, "tr")):
            self.close(top, at)
        if tag in _BLOCKS or tag == "br":
            self._gap = BREAK if tag in _BLOCKS else self._gap or " "
        if tag in _VOID:
            return
        if tag == "th" and self._tables:
            self._tables[-1].has_header = True
        parent = self._stack[-1]
        # A table with a header holds data. One without may be the page's layout.
        is_data = tag == "td" and bool(self._tables) and self._tables[-1].has_header
        element = _Open(
            tag,
            at,
            first_piece=len(self._pieces),
            skipped=parent.skipped or is_data or _is_not_prose(tag, attributes),
            in_main=parent.in_main or tag == "main" or attributes.get("role") == "main",
            link=at if tag == "a" and "href" in attributes else parent.link,
            title=parent.title,
        )
        if tag in ("title", "h1") and tag not in self._titles and not self._open_tags["svg"]:
            element.title = self._titles[tag] = []
        self._stack.append(element)
        self._open_tags[tag] += 1
        if tag == "table":
            self._tables.append(element)

    def close(self, tag: str, end: int) -> None:
        """Also closes whatever was left open inside."""
        if tag in _HEADINGS:
            self._close_heading(end)
        else:
            self._close(tag, end)

    def _close_heading(self, end: int) -> None:
        """Of any level, as one with a mistyped end would swallow the rest of the page."""
        for tag in _HEADINGS:
            if self._open_tags[tag]:
                self._close(tag, end)

    def _close(self, tag: str, end: int) -> None:
        if tag in _BLOCKS:
            self._gap = BREAK
        while self._open_tags[tag]:
            element = self._stack.pop()
            self._open_tags[element.tag] -= 1
            if element.tag == "table":
                self._tables.pop()
            if element.tag in _MARKS and element.first_piece < len(self._pieces):
                marked = self._pieces[element.first_piece][0], self._length
                self._marks[_MARKS[element.tag]].append(marked)
            if element.tag == tag:
                first, source = element.first_piece, (element.source_start, end)
                if tag in _CODE:  # no link may stand inside it, so each of its pieces stands for all of it
                    self._pieces[first:] = [(*piece[:2], *source) for piece in self._pieces[first:]]
                elif tag not in _BLOCKS and first < len(self._pieces):
                    inline = _Inline(self._pieces[first][0], self._length, *source)
                    self._edges += [(inline.start, inline), (inline.end - 1, inline)]
                return

    def add(self, text: str, at: int, end: int | None = None) -> None:
        """Text that stands in the source from `at`: as it is, or with `end`, in another spelling."""
        if (title := self._stack[-1].title) is not None:
            title.append(text)
        if self._stack[-1].skipped or (self.only_main and not self._stack[-1].in_main):
            return
        for run in re.finditer(r"(\s+)|\S+", text):
            if run[1]:
                self._gap = self._gap or " "
            else:
                self._add_piece(run[0], *((at + run.start(), at + run.end()) if end is None else (at, end)))

    def _add_piece(self, text: str, source_start: int, source_end: int) -> None:
        gap, element = self._gap, self._stack[-1]
        if self._length:
            self._parts.append(gap)
            self._length += len(gap)
        start = self._length
        self._parts.append(text)
        self._length += len(text)
        self._pieces.append((start, self._length, source_start, source_end))
        if element.link is not None:
            goes_on = element.link == self._last_link and gap != BREAK
            self._links.append((self._links.pop()[0] if goes_on else start, self._length))
            self._addresses += [self._hrefs[element.link]] * (not goes_on)
        self._gap, self._last_link = "", element.link

    def finish(self, front_matter: Mapping[str, str]) -> Prose:
        titles = (front_matter.get("title", ""), *("".join(self._titles.get(t, ())) for t in ("title", "h1")))
        addresses = (*(front_matter.get(name, "") for name in _ADDRESS_FIELDS), self._canonical)
        return Prose(
            "".join(self._parts),
            self._links,
            self._addresses,
            self._marks["code"],
            self._marks["emphasis"],
            " ".join(next(filter(str.strip, titles), "").split()),
            next((own for own in addresses if own and not is_computed(own) and "/:" not in own), ""),
            front_matter.get("slug", ""),
            front_matter.get("date", self._published),
            self._misplaced_links,
            self._pieces,
            sorted(self._edges),
        )


def _is_not_prose(tag: str, attributes: Mapping[str, str | None]) -> bool:
    names = f"{attributes.get('class') or ''} {attributes.get('id') or ''}".lower().split()
    return (
        tag in _NOT_PROSE
        or "hidden" in attributes
        or not _UNREAD_NAMES.isdisjoint(names)
        or "display:none" in (attributes.get("style") or "").replace(" ", "")
        or (attributes.get("href") or "").startswith(("#fn:", "#fnref", "#cite_note", "#cite_ref"))
        or attributes.get("role") in ("doc-noteref", "doc-backlink")
        or attributes.get("aria-hidden") == "true"
        or attributes.get("role") in _NAVIGATION_ROLES
        or (tag in ("div", "ol", "ul", "section") and not _NAVIGATION_NAMES.isdisjoint(names))
    )
