"""A model's scores, as a recipe gives them for summary.json, the report and `stoker evaluate`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stoker.report.pictures import Pictures
from stoker.runs.scored import ScoredRow

Metrics = Mapping[str, float | None]
Interval = tuple[float, float]
"""The bounds of a 95% confidence interval."""


def relation(low: float, high: float) -> str:
    """How a model compares with a baseline, from the interval of its gain."""
    return "beats" if low > 0 else "loses to" if high < 0 else "cannot be told apart from"


@dataclass(frozen=True)
class Verdict:
    """The comparison of a model with a baseline on the same rows."""

    text: str
    gain: float | None = None
    interval: Interval | None = None

    @classmethod
    def of_gain(cls, gain: float, interval: Interval, baseline: str, unit: str, scale: int = 1) -> "Verdict":
        """A positive `gain` favours the model. The text shows the numbers times `scale`."""
        by, low, high = (f"{scale * value:+.{3 if scale == 1 else 1}f}" for value in (gain, *interval))
        word = relation(float(low), float(high))  # as rounded, so that a gain too small to show is none
        return cls(
            f"The model {word} {baseline}: {by} {unit} (95% interval {low} to {high}).", gain, interval
        )


@dataclass(frozen=True)
class ScoredOn:
    split: str
    """Either "val", "test", or the name of a file."""
    rows: int
    unit: str = "rows"
    details: Mapping[str, Any] = field(default_factory=dict)
    """Further JSON keys of the recipe's own."""


@dataclass(frozen=True)
class Summary:
    metrics: Metrics
    scored_on: ScoredOn | None = None
    """None if each of the `tasks` has its own."""
    baselines: Mapping[str, Metrics] = field(default_factory=dict)
    verdict: Verdict | None = None
    intervals: Mapping[str, Interval] = field(default_factory=dict)
    """By metric."""
    variants: Mapping[str, Metrics] = field(default_factory=dict)
    """The same model under other settings, such as before calibration."""
    tables: Mapping[str, Mapping[str, Metrics]] = field(default_factory=dict)
    """By title, then by row."""
    remarks: Sequence[str] = ()
    pictures: Pictures = field(default_factory=Pictures)
    tasks: Mapping[str, "Summary"] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)
    """Further JSON keys of the recipe's own."""
    rows: Callable[[], Iterable[ScoredRow]] | None = None
    """Gives each row that was scored, for `evaluate --out` and for comparing runs."""

    def as_json(self) -> dict[str, Any]:
        """All but the pictures and the rows, which may show the user's data and have files of their own."""
        on, verdict = self.scored_on, self.verdict
        optional = {
            "scored_on": on and {"split": on.split, "rows": on.rows, "unit": on.unit, **on.details},
            "verdict": verdict and verdict.text,
            "gain": verdict and verdict.gain,
            "gain_interval": verdict and verdict.interval,
            "tasks": {name: task.as_json() for name, task in self.tasks.items()} or None,
        }
        always = ("metrics", "baselines", "intervals", "variants", "tables", "remarks")
        return {
            **{name: getattr(self, name) for name in always},
            **{name: value for name, value in optional.items() if value is not None},
            **self.details,
        }
