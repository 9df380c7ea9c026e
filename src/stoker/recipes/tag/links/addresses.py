"""Addresses: which may be suggested, which are the same, and which is an article's own.

A relative address is kept relative to the training folder, and is rewritten for the draft that gets it.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple
from urllib.parse import quote, unquote

from stoker.recipes.tag.data.documents import Page

_PARTS = re.compile(r"(?:([A-Za-z][A-Za-z\d+.-]*):)?(?://([^/?#]*))?([^?#]*)(.*)", re.DOTALL)
_SCHEMES = ("", "http", "https", "ftp", "mailto")
_ENDING = re.compile(r"(?:(?:^|/)_?index)?\.(?:html?|mdx?|markdown)$|/+$")
_SECRET = re.compile(
    r"(?i)[?&#;][\w-]*(?:token|secret|passw(?:or)?d|signature|api[_-]?key|\b(?:sig|auth|key))="
)
_ABOVE = "/_" * 32  # so that an address may lead out of the training folder
_LEAST_ARTICLES = 3
"""So many must be linked in one way before the others of their folder are taken to have such addresses."""


class _Parts(NamedTuple):
    scheme: str
    host: str
    path: str
    rest: str

    @classmethod
    def of(cls, address: str) -> "_Parts":
        found = _PARTS.match(address)
        assert found is not None
        return cls(*found.groups(""))

    @property
    def is_relative(self) -> bool:
        return not (self.scheme or self.host or self.path.startswith("/"))

    @property
    def site(self) -> str:
        return self.host.lower().removeprefix("www.")

    @property
    def page(self) -> str:
        return _ENDING.sub("", unquote(self.path))


def is_usable(address: str) -> bool:
    """Not a script, not a place within the page that has the link, and with no password or token."""
    parts = _Parts.of(address)
    if "@" in parts.host or _SECRET.search(parts.rest):
        return False
    is_plain = not re.search(r"[\x00-\x1f\x7f]|^\s", address)  # a browser would skip these to find a scheme
    return is_plain and parts.scheme.lower() in _SCHEMES and bool(parts.host or parts.path)


def key_of_address(address: str) -> str:
    """The same with http or https, with or without www., and with /, .html or index.html at the end."""
    parts = _Parts.of(address)
    return f"{'.' if parts.is_relative else parts.site}|{parts.page}{parts.rest}"


def last_part(address: str) -> str:
    """What tells it from the others of its site: its fragment, or else the page's name."""
    parts = _Parts.of(address)
    return unquote(parts.rest) or posixpath.basename(parts.page) or parts.site


def depth_of(address: str) -> int:
    return _Parts.of(address).page.count("/")


def from_top(address: str, file: str) -> str:
    """The address of a link in `file`."""
    return _rebased(address, posixpath.dirname(file), "")


def seen_from(address: str, file: str) -> str:
    """The address for a link in `file`."""
    return _rebased(address, "", posixpath.dirname(file))


def _rebased(address: str, old: str, new: str) -> str:
    if not (parts := _Parts.of(address)).is_relative:
        return address
    path = posixpath.relpath(f"{_ABOVE}/{_in_address(old)}/{parts.path}", f"{_ABOVE}/{_in_address(new)}")
    return "./" * (":" in path.partition("/")[0]) + path + "/" * parts.path.endswith("/") + parts.rest


def _in_address(path: str) -> str:
    return re.sub(r"[\x00-\x20#%?]", lambda found: quote(found[0]), path)


def _name_of(page: Page) -> str:
    """What its address ends in."""
    stated = _Parts.of(page.address).page or page.slug
    return (stated or posixpath.basename(_ENDING.sub("", page.file))).strip("/")


def own_addresses(pages: Sequence[Page], linked: Collection[str]) -> dict[str, str]:
    """By file: what an article states, or what follows from how its neighbours are `linked`."""
    ending_in = defaultdict[str, list[_Parts]](list)
    for parts in map(_Parts.of, linked):
        ending_in[posixpath.basename(parts.page)].append(parts)
    links_to_files = not {unquote(_Parts.of(a).path) for a in linked}.isdisjoint(page.file for page in pages)
    forms, sizes = defaultdict[str, Counter[tuple[str, str]]](Counter), Counter[str]()
    for page in pages:
        name, folder = _name_of(page), _folder_of(page)
        matches = (own for own in ending_in[posixpath.basename(name)] if f"/{own.page}".endswith(f"/{name}"))
        forms[folder].update(sorted({_form(own, name) for own in matches if name}))
        sizes[folder] += 1

    def address_of(page: Page) -> str:
        stated, folder = _Parts.of(page.address), _folder_of(page)
        (before, after), count = next(iter(forms[folder].most_common(1)), (("", ""), 0))
        if stated.host:
            return page.address
        if count >= max(_LEAST_ARTICLES, sizes[folder] / 20) and _name_of(page):
            return before + (page.address.lstrip("/") or _in_address(_name_of(page)) + after)
        if page.address:
            return "/" + page.address.lstrip("/")
        return _in_address(page.file) * links_to_files

    return {page.file: address for page in pages if is_usable(address := address_of(page))}


def _folder_of(page: Page) -> str:
    return posixpath.dirname(_ENDING.sub("", page.file))


def _form(parts: _Parts, name: str) -> tuple[str, str]:
    """What stands before and after the name."""
    site = f"{parts.scheme}:" * bool(parts.scheme) + f"//{parts.host}" * bool(parts.host)
    return site + _in_address(parts.page.removesuffix(name)), unquote(parts.path)[len(parts.page) :]


class SelfLinks:
    """Finds the targets that are an article itself, or a place within it."""

    def __init__(self, addresses: Sequence[str], titles: Sequence[str], own: Collection[str]) -> None:
        """`own` has the addresses of the training articles."""
        self._parts = list(map(_Parts.of, addresses))
        self._folders = {(parts.site, posixpath.dirname(parts.page)) for parts in map(_Parts.of, own)}
        self._by_name, self._by_title = (defaultdict[str, list[int]](list) for _ in range(2))
        for number, (parts, title) in enumerate(zip(self._parts, titles, strict=True)):
            self._by_name[posixpath.basename(parts.page)].append(number)
            self._by_title[title.casefold()] += [number] * bool(title)

    def of(self, page: Page) -> list[int]:
        name, stated = _name_of(page), _Parts.of(page.address)

        def is_it(parts: _Parts) -> bool:
            if parts.is_relative:  # in any folder, as a draft may not yet lie in its own
                return True
            if page.address:
                on_site = "" in (stated.site, parts.site) or stated.site == parts.site
                return on_site and parts.page.strip("/") == name
            return (parts.site, posixpath.dirname(parts.page)) in self._folders

        names = {posixpath.basename(own) for own in (name, _ENDING.sub("", page.file))}
        found = [n for own in names for n in self._by_name.get(own, ()) if is_it(self._parts[n])]
        pages = [self._parts[n] for n in self._by_title.get(page.title.casefold(), ())]
        return found + [
            number
            for own in pages
            for number in self._by_name[posixpath.basename(own.page)]
            if (self._parts[number].site, self._parts[number].page) == (own.site, own.page)
        ]
