"""What the teacher is asked before the first step, and the first weights that follow from its answers."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from stoker.engine.public import Device
from stoker.nn.packing import Tokens
from stoker.recipes.distill.config import Config
from stoker.recipes.distill.data.prepare import Rows
from stoker.recipes.distill.data.variants import Variants
from stoker.recipes.distill.data.vocabulary import Vocabulary
from stoker.recipes.distill.data.windows import Windower
from stoker.recipes.distill.model import static
from stoker.recipes.distill.model.losses import Objective
from stoker.recipes.distill.model.network import Student
from stoker.recipes.distill.predict import batches_of

_TEXTS_PER_DIMENSION = 12
_MOST_TEXTS = 6000


@dataclass(frozen=True)
class Start:
    config: Config
    objective: Objective
    vocabulary: Vocabulary
    teacher_windower: Windower
    rows: Rows
    variants: Variants
    counts: NDArray[np.int64]
    """Of each of the teacher's tokens in the corpus."""

    @functools.cached_property
    def lone_vectors(self) -> Tensor:
        """The teacher's embedding of each of the student's tokens."""
        return self.objective.teacher.lone_vectors(self.vocabulary.teacher_ids, self.teacher_windower)

    def initialize(self, student: Student, device: Device, afresh: bool) -> None:
        """Choose the targets, and with `afresh` the weights. It draws from NumPy's global generator."""
        from_static = afresh and self.config.svd
        if not from_static and not self.objective.hidden_weight:
            return
        teacher, crop = self.objective.teacher, dataclasses.replace(self.variants, crops=1.0)
        count = min(_MOST_TEXTS, _TEXTS_PER_DIMENSION * len(student.axes))
        texts = [crop(self.rows[row]) for row in np.random.randint(len(self.rows), size=count)]

        def embedded(states: Callable[[Tokens], Tensor]) -> Tensor:
            with device.autocast():
                return torch.cat([tokens.means(states(tokens)).cpu() for tokens in batches_of(texts, device)])

        theirs = embedded(lambda tokens: teacher.states(self.objective.in_teachers_ids(tokens)))
        axes = static.target_axes(theirs, self.config.width)
        if not from_static:
            student.aim_at(axes, theirs, embedded(student.states))
            return
        ids = self.vocabulary.teacher_ids
        weights = static.token_weights(self.counts[ids], self.vocabulary.ordinary)
        with device.autocast():
            features = [teacher.word_vectors().cpu()[ids], self.lone_vectors]
        vectors = static.fitted_vectors(features, weights, Tokens.of(texts), F.normalize(theirs) @ axes)
        student.axes.copy_(axes @ static.start_as_static(student.albert, vectors))
