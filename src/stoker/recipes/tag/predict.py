"""A trained `tag` model in use."""

import bisect
import dataclasses
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stoker.engine.public import Device
from stoker.errors import InputError, Say, StokerError
from stoker.inputs.chunks import in_chunks
from stoker.inputs.records import records_of
from stoker.inputs.unpacking import files_in
from stoker.kit.kept import KeptFields
from stoker.kit.lineage import Lineage, lineage_of
from stoker.kit.outputs import written
from stoker.kit.stored import predicting_on, read_setup, rebuilt, write_setup
from stoker.kit.summary import Summary
from stoker.nn.encoders import rebuild_pretrained
from stoker.nn.inference import prepack_weights
from stoker.nn.packing import in_passes
from stoker.recipes.tag.config import MIN_TARGET_SCORE, Config, Evaluating, Predicting
from stoker.recipes.tag.data import annotations
from stoker.recipes.tag.data.documents import Document, Page, from_record
from stoker.recipes.tag.data.portable.decoding import Floats
from stoker.recipes.tag.data.portable.scoring import Scorer, described, find
from stoker.recipes.tag.data.portable.units import Form, Units
from stoker.recipes.tag.data.prepare import encode_split, read_for_evaluation
from stoker.recipes.tag.data.reading import HTML, MARKDOWN, Article, Reader, as_document
from stoker.recipes.tag.data.windows import Encoded
from stoker.recipes.tag.evaluation import metrics, views
from stoker.recipes.tag.evaluation.rows import confusions, scored_rows
from stoker.recipes.tag.links import insertion
from stoker.recipes.tag.links.learning import score_targets
from stoker.recipes.tag.links.pages import read_pages
from stoker.recipes.tag.links.targets import FACTS, Draft, Targets, mentions_in
from stoker.recipes.tag.model.network import Tagger, Windows, collate
from stoker.recipes.tag.model.scorer import find_all, tagged_texts
from stoker.runs.model_folder import ModelFolder

ENCODER_FOLDER = "encoder"


@dataclass(frozen=True)
class Setup:
    """All of a model but its tensors and its encoder."""

    labels: list[str]
    label_names: list[str]
    threshold: float
    """That of the encoder alone."""
    # Format 1 has none of the rest.
    form: Form = "NFC"
    units: Units = "words"
    fresh: bool = False
    """The encoder was not pretrained."""


@torch.no_grad()
def log_probabilities(model: Tagger, data: Encoded, device: Device) -> Floats:
    """[word, tag]"""
    prepack_weights(model.to(device.where).eval())
    log_probs, rows = np.empty((len(data.words), len(model.tags)), np.float32), Windows(data)
    for indices in in_passes(np.diff(data.windows.starts)):
        batch = collate([rows[index] for index in indices])
        log_probs[batch.words.numpy()] = model(device.move(batch)).log_softmax(dim=1).cpu().numpy()
    if np.isnan(log_probs).any():
        raise StokerError("The model gives NaN or infinite logits. Train it again with a lower --lr.")
    return log_probs


