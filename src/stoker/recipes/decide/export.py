"""Each task of a `decide` model as an ONNX graph, with its calibration and its abstention."""

import dataclasses
import functools
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.errors import InputError, StokerWarning
from stoker.inputs import names
from stoker.inputs.tables import ERROR_CELLS
from stoker.kit.stored import read_setup
from stoker.nn.byte_encoder import ByteEncoder
from stoker.nn.encoders import PretrainedEncoder
from stoker.nn.unpadded import padded_means
from stoker.recipes.decide.data import lexicon, portable, values
from stoker.recipes.decide.data.schema import Schema
from stoker.recipes.decide.evaluation import quantized
from stoker.recipes.decide.model.calibration import FLOOR
from stoker.recipes.decide.model.network import Words, key
from stoker.recipes.decide.model.privacy import anonymised
from stoker.recipes.decide.model.stored import Setup
from stoker.recipes.decide.model.task_model import TaskModel
from stoker.recipes.decide.predict import Predictor, load
from stoker.runs.files import write_json, write_text
from stoker.runs.model_folder import ModelFolder
from stoker.shipping.graphs import Exported, Quantizable, copy_inputs_package, difference, write_graph
from stoker.shipping.texts import TEXTS, TOKEN_AXES, save_tokenizer

_AXES = TOKEN_AXES | {"terms": "term", "term_weights": "term"}
_CATEGORIES = ("Made  Up", 7.0, " TRUE", "never seen", None, "N/A")
_QUESTION = "Is this made up?"
_USAGE = """```python
import onnxruntime

import inputs  # in this folder

build, session = inputs.Builder("{name}"), onnxruntime.InferenceSession("{name}.onnx")
probabilities, abstain, selected{sets} = session.run(None, build([{row}]))
choice = build.choices[probabilities[0].argmax()]
```"""
_LIMITS = (
    "The probabilities are calibrated. `selected` marks the likeliest choice, or with several answers all "
    "that reach their thresholds. Only the choices of training are on offer, and numbers must be plain. "
    "If each question of training is an output of its own, the graph abstains on every other. "
    "For a row that it cannot read as Stoker does, `build` raises an error."
)


class _Graph(nn.Module):
    def __init__(self, task_model: TaskModel) -> None:
        super().__init__()
        self.model, self.trees, policy = task_model.model, task_model.trees, task_model.policy
        self._task, self._policy, self._schema = task_model.task, policy, task_model.schema
        self._least = policy.evidence.threshold(policy.max_error) if policy.max_error else None
        count = len(self._schema.label_ids)
        self._none = torch.arange(count) == len(self._schema.choices)
        self._thresholds = torch.tensor(policy.thresholds[:count] or [0.5])

    def forward(self, offered: Tensor, unanswerable: Tensor, **inputs: Tensor) -> dict[str, Tensor]:
        calibration, schema, least = self._policy.calibration, self._schema, self._least
        logits = self._logits(inputs) / calibration.temperature
        if schema.kind == "several":
            p = offered * (FLOOR / 2 + (1 - FLOOR) * (logits + calibration.shift).sigmoid())
            selected = offered & (p >= self._thresholds)
            confidence, abstain = torch.where(selected, p, 1 - p).log().sum(dim=1).exp(), p[:, 0] < 0
        else:
            logits = logits + calibration.shift * self._none
            p, among_all = self._softmax(logits, offered), self._softmax(logits, offered | ~offered)
            selected = torch.arange(len(self._none)) == p.argmax(dim=1, keepdim=True)
            confidence = ((among_all if schema.closed else p) * selected).sum(dim=1)
            abstain = (selected & self._none).any(dim=1)
        if least is not None:
            abstain = abstain | (confidence <= (least if least < 1 else 2.0))
        outputs = {"probabilities": p, "abstain": abstain | unanswerable, "selected": selected}
        if coverage := self._policy.coverage:
            likely = p >= self._policy.misses.threshold(coverage)
            outputs["prediction_set"] = selected | (offered & (likely | unanswerable[:, None]))
        return outputs

    def _softmax(self, logits: Tensor, offered: Tensor) -> Tensor:
        # The probability of the withheld choices goes to "none of these".
        if self._schema.none is not None and self._schema.closed:
            p = logits.softmax(dim=1)
            p = p + self._none * (p * ~offered).sum(dim=1, keepdim=True)
        else:
            p = logits.masked_fill(~offered, -torch.inf).softmax(dim=1)
        return offered * (FLOOR / offered.sum(dim=1, keepdim=True) + (1 - FLOOR) * p)

    def _logits(self, inputs: dict[str, Tensor]) -> Tensor:
        model, task, parts = self.model, self._task, []
        nothing = inputs["questions"][:, None][:, :0]
        if isinstance(model.encoder, ByteEncoder) and self._schema.text:
            parts.append(F.normalize(model.encoder.padded(inputs["input_ids"])))
        elif isinstance(model.encoder, PretrainedEncoder) and self._schema.text:
            parts.append(
                F.normalize(padded_means(model.encoder.network, *map(inputs.__getitem__, TOKEN_AXES)))
            )
        record = inputs.get("numbers", nothing.float()), inputs.get("categories", nothing)
        if self._schema.has_record:
            parts.append(model.records[key(task)](*record))
        if self._schema.grid:
            parts.append(model.grids[key(task)](inputs["grids"]))
        questions = inputs["questions"]
        own = model.vectors(task)(model.conditioned(task, parts, questions), questions, None, nothing)
        blend, calibration = own, self._policy.calibration
        if self.trees is not None:
            blend = blend + calibration.trees_share * (self.trees(*record, questions, own) - own)
        if "terms" in inputs:
            words = model.words[key(task)]
            assert isinstance(words, Words)
            summed = (inputs["term_weights"][:, None] @ words.terms(inputs["terms"]))[:, 0]
            blend = blend + calibration.lexical_share * (words.logits(summed, questions) - own)
        return blend


