from dataclasses import replace

import numpy as np
import pytest
import scoringrules
import statsmodels.api as sm
import torch
from arch.univariate import SkewStudent
from scipy import integrate, stats

from stoker.recipes.forecast.data.conformal import LEVELS
from stoker.recipes.forecast.evaluation import metrics
from stoker.recipes.forecast.evaluation.assessment import _is_breach
from stoker.recipes.forecast.model import portfolios
from stoker.recipes.forecast.model.copula import CopulaHead, running_components
from stoker.recipes.forecast.model.forecasts import Forecasts
from stoker.recipes.forecast.model.network import WINDOW, Marginals
from stoker.recipes.forecast.model.risk import Sampler
from stoker.recipes.forecast.model.student_t import SkewedT, from_normal, to_normal

VALUES, MU, SCALE, NU = np.array(
    [[-30, -1, 0.1, 2, 9], [0, 1, 0.1, 0, -1], [1, 2, 0.5, 1, 3], [2.1, 3, 5, 30, 900]]
)
OURS, THEIRS = SkewedT.symmetric(MU, SCALE, NU), stats.t(NU, MU, SCALE)


def full_correlation(copula):
    """[origin, asset, step, asset, step]"""
    loadings, serial = copula.loadings, copula.serial
    common = torch.einsum("oak,obk,ohs,ogs->oahbg", loadings, loadings, serial, serial)
    return common + torch.einsum("oahg,ab->oahbg", copula._own(), torch.eye(common.shape[1]).to(common))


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


@pytest.mark.parametrize(("nu", "skew"), [(2.6, -0.5), (5, -0.1), (12, 0.3)])
def test_the_skewed_t_agrees_with_arch_and_with_integrals_of_its_density(nu, skew):
    ours, deviation = SkewedT(*np.array([[0.3], [2.0], [nu], [skew]])), 2 * (nu / (nu - 2)) ** 0.5
    theirs, standard = SkewStudent(), (VALUES - 0.3) / deviation

    def cdf(value):
        return theirs.cdf((value - 0.3) / deviation, [nu, skew])

    expected = theirs.loglikelihood([nu, skew], VALUES - 0.3, np.full(5, deviation**2), individual=True)
    np.testing.assert_allclose(-ours.nll(VALUES), expected)
    np.testing.assert_allclose(ours.cdf(VALUES), theirs.cdf(standard, [nu, skew]))
    quantiles = 0.3 + deviation * theirs.ppf(np.array(LEVELS), [nu, skew])
    np.testing.assert_allclose(ours.quantiles(LEVELS)[0], quantiles, 1e-4, 1e-4)
    below = theirs.partial_moment(1, (quantiles[1] - 0.3) / deviation, [nu, skew]) / 0.025
    assert ours.tail_means((0.025,))[0, 0] == pytest.approx(0.3 + deviation * below, rel=1e-3)
    sizes = np.append(0, np.geomspace(1e-3, 1e4, 2000))
    for value in (-3.0, 2.0):
        crps = integrate.simpson(cdf(value - sizes) ** 2 + (1 - cdf(value + sizes)) ** 2, x=sizes)
        assert ours.crps(np.array([value]))[0] == pytest.approx(crps, rel=1e-4)


@pytest.mark.parametrize("count", [9, 901])
def test_the_table_of_quantiles_agrees_with_scipy_both_ways(count):
    scores, nu = torch.linspace(-6, 6, count).double().expand(5, -1), torch.tensor(NU)
    values = from_normal(scores, nu)
    np.testing.assert_allclose(values, stats.t.ppf(stats.norm.cdf(scores), NU[:, None]), 2e-4, 1e-6)
    np.testing.assert_allclose(to_normal(values, nu), scores, atol=1e-4)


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


def test_the_test_of_the_shortfall_rejects_a_right_model_about_as_often_as_it_says_and_mostly_a_wrong_one():
    right, chance = stats.t(4.5), np.random.default_rng(0)
    tail_means = np.full(30, right.expect(ub=right.ppf(0.025), conditional=True))
    histories = right.ppf(0.025 * chance.random((500, 30)))
    ratios, p_values = np.transpose([metrics.shortfall_test(own, tail_means) for own in histories])
    assert ratios.mean() == pytest.approx(1, abs=0.01)
    assert 0.025 < np.mean(p_values < 0.05) < 0.07  # a t-test rejects 1%
    assert np.mean([metrics.shortfall_test(1.15 * own, tail_means)[1] < 0.05 for own in histories[:50]]) > 0.6
    assert metrics.shortfall_test(tail_means[:0], tail_means[:0]) == (None, None)


