import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import accuracy_score, hamming_loss

from stoker import Step
from stoker.recipes.decide.config import Config
from stoker.recipes.decide.data.schema import AnswerColumns, Schema
from stoker.recipes.decide.model.losses import Loss

SCORES = torch.randn(6, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
SHARES = SCORES.flip(0).softmax(dim=1)


def schema(kind="one", none=None):
    choices = ["a", "b"] if none else ["a", "b", "c"]
    return Schema("q", kind, AnswerColumns("label"), choices=choices, none=none, levels=[1.0, 2.0, 6.0])


def batch(shares, acceptable=None, any_of=False):
    shares = torch.as_tensor(shares)
    return types.SimpleNamespace(
        offered=torch.ones_like(shares, dtype=torch.bool),
        soft_labels=shares,
        acceptable=shares == shares.amax(dim=1, keepdim=True) if acceptable is None else acceptable,
        any_of=torch.full([len(shares)], any_of),
    )


def test_each_term_is_its_plain_formula_times_its_weight():
    levels = torch.tensor([1.0, 2.0, 6.0], dtype=torch.float64)
    terms = [
        F.cross_entropy(SCORES, SHARES.argmax(dim=1)),
        F.cross_entropy(SCORES, SHARES),
        3 * F.mse_loss(SCORES.softmax(dim=1), SHARES),
        F.mse_loss(SCORES.softmax(dim=1) @ levels, SHARES @ levels) / levels.var(correction=0),
    ]
    found = Loss(schema("score"), 1, 2, 3, 4)(SCORES, batch(SHARES), step := Step(0, 1))
    assert found.value == pytest.approx(sum(weight * term for weight, term in enumerate(terms, 1)))
    names = "cross_entropy", "soft_cross_entropy", "brier", "score_regression"
    assert [step.terms[name].value for name in names] == pytest.approx([term.item() for term in terms])
    Loss(schema())(SCORES, batch(torch.eye(3).repeat(2, 1)), step := Step(0, 1))
    accuracy = accuracy_score([0, 1, 2] * 2, SCORES.argmax(dim=1))
    assert (
        {name: term.value for name, term in step.terms.items()} == {"accuracy": accuracy} != {"accuracy": 0}
    )


def test_several_answers_cost_their_binary_cross_entropy():
    found = Loss(schema("several"), 1, 2)(SCORES, batch(SHARES), step := Step(0, 1))
    hard, soft = (F.binary_cross_entropy_with_logits(SCORES, y) for y in ((SHARES >= 0.5).double(), SHARES))
    assert found.value == pytest.approx(hard + 2 * soft)
    assert step.terms["choice_accuracy"].value == pytest.approx(1 - hamming_loss(SHARES >= 0.5, SCORES > 0))


def test_a_set_costs_the_log_of_its_whole_probability():
    sets = batch(torch.tensor([[0.5, 0.0, 0.5]] * 6), any_of=True)
    expected = -SCORES.softmax(dim=1)[:, [0, 2]].sum(dim=1).log().mean()
    assert Loss(schema())(SCORES, sets).value == pytest.approx(expected)


@pytest.mark.parametrize(
    ("shares", "any_of", "dropped", "expected"),
    [
        ([1, 0, 0], False, [1, 0, 1], [0, 0, 1]),
        ([1, 0, 0], False, [0, 1, 0], [1, 0, 0]),
        ([0.6, 0.3, 0.1], False, [0, 1, 0], [0.6, 0, 0.4]),
        ([0.5, 0.5, 0], True, [1, 0, 0], [0, 1, 0]),
        ([0.5, 0.5, 0], True, [1, 1, 0], [0, 0, 1]),
    ],
)
def test_a_withheld_answer_becomes_none_of_these(shares, any_of, dropped, expected):
    rows = batch(torch.tensor([shares]).float(), any_of=any_of)
    offered, found, acceptable = Loss(schema(none="none")).withhold(rows, torch.tensor([dropped]).bool())
    assert offered[0].tolist() == [not dropped[0], not dropped[1], True]
    assert found[0].tolist() == pytest.approx(expected)
    assert acceptable[0].tolist() == [share == max(expected) for share in expected]


def test_a_withheld_label_leaves_its_share_to_an_acceptable_answer():
    rows = batch(torch.tensor([[1.0, 0, 0]]), torch.tensor([[True, True, False]]))
    assert Loss(schema(none="none")).withhold(rows, rows.soft_labels.bool())[1].tolist() == [[0, 1, 0]]


def test_a_label_beside_acceptable_answers_is_trained_too():
    loss = Loss.of(Config(), schema(), {"shares": np.ones(3), "acceptable": np.arange(2)})
    assert (loss.cross_entropy, loss.soft_cross_entropy) == (1, 1)


def test_without_none_of_these_dropout_spares_the_answer_and_validation():
    rows, loss = batch(torch.eye(3).repeat(2, 1)), Loss(schema(), choice_dropout=0.9)
    assert torch.equal(loss.withhold(rows, torch.ones(6, 3).bool())[0], rows.soft_labels.bool())
    plain = F.cross_entropy(SCORES, rows.soft_labels.double())
    assert loss(SCORES, rows).value == pytest.approx(plain)
    torch.manual_seed(0)
    assert loss(SCORES, rows, Step(0, 1)).value < plain
