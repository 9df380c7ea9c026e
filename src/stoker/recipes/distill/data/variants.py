"""Variants of the corpus's windows, so that the teacher answers for more texts than there are."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stoker.recipes.distill.data.windows import Ids

_CROP_TOKENS = 3, 16


@dataclass(frozen=True)
class Variants:
    """It draws from NumPy's global generator."""

    crops: float
    """The fraction of windows that are cut to a short span, in which each word counts for more."""
    noise: float
    """The fraction of tokens that are replaced with random ones, so that the student also sees rare ones.
    If there are crops, the whole windows are spared."""
    tokens: NDArray[np.int64]
    frame: tuple[int, int]
    """How many special tokens open and close a window."""

    def __call__(self, window: Ids) -> Ids:
        before, inner, after = np.split(window.copy(), [self.frame[0], len(window) - self.frame[1]])
        if self.crops:
            if np.random.random() >= self.crops:
                return window
            length = min(len(inner), np.random.randint(*_CROP_TOKENS))
            inner = inner[np.random.randint(len(inner) - length + 1) :][:length]
        swapped = np.random.random(len(inner)) < self.noise
        inner[swapped] = np.random.choice(self.tokens, swapped.sum())
        return np.concatenate([before, inner, after])

    def mean_length(self, of_windows: float) -> float:
        """About that of the variants."""
        of_crops = min(of_windows, sum(self.frame) + sum(_CROP_TOKENS) / 2)
        return (1 - self.crops) * of_windows + self.crops * of_crops
