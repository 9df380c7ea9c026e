"""EWMA-t and GJR-GARCH-t. Their parameters are fitted once, on recent rows; their variances keep updating."""

import warnings

import numpy as np
import torch
from arch import arch_model
from scipy.optimize import minimize_scalar

from stoker.recipes.forecast.data.features import Floats, before, smooth
from stoker.recipes.forecast.data.prepare import History, Rows
from stoker.recipes.forecast.model.copula import Copula
from stoker.recipes.forecast.model.forecasts import Forecasts
from stoker.recipes.forecast.model.student_t import LEAST_NU, StudentT

EWMA, GJR = "EWMA-t", "GJR-GARCH-t"
RECENT_ROWS = 13 * 252
_DECAY = 0.94
_MIN_ROWS_FOR_GARCH = 100


def outlooks(history: History, origins: Rows) -> dict[str, Forecasts]:
    """Both get a Gaussian copula with the running correlation, for a fair comparison of joint paths."""
    ewma = _ewma(history, origins)
    copula = Copula.of_components(torch.from_numpy(history.components[origins]), history.horizon)
    times, ready = history.panel.times[origins].astype(np.int64), history.ready[origins]
    found = {EWMA: ewma, GJR: _gjr(history, origins, ewma)}
    return {name: Forecasts(times, ready, marginals, copula) for name, marginals in found.items()}


def _scale(variance: Floats, nu: float) -> Floats:
    return np.sqrt(variance * (nu - 2) / nu)


def _ewma(history: History, origins: Rows) -> StudentT:
    returns = history.panel.returns
    variance = np.fmax(smooth(returns**2, np.log(0.5) / np.log(_DECAY)), (history.unit / 20) ** 2)
    recent = slice(max(origins[0] + 1 - RECENT_ROWS, 0), origins[0] + 1)
    standardised = (returns / np.sqrt(before(variance)))[recent][history.ready[recent]]
    standardised = standardised[~np.isnan(standardised)]

    def nll(nu: float) -> float:
        return float(StudentT(np.zeros(1), _scale(np.ones(1), nu), np.full(1, nu)).nll(standardised).sum())

    nu = minimize_scalar(nll, bounds=(2.5, 50), options={"xatol": 0.01}).x
    scale = np.repeat(_scale(variance[origins], nu)[..., None], history.horizon, axis=-1)
    return StudentT(np.zeros_like(scale), scale, np.full_like(scale, nu))


def _gjr(history: History, origins: Rows, fallback: StudentT) -> StudentT:
    """An asset with too short a history, or whose fit fails, keeps its EWMA."""
    found = StudentT(fallback.mu.copy(), fallback.scale.copy(), fallback.nu.copy())
    for asset, returns in enumerate(history.panel.returns.T):
        rows = np.flatnonzero(~np.isnan(returns))
        rows = rows[max(np.searchsorted(rows, origins[0], "right") - RECENT_ROWS, 0) :]
        latest = np.searchsorted(rows, origins, "right") - 1
        if latest[0] + 1 < _MIN_ROWS_FOR_GARCH or not (unit := returns[rows[: latest[0] + 1]].std()):
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the result is checked below
            garch = arch_model(returns[rows] / unit, p=1, o=1, q=1, dist="t", rescale=False)
            fitted = garch.fit(last_obs=int(latest[0]) + 1, disp="off", show_warning=False)
            variance = fitted.forecast(horizon=history.horizon, start=int(latest[0])).variance.to_numpy()
        if fitted.convergence_flag == 0 and np.isfinite(variance).all() and variance.min() > 0:
            found.nu[:, asset] = nu = max(fitted.params["nu"], LEAST_NU)
            found.mu[:, asset] = unit * fitted.params["mu"]
            found.scale[:, asset] = unit * _scale(variance[latest - latest[0]], nu)
    return found
