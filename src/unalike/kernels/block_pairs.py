"""CPU kernels that iterate over the unit pairs within blocks, with 16 samples per SIMD vector.

The features are repacked into panels. A panel holds 16 samples of every unit in a (units, 16) array, so that a block
can gather its units in any order with one cache line per unit.
"""

import math

import numpy as np
from numpy.typing import NDArray

from unalike.kernels.jit import compile_kernel
from unalike.kernels.pairs import LANE_COUNT, Float32Array
from unalike.kernels.simd import load_vector, make_zero_vector, reduce_sum, store_vector, transpose_tile
from unalike.kernels.sweep import invert_matrix


@compile_kernel()
def _get_panel_extent(sample_count: int, unit_count: int, panel: int) -> tuple[int, int]:
    """Return the sample count of `panel`, and the number of its units that lie in complete 16 x 16 tiles."""
    panel_sample_count = min(LANE_COUNT, sample_count - panel * LANE_COUNT)
    return panel_sample_count, unit_count // LANE_COUNT * LANE_COUNT if panel_sample_count == LANE_COUNT else 0


@compile_kernel()
def pack_panels(h: Float32Array, panels: Float32Array, start: int, stop: int) -> None:
    """Fill `panels[start:stop]` from the (samples, units) features `h`, padding the last panel with zeros."""
    sample_count, unit_count = h.shape
    for panel in range(start, stop):
        panel_sample_count, tiled_unit_count = _get_panel_extent(sample_count, unit_count, panel)
        for n in range(0, tiled_unit_count, LANE_COUNT):
            h_offset, panel_offset = panel * LANE_COUNT * unit_count + n, (panel * unit_count + n) * LANE_COUNT
            transpose_tile(h, h_offset, unit_count, panels, panel_offset, LANE_COUNT)
        for n in range(tiled_unit_count, unit_count):
            for j in range(LANE_COUNT):
                panels[panel, n, j] = h[panel * LANE_COUNT + j, n] if j < panel_sample_count else 0


@compile_kernel()
def unpack_panels(panels: Float32Array, h: Float32Array, start: int, stop: int) -> None:
    """Copy `panels[start:stop]` into the (samples, units) array `h`. This is the inverse of `pack_panels`."""
    sample_count, unit_count = h.shape
    for panel in range(start, stop):
        panel_sample_count, tiled_unit_count = _get_panel_extent(sample_count, unit_count, panel)
        for n in range(0, tiled_unit_count, LANE_COUNT):
            h_offset, panel_offset = panel * LANE_COUNT * unit_count + n, (panel * unit_count + n) * LANE_COUNT
            transpose_tile(panels, panel_offset, LANE_COUNT, h, h_offset, unit_count)
        for n in range(tiled_unit_count, unit_count):
            for j in range(panel_sample_count):
                h[panel * LANE_COUNT + j, n] = panels[panel, n, j]


@compile_kernel()
def compute_alternating_sums(h: Float32Array) -> Float32Array:
    """Return h[0] - h[1] + h[2] - ..., which has one entry per unit."""
    sums = np.zeros(h.shape[1], np.float32)
    for i in range(len(h)):
        sign = np.float32(1 - 2 * (i % 2))
        for n in range(len(sums)):
            sums[n] += sign * h[i, n]
    return sums


@compile_kernel()
def _compute_block_similarity(
    x: Float32Array, sample_count: int, eps: float, derivatives: Float32Array
) -> Float32Array:
    """Return the lower triangle of S + eps I for the (units, padded samples) block `x`, with gamma = 1.

    For each pair with difference d and kernel value k = 1 / (1 + d^2), k^2 d is written to `derivatives`.
    """
    unit_count, stride = x.shape
    ones = make_zero_vector(x) + 1
    matrix = np.empty((unit_count, unit_count), np.float32)
    pair_index = 0
    for n in range(unit_count):
        matrix[n, n] = 1 + eps
        for m in range(n):
            kernel_sums = make_zero_vector(x)
            for j in range(0, stride, LANE_COUNT):
                d = load_vector(x, n * stride + j) - load_vector(x, m * stride + j)
                k = ones / (d * d + ones)
                kernel_sums = kernel_sums + k
                store_vector(derivatives, pair_index * stride + j, k * d * k)
            # Each padding sample contributed a kernel value of 1.
            matrix[n, m] = (reduce_sum(kernel_sums) - (stride - sample_count)) / sample_count
            pair_index += 1
    return matrix


@compile_kernel()
def compute_block_logdets(
    panels: Float32Array,
    unit_order: NDArray[np.int64],
    block_size: int,
    sample_count: int,
    gamma: float,
    eps: float,
    values: Float32Array,
    start: int,
    stop: int,
) -> None:
    """Write -log det(S + eps I) of blocks `start` to `stop` into `values`.

    A block is `block_size` consecutive units of `unit_order`. Its features in `panels` are overwritten with the
    gradient.
    """
    panel_count, unit_count, _ = panels.shape
    stride = panel_count * LANE_COUNT
    block_buffer = np.empty((block_size, stride), np.float32)
    derivatives = np.empty((block_size * (block_size - 1) // 2, stride), np.float32)
    sqrt_gamma = np.float32(math.sqrt(gamma))
    grad_scale = np.float32(4 * sqrt_gamma / sample_count)
    for block in range(start, stop):
        unit_indices = unit_order[block * block_size : (block + 1) * block_size]
        x = block_buffer[: len(unit_indices)]
        for n, unit in enumerate(unit_indices):
            for panel in range(panel_count):
                features = load_vector(panels, (panel * unit_count + unit) * LANE_COUNT)
                store_vector(x, n * stride + panel * LANE_COUNT, features * sqrt_gamma)
        matrix = _compute_block_similarity(x, sample_count, eps, derivatives)
        values[block] = -invert_matrix(matrix)
        grad = x
        grad[:] = 0
        pair_index = 0
        for n in range(len(unit_indices)):
            for m in range(n):
                weight = matrix[n, m] * grad_scale
                for j in range(0, stride, LANE_COUNT):
                    pair_grad = load_vector(derivatives, pair_index * stride + j) * weight
                    store_vector(grad, n * stride + j, load_vector(grad, n * stride + j) + pair_grad)
                    store_vector(grad, m * stride + j, load_vector(grad, m * stride + j) - pair_grad)
                pair_index += 1
        for n, unit in enumerate(unit_indices):
            for panel in range(panel_count):
                unit_grad = load_vector(grad, n * stride + panel * LANE_COUNT)
                store_vector(panels, (panel * unit_count + unit) * LANE_COUNT, unit_grad)
