import numpy as np
import pytest
from scipy import stats

from stoker.recipes.forecast.data import conformal
from stoker.recipes.forecast.data.conformal import LEVELS, MEMORY
from stoker.recipes.forecast.data.extras import describe_extras, measures_of
from stoker.recipes.forecast.data.features import describe
from stoker.recipes.forecast.model.risk import Risk
from stoker.recipes.forecast.model.student_t import SkewedT


def normal_quantiles(*shape):
    return np.broadcast_to(stats.norm.ppf(LEVELS), (*shape, len(LEVELS)))


def test_a_stretch_is_the_manuals_rule_on_the_rows_before_its_origin_and_no_others():
    followed = np.random.default_rng(0).standard_t(4, (MEMORY + 200, 1))
    followed[500:520] = np.nan
    origins = np.array([0, 300, MEMORY + 100])
    found = conformal.stretches(normal_quantiles(len(followed), 1), followed, origins)[:, 0, 0]
    for origin, factor in zip(origins, found, strict=True):
        log = 0
        for value in followed[max(origin - MEMORY, 0) : origin, 0]:
            log += 0 if np.isnan(value) else 0.08 * ((value < np.exp(log) * stats.norm.ppf(0.01)) - 0.01)
        assert factor == pytest.approx(np.exp(log), rel=1e-4)


def test_a_forecast_that_is_wrong_on_each_side_gets_its_levels_back():
    followed = np.random.default_rng(0).normal(size=(MEMORY, 300))
    followed *= np.where(followed < 0, 1.4, 0.8)
    stretch = conformal.stretches(normal_quantiles(MEMORY, 300), followed, np.array([MEMORY]))[0]
    found = conformal.stretched(normal_quantiles(300), stretch)
    rates = stats.norm.cdf(found / np.where(found < 0, 1.4, 0.8)).mean(axis=0)  # 4.8% and 0.2% before
    misses = np.abs(np.minimum(rates, 1 - rates) / np.minimum(LEVELS, LEVELS[::-1]) - 1)
    assert misses[[0, 1, 2, -3, -2, -1]].max() < 0.15 and misses.max() < 0.25


def test_whatever_the_stretches_quantiles_do_not_cross_and_the_shortfall_lies_beyond_them():
    levels, ones = (0.001, 0.01, 0.02, 0.3, 0.5, 0.6, 0.995), np.ones(200)
    stretch = np.random.default_rng(0).lognormal(0, 0.7, (200, len(LEVELS)))
    usual = Risk.exact(SkewedT(ones, ones, 5 * ones, -0.2 * ones), levels)
    risk = usual.stretched(stretch)
    assert (np.diff(risk.quantiles) >= 0).all() and (risk.tail_means < risk.quantiles[:, :4]).all()
    np.testing.assert_allclose(
        usual.stretched(np.full(len(LEVELS), 2.0)).tail_means, 2 * usual.tail_means - usual.quantiles[:, 4:5]
    )


def test_a_calibrated_shortfall_is_the_mean_of_the_calibrated_quantiles_beyond_it():
    stretch, one = np.array([1.4, 0.95, 1.1, 1, 1, 1, 1, 1, 1, 1, 1]), np.ones(())
    usual = Risk.exact(SkewedT.symmetric(0 * one, one, 5 * one))
    risk, draws = usual.stretched(stretch), stats.t(5).ppf((np.arange(200_000) + 0.5) / 200_000)
    moved = np.where(
        draws < usual.quantiles[0], 1.4 * draws, np.interp(draws, usual.quantiles, risk.quantiles)
    )
    np.testing.assert_allclose(
        risk.tail_means, [moved[moved < limit].mean() for limit in risk.quantiles[:5]], 2e-3
    )


@pytest.mark.parametrize("without_open", [False, True])
def test_a_bars_volatility_is_that_of_the_random_walk_behind_it(without_open):
    prices = np.exp(np.random.default_rng(0).normal(0, 0.02 / 2000**0.5, (500, 2000)).cumsum(axis=1))
    fields = np.stack([prices[:, 0], prices.max(axis=1), prices.min(axis=1), prices[:, -1], prices[:, 0]], -1)
    fields[:, 0] *= np.nan if without_open else 1
    assert np.mean(measures_of(fields)[:, 0] ** 2) ** 0.5 == pytest.approx(2, rel=0.05)


def test_later_bars_and_covariates_change_no_earlier_feature_and_their_units_none():
    def features(extras):
        return describe_extras(extras, returns, describe(returns, gradual=True).unit)

    chance = np.random.default_rng(0)
    returns, extras = chance.normal(size=(200, 2)), chance.lognormal(size=(200, 2, 3))
    extras[chance.random(extras.shape) < 0.1] = np.nan
    usual = features(extras)
    np.testing.assert_allclose(features(extras * [7, 1, 1e6] + [0, 9, 5]), usual, atol=1e-4)
    assert usual[50:].any(axis=0).all()
    returns[120:], extras[120:] = 3, 40
    np.testing.assert_array_equal(features(extras)[:120], usual[:120])
