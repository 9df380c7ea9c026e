"""Fitting a task's matcher, and calibrating it on validation rows with whole choices or questions withheld.

A matcher has no weights of its own for any one choice, and its encoder has seen none. So withholding one
takes no further training, and what holds for a withheld one holds for a new one.
"""

import dataclasses
import math

import numpy as np
import torch
from torch import Tensor

from stoker.recipes.decide.data.prepare import Prepared
from stoker.recipes.decide.data.schema import stored_examples
from stoker.recipes.decide.data.texts import encoded
from stoker.recipes.decide.evaluation.metrics import Answers, Floats, Ints, softmax
from stoker.recipes.decide.model.calibration import ROWS_TO_A_WITHHELD_ONE, Logits, fit_calibration
from stoker.recipes.decide.model.policy import LEAST_ROWS
from stoker.recipes.decide.model.unseen.alignment import Alignment
from stoker.recipes.decide.model.unseen.encodings import TEXTS_AT_ONCE, Encodings
from stoker.recipes.decide.model.unseen.prototypes import Prototypes

_LEAST_OUTPUTS, _MOST_OUTPUTS = 8, 1000
_LEAST_AUROC = 0.75  # below it, the names or the wordings say too little
_FOLDS = 4
_TRAINING_TEXTS, _MOST_OF_A_CHOICE, _VALIDATION_TEXTS = 2048, 32, 1000
_MOST_LOGITS_A_FOLD = 250_000
_COSINE_SCALE = 20.0
# At even prior odds a new choice loses most of its close calls, as it is known less well. These odds give
# about the best harmonic mean of the accuracies on known and on new choices.
_PRIOR_ODDS_OF_NEW = 2.0


def suits_a_matcher(data: Prepared) -> bool:
    """Rows that bring their own choices train the network itself to read new ones."""
    schema = data.schema
    takes_new = schema.asks_apart or (schema.takes_new_choices and schema.closed)
    return (
        takes_new
        and _LEAST_OUTPUTS <= len(schema.outputs) - schema.asks_apart <= _MOST_OUTPUTS
        and data.size("val") >= LEAST_ROWS
    )


def texts_to_read(data: Prepared) -> int:
    """About how many the fitting encodes."""
    most = min(data.drawn("train"), _TRAINING_TEXTS) + min(data.drawn("val"), _VALIDATION_TEXTS)
    return most * suits_a_matcher(data)


def fit_matcher(
    data: Prepared, encodings: Encodings, frozen: bool
) -> tuple[Prototypes | Alignment | None, str]:
    """The matcher, unless it tells too little, and a remark on it."""
    one, what = data.schema.kind == "one", "question" if data.schema.asks_apart else "choice"
    matcher, auroc = _fit_prototypes(data, encodings, frozen) if one else _fit_alignment(data, encodings)
    remark = f"With each {what} treated as new, its text alone gives a validation AUROC of {auroc:.3f}"
    if auroc >= _LEAST_AUROC:
        return matcher, f"{remark}."
    otherwise = "abstains on" if data.schema.asks_apart else "is not calibrated for"
    return None, f"{remark}, so the model {otherwise} new {what}s."


def _auroc(scores: Floats, true: np.ndarray) -> float:
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(true, scores)) if 0 < true.sum() < len(true) else 0.5


def _some(rows: Ints, most: int) -> Ints:
    return np.sort(np.random.default_rng(0).permutation(rows)[:most])


def _fit_alignment(data: Prepared, encodings: Encodings) -> tuple[Alignment, float]:
    schema, val = data.schema, data.rows("val")
    queries = encodings.pretrained_tokens(schema.questions if schema.asks_apart else schema.choice_texts)
    keys = val.arrays["texts"][val.arrays["texts_starts"][:-1]]
    rows = np.flatnonzero(np.isin(keys, _some(np.unique(keys), _VALIDATION_TEXTS)))
    _, firsts, owners = np.unique(keys[rows], return_index=True, return_inverse=True)
    texts = [example.state_text(schema) for example in stored_examples(val.arrays, rows[firsts])]
    matcher = Alignment.of(encodings.pretrained_tokens(texts[:TEXTS_AT_ONCE]), queries)
    by_text = matcher.scores(texts, queries, encodings, trained=True).double().numpy()
    labels = val.answers(rows).soft_labels
    if schema.asks_apart:
        asked = val.arrays["questions"][rows, None]
        scores, labels, offered = by_text[owners[:, None], asked - 1], labels[:, 1:], asked > 0
    else:
        known = slice(len(queries))
        scores, labels, offered = by_text[owners], labels[:, known], val.offered(rows)[:, known]
    independent = dataclasses.replace(schema, kind="several")
    middle = scores.mean()
    fitted = fit_calibration(
        Logits(independent, _COSINE_SCALE * (scores - middle), None, offered),
        Answers(labels, labels >= 0.5, np.zeros(len(labels), bool)),
    )
    slope = _COSINE_SCALE / fitted.temperature
    weights = torch.tensor([slope, fitted.shift - slope * middle]).float()
    return dataclasses.replace(matcher, weights=weights), _auroc(scores[offered], labels[offered] >= 0.5)


