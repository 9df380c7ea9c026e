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
from stoker.recipes.tag.documents import Document, from_tokens, is_outside, is_tag

Cells = list[str]
Line = tuple[int, Cells]

TOKEN_NAMES = ("token", "tokens", "word", "words", "form", "text")
TAG_NAMES = ("ner", "ner_tag", "ner_tags", "tag", "tags", "label", "labels", "entity")
SENTENCE_NAMES = ("sentence", "sentence #", "sentence_id", "sent_id", "sentence_idx")
NEW_DOCUMENT = "# newdoc"
_DOCUMENT_START = "-DOCSTART-"
_PHRASES = {"NP", "NC"}  # a column with noun phrases holds syntax, as the third of CoNLL-2003 does
_LEAST_OUTSIDE = 0.2


@dataclass(frozen=True)
class Layout:
    token: int = 0
    tag: int = -1
    """Counted from the end, as a line may have more spaces than columns."""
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
    if not rows:
        return None
    first, names = rows[0], [column_key(cell) for cell in rows[0]]
    token, tag, sentence = (_named(names, known) for known in (TOKEN_NAMES, TAG_NAMES, SENTENCE_NAMES))
    # In a sentence, "word" or "text" is a token like any other, and has a tag.
    is_prefixed = any(is_tag(cell) and len(cell) > 2 for cells in rows for cell in cells[1:])
    is_named = (token, tag) != (None, None) if is_prefixed else None not in (token, tag)
    has_header = is_named and len(rows) > 1 and not any(map(is_tag, first[1:]))
    rows = rows[has_header:]
    width = statistics.mode(map(len, rows))
    if 2 * len(full := [cells for cells in rows if len(cells) == width]) <= len(rows):
        full = rows
    numbered = width > 2 and all(cells[0].isdecimal() for cells in rows)
    token, sentence = (token, sentence) if has_header else (None, None)
    token = int(numbered) if token is None else token
    places = range(max(token + 1 - width, -min(map(len, full))), 0)
    columns = {at: [cells[at] for cells in full] for at in places}
    named = {at: column for at, column in columns.items() if has_header and at + len(first) == tag}
    chosen = _outer(named) or _outer(columns)
    if chosen is None:
        return None
    name = names[min(token, len(names) - 1)] if has_header else None
    return Layout(token, chosen, not _is_prefixed(columns[chosen]), name, sentence, numbered, width)


def _named(names: Sequence[str], known: Sequence[str]) -> int | None:
    return next((names.index(key) for key in map(column_key, known) if key in names), None)


def _is_prefixed(column: Sequence[str]) -> bool:
    inside = [cell for cell in column if not is_outside(cell)]
    return 2 * sum(map(is_tag, inside)) > len(inside)


def _outer(columns: dict[int, list[str]]) -> int | None:
    """The last column of tags, unless its spans all lie within those of an earlier one."""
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
        pairs = list(zip(map(is_outside, column), map(is_outside, columns[chosen]), strict=True))
        if not is_syntax and (True, False) not in pairs and (False, True) in pairs:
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
            if " ".join(cells).startswith(NEW_DOCUMENT):
                article = f"{NEW_DOCUMENT} {name} {number}"
        elif header_is_due:
            header_is_due = False
        elif (tag := tag_of(cells, layout)) is not None or (not labelled and len(cells) == 1):
            first = first if tokens else number
            tokens.append(cells[min(layout.token, len(cells) - 1)] or " ")
            tags.append(tag if tag and labelled else "O")
        else:
            raise InputError(
                f'{name}, {unit} {number}: "{" ".join(cells)[:40]}" does not end in a tag. Write a token, '
                "then a tab or a space, then O, B-LABEL or I-LABEL."
            )


def tag_of(cells: Cells, layout: Layout) -> str | None:
    if len(cells) + layout.tag <= layout.token:
        return None
    tag = cells[layout.tag]
    return tag if is_tag(tag) or (tag and layout.bare_tags and len(cells) == layout.width) else None


def _is_comment(cells: Cells, layout: Layout) -> bool:
    """A sentence may also begin with a hashtag."""
    if not cells[0].startswith("#"):
        return False
    tag = tag_of(cells, layout)
    is_token = tag is not None and (is_tag(tag) or not re.fullmatch("#+( .*)?", cells[0]))
    return layout.numbered or not (is_token or (len(cells) == 1 and " " not in cells[0]))
