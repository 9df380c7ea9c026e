"""Running a model over the rows before some origins, to correct their quantiles by its breaches there."""

from dataclasses import dataclass

import numpy as np

from stoker.recipes.forecast.data import conformal
from stoker.recipes.forecast.data.conformal import LEVELS, MEMORY
from stoker.recipes.forecast.data.features import Floats
from stoker.recipes.forecast.data.prepare import History, Rows
from stoker.recipes.forecast.model import portfolios
from stoker.recipes.forecast.model.forecasts import Forecasts, forecasts_at
from stoker.recipes.forecast.model.network import Forecaster
from stoker.recipes.forecast.model.risk import Risk

_WINDOWS_A_PASS = 1 << 15


@dataclass(frozen=True)
class Record:
    """A model's forecasts of the next return at every row, from MEMORY before some origins to the last."""

    history: History
    origins: Rows
    rows: Rows
    forecasts: Forecasts
    """Of one step, at `rows`."""

    @classmethod
    def of(cls, model: Forecaster, history: History, origins: Rows) -> "Record":
        rows = np.arange(max(origins[0] - MEMORY, 0), origins[-1] + 1)
        size = max(1, _WINDOWS_A_PASS // len(history.panel.assets))
        parts = [
            forecasts_at(model, history, own, steps=1) for own in np.split(rows, range(size, len(rows), size))
        ]
        return cls(history, origins, rows, Forecasts.joined(parts))

    def of_assets(self) -> Floats:
        """[origin, asset, level] stretches."""
        parts = np.array_split(np.arange(len(self.rows)), -(-self.forecasts.ready.size // _WINDOWS_A_PASS))
        quantiles = np.concatenate([self.forecasts.marginals[rows, :, 0].quantiles(LEVELS) for rows in parts])
        followed = self.history.all_targets(self.rows, steps=1)[..., 0]
        return conformal.stretches(quantiles, followed, self.origins - self.rows[0])

    def of_portfolio(self, weights: Floats | None, money: bool = False) -> tuple[Risk, Floats]:
        """The [origin] figures of its next return before calibration, and their [origin, level] stretches."""
        held, followed = self.history.portfolio(self.rows, weights, money)
        risk, indices = portfolios.next_returns(self.forecasts, held, money), self.origins - self.rows[0]
        return risk[indices], conformal.stretches(risk.quantiles[:, None], followed[:, None], indices)[:, 0]
