"""The student's loss: a cosine loss on the hidden states, and MiniLMv2's relation loss."""

from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor

from stoker.engine.public import Mean, Step
from stoker.nn.compiling import uncompiled
from stoker.nn.packing import Tokens
from stoker.recipes.distill.model.network import Student
from stoker.recipes.distill.model.relations import relation_loss
from stoker.recipes.distill.model.teacher import Teacher, View


@dataclass(frozen=True)
class Objective:
    teacher: Teacher
    teacher_ids: Tensor
    """The teacher's id for each of the student's, on the teacher's device."""
    relation_heads: int
    relation_weight: float
    hidden_weight: float

    def in_teachers_ids(self, tokens: Tokens) -> Tokens:
        """The teacher reads the same tokens as the student, so that their positions agree."""
        return replace(tokens, ids=self.teacher_ids[tokens.ids])

    def teacher_view(self, tokens: Tokens) -> View:
        return self.teacher.view(
            self.in_teachers_ids(tokens), self.hidden_weight > 0, self.relation_weight > 0
        )

    @uncompiled
    def _relations(self, ours: Tensor, theirs: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        return relation_loss(ours, theirs, tokens.lengths, self.relation_heads)

    def terms(self, student: Student, tokens: Tokens, theirs: View) -> dict[str, Tensor]:
        """Each summed over the tokens."""
        ours, terms = student(tokens, self.relation_weight > 0), dict[str, Tensor]()
        if ours.projections is not None and theirs.projections is not None:
            total, (q, k, v) = self._relations(ours.projections, theirs.projections, tokens)
            terms |= {"relation_loss": total, "q_loss": q, "k_loss": k, "v_loss": v}
        if theirs.states is not None and ours.states is not None:
            terms["hidden_loss"] = hidden_loss(ours.states, student.targets(theirs.states).float(), tokens)
        return terms

    def loss(self, student: Student, tokens: Tokens, step: Step) -> Mean:
        terms, count = self.terms(student, tokens, self.teacher_view(tokens)), len(tokens.ids)
        for name, term in terms.items():
            step.log(name, Mean(term, count))
        weights = {"relation_loss": self.relation_weight, "hidden_loss": self.hidden_weight}
        return Mean(sum(weight * terms[name] for name, weight in weights.items() if weight), count)


def hidden_loss(states: Tensor, targets: Tensor, tokens: Tokens) -> Tensor:
    """Summed over the tokens: the cosine distance of a token's state, plus that of its window's mean."""
    of_tokens = 1 - F.cosine_similarity(states, targets)
    of_windows = 1 - F.cosine_similarity(tokens.means(states), tokens.means(targets))
    return of_tokens.sum() + (of_windows * tokens.counts()).sum()
