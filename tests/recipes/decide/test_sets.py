"""Conformal prediction sets."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.special
from support.commands import command, write_csv
from support.scores import draw, hard, scores, soft
from support.toy import summary

import stoker
from stoker.recipes.decide.model.policy import Policy, with_evidence

STORED = Path(__file__).parents[2] / "stored" / "format-1"


def sets_of(val, logits, coverage):
    return with_evidence(Policy(coverage=coverage), val, None).decide(logits).sets


def test_over_many_validation_sets_the_coverage_is_that_of_the_theorem_however_bad_the_calibration():
    (logits, labels), covered = draw(2000), []
    for seed in range(1, 400):
        val, answers = draw(39, seed=seed)
        sets = sets_of([(scores(5 * val), hard(answers))], scores(5 * logits), 0.9)
        covered.append(sets[np.arange(2000), labels].mean())
    assert np.mean(covered) == pytest.approx(36 / 40, abs=0.012)


def test_with_several_answers_a_set_holds_them_all():
    chance = np.random.default_rng(0)
    logits = 3 * chance.normal(size=(8000, 4))
    true, found = chance.random(logits.shape) < scipy.special.expit(logits), scores(logits, kind="several")
    sets = sets_of([(found.take(slice(4000)), soft(true[:4000] * 1.0))], found.take(slice(4000, None)), 0.9)
    assert (sets >= true[4000:]).all(axis=1).mean() == pytest.approx(0.9, abs=0.015)


def test_without_evidence_a_set_has_every_choice_on_offer():
    logits, labels = draw(1000)
    val, offered = (scores(logits), hard(labels)), np.tile([True, True, False, True, True], (1000, 1))
    few = [(val[0].take(slice(18)), val[1].take(slice(18)))]
    assert np.array_equal(sets_of(few, scores(logits, offered=offered), 0.95), offered)
    assert sets_of([val, (val[0].take(slice(60)), None)], val[0], 0.95).all()  # answers that are no choice
    assert sets_of([val], scores(logits, new=1), 0.95).all()
    assert not sets_of([val], val[0], 0.95).all()


def test_the_sets_are_reported_as_predict_gives_them_and_the_coverage_can_be_changed_later(tmp_path):
    chance = np.random.default_rng(0)
    for name in ("a", "val", "test"):
        sizes = chance.uniform(0, 5, 190)
        labels = np.array(list("abcde"))[(sizes + chance.normal(0, 0.5, 190)).clip(0, 4).astype(int)]
        write_csv(tmp_path / f"{name}.csv", ["size", "label"], zip(sizes, labels, strict=True))
    run, test = tmp_path / "run", tmp_path / "test.csv"
    flags = ["--val", tmp_path / "val.csv", "--test", test, "--steps", 40, "--coverage", 0.9]
    assert "hold the answer in" in command("train", "decide", tmp_path / "a.csv", *flags, "--out", run).out
    for more, found in (
        ([], summary(run)),
        (["--coverage", 0.99], json.loads(command("evaluate", run, test, "--coverage", 0.99, "--json").out)),
    ):
        sets = [line["prediction_set"] for line in command("predict", run, test, *more).lines]
        covered = np.mean([label in own for label, own in zip(labels, sets, strict=True)])
        target, size = more[1] if more else 0.9, np.mean(list(map(len, sets)))
        assert found["prediction_sets"] == {"target": target, "coverage": covered, "mean_size": size}
        assert (covered, size < 4.5) == (pytest.approx(target, abs=0.07), True)
    blank, usual = stoker.load(run).predict([{"size": None}, {"size": 0.1}], coverage=0.2)
    assert (len(blank["prediction_set"]), usual["prediction_set"]) == (5, ["a"])
    assert "such as 0.95" in command("predict", run, test, "--coverage", 95, code=2).err


def test_an_older_model_says_that_it_has_nothing_to_narrow_its_sets_by(tmp_path):
    model = stoker.load(shutil.copytree(STORED / "table-finished", tmp_path / "run"))
    with pytest.warns(stoker.StokerWarning, match="train it again"):
        [line] = model.predict([{"age": 30, "region": "east"}], coverage=0.9)
    assert line["prediction_set"] == list(line["probabilities"])
