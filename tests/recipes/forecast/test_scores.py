import numpy as np
import pytest
import scoringrules
import statsmodels.api as sm
import torch
from arch import arch_model
from scipy import stats

from stoker.recipes.forecast import baselines, metrics, student
from stoker.recipes.forecast.copula import CopulaHead, running_components
from stoker.recipes.forecast.data import History
from stoker.recipes.forecast.model import LEVELS, WINDOW, Marginals
from stoker.recipes.forecast.outlook import sampled_risk
from stoker.recipes.forecast.panel import Panel

VALUES, MU, SCALE, NU = np.array(
    [[-30, -1, 0.1, 2, 9], [0, 1, 0.1, 0, -1], [1, 2, 0.5, 1, 3], [2.1, 3, 5, 30, 900]]
)
OURS, THEIRS = student.StudentT(MU, SCALE, NU), stats.t(NU, MU, SCALE)


def test_the_student_t_agrees_with_scipy_and_scoringrules():
    np.testing.assert_allclose(OURS.nll(VALUES), -THEIRS.logpdf(VALUES))
    np.testing.assert_allclose(OURS.normal_scores(VALUES), stats.norm.ppf(THEIRS.cdf(VALUES)), atol=1e-9)
    np.testing.assert_allclose(
        OURS.crps(VALUES)[:4], scoringrules.crps_t(*(a[:4] for a in (VALUES, NU, MU, SCALE)))
    )
    np.testing.assert_allclose(OURS.quantiles(LEVELS).T, THEIRS.ppf(np.array(LEVELS)[:, None]), 1e-4, 1e-6)
    for at, found in enumerate(OURS.tail_means((0.025,))[:, 0]):
        one = stats.t(NU[at], MU[at], SCALE[at])
        assert found == pytest.approx(one.expect(ub=one.ppf(0.025), conditional=True), rel=1e-3)


@pytest.mark.parametrize("count", [9, 901])
def test_the_table_of_quantiles_agrees_with_scipy_both_ways(count):
    scores, nu = torch.linspace(-6, 6, count).double().expand(5, -1), torch.tensor(NU)
    values = student.from_normal(scores, nu)
    np.testing.assert_allclose(values, stats.t.ppf(stats.norm.cdf(scores), NU[:, None]), 2e-4, 1e-6)
    np.testing.assert_allclose(student.to_normal(values, nu), scores, atol=1e-4)


def test_pinball_and_energy_agree_with_scoringrules():
    quantiles = OURS.quantiles(LEVELS)
    expected = scoringrules.quantile_score(VALUES[:, None], quantiles, np.array(LEVELS)).mean(-1)
    np.testing.assert_allclose(metrics.pinball(VALUES, quantiles, LEVELS), expected)
    draws = np.random.default_rng(0).normal(size=(5, 1000))
    assert metrics.energy_score(MU, draws) == pytest.approx(scoringrules.es_ensemble(MU, draws.T), rel=0.03)


def test_the_tests_agree_with_statsmodels_and_scipy():
    gains = np.convolve(np.random.default_rng(0).normal(size=500), np.ones(5))
    fitted = sm.OLS(gains, np.ones_like(gains)).fit(cov_type="HAC", cov_kwds={"maxlags": 10})
    assert metrics.diebold_mariano(gains, 5) == pytest.approx((fitted.params[0], fitted.bse[0]))
    breaches = gains > 4
    counts = [breaches.sum(), (~breaches).sum()]
    expected = stats.power_divergence(counts, len(gains) * np.array([0.05, 0.95]), lambda_=0).pvalue
    assert metrics.kupiec(breaches, 0.05) == pytest.approx(expected)
    table = stats.contingency.crosstab(breaches[:-1], breaches[1:]).count
    expected = stats.chi2_contingency(table, correction=False, lambda_=0).pvalue
    assert np.log(metrics.christoffersen(breaches)) == pytest.approx(np.log(expected))


