"""Test the correlation of seed-averaged curves and its jackknife standard error."""

import math
from statistics import correlation, fmean, stdev

import numpy as np
import pytest

from unalike.reproductions.experiments.bound import compute_jackknife_correlations


@pytest.mark.parametrize("seed_count", [2, 3, 7])
def test_values_have_the_correlation_as_mean_and_the_jackknife_standard_error(seed_count):
    rng = np.random.default_rng(seed_count)
    x, y = np.linspace(0, 2, 6) + rng.normal(size=(2, seed_count, 6))

    def compute_correlation(seeds):
        return correlation(*([fmean(curve[seed][point] for seed in seeds) for point in range(6)] for curve in (x, y)))

    leave_one_out = [
        compute_correlation([seed for seed in range(seed_count) if seed != excluded_seed])
        for excluded_seed in range(seed_count)
    ]
    sum_of_squares = sum((value - fmean(leave_one_out)) ** 2 for value in leave_one_out)
    expected_error = math.sqrt((seed_count - 1) / seed_count * sum_of_squares)
    values = compute_jackknife_correlations(x, y)
    assert fmean(values) == pytest.approx(compute_correlation(range(seed_count)))
    assert stdev(values) / math.sqrt(seed_count) == pytest.approx(expected_error)
