"""From the user's files to documents."""

import bisect
import dataclasses
import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stoker.errors import InputError
from stoker.inputs import grids
from stoker.inputs.html import read_html
from stoker.inputs.literals import structured
from stoker.inputs.markdown import read_markdown
from stoker.inputs.prose import BREAK, Prose
from stoker.inputs.sniffing import Sniffed, sniff
from stoker.inputs.tables import read_rows, read_table
from stoker.inputs.text import read_text
from stoker.inputs.unpacking import PlainFile, files_in
from stoker.recipes.tag.data import annotations, conll, tables
from stoker.recipes.tag.data.documents import LINK, Document, Page, Span, from_record, is_outside

MARKDOWN = {".md", ".markdown", ".mdown", ".mkd", ".mdx", ".qmd", ".rmd"}
HTML = {".html", ".htm", ".xhtml"}
_CONLL = {".conll", ".conll03", ".bio", ".iob", ".iob2"}
SUFFIXES = MARKDOWN | HTML | _CONLL | {".jsonl", ".ndjson", ".parquet"}
"""What is read of a folder or an archive. A lone file may have any name."""

_LINES_THAT_SHOW_A_LAYOUT = 5000
_ROWS_THAT_SHOW_A_TOOL = 200
_LEAST_PLAIN_WORDS = 5
# A character of a script without spaces counts as a word.
_WORD = re.compile(
    r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]|\w[^\s\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]*"
)


@dataclass(frozen=True)
class Article:
    """A Markdown or HTML file as it is, for suggestions."""

    source: str
    prose: Prose
    is_markdown: bool

    @classmethod
    def of(cls, source: str, is_markdown: bool) -> "Article":
        return cls(source, (read_markdown if is_markdown else read_html)(source), is_markdown)


def as_document(id_: object, prose: Prose, file: str) -> Document:
    links = [Span(start, end, LINK) for start, end in prose.links]
    page = Page(file, prose.title, prose.address, prose.slug, prose.date, prose.addresses, prose.code)
    return Document(id_, str(id_), prose.text, links, is_article=True, page=page)


@dataclass
class Reader:
    labelled: bool
    encoding: str | None = None
    label_names: Sequence[str] = ()
    sheet: str | None = None
    oddities: Counter[str] = field(default_factory=Counter)
    told: list[str] = field(default_factory=list)
    on_record: Callable[[annotations.Record], None] = lambda record: None
    """For predictions: called with each row of JSON or of a table, before its document is given."""

    def notes(self, path: Path) -> list[str]:
        return [*self.told, *(f"{path}: {count:,} {what}" for what, count in self.oddities.items() if count)]

    def read(self, path: Path) -> Iterator[tuple[Document, Article | None]]:
        found = False
        suffixes = SUFFIXES if self.labelled else SUFFIXES | {".txt"}
        for file in files_in(path, suffixes, self.told.append, readmes=True):
            found = True
            if file.suffix in MARKDOWN | HTML:
                yield from self._article(file, path)
            else:
                rows = self._rows(sniff(file, self.encoding, self.sheet))
                yield from ((document, None) for document in rows)
        if not found:
            raise InputError(f"{path} holds no Markdown, HTML, JSON Lines, Parquet or CoNLL file.")

    def _text(self, file: PlainFile) -> str:
        text, guessed = read_text(file.path, file.name, self.encoding)
        self._note_guess(guessed)
        return text

    def _note_guess(self, encoding: str | None) -> None:
        if encoding:
            self.oddities[f"files are not UTF-8, and were read as {encoding} (--encoding overrides)"] += 1

    def article(self, file: PlainFile, within: Path) -> tuple[Document, Article]:
        source, name = self._text(file), Path(file.name)
        try:
            article = Article.of(source, file.suffix in MARKDOWN)
        except InputError as error:
            raise InputError(f"{file.name}, {error}") from None
        relative = name.relative_to(within).as_posix() if within in name.parents else name.name
        return as_document(file.name, article.prose, relative), article

    def _article(self, file: PlainFile, within: Path) -> Iterator[tuple[Document, Article | None]]:
        document, article = self.article(file, within)
        if not self.labelled:
            yield document, article
            return
        document, left_out = _without_link_lists(document)
        self.oddities[
            f"paragraphs have under {_LEAST_PLAIN_WORDS} words outside links, and were left out"
        ] += left_out
        self.oddities["files have no prose, and were left out"] += not document.text
        if document.text:
            yield document, None

    def _rows(self, found: Sniffed) -> Iterator[Document]:
        file, layout = found.file, self._layout(found)
        header = layout.token_name if layout else None
        if found.has_records:
            rows = self._records(found)
        elif layout and (header is None or "\t" not in found.start):
            read = functools.partial(_cells_of_lines, found)
            rows = conll.sentences(read, layout, file.name, "line", self.labelled)
        elif not self.labelled and header in (None, "text") and found.is_table_with(["text"]):
            rows = self._texts(found)
        elif layout or (self.labelled and found.is_table_with(conll.TOKEN_NAMES)):
            rows = self._tokens(found)
        elif self.labelled:
            raise _unknown_form(file)
        else:
            yield Document(file.name, file.name, self._text(file), [])
            return
        self._note_guess(found.encoding if found.guessed else None)
        for number, document in enumerate(rows, 1):
            yield document if self.labelled else dataclasses.replace(document, row=(file.name, number))

    def _layout(self, found: Sniffed) -> conll.Layout | None:
        return _conll_layout(found)

    def _tokens(self, found: Sniffed) -> Iterator[Document]:
        """A table with a row for each token; or, if it has lists and no tags, for each text."""
        find = functools.partial(grids.find_header, wanted=[*conll.TOKEN_NAMES, *conll.TAG_NAMES])
        table = read_rows(dataclasses.replace(found, guessed=False), find)
        first = [row.cells for row in itertools.islice(table.rows, _LINES_THAT_SHOW_A_LAYOUT)]
        layout = conll.layout_of([cells for cells in first if any(cells)])
        if layout is None and any(map(structured, (cell for row in first for cell in row))):
            return self._texts(found)
        if layout is None or not layout.has_header:
            raise _unknown_form(found.file)
        self.told += table.notes()

        def read() -> Iterator[conll.Line]:
            return ((row.line, row.cells) for row in read_rows(found, find).rows)

        return conll.sentences(read, layout, table.name, table.unit, self.labelled)

    def _texts(self, found: Sniffed) -> Iterator[Document]:
        """A table with a row for each text."""
        unnoted = dataclasses.replace(found, guessed=False)
        table = read_table(unnoted, tables.COLUMNS, keep_blank=not self.labelled)
        yield from self._documents((table.place(row), own) for row, own in tables.records(found, table))
        self.told += table.notes()

    def _records(self, found: Sniffed) -> Iterator[Document]:
        where = f"{found.file.name}, {found.unit}"
        return self._documents((f"{where} {line}", own) for line, own in found.records(not self.labelled))

    def _documents(self, records: Iterator[tuple[str, annotations.Record]]) -> Iterator[Document]:
        first = list(itertools.islice(records, _ROWS_THAT_SHOW_A_TOOL * self.labelled))
        is_minimal = any(annotations.is_minimal_export(record) for _, record in first)
        for number, (place, record) in enumerate(itertools.chain(first, records), 1):
            if not self.labelled:
                self.on_record(record)
                yield from_record(annotations.unwrapped(record), number, place, self.label_names, False)
            elif (kept := annotations.accepted(record, place, is_minimal)) is None:
                self.oddities["rows were rejected, skipped or never annotated, and were left out"] += 1
            else:
                document = from_record(kept, number, place, self.label_names, True)
                inside = [span for span in document.spans if not is_outside(span.label.strip())]
                yield dataclasses.replace(document, spans=inside)


