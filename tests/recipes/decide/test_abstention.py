import numpy as np
import pytest
import scipy.stats

from stoker.recipes.decide.model.abstention import RISK, Evidence, rows_needed


def draw(chance, rows, overconfidence):
    """The doubt is u**8 / 2 for a uniform u, so the true error above a threshold has a closed form."""
    doubt = chance.random(rows) ** 8 / 2
    return Evidence.of(1 - doubt / overconfidence, chance.random(rows) >= doubt)


@pytest.mark.parametrize("overconfidence", [0.6, 1, 5])
def test_the_bound_fails_no_more_often_than_its_risk_even_for_a_miscalibrated_model(overconfidence):
    chance = np.random.default_rng(0)
    thresholds = np.array([draw(chance, 1000, overconfidence).threshold(0.02) for _ in range(400)])
    coverages = np.minimum(1, 2 * overconfidence * (1 - thresholds)) ** (1 / 8)
    failures = int((coverages**8 / 18 > 0.02).sum())
    assert scipy.stats.binomtest(failures, 400, RISK, alternative="greater").pvalue > 0.05
    assert np.median(coverages) > 0.75  # 0.88 would be the most that meets the error


def test_stray_errors_among_the_surest_rows_do_not_end_the_search():
    right = ~np.isin(np.arange(1000), [0, 1, 5]) & (np.arange(1000) < 900)
    confidences = 1 - np.linspace(0, 1, 1000) ** 20 / 2 - np.arange(1000) * 1e-9
    assert 880 <= (confidences > Evidence.of(confidences, right).threshold(0.02)).sum() <= 912


def test_too_few_rows_show_nothing_and_just_enough_do():
    rows = rows_needed(0.02)
    assert scipy.stats.binom.cdf(0, rows, 0.02) <= RISK < scipy.stats.binom.cdf(0, rows - 1, 0.02)
    thresholds = [
        Evidence.of(np.full(n, 0.999), np.ones(n, bool)).threshold(0.02) for n in (0, rows - 1, rows)
    ]
    assert thresholds == [1, 1, 0]


def test_rows_of_equal_confidence_stand_or_fall_together():
    assert Evidence([0.99] * 1000, list(range(900, 1000))).threshold(0.02) == 1


def test_confidences_that_are_shares_of_votes_still_find_the_rows_to_answer():
    chance = np.random.default_rng(0)
    drawn = (Evidence.of(chance.uniform(0.5, 0.9, 2000), chance.random(2000) > 0.005) for _ in range(50))
    assert sum(evidence.threshold(0.02) == 0 for evidence in drawn) >= 48
