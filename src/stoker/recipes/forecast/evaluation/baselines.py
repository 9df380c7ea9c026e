"""The baselines of single assets. They are fitted on recent rows, and their variances keep updating."""

import warnings
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from arch import arch_model
from scipy.optimize import minimize_scalar
from scipy.signal import lfilter

from stoker.recipes.forecast.data.features import Floats, before, smooth
from stoker.recipes.forecast.data.prepare import History, Rows
from stoker.recipes.forecast.model.copula import Copula
from stoker.recipes.forecast.model.forecasts import Forecasts
from stoker.recipes.forecast.model.risk import Risk
from stoker.recipes.forecast.model.student_t import LEAST_NU, SkewedT

EWMA, GJR, SKEWED_GJR, FHS, DCC = "EWMA-t", "GJR-GARCH-t", "GJR-GARCH-skew-t", "FHS", "DCC-t"
RECENT_ROWS = 13 * 252
LEAST_ROWS = 100
"""For a GARCH fit, and for the residuals of a historical simulation."""
_DECAY = 0.94


@dataclass(frozen=True)
class Filtered:
    """A volatility model that was fitted on the rows up to the first of some origins."""

    marginals: SkewedT
    """[origin, asset, step]"""
    residuals: Floats
    """[row, asset]: the standardised returns, from the first row of the fit to the last origin."""
    latest: Rows
    """[origin]: its row in `residuals`."""

    @property
    def deviations(self) -> Floats:
        return self.marginals.scale / _scale(1.0, self.marginals.nu)

    @property
    def fitted(self) -> Floats:
        return self.residuals[: self.latest[0] + 1]

    def of_assets(self, columns: Rows) -> "Filtered":
        return Filtered(self.marginals[:, columns], self.residuals[:, columns], self.latest)

    def forecasts(self, history: History, origins: Rows) -> Forecasts:
        """With a Gaussian copula of the running correlation."""
        copula = Copula.of_components(torch.from_numpy(history.components[origins]), history.horizon)
        return Forecasts(
            history.panel.times[origins].astype(np.int64), history.ready[origins], self.marginals, copula
        )

    def historical(self) -> Risk:
        """[asset]: of the fit's residuals, for filtered historical simulation. With too few, of its t."""
        nu = self.marginals.nu[0, :, 0]
        found = Risk.exact(SkewedT.symmetric(0 * nu, _scale(1.0, nu), nu))
        for asset, residuals in enumerate(self.fitted.T):
            if len(own := residuals[~np.isnan(residuals)]) >= LEAST_ROWS:
                found[asset] = Risk.of_sample(own[None], np.full(len(own), 1 / len(own)))[0]
        return found


def _scale(variance: Floats | float, nu: Floats | float) -> Floats:
    return np.sqrt(variance * (nu - 2) / nu)


def _rows(origins: Rows) -> slice:
    return slice(max(origins[0] + 1 - RECENT_ROWS, 0), origins[-1] + 1)


def ewma(history: History, origins: Rows) -> Filtered:
    returns, rows = history.panel.returns, _rows(origins)
    variance = np.fmax(smooth(returns**2, np.log(0.5) / np.log(_DECAY)), (history.unit / 20) ** 2)
    residuals = np.where(history.ready, returns / np.sqrt(before(variance)), np.nan)[rows]
    fitted = residuals[: origins[0] + 1 - rows.start]
    fitted = fitted[~np.isnan(fitted)]

    def nll(nu: float) -> float:
        return float(SkewedT.symmetric(np.zeros(1), _scale(np.ones(1), nu), np.full(1, nu)).nll(fitted).sum())

    nu = minimize_scalar(nll, bounds=(2.5, 50), options={"xatol": 0.01}).x
    scale = np.repeat(_scale(variance[origins], nu)[..., None], history.horizon, axis=-1)
    return Filtered(
        SkewedT.symmetric(0 * scale, scale, np.full_like(scale, nu)), residuals, origins - rows.start
    )


def gjr(history: History, origins: Rows, fallback: Filtered, tails: Literal["t", "skewt"] = "t") -> Filtered:
    """GJR-GARCH(1,1). An asset with too short a history, or whose fit fails, keeps its fallback."""
    marginals, residuals = (
        SkewedT(*map(np.copy, vars(fallback.marginals).values())),
        fallback.residuals.copy(),
    )
    for asset, returns in enumerate(history.panel.returns[_rows(origins)].T):
        rows = np.flatnonzero(~np.isnan(returns))
        counts = np.searchsorted(rows, fallback.latest, "right")  # of the returns up to each origin
        if counts[0] < LEAST_ROWS or not (unit := returns[rows[: counts[0]]].std()):
            continue
        with warnings.catch_warnings(action="ignore"):  # the result is checked below
            garch = arch_model(returns[rows[: counts[0]]] / unit, p=1, o=1, q=1, dist=tails, rescale=False)
            fitted = garch.fit(disp="off", show_warning=False)
        # The filter runs here, as arch's own bounds each variance by those of later rows too.
        mu, omega, alpha, gamma, beta, nu, skew = [*fitted.params, 0.0][:7]
        shocks, first = returns[rows] / unit - mu, fitted.conditional_volatility[0] ** 2
        news = omega + (alpha + gamma * (shocks < 0)) * shocks**2
        variances = lfilter([1.0], [1.0, -beta], np.append(first, news))
        ahead = [variances[counts]]
        for _ in range(history.horizon - 1):
            ahead.append(omega + (alpha + gamma / 2 + beta) * ahead[-1])
        if fitted.convergence_flag == 0 and min(omega, alpha + 1e-9, alpha + gamma + 1e-6) > 0:
            marginals.mu[:, asset], marginals.skew[:, asset] = unit * mu, np.clip(skew, -0.99, 0.99)
            marginals.nu[:, asset] = nu = max(nu, LEAST_NU)
            marginals.scale[:, asset] = unit * _scale(np.stack(ahead, -1).clip(omega), nu)
            residuals[rows, asset] = shocks / np.sqrt(variances[:-1].clip(omega))
    return Filtered(marginals, residuals, fallback.latest)
