"""After the last stage: calibrate on validation, score the test rows once, and save the model."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stoker.engine.public import Device
from stoker.recipes.decide import baselines, metrics
from stoker.recipes.decide.calibration import Calibration, fit_calibration, isotonic
from stoker.recipes.decide.data import Prepared
from stoker.recipes.decide.metrics import Floats
from stoker.recipes.decide.model import Decider
from stoker.recipes.decide.predict import (
    Predictor,
    Setup,
    as_matrices,
    padded,
    probabilities_of,
    save_setup,
    score_examples,
)
from stoker.recipes.decide.reading import stored_examples
from stoker.recipes.decide.schema import Example


def finish(
    model: Decider,
    folder: Path,
    data: Prepared,
    baseline_scores: Mapping[str, Mapping[str, Floats]],
    max_tokens: int,
    device: Device,
) -> dict[str, Any]:
    """Write the model's setup into `folder`, and return the summary's scores."""
    final = "test" if "test" in data.splits else "val"
    examples = {split: list(stored_examples(data.splits[split])) for split in {"val", final}}
    # By the code that will serve predictions, so that the scores are those of the saved model.
    predictor = Predictor(model, Setup(data.schema, max_tokens, Calibration()), device)
    held = {split: as_matrices(score_examples(predictor, rows), rows) for split, rows in examples.items()}
    calibration = fit_calibration(*held["val"])
    save_setup(folder, model, Setup(data.schema, max_tokens, calibration))

    labels, val_labels = held[final][2], held["val"][2]
    untempered = dataclasses.replace(calibration, temperature=1.0)
    before = {
        split: probabilities_of(scores, lexical, untempered) for split, (scores, lexical, _) in held.items()
    }
    after = probabilities_of(*held[final][:2], calibration)
    right = after.argmax(axis=1) == labels
    rivals = {}
    for name, by_split in baseline_scores.items():
        own = {
            split: _among_offered(by_split[split], rows, data.schema.choices)
            for split, rows in examples.items()
        }
        rivals[name] = probabilities_of(own[final], None, fit_calibration(own["val"], None, val_labels))
    summary: dict[str, Any] = {
        "metrics": metrics.score(after, labels),
        "intervals": {"accuracy": metrics.accuracy_interval(right)},
        "scored_on": {
            "split": final,
            "rows": len(labels),
            "unit": "rows",
            "unknown_answers": data.unknown_answers.get(final, 0),
        },
        "calibration": dataclasses.asdict(calibration),
        "variants": {
            "before temperature": metrics.score(before[final], labels),
            "isotonic instead": metrics.score(isotonic(before["val"], val_labels, before[final]), labels),
        },
        "baselines": {baselines.NAMES[name]: metrics.score(p, labels) for name, p in rivals.items()},
    }
    if rivals:
        rights = {name: p.argmax(axis=1) == labels for name, p in rivals.items()}
        strongest = max(rights, key=lambda name: rights[name].sum())
        comparison = metrics.compare(right, rights[strongest], baselines.NAMES[strongest])
        summary |= {
            "verdict": comparison.verdict,
            "gain": comparison.difference,
            "gain_interval": comparison.interval,
        }
    return summary


def _among_offered(scores: Floats, examples: Sequence[Example], choices: list[str]) -> Floats:
    """A baseline's scores in the model's layout. It gives a choice that it never saw its lowest score."""
    places = {name: place for place, name in enumerate(choices)}
    rows = [
        row
        if example.offered is None
        else np.append(row, row.min())[[places.get(n, -1) for n in example.offered]]
        for row, example in zip(scores, examples, strict=True)
    ]
    return padded(rows, -np.inf)
