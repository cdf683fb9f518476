"""The RBF reductions for float32 CPU tensors, computed by the numba kernels."""

import math

import numpy as np
import torch
from torch import Tensor

from unalike.kernels import block_pairs, gauss_transform, pairs
from unalike.kernels.pairs import LANE_COUNT, TILE_SIZE, Float32Array
from unalike.kernels.threads import run_parallel

# From this layer width on, the fast Gauss transform is faster than iterating over all pairs.
_MIN_GAUSS_TRANSFORM_UNIT_COUNT = 320
# These cost estimates only determine how many chunks the work is split into.
_SECONDS_PER_PAIR = 2e-10
_SECONDS_PER_BINNED_UNIT = 8e-9
_SECONDS_PER_COPIED_ELEMENT = 5e-10


def _is_finite(h: Float32Array) -> bool:
    # The kernels would flush NaN to zero or use it as an index.
    return math.isfinite(float(h.max()) - float(h.min()))


def _run_pairwise_kernel(
    h: Float32Array, gamma: float, weights: Float32Array, scale: float
) -> tuple[Float32Array, Float32Array]:
    """Return the per-sample kernel sums and the gradient that `pairs.compute_sums_and_gradient` computes."""
    sample_count, unit_count = h.shape
    block_count = math.ceil(sample_count / LANE_COUNT)
    kernel_sums, grad = np.empty(block_count * LANE_COUNT, np.float32), np.empty_like(h)
    seconds = _SECONDS_PER_PAIR * sample_count * unit_count**2 / 2
    arguments = h, gamma, weights, scale, kernel_sums, grad
    run_parallel(pairs.compute_sums_and_gradient, *arguments, task_count=block_count, estimated_seconds=seconds)
    return kernel_sums[:sample_count], grad


def _get_contiguous_array(tensor: Tensor) -> Float32Array:
    return np.ascontiguousarray(tensor.numpy(force=True))


def compute_similarity(h: Tensor, gamma: float) -> Tensor:
    """Return S, the RBF kernel of every pair of units averaged over the samples."""
    x = _get_contiguous_array(h)
    sample_count, unit_count = x.shape
    if not _is_finite(x):
        return h.new_full((unit_count, unit_count), math.nan)
    packed_h = pairs.pack_samples(x, gamma, 0, math.ceil(sample_count / LANE_COUNT) * LANE_COUNT)
    similarity = h.new_empty(unit_count, unit_count)
    seconds = _SECONDS_PER_PAIR * sample_count * unit_count**2 / 2
    arguments, tile_count = (packed_h, gamma, sample_count, similarity.numpy()), math.ceil(unit_count / TILE_SIZE)
    run_parallel(pairs.fill_similarity_tiles, *arguments, task_count=tile_count, estimated_seconds=seconds)
    return similarity


def compute_similarity_gradient(h: Tensor, weights: Tensor, gamma: float, scale: float) -> Tensor:
    """Return the gradient of `scale` times the sum of weights_nm S_nm over n > m. `weights` must be symmetric."""
    x = _get_contiguous_array(h)
    if not _is_finite(x):
        return h.new_full(h.shape, math.nan)
    # LAPACK returns column-major matrices. A symmetric matrix equals its transpose, which avoids a copy.
    weights = weights if weights.is_contiguous() else weights.mT
    return torch.from_numpy(_run_pairwise_kernel(x, gamma, _get_contiguous_array(weights), scale / len(x))[1])


def compute_similarity_sum(h: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """Return the sum of the off-diagonal entries of S, and its gradient with respect to `h`."""
    x = _get_contiguous_array(h)
    sample_count, unit_count = x.shape
    if not _is_finite(x):
        return h.new_full((), math.nan), h.new_full(h.shape, math.nan)
    scale = 2.0 / sample_count
    uniform_weights = np.ones((1, unit_count), np.float32)
    if unit_count < _MIN_GAUSS_TRANSFORM_UNIT_COUNT:
        kernel_sums, grad = _run_pairwise_kernel(x, gamma, uniform_weights, scale)
    else:
        kernel_sums, grad = np.empty(sample_count, np.float32), np.empty_like(x)
        seconds = _SECONDS_PER_BINNED_UNIT * x.size
        arguments = x, gamma, scale, kernel_sums, grad
        run_parallel(gauss_transform.transform_samples, *arguments, task_count=sample_count, estimated_seconds=seconds)
        skipped_indices = np.flatnonzero(kernel_sums < 0)
        if len(skipped_indices):
            kernel_sums[skipped_indices], grad[skipped_indices] = _run_pairwise_kernel(
                x[skipped_indices], gamma, uniform_weights, scale
            )
    value = np.array(kernel_sums.sum(dtype=np.float64) * scale, np.float32)
    return torch.from_numpy(value), torch.from_numpy(grad)


def compute_block_logdet(h: Tensor, block_size: int, gamma: float, eps: float) -> tuple[Tensor, Tensor]:
    """Return the sum of -log det(S + eps I) over sorted blocks of `block_size` units, and its gradient."""
    x = _get_contiguous_array(h)
    sample_count, unit_count = x.shape
    sort_keys = block_pairs.compute_alternating_sums(x)
    unit_order = sort_keys.argsort(kind="stable")
    # NaN and infinity sort to the ends. Without this check, an infinite unit would count as dissimilar to all others.
    if not math.isfinite(float(sort_keys[unit_order[-1]]) - float(sort_keys[unit_order[0]])):
        return h.new_full((), math.nan), h.new_full(h.shape, math.nan)
    panels, grad = (
        np.empty((math.ceil(sample_count / LANE_COUNT), unit_count, LANE_COUNT), np.float32),
        np.empty_like(x),
    )
    values = np.empty(math.ceil(unit_count / block_size), np.float32)
    copy_seconds, pair_seconds = _SECONDS_PER_COPIED_ELEMENT * x.size, _SECONDS_PER_PAIR * block_size * x.size
    run_parallel(block_pairs.pack_panels, x, panels, task_count=len(panels), estimated_seconds=copy_seconds)
    arguments = panels, unit_order, block_size, sample_count, gamma, eps, values
    run_parallel(block_pairs.compute_block_logdets, *arguments, task_count=len(values), estimated_seconds=pair_seconds)
    run_parallel(block_pairs.unpack_panels, panels, grad, task_count=len(panels), estimated_seconds=copy_seconds)
    return torch.from_numpy(np.array(values.sum(dtype=np.float64), np.float32)), torch.from_numpy(grad)
