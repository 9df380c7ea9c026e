"""From the user's files to documents."""

import bisect
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stoker.errors import InputError
from stoker.inputs import records
from stoker.inputs.html import read_html
from stoker.inputs.markdown import read_markdown
from stoker.inputs.prose import BREAK, Prose
from stoker.inputs.sniffing import Sniffed, sniff
from stoker.inputs.tables import read_table
from stoker.inputs.text import read_text
from stoker.inputs.unpacking import PlainFile, files_in
from stoker.recipes.tag.documents import LINK, Document, Span, from_record, from_tokens, is_tag

MARKDOWN = {".md", ".markdown", ".mdown", ".mkd", ".mdx", ".qmd", ".rmd"}
HTML = {".html", ".htm", ".xhtml"}
_CONLL = {".conll", ".conll03", ".bio", ".iob", ".iob2"}
SUFFIXES = MARKDOWN | HTML | _CONLL | {".jsonl", ".ndjson", ".parquet"}
"""What is read of a folder or an archive. A lone file may have any name."""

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


def as_document(id_: object, article: Article) -> Document:
    links = [Span(start, end, LINK) for start, end in article.prose.links]
    return Document(id_, str(id_), article.prose.text, links, is_article=True)


@dataclass
class Reader:
    labelled: bool
    encoding: str | None = None
    label_names: Sequence[str] = ()
    oddities: Counter[str] = field(default_factory=Counter)
    told: list[str] = field(default_factory=list)

    def notes(self, path: Path) -> list[str]:
        return [*self.told, *(f"{path}: {count:,} {what}" for what, count in self.oddities.items() if count)]

    def read(self, path: Path) -> Iterator[tuple[Document, Article | None]]:
        found = False
        suffixes = SUFFIXES if self.labelled else SUFFIXES | {".txt"}
        for file in files_in(path, suffixes, self.told.append, readmes=True):
            found = True
            if file.suffix in MARKDOWN | HTML:
                yield from self._article(file)
            else:
                yield from ((document, None) for document in self._rows(sniff(file, self.encoding)))
        if not found:
            raise InputError(f"{path} holds no Markdown, HTML, JSON Lines, Parquet or CoNLL file.")

    def _text(self, file: PlainFile) -> str:
        text, guessed = read_text(file.path, file.name, self.encoding)
        self._note_guess(guessed)
        return text

    def _note_guess(self, encoding: str | None) -> None:
        self.oddities[f"files are not UTF-8, and were read as {encoding} (--encoding overrides)"] += bool(
            encoding
        )

    def _article(self, file: PlainFile) -> Iterator[tuple[Document, Article | None]]:
        source = self._text(file)
        try:
            prose = (read_markdown if file.suffix in MARKDOWN else read_html)(source)
        except InputError as error:
            raise InputError(f"{file.name}, {error}") from None
        if not self.labelled:
            yield as_document(file.name, article := Article(source, prose)), article
            return
        text, links, left_out = _without_link_lists(prose)
        self.oddities[
            f"paragraphs have under {_LEAST_PLAIN_WORDS} words outside links, and were left out"
        ] += left_out
        self.oddities["files have no prose, and were left out"] += not text
        if text:
            yield Document(file.name, file.name, text, links, is_article=True), None

    def _rows(self, found: Sniffed) -> Iterator[Document]:
        file = found.file
        filled = [line for line in found.start.split("\n")[:200] if line.strip()]
        if found.has_records:
            rows = self._records(found.records(), f"{file.name}, {found.unit}")
        elif file.suffix in _CONLL or (file.suffix != ".csv" and _looks_like_conll(filled)):
            numbered = all(re.match(r"\d+\s+\S+\s+\S|# ", line) for line in filled[:-1] or filled)
            rows = _conll(found.lines(), file.name, self.labelled, token_column=int(numbered))
        elif self.labelled:
            raise InputError(
                f"{file.name} is not Markdown (.md), HTML (.html), JSON Lines, Parquet, or CoNLL with a "
                "token and its BIO tag on each line. Save it as one of them."
            )
        elif found.is_table_with(["text"]):
            return self._table(found)
        else:
            return iter([Document(file.name, file.name, self._text(file), [])])
        self._note_guess(found.encoding if found.guessed else None)
        return rows

    def _table(self, found: Sniffed) -> Iterator[Document]:
        table = read_table(found, ["text"])
        text, id_ = table.require("text"), table.find("id")
        for number, row in enumerate(table.rows, 1):
            yield Document(number if id_ is None else row.cells[id_], table.place(row), row.cells[text], [])
        self.told += table.notes()

    def _records(self, found: Iterable[records.Record], where: str) -> Iterator[Document]:
        for number, (line, record) in enumerate(found, 1):
            yield from_record(record, number, f"{where} {line}", self.label_names, self.labelled)


def _without_link_lists(prose: Prose) -> tuple[str, list[Span], int]:
    """The paragraphs that are sentences, their links, and how many others there were."""
    paragraphs = prose.text.split(BREAK) if prose.text else []
    kept: list[str] = []
    spans: list[Span] = []
    start = length = 0
    for paragraph in paragraphs:
        first, last = (bisect.bisect_left(prose.links, (at,)) for at in (start, start + len(paragraph)))
        links = [(begin - start, end - start) for begin, end in prose.links[first:last]]
        edges = [0, *itertools.chain(*links), len(paragraph)]
        plain = " ".join(paragraph[begin:end] for begin, end in zip(edges[::2], edges[1::2], strict=True))
        if len(_WORD.findall(plain)) >= _LEAST_PLAIN_WORDS:
            kept.append(paragraph)
            spans += [Span(length + begin, length + end, LINK) for begin, end in links]
            length += len(paragraph) + len(BREAK)
        start += len(paragraph) + len(BREAK)
    return BREAK.join(kept), spans, len(paragraphs) - len(kept)


def _looks_like_conll(lines: Sequence[str]) -> bool:
    tagged = [cells for line in lines if len(cells := line.split()) > 1 and is_tag(cells[-1])]
    return 2 * len(tagged) > len(lines) > 1 and any(cells[-1] == "O" for cells in tagged)


def _conll(lines: Iterable[str], name: str, labelled: bool, token_column: int) -> Iterator[Document]:
    """The last column is the tag. Nothing is quoted."""
    tokens: list[str] = []
    tags: list[str] = []
    article, sentences = None, itertools.count(1)
    for number, line in enumerate(itertools.chain(lines, [""]), 1):
        cells = [cell.strip(" ") for cell in line.strip(" \t\n").split("\t" if "\t" in line else " ")]
        if not line.strip() or cells[0] == "-DOCSTART-":
            if tokens:
                yield from_tokens(
                    next(sentences), f"{name}, line {number - len(tokens)}", tokens, tags, article
                )
            tokens, tags = [], []
            if line.strip() and number > 1:  # many files have just one, at their top
                article = f"{Path(name).name} {number}"
        elif len(cells) > 1 and is_tag(cells[-1]):
            tokens.append([cell for cell in cells if cell][token_column] if cells[0] else " ")
            tags.append(cells[-1] if labelled else "O")
        elif not labelled and len(cells) == 1:
            tokens.append(cells[0])
            tags.append("O")
        elif not line.startswith("# ") or tokens:
            raise InputError(
                f'{name}, line {number}: "{line.strip()[:40]}" does not end in a tag. Write a token, then '
                "a tab or a space, then O, B-LABEL or I-LABEL."
            )