class Predictor:
    """What `stoker.load` returns for a `tag` model."""

    def __init__(self, model: Tagger, setup: Setup, device: Device, folder: Path) -> None:
        self._model, self._setup, self._device, self._windower = model, setup, device, model.windower()
        self._folder, self._scorer = folder.absolute(), Scorer.load(folder)
        self._threshold = (self._scorer or setup).threshold
        self._targets = Targets.load(folder) if (folder / FACTS).exists() else None

    @property
    def labels(self) -> list[str]:
        return list(self._setup.labels)

    def add_pages(self, table: str | os.PathLike[str]) -> None:
        """Also suggest the pages of a table with the columns url and title, as --pages does."""
        self._add_pages(Path(table), Predicting(), lambda note: None)

    def _add_pages(self, table: Path, options: Predicting, say: Say) -> None:
        pages = read_pages(table, options.encoding, options.sheet, say)
        self._targets = (self._targets or Targets()).with_pages(pages)

    def predict(
        self,
        texts: Iterable[str | Mapping[str, Any]],
        *,
        markup: str | None = None,
        threshold: float | None = None,
        max_spans: int | None = None,
    ) -> list[dict[str, Any]]:
        """One {"id", "text", "spans"} a text.

        Args:
            texts: strings, mappings shaped as the lines of a JSON Lines file, or a data frame.
            markup: "markdown" or "html", if the strings are such. Spans then have a "source", and
                keep clear of the links that are there.
            threshold: from 0 to 1: a higher one gives fewer and surer spans. By default as tuned.
            max_spans: the most spans for one text. Those with the highest scores are kept.
        """
        if isinstance(texts, str | Mapping) or markup not in (None, "markdown", "html"):
            raise InputError('predict takes a list of texts, even of one; and markup="markdown" or "html".')

        def read(number: int, row: str | Mapping[str, Any]) -> tuple[Document, Article | None]:
            record = annotations.unwrapped(row) if isinstance(row, Mapping) else {"text": row}
            document = from_record(record, number, f"row {number}", self._setup.label_names, labelled=False)
            if markup is None:
                return document, None
            article = Article.of(document.text, markup == "markdown")
            return as_document(document.id, article.prose, ""), article

        options = Predicting(threshold=threshold, max_spans=max_spans)
        rows = enumerate(records_of(texts), 1)
        return list(self._answers((read(number, row) for number, row in rows), options))

    def apply(
        self,
        draft: str,
        *,
        markup: str = "markdown",
        threshold: float | None = None,
        max_spans: int | None = None,
        min_target_score: float = MIN_TARGET_SCORE,
    ) -> str:
        """The Markdown or HTML of `draft` with links to each span's first target, each target once."""
        if not isinstance(draft, str) or markup not in ("markdown", "html"):
            raise InputError('apply takes one text, and markup="markdown" or "html".')
        options = Predicting(threshold=threshold, max_spans=max_spans, min_target_score=min_target_score)
        article = Article.of(draft.removeprefix("\ufeff"), markup == "markdown")
        linked, _ = self._linked(as_document(1, article.prose, ""), article, options, "utf-8")
        return draft.removesuffix(article.source) + linked

    def _linked(
        self, document: Document, article: Article, options: Predicting, encoding: str
    ) -> tuple[str, str]:
        """The source with its new links, and a note on them."""
        if self._targets is None:
            raise InputError(
                "This model knows no addresses to link to. Train one on Markdown or HTML, or pass --pages."
            )
        [answer] = self._answers([(document, article)], dataclasses.replace(options, max_spans=None))
        spans, least = answer["spans"], options.min_target_score
        linked, count = insertion.with_links(article, spans, least, options.max_spans, encoding)
        unsure = sum(not span["targets"] or span["targets"][0]["score"] < least for span in spans)
        return linked, f"Links added: {count:,}; other spans, with no sure target: {unsure:,}"

    def _answers(
        self,
        found: Iterable[tuple[Document, Article | None]],
        options: Predicting,
        source: Path | None = None,
    ) -> Iterator[dict[str, Any]]:
        articles: deque[Article | None] = deque()

        def documents() -> Iterator[Document]:
            for document, article in found:
                articles.append(article)
                yield document

        for chunk in in_chunks(documents(), characters=Document.size):
            data, texts = self._windower.encode(chunk)
            log_probs = log_probabilities(self._model, data, self._device)
            each = tagged_texts(chunk, texts, data, log_probs, hide_links=False)
            for document, tagged in zip(chunk, each, strict=True):
                spans, scores = find(tagged, self._scorer, options.threshold or self._threshold)
                best = np.sort(np.argsort(-scores, kind="stable")[: options.max_spans])
                own = described(tagged, spans[best], scores[best], self._setup.labels)
                if own and self._targets is not None:
                    _add_targets(own, tagged.text, document, self._targets)
                answer = {**_origin(document, source), "id": document.id, "text": tagged.text, "spans": own}
                yield answer if (article := articles.popleft()) is None else _with_sources(answer, article)


def _add_targets(spans: list[dict[str, Any]], text: str, document: Document, targets: Targets) -> None:
    page = document.page or Page()
    name = document.id if isinstance(document.id, str) else "(untitled)"  # a row's number is no file's name
    page = page._replace(file=targets.place_of(Path(name).resolve() if page.file else Path(name)))
    ranges = [(span["start"], span["end"]) for span in spans]
    mentions = mentions_in(text, Draft.of(text, page), ranges)
    for span, own in zip(spans, targets.suggest(mentions), strict=True):
        span["targets"] = own


def _origin(document: Document, source: Path | None) -> dict[str, Any]:
    """The input row of an output line, and its file if there are several. An article has only its id."""
    if document.row is None:
        return {}
    file, row = document.row
    return {"row": row} if str(source) in (file, "-") else {"row": row, "file": file}


