"""Tests of the GPU code path that run without a GPU, and use one if it is available."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import unalike
from tests.references import compute_relative_error, compute_value_and_grad
from unalike import functional
from unalike.kernels import cholesky
from unalike.penalties.registry import resolve_penalty
from unalike.regularization.gradient_regularizer import GradientRegularizer

PENALTY_NAMES = ["wld-blocks", "wld-direct", "wld-logdet"]


def test_triton_kernels_pass_in_interpreter_or_on_gpu():
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0" if torch.cuda.is_available() else "1"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("triton_checks.py"),
    ]
    process = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout


@pytest.mark.parametrize(
    ("name", "argument_types", "constants"),
    [
        ("compute_similarity_tile", "*fp32 *fp32 i32 i32 fp32", {"TILE_SIZE": 32}),
        ("compute_gradient_tile", "*fp32 *fp32 *fp32 i32 i32 fp32 fp32", {"ROWS_PER_PROGRAM": 16, "TILE_SIZE": 32}),
        ("compute_sample_sum", "*fp32 *fp32 *fp32 i32 fp32 fp32", {"PADDED_WIDTH": 2048}),
    ],
)
def test_triton_kernels_compile_for_sm90(name, argument_types, constants):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from unalike.kernels import triton_rbf

    kernel = getattr(triton_rbf, name)
    signature = dict(zip(kernel.arg_names, [*argument_types.split(), *["constexpr"] * len(constants)], strict=True))
    compiled_kernel = triton.compile(triton.compiler.ASTSource(kernel, signature, constants), GPUTarget("cuda", 90, 32))
    assert "sm_90" in compiled_kernel.asm["ptx"]
    assert compiled_kernel.asm["cubin"]


def test_unknown_backend_name_raises_with_suggestion():
    with pytest.raises(unalike.InputError, match="Did you mean 'triton'"):
        unalike.use_cuda_kernels("tritton")


@pytest.mark.parametrize("function", [functional.wld_blocks, functional.wld_direct, functional.wld_logdet])
@pytest.mark.parametrize("unit_count", [6, 330])
def test_mask_equals_row_selection(function, unit_count, device):
    h, mask = 3 * torch.randn(20, unit_count, device=device), torch.arange(20, device=device) % 3
    h[0] = torch.nan
    value, grad = compute_value_and_grad(lambda x: function(x, mask=mask), h)
    expected_value, expected_grad = compute_value_and_grad(lambda x: function(x[mask > 0]), h)
    assert compute_relative_error(value, expected_value) < 1e-5
    assert compute_relative_error(grad, expected_grad) < 1e-4


@pytest.mark.parametrize("name", PENALTY_NAMES)
@pytest.mark.parametrize("selected_count", [0, 3, 7, 12])
def test_masked_regularization_equals_regularization_of_selected_rows(name, selected_count):
    g, h = torch.randn(2, 3, 4, 9, dtype=torch.float64)
    row_mask, regularizer = (
        (torch.randperm(12) < selected_count).view(3, 4),
        GradientRegularizer(resolve_penalty(name), 0.3, 1024, False),
    )
    torch.testing.assert_close(regularizer.regularize_with_mask(g, h, row_mask), regularizer(g, h, None, row_mask))


@pytest.mark.parametrize("name", PENALTY_NAMES)
def test_training_step_does_not_synchronize_with_device(name):
    """A tensor on the meta device has no values, so any device-to-host read raises an error."""
    model = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 3)).to("meta")
    attachment = unalike.attach(model, penalty=name)
    model(torch.empty(8, 5, device="meta")).sum().backward()
    assert attachment._get_step_counts() == [1]


def test_logdet_without_sync_matches_torch():
    factor = torch.randn(9, 9, dtype=torch.float64)
    value, inverse = cholesky._compute_logdet_without_sync(factor @ factor.T, True)
    torch.testing.assert_close((value, inverse), (torch.logdet(factor @ factor.T), torch.linalg.inv(factor @ factor.T)))
    assert cholesky._compute_logdet_without_sync(torch.ones(3, 3), False)[0] == -torch.inf