def _with_made_up_values(schema: Schema) -> Schema:
    """Stored categories and questions are hashed, so the export check puts known values in their stead."""

    def renamed(hashes: list[str], known: list[str]) -> list[str]:
        made_up = [values.hash_of(value, schema.salt) for value in known[: len(hashes)]]
        return made_up + hashes[len(known) :]

    categories = [renamed(hashes, ["made up", "7", "true"]) for hashes in schema.categories]
    return dataclasses.replace(
        schema, categories=categories, questions=renamed(schema.questions, ["is this made up"])
    )


def _made_up_rows(schema: Schema) -> list[dict[str, Any]]:
    """With missing values, a blank row, a long text, variants, unknown values and subsets of choices."""
    rng, rows = np.random.default_rng(0), list[dict[str, Any]]()
    for number in range(3 * len(TEXTS)):
        words = " ".join(rng.choice(schema.choices, 2000 if number == 1 else 2)).replace("_", " ")
        row: dict[str, Any] = {name: f"{TEXTS[number % len(TEXTS)]} {words}" for name in schema.text}
        for name, knots in zip(schema.numeric, schema.knots, strict=True):
            row[name] = None if number == 3 else float(rng.uniform(knots[0] - 1, knots[-1] + 1))
        for index, name in enumerate(schema.categorical):
            row[name] = _CATEGORIES[(number + index) % len(_CATEGORIES)]
        if grid := schema.grid:
            size = grid.height, grid.width
            cells = (
                rng.choice(grid.symbols, size)
                if grid.symbols
                else rng.normal(grid.mean, grid.deviation, size)
            )
            whole = [cells.tolist()] if len(grid.columns) == 1 else cells.ravel().tolist()
            row |= dict(zip(grid.columns, whole, strict=True))
        row = dict.fromkeys(row) if number == 4 else row
        if schema.question_column == "required" or (schema.question_column != "unread" and number % 4 == 1):
            row["question"] = _QUESTION if schema.questions or schema.text else schema.question
        if schema.reads_offers and number % 3 == 2:
            row["choices"] = rng.permutation(schema.choices)[: max(2, len(schema.choices) // 2)].tolist()
        rows.append(row)
    return rows


def _example(schema: Schema) -> dict[str, Any]:
    """For the card. It takes nothing from the model but the names of the columns, and a grid's symbols."""
    row: dict[str, Any] = dict.fromkeys(schema.text, TEXTS[-1])
    row |= dict.fromkeys(schema.categorical, "a category") | dict.fromkeys(schema.numeric, 1.5)
    if grid := schema.grid:
        cell = grid.symbols[0] if grid.symbols else 0
        row |= dict.fromkeys(
            grid.columns, [[cell] * grid.width] * grid.height if len(grid.columns) == 1 else cell
        )
    return row | ({"question": schema.question} if schema.question_column == "required" else {})


def _write_setup(path: Path, task_model: TaskModel, schema: Schema) -> None:
    model, task = task_model.model, task_model.task
    facts = {
        name: value for name, value in dataclasses.asdict(schema).items() if name not in ("answers", "roles")
    }
    terms = model.lexicons.get(task)
    facts |= {
        "task": task if len(model.schemas) > 1 and "task" not in schema.columns else None,
        "salt": schema.salt,
        "columns": schema.columns,
        "joins_question": schema.joins_question,
        "takes_any_question": task_model.takes_any_question,
        "error_cells": sorted(ERROR_CELLS),
        "max_bytes": getattr(model.encoder, "max_bytes", 0),
    }
    write_json(
        path, facts | {"terms": terms.keys if terms else [], "idf": terms.idf if terms else []}, indent=None
    )


def _own_answers(predictor: Predictor, task: str, schema: Schema) -> list[dict[str, Any]]:
    """Stoker's answers to the made-up rows, with the model's own knots, so the check covers rounding."""
    model = predictor._model
    model.schemas[task] = dataclasses.replace(schema, knots=model.schemas[task].knots)
    with warnings.catch_warnings(action="ignore", category=StokerWarning):
        return predictor.predict(_made_up_rows(schema), task=task)


def refuse_cells(folder: ModelFolder) -> None:
    """A push uploads the model folder as it is, and one of format 1 may list cells of its training data."""
    schemas = [task.schema for task in read_setup(folder, Setup).tasks.values()]
    if any(not own.hashed and (own.knots or any(own.categories) or own.questions) for own in schemas):
        raise InputError(
            f"{folder.path / 'decide.json'} is of format 1, and lists values of the training rows, so "
            "nothing was pushed. Train the model again, and push that."
        )


def to_onnx(folder: ModelFolder, out: Path) -> Exported:
    setup = read_setup(folder, Setup)
    for name, own in setup.tasks.items():
        if own.state_encoder or not own.schema.choices:
            cause = "runs your own code" if own.state_encoder else "reads each row's own choices"
            raise InputError(
                f'The task "{name}" {cause}, which ONNX cannot. Use the model through stoker.load.'
            )
    predictor = load(folder, "cpu")
    model, schemas = predictor._model, {name: anonymised(task.schema) for name, task in setup.tasks.items()}
    checked = {name: _with_made_up_values(schema) for name, schema in schemas.items()}
    answers = {name: _own_answers(predictor, name, schema) for name, schema in checked.items()}
    copy_inputs_package(out, portable, lexicon, values, names)
    copied = out / "inputs" / "values.py"
    write_text(copied, copied.read_text(encoding="utf-8").replace("from stoker.inputs.", "from ."))
    if isinstance(encoder := model.encoder, PretrainedEncoder):
        pad = encoder.network.config.pad_token_id
        save_tokenizer(encoder.tokenizer, pad, encoder.max_tokens, out / "tokenizer.json")
    usages, differences, graphs = [], [], []
    for task, own in setup.tasks.items():
        name, rows = task if len(setup.tasks) > 1 else "model", _made_up_rows(checked[task])
        task_model = predictor._task_models[task]
        _write_setup(out / f"{name}.json", task_model, checked[task])
        build = portable.Builder(name, out)
        _write_setup(out / f"{name}.json", task_model, schemas[task])
        run = write_graph(_Graph(task_model), build(rows[-3:]), _AXES, out / f"{name}.onnx")
        found = run(build(rows))
        expected = [
            [line["probabilities"].get(choice, 0) for choice in build.choices] for line in answers[task]
        ]
        differences.append(difference(found["probabilities"], expected))
        difference(found["abstain"], [line["abstain"] for line in answers[task]])
        for output in found.keys() & {"selected", "prediction_set"}:
            chosen = (line.get(output, [line["choice"]]) for line in answers[task])
            difference(found[output], [[choice in picked for choice in build.choices] for picked in chosen])
        sets = ", prediction_set" * bool(own.policy.coverage)
        usages.append(_USAGE.format(name=name, row=_example(own.schema), sets=sets))
        feeds, stored = [build([row]) for row in rows], portable.Builder(name, out)
        scores = functools.partial(quantized.scores, predictor, task, stored, feeds)
        graphs.append(Quantizable(out / f"{name}.onnx", feeds[0], scores))
    return Exported("\n\n".join([*usages, _LIMITS]), max(differences), graphs)
