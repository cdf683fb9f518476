"""CPU kernels that iterate over all pairs of units, with 16 samples per SIMD vector.

Each kernel processes the tasks `start` to `stop`, so that parallel threads never write to the same output element.
For a pair of units n and m, d is their difference and k is the RBF kernel value.
"""

import math

import numpy as np
from numpy.typing import NDArray

from unalike.kernels.jit import compile_kernel
from unalike.kernels.simd import compute_exp2, load_vector, make_zero_vector, reduce_sum, store_vector

Float32Array = NDArray[np.float32]

LANE_COUNT = 16
# This many units are processed together, so that their samples remain in the L1 cache.
TILE_SIZE = 16
LOG2_E = math.log2(math.e)


@compile_kernel()
def pack_samples(h: Float32Array, gamma: float, start: int, padded_count: int) -> Float32Array:
    """Return `padded_count` samples of `h` from `start` on, transposed to (units, padded_count).

    In the padding after the last sample, the units are spaced so far apart that their kernel values are 0.
    """
    sample_count, unit_count = h.shape
    packed_h = np.empty((unit_count, padded_count), np.float32)
    padding_spacing = 16.0 / math.sqrt(gamma)
    for vector_start in range(0, padded_count, LANE_COUNT):
        for n in range(unit_count):
            for j in range(vector_start, vector_start + LANE_COUNT):
                packed_h[n, j] = h[start + j, n] if start + j < sample_count else n * padding_spacing
    return packed_h


@compile_kernel()
def fill_similarity_tiles(
    packed_h: Float32Array, gamma: float, sample_count: int, out: Float32Array, start: int, stop: int
) -> None:
    """Write the rows of S in tiles `start` to `stop` to `out`, up to the diagonal, and their transposed entries."""
    unit_count, stride = packed_h.shape
    exponent_scale = -gamma * LOG2_E
    sample_weight = 1.0 / sample_count
    # Tiles are numbered from the last row, so that the most expensive ones are scheduled first.
    for tile in range(start, stop):
        tile_end = unit_count - tile * TILE_SIZE
        tile_start = max(tile_end - TILE_SIZE, 0)
        for m in range(tile_end):
            for n in range(max(tile_start, m + 1), tile_end):
                kernel_sums = make_zero_vector(packed_h)
                for j in range(0, stride, LANE_COUNT):
                    d = load_vector(packed_h, n * stride + j) - load_vector(packed_h, m * stride + j)
                    kernel_sums = kernel_sums + compute_exp2(d * d, exponent_scale)
                out[n, m] = out[m, n] = reduce_sum(kernel_sums) * sample_weight
        for n in range(tile_start, tile_end):
            out[n, n] = 1.0


@compile_kernel()
def compute_sums_and_gradient(
    h: Float32Array,
    gamma: float,
    weights: Float32Array,
    scale: float,
    kernel_sums: Float32Array,
    grad: Float32Array,
    start: int,
    stop: int,
) -> None:
    """Compute the kernel sum over n > m and its gradient for each sample in the 16-sample blocks `start` to `stop`.

    `grad` receives the gradient of `scale` times the sum weighted by the lower triangle of `weights`. A `weights` with
    a single row means uniform weights of 1, and only then does `kernel_sums` receive the sums.
    """
    sample_count, unit_count = h.shape
    exponent_scale = -gamma * LOG2_E
    grad_scale = -2.0 * gamma * scale
    block_grad = np.empty((unit_count, LANE_COUNT), np.float32)
    for block in range(start, stop):
        block_start = block * LANE_COUNT
        packed_h = pack_samples(h, gamma, block_start, LANE_COUNT)
        block_sums = make_zero_vector(h)
        for n in range(unit_count):
            weight_row = weights[min(n, len(weights) - 1)]
            h_n, unit_grad, unit_sums = load_vector(packed_h, n * LANE_COUNT), make_zero_vector(h), make_zero_vector(h)
            for m in range(n):
                d = h_n - load_vector(packed_h, m * LANE_COUNT)
                k = compute_exp2(d * d, exponent_scale)
                # The sum is needed only with uniform weights, so neither case does the other's work.
                if len(weights) == 1:
                    unit_sums = unit_sums + k
                else:
                    d = d * weight_row[m]
                unit_grad = unit_grad + k * d
                store_vector(block_grad, m * LANE_COUNT, load_vector(block_grad, m * LANE_COUNT) - k * d)
            store_vector(block_grad, n * LANE_COUNT, unit_grad)
            block_sums = block_sums + unit_sums
        store_vector(kernel_sums, block_start, block_sums)
        for j in range(min(LANE_COUNT, sample_count - block_start)):
            for n in range(unit_count):
                grad[block_start + j, n] = block_grad[n, j] * grad_scale
