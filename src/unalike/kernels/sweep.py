"""Invert a small positive definite matrix by symmetric Gauss-Jordan sweeps, without LAPACK's per-call overhead."""

import math

import numpy as np

from unalike.kernels.jit import compile_kernel
from unalike.kernels.pairs import LANE_COUNT, Float32Array
from unalike.kernels.simd import load_vector, store_vector


@compile_kernel(error_model="numpy")
def invert_matrix(matrix: Float32Array) -> float:
    """Overwrite `matrix` with its inverse and return its log-determinant, or NaN if a pivot is not positive."""
    size = len(matrix)
    # The row stride is an odd number of vectors. Otherwise, all entries of a column would map to the same cache sets.
    stride = (-(-size // LANE_COUNT) | 1) * LANE_COUNT
    triangle, pivot_column = np.zeros((size, stride), np.float32), np.zeros(stride, np.float32)
    for i in range(size):
        for j in range(i + 1):
            triangle[i, j] = matrix[i, j]
    logdet = 0.0
    for k in range(size):
        for i in range(size):
            pivot_column[i] = triangle[max(i, k), min(i, k)]
        if not 0 < pivot_column[k] < np.inf:
            return math.nan
        logdet += math.log(pivot_column[k])
        inverse_pivot = np.float32(1) / pivot_column[k]
        for j in range(0, size, LANE_COUNT):
            multipliers = load_vector(pivot_column, j) * inverse_pivot
            for i in range(j, size):
                offset = i * stride + j
                store_vector(triangle, offset, load_vector(triangle, offset) - multipliers * pivot_column[i])
        for i in range(size):
            triangle[max(i, k), min(i, k)] = pivot_column[i] * inverse_pivot
        triangle[k, k] = -inverse_pivot
    for i in range(size):
        for j in range(i + 1):
            matrix[i, j] = matrix[j, i] = -triangle[i, j]
    return logdet
