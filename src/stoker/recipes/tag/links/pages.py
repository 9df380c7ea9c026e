"""The table of --pages: addresses that can be linked to, with their titles."""

from pathlib import Path
from typing import NamedTuple

from stoker.errors import InputError, Say, listing
from stoker.inputs.tables import cell_text, open_table
from stoker.recipes.tag.links.addresses import is_usable

_URL, _TITLE = ("url", "address", "link", "href"), ("title", "name")


class Listed(NamedTuple):
    url: str
    title: str
    file: str = ""
    """The training article that it is, if any."""


def read_pages(path: Path, encoding: str | None, sheet: str | None, say: Say) -> list[Listed]:
    with open_table(path, [*_URL, *_TITLE], encoding, sheet=sheet) as table:
        url, title, file = (
            next((at for name in names if (at := table.find(name)) is not None), None)
            for names in (_URL, _TITLE, ["file"])
        )
        if url is None or title is None:
            raise InputError(
                f'{table.name} needs the columns "url" and "title", and has {listing(table.columns)}. '
                "Rename two."
            )
        pages = []
        for row in table.rows:
            page = Listed(*("" if at is None else cell_text(row.cells[at]) for at in (url, title, file)))
            if not page.url:
                table.oddities["have no address, and were left out"] += 1
            elif not is_usable(page.url) or page.url.startswith("www.") or not {*"/.:"} & {*page.url}:
                raise InputError(
                    f"{table.place(row)}: {page.url[:80]!r} is no address of a page. "
                    "Begin it with https://, or with / for one of the same site."
                )
            else:
                pages.append(page._replace(title=" ".join(page.title.split())))
        for note in table.notes():
            say(note)
    if not pages:
        raise InputError(f"{path} lists no page. Add a row with a url and a title, or leave out --pages.")
    return pages
