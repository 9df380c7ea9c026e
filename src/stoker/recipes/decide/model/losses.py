"""The loss of a task: a weighted sum of terms, after choice dropout."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.engine.public import Mean, Step
from stoker.inputs.cache import Arrays
from stoker.recipes.decide.config import TaskConfig
from stoker.recipes.decide.data.batches import Batch
from stoker.recipes.decide.data.schema import Schema

_DROPOUT_WITH_NONE = 0.25
_MASKED = -1e9  # not -inf, whose product with a target of 0 is NaN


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
        dropout = config.choice_dropout
        dropout = _DROPOUT_WITH_NONE * bool(schema.none) if dropout is None else dropout
        return cls(schema, hard or 0, soft or 0, config.brier, config.score_regression, dropout)

    def __call__(self, logits: Tensor, batch: Batch, step: Step | None = None) -> Mean:
        """With a `step`, this is training: choices are dropped, and terms are logged."""
        targets = batch.offered, batch.soft_labels, batch.acceptable
        if step and self.choice_dropout:
            targets = self.withhold(batch, torch.rand_like(batch.soft_labels) < self.choice_dropout)
        rows = (
            self._multi_label(logits, *targets[:2], step)
            if self.schema.kind == "several"
            else self._single_label(logits, *targets, step)
        )
        return Mean(rows.sum(), len(rows))

    def withhold(self, batch: Batch, dropped: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The offers, soft labels and acceptable answers without the dropped choices.

        A dropped answer's probability goes to "none of these". A task without it never drops an answer.
        """
        if self.schema.none is None:
            answers = (batch.soft_labels > 0) | batch.acceptable
            kept = ~dropped if self.schema.kind == "several" else ~dropped | answers
            return batch.offered & kept, batch.soft_labels, batch.acceptable
        is_none = torch.arange(dropped.shape[1], device=dropped.device) == len(self.schema.choices)
        kept = ~dropped | is_none
        soft_labels, acceptable = batch.soft_labels * kept, batch.acceptable & kept
        # It goes to the acceptable answers still on offer. While one is left, "none of these" is wrong.
        listed = batch.any_of[:, None] | (batch.acceptable & (batch.soft_labels == 0)).any(
            dim=1, keepdim=True
        )
        nothing_left = ~acceptable.any(dim=1, keepdim=True)
        receivers = torch.where(listed & ~nothing_left, acceptable, is_none)
        lost = (1 - soft_labels.sum(dim=1, keepdim=True)).clamp(min=0)
        soft_labels = soft_labels + lost * receivers / receivers.sum(dim=1, keepdim=True)
        return batch.offered & kept, soft_labels, acceptable | (is_none & nothing_left)

    def _single_label(
        self, logits: Tensor, offered: Tensor, soft_labels: Tensor, acceptable: Tensor, step: Step | None
    ) -> Tensor:
        log_p = logits.masked_fill(~offered, _MASKED).log_softmax(dim=1)
        terms = {}
        if self.cross_entropy:
            terms["cross_entropy"] = -log_p.masked_fill(~acceptable, _MASKED).logsumexp(dim=1)
        if self.soft_cross_entropy:
            terms["soft_cross_entropy"] = -(soft_labels * log_p).sum(dim=1)
        if self.brier:
            terms["brier"] = (log_p.exp() - soft_labels).square().sum(dim=1)
        if self.score_regression:
            # In units of the levels' own deviation, so that one weight suits stars and percentages alike.
            levels = logits.new_tensor(self.schema.levels) / float(np.std(self.schema.levels) or 1)
            terms["score_regression"] = ((log_p.exp() - soft_labels) * levels).sum(dim=1).square()
        if step:
            accuracy = acceptable.gather(1, log_p.argmax(dim=1, keepdim=True))
            for name, rows in {"accuracy": accuracy, **(terms if len(terms) > 1 else {})}.items():
                step.log(name, Mean(rows.sum(), len(rows)))
        return sum(
            (getattr(self, name) * rows for name, rows in terms.items()), logits.new_zeros(len(logits))
        )

    def _multi_label(self, logits: Tensor, offered: Tensor, soft_labels: Tensor, step: Step | None) -> Tensor:
        if step:
            right = ((logits > 0) == (soft_labels >= 0.5)) & offered
            step.log("choice_accuracy", Mean(right.sum(), offered.sum()))
        target = self.cross_entropy * (soft_labels >= 0.5) + self.soft_cross_entropy * soft_labels
        terms = (self.cross_entropy + self.soft_cross_entropy) * F.softplus(logits) - target * logits
        terms = terms + self.brier * (logits.sigmoid() - soft_labels).square()
        return (terms * offered).sum(dim=1) / offered.sum(dim=1).clamp(min=1)
