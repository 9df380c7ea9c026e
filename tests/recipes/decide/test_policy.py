import dataclasses

import numpy as np
import pytest
import scipy.special
from support.scores import draw, hard, scores, soft

from stoker.recipes.decide.data.schema import Example
from stoker.recipes.decide.data.teacher import with_teacher
from stoker.recipes.decide.evaluation.assessment import measure
from stoker.recipes.decide.model.policy import Policy, fit_policy, with_evidence


def test_rows_with_an_unseen_choice_get_a_temperature_of_their_own():
    logits, offered = draw(4000)[0], np.ones((4000, 5), bool)
    offered[::2, 4] = False
    votes = soft(scipy.special.softmax(np.where(offered, logits, -np.inf), axis=1))
    policy = fit_policy(scores(logits * np.where(offered[:, 4:], 4, 2), offered=offered, new=1), votes)
    assert (policy.calibration.temperature, policy.unseen_calibration.temperature) == pytest.approx(
        (2, 4), rel=0.02
    )


def test_among_several_a_rare_choice_is_selected_early_an_absent_one_never_and_a_new_one_changes_no_other():
    chance = np.random.default_rng(0)
    p = np.column_stack([chance.beta(1, 8, 2000), np.full(2000, 1e-6), np.full(2000, 0.5)])
    known = np.tile([True, True, False], (2000, 1))
    found = scores(3 * scipy.special.logit(p), kind="several", offered=known, new=1)
    policy = fit_policy(found, soft((chance.random(p.shape) < p) * known * 1.0))
    decided = policy.decide(found)
    assert decided.picked[p[:, 0] > 0.3, 0].all()
    assert not decided.picked[:, 1].any()
    wider = policy.probabilities(dataclasses.replace(found, offered=np.ones_like(known)))
    assert np.array_equal(wider[:, :2], decided.probabilities[:, :2])


def test_without_such_rows_in_validation_none_of_these_is_still_given_its_place():
    logits, labels = draw(4000)
    found = scores(np.column_stack([logits, np.full(4000, 8.0)]), none="none")
    assert 0.02 < fit_policy(found, hard(labels, 6)).probabilities(found)[:, 5].mean() < 0.06


def test_rows_that_cannot_be_answered_rightly_count_against_the_bound():
    labels = np.arange(600) % 5
    sure = scores(9 * np.eye(5)[labels])
    honest = with_evidence(Policy(), [(sure, hard(labels))], 0.02)
    assert not honest.decide(sure).abstain.any()
    assert (
        with_evidence(Policy(), [(sure, hard(labels)), (sure.take(slice(60)), None)], 0.02)
        .decide(sure)
        .abstain.all()
    )


def test_under_a_bound_a_choice_does_not_become_sure_by_standing_alone():
    logits, labels = draw(3000)
    policy = with_evidence(Policy(), [(scores(logits), hard(labels))], 0.2)
    decided = policy.decide(scores(np.array([[9.0, 0, 0, 0, 0]] * 2), offered=np.eye(5, dtype=bool)[:2]))
    assert decided.abstain.tolist() == [False, True]


def test_scores_of_none_and_of_acceptable_answers_count_the_right_rows():
    found = scores(9 * np.eye(3)[[0, 0, 1, 2, 2, 1]], none="none")
    answers = hard(np.array([0, 0, 0, 1, 2, 2]), 3)
    answers.acceptable[2, 1] = True
    measured = measure(Policy().decide(found), answers, found.schema)
    names = ("accuracy", "acceptable_accuracy", "in_scope_accuracy", "none_recall")
    assert [measured[name] for name in names] == pytest.approx([3 / 6, 4 / 6, 3 / 4, 1 / 2])


def test_a_teacher_has_its_weight_in_a_row_with_an_answer_and_all_of_one_without():
    bare = Example("a", [], [], [], "", "", None, taught={"x": 0.4, "y": 0.6})
    assert with_teacher(bare, 0.25).answer == bare.taught
    assert with_teacher(dataclasses.replace(bare, answer={"x": 1}), 0.25).answer == pytest.approx(
        {"x": 0.85, "y": 0.15}
    )
