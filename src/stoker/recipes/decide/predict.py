"""A trained `decide` model in use."""

import dataclasses
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stoker.decoding import decode
from stoker.engine.public import Device, Runtime
from stoker.errors import InputError, StokerError, listing, suggest
from stoker.inputs.tables import Table, cell_text, from_records, open_table
from stoker.nn.encoders import rebuild_encoder
from stoker.nn.inference import fix_weights
from stoker.recipes.decide import metrics
from stoker.recipes.decide.calibration import Calibration
from stoker.recipes.decide.config import Predicting
from stoker.recipes.decide.data import answerable, describe_unknown
from stoker.recipes.decide.features import Rows, featurize
from stoker.recipes.decide.lexicon import Lexicon
from stoker.recipes.decide.metrics import Floats, Ints
from stoker.recipes.decide.model import Decider
from stoker.recipes.decide.schema import CHOICES_COLUMN, Example, Schema, read_examples
from stoker.runs.files import read_json, write_json
from stoker.runs.model_folder import ModelFolder

_SETUP = "decide.json"
_ENCODER = "encoder"
_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class Setup:
    """All of a model but its tensors."""

    schema: Schema
    max_tokens: int
    calibration: Calibration


@dataclass(frozen=True)
class Scored:
    """One row's choices, sorted, and their scores before the blend and the temperature."""

    choices: list[str]
    scores: Floats
    lexical: Floats | None


class Predictor:
    """What `stoker.load` returns for a `decide` model."""

    def __init__(self, model: Decider, setup: Setup, device: Device) -> None:
        self._model, self._setup, self._device = model.to(device.where).eval(), setup, device
        fix_weights(model)
        self._places = {name: place for place, name in enumerate(setup.schema.choices)}
        self._lexicon = Lexicon(np.empty(0, np.int64), np.empty(0, np.float32))
        if model.words is not None:
            self._lexicon = Lexicon(model.words.terms.keys.cpu().numpy(), model.words.idf.cpu().numpy())

    @property
    def choices(self) -> list[str]:
        """The choices seen in training."""
        return list(self._setup.schema.choices)

    def predict(self, rows: Any, choices: Sequence[str] | None = None) -> list[dict[str, Any]]:
        """One {"choice", "probabilities", "abstain"} a row.

        Args:
            rows: texts, or mappings from column names to values, or a pandas data frame. A mapping may
                offer its own "choices".
            choices: what the other rows choose among. By default, all choices seen in training.
        """
        schema = self._setup.schema
        if isinstance(rows, str | Mapping) or isinstance(choices, str):
            raise InputError("predict takes a list of rows and a list of choices, even of one.")
        records = [
            self._record(row, choices)
            for row in (rows.to_dict("records") if hasattr(rows, "columns") else rows)
        ]
        if not records:
            return []
        table = from_records("rows", lambda: enumerate(records, 1), "row")
        return list(self._answers(read_examples(table, table.rows, schema, "point", labelled=False)))

    def _record(self, row: object, choices: Sequence[str] | None) -> Mapping[str, Any]:
        columns = self._setup.schema.columns
        if not isinstance(row, Mapping):
            if len(columns) > 1 or isinstance(row, list | tuple):
                raise InputError(f"Each row must be a mapping with the columns {listing(columns, 20)}.")
            row = {columns[0]: row}
        return (
            row
            if choices is None or cell_text(row.get(CHOICES_COLUMN))
            else {**row, CHOICES_COLUMN: list(choices)}
        )

    def _answers(self, examples: Iterable[Example]) -> Iterator[dict[str, Any]]:
        calibration, rest = self._setup.calibration, iter(examples)
        while chunk := list(itertools.islice(rest, _ROWS_AT_ONCE)):
            for example, row in zip(chunk, score_examples(self, chunk), strict=True):
                p = metrics.softmax(calibration.blend(row.scores, row.lexical) / calibration.temperature)
                order = np.argsort(-p, kind="stable").tolist()
                yield {
                    "choice": row.choices[order[0]],
                    "probabilities": dict(
                        zip([row.choices[at] for at in order], p[order].tolist(), strict=True)
                    ),
                    "abstain": example.is_blank,
                }

    @torch.inference_mode()
    def _score(self, examples: Sequence[Example]) -> Iterator[Scored]:
        model, schema, places = self._model, self._setup.schema, self._places
        new = sorted({name for example in examples for name in example.offered or ()} - places.keys())
        if new and model.encoder is None:
            raise InputError(
                f'The choice "{new[0]}" was not seen in training, and this model reads no text. '
                + suggest(new[0], places)
            )
        vectors = model.encode([e.text for e in examples]).cpu().numpy() if model.encoder else None
        rows = Rows(featurize(schema, self._lexicon, examples), len(places), vectors=vectors)
        batch = self._device.place(rows.batch(range(len(examples))))
        scores = model(batch, model.encode_names(new) if new else None).cpu().double().numpy()
        lexical = None if model.words is None else model.words(batch).cpu().double().numpy()
        if not np.isfinite(scores).all():
            raise StokerError("The model gives scores that are not finite. Train it again at a lower rate.")
        all_places = places | {name: len(places) + place for place, name in enumerate(new)} if new else places
        for row, example in enumerate(examples):
            if example.offered is None:
                yield Scored(
                    schema.choices, scores[row, : len(places)], None if lexical is None else lexical[row]
                )
                continue
            taken = np.array([all_places[name] for name in example.offered])
            own = scores[row, taken]
            yield Scored(
                example.offered, own, None if lexical is None else _lexical_of(taken, own, lexical[row])
            )


