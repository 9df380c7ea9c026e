import json

import numpy as np
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from support.commands import command, write_jsonl
from support.tables import prepare
from support.toy import summary

import stoker
from stoker.recipes.decide.config import Config
from stoker.recipes.decide.model.boosting import boosted_trees

LABELS = {
    "two": lambda size, shop: "ab"[int((size > 0) != (shop % 3 == 0))],
    "soft": lambda size, shop: {"a": 1 + shop % 2, "b": 3 * (size > 0), "c": shop % 5},
    "several": lambda size, shop: ["a"] * (size > 1) + ["b"] * (shop % 2),
}


@pytest.mark.parametrize("labels", LABELS)
def test_the_stored_trees_give_what_scikit_learn_does(tmp_path, monkeypatch, labels):
    chance, fit, expected = np.random.default_rng(0), HistGradientBoostingClassifier.fit, []

    def spy(estimator, *training, **held):
        fit(estimator, *training, **held)
        rounds = list(estimator.staged_predict_proba(np.unique(held["X_val"], axis=0)))
        expected.append(rounds[np.argmax(estimator.validation_score_) - 1])

    monkeypatch.setattr(HistGradientBoostingClassifier, "fit", spy)
    rows = [
        {"size": None if size < -1 else size, "shop": f"shop{shop}", "label": LABELS[labels](size, shop)}
        for size, shop in zip(
            chance.normal(size=900).tolist(), chance.integers(40, size=900).tolist(), strict=True
        )
    ]
    config = Config(kind="several" if labels == "several" else None, steps=8, categorical=("shop",))
    data = prepare(write_jsonl(tmp_path / "a.jsonl", rows), config)
    batch = data.rows("val").batch(range(data.size("val")))
    logits = boosted_trees(data, config)(
        batch.numbers, batch.categories, batch.questions, torch.zeros(batch.offered.shape)
    )
    if labels == "several":
        found, expected = logits.sigmoid(), np.column_stack([p[:, 1] for p in expected])
    else:
        found, [expected] = logits.softmax(dim=1), expected
    distances = np.abs(found.numpy()[:, None] - expected).max(axis=2)
    assert max(distances.min(axis=0).max(), distances.min(axis=1).max()) < 1e-5
    assert expected.std(axis=0).min() > 0.02


def test_trees_carry_a_network_that_has_not_learnt_and_arrays_serve_throughout(tmp_path):
    x = np.random.default_rng(0).normal(size=(900, 2)).astype(np.float32)
    for name, rows in (("a", x[:700]), ("test", x[700:])):
        np.savez(tmp_path / name, x=rows, label=(rows[:, 0] > 0.3) & (rows[:, 1] < 0.8))
    flags = ["train", "decide", tmp_path / "a.npz", "--test", tmp_path / "test.npz", "--steps", 25, "--lr", 0]
    command(*flags, "--none", "other", "--out", tmp_path / "run")
    found = summary(tmp_path / "run")
    assert found["metrics"]["accuracy"] > 0.95 > 0.8 > found["variants"]["without trees"]["accuracy"]
    scored = json.loads(command("evaluate", tmp_path / "run", tmp_path / "test.npz", "--json").out)
    assert scored["metrics"] == pytest.approx(found["metrics"], abs=1e-6)
    assert stoker.load(tmp_path / "run").predict([{"x_0": 2, "x_1": 0}])[0]["choice"] == "true"
    command(*flags, "--no-trees", "--out", tmp_path / "plain")
    assert not (tmp_path / "plain" / "model" / "trees.safetensors").exists()
