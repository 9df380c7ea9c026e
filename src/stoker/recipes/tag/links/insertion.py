"""Putting links into an article's source. Each must read back as that link, with the prose as it was."""

import bisect
import difflib
import html
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from stoker.errors import InputError
from stoker.inputs.text import find_encoding
from stoker.inputs.unpacking import PlainFile
from stoker.recipes.tag.data.reading import Article
from stoker.recipes.tag.links.addresses import from_top, is_usable, key_of_address

_UNSAFE = re.compile(r"""[\s"<>\\^`{|}]""")
_ENTITY = re.compile(r"&(?=#?\w+;)")
# What a site's generator may read in its own way: wiki links, citations, formulas, bare addresses, mentions.
_WHOLE = re.compile(
    r"\[\[[^\]]{0,500}\]\]|\[[^\[\]]{0,500}\]|\{[^{}]{0,500}\}|\$\$[^$]{0,2000}\$\$|\$[^\s$][^$\r\n]{0,200}(?<!\s)\$(?!\d)"
    r"|\b(?:\w{2,10}://|www\.)[^\s<>\"]*[^\s<>\".,;:!?)*_'`]|(?<![\w.+-])[\w.+-]*@\w(?:[\w.-]*\w)?"
)
# What Markdown takes for prose, and a generator does not: Pelican's header, MDX's exports, the bodies of
# shortcodes and of Liquid's raw blocks, and LaTeX's environments.
_NO_PROSE = re.compile(
    r"\A(?=(?:[\w-]+:[^\r\n]*\r?\n)*?(?i:title):)(?:[^\r\n]+(?:\r?\n|\Z))+"
    r"|(?<![^\r\n])export (?:const|let|var|default|function|async)\b(?:[^\r\n]+(?:\r?\n|\Z))+"
    r"|\{\{< *([\w-]+)(?:(?!\{\{< *\1\b).){0,50000}?\{\{< */\1 *>\}\}"
    r"|\{%-? *(raw|codeblock)\b.{0,50000}?\{%-? *end\2"
    r"|\\begin(\{\w+\*?\}).{0,50000}?\\end\3",
    re.DOTALL,
)
# A bare address works as it is, and a generator may embed what it leads to.
_NOT_IN_A_LINK = re.compile(r"://|\[\^|\[\[|\]\(|\{[{%]|<a[\s>]|</a>", re.IGNORECASE)


class _Link(NamedTuple):
    start: int
    end: int
    """In the source."""
    text: tuple[int, int]
    """In the prose."""
    url: str
    is_markdown: bool


def with_links(
    article: Article, spans: Iterable[dict[str, Any]], least_score: float, most: int | None, encoding: str
) -> tuple[str, int]:
    """The source with each span's first target, unless that is linked already; and how many links are new."""
    source, encoding = article.source, "ascii" if article.source.isascii() else encoding
    taken = {key_of_address(from_top(url, "")) for url in article.prose.addresses if is_usable(url)}
    whole = [found.span() for found in _WHOLE.finditer(source)]
    closed = [found.span() for found in _NO_PROSE.finditer(source)]
    waiting = []
    sure = (span for span in spans if span["targets"] and span["targets"][0]["score"] >= least_score)
    for span in sorted(sure, key=lambda span: -span["score"] * span["targets"][0]["score"]):
        start, end, url = span["source"]["start"], span["source"]["end"], span["targets"][0]["url"]
        around = (whole[at - 1] for edge in (start, end) if (at := bisect.bisect_left(whole, (edge,))))
        cuts = any(low < edge < high for low, high in around for edge in (start, end))
        cuts = cuts or any(low < end and start < high for low, high in closed)
        if is_usable(url) and not cuts and _can_be_wrapped(source[start:end]):
            safe = _UNSAFE.sub(lambda found: quote(found[0]), url)
            link = _Link(start, end, (span["start"], span["end"]), safe, article.is_markdown)
            waiting.append((key_of_address(from_top(url, "")), link))
    placed: list[_Link] = []
    while waiting and len(placed) != most:  # again, if a target's best span had no room for a link
        best = dict[str, _Link]()
        for key, link in waiting:
            if key not in taken and len(placed) + len(best) != most:
                best.setdefault(key, link)
        placed = _placed(article, placed, list(best.values()), encoding)
        starts = {link.text for link in placed}
        taken |= {key for key, link in best.items() if link.text in starts}
        waiting = [(key, link) for key, link in waiting if key not in taken and best.get(key) != link]
    return _written(source, placed, encoding), len(placed)


