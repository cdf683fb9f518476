import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import references
from tests.functional.inputs import INPUT_FACTORIES, assert_matches_reference
from tests.references import compute_relative_error, compute_value_and_grad
from unalike import functional

PENALTY_NAMES = ["wld_direct", "wld_logdet", "wld_det", "decov"]


@pytest.mark.parametrize("distribution", INPUT_FACTORIES)
@pytest.mark.parametrize("shape", [(37, 5), (17, 33), (130, 67)])
@pytest.mark.parametrize("name", PENALTY_NAMES)
def test_float32_matches_reference(name, shape, distribution, device):
    h = INPUT_FACTORIES[distribution](*shape)
    if distribution == "wide" and "det" in name:
        h = h / 10  # Otherwise, S equals the identity matrix in float32.
    assert_matches_reference(name, h, device)


@pytest.mark.parametrize("distribution", INPUT_FACTORIES)
@pytest.mark.parametrize("name", ["wld_direct", "decov"])
def test_wide_layers_match_reference(name, distribution, device):
    assert_matches_reference(name, INPUT_FACTORIES[distribution](7, 701), device)


def test_blocked_factorization_matches_reference():
    assert_matches_reference("wld_logdet", 3 * torch.randn(48, 645))


@pytest.mark.parametrize("scale", [1e-4, 1e-2, 1e3])
def test_gauss_transform_matches_reference_at_any_scale(scale):
    assert_matches_reference("wld_direct", scale * torch.randn(5, 400))
    assert_matches_reference("wld_direct", scale * torch.randn(5, 400).relu())


@given(st.integers(1, 40), st.integers(2, 40), st.floats(0.1, 20), st.integers(0, 99))
def test_similarity_and_gradient_match_reference(row_count, unit_count, gamma, seed):
    generator = torch.Generator().manual_seed(seed)
    h = 0.3 * torch.randn(row_count, unit_count, generator=generator)
    weights = torch.randn(unit_count, unit_count, generator=generator)
    matrix = functional.rbf_similarity(h, gamma)
    assert compute_relative_error(matrix, references.compute_similarity(h.double(), gamma)) < 1e-6
    assert torch.equal(matrix, matrix.T)
    assert torch.linalg.eigvalsh(matrix.double()).min() > -1e-5
    _, grad = compute_value_and_grad(lambda x: (functional.rbf_similarity(x, gamma) * weights).sum(), h)
    _, expected = compute_value_and_grad(
        lambda x: (references.compute_similarity(x, gamma) * weights).sum(), h.double()
    )
    assert compute_relative_error(grad, expected) < 1e-4


@pytest.mark.parametrize("shape", [(6, 4), (3, 7)])
@pytest.mark.parametrize("name", [*PENALTY_NAMES, "rbf_similarity", "wld_loss"])
def test_gradient_matches_finite_differences(name, shape, device):
    h = (0.4 * torch.randn(shape, dtype=torch.float64, device=device)).requires_grad_()
    assert torch.autograd.gradcheck(getattr(functional, name), h)
