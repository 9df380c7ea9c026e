"""A labelled table on which frozen encoders are compared: texts with labels, or pairs with scores."""

import itertools
import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, stats
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.preprocessing import normalize

from stoker.errors import InputError, Say, listing
from stoker.inputs.cache import key_of
from stoker.inputs.chunks import in_chunks
from stoker.inputs.names import folded
from stoker.inputs.tables import Table, open_table
from stoker.kit.bootstrap import Indices, bootstrap
from stoker.kit.holdout import Mask
from stoker.kit.summary import Interval, Verdict, relation
from stoker.recipes.distill.config import Config, Evaluating

Floats = NDArray[np.float64]
Texts = tuple[str, ...]
"""A row's text, or its pair of texts."""

_TEXTS = (("text1", "text2"), ("sentence1", "sentence2"), ("text",), ("sentence",))
# The logistic regression keeps about 25 numbers for each n-gram and label.
_MAX_NGRAMS = 100_000
_FOLDS = 5
_MIN_ROWS = 10
_GAPS, _TRAINED = "lack a text or an answer", "have a text that was, or may have been, trained on"


@dataclass(frozen=True)
class Probe:
    texts: list[str]
    """For pairs, all the first texts and then all the second."""
    answers: NDArray[Any]

    @property
    def paired(self) -> bool:
        return len(self.texts) > len(self.answers)

    @property
    def metric(self) -> str:
        return "probe_spearman" if self.paired else "probe_accuracy"

    @property
    def rows(self) -> list[Texts]:
        return [tuple(self.texts[row :: len(self.answers)]) for row in range(len(self.answers))]

    def outcomes(self, vectors: Any) -> Floats:
        """Each pair's cosine; or whether a linear model of other texts gets each text's label right."""
        if self.paired:
            first, second = normalize(vectors[: len(self.answers)]), normalize(vectors[len(self.answers) :])
            products = first.multiply(second) if sparse.issparse(vectors) else first * second
            return np.asarray(products.sum(axis=1), np.float64).ravel()
        vectors = normalize(centred(vectors))
        folds = StratifiedKFold(_FOLDS, shuffle=True, random_state=0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            found = cross_val_predict(LogisticRegression(C=10), vectors, self.answers, cv=folds)
        return (found == self.answers).astype(np.float64)

    def score(self, outcomes: Floats, rows: Any = slice(None)) -> float:
        if self.paired:
            return spearman(outcomes[rows], self.answers[rows])
        return float(outcomes[rows].mean())

    def compare(self, model: Floats, rivals: Mapping[str, Floats]) -> tuple[dict[str, Interval], Verdict]:
        """The interval of the model's score by its metric, and the verdict against the best rival."""
        best = max(rivals, key=lambda name: self.score(rivals[name]))

        def score_and_gain(rows: Indices) -> tuple[float, float]:
            score = self.score(model, rows)
            return score, score - self.score(rivals[best], rows)

        interval, gain = bootstrap(score_and_gain, count := len(self.answers))
        text = f"On the probe's {count:,} rows, the frozen model {relation(*gain)} {best}."
        return {self.metric: interval}, Verdict(text)


def centred(vectors: Any) -> Any:
    """Some encoders put all texts in a narrow cone. TF-IDF does not, and stays sparse."""
    return vectors if sparse.issparse(vectors) else vectors - vectors.mean(axis=0)


def spearman(first: NDArray[Any], second: NDArray[Any]) -> float:
    """Spearman's correlation, or 0 if either side is constant."""
    if len(first) < 2 or not np.ptp(first) or not np.ptp(second):
        return 0.0
    return float(np.corrcoef(stats.rankdata(first), stats.rankdata(second))[0, 1])


def tf_idf(texts: list[str]) -> Any:
    """A vectoriser fitted on character n-grams, which work in any language."""
    settings = {"ngram_range": (1, 4), "sublinear_tf": True, "max_features": _MAX_NGRAMS}
    return TfidfVectorizer(analyzer="char_wb", **settings).fit(texts)


def read_probe(
    path: Path,
    options: Config | Evaluating,
    most: int,
    say: Say,
    trained_on: Callable[[list[Texts]], Mask] | None = None,
    way_out: str = "",
) -> Probe:
    """Read a probe without the rows that are `trained_on`. Beyond `most` rows, sample by content hash.

    A labelled text counts once, under its commonest label, as the linear model would learn it from a copy.
    """
    label, counts = options.label, Counter[str]()
    wanted = [*itertools.chain.from_iterable(_TEXTS), *([label] if label else ["label", "score"])]
    answers: dict[int, Counter[Any]] = defaultdict(Counter)
    spellings: dict[int, Texts] = {}
    with open_table(path, wanted, options.encoding, sheet=options.sheet) as table:
        columns = _columns(table, label)
        for chunk in in_chunks(_whole_rows(table, columns, counts)):
            seen = trained_on([texts for texts, _ in chunk]) if trained_on else np.zeros(len(chunk), bool)
            counts.update({_TRAINED: int(seen.sum()), "rows": int((~seen).sum())})
            for texts, answer in itertools.compress(chunk, ~seen):
                answers[key := key_of("\n".join(" ".join(folded(t).split()) for t in texts))][answer] += 1
                spellings[key] = min(texts, spellings.get(key, texts))
            for key in sorted(answers)[most:]:
                del answers[key], spellings[key]
    paired = len(columns) == 3
    kept = {key: sorted(own.elements()) if paired else [_commonest(own)] for key, own in answers.items()}
    rows = [(spellings[key], answer) for key in sorted(kept) for answer in kept[key]][:most]
    for note in table.notes():
        say(note)
    for why in (_GAPS, _TRAINED):
        if counts[why]:
            say(f"{table.name}: {counts[why]:,} rows {why}, and were left out")
    if len(rows) < counts["rows"]:
        why = "" if paired else ", each text once"
        say(f"{table.name}: {len(rows):,} of the {counts['rows']:,} rows are scored{why}")
    advice = f'Add rows, or name another column of answers than "{table.columns[columns[-1]]}" with --label.'
    if counts[_TRAINED]:
        advice = f"{counts[_TRAINED]:,} rows {_TRAINED}. {way_out}"
    return probe_of(rows, paired, table.name, advice, say)


def _whole_rows(table: Table, columns: list[int], counts: Counter[str]) -> Iterator[tuple[Texts, Any]]:
    for row in table.rows:
        *texts, answer = cells = [row.cells[column] for column in columns]
        if all(cells):
            yield tuple(texts), _similarity(answer, table.place(row)) if len(texts) == 2 else folded(answer)
        else:
            counts[_GAPS] += 1


def _commonest(labels: Counter[str]) -> str:
    return max(sorted(labels), key=labels.__getitem__)


def probe_of(rows: list[tuple[Texts, Any]], paired: bool, name: str, advice: str, say: Say) -> Probe:
    """A probe without the labels that are too rare to be in every fold."""
    counts = Counter(answer for _, answer in rows)
    usable = [(texts, answer) for texts, answer in rows if paired or counts[answer] >= _FOLDS]
    if len(usable) < _MIN_ROWS or len({answer for _, answer in usable}) < 2:
        needs = f"{_MIN_ROWS} pairs whose scores differ" if paired else f"two labels with {_FOLDS} texts each"
        raise InputError(f"{name}: a probe needs {needs}, and this has fewer. {advice}")
    if len(usable) < len(rows):
        say(f"{name}: {len(rows) - len(usable):,} rows of labels with under {_FOLDS} rows were left out")
    texts, answers = zip(*usable, strict=True)
    return Probe(list(itertools.chain.from_iterable(zip(*texts, strict=True))), np.array(answers))


def _columns(table: Table, label: str | None) -> list[int]:
    """The indices of the one or two text columns, then of the answer's."""
    for names in _TEXTS:
        if all(table.find(name) is not None for name in names):
            usual = "score" if len(names) == 2 else "label"
            answer = table.require(label or usual, "Name the column of answers with --label.")
            return [*map(table.require, names), answer]
    raise InputError(
        f"{table.name} has the columns {listing(table.columns)}, and a probe needs text and label, "
        "or text1, text2 and score. Rename them."
    )


def _similarity(cell: str, place: str) -> float:
    try:
        if math.isfinite(number := float(cell.replace(",", "."))):
            return number
    except ValueError:
        pass
    raise InputError(f'{place}: "{cell}" is not a number. A pair\'s score says how alike its texts are.')
