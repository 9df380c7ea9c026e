"""A `forecast` model behind `stoker serve`. The inputs of a request are the rows of one table of prices."""

import itertools
from dataclasses import dataclass
from typing import Any, Literal

from stoker.engine.settings import require_within
from stoker.errors import InputError
from stoker.kit.outputs import Line
from stoker.kit.spec import Service
from stoker.recipes.forecast.config import Head, Predicting, Prices
from stoker.recipes.forecast.predict import Predictor, as_flag

_MOST_ROWS = 100_000
_MOST_CELLS = 2_000_000
_MOST_LINES = 20_000
_MOST_PATHS = 20_000


@dataclass(frozen=True)
class Options(Prices):
    new_format: bool = False
    """Read the rows without the flags of training, such as column and returns."""
    since: str | None = None
    """Forecast from every row from this date on. By default only from the last row."""
    until: str | None = None
    """Read no row after this date."""
    head: Head = "student-t"
    """Which head gives the quantiles and the value at risk of single steps."""
    quantiles: tuple[float, ...] = ()
    """The levels. Those below 0.5 also get a value at risk and a shortfall."""
    uncalibrated: bool = False
    """Give the model's own figures, without the correction from its past breaches."""
    weights: dict[str, float] | Literal["equal", "available"] | None = None
    """Forecast a portfolio instead of its assets."""
    holdings: dict[str, float] | None = None
    """Forecast the profit or loss of these amounts of money."""
    paths: int | None = None
    """Give this many joint sample paths instead of the distributions."""
    samples: int | None = None
    """A fixed number of paths for cumulative and portfolio figures."""
    seed: int = 0
    """The seed of the sampled paths."""

    def __post_init__(self) -> None:
        for name in ("paths", "samples"):
            require_within(name, getattr(self, name) or 0, 0, _MOST_PATHS)


def service(predictor: Predictor) -> Service:
    def predict(rows: list[Any], **options: Any) -> list[Line]:
        if len(rows) * len({name for row in rows if isinstance(row, dict) for name in row}) > _MOST_CELLS:
            raise InputError(f"These rows make a table of over {_MOST_CELLS:,} cells. Send fewer columns.")
        options |= {name: as_flag(name, options.get(name)) for name in ("weights", "holdings")}
        asked = Predicting(**options)
        # Lazily, as a few more paths or origins multiply the lines. A list is never taken for a path.
        lines = list(itertools.islice(predictor._lines(rows, asked, lambda note: None), _MOST_LINES + 1))
        if len(lines) > _MOST_LINES:
            raise InputError(f"That is over {_MOST_LINES:,} lines. Ask for fewer paths, assets or origins.")
        return lines

    return Service(predict, dict[str, str | float | None] | float, Options, max_rows=_MOST_ROWS)
