"""Split conformal prediction: sets of choices that hold the right answer in a stated fraction of rows."""

import math
from dataclasses import dataclass, field

import numpy as np

from stoker.recipes.decide.evaluation.metrics import Answers, Bools, Floats

_MOST_KEPT = 20_000
# A row equal to the one that set the threshold has to reach it, whatever batch rounds its probabilities.
_ROUNDING = 1e-4


def reach_needed(probabilities: Floats, picked: Bools, answers: Answers, multi_label: bool) -> Floats:
    """[row]: the highest threshold at which its set holds the answer. A set always has what was picked."""
    p = np.where(picked, 1.0, probabilities)
    if multi_label:
        return np.where(answers.soft_labels >= 0.5, p, 1.0).min(axis=1)
    return (p * answers.acceptable).max(axis=1)


def covers(sets: Bools, answers: Answers, multi_label: bool) -> Bools:
    """[row]: whether its set has a right answer; with several answers, all of them."""
    return reach_needed(np.zeros(sets.shape), sets, answers, multi_label) == 1


@dataclass(frozen=True)
class Misses:
    """The validation rows whose answer the model did not pick."""

    rows: int = 0
    """All the rows, missed or not."""
    probabilities: list[float] = field(default_factory=list)
    """Those of the missed answers, rising. One that is not on offer has 0."""

    @classmethod
    def of(cls, reach: Floats) -> "Misses":
        kept = np.random.default_rng(0).permutation(reach)[:_MOST_KEPT]
        return cls(len(kept), np.sort(kept[kept < 1]).tolist())

    def threshold(self, coverage: float) -> float:
        """The choices with this probability or more join the set. It is 0 if the rows can show no more.

        A new row ranks below the kth lowest of n exchangeable rows with a probability of k / (n + 1).
        """
        rank = math.floor((self.rows + 1) * (1 - coverage) + 1e-9)
        if rank > len(self.probabilities):
            return 1.0
        return self.probabilities[rank - 1] * (1 - _ROUNDING) if rank else 0.0


def rows_needed_to_cover(coverage: float) -> int:
    return math.ceil(coverage / (1 - coverage) - 1e-9)
