import math

import numpy as np
import pytest
from scipy import stats

from stoker.kit.bootstrap import bootstrap
from stoker.kit.summary import Verdict


@pytest.mark.parametrize("copies", [1, 4])
def test_the_interval_of_a_mean_is_students_however_often_rows_are_copied(copies):
    values = np.random.default_rng(0).normal(size=400)
    rows = values.repeat(copies)
    [interval] = bootstrap(lambda indices: [rows[indices].mean()], len(rows), copies)
    assert interval == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()), abs=0.012)


@pytest.mark.parametrize("copies", [1, 30])
def test_one_independent_row_proves_nothing(copies):
    [interval] = bootstrap(lambda indices: [1.0], copies, copies)
    assert interval == (-math.inf, math.inf)
    assert "cannot be told apart" in Verdict.of_gain(1, interval, "it", "F1").text
