"""What one could use in place of the student, with no training."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stoker.recipes.distill.data.vocabulary import Vocabulary
from stoker.recipes.distill.data.windows import Windower
from stoker.recipes.distill.model.static import principal_axes

_HALF_WEIGHT_FREQUENCY = 1e-4


@dataclass(frozen=True)
class StaticVectors:
    """model2vec's method (Tulkens and van Dongen 2024): a text is the mean of its tokens' vectors."""

    table: NDArray[np.float32]
    windower: Windower

    @classmethod
    def of(
        cls, lone_vectors: Tensor, vocabulary: Vocabulary, windower: Windower, parameters: int
    ) -> "StaticVectors":
        """The teacher's embedding of each token, on as many principal axes as `parameters` allow.

        Common tokens get less weight. Their frequencies come from Zipf's law and the teacher's order.
        """
        centred = lone_vectors - lone_vectors.mean(dim=0)
        axes = principal_axes(centred)[0][:, : max(1, parameters // len(vocabulary))]
        frequencies = 1 / np.arange(2, len(vocabulary) + 2)
        weights = _HALF_WEIGHT_FREQUENCY / (_HALF_WEIGHT_FREQUENCY + frequencies / frequencies.sum())
        weights[~np.isin(np.arange(len(vocabulary)), vocabulary.ordinary)] = 0
        return cls(((centred @ axes).numpy() * weights[:, None]).astype(np.float32), windower)

    def vectors(self, texts: Sequence[str]) -> NDArray[np.float32]:
        return np.stack([self.table[ids].sum(axis=0) / max(1, len(ids)) for ids in self.windower.ids(texts)])