def _can_be_wrapped(source: str) -> bool:
    """It holds no link, address, footnote or template call, and closes no element that it did not open."""
    closed, opened = (Counter(re.findall(rf"{start}(\w+)", source.lower())) for start in ("</", "<"))
    return closed <= opened and not _NOT_IN_A_LINK.search(source)


def _placed(article: Article, placed: list[_Link], new: list[_Link], encoding: str) -> list[_Link]:
    """Halves `new` until the links read back. Where Markdown's syntax does not, as in HTML, <a> may."""
    if not new or _reads_back(article, sorted(placed + new), encoding):
        return placed + new
    if len(new) == 1:
        return _placed(article, placed, [new[0]._replace(is_markdown=False)] * new[0].is_markdown, encoding)
    half = len(new) // 2
    return _placed(article, _placed(article, placed, new[:half], encoding), new[half:], encoding)


def _reads_back(article: Article, links: Sequence[_Link], encoding: str) -> bool:
    if any(one.end > other.start for one, other in itertools.pairwise(links)):
        return False
    old, new = article.prose, Article.of(_written(article.source, links, encoding), article.is_markdown).prose
    before, after = ({*zip(own.links, own.addresses, strict=True)} for own in (old, new))
    added = sorted(after - before)
    return (
        (new.text, new.code, new.emphasis) == (old.text, old.code, old.emphasis)
        and new.misplaced_links == old.misplaced_links
        and before <= after
        and len(added) == len(links)
        and all(
            start <= link.text[0] and link.text[1] <= end and url == link.url
            for ((start, end), url), link in zip(added, links, strict=True)
        )
    )


def _written(source: str, links: Iterable[_Link], encoding: str) -> str:
    parts, at = [], 0
    for link in sorted(links):
        text = source[link.start : link.end]
        escaped = (
            re.sub(r"[()]", r"\\\g<0>", _ENTITY.sub("&amp;", link.url))
            if link.is_markdown
            else html.escape(link.url)
        )
        url = escaped.encode(encoding, "xmlcharrefreplace").decode(encoding)
        parts += [
            source[at : link.start],
            f"[{text}]({url})" if link.is_markdown else f'<a href="{url}">{text}</a>',
        ]
        at = link.end
    return "".join([*parts, source[at:]])


def spelling_of(file: PlainFile, source: str, given: str | None) -> tuple[str, str]:
    """The BOM, or nothing, and the encoding that together give the file's bytes again."""
    data, found = file.path.read_bytes(), find_encoding(file.path, file.name, given)[0]
    for encoding in (f"{found}-le", f"{found}-be") if found in ("utf-16", "utf-32") else (found,):
        for mark in ("", "\ufeff"):
            if (mark + source).encode(encoding, "replace") == data:
                return mark, encoding
    raise InputError(
        f"{file.name} cannot be written in {found} without changing other bytes. Save it as UTF-8."
    )


def as_patch(path: Path, old: bytes, new: bytes) -> bytes:
    """A unified diff, for `patch -p0`. Only a line feed ends a line there."""
    path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    spelt = os.fsencode(path.as_posix())
    if re.search(rb'[\x00-\x20"\\]', spelt):
        spelt = b'"%s"' % re.sub(rb'[\x00-\x1f"\\]', lambda found: b"\\%03o" % found[0][0], spelt)
    before, after = (re.findall(rb"[^\n]*\n|[^\n]+", data) for data in (old, new))
    found = difflib.diff_bytes(difflib.unified_diff, before, after, spelt, spelt)
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in found
    )
