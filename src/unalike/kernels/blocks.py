"""The log-determinant of the similarity matrices of blocks of units, at a cost that is linear in the layer width.

The kernel is the Cauchy kernel 1 / (1 + gamma d^2), which is cheaper to evaluate than an exponential.
"""

import torch
from torch import Tensor

from unalike.kernels import blockwise

BLOCK_SIZE = 16
EPS = 1e-3


def _compute_unit_order(h: Tensor, row_mask: Tensor | None) -> Tensor:
    """Return the unit indices sorted by the alternating sum of the selected rows.

    The rows of a batch are random, so the sum is a random projection: the blocks differ between batches, and similar
    units tend to be in the same block.
    """
    if row_mask is None:
        signs = h.new_ones(len(h))
        signs[1::2] = -1
    else:
        signs = (2 * (row_mask.cumsum(0) % 2) - 1).mul_(row_mask).to(h.dtype)
    return (signs @ h).argsort(stable=True)


def _compute_batched_logdet(x: Tensor, sample_weights: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """Return the summed -log det(S + eps I) of the (samples, blocks, units) features `x`, and its gradient."""
    difference = x[..., None] - x[..., None, :]
    kernel = difference.square().mul_(gamma).add_(1).reciprocal_()
    weighted_kernel = kernel * sample_weights[:, None, None, None]
    matrix = weighted_kernel.sum(0)
    identity = torch.eye(x.shape[2], dtype=x.dtype, device=x.device)
    factor, _ = torch.linalg.cholesky_ex(matrix.mul_(1 - identity).add_(identity, alpha=1 + EPS))
    inverse_factor = torch.linalg.solve_triangular(factor, identity, upper=False)
    grad = weighted_kernel.mul_(difference).mul_(kernel).mul_(inverse_factor.mT @ inverse_factor).sum(3)
    return -2 * factor.diagonal(dim1=1, dim2=2).log().sum(), grad.mul_(4 * gamma)


def _compute_with_torch(h: Tensor, unit_order: Tensor, gamma: float, row_mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Compute `compute_block_logdet` for any device and dtype, in bounded memory and without host synchronization."""
    if row_mask is None:
        sample_weights = h.new_full((len(h),), 1 / len(h))
    else:
        sample_weights = row_mask.to(h.dtype) / row_mask.sum().clamp_min(1)
    chunk_size = BLOCK_SIZE * max(1, blockwise.get_max_block_elements(h) // (len(h) * BLOCK_SIZE**2))
    remainder_start = len(unit_order) // BLOCK_SIZE * BLOCK_SIZE
    value, grad = h.new_zeros(()), torch.empty_like(h)
    for unit_indices in (*unit_order[:remainder_start].split(chunk_size), unit_order[remainder_start:]):
        if len(unit_indices):
            x = h.index_select(1, unit_indices).unflatten(1, (-1, min(BLOCK_SIZE, len(unit_indices))))
            chunk_value, chunk_grad = _compute_batched_logdet(x, sample_weights, gamma)
            value += chunk_value
            grad.index_copy_(1, unit_indices, chunk_grad.flatten(1))
    return value, grad


def compute_block_logdet(h: Tensor, gamma: float, row_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the sum of -log det(S + eps I) over the blocks, and its gradient with respect to `h`."""
    if h.is_cpu and h.dtype == torch.float32 and row_mask is None:
        from unalike.kernels import cpu  # Imported lazily, because importing numba is slow.

        return cpu.compute_block_logdet(h, BLOCK_SIZE, gamma, EPS)
    if row_mask is not None:
        h = h.masked_fill(~row_mask[:, None], 0)
    return _compute_with_torch(h, _compute_unit_order(h, row_mask), gamma, row_mask)
