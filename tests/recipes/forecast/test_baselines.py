import numpy as np
import pytest
from arch import arch_model
from scipy import stats

from stoker.recipes.forecast.config import Format, Setup
from stoker.recipes.forecast.data.conformal import LEVELS
from stoker.recipes.forecast.data.panel import Panel
from stoker.recipes.forecast.data.prepare import History
from stoker.recipes.forecast.evaluation import baselines, portfolio_baselines
from stoker.recipes.forecast.evaluation.portfolio_baselines import Dcc
from stoker.recipes.forecast.model.student_t import SkewedT

ORIGINS, WEIGHTS = np.arange(599, 690), np.tile([0.7, -0.4], (91, 1))


def history_of(returns):
    panel = Panel("a", np.arange(700), ["A", "B"], returns, *np.ones((2, 700, 2), bool))
    return History(panel, Setup(3, 16, 1, "gaussian", False, None, Format()))


def garch_of(returns, tails="t"):
    history = history_of(returns)
    return baselines.gjr(history, ORIGINS, baselines.ewma(history, ORIGINS), tails)


@pytest.fixture(scope="module")
def returns():
    found, variance = stats.multivariate_t(shape=[[1, 0.6], [0.6, 1]], df=8, seed=0).rvs(700), np.ones(2)
    for row in found:
        row *= variance**0.5
        variance = 0.05 + 0.85 * variance + 0.15 * np.minimum(row, 0) ** 2
    return found


@pytest.mark.parametrize("tails", ["t", "skewt"])
def test_the_garch_baselines_are_archs(returns, tails):
    ours, theirs = (
        garch_of(returns, tails),
        arch_model(returns[:, 0], o=1, dist=tails).fit(last_obs=600, disp="off"),
    )
    variances = theirs.forecast(horizon=3, start=599).variance[:91].to_numpy()
    standard = theirs.model.distribution.ppf(np.array(LEVELS), theirs.params[5:].to_numpy())
    expected = theirs.params["mu"] + variances[..., None] ** 0.5 * standard
    np.testing.assert_allclose(ours.marginals[:, 0].quantiles(LEVELS), expected, 0.01, 2e-3)
    np.testing.assert_allclose(ours.fitted[:, 0], theirs.std_resid[:600], 0.01, 2e-3)


def test_the_ewma_is_the_usual_one(returns):
    expected = np.average(returns[:600, 0] ** 2, weights=0.94 ** np.arange(600)[::-1])
    assert baselines.ewma(history_of(returns), ORIGINS).deviations[0, 0, 2] ** 2 == pytest.approx(expected)


def test_historical_simulation_takes_the_quantiles_of_the_fits_residuals(returns):
    garch = garch_of(returns)
    np.testing.assert_allclose(
        garch.historical().quantiles.T, np.quantile(garch.fitted, LEVELS, 0, method="hazen")
    )
    scenarios = (garch.marginals.mu[50, :, 0] + garch.deviations[50, :, 0] * garch.fitted) @ WEIGHTS[0]
    risk = portfolio_baselines.historical(garch, WEIGHTS)[50]
    np.testing.assert_allclose(risk.quantiles, np.quantile(scenarios, LEVELS, method="hazen"))
    assert risk.tail_means[2] == pytest.approx(np.sort(scenarios)[:30].mean())
    prices = np.exp((garch.marginals.mu[50, :, 0] + garch.deviations[50, :, 0] * garch.fitted) / 100)
    np.testing.assert_allclose(
        portfolio_baselines.historical(garch, WEIGHTS, money=True)[50].quantiles,
        np.quantile((prices - 1) @ [70, -40], LEVELS, method="hazen"),
    )


def test_dcc_follows_engles_recursion_and_recovers_its_parameters():
    chance, mean = np.random.default_rng(0), np.array([[1, 0.5], [0.5, 1]])

    def correlations(rows, mean):
        """Before each row, which may be filled in meanwhile."""
        held = mean
        for row in rows:
            yield held / np.sqrt(np.outer(held.diagonal(), held.diagonal()))
            held = 0.05 * mean + 0.05 * np.outer(row, row) + 0.9 * held

    rows = np.zeros((4000, 2))
    for row, correlation in zip(rows, correlations(rows, mean), strict=True):
        row[:] = np.linalg.cholesky(correlation) @ chance.normal(size=2) * (5 / chance.chisquare(7)) ** 0.5
    marginals = SkewedT.symmetric(*np.full((3, 1, 2, 1), np.array([0.1, 2.0, 4.0])[:, None, None, None]))
    garch = baselines.Filtered(marginals[[0, 0]], rows, np.array([3899, 3950]))
    fitted = Dcc.fit(garch)
    assert (fitted.a, fitted.b, fitted.nu) == (
        pytest.approx(0.05, 0.3),
        pytest.approx(0.9, 0.04),
        pytest.approx(7, 0.2),
    )
    correlation = [*correlations(rows, rows[:3900].T @ rows[:3900] / 3900)][3951]
    expected = stats.t(7, 0.03, (8 * WEIGHTS[0] @ correlation @ WEIGHTS[0] * 5 / 7) ** 0.5).ppf(LEVELS)
    np.testing.assert_allclose(
        Dcc(garch, 0.05, 0.9, 7).next_returns(WEIGHTS[:2]).quantiles[1], expected, 2e-3
    )


def test_later_rows_change_no_earlier_forecast_of_a_baseline(returns):
    def figures(returns):
        garch = garch_of(returns)
        risks = (Dcc.fit(garch).next_returns(WEIGHTS), portfolio_baselines.historical(garch, WEIGHTS))
        of_assets = [
            own.marginals.quantiles(LEVELS).reshape(91, -1) for own in (garch, garch_of(returns, "skewt"))
        ]
        return np.hstack([*of_assets, *(risk.quantiles for risk in risks)])

    usual, changed = figures(returns), figures(returns * np.where(np.arange(700) > 620, 30, 1)[:, None])
    np.testing.assert_allclose(changed[:22], usual[:22], rtol=1e-9)
    assert (changed[22, ::11] != usual[22, ::11]).any()
