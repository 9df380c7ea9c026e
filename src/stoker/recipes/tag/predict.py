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
from stoker.errors import InputError, Say, StokerError, listing
from stoker.inputs.chunks import in_chunks
from stoker.inputs.html import read_html
from stoker.inputs.markdown import read_markdown
from stoker.nn.encoders import rebuild_pretrained
from stoker.nn.inference import fix_weights
from stoker.nn.packing import in_passes
from stoker.recipes.config import Reading
from stoker.recipes.outputs import written
from stoker.recipes.stored import predicting_on, read_setup, rebuilt, write_setup
from stoker.recipes.tag import metrics, views
from stoker.recipes.tag.config import Config, Predicting
from stoker.recipes.tag.data import encode_split, read_corpus_file
from stoker.recipes.tag.decoding import Floats, confidence, decode, in_characters
from stoker.recipes.tag.documents import Document, from_record
from stoker.recipes.tag.model import Tagger, Windows, collate
from stoker.recipes.tag.reading import Article, Reader, as_document
from stoker.recipes.tag.windows import Encoded, overlapping
from stoker.runs.model_folder import ModelFolder

_ENCODER = "encoder"


@dataclass(frozen=True)
class Setup:
    """All of a model but its tensors and its encoder."""

    labels: list[str]
    label_names: list[str]
    threshold: float


@torch.no_grad()
def log_probabilities(model: Tagger, data: Encoded, device: Device) -> Floats:
    """[word, tag]"""
    fix_weights(model.to(device.where).eval())
    scores, rows = np.empty((len(data.words), model.head.out_features), np.float32), Windows(data)
    for indices in in_passes(np.diff(data.windows.starts)):
        batch = collate([rows[index] for index in indices])
        scores[batch.words.numpy()] = model(device.place(batch)).log_softmax(dim=1).cpu().numpy()
    if np.isnan(scores).any():
        raise StokerError("The model gives scores that are not finite. Train it again at a lower rate.")
    return scores


class Predictor:
    """What `stoker.load` returns for a `tag` model."""

    def __init__(self, model: Tagger, setup: Setup, device: Device) -> None:
        self._model, self._setup, self._device, self._windower = model, setup, device, model.windower()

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
            texts: strings, or mappings shaped as the lines of a JSON Lines file.
            markup: "markdown" or "html", if the strings are such. Spans then have a "source", and
                keep clear of the links that are there.
            threshold: how likely a word must be to count as inside a span. By default as tuned.
            max_spans: the most spans for one text. The best scored stay.
        """
        if isinstance(texts, str | Mapping) or markup not in (None, "markdown", "html"):
            raise InputError('predict takes a list of texts, even of one; and markup="markdown" or "html".')

        def read(number: int, row: str | Mapping[str, Any]) -> tuple[Document, Article | None]:
            record = row if isinstance(row, Mapping) else {"text": row}
            document = from_record(record, number, f"row {number}", self._setup.label_names, labelled=False)
            if markup is None:
                return document, None
            article = Article(
                document.text, (read_html if markup == "html" else read_markdown)(document.text)
            )
            return as_document(document.id, article), article

        options = Predicting(threshold=threshold, max_spans=max_spans)
        return list(self._answers((read(number, row) for number, row in enumerate(texts, 1)), options))

    def _answers(
        self, found: Iterable[tuple[Document, Article | None]], options: Predicting
    ) -> Iterator[dict[str, Any]]:
        articles: deque[Article | None] = deque()

        def documents() -> Iterator[Document]:
            for document, article in found:
                articles.append(article)
                yield document

        for chunk in in_chunks(documents(), characters=Document.size):
            data, texts = self._windower.encode(chunk)
            scores = log_probabilities(self._model, data, self._device)
            linked = overlapping(data.words, data.spans) >= 0
            scores[linked], scores[linked, 0] = -np.inf, 0
            in_words = decode(scores, data.firsts, options.threshold or self._setup.threshold)
            spans = in_characters(in_words, data.words)
            edges = np.append(np.searchsorted(spans[:, 0], data.starts), len(spans))
            for number, (document, text) in enumerate(zip(chunk, texts, strict=True)):
                own = []
                for at in range(edges[number], edges[number + 1]):
                    start, end = (spans[at, :2] - data.starts[number]).tolist()
                    label, score = self._setup.labels[spans[at, 2]], confidence(scores, *in_words[at])
                    own.append(
                        {"start": start, "end": end, "label": label, "score": score, "text": text[start:end]}
                    )
                best = sorted(own, key=lambda span: -span["score"])[: options.max_spans]
                answer = {
                    "id": document.id,
                    "text": text,
                    "spans": sorted(best, key=lambda span: span["start"]),
                }
                yield answer if (article := articles.popleft()) is None else _with_sources(answer, article)


def _with_sources(answer: dict[str, Any], article: Article) -> dict[str, Any]:
    line_starts = [0, *(found.end() for found in re.finditer(r"\r\n?|\n", article.source))]
    for span in answer["spans"]:
        start, end = article.prose.source_range(span["start"], span["end"])
        line = bisect.bisect_right(line_starts, start)
        span["source"] = {
            "start": start,
            "end": end,
            "line": line,
            "column": start - line_starts[line - 1] + 1,
        }
    return answer | {"links": [{"start": start, "end": end} for start, end in article.prose.links]}


def save_setup(folder: Path, model: Tagger, setup: Setup) -> None:
    write_setup(folder, "tag", setup)
    model.encoder.save_setup(folder / _ENCODER)


def load_model(folder: ModelFolder) -> tuple[Tagger, Setup]:
    setup = read_setup(folder, Setup)
    return rebuilt(folder, lambda: Tagger(rebuild_pretrained(folder.path / _ENCODER), setup.labels)), setup


def load(folder: ModelFolder, device: str) -> Predictor:
    return Predictor(*load_model(folder), predicting_on(device))


def predict_file(
    predictor: Predictor, path: Path, out: Path | None, options: Predicting, say: Say
) -> Iterator[str | bytes]:
    """The lines of the output, in the input's order and in bounded memory."""
    reader = Reader(False, options.encoding, predictor._setup.label_names)
    answers = predictor._answers(reader.read(path), options)
    view = options.view or ("html" if out is not None and out.suffix.lower() in (".html", ".htm") else "json")
    if view == "json":
        yield from written(answers, out)
    else:
        yield from (
            views.as_html(answers) if view == "html" else views.for_terminal(answers, to_file=out is not None)
        )
    for note in reader.notes(path):
        say(note)


def evaluate_file(predictor: Predictor, path: Path, options: Reading, say: Say) -> dict[str, Any]:
    """The model's scores on labelled texts, in the shape of a run's summary."""
    setup = predictor._setup
    split, facts = read_corpus_file(
        path, Config(encoding=options.encoding, label_names=tuple(setup.label_names))
    )
    for note in facts["notes"]:
        say(note)
    if unknown := sorted(facts["labels"].keys() - set(setup.labels)):
        say(f"{path}: spans labelled {listing(unknown)}, never seen in training, count as missed")
    data, _ = encode_split(split, predictor._windower)
    scores = log_probabilities(predictor._model, data, predictor._device)
    found = in_characters(decode(scores, data.firsts, setup.threshold), data.words)
    return metrics.report(found, data, setup.labels, str(path))
