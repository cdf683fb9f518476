import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from tests import references
from tests.references import compute_relative_error, compute_value_and_grad
from unalike import InputError, functional


@pytest.mark.parametrize(
    ("mean", "correlation", "expected"), [([1, 1], 0, 0.1736), ([1, 0], 0.9, -0.3266), ([0, 0], 0.9, 0)]
)
def test_probe_matches_analytic_ldm_of_gaussians(mean, correlation, expected):
    y = torch.arange(400_000) % 2
    mixing_matrix = torch.tensor([[1, correlation], [0, math.sqrt(1 - correlation**2)]])
    h = torch.randn(len(y), 2) @ mixing_matrix + (2 * y[:, None] - 1) * torch.tensor(mean)
    assert functional.ldm_probe(h, y).item() == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize("unit_count", [2, 5])
def test_probe_measures_redundancy_of_label_copies(unit_count):
    y = torch.arange(100) % 2
    h = torch.cat([y[:, None].expand(-1, unit_count).float(), torch.zeros(100, 1)], 1)
    assert functional.ldm_probe(h, y).item() == pytest.approx((unit_count - 1) * math.log(2))


def test_probe_has_no_in_sample_bias_and_ignores_singleton_classes():
    h, y = torch.randn(4000, 100), torch.arange(4000) % 10
    value = functional.ldm_probe(h, y)
    assert 0 < value < 0.4
    assert functional.ldm_probe(torch.cat([h, h[:1]]), torch.cat([y, torch.tensor([99])])) == value


def test_gaussian_estimator_has_analytic_bias_without_class_signal():
    def compute_bias(degrees_of_freedom, unit_count=20):
        return -0.5 * (
            sum(special.digamma((degrees_of_freedom - j) / 2) for j in range(unit_count))
            - unit_count * special.digamma(degrees_of_freedom / 2)
        )

    estimates = [functional.ldm(torch.randn(64, 20), torch.arange(64) % 10, shrinkage=0) for _ in range(300)]
    assert torch.stack(estimates).mean().item() == pytest.approx(compute_bias(63) - compute_bias(54), abs=0.03)


def test_ldm_is_zero_for_single_class():
    value, grad = compute_value_and_grad(functional.ldm, torch.randn(12, 5), torch.zeros(12))
    assert max(value.abs(), grad.abs().max()) < 1e-6


def test_singleton_classes_are_excluded_from_conditional_term():
    h, y = torch.randn(128, 40), torch.randint(100, (128,))
    value, grad = compute_value_and_grad(functional.ldm, h, y)
    expected = compute_value_and_grad(references.ldm, h.double(), y)
    assert max(compute_relative_error(value, expected[0]), compute_relative_error(grad, expected[1])) < 1e-4
    singleton_labels = 1000 * torch.arange(128)
    assert functional.ldm(h, singleton_labels).item() == pytest.approx(functional.total_correlation(h).item(), rel=1e-5)


def test_ignore_index_is_excluded_and_negative_labels_are_classes():
    h, y = torch.randn(20, 4), 2 * (torch.arange(20) % 2) - 1
    y[12:] = -100
    assert functional.ldm(h, y).item() == pytest.approx(references.ldm(h[:12], y[:12]).item(), abs=1e-5)


def test_rf_is_reciprocal_of_anova_f_statistic():
    h, y = torch.randn(50, 1, dtype=torch.float64), torch.arange(50) % 3
    expected = 1 / stats.f_oneway(*(h[y == label, 0] for label in range(3))).statistic
    assert functional.rf_statistic(h, y).item() == pytest.approx(expected)


@given(st.lists(st.integers(-2, 3), min_size=1, max_size=30))
def test_shuffling_preserves_unit_values_per_class(labels):
    y = torch.tensor(labels)
    h = torch.randn(len(y), 4)
    shuffled_h = functional.shuffled(h, y)
    for label in labels:
        assert torch.equal(shuffled_h[y == label].sort(0).values, h[y == label].sort(0).values)
    assert torch.equal(functional.shuffled(h).sort(0).values, h.sort(0).values)


def test_shuffling_removes_correlations():
    y = torch.arange(4000) % 2
    h = (torch.randn(4000) + 2 * y)[:, None].expand(-1, 2)
    assert functional.shuffled(h).T.corrcoef()[0, 1].item() == pytest.approx(0, abs=0.05)
    assert functional.shuffled(h, y).T.corrcoef()[0, 1].item() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda h: functional.ldm(h, torch.zeros(3)), "Expected 4 labels"),
        (lambda h: functional.ldm(h, torch.rand(4)), "not integers"),
        (lambda h: functional.ldm(h, torch.zeros(4), shrinkage=2), "shrinkage"),
        (lambda h: functional.rf_statistic(h, torch.zeros(4)), "two classes"),
        (lambda h: functional.ldm_probe(h, torch.arange(4)), "two classes"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(InputError, match=message):
        call(torch.randn(4, 2))
