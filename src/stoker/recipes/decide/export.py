"""Each task of a `decide` model as an ONNX graph, with its calibration and its abstention."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.errors import InputError
from stoker.nn.byte_encoder import ByteEncoder
from stoker.nn.encoders import PretrainedEncoder
from stoker.nn.unpadded import padded_means
from stoker.recipes.decide import lexicon, portable
from stoker.recipes.decide.calibration import FLOOR
from stoker.recipes.decide.model import Decider, Words, key
from stoker.recipes.decide.policy import Policy
from stoker.recipes.decide.predict import load
from stoker.recipes.decide.schema import Schema
from stoker.recipes.decide.stored import Setup
from stoker.recipes.stored import read_setup
from stoker.runs.files import write_json
from stoker.runs.model_folder import ModelFolder
from stoker.shipping.graphs import Exported, copy_inputs_package, difference, write_graph
from stoker.shipping.texts import TEXTS, TOKEN_AXES, save_tokenizer

_AXES = TOKEN_AXES | {"terms": "term", "term_weights": "term"}
_USAGE = """```python
import onnxruntime

import inputs  # in this folder

build, session = inputs.Builder("{name}"), onnxruntime.InferenceSession("{name}.onnx")
probabilities, abstain, selected = session.run(None, build([{row}]))
choice = build.choices[probabilities[0].argmax()]
```"""
_LIMITS = (
    "The probabilities are calibrated. `selected` marks the likeliest choice, or with several answers all "
    "that reach their thresholds. Only the choices of training are on offer, and `abstain` does not look for "
    "blank rows."
)


class _Graph(nn.Module):
    def __init__(self, model: Decider, task: str, policy: Policy) -> None:
        super().__init__()
        self.model, self._task, self._policy, self._schema = model, task, policy, model.schemas[task]
        self._least = policy.evidence.threshold(policy.max_error) if policy.max_error else None
        places = len(self._schema.places)
        self._none = torch.arange(places) == len(self._schema.choices)
        self._thresholds = torch.tensor(policy.thresholds[:places] or [0.5])

    def forward(self, offered: Tensor, **inputs: Tensor) -> dict[str, Tensor]:
        calibration, schema, least = self._policy.calibration, self._schema, self._least
        logits = self._scores(inputs) / calibration.temperature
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
        return {"probabilities": p, "abstain": abstain, "selected": selected}

    def _softmax(self, logits: Tensor, offered: Tensor) -> Tensor:
        if (
            self._schema.none is not None and self._schema.closed
        ):  # what is withheld counts for "none of these"
            p = logits.softmax(dim=1)
            p = p + self._none * (p * ~offered).sum(dim=1, keepdim=True)
        else:
            p = logits.masked_fill(~offered, -torch.inf).softmax(dim=1)
        return offered * (FLOOR / offered.sum(dim=1, keepdim=True) + (1 - FLOOR) * p)

    def _scores(self, inputs: dict[str, Tensor]) -> Tensor:
        model, task, parts = self.model, self._task, []
        nothing = inputs["questions"][:, None][:, :0]
        if isinstance(model.encoder, ByteEncoder) and self._schema.text:
            parts.append(F.normalize(model.encoder.padded(inputs["input_ids"])))
        elif isinstance(model.encoder, PretrainedEncoder) and self._schema.text:
            parts.append(
                F.normalize(padded_means(model.encoder.network, *map(inputs.__getitem__, TOKEN_AXES)))
            )
        if self._schema.has_record:
            parts.append(
                model.records[key(task)](
                    inputs.get("numbers", nothing.float()), inputs.get("categories", nothing)
                )
            )
        if self._schema.grid:
            parts.append(model.grids[key(task)](inputs["grids"]))
        own = model.vectors(task)(model.asked(task, parts, inputs["questions"]), None, nothing)
        if "terms" not in inputs:
            return own
        words = model.words[key(task)]
        assert isinstance(words, Words)
        summed = (inputs["term_weights"][:, None] @ words.terms(inputs["terms"]))[:, 0]
        return own + self._policy.calibration.lexical_share * (words.scores(summed) - own)


def _made_up_rows(schema: Schema) -> list[dict[str, Any]]:
    """With gaps, unknown values, and offers of only some choices."""
    chance, rows = np.random.default_rng(0), []
    for number in range(2 * len(TEXTS)):
        words = " ".join(chance.choice(schema.choices, 2)).replace("_", " ")
        row: dict[str, Any] = {name: f"{TEXTS[number % len(TEXTS)]} {words}" for name in schema.text}
        for name, knots in zip(schema.numeric, schema.knots, strict=True):
            row[name] = None if number == 3 else float(chance.uniform(knots[0] - 1, knots[-1] + 1))
        for name, values in zip(schema.categorical, schema.categories, strict=True):
            row[name] = str(chance.choice([*values, "another"]))
        if grid := schema.grid:
            size = grid.height, grid.width
            cells = (
                chance.choice(grid.symbols, size)
                if grid.symbols
                else chance.normal(grid.mean, grid.deviation, size)
            )
            whole = [cells.tolist()] if len(grid.columns) == 1 else cells.ravel().tolist()
            row |= dict(zip(grid.columns, whole, strict=True))
        if schema.question_column == "required" or (schema.questions and number % 2):
            row["question"] = str(chance.choice(schema.questions or [schema.question]))
        if schema.reads_offers and number % 3 == 2:
            row["choices"] = chance.permutation(schema.choices)[: max(2, len(schema.choices) // 2)].tolist()
        rows.append(row)
    return rows


def _write_setup(path: Path, model: Decider, schema: Schema, terms: lexicon.Lexicon | None) -> None:
    facts = {name: value for name, value in dataclasses.asdict(schema).items() if name != "answers"}
    facts |= {
        "columns": schema.columns,
        "rows_ask": schema.rows_ask,
        "max_bytes": getattr(model.encoder, "max_bytes", 0),
    }
    write_json(
        path, facts | {"terms": terms.keys if terms else [], "idf": terms.idf if terms else []}, indent=None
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
    model, rows = predictor._model, {name: _made_up_rows(task.schema) for name, task in setup.tasks.items()}
    answers = {name: predictor.predict(own, task=name) for name, own in rows.items()}
    copy_inputs_package(out, portable, lexicon)
    if isinstance(encoder := model.encoder, PretrainedEncoder):
        pad = encoder.network.config.pad_token_id
        save_tokenizer(encoder.tokenizer, pad, encoder.max_tokens, out / "tokenizer.json")
    usages, differences = [], []
    for task, own in setup.tasks.items():
        name = task if len(setup.tasks) > 1 else "model"
        _write_setup(out / f"{name}.json", model, own.schema, model.lexicons.get(task))
        build = portable.Builder(name, out)
        run = write_graph(
            _Graph(model, task, own.policy), build(rows[task][-3:]), _AXES, out / f"{name}.onnx"
        )
        found = run(build(rows[task]))
        expected = [
            [line["probabilities"].get(choice, 0) for choice in build.choices] for line in answers[task]
        ]
        differences.append(difference(found["probabilities"], expected))
        difference(found["abstain"], [line["abstain"] for line in answers[task]])
        chosen = (line.get("selected", [line["choice"]]) for line in answers[task])
        difference(found["selected"], [[choice in names for choice in build.choices] for names in chosen])
        usages.append(_USAGE.format(name=name, row=_spelt(rows[task][0])))
    return Exported("\n\n".join([*usages, _LIMITS]), max(differences))


def _spelt(row: dict[str, Any]) -> str:
    return repr(json.loads(json.dumps(row), parse_float=lambda number: float(f"{float(number):.3g}")))
