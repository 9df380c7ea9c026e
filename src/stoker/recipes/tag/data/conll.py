"""Files with a token and its tag on each line: CoNLL and its relatives."""

import itertools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from stoker.errors import InputError
from stoker.inputs.grids import column_key
from stoker.inputs.names import folded
from stoker.recipes.tag.data.documents import Document, from_tokens, is_outside, is_tag

Cells = list[str]
Line = tuple[int, Cells]

TOKEN_NAMES = ("token", "tokens", "word", "words", "form", "text")
TAG_NAMES = ("ner", "ner_tag", "ner_tags", "tag", "tags", "label", "labels", "entity")
SENTENCE_NAMES = ("sentence", "sentence #", "sentence_id", "sent_id", "sentence_idx")
NEW_DOCUMENT = "# newdoc"
_DOCUMENT_START = "-DOCSTART-"
_PHRASES = {"NP", "NC"}  # a column with noun phrases holds syntax, as the third of CoNLL-2003 does
_LEAST_OUTSIDE = 0.2
_MOST_STRAYS = 0.1  # of nested tags, those that an annotator's slip left outside any outer span


@dataclass(frozen=True)
class Layout:
    token: int = 0
    tag: int = -1
    """Without a header it counts from the end, as a line may have more spaces than columns."""
    bare_tags: bool = False
    """PER, and not B-PER."""
    token_name: str | None = None
    """What a header calls the tokens."""
    sentence: int | None = None
    """A column whose value changes where a sentence begins."""
    numbered: bool = False
    width: int = 2

    @property
    def has_header(self) -> bool:
        return self.token_name is not None


def cells_of(line: str) -> Cells:
    if "\t" not in line:
        return [cell for cell in line.rstrip("\n").split(" ") if cell] if line.strip() else []
    cells = [cell.strip(" ") for cell in line.rstrip(" \t\n").split("\t")]
    filled = list(filter(None, cells))
    return [" ", *filled] if len(filled) == 1 < len(cells) else filled if line.strip() else []


def layout_of(lines: Sequence[Cells]) -> Layout | None:
    """From a file's first lines. None if no column holds tags."""
    rows = [cells for cells in lines if len(cells) > 1 and not cells[0].startswith(("#", _DOCUMENT_START))]
    return (_under_header(rows) or _without_header(rows)) if rows else None


def _under_header(rows: Sequence[Cells]) -> Layout | None:
    header, *body = rows
    names = [column_key(cell) for cell in header]
    token, tag, sentence = (_named(names, known) for known in (TOKEN_NAMES, TAG_NAMES, SENTENCE_NAMES))
    # In a sentence, "word" or "text" is a token like any other, and has a tag.
    if any(map(is_tag, header[1:])) or (token, tag) == (None, None):
        return None
    columns = {at: [cells[at] for cells in body if at < len(cells)] for at in range(len(header))}
    chosen = _outer({at: own for at, own in columns.items() if at == tag and own})
    chosen = (
        _outer({at: own for at, own in columns.items() if at != token and own}) if chosen is None else chosen
    )
    if chosen is None or (None in (token, tag) and not _is_prefixed(columns[chosen])):
        return None
    if token is None:
        words = (at for at, own in columns.items() if at != sentence and not all(map(str.isdecimal, own)))
        token = next(words, chosen)
    is_bare = not _is_prefixed(columns[chosen])
    return None if token == chosen else Layout(token, chosen, is_bare, names[token], sentence)


def _without_header(rows: Sequence[Cells]) -> Layout | None:
    width = statistics.mode(map(len, rows))
    if 2 * len(full := [cells for cells in rows if len(cells) == width]) <= len(rows):
        full = list(rows)
    numbered = width > 2 and all(cells[0].isdecimal() for cells in rows)
    indices = range(max(numbered + 1 - width, -min(map(len, full))), 0)
    columns = {at: [cells[at] for cells in full] for at in indices}
    if (chosen := _outer(columns)) is None:
        return None
    return Layout(int(numbered), chosen, not _is_prefixed(columns[chosen]), numbered=numbered, width=width)


