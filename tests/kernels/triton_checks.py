"""Compare the Triton kernels with the reference implementations.

`test_devices.py` runs this file in a subprocess, because TRITON_INTERPRET must be set before Triton is imported.
"""

import pytest
import torch

from tests import references
from tests.functional.inputs import INPUT_FACTORIES
from tests.references import compute_relative_error, compute_value_and_grad
from unalike.kernels import triton_rbf

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("distribution", INPUT_FACTORIES)
@pytest.mark.parametrize("shape", [(17, 5), (3, 67)])
def test_similarity_and_gradient_match_reference(distribution, shape):
    h, weights = INPUT_FACTORIES[distribution](*shape), torch.randn(shape[1], shape[1])
    weights = weights + weights.T
    assert (
        compute_relative_error(
            triton_rbf.compute_similarity(h.to(DEVICE), 10.0), references.compute_similarity(h.double())
        )
        < 1e-6
    )
    _, expected = compute_value_and_grad(
        lambda x: 3 * (references.compute_similarity(x) * weights).tril(-1).sum(), h.double()
    )
    assert (
        compute_relative_error(
            triton_rbf.compute_similarity_gradient(h.to(DEVICE), weights.to(DEVICE).T, 10.0, 3.0), expected
        )
        < 1e-4
    )


@pytest.mark.parametrize("distribution", INPUT_FACTORIES)
@pytest.mark.parametrize("shape", [(5, 9), (2, 200)])
def test_grid_and_pairwise_sums_match_reference(distribution, shape):
    h = INPUT_FACTORIES[distribution](*shape) / (10 if distribution == "wide" else 1)
    value, grad = triton_rbf.compute_similarity_sum(h.to(DEVICE), 10.0)
    expected_value, expected_grad = compute_value_and_grad(references.wld_direct, h.double())
    assert compute_relative_error(value, expected_value) < 1e-5
    assert compute_relative_error(grad, expected_grad) < 1e-4


@pytest.mark.parametrize("non_finite_value", [torch.nan, torch.inf])
def test_non_finite_inputs_propagate_as_nan(non_finite_value):
    h = torch.randn(2, 40, device=DEVICE)
    h[1, 3] = non_finite_value
    assert triton_rbf.compute_similarity_sum(h, 10.0)[0].isnan()
    assert triton_rbf.compute_similarity(h, 10.0).isnan().any()
