"""What a stand-in answered by itself, and how often spot checks found the upstream to disagree."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from stoker.kit.jev import Probabilities

# A task that keeps to its bound raises a false alarm less than once in this many spot checks, on average.
_CHECKS_TO_A_FALSE_ALARM = 100_000


@dataclass
class TaskRecord:
    max_error: float
    asked: int = 0
    local: int = 0
    checked: int = 0
    disagreed: int = 0
    suspended: bool = False
    """Whether its questions are all forwarded, as the spot checks have refuted its bound."""
    _evidence: float = 0.0

    def check(self, ours: Probabilities, theirs: Probabilities) -> None:
        """Page's CUSUM test of the bound against twice the bound, which forgets a good past."""
        differs = theirs[max(ours, key=ours.__getitem__)] < max(theirs.values())
        self.checked, self.disagreed = self.checked + 1, self.disagreed + differs
        good, bad = self.max_error, min(2 * self.max_error, (1 + self.max_error) / 2)
        log_ratio = math.log(bad / good if differs else (1 - bad) / (1 - good))
        self._evidence = max(0.0, self._evidence + log_ratio)
        self.suspended |= self._evidence > math.log(_CHECKS_TO_A_FALSE_ALARM)

    def as_json(self) -> dict[str, Any]:
        coverage = share(self.local, self.asked)
        counts = {"asked": self.asked, "answered_locally": self.local, "coverage": coverage}
        return counts | disagreement([self]) | {"suspended": self.suspended}


def share(count: int, total: int) -> float | None:
    return count / total if total else None


def disagreement(records: Iterable[TaskRecord]) -> dict[str, Any]:
    """With an exact 95% confidence interval."""
    counts = [(record.checked, record.disagreed) for record in records]
    checked, disagreed = sum(own for own, _ in counts), sum(own for _, own in counts)
    interval = None
    if checked:
        from scipy.stats import binomtest

        interval = [float(end) for end in binomtest(disagreed, checked).proportion_ci()]
    rate = share(disagreed, checked)
    return {"spot_checks": checked, "disagreed": disagreed, "disagreement": rate, "interval": interval}
