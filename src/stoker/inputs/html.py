"""HTML to prose. The standard library's parser is used as it alone says where text stands in the source."""

import html
import itertools
import re
from collections.abc import Callable
from html.parser import HTMLParser

from stoker.inputs.prose import Prose, ProseBuilder
from stoker.inputs.templates import CALL, front_matter, without_front_matter_and_code

_TEXT = re.compile(rf"(?P<call>{CALL})|&#?\w+;?|[^&\n{{]+|[&\n{{]")


def read_html(source: str) -> Prose:
    """Of a page with a <main> element, only what is in it."""
    fields, source = front_matter(source), without_front_matter_and_code(source)

    def read(only_main: bool) -> Prose:
        builder = ProseBuilder(only_main)
        feed_html(builder, source, lambda at: at)
        return builder.finish(fields)

    has_main = re.search(r"""<main[\s>]|role=["']?main""", source, re.IGNORECASE)
    return prose if has_main and (prose := read(True)).text else read(False)


def feed_html(builder: ProseBuilder, source: str, to_source: Callable[[int], int]) -> None:
    """`to_source` maps an offset in `source` to one in the file."""
    events = _Events(source).events
    for (start, kind, tag, attributes), (end, *_) in itertools.pairwise([*events, (len(source), "", "", {})]):
        if kind in ("open", "empty"):
            builder.open(tag, attributes, to_source(start))
        if kind in ("close", "empty"):
            builder.close(tag, to_source(end - 1) + 1)
        if kind == "text":
            for run in _TEXT.finditer(source, start, end):
                spelt = "" if run["call"] else html.unescape(run[0])
                builder.add(
                    spelt, to_source(run.start()), None if spelt == run[0] else to_source(run.end() - 1) + 1
                )


class _Events(HTMLParser):
    """Where each thing starts, which is also where the one before it ends."""

    def __init__(self, source: str) -> None:
        super().__init__()
        self.events: list[tuple[int, str, str, dict[str, str | None]]] = []
        self._line_starts = [0, *(end.end() for end in re.finditer("\n", source))]
        # To a browser "<![" opens a comment, where older versions of this parser raise.
        self.feed(source.replace("<![", "<! "))
        # What is still open now is a tag or a comment that never ends, or else plain text.
        self._note("other" if re.match(r"<[a-zA-Z!/?]", self.rawdata) else "text")

    def _note(self, kind: str, tag: str = "", attributes: list[tuple[str, str | None]] | None = None) -> None:
        line, column = self.getpos()
        self.events.append((self._line_starts[line - 1] + column, kind, tag, dict(attributes or ())))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._note("open", tag, attrs)

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._note("open" if tag == "a" else "empty", tag, attrs)  # as in <a href=/docs/>

    def handle_endtag(self, tag: str) -> None:
        self._note("close", tag)

    def handle_data(self, data: str) -> None:
        self._note("text")

    def handle_comment(self, data: str) -> None:
        self._note("other")

    def handle_decl(self, decl: str) -> None:
        self._note("other")

    def handle_pi(self, data: str) -> None:
        self._note("other")