def test_sampled_risk_agrees_with_the_closed_form():
    own = OURS[2:]
    draws = stats.t.rvs(own.nu[:, None], own.mu[:, None], own.scale[:, None], (3, 200_000), random_state=0)
    quantiles, tail_means = sampled_risk(draws, own.mu, LEVELS[:3])
    np.testing.assert_allclose(quantiles, own.quantiles(LEVELS[:3]), rtol=0.02)
    np.testing.assert_allclose(tail_means, own.tail_means(LEVELS[:3]), rtol=0.02)


def scrambled(module, size):
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data.normal_(0, size)
    return module.requires_grad_(False).eval()


@pytest.mark.parametrize("student_t", [False, True])
def test_the_copulas_density_and_draws_agree_with_scipy(student_t):
    head = scrambled(CopulaHead(6, 3, student_t), 0.3)
    copula = head(torch.randn(1, 4, 6), 0.9 * torch.rand(1, 4, 4) - 0.45, torch.ones(1, 4, dtype=torch.bool))
    scores, known = torch.randn(1, 4, 3), torch.rand(1, 4, 3) > 0.3
    whole, kept = copula.correlation().reshape(12, 12).double().numpy(), known.flatten().numpy()
    np.testing.assert_allclose(whole.diagonal(), 1, rtol=1e-5)
    shape, margin = whole[kept][:, kept], stats.t(float(copula.nu)) if student_t else stats.norm()
    joint = (
        stats.multivariate_t(None, shape, float(copula.nu))
        if student_t
        else stats.multivariate_normal(None, shape)
    )
    values = margin.ppf(stats.norm.cdf(scores[known].numpy()))
    expected = joint.logpdf(values) - margin.logpdf(values).sum()
    assert float(copula.log_density(scores, known)) == pytest.approx(expected, abs=2e-3)
    draws = copula.draw(20_000, np.random.default_rng(0)).reshape(12, -1).numpy()
    assert stats.kstest(draws[5], "norm").pvalue > 0.01
    for other in range(1, 12):  # Kendall's tau gives the correlation of any elliptical copula
        tau = stats.kendalltau(draws[0], draws[other]).statistic
        assert np.sin(np.pi * tau / 2) == pytest.approx(whole[0, other], abs=0.03)


def test_the_running_components_are_those_of_the_weighted_covariance():
    chance = np.random.default_rng(0)
    scores = np.clip(chance.normal(size=(600, 3)) @ chance.normal(size=(3, 30)) / 2, -4, 4)
    weighted = scores * 0.5 ** (np.arange(600)[::-1, None] / 240)
    found = running_components(scores)[-1] * np.sqrt((weighted**2).sum(0) + 5)[:, None]
    np.testing.assert_allclose(found @ found.T, weighted.T @ weighted, atol=1)


def test_whatever_the_weights_quantiles_do_not_cross_and_the_scale_has_a_floor():
    model = scrambled(Marginals(4, 16, 1), 1.0)
    inputs = torch.zeros(64, WINDOW), 5 * torch.randn(64, 39), torch.randn(64, 4, 4)
    found = model(*inputs)
    assert (found.quantiles.diff(dim=-1) >= 0).all() and found.scale.min() >= 0.05 and found.nu.min() > 2


def test_the_baselines_are_archs_garch_and_the_usual_ewma():
    chance, returns, variance = np.random.default_rng(0), np.zeros(700), 1.0
    for row in range(700):
        returns[row] = variance**0.5 * chance.standard_t(8)
        variance = 0.05 + 0.85 * variance + 0.15 * min(returns[row], 0) ** 2
    panel = Panel("a", np.arange(700), ["A"], returns[:, None], np.ones((700, 1), bool))
    found = baselines.outlooks(History(panel, 3), np.arange(599, 690))
    ewma, gjr = ((o.marginals.scale**2 * o.marginals.nu / (o.marginals.nu - 2))[:, 0] for o in found.values())
    fitted = arch_model(returns, o=1, dist="t").fit(last_obs=600, disp="off")
    np.testing.assert_allclose(gjr, fitted.forecast(horizon=3, start=599).variance[:91], rtol=0.01)
    assert ewma[0, 2] == pytest.approx(np.average(returns[:600] ** 2, weights=0.94 ** np.arange(600)[::-1]))