def _unknown_form(file: PlainFile) -> InputError:
    return InputError(
        f"{file.name} is not Markdown (.md), HTML (.html), JSON, a table with text and spans, or CoNLL "
        "with a token and its tag on each line. Save it as one of them."
    )


def _cells_of_lines(found: Sniffed) -> Iterator[conll.Line]:
    return enumerate(map(conll.cells_of, found.lines()), 1)


def _conll_layout(found: Sniffed) -> conll.Layout | None:
    """A file of another name has to show that it is no prose: most of its lines have tags, and some are O."""
    if found.kind != "text" or found.file.suffix == ".csv":
        return None
    lines = found.start.split("\n")[:_LINES_THAT_SHOW_A_LAYOUT]
    rows = [cells for cells in map(conll.cells_of, lines[:-1] if len(lines) > 200 else lines) if cells]
    layout = conll.layout_of(rows)
    if found.file.suffix in _CONLL:
        return layout or conll.Layout()
    if layout is None:
        return None
    tags = [conll.tag_of(cells, layout) for cells in rows if not cells[0].startswith("#")]
    if layout.bare_tags and not layout.has_header and (layout.tag != -1 or 2 * len(set(tags)) > len(tags)):
        return None
    return layout if 2 * sum(map(bool, tags)) > len(tags) > 1 and ("O" in tags or layout.has_header) else None


def _without_link_lists(article: Document) -> tuple[Document, int]:
    """With only the paragraphs that are sentences, and how many others there were."""
    assert article.page is not None
    paragraphs = article.text.split(BREAK) if article.text else []
    starts = [*itertools.accumulate((len(own) + len(BREAK) for own in paragraphs), initial=0)]
    kept: list[str] = []
    numbers: list[int] = []
    shifts, length = dict[int, int](), 0
    for number, (paragraph, start) in enumerate(zip(paragraphs, starts, strict=False)):
        first, last = (bisect.bisect_left(article.spans, (at,)) for at in (start, start + len(paragraph)))
        edges = [0, *(at - start for link in article.spans[first:last] for at in link[:2]), len(paragraph)]
        plain = " ".join(paragraph[begin:end] for begin, end in zip(edges[::2], edges[1::2], strict=True))
        if len(_WORD.findall(plain)) >= _LEAST_PLAIN_WORDS:
            kept.append(paragraph)
            numbers += range(first, last)
            shifts[number], length = length - start, length + len(paragraph) + len(BREAK)

    def moved(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
        found = []
        for start, end in ranges:
            if (number := bisect.bisect_right(starts, start) - 1) in shifts:
                end = min(end, starts[number + 1] - len(BREAK))
                found.append((start + shifts[number], end + shifts[number]))
        return found

    page = article.page._replace(
        addresses=[article.page.addresses[number] for number in numbers],
        code=moved(article.page.code),
    )
    links = [Span(start, end, LINK) for start, end in moved(link[:2] for link in article.spans)]
    return dataclasses.replace(article, text=BREAK.join(kept), spans=links, page=page), len(paragraphs) - len(
        kept
    )
