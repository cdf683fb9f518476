import torch

from tests.references import compute_relative_error, compute_value_and_grad
from unalike import functional


def test_as_printed_gradient_matches_closed_form():
    h = torch.randn(5, 7)
    _, grad = compute_value_and_grad(lambda x: functional.ebm_spread(x, as_printed=True), h)
    assert compute_relative_error(grad, -4 * 7 * (h - h.mean(1, keepdim=True))) < 1e-6
