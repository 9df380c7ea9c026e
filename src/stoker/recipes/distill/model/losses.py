"""The student's loss: MiniLMv2's relation loss, plus a cosine loss on the hidden states."""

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
    hidden_weight: float

    def teacher_view(self, tokens: Tokens) -> View:
        """The teacher reads the same tokens as the student, so that their positions agree."""
        return self.teacher.view(replace(tokens, ids=self.teacher_ids[tokens.ids]), self.hidden_weight > 0)

    @uncompiled
    def _relations(self, ours: View, theirs: View, tokens: Tokens) -> tuple[Tensor, Tensor]:
        return relation_loss(ours.projections, theirs.projections, tokens.lengths, self.relation_heads)

    def loss(self, student: Student, tokens: Tokens, step: Step) -> Mean:
        theirs, ours, count = self.teacher_view(tokens), student(tokens), len(tokens.ids)
        total, (q, k, v) = self._relations(ours, theirs, tokens)
        terms = {"relation_loss": total}
        if theirs.states is not None and ours.states is not None:
            terms["hidden_loss"] = hidden_loss(ours.states, student.targets(theirs.states).float(), tokens)
            total = total + self.hidden_weight * terms["hidden_loss"]
        for name, term in {**terms, "q_loss": q, "k_loss": k, "v_loss": v}.items():
            step.log(name, Mean(term, count))
        return Mean(total, count)


def hidden_loss(states: Tensor, targets: Tensor, tokens: Tokens) -> Tensor:
    """Summed over the tokens: the cosine distance of a token's state, plus that of its window's mean."""
    of_tokens = 1 - F.cosine_similarity(states, targets)
    of_windows = 1 - F.cosine_similarity(tokens.means(states), tokens.means(targets))
    return of_tokens.sum() + (of_windows * tokens.counts()).sum()
