"""The output lines of `predict` for one origin. Value at risk and shortfall are positive for a loss."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stoker.kit.outputs import Line
from stoker.recipes.forecast.config import Predicting
from stoker.recipes.forecast.data import conformal
from stoker.recipes.forecast.data.conformal import LEVELS
from stoker.recipes.forecast.data.features import Floats
from stoker.recipes.forecast.model.forecasts import Forecasts
from stoker.recipes.forecast.model.risk import Risk, Sampler
from stoker.recipes.forecast.model.units import MONEY, RETURNS


def _rounded(values: Floats) -> list[Floats]:
    """To seven significant digits, which is what the network computes with."""
    values = values.astype(float)
    power = 10 ** (6 - np.floor(np.log10(np.abs(values).clip(1e-30))))
    return (np.round(values * power) / power).tolist()


@dataclass(frozen=True)
class Origin:
    """Its methods take the assets that are ready there, and their stretches. None leaves out calibration."""

    forecasts: Forecasts
    at: int
    options: Predicting
    skewed: bool
    """Whether the model is, so that its lines have that key."""

    def of_assets(self, assets: list[str], stretch: Floats | None) -> Iterator[Line]:
        sampler, stretch = self._sampler(), None if stretch is None else stretch[:, None]
        own, summed = sampler.marginals, sampler.cumulative().stretched(stretch)
        single = Risk.exact(own, sampler.levels)
        single = self._of_head(single) if self.options.head == "quantile" else single.stretched(stretch)
        summed[:, 0] = single[:, 0]
        parameters = _rounded(np.stack([own.mu, own.scale, own.nu, own.skew], -1).reshape(-1, 4))
        steps, cumulative = self._figures(single), self._figures(summed)
        for (asset, step), values in zip(np.ndindex(own.mu.shape), parameters, strict=True):
            named = dict(zip(["mu", "scale", "nu"] + ["skew"] * self.skewed, values, strict=False))
            yield {
                "asset": assets[asset],
                "step": step + 1,
                "unit": RETURNS,
                **named,
                **next(steps),
                "cumulative": next(cumulative),
            }

    def of_portfolio(self, weights: Floats, stretch: Floats | None) -> Iterator[Line]:
        sampler, money = self._sampler(), bool(self.options.holdings)
        # Calibration must not make holdings lose more than they are worth.
        floor = -100 * weights.sum() if money and weights.min() >= 0 else -np.inf
        steps, cumulative = (
            self._figures(risk.stretched(stretch).at_least(floor))
            for risk in sampler.portfolio(weights, money)
        )
        for step, mean in enumerate(_rounded(weights @ sampler.marginals.mu), 1):
            line = {"asset": "portfolio", "step": step, "unit": MONEY if money else RETURNS}
            line |= {"assets": int(np.count_nonzero(weights))} | ({} if money else {"mu": mean})
            yield line | next(steps) | {"cumulative": next(cumulative)}

    def of_paths(self, assets: list[str], stretch: Floats | None) -> Iterator[Line]:
        paths = self.forecasts.paths(self.at, self.options.paths or 1, self.options.seed, stretch)
        for number, path in enumerate(paths.transpose(2, 0, 1), 1):
            for asset, returns in zip(assets, _rounded(path), strict=True):
                for step, value in enumerate(returns, 1):
                    yield {"path": number, "asset": asset, "step": step, "unit": RETURNS, "return": value}

    def _sampler(self) -> Sampler:
        levels = tuple(sorted({*self.options.quantiles, *LEVELS}))  # so that each figure is calibrated alike
        return self.forecasts.sampler(self.at, levels, self.options.samples, self.options.seed)

    def _of_head(self, single: Risk) -> Risk:
        """That head knows only its own levels, so the other levels and the mean excess follow the t's."""
        assert self.forecasts.quantiles is not None
        index, middle = (self.at, self.forecasts.ready[self.at]), [LEVELS.index(0.5)]
        learnt, usual = self.forecasts.quantiles[index], self.forecasts.marginals[index].quantiles(LEVELS)
        with np.errstate(invalid="ignore"):
            ratios = (learnt - learnt[..., middle]) / (usual - usual[..., middle])
        found = conformal.stretched(single.quantiles, ratios, single.levels) + (learnt - usual)[..., middle]
        moved = (found - single.quantiles)[..., : single.tail_means.shape[-1]]
        return Risk(single.levels, found, single.tail_means + moved)

    def _figures(self, risk: Risk) -> Iterator[Line]:
        """In the order of its arrays."""
        given = sorted(set(self.options.quantiles))
        levels, risks = given or LEVELS, [level for level in given if level < 0.5] if given else LEVELS[:3]
        keys, places = [*map(str, levels)], [*map(risk.levels.index, levels)]
        quantiles = risk.quantiles[..., places]
        parts = (quantiles, -quantiles[..., : len(risks)], -risk.tail_means[..., places[: len(risks)]])
        count = quantiles[..., 0].size
        for row in zip(*(_rounded(part.reshape(count, part.shape[-1])) for part in parts), strict=True):
            named = zip(("quantiles", "var", "es"), row, strict=True)
            yield {name: dict(zip(keys, values, strict=False)) for name, values in named}