def _with_sources(answer: dict[str, Any], article: Article) -> dict[str, Any]:
    line_starts = [0, *(found.end() for found in re.finditer(r"\r\n?|\n", article.source))]
    for span in answer["spans"]:
        start, end = article.prose.source_range(span["start"], span["end"])
        line = bisect.bisect_right(line_starts, start)
        column = start - line_starts[line - 1] + 1
        span["source"] = {"start": start, "end": end, "line": line, "column": column}
    return answer | {"links": [{"start": start, "end": end} for start, end in article.prose.links]}


def save_setup(folder: Path, model: Tagger, setup: Setup) -> None:
    write_setup(folder, "tag", setup)
    model.encoder.save_setup(folder / ENCODER_FOLDER)


def load_model(folder: ModelFolder) -> tuple[Tagger, Setup]:
    setup = read_setup(folder, Setup)

    def build() -> Tagger:
        return Tagger(rebuild_pretrained(folder.path / ENCODER_FOLDER), setup.labels, setup.form, setup.units)

    return rebuilt(folder, build), setup


def load(folder: ModelFolder, device: str) -> Predictor:
    return Predictor(*load_model(folder), predicting_on(device), folder.path)


def predict_file(
    predictor: Predictor, path: Path, out: Path | None, options: Predicting, say: Say
) -> Iterator[str | bytes]:
    """The lines of the output, in the input's order and in bounded memory."""
    reader = Reader(False, options.encoding, predictor._setup.label_names, options.sheet)
    if options.pages is not None:
        predictor._add_pages(options.pages, options, say)
    kept = KeptFields(options.keep, str(path))
    reader.on_record = kept.add
    answers = predictor._answers(reader.read(path), options, path)
    view = options.view or ("html" if out is not None and out.suffix.lower() in (".html", ".htm") else "json")
    if options.keep and view not in ("json", "spans"):
        raise InputError("--keep adds columns to JSON Lines or a table. Drop it, or choose another --out.")
    if options.apply or options.diff:
        yield from _with_links(predictor, reader, path, options, say)
    elif view in ("json", "spans"):
        lines = kept.joined(answers, views.by_span if view == "spans" else lambda answer: [answer])
        yield from written(lines, out)
    else:
        yield from (
            views.as_html(answers) if view == "html" else views.for_terminal(answers, to_file=out is not None)
        )
    for note in reader.notes(path):
        say(note)


def _with_links(
    predictor: Predictor, reader: Reader, path: Path, options: Predicting, say: Say
) -> Iterator[bytes]:
    """The file with its new links, or a patch for each file."""
    if options.apply and path.is_dir():
        raise InputError(f"{path} is a folder, and --apply writes one file. Name a file, or pass --diff.")
    found = False
    for file in files_in(path, MARKDOWN | HTML, say, readmes=True):
        found = True
        if file.suffix not in MARKDOWN | HTML or not file.path.is_relative_to(path):
            raise InputError(f"{file.name}: links go only into a plain file whose name ends in .md or .html.")
        document, article = reader.article(file, path)
        mark, encoding = insertion.spelling_of(file, article.source, options.encoding)
        linked, note = predictor._linked(document, article, options, encoding)
        old, new = ((mark + source).encode(encoding) for source in (article.source, linked))
        yield insertion.as_patch(file.path, old, new) if options.diff else new
        say(f"{file.name}: {note}")
        if options.diff and (".." in file.path.parts or not file.path.absolute().is_relative_to(Path.cwd())):
            say(f"{file.name}: patch -p0 refuses a file outside its folder. Run this from above the file")
    if not found:
        raise InputError(f"{path} holds no Markdown or HTML file.")


def evaluate_file(predictor: Predictor, path: Path, options: Evaluating, say: Say) -> Summary:
    """The model's scores on labelled texts, in the shape of a run's summary."""
    setup = predictor._setup
    config = Config(encoding=options.encoding, sheet=options.sheet, label_names=tuple(setup.label_names))
    lineage = Lineage() if options.all_rows else lineage_of(predictor._folder)
    split = read_for_evaluation(path, config, setup.labels, lineage, say)
    data, _ = encode_split(split, predictor._windower)
    log_probs = log_probabilities(predictor._model, data, predictor._device)
    texts = tagged_texts(split, map(predictor._windower.text_of, split), data, log_probs, hide_links=True)
    found, _ = find_all(texts, data, predictor._scorer, predictor._threshold)
    tables = {} if predictor._targets is None else score_targets(predictor._targets, split)
    summary = metrics.report(found, data, setup.labels, str(path))
    return dataclasses.replace(
        summary,
        tables=tables,
        details={**summary.details, "confusions": confusions(found, data, setup.labels)},
        rows=lambda: scored_rows(
            split, map(predictor._windower.text_of, split), found, data, log_probs, setup.labels
        ),
    )
