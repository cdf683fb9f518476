"""The RBF reductions for float32 GPU tensors, as Triton kernels that never synchronize the host with the device."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from unalike.kernels import blockwise

# A program processes a tile of this many units and samples.
TILE_SIZE, ROWS_PER_PROGRAM = 32, 16
# All units of a sample must fit in the registers of one program.
_MAX_UNIT_COUNT = 16_384


@triton.jit
def compute_similarity_tile(
    h: tl.tensor,
    out: tl.tensor,
    sample_count: tl.tensor,
    unit_count: tl.tensor,
    gamma: tl.tensor,
    TILE_SIZE: tl.constexpr,
) -> None:
    """Write one tile of S on or below the diagonal, and its transpose, to `out`."""
    if tl.program_id(1) <= tl.program_id(0):
        n = tl.program_id(0).to(tl.int64) * TILE_SIZE + tl.arange(0, TILE_SIZE)
        m = tl.program_id(1).to(tl.int64) * TILE_SIZE + tl.arange(0, TILE_SIZE)
        kernel_sums = tl.zeros((TILE_SIZE, TILE_SIZE), tl.float32)
        row_pointer = h
        for _ in range(sample_count):
            d = (
                tl.load(row_pointer + n, n < unit_count, 0.0)[:, None]
                - tl.load(row_pointer + m, m < unit_count, 0.0)[None, :]
            )
            kernel_sums += tl.exp(-gamma * d * d)
            row_pointer += unit_count
        in_bounds = (n < unit_count)[:, None] & (m < unit_count)[None, :]
        tl.store(out + n[:, None] * unit_count + m[None, :], kernel_sums / sample_count, in_bounds)
        if tl.program_id(1) < tl.program_id(0):
            tl.store(out + m[None, :] * unit_count + n[:, None], kernel_sums / sample_count, in_bounds)


@triton.jit
def compute_gradient_tile(
    h: tl.tensor,
    weights: tl.tensor,
    grad: tl.tensor,
    sample_count: tl.tensor,
    unit_count: tl.tensor,
    gamma: tl.tensor,
    grad_scale: tl.tensor,
    ROWS_PER_PROGRAM: tl.constexpr,
    TILE_SIZE: tl.constexpr,
) -> None:
    """Write one tile of `grad`. Each entry sums over all other units, so no two programs write the same entry."""
    j = tl.program_id(0).to(tl.int64) * ROWS_PER_PROGRAM + tl.arange(0, ROWS_PER_PROGRAM)
    n = tl.program_id(1).to(tl.int64) * TILE_SIZE + tl.arange(0, TILE_SIZE)
    in_bounds, offsets = (j < sample_count)[:, None] & (n < unit_count)[None, :], j[:, None] * unit_count + n[None, :]
    h_n, unit_grads = tl.load(h + offsets, in_bounds, 0.0), tl.zeros((ROWS_PER_PROGRAM, TILE_SIZE), tl.float32)
    row_pointer = weights
    for m in range(unit_count):
        d = h_n - tl.load(h + j * unit_count + m, j < sample_count, 0.0)[:, None]
        unit_grads += tl.load(row_pointer + n, n < unit_count, 0.0)[None, :] * d * tl.exp(-gamma * d * d)
        row_pointer += unit_count
    tl.store(grad + offsets, unit_grads * grad_scale, in_bounds)


@triton.jit
def compute_sample_sum(
    h: tl.tensor,
    kernel_sums: tl.tensor,
    grad: tl.tensor,
    unit_count: tl.tensor,
    sqrt_gamma: tl.tensor,
    scale: tl.tensor,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    """Compute one sample's kernel sum over n != m and its gradient, in time linear in `unit_count`.

    With x = sqrt(gamma) h, exp(-(x_n - x_m)^2) is the sum over a grid t of F(x_n - t) F(x_m - t), for Gaussians F.
    With a grid step of 3/8, the error is 5e-8. A sample whose range is too large or too sparsely populated for a grid
    iterates over all pairs instead.
    """
    n = tl.arange(0, PADDED_WIDTH)
    row_offset, in_bounds = tl.program_id(0).to(tl.int64) * unit_count, n < unit_count
    h_n = tl.load(h + row_offset + n, in_bounds, 0.0)
    x = tl.where(in_bounds, (h_n - tl.min(tl.where(in_bounds, h_n, float("inf")), 0)) * sqrt_gamma, 0.0)
    span = tl.max(x, 0) + tl.sum(x * 0, 0)  # The second term is NaN if any unit is not finite.
    unit_sums, unit_grads = tl.zeros((PADDED_WIDTH,), tl.float32), tl.zeros((PADDED_WIDTH,), tl.float32)
    if span < tl.minimum(unit_count * 0.125, 64.0):
        for k in range((span / 0.375).to(tl.int32) + 14):
            d = x - (k - 6) * 0.375
            f = tl.where(in_bounds, tl.exp(-2 * d * d), 0.0)
            # The constant is the grid step times sqrt(4 / pi).
            kernel_values = 0.42314218766 * f * (tl.sum(f, 0) - f)
            unit_sums += kernel_values
            unit_grads += 2 * kernel_values * d
    else:
        for m in range(unit_count):
            d = (h_n - tl.load(h + row_offset + m)) * sqrt_gamma
            kernel_values = tl.where(in_bounds & (n != m), tl.exp(-d * d), 0.0)
            unit_sums += kernel_values
            unit_grads += kernel_values * d
    tl.store(kernel_sums + tl.program_id(0), (tl.sum(unit_sums, 0) + 0 * span) * scale)
    tl.store(grad + row_offset + n, unit_grads * (-4 * sqrt_gamma * scale), in_bounds)


def _select_device(h: Tensor) -> Any:
    """Return a context that makes the device of `h` current, because Triton launches kernels on the current device.

    The Triton interpreter accepts CPU tensors, for which the device index -1 has no effect.
    """
    return torch.cuda.device(h.device if h.is_cuda else -1)


def compute_similarity(h: Tensor, gamma: float) -> Tensor:
    """Return S, the RBF kernel of every pair of units averaged over the samples."""
    sample_count, unit_count = h.shape
    similarity, tile_count = h.new_empty(unit_count, unit_count), triton.cdiv(unit_count, TILE_SIZE)
    with _select_device(h):
        compute_similarity_tile[tile_count, tile_count](
            h.contiguous(), similarity, sample_count, unit_count, gamma, TILE_SIZE
        )
    return similarity


def compute_similarity_gradient(h: Tensor, weights: Tensor, gamma: float, scale: float) -> Tensor:
    """Return the gradient of `scale` times the sum of weights_nm S_nm over n > m. `weights` must be symmetric."""
    sample_count, unit_count = h.shape
    grad, grad_scale = h.new_empty(sample_count, unit_count), -2 * gamma * scale / sample_count
    weights = weights if weights.is_contiguous() else weights.mT.contiguous()
    with _select_device(h):
        grid = triton.cdiv(sample_count, ROWS_PER_PROGRAM), triton.cdiv(unit_count, TILE_SIZE)
        compute_gradient_tile[grid](
            h.contiguous(), weights, grad, sample_count, unit_count, gamma, grad_scale, ROWS_PER_PROGRAM, TILE_SIZE
        )
    return grad


def compute_similarity_sum(h: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """Return the sum of the off-diagonal entries of S, and its gradient with respect to `h`."""
    sample_count, unit_count = h.shape
    if unit_count > _MAX_UNIT_COUNT:
        return blockwise.compute_similarity_sum(h, gamma)
    kernel_sums, grad, padded_width = (
        h.new_empty(sample_count),
        h.new_empty(sample_count, unit_count),
        triton.next_power_of_2(unit_count),
    )
    with _select_device(h):
        warp_count = max(1, min(16, padded_width // 256))
        compute_sample_sum[sample_count,](
            h.contiguous(),
            kernel_sums,
            grad,
            unit_count,
            gamma**0.5,
            1 / sample_count,
            padded_width,
            num_warps=warp_count,
        )
    return kernel_sums.sum(), grad
