"""The loss of a task: its terms by weight, after choice dropout."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.engine.public import Mean
from stoker.inputs.cache import Arrays
from stoker.recipes.decide.config import TaskConfig
from stoker.recipes.decide.data.batches import Batch
from stoker.recipes.decide.data.schema import Schema

_DROPOUT_WITH_NONE = 0.25
_ABSENT = -1e9  # not -inf, whose product with a share of 0 is NaN


@dataclass(frozen=True)
class Loss:
    schema: Schema
    cross_entropy: float = 1.0
    soft_cross_entropy: float = 0.0
    brier: float = 0.0
    score_regression: float = 0.0
    choice_dropout: float = 0.0

    @classmethod
    def of(cls, config: TaskConfig, schema: Schema, train: Arrays) -> "Loss":
        hard, soft = config.cross_entropy, config.soft_cross_entropy
        if hard is None and soft is None:
            # Sets get both. By the first term alone, a model need only know one answer of each set.
            has_sets = len(train["acceptable"]) > 0
            soft = float(has_sets or np.any(train["shares"] < 1))
            hard = float(has_sets or not soft)
        rate = config.choice_dropout
        rate = _DROPOUT_WITH_NONE * bool(schema.none) if rate is None else rate
        return cls(schema, hard or 0, soft or 0, config.brier, config.score_regression, rate)

    def __call__(self, scores: Tensor, batch: Batch, training: bool) -> Mean:
        targets = batch.offered, batch.shares, batch.acceptable
        if training and self.choice_dropout:
            targets = self.withhold(batch, torch.rand_like(batch.shares) < self.choice_dropout)
        rows = (
            self._each_apart(scores, *targets[:2])
            if self.schema.kind == "several"
            else self._one(scores, *targets)
        )
        return Mean(rows.sum(), len(rows))

    def withhold(self, batch: Batch, dropped: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The offers, shares and acceptable answers without the dropped choices.

        The share of a dropped answer goes to "none of these". A task without it never drops an answer.
        """
        if self.schema.none is None:
            answers = (batch.shares > 0) | batch.acceptable
            kept = ~dropped if self.schema.kind == "several" else ~dropped | answers
            return batch.offered & kept, batch.shares, batch.acceptable
        is_none = torch.arange(dropped.shape[1], device=dropped.device) == len(self.schema.choices)
        kept = ~dropped | is_none
        shares, acceptable = batch.shares * kept, batch.acceptable & kept
        # Of listed answers, those still on offer take the share. While one is, "none of these" is wrong.
        listed = batch.any_of[:, None] | (batch.acceptable & (batch.shares == 0)).any(dim=1, keepdim=True)
        nothing_left = ~acceptable.any(dim=1, keepdim=True)
        heirs = torch.where(listed & ~nothing_left, acceptable, is_none)
        shares = shares + (1 - shares.sum(dim=1, keepdim=True)).clamp(min=0) * heirs / heirs.sum(
            dim=1, keepdim=True
        )
        return batch.offered & kept, shares, acceptable | (is_none & nothing_left)

    def _one(self, scores: Tensor, offered: Tensor, shares: Tensor, acceptable: Tensor) -> Tensor:
        log_p = scores.masked_fill(~offered, _ABSENT).log_softmax(dim=1)
        rows = scores.new_zeros(len(scores))
        if self.cross_entropy:
            rows = rows - self.cross_entropy * log_p.masked_fill(~acceptable, _ABSENT).logsumexp(dim=1)
        if self.soft_cross_entropy:
            rows = rows - self.soft_cross_entropy * (shares * log_p).sum(dim=1)
        if self.brier:
            rows = rows + self.brier * (log_p.exp() - shares).square().sum(dim=1)
        if self.score_regression:
            # In units of the levels' own deviation, so that one weight suits stars and percentages alike.
            levels = scores.new_tensor(self.schema.levels) / float(np.std(self.schema.levels) or 1)
            rows = rows + self.score_regression * ((log_p.exp() - shares) * levels).sum(dim=1).square()
        return rows

    def _each_apart(self, scores: Tensor, offered: Tensor, shares: Tensor) -> Tensor:
        target = self.cross_entropy * (shares >= 0.5) + self.soft_cross_entropy * shares
        terms = (self.cross_entropy + self.soft_cross_entropy) * F.softplus(scores) - target * scores
        terms = terms + self.brier * (scores.sigmoid() - shares).square()
        return (terms * offered).sum(dim=1) / offered.sum(dim=1).clamp(min=1)