def test_basels_zones_agree_with_scipy():
    counts = metrics.breaches_a_year(np.arange(270) >= 255)
    assert counts.tolist() == [0] * 5 + [*range(16)]
    zones = np.digitize(
        stats.binom(250, 0.01).cdf(counts), [0.95, 0.9999]
    )  # as the Basel Committee defines them
    assert metrics.basel_zones(counts).tolist() == zones.tolist()


def scrambled(module, size):
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data.normal_(0, size)
    return module.requires_grad_(False).eval()


@pytest.mark.parametrize("student_t", [False, True])
def test_the_copulas_density_and_draws_agree_with_scipy(student_t):
    head = scrambled(CopulaHead(6, 3, student_t, skewed=False), 0.3)
    copula = head(torch.randn(1, 4, 6), 0.9 * torch.rand(1, 4, 4) - 0.45, torch.ones(1, 4, dtype=torch.bool))
    scores, known = torch.randn(1, 4, 3), torch.rand(1, 4, 3) > 0.3
    whole, kept = full_correlation(copula).reshape(12, 12).double().numpy(), known.flatten().numpy()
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


def some_copula(student_t, assets, steps):
    head = scrambled(CopulaHead(6, steps, student_t, skewed=False), 0.3)
    components = 0.9 * torch.rand(1, assets, 4) - 0.45
    return head(torch.randn(1, assets, 6), components, torch.ones(1, assets, dtype=torch.bool))


def asymmetric_copula(assets, steps):
    """With about the strongest bend and leverage that real prices give."""
    copula = some_copula(True, assets, steps)
    loadings = torch.linspace(0.5, 0.8, assets)[None, :, None]
    noise = (1 - loadings.square()).sqrt().expand(-1, -1, steps)
    return replace(
        copula,
        loadings=loadings,
        noise=noise,
        lasting=0 * noise,
        serial=torch.eye(steps)[None],
        nu=torch.tensor([12.0]),
        bend=torch.tensor([0.2]),
        leverage=torch.full((1, assets), 0.12),
    )


def test_the_asymmetric_copulas_density_is_that_of_its_draws():
    copula = replace(
        some_copula(True, 3, 3), bend=torch.tensor([0.3]), leverage=torch.tensor([[0.2, -0.1, 0.1]])
    )
    latent, tails, moves = (
        1.5 * torch.randn(3, 3, 1),
        copula.tails()[0].numpy(),
        1e-2 * torch.eye(9).view(3, 3, 9),
    )
    slopes = (copula.shaped(latent + moves) - copula.shaped(latent - moves)).reshape(9, 9) / 2e-2
    values, shape = copula.shaped(latent)[..., 0].numpy(), full_correlation(copula).reshape(9, 9).double()
    expected = stats.multivariate_t(None, shape, float(copula.nu)).logpdf(latent.flatten())
    expected -= float(slopes.logdet()) + stats.t(tails).logpdf(values).sum()
    scores = torch.from_numpy(stats.norm.ppf(stats.t(tails).cdf(values))).float()[None]
    assert float(copula.log_density(scores, torch.ones(1, 3, 3, dtype=torch.bool))) == pytest.approx(
        expected, abs=5e-3
    )


def test_falls_are_more_joint_than_rises_and_raise_later_volatility_and_margins_stay_normal():
    draws = asymmetric_copula(8, 4).draw(60_000, np.random.default_rng(0)).numpy()
    falls, rises = (np.mean((side[:4] > 1.645) & (side[4:] > 1.645)) for side in (-draws, draws))
    assert falls > 1.2 * rises
    assert draws[:, 1][draws[:, 0] < -1].std() > 1.2 * draws[:, 1][draws[:, 0] > 1].std()
    for step in (0, 3):
        np.testing.assert_allclose(np.quantile(draws[:, step], LEVELS), stats.norm.ppf(LEVELS), 0.01, 0.01)


def figures(risk):
    """The quantiles below the median, and the tail means."""
    return np.concatenate([risk.quantiles[..., :5], risk.tail_means[..., :3]], -1)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("student_t", [False, True])
