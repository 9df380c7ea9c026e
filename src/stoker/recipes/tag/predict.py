"""A trained `tag` model in use."""

import bisect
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
from stoker.inputs.html import read_html
from stoker.inputs.markdown import read_markdown
from stoker.inputs.records import records_of
from stoker.kit.lineage import Lineage, lineage_of
from stoker.kit.outputs import written
from stoker.kit.stored import predicting_on, read_setup, rebuilt, write_setup
from stoker.kit.summary import Summary
from stoker.nn.encoders import rebuild_pretrained
from stoker.nn.inference import prepack_weights
from stoker.nn.packing import in_passes
from stoker.recipes.tag.config import Config, Evaluating, Predicting
from stoker.recipes.tag.data import annotations
from stoker.recipes.tag.data.documents import Document, from_record
from stoker.recipes.tag.data.portable.cutting import overlapping
from stoker.recipes.tag.data.portable.decoding import Floats, decode, described, in_characters
from stoker.recipes.tag.data.portable.units import Form, Units
from stoker.recipes.tag.data.prepare import encode_split, read_for_evaluation
from stoker.recipes.tag.data.reading import Article, Reader, as_document
from stoker.recipes.tag.data.windows import Encoded
from stoker.recipes.tag.evaluation import metrics, views
from stoker.recipes.tag.model.network import Tagger, Windows, collate
from stoker.runs.model_folder import ModelFolder

ENCODER_FOLDER = "encoder"


@dataclass(frozen=True)
class Setup:
    """All of a model but its tensors and its encoder."""

    labels: list[str]
    label_names: list[str]
    threshold: float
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
        self._folder = folder.absolute()

    @property
    def labels(self) -> list[str]:
        return list(self._setup.labels)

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
            threshold: the probability above which a word is inside a span. By default as tuned.
            max_spans: the most spans for one text. Those with the highest scores are kept.
        """
        if isinstance(texts, str | Mapping) or markup not in (None, "markdown", "html"):
            raise InputError('predict takes a list of texts, even of one; and markup="markdown" or "html".')

        def read(number: int, row: str | Mapping[str, Any]) -> tuple[Document, Article | None]:
            record = annotations.unwrapped(row) if isinstance(row, Mapping) else {"text": row}
            document = from_record(record, number, f"row {number}", self._setup.label_names, labelled=False)
            if markup is None:
                return document, None
            article = Article(
                document.text, (read_html if markup == "html" else read_markdown)(document.text)
            )
            return as_document(document.id, article), article

        options = Predicting(threshold=threshold, max_spans=max_spans)
        rows = enumerate(records_of(texts), 1)
        return list(self._answers((read(number, row) for number, row in rows), options))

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
            linked = overlapping(data.words, data.spans) >= 0
            log_probs[linked], log_probs[linked, 0] = -np.inf, 0
            in_words = decode(log_probs, data.firsts, options.threshold or self._setup.threshold)
            edges = np.append(np.searchsorted(data.words[in_words[:, 0], 0], data.starts), len(in_words))
            for number, (document, text) in enumerate(zip(chunk, texts, strict=True)):
                spans, start = in_words[edges[number] : edges[number + 1]], int(data.starts[number])
                own = described(spans, data.words, log_probs, text, self._setup.labels, start)
                best = sorted(own, key=lambda span: -span["score"])[: options.max_spans]
                answer = {
                    **_origin(document, source),
                    "id": document.id,
                    "text": text,
                    "spans": sorted(best, key=lambda span: span["start"]),
                }
                yield answer if (article := articles.popleft()) is None else _with_sources(answer, article)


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
    answers = predictor._answers(reader.read(path), options, path)
    view = options.view or ("html" if out is not None and out.suffix.lower() in (".html", ".htm") else "json")
    if view == "json":
        yield from written(answers, out)
    else:
        yield from (
            views.as_html(answers) if view == "html" else views.for_terminal(answers, to_file=out is not None)
        )
    for note in reader.notes(path):
        say(note)


def evaluate_file(predictor: Predictor, path: Path, options: Evaluating, say: Say) -> Summary:
    """The model's scores on labelled texts, in the shape of a run's summary."""
    setup = predictor._setup
    config = Config(encoding=options.encoding, sheet=options.sheet, label_names=tuple(setup.label_names))
    lineage = Lineage() if options.all_rows else lineage_of(predictor._folder)
    split = read_for_evaluation(path, config, setup.labels, lineage, say)
    data, _ = encode_split(split, predictor._windower)
    log_probs = log_probabilities(predictor._model, data, predictor._device)
    found = in_characters(decode(log_probs, data.firsts, setup.threshold), data.words)
    return metrics.report(found, data, setup.labels, str(path))
