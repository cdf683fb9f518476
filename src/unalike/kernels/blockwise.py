"""The RBF reductions in PyTorch operations, for any device and for float64, computed in blocks of bounded size."""

from collections.abc import Iterator

import torch
from torch import Tensor

# A block fits in the CPU cache. On other devices it is large enough to amortize the kernel launch overhead.
_CPU_BLOCK_ELEMENTS = 2**18
_DEVICE_BLOCK_ELEMENTS = 2**24


def get_max_block_elements(h: Tensor) -> int:
    """Return the maximum element count of a temporary tensor on the device of `h`."""
    return _CPU_BLOCK_ELEMENTS if h.is_cpu else _DEVICE_BLOCK_ELEMENTS


def _iter_blocks(h: Tensor, gamma: float) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Yield a slice of samples j, a slice of units n, the differences h_jn - h_jm, and their kernel values.

    The kernel value is set to 0 where n = m.
    """
    sample_count, unit_count = h.shape
    block_height = min(sample_count, max(1, get_max_block_elements(h) // unit_count))
    block_width = max(1, get_max_block_elements(h) // (block_height * unit_count))
    for j in range(0, sample_count, block_height):
        for n in range(0, unit_count, block_width):
            row_slice, column_slice = slice(j, j + block_height), slice(n, n + block_width)
            difference = h[row_slice, column_slice, None] - h[row_slice, None, :]
            kernel = difference.square().mul_(-gamma).exp_()
            kernel.diagonal(n, 1, 2).mul_(0)  # Unlike `zero_`, the multiplication propagates NaN.
            yield row_slice, column_slice, difference, kernel


def compute_similarity(h: Tensor, gamma: float) -> Tensor:
    """Return S, the RBF kernel of every pair of units averaged over the samples."""
    similarity = h.new_zeros(h.shape[1], h.shape[1])
    for _, column_slice, _, kernel in _iter_blocks(h, gamma):
        similarity[column_slice] += kernel.sum(0)
    similarity.div_(len(h)).diagonal().add_(1)
    return similarity


def compute_similarity_gradient(h: Tensor, weights: Tensor, gamma: float, scale: float) -> Tensor:
    """Return the gradient of `scale` times the sum of weights_nm S_nm over n > m. `weights` must be symmetric."""
    grad = h.new_empty(h.shape)
    for row_slice, column_slice, difference, kernel in _iter_blocks(h, gamma):
        grad[row_slice, column_slice] = kernel.mul_(difference).mul_(weights[column_slice]).sum(2)
    return grad.mul_(-2 * gamma * scale / len(h))


def compute_similarity_sum(h: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """Return the sum of the off-diagonal entries of S, and its gradient with respect to `h`."""
    kernel_sums, grad = h.new_empty(h.shape), h.new_empty(h.shape)
    for row_slice, column_slice, difference, kernel in _iter_blocks(h, gamma):
        kernel_sums[row_slice, column_slice] = kernel.sum(2)
        grad[row_slice, column_slice] = kernel.mul_(difference).sum(2)
    return torch.sum(kernel_sums) / len(h), grad.mul_(-4 * gamma / len(h))