def test_sampled_figures_are_within_one_percent_where_a_closed_form_exists(student_t, seed):
    """With the copula's own tails in every marginal, any weighted sum is a Student-t."""
    copula, weights = some_copula(student_t, 3, 5), np.array([2, -1.5, 0.5])
    nu, scale = float(copula.nu) if student_t else 1e5, np.random.default_rng(0).uniform(1, 3, (3, 5))
    sampler = Sampler(SkewedT.symmetric(0.02 * scale, scale, np.full((3, 5), nu)), copula, seed=seed)
    levels, upto = np.array(LEVELS[:5]), np.tril(np.ones((5, 5)))
    tails = [stats.t(nu).expect(ub=stats.t(nu).ppf(level), conditional=True) for level in levels[:3]]
    found = [*map(figures, sampler.portfolio(weights)), figures(sampler.cumulative())[1]]
    for own, shares, steps in zip(found, (weights, weights, [0, 1, 0]), (np.eye(5), upto, upto), strict=True):
        sums = np.einsum("a,sh,ah->sah", shares, steps, scale)
        spread = np.einsum("sah,ahbg,sbg->s", sums, full_correlation(copula)[0].double(), sums) ** 0.5
        expected = 0.02 * sums.sum((1, 2))[:, None] + spread[:, None] * [*stats.t(nu).ppf(levels), *tails]
        np.testing.assert_allclose(own, expected, rtol=0.01)


@pytest.mark.parametrize("copula", [some_copula(False, 2, 2), asymmetric_copula(2, 2)])
def test_heavy_skewed_tails_held_long_and_short_agree_with_a_large_plain_sample(copula):
    weights, nu = np.array([1, -0.8]), np.array([[3.5, 4], [8, 6]])
    own = SkewedT(np.zeros((2, 2)), np.full((2, 2), 3.0), nu, np.array([[-0.2, -0.1], [0.1, -0.2]]))
    forecasts = Forecasts(np.zeros(1, int), np.ones((1, 2), bool), own[None], copula)
    paths, sampler = forecasts.paths(0, 1_500_000, seed=0), Sampler(own, copula)

    def rough(money):
        days = replace(forecasts[np.zeros(200, int)], times=np.arange(200))
        risk = portfolios.next_returns(days, np.tile(weights, (200, 1)), money)
        return replace(risk, quantiles=risk.quantiles.mean(0), tail_means=risk.tail_means.mean(0))

    found = [
        (sampler.portfolio(weights)[1][1], weights @ paths.sum(1)),
        (sampler.portfolio(np.array([0, -2.0]))[1][1], -2 * paths[1].sum(0)),
        (sampler.cumulative()[0, 1], paths[0].sum(0)),
        (rough(money=False), weights @ paths[:, 0]),
        (rough(money=True), 100 * weights @ np.expm1(paths[:, 0] / 100)),
        (sampler.portfolio(weights, money=True)[1][1], 100 * weights @ np.expm1(paths.sum(1) / 100)),
    ]
    for risk, draws in found:
        quantiles = np.quantile(draws, LEVELS)
        tails = [draws[draws < limit].mean() for limit in quantiles[:5]]
        np.testing.assert_allclose([*risk.quantiles, *risk.tail_means], [*quantiles, *tails], 0.012, 0.03)


@pytest.mark.parametrize("share", [-3, 0.2, 0.97, 1.03, 4])
@pytest.mark.parametrize("factor", [0.8, 1.2])
def test_a_breach_over_the_horizon_is_one_of_the_precise_and_calibrated_value_at_risk(share, factor):
    own = SkewedT.symmetric(np.zeros((1, 1)), np.ones((1, 1)), np.full((1, 1), 5.0))
    forecasts = Forecasts(np.zeros(1), np.ones((1, 1), bool), own[None], some_copula(True, 1, 1))
    followed, sampler = (
        np.full((1, 1), share * factor * stats.t(5).ppf(0.05)),
        forecasts.sampler(0, (0.05, 0.5), None),
    )
    paths = forecasts.paths(0, 500, 0)
    assert _is_breach(sampler, forecasts.ready[0], followed, paths, np.full(11, factor)) == (share > 1)


def test_the_running_components_are_those_of_the_weighted_covariance():
    chance = np.random.default_rng(0)
    scores = np.clip(chance.normal(size=(600, 3)) @ chance.normal(size=(3, 30)) / 2, -4, 4)
    weighted = scores * 0.5 ** (np.arange(600)[::-1, None] / 240)
    found = running_components(scores)[-1] * np.sqrt((weighted**2).sum(0) + 5)[:, None]
    np.testing.assert_allclose(found @ found.T, weighted.T @ weighted, atol=1)


def test_whatever_the_weights_quantiles_do_not_cross_and_the_scale_has_a_floor():
    model = scrambled(Marginals(4, 16, 1, skewed=True, covariates=1), 1.0)
    inputs = torch.zeros(64, WINDOW), 5 * torch.randn(64, 50), torch.randn(64, 4, 4)
    found = model(*inputs)
    assert (found.quantiles.diff(dim=-1) >= 0).all() and found.scale.min() >= 0.05 and found.nu.min() > 2
    assert found.skew.abs().max() < 1
