"""The coverage of the interval of the change, on errors whose true mean is known."""

from math import exp, inf

import numpy as np
import pytest
import torch

from unalike.compression.evaluation.intervals import estimate_interval, predict_upper_change

RUN_COUNT = 300


def measure_coverage(draw_errors, true_change, draw_normalizers=None):
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(RUN_COUNT):
        errors = torch.from_numpy(draw_errors(rng))
        normalizers = torch.ones_like(errors) if draw_normalizers is None else torch.from_numpy(draw_normalizers(rng))
        lower_bound, upper_bound = estimate_interval(errors, normalizers)
        assert lower_bound <= (errors.sum(0) / normalizers.sum(0)).max() <= upper_bound
        covered_count += lower_bound <= true_change <= upper_bound
    return covered_count / RUN_COUNT


@pytest.mark.parametrize("sample_count", [8, 30, 200])
def test_interval_covers_the_mean_of_skewed_errors(sample_count):
    assert measure_coverage(lambda rng: rng.lognormal(0, 1.5, (sample_count, 1)), exp(1.5**2 / 2)) >= 0.9


def test_interval_covers_the_maximum_of_many_equal_components():
    assert measure_coverage(lambda rng: rng.exponential(1, (50, 200)), 1) >= 0.93


def test_interval_covers_a_ratio_with_random_normalizers():
    assert measure_coverage(lambda rng: rng.chisquare(1, (20, 1)), 1, lambda rng: rng.chisquare(1, (20, 1))) >= 0.93


def test_interval_of_a_large_sample_is_close_to_the_normal_interval():
    errors = torch.from_numpy(np.random.default_rng(0).uniform(0, 1, (10_000, 1)))
    mean, half_width = errors.mean().item(), 1.96 * errors.std().item() / 100
    expected = (mean - half_width, mean + half_width)
    assert estimate_interval(errors, torch.ones_like(errors)) == pytest.approx(expected, abs=0.05 * half_width)


def test_duplicates_do_not_narrow_the_interval():
    errors = torch.from_numpy(np.random.default_rng(0).exponential(1, (20, 2)))
    repeated_errors = errors.repeat(10, 1)
    actual = estimate_interval(repeated_errors, torch.ones_like(repeated_errors), np.tile(np.arange(20), 10))
    assert actual == pytest.approx(estimate_interval(errors, torch.ones_like(errors)))


@pytest.mark.parametrize(("error", "expected"), [(0.0, 0.0), (torch.nan, inf)])
def test_zero_and_non_finite_errors_give_a_point(error, expected):
    errors, normalizers = torch.full((10, 2), error), torch.ones(10, 2)
    assert estimate_interval(errors, normalizers) == (expected, expected)
    assert predict_upper_change(errors, normalizers, None, 1) == expected


def test_a_second_sample_rarely_exceeds_the_predicted_change():
    first_errors, second_errors = torch.from_numpy(np.random.default_rng(0).exponential(1, (2, RUN_COUNT, 60, 1)))
    bounds = torch.tensor([predict_upper_change(errors, torch.ones(60, 1), None, 1) for errors in first_errors])
    assert 0.01 < (second_errors.mean((1, 2)) > bounds).double().mean() < 0.1
