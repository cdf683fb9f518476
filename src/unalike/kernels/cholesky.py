"""The log-determinant and inverse of a positive definite matrix."""

import math

import numpy as np
import torch
from torch import Tensor

# Above this size, blocked matrix products are up to twice as fast as LAPACK's routines on the CPU.
_MAX_LAPACK_SIZE = 600
# Up to this size, a single numba call is faster than both.
_MAX_SWEEP_SIZE = 200
_BLOCK_SIZE = 128


def _factorize_with_lapack(matrix: Tensor, with_inverse: bool) -> tuple[Tensor, Tensor | None] | None:
    """Return the diagonal of the Cholesky factor and the inverse of `matrix`, or None if the factorization fails."""
    factor, error_code = torch.linalg.cholesky_ex(matrix)
    if error_code:
        return None
    return factor.diagonal(), torch.cholesky_inverse(factor) if with_inverse else None


def _factorize_in_blocks(matrix: Tensor, with_inverse: bool) -> tuple[Tensor, Tensor | None] | None:
    """Compute the result of `_factorize_with_lapack` in place, with blocked matrix products.

    The lower triangle is overwritten with the factor L, then with its inverse X, and finally the full matrix with X'X.
    """
    size = len(matrix)
    block_bounds = [(i, min(i + _BLOCK_SIZE, size)) for i in range(0, size, _BLOCK_SIZE)]
    identity = torch.eye(_BLOCK_SIZE, dtype=matrix.dtype)
    diagonal = matrix.new_empty(size)
    for i, j in block_bounds:
        matrix[i:, i:j].addmm_(matrix[i:, :i], matrix[i:j, :i].T, alpha=-1)
        factor, error_code = torch.linalg.cholesky_ex(matrix[i:j, i:j])
        if error_code:
            return None
        diagonal[i:j] = factor.diagonal()
        matrix[i:j, i:j] = torch.linalg.solve_triangular(factor, identity[: j - i, : j - i], upper=False)
        matrix[j:, i:j] = matrix[j:, i:j] @ matrix[i:j, i:j].T
    if not with_inverse:
        return diagonal, None
    for i, j in block_bounds:
        matrix[i:j, :i] = matrix[i:j, i:j] @ matrix[i:j, :i]
        matrix[j:, :i].addmm_(matrix[j:, i:j], matrix[i:j, :i], alpha=-1)
        matrix[j:, i:j] = matrix[j:, i:j] @ -matrix[i:j, i:j]
    for i, j in block_bounds:
        block_row = matrix[i:, i:j].T @ matrix[i:, :j]
        matrix[i:j, :j] = block_row
        matrix[:i, i:j] = block_row[:, :i].T
    return diagonal, matrix


def _compute_logdet_without_sync(matrix: Tensor, with_inverse: bool) -> tuple[Tensor, Tensor | None]:
    """Return the log-determinant, which is -inf for a singular `matrix`, and the inverse.

    Reading the error code or calling `cholesky_inverse` would synchronize the host with the device.
    """
    factor, error_code = torch.linalg.cholesky_ex(matrix)
    factor = factor.masked_fill_(error_code != 0, math.nan)
    logdet = (2 * factor.diagonal().log().sum()).masked_fill((error_code != 0) & matrix.isfinite().all(), -math.inf)
    if not with_inverse:
        return logdet, None
    identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    inverse_factor = torch.linalg.solve_triangular(factor, identity, upper=False)
    return logdet, torch.linalg.solve_triangular(factor.mT, inverse_factor, upper=True)


def compute_logdet(matrix: Tensor, with_inverse: bool) -> tuple[Tensor, Tensor | None] | None:
    """Return the log-determinant and the inverse of the contiguous `matrix`, which may be overwritten.

    The inverse may be None unless `with_inverse` is True. If the factorization fails, the result is None on the CPU
    and non-finite on other devices.
    """
    if not matrix.is_cpu:
        return _compute_logdet_without_sync(matrix, with_inverse)
    if len(matrix) <= _MAX_SWEEP_SIZE and matrix.dtype == torch.float32:
        from unalike.kernels import sweep  # Imported lazily, because importing numba is slow.

        logdet = sweep.invert_matrix(matrix.numpy())
        return None if math.isnan(logdet) else (torch.from_numpy(np.array(logdet, np.float32)), matrix)
    factorize = _factorize_in_blocks if len(matrix) > _MAX_LAPACK_SIZE else _factorize_with_lapack
    factorization = factorize(matrix, with_inverse)
    return None if factorization is None else (2 * factorization[0].log().sum(), factorization[1])