def _lexical_of(taken: Ints, scores: Floats, lexical: Floats) -> Floats:
    """The n-gram model knows no new choice. It reorders the known ones, and leaves their total alone."""
    known, merged = taken < len(lexical), scores.copy()
    if known.any():
        own = lexical[taken[known]]
        merged[known] = own - np.logaddexp.reduce(own) + np.logaddexp.reduce(scores[known])
    return merged


def score_examples(predictor: Predictor, examples: Sequence[Example]) -> list[Scored]:
    starts = range(0, len(examples), _ROWS_AT_ONCE)
    return [row for start in starts for row in predictor._score(examples[start : start + _ROWS_AT_ONCE])]


def as_matrices(scored: Sequence[Scored], examples: Sequence[Example]) -> tuple[Floats, Floats | None, Ints]:
    """Scores and lexical scores, [row, place in the row's choices], and each answer's place."""
    labels = [row.choices.index(str(example.label)) for row, example in zip(scored, examples, strict=True)]
    lexical = [row.lexical for row in scored if row.lexical is not None]
    return (
        padded([row.scores for row in scored], -np.inf),
        padded(lexical, 0.0) if lexical else None,
        np.array(labels),
    )


def padded(rows: Sequence[Floats], filler: float) -> Floats:
    matrix = np.full((len(rows), max(map(len, rows))), filler)
    for number, row in enumerate(rows):
        matrix[number, : len(row)] = row
    return matrix


def probabilities_of(scores: Floats, lexical: Floats | None, calibration: Calibration) -> Floats:
    offered = ~np.isneginf(scores)
    blended = calibration.blend(np.where(offered, scores, 0.0), lexical) / calibration.temperature
    return metrics.softmax(np.where(offered, blended, -np.inf))


def save_setup(folder: Path, model: Decider, setup: Setup) -> None:
    write_json(folder / _SETUP, dataclasses.asdict(setup))
    if model.encoder is not None:
        model.encoder.save_setup(folder / _ENCODER)


def load(folder: ModelFolder, device: str) -> Predictor:
    setup, weights = decode(Setup, read_json(folder.path / _SETUP), _SETUP), folder.weights()
    lexicon = None
    if "words.idf" in weights:
        lexicon = Lexicon(weights["words.terms.keys"].numpy(), weights["words.idf"].numpy())
    with torch.random.fork_rng(devices=[]):
        encoder = rebuild_encoder(folder.path / _ENCODER, setup.max_tokens) if setup.schema.text else None
        model = Decider(setup.schema, encoder, lexicon)
    model.load_state_dict(dict(weights))
    return Predictor(model, setup, Device.of(Runtime(device=device, precision="fp32")))


def predict_file(
    predictor: Predictor, path: Path, out: Path | None, reading: Predicting, say: Callable[[str], None]
) -> Iterator[str]:
    """One JSON line a row, in the file's order and in bounded memory."""
    schema = predictor._setup.schema
    lone_text = schema.text[0] if schema.columns == schema.text[:1] else None
    with open_table(path, schema.columns, reading.encoding, lines_as=lone_text) as table:
        examples = read_examples(table, table.rows, schema, reading.decimal, labelled=False)
        yield from map(json.dumps, predictor._answers(examples))
    _tell(predictor, table, say)


def evaluate_file(
    predictor: Predictor, path: Path, reading: Predicting, say: Callable[[str], None]
) -> dict[str, Any]:
    """The model's scores on labelled rows, in the shape of a run's summary."""
    schema = predictor._setup.schema
    with open_table(path, [schema.label, *schema.columns], reading.encoding) as table:
        rows = read_examples(table, table.rows, schema, reading.decimal, labelled=True)
        examples = list(answerable(rows, schema, unknown := Counter[str](), new_choices=True))
    if unknown:
        say(f"{table.name}: {describe_unknown(unknown)}")
    if not examples:
        raise InputError(
            f"{table.name} has no row with an answer that the model knows ({listing(schema.choices)})."
        )
    scores, lexical, labels = as_matrices(score_examples(predictor, examples), examples)
    _tell(predictor, table, say)
    probabilities = probabilities_of(scores, lexical, predictor._setup.calibration)
    return {
        "metrics": metrics.score(probabilities, labels),
        "intervals": {"accuracy": metrics.accuracy_interval(probabilities.argmax(axis=1) == labels)},
        "scored_on": {
            "split": table.name,
            "rows": len(labels),
            "unit": "rows",
            "unknown_answers": unknown.total(),
        },
    }


def _tell(predictor: Predictor, table: Table, say: Callable[[str], None]) -> None:
    for note in table.notes():
        say(note)
    if cut := predictor._model.texts_cut:
        say(f"{table.name}: {cut:,} texts were cut to what the encoder reads")
