"""Numerically difficult feature distributions, and an assertion that a penalty matches its reference."""

import torch

from tests import references
from tests.references import compute_relative_error, compute_value_and_grad
from unalike import functional


def sample_with_outliers(*shape):
    h = torch.randn(shape)
    h[0, 0], h[-1, -1] = 1e6, -3e4
    return h


INPUT_FACTORIES = {
    "normal": torch.randn,
    "relu": lambda *shape: torch.randn(shape).relu(),
    "heavy tails": lambda *shape: torch.empty(shape).cauchy_(),
    "large offset": lambda *shape: torch.randn(shape) + 1e4,
    "outliers": sample_with_outliers,
    "wide": lambda *shape: 30 * torch.randn(shape),
    "transposed": lambda row_count, unit_count: torch.randn(unit_count, row_count).T,
}


def assert_matches_reference(name, h, device="cpu"):
    value, grad = compute_value_and_grad(getattr(functional, name), h.to(device))
    expected_value, expected_grad = compute_value_and_grad(getattr(references, name), h.double())
    assert compute_relative_error(value, expected_value) < 1e-5
    assert compute_relative_error(grad, expected_grad) < 1e-4
