"""Markdown to prose: CommonMark with tables, front matter, footnotes and template calls."""

import bisect
import functools
import re
from collections.abc import Callable

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from stoker.errors import InputError
from stoker.inputs.html import feed_html
from stoker.inputs.literals import DEEPEST
from stoker.inputs.prose import Prose, ProseBuilder
from stoker.inputs.templates import CALL, as_plain_markdown, front_matter

_LINE_END = re.compile(r"\r\n?|\n")
# Template calls, footnote marks, alerts, and attribute lists such as {:target="_blank"} after a link.
_NOT_TEXT = re.compile(
    rf"{CALL}|\[\^[^\]\s]{{1,100}}\]:?|^\[![A-Za-z]+\]|(?<=[)\]])\{{(?:[:.#]|\w+=)[^{{}}]{{0,500}}\}}"
)


@functools.cache
def _parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"maxNesting": DEEPEST + 1}).enable(["table", "strikethrough"])
    parser.inline.ruler.before("text", "position", _note_position)
    parser.core.ruler.disable("text_join")
    parser.validateLink = lambda url: True  # type: ignore[method-assign]  # nothing is rendered or followed
    parser.normalizeLink = lambda url: url  # type: ignore[method-assign]
    return parser


def _note_position(state: StateInline, silent: bool) -> bool:
    """The parser keeps no offsets within a line, so this rule leaves a token before each other rule's."""
    if silent:
        return False
    state.push("position", "", 0).meta["at"] = state.pos
    if dropped := _NOT_TEXT.match(state.src, state.pos, state.posMax):
        state.pos = dropped.end()
    return dropped is not None


def read_markdown(source: str) -> Prose:
    fields, source = front_matter(source), as_plain_markdown(source)
    line_starts = [0, *(end.end() for end in _LINE_END.finditer(source)), len(source)]
    builder = ProseBuilder()
    for token in _parser().parse(source):
        at = line_starts[token.map[0]] if token.map else 0
        if token.level >= DEEPEST:  # the parser leaves out what lies deeper
            line = token.map[0] + 1 if token.map else 1
            raise InputError(f"line {line}: lists and quotes are nested past the limit of {DEEPEST} levels.")
        if token.type == "html_block":
            feed_html(builder, token.content, _source_mapper(token, source, line_starts))
        elif token.type == "inline":
            if not token.content.startswith("{{") or re.match(CALL, token.content):
                _feed_inline(builder, token, _source_mapper(token, source, line_starts))
        elif token.nesting == 1:
            builder.close("a", at)  # one that a block of HTML left open
            builder.open(token.tag, {}, at)
        else:
            builder.close(token.tag if token.nesting else "pre", at)
    return builder.finish(fields)


def _source_mapper(token: Token, source: str, line_starts: list[int]) -> Callable[[int], int]:
    """From an offset in a block's content to one in the source, whose lines may begin with > or a bullet."""
    starts, shifts, start = [], [], 0
    for number, line in enumerate(token.content.split("\n"), token.map[0] if token.map else 0):
        first, last = (line_starts[min(n, len(line_starts) - 1)] for n in (number, number + 1))
        found = source[first:last].replace("\0", "\ufffd").rfind(line.strip())
        starts.append(start)
        shifts.append(first + max(0, found) - start - (len(line) - len(line.lstrip())))
        start += len(line) + 1
    return lambda at: at + shifts[bisect.bisect_right(starts, at) - 1]


def _feed_inline(builder: ProseBuilder, inline: Token, to_source: Callable[[int], int]) -> None:
    source, at = inline.content, 0
    for token in inline.children or ():
        if token.type == "position":
            at = token.meta["at"]
        elif token.type == "text":
            at = max(at, source.find(token.content, at, at + len(token.content) + 1))  # past an autolink's <
            builder.add(token.content, to_source(at))
            at += len(token.content)
        elif token.type == "text_special":
            builder.add(token.content, to_source(at), to_source(at) + len(token.markup))
        elif token.type in ("softbreak", "hardbreak"):
            builder.add(" ", to_source(at))
        elif token.type == "code_inline":
            _feed_code(builder, token, source, at, to_source)
        elif token.type == "html_inline":
            feed_html(
                builder, token.content, functools.partial(lambda by, offset: to_source(by + offset), at)
            )
        elif token.nesting == 1:
            builder.open(
                token.tag, dict.fromkeys(token.attrs), to_source(at), str(token.attrs.get("href", ""))
            )
            at += len(token.markup) * (token.tag != "a")
        elif token.nesting == -1:
            at += len(token.markup) * (token.tag != "a")
            builder.close(token.tag, to_source(max(0, at - 1)) + 1)


def _feed_code(
    builder: ProseBuilder, token: Token, source: str, at: int, to_source: Callable[[int], int]
) -> None:
    builder.open("code", {}, to_source(at))
    at += len(token.markup)
    for run in re.findall(r"\s+|\S+", token.content):
        at = at if run.isspace() else source.index(run, at)
        builder.add(run, to_source(at))
        at += len(run)
    builder.close("code", to_source(source.index(token.markup, at)) + len(token.markup))
