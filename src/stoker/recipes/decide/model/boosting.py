"""Growing a task's trees with scikit-learn, and taking them out of its estimator."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stoker.inputs.cache import Entry, cached
from stoker.recipes.decide.config import Config
from stoker.recipes.decide.data.prepare import Prepared, sample_of
from stoker.recipes.decide.evaluation.metrics import Floats, Ints
from stoker.recipes.decide.model.trees import CODES, DEPTH, MISSING, Trees, codes_of

_LEAST_ROWS = 200
_MOST_CHOICES = 50  # each round grows a tree for each choice
_MOST_ROUNDS, _MOST_TREES = 500, 5000
_LEAST_SOFT_LABEL = 0.01
_SETTINGS = {"learning_rate": 0.1, "l2_regularization": 1.0, "n_iter_no_change": 20}


@dataclass(frozen=True)
class _Labelled:
    """A soft label is one weighted copy of its row for each answer."""

    features: Floats
    labels: Ints
    weights: Floats


def boosted_trees(data: Prepared, config: Config) -> Trees | None:
    """None for a task that they do not suit. A run of format 1 ends as it would have."""
    schema = data.schema
    suited = data.size("train") >= _LEAST_ROWS and 1 < len(schema.choices) <= _MOST_CHOICES
    if not (config.trees and schema.has_record and schema.folds and suited):
        return None
    rounds = min(_MOST_ROUNDS, _MOST_TREES // len(schema.choices), config.steps or _MOST_ROUNDS)
    key = [data.fingerprints["train"], data.fingerprints["val"], schema.kind, schema.knots, schema.salt]
    arrays = cached("trees", [*key, rounds, config.seed], lambda: _grow(data, rounds, config.seed)).arrays
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    return Trees(tensors, schema.kind == "several") if tensors else None


def _grow(data: Prepared, rounds: int, seed: int) -> Entry:
    from sklearn.ensemble import HistGradientBoostingClassifier

    schema, rows = data.schema, {split: sample_of(np.arange(data.size(split))) for split in ("train", "val")}
    coding, categorical = _coding(data, rows["train"]), list(range(len(schema.categorical) + 1))
    base, fitted = np.zeros(len(schema.label_ids), np.float32), np.zeros(len(schema.label_ids), bool)
    trees, choices = list[dict[str, Any]](), list[int]()
    problems = zip(*(_problems(data, split, own, coding) for split, own in rows.items()), strict=True)
    for number, (train, val) in enumerate(problems):
        classes = np.unique(train.labels)
        if len(classes) < 2 or not (known := np.isin(val.labels, classes)).any():
            continue
        train.features[:, np.isnan(train.features).all(axis=0)] = 0  # it fails on a column without a value
        estimator = HistGradientBoostingClassifier(
            **_SETTINGS,
            max_iter=rounds,
            max_depth=DEPTH,
            categorical_features=categorical,
            early_stopping=True,
            tol=1e-5,
            random_state=seed % 2**32,
        )
        held = {"X_val": val.features, "y_val": val.labels, "sample_weight_val": val.weights}
        estimator.fit(train.features, train.labels, train.weights, **{k: v[known] for k, v in held.items()})
        own = np.array([number]) if schema.kind == "several" else classes
        outputs = own[-estimator.n_trees_per_iteration_ :]  # two classes have one logit, of the second
        fitted[own], base[outputs] = True, estimator._baseline_prediction.ravel()
        present = [np.unique(column[~np.isnan(column)]).astype(int) for column in train.features.T]
        for round_ in estimator._predictors[: max(1, int(np.argmax(estimator.validation_score_)))]:
            trees += [_as_arrays(tree, present) for tree in round_]
            choices += outputs.tolist()
    if not trees:
        return Entry({}, {})
    return Entry(_joined(trees) | coding | {"choices": np.array(choices), "base": base, "fitted": fitted}, {})


def _coding(data: Prepared, rows: Ints) -> dict[str, Any]:
    """What `codes_of` needs. Each column's commonest categories get a code, and the rest count as missing."""
    schema, train = data.schema, data.splits["train"]

    def codes(columns: Ints, count: int) -> Ints:
        table = np.full(count, MISSING)
        for column in columns:
            values, counts = np.unique(column, return_counts=True)
            commonest = values[np.argsort(-counts, kind="stable")[:MISSING]]
            table[commonest] = np.arange(len(commonest))
        return table

    return {
        "category_codes": codes(train["categories"][rows].T, 1 + sum(len(v) + 1 for v in schema.categories)),
        "question_codes": codes(train["questions"][None, rows], 1 + len(schema.questions)),
        "steps": np.array([(MISSING - 1) // max(1, len(knots) - 1) for knots in schema.knots], np.float32),
    }


def _problems(data: Prepared, split: str, rows: Ints, coding: dict[str, Any]) -> Iterator[_Labelled]:
    """One classification or, for several answers, a binary one for each choice."""
    inputs = (torch.tensor(data.splits[split][name][rows]) for name in ("numbers", "categories", "questions"))
    codes = codes_of({name: torch.tensor(array) for name, array in coding.items()}, *inputs).numpy()
    features, known = np.where(codes == MISSING, np.nan, codes), len(data.schema.label_ids)
    labels, offered = data.rows(split).answers(rows).soft_labels[:, :known], data.rows(split).offered(rows)
    binary = (np.column_stack([1 - p, p]) * offered[:, [choice]] for choice, p in enumerate(labels.T))
    for weights in binary if data.schema.kind == "several" else [labels]:
        owners, classes = np.nonzero(weights >= _LEAST_SOFT_LABEL)
        yield _Labelled(features[owners], classes, weights[owners, classes])


def _as_arrays(tree: Any, present: list[Ints]) -> dict[str, Any]:
    """One of scikit-learn's trees, which numbers a column's categories by their rank among `present`."""
    nodes = tree.nodes
    goes_left = np.arange(CODES) <= nodes["num_threshold"][:, None]
    goes_left[:, MISSING] = nodes["missing_go_to_left"]
    for node in np.flatnonzero(nodes["is_categorical"]):
        words, codes = (
            tree.raw_left_cat_bitsets[nodes["bitset_idx"][node]],
            present[nodes["feature_idx"][node]],
        )
        ranks = np.arange(len(codes))
        goes_left[node] = nodes["missing_go_to_left"][node]
        goes_left[node, codes] = words[ranks // 32] >> ranks % 32 & 1
    is_leaf, children = nodes["is_leaf"].astype(bool), np.column_stack([nodes["right"], nodes["left"]])
    return {
        "features": nodes["feature_idx"].astype(np.int64),
        "values": (nodes["value"] * is_leaf).astype(np.float32),
        "children": np.where(is_leaf[:, None], np.arange(len(nodes))[:, None], children),
        "goes_left": np.packbits(goes_left, axis=1),
    }


def _joined(trees: list[dict[str, Any]]) -> dict[str, Any]:
    sizes = np.array([len(tree["values"]) for tree in trees])
    roots, nodes = np.cumsum(sizes) - sizes, {k: np.concatenate([t[k] for t in trees]) for k in trees[0]}
    distinct, splits = np.unique(nodes["goes_left"], axis=0, return_inverse=True)
    return nodes | {
        "roots": roots,
        "children": nodes["children"] + np.repeat(roots, sizes)[:, None],
        "splits": splits.ravel(),
        "goes_left": np.unpackbits(distinct, axis=1).astype(bool),
    }