def _vectors(data: Prepared, split: str, rows: Ints, encodings: Encodings, frozen: bool) -> Tensor:
    assert encodings.pretrained is not None
    if frozen and not encodings.pretrained.changed:  # training has cached them
        cached = encoded(data.rows(split), encodings.model)
        assert cached.vectors is not None and cached.vector_rows is not None
        return torch.from_numpy(cached.vectors[cached.vector_rows[cached.arrays["texts_starts"][rows]]])
    examples = stored_examples(data.splits[split], rows)
    return encodings.pretrained_vectors([example.state_text(data.schema) for example in examples])


def _fit_prototypes(data: Prepared, encodings: Encodings, frozen: bool) -> tuple[Prototypes | None, float]:
    schema, count = data.schema, len(data.schema.choices)
    examples = data.rows("train").examples_of_each(min(_MOST_OF_A_CHOICE, _TRAINING_TEXTS // count))
    labels = torch.repeat_interleave(torch.tensor([len(own) for own in examples]))
    rows = _some(np.arange(data.size("val")), min(_VALIDATION_TEXTS, _MOST_LOGITS_A_FOLD // count))
    targets = data.rows("val").answers(rows).soft_labels[:, : len(schema.label_ids)]
    rows, targets = rows[known := targets.sum(axis=1) > 0.999], targets[known]
    if len(present := labels.unique().numpy()) < _LEAST_OUTPUTS or not len(rows):
        return None, 0.5
    train = _vectors(data, "train", np.concatenate(examples), encodings, frozen)
    val = _vectors(data, "val", rows, encodings, frozen)
    names, folds = encodings.pretrained_vectors(schema.choice_texts), np.zeros(count, int)
    folds[np.random.default_rng(0).permutation(present)] = np.arange(len(present)) % _FOLDS
    features, by_name = np.zeros((_FOLDS, *targets.shape, 4)), np.zeros((len(rows), count))
    for fold, own in enumerate(features):
        kept = torch.from_numpy(~(new := folds == fold))[labels]
        to_known, to_names = Prototypes.of(train[kept], labels[kept], names).cosines(val, names)
        own[:, :count, 0], own[:, :count, 1], own[:, :count, 2] = to_known * ~new, to_names * new, new
        own[:, count:, 3], by_name[:, new] = 1, to_names[:, new]
    weights = _fit_weights(features.reshape(-1, *features.shape[2:]), np.tile(targets, (_FOLDS, 1)), count)
    weights[2] += math.log(_PRIOR_ODDS_OF_NEW)
    matcher = dataclasses.replace(Prototypes.of(train, labels, names), weights=torch.tensor(weights).float())
    likeliest = targets == targets.max(axis=1, keepdims=True)
    return matcher, _auroc(by_name.ravel(), likeliest[:, :count].ravel())


def _fit_weights(features: Floats, targets: Floats, count: int) -> Floats:
    """Softmax regression on `features`, [row, column, weight]. Column `count` is any "none of these"."""
    from scipy.optimize import minimize

    offered = np.ones(targets.shape, bool)
    if targets.shape[1] > count:  # some rows come again without their answer
        again, is_none = slice(None, None, ROWS_TO_A_WITHHELD_ONE), np.arange(count + 1) == count
        features = np.concatenate([features, features[again]])
        offered = np.concatenate([offered, (targets[again] == 0) | is_none])
        targets = np.concatenate([targets, np.tile(is_none, (len(targets[again]), 1))])
    # A prior that is worth about one row keeps a set without errors from overconfidence.
    centre, precision = np.array([_COSINE_SCALE, _COSINE_SCALE, 0, 0]), np.array([0.1, 0.1, 0.1, 0.01])

    def objective(weights: Floats) -> tuple[float, Floats]:
        p, away = softmax(np.where(offered, features @ weights, -np.inf)), weights - centre
        nll = -np.log(np.maximum(p[targets > 0], 1e-300)) @ targets[targets > 0]
        return nll + precision @ away**2 / 2, np.tensordot(p - targets, features, 2) + precision * away

    return minimize(objective, centre, jac=True, method="BFGS", tol=1e-3).x
