"""The baselines of a portfolio's next return, on the assets' GARCH: DCC, and filtered historical simulation.

Both need only the past residuals' weighted sums, so no matrix of assets by assets arises.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.signal import lfilter

from stoker.recipes.forecast.data.features import Floats
from stoker.recipes.forecast.evaluation.baselines import Filtered
from stoker.recipes.forecast.model.risk import Risk
from stoker.recipes.forecast.model.student_t import SkewedT

_MOST_PAIRS = 50
_RIDGE = 1e-3  # on the long-run covariance's diagonal, for an asset that had no return in the fit


def historical(garch: Filtered, weights: Floats, money: bool = False) -> Risk:
    """[origin], for [origin, asset] weights: the fit's rows of residuals, at the origin's volatilities."""
    rows = garch.fitted[~np.isnan(garch.fitted).all(axis=1)]
    # A missing residual counts as 0, so its asset's other ones are scaled up to keep their variance.
    rows = np.nan_to_num(rows) / np.sqrt((~np.isnan(rows)).mean(axis=0).clip(1e-9))
    means, deviations = garch.marginals.mu[..., 0], garch.deviations[..., 0]
    if money:
        origins = zip(means, deviations, weights, strict=True)
        sums = np.array([100 * np.expm1((mean + size * rows) / 100) @ held for mean, size, held in origins])
    else:
        sums = (weights * means).sum(axis=1, keepdims=True) + (weights * deviations) @ rows.T
    return Risk.of_sample(sums, np.full(len(rows), 1 / len(rows)))


@dataclass(frozen=True)
class Dcc:
    """Engle's dynamic conditional correlation with a multivariate t: Q = (1 - a - b) mean + a e e' + b Q."""

    garch: Filtered
    a: float
    b: float
    nu: float

    @classmethod
    def fit(cls, garch: Filtered) -> "Dcc":
        """By the composite likelihood of neighbouring assets (Pakel, Shephard, Sheppard and Engle 2021)."""
        rows = garch.fitted[:, ~np.isnan(garch.fitted).all(axis=0)][:, : _MOST_PAIRS + 1]
        if rows.shape[1] < 2:  # one asset has no correlation, and keeps its own tails
            return cls(garch, 0.0, 0.0, float(garch.marginals.nu[0].mean()))
        known, rows = ~np.isnan(rows[:, 1:] + rows[:, :-1]), np.nan_to_num(rows)
        products = np.stack(
            [rows[:, 1:] ** 2 + _RIDGE, rows[:, :-1] ** 2 + _RIDGE, rows[:, 1:] * rows[:, :-1]]
        )
        mean = products.mean(axis=1, keepdims=True)

        def nll(values: Floats) -> float:
            a, b, nu = _parameters(values)
            one, other, both = mean + lfilter([0.0, a], [1.0, -b], products - mean, axis=1)
            correlations = both / np.sqrt(one * other)
            rest = 1 - correlations**2
            squares = (products[0] + products[1] - 2 * correlations * products[2]) / rest
            terms = np.log(rest) / 2 + (nu + 2) / 2 * np.log1p(squares / (nu - 2)) - np.log(nu / (nu - 2))
            return float(terms[known].sum() / max(known.sum(), 1))

        bounds = [(-9, -1), (-7, -0.7), (0.02, 0.4)]
        return cls(garch, *_parameters(minimize(nll, [-4, -4, 0.16], bounds=bounds, tol=1e-7).x))

    def next_returns(self, weights: Floats) -> Risk:
        """[origin], for [origin, asset] weights."""
        a, b, garch = self.a, self.b, self.garch
        rows, fitted = np.nan_to_num(garch.residuals), len(garch.fitted)
        ages = garch.latest[:, None] - np.arange(len(rows))
        shares = a * b ** ages.clip(0) * (ages >= 0)  # [origin, row]: of each row's e e' in Q
        lasting = 1 - shares.sum(axis=1, keepdims=True)
        shares[:, :fitted] += lasting / fitted
        exposures = weights * garch.deviations[..., 0] / np.sqrt(shares @ rows**2 + _RIDGE)
        variance = (shares * (exposures @ rows.T) ** 2).sum(axis=1) + _RIDGE * (exposures**2).sum(axis=1)
        mean, nu = (weights * garch.marginals.mu[..., 0]).sum(axis=1), np.full(len(weights), self.nu)
        return Risk.exact(SkewedT.symmetric(mean, np.sqrt(variance * (nu - 2) / nu).clip(1e-30), nu))


def _parameters(values: Floats) -> tuple[float, float, float]:
    """From the logarithms of a and of 1 - a - b, and 1 / nu."""
    a, rest = np.exp(values[:2])
    return float(a), float(1 - a - rest), float(1 / values[2])
