import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

from tests import references
from tests.dispatch import MaxTensorSizeRecorder
from tests.references import compute_value_and_grad
from unalike import InputError, functional, penalties


def test_identical_units_match_closed_form():
    h = torch.randn(9, 1, dtype=torch.float64).expand(9, 6)
    assert functional.wld_direct(h) == approx(30)
    assert functional.wld_logdet(h) == approx(-math.log(6.001) - 5 * math.log(1e-3))
    with pytest.warns(UserWarning, match="below 1e-6"):
        value, grad = references.compute_value_and_grad(lambda x: functional.wld_det(x, as_printed=True), h)
    assert value == 0
    assert not grad.any()


def test_two_units_with_constant_offset_match_closed_form():
    h = torch.randn(9, 1) + torch.tensor([0.0, 0.3])
    similarity = math.exp(-10 * 0.09)
    assert functional.wld_direct(h) == approx(2 * similarity, rel=1e-5)
    assert functional.wld_det(h, as_printed=True) == approx(-(1 - similarity**2), rel=1e-5)
    assert functional.wld_det(h, eps=0) == approx(-math.sqrt(1 - similarity**2), rel=1e-5)


def test_distant_units_have_zero_similarity():
    h = torch.randn(9, 1) + 50 * torch.arange(400)
    assert torch.equal(functional.rbf_similarity(h), torch.eye(400))
    assert functional.wld_direct(h) == 0


def test_determinant_gradient_vanishes_only_as_printed():
    h = torch.randn(128, 256).relu()
    with pytest.warns(UserWarning, match="below 1e-6"):
        assert references.compute_value_and_grad(lambda x: functional.wld_det(x, as_printed=True), h)[1].norm() < 1e-20
    assert references.compute_value_and_grad(functional.wld_det, h)[1].norm() > 1e-3


def test_eps_below_float32_precision_matches_reference():
    h = torch.randn(8, 1) + 1e-3 * torch.randn(8, 50)
    assert functional.wld_logdet(h, eps=1e-9) == approx(float(references.wld_logdet(h.double(), eps=1e-9)), rel=1e-5)


@pytest.mark.parametrize("variant", ["direct", "det", "logdet"])
@pytest.mark.parametrize(("reduction", "divisor"), [("sum", 1), ("mean", 12)])
def test_wld_loss_is_weighted_sum_of_diversity_and_norm_terms(variant, reduction, divisor):
    h = torch.randn(12, 5, dtype=torch.float64)
    expected = 0.1 * getattr(references, f"wld_{variant}")(h, 2.0) + 0.01 * (h**2).sum() / divisor
    loss = penalties.WLDLoss(variant, diversity_weight=0.1, norm_weight=0.01, gamma=2.0, reduction=reduction)
    assert loss(h) == approx(float(expected))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: functional.wld_direct(torch.ones(3)), r"shape \(3,\)"),
        (lambda: functional.wld_direct(torch.ones(0, 3)), "at least one"),
        (lambda: functional.decov(torch.ones(2, 2, dtype=torch.int64)), "int64"),
        (lambda: functional.wld_direct(torch.ones(2, 2), gamma=0), "gamma"),
        (lambda: functional.wld_logdet(torch.ones(2, 2), eps=-1), "eps"),
        (lambda: functional.wld_logdet(torch.ones(1, 40_000)), "limit"),
        (lambda: functional.wld_loss(torch.ones(2, 2), "logdt"), "logdet"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("function", [functional.wld_logdet, lambda h: functional.rbf_similarity(h).sum()])
def test_second_derivative_raises(function):
    h = torch.randn(5, 3, requires_grad=True)
    (grad,) = torch.autograd.grad(function(h) + (h**3).sum(), h, create_graph=True)
    with pytest.raises(NotImplementedError, match="first derivative"):
        grad.sum().backward()


@given(
    st.integers(1, 50),
    st.integers(1, 70),
    st.sampled_from([0.3, 1.0, 10.0]),
    st.sampled_from([torch.float32, torch.float64]),
    st.integers(0, 99),
)
def test_blocks_match_reference(row_count, unit_count, gamma, dtype, seed):
    # Sums of these values are exact, so both implementations sort the units identically.
    h = (
        torch.randint(-64, 64, (row_count, unit_count), generator=torch.Generator().manual_seed(seed)).relu().to(dtype)
        / 16
    )
    value, grad = compute_value_and_grad(lambda h: functional.wld_blocks(h, gamma), h)
    expected_value, expected_grad = compute_value_and_grad(lambda h: references.wld_blocks(h, gamma), h.double())
    assert value.item() == approx(expected_value.item(), rel=1e-3, abs=1e-4)
    assert (grad - expected_grad).norm() <= 1e-3 * expected_grad.norm() + 1e-4


def test_blocks_group_duplicate_units_in_wide_layer():
    h = torch.randn(64, 1024)
    duplicated_h = torch.cat([h, h], 1)[:, torch.randperm(2048)]
    penalty_increase = functional.wld_blocks(duplicated_h) - functional.wld_blocks(torch.randn(64, 2048))
    # A duplicate pair in one block adds about log(1 / 0.002) - 1. Random blocks would contain 8 of the 1,024 pairs.
    assert penalty_increase > 4 * 1024


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_blocks_allocate_no_units_by_units_matrix(dtype):
    with MaxTensorSizeRecorder() as recorder:
        compute_value_and_grad(functional.wld_blocks, torch.randn(8, 40_000, dtype=dtype))
    assert recorder.max_element_count == 8 * 40_000


@pytest.mark.parametrize("name", ["wld_direct", "wld_logdet", "wld_blocks", "decov", "ebm_spread"])
def test_only_row_mean_penalties_are_invariant_to_gradient_accumulation(name):
    penalty, h = getattr(functional, name), torch.randn(24, 5, dtype=torch.float64)
    full_batch_grad, accumulated_grad = (
        compute_value_and_grad(f, h)[1] for f in (penalty, lambda h: sum(map(penalty, h.chunk(2))) / 2)
    )
    assert torch.allclose(full_batch_grad, accumulated_grad) == (name in ("wld_direct", "ebm_spread"))
