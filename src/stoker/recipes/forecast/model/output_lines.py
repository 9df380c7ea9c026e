"""The output lines of `predict` for one origin. Value at risk and shortfall are positive for a loss."""

from collections.abc import Iterator

import numpy as np

from stoker.kit.outputs import Line
from stoker.recipes.forecast.config import Predicting
from stoker.recipes.forecast.data.features import Floats
from stoker.recipes.forecast.model.forecasts import Forecasts
from stoker.recipes.forecast.model.network import LEVELS, RISK_LEVELS
from stoker.recipes.forecast.model.risk import Risk

_KEYS = [str(level) for level in LEVELS]
_RISKS = len(RISK_LEVELS)


def _rounded(values: Floats) -> list[Floats]:
    """To seven significant digits, which is what the network computes with."""
    values = values.astype(float)
    power = 10 ** (6 - np.floor(np.log10(np.abs(values).clip(1e-30))))
    return (np.round(values * power) / power).tolist()


def _risks(risk: Risk) -> Iterator[Line]:
    """In the order of its arrays."""
    parts = (risk.quantiles, -risk.quantiles[..., :_RISKS], -risk.tail_means)
    for row in zip(*(_rounded(part.reshape(-1, part.shape[-1])) for part in parts), strict=True):
        named = zip(("quantiles", "var", "es"), row, strict=True)
        yield {name: dict(zip(_KEYS, values, strict=False)) for name, values in named}


def of_assets(forecasts: Forecasts, origin: int, assets: list[str], options: Predicting) -> Iterator[Line]:
    sampler = forecasts.sampler(origin, options.samples, options.seed)
    own, single, summed = sampler.marginals, Risk.exact(sampler.marginals), sampler.cumulative()
    if options.head == "quantile":
        assert forecasts.quantiles is not None
        # That head knows nothing beyond its last level, so the mean excess is the Student-t's.
        learnt = forecasts.quantiles[origin, forecasts.ready[origin]]
        single = Risk(learnt, single.tail_means + (learnt - single.quantiles)[..., :_RISKS])
    summed.quantiles[:, 0], summed.tail_means[:, 0] = single.quantiles[:, 0], single.tail_means[:, 0]
    parameters = _rounded(np.stack([own.mu, own.scale, own.nu], -1).reshape(-1, 3))
    steps, cumulative = _risks(single), _risks(summed)
    for (asset, step), (mu, scale, nu) in zip(np.ndindex(own.mu.shape), parameters, strict=True):
        line = {"asset": assets[asset], "step": step + 1, "mu": mu, "scale": scale, "nu": nu}
        yield line | next(steps) | {"cumulative": next(cumulative)}


def of_portfolio(forecasts: Forecasts, origin: int, weights: Floats, options: Predicting) -> Iterator[Line]:
    """`weights` has one weight for each asset that is `ready`."""
    sampler = forecasts.sampler(origin, options.samples, options.seed)
    steps, cumulative = map(_risks, sampler.portfolio(weights))
    for step, mean in enumerate(_rounded(weights @ sampler.marginals.mu), 1):
        line = {"asset": "portfolio", "step": step, "assets": int(np.count_nonzero(weights)), "mu": mean}
        yield line | next(steps) | {"cumulative": next(cumulative)}


def of_paths(forecasts: Forecasts, origin: int, assets: list[str], count: int, seed: int) -> Iterator[Line]:
    for number, path in enumerate(forecasts.paths(origin, count, seed).transpose(2, 0, 1), 1):
        for asset, returns in zip(assets, _rounded(path), strict=True):
            for step, value in enumerate(returns, 1):
                yield {"path": number, "asset": asset, "step": step, "return": value}