def _named(names: Sequence[str], known: Sequence[str]) -> int | None:
    return next((names.index(key) for key in map(column_key, known) if key in names), None)


def _is_prefixed(column: Sequence[str]) -> bool:
    inside = [cell for cell in column if not is_outside(cell)]
    return 2 * sum(map(is_tag, inside)) > len(inside)


def _outer(columns: dict[int, list[str]]) -> int | None:
    """The last column of tags, unless its spans lie within those of an earlier one."""
    tagged = [
        at
        for at, column in columns.items()
        if 2 * sum(map(is_tag, column)) > len(column) or column.count("O") >= _LEAST_OUTSIDE * len(column)
    ]
    if not tagged:
        return None
    chosen = tagged.pop()
    for at in reversed(tagged):
        column = columns[at]
        is_syntax = column.count("O") < _LEAST_OUTSIDE * len(column) or _PHRASES & {t[2:] for t in column}
        outer, inner = (
            {n for n, tag in enumerate(own) if not is_outside(tag)} for own in (column, columns[chosen])
        )
        if not is_syntax and len(outer) > len(inner) and len(inner - outer) <= _MOST_STRAYS * len(inner):
            chosen = at
    return chosen


def sentences(
    read: Callable[[], Iterable[Line]], layout: Layout, name: str, unit: str, labelled: bool
) -> Iterator[Document]:
    """`read` gives the file's lines anew on each call."""
    starts = (number for number, cells in read() if cells[:1] == [_DOCUMENT_START])
    has_documents = len(list(itertools.islice(starts, 2))) > 1  # many files have just one start, at their top
    tokens: list[str] = []
    tags: list[str] = []
    first, count, article, sentence, header_is_due = 0, itertools.count(1), None, "", layout.has_header
    for number, cells in itertools.chain(read(), [(0, [])]):
        if number and layout.sentence is not None and not any(cells):
            continue
        own = "" if layout.sentence is None else "".join(cells[layout.sentence : layout.sentence + 1])
        is_break = not any(cells) or cells[0] == _DOCUMENT_START
        if tokens and (is_break or (own and folded(own) != sentence)):
            yield from_tokens(next(count), f"{name}, {unit} {first}", tokens, tags, article)
            tokens, tags = [], []
        sentence = folded(own) or sentence
        if is_break:
            if any(cells) and number > 1 + layout.has_header:
                article = f"{Path(name).name} {number}"
            elif any(cells) and has_documents:
                article = f"{NEW_DOCUMENT} {name}"
        elif not tokens and _is_comment(cells, layout):
            if " ".join(cells).startswith(NEW_DOCUMENT) and not has_documents:
                article = f"{NEW_DOCUMENT} {name} {number}"
        elif header_is_due:
            header_is_due = False
        elif (tag := tag_of(cells, layout)) is not None or (not labelled and len(cells) == 1):
            first = first if tokens else number
            tokens.append(cells[min(layout.token, len(cells) - 1)] or " ")
            tags.append(tag if tag and labelled else "O")
        else:
            raise InputError(
                f'{name}, {unit} {number}: "{" ".join(cells)[:40]}" has no tag where the other lines do. '
                "Write a token, then a tab or a space, then O, B-LABEL or I-LABEL."
            )


def tag_of(cells: Cells, layout: Layout) -> str | None:
    if not (max(layout.token, layout.tag) < len(cells) and len(cells) + min(0, layout.tag) > layout.token):
        return None
    tag, fits = cells[layout.tag], layout.has_header or len(cells) == layout.width
    return tag if is_tag(tag) or (tag and layout.bare_tags and fits) else None


def _is_comment(cells: Cells, layout: Layout) -> bool:
    """A sentence may also begin with a hashtag."""
    if not cells[0].startswith("#"):
        return False
    tag = tag_of(cells, layout)
    is_token = tag is not None and (is_tag(tag) or not re.fullmatch("#+( .*)?", cells[0]))
    return layout.numbered or not (is_token or (len(cells) == 1 and " " not in cells[0]))
