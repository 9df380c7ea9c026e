"""Scores and answers of `decide`, from plain arrays."""

import numpy as np

from stoker.recipes.decide.data.schema import AnswerColumns, Schema
from stoker.recipes.decide.evaluation import metrics
from stoker.recipes.decide.model.calibration import Logits


def hard(labels, choices=5):
    chosen = np.arange(choices) == labels[:, None]
    return metrics.Answers(chosen * 1.0, chosen, np.zeros(len(labels), bool))


def soft(shares):
    return metrics.Answers(shares, shares == shares.max(axis=1, keepdims=True), np.zeros(len(shares), bool))


def scores(logits, lexical=None, kind="one", none=None, offered=None, new=0):
    names = [str(number) for number in range(logits.shape[1] - bool(none) - new)]
    schema = Schema("q", kind, AnswerColumns("label"), choices=names, none=none)
    return Logits(schema, logits, lexical, np.ones(logits.shape, bool) if offered is None else offered)


def draw(rows, choices=5, seed=0):
    """Logits, and labels that really follow them."""
    chance = np.random.default_rng(seed)
    logits = 2 * chance.normal(size=(rows, choices))
    return logits, (logits + chance.gumbel(size=logits.shape)).argmax(axis=1)
