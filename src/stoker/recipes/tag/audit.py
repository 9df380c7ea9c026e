"""`stoker audit`: the spans of the training data that are most likely wrong, or missing."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from stoker.errors import InputError
from stoker.inputs.prose import BREAK
from stoker.inputs.tables import file_and_line
from stoker.kit.launch import Launch
from stoker.kit.outputs import Line
from stoker.recipes.tag.config import Config
from stoker.recipes.tag.data.documents import Document
from stoker.recipes.tag.data.portable.cutting import overlapping
from stoker.recipes.tag.data.portable.decoding import Floats, decode
from stoker.recipes.tag.data.reading import Article, Reader
from stoker.recipes.tag.data.windows import Encoded
from stoker.recipes.tag.predict import Predictor, log_probabilities

_LEAST_SUGGESTED = 0.1
# The model's probabilities count as this many other occurrences of a word.
_MODELS_WEIGHT = 2.0
_CONTEXT_CHARACTERS = 80


def audit(config: Config, launch: Launch, keep: Sequence[str], load: Callable[[], Predictor]) -> list[Line]:
    """A line for each labelled span, and for each that may be missing, of the files as they are now."""
    if keep:
        raise InputError("A tag model's audit has no --keep. Each line has its text's id.")
    predictor = load()
    settings = config.encoding, config.label_names or predictor._setup.label_names, config.sheet
    documents = [document for document, _ in Reader(True, *settings).read(launch.data)]
    if not any(document.spans for document in documents):
        raise InputError(f"{launch.data} has no link or span to audit.")
    data, texts = predictor._windower.encode(documents)
    p = _with_other_texts(np.exp(log_probabilities(predictor._model, data, predictor._device)), data)
    sources = Reader(False, *settings).read(launch.data) if any(own.page for own in documents) else ()
    articles = {own.place: article for own, article in sources if article}
    names, lines = [*predictor.labels, "another label", "O"], list[Line]()
    for start, end, label, suggested, score in sorted(_doubts(p, data)):
        number = int(np.searchsorted(data.starts, start, "right")) - 1
        document, text = documents[number], texts[number]
        start, end = start - int(data.starts[number]), end - int(data.starts[number])
        own = _place(document, articles.get(document.place), start)
        own |= {"label": names[label], "suggested": names[suggested], "score": score, "span": text[start:end]}
        context = text[max(0, start - _CONTEXT_CHARACTERS) : end + _CONTEXT_CHARACTERS]
        lines.append(own | {"id": document.id, "start": start, "end": end, "text": context})
    return sorted(lines, key=lambda line: -line["score"])


def _with_other_texts(p: Floats, data: Encoded) -> Floats:
    """The model has partly learnt each wrong tag. So it is joined by how other texts label the same word."""
    by_label = np.column_stack([p[:, 0], p[:, 1::2] + p[:, 2::2]])
    classes, width = (data.tags + 1) // 2, by_label.shape[1]
    owners = np.searchsorted(data.starts, data.words[:, 0], "right") - 1

    def counts(keys: Any) -> Any:
        """[word, label]: how often the words with the same key have each."""
        _, groups = np.unique(keys, return_inverse=True)
        table = np.zeros((groups.max() + 1, width + 1), np.float32)
        np.add.at(table, (groups, classes), 1)
        return table[groups, :width]

    words = np.unique(data.keys, return_inverse=True)[1]
    others = counts(words) - counts(words * len(data.starts) + owners)
    elsewhere = (others + _MODELS_WEIGHT * by_label) / (others.sum(axis=1, keepdims=True) + _MODELS_WEIGHT)
    factors = np.sqrt(elsewhere / np.maximum(by_label, 1e-12))  # for the geometric mean of the two
    blend: Floats = p * np.column_stack([factors[:, 0], factors[:, 1:].repeat(2, axis=1)])
    return blend / blend.sum(axis=1, keepdims=True)


def _doubts(p: Floats, data: Encoded) -> Iterator[tuple[int, int, int, int, float]]:
    """Start, end, label, suggested label and score. The label -1 is no span."""
    by_label = np.column_stack([p[:, 0], p[:, 1::2] + p[:, 2::2], np.zeros(len(p))])
    logs = np.log(np.maximum(by_label, 1e-12))
    # An unsure model says "no span", as most words are in none. That tells little of marked words.
    marked = np.log(max(1, int(np.count_nonzero(data.tags))) / len(data.tags))

    def doubt(first: int, after: int, label: int) -> tuple[int, float]:
        """The likeliest other label for these words, and its share beside their own."""
        means = logs[first:after].mean(axis=0)
        means[0] += marked * (label >= 0)
        other = int(np.where(np.arange(len(means)) == label + 1, -np.inf, means).argmax())
        return other - 1, float(1 / (1 + np.exp(means[label + 1] - means[other])))

    firsts = np.searchsorted(data.words[:, 1], data.spans[:, 0], "right")
    afters = np.searchsorted(data.words[:, 0], data.spans[:, 1])
    for (start, end, label), first, after in zip(data.spans.tolist(), firsts, afters, strict=True):
        if first < after:
            yield start, end, label, *doubt(first, after, label)
    outside = np.log(np.maximum(p, 1e-30))
    is_labelled = overlapping(data.words, data.spans) >= 0
    outside[is_labelled], outside[is_labelled, 0] = -np.inf, 0
    for first, after, _ in decode(outside, data.firsts, _LEAST_SUGGESTED).tolist():
        yield int(data.words[first, 0]), int(data.words[after - 1, 1]), -1, *doubt(first, after, -1)


def _place(document: Document, article: Article | None, offset: int) -> Line:
    """Training leaves out some of an article's paragraphs, so each is looked for in the whole text."""
    if article is None:
        file, line = file_and_line(document.place) or (document.place, 1)
        return {"file": file, "line": line}
    *earlier, begun = document.text[:offset].split(BREAK)
    whole, at = BREAK + article.prose.text + BREAK, 0
    for paragraph in (*earlier, begun + document.text[offset:].partition(BREAK)[0]):
        start = whole.index(BREAK + paragraph + BREAK, at)
        at = start + len(BREAK + paragraph)
    start, _ = article.prose.source_range(start + len(begun), start + len(begun) + 1)
    return {"file": document.place, "line": 1 + len(re.findall(r"\r\n?|\n", article.source[:start]))}
