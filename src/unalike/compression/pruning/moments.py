"""Weighted second moments of a layer's rows, accumulated by batch, and their damped factorization."""

import torch
from torch import Tensor

from unalike.errors import InputError
from unalike.kernels.precision import cast_to_float64

# A Gram matrix is symmetric, so only its blocks on and above the diagonal are computed.
_BLOCK_SIZE = 512
# A rarely active input is damped as if it had this fraction of the median variance.
_VARIANCE_FLOOR = 0.01
_MAX_CHOLESKY_ATTEMPTS = 16


def sample_rows_by_weight(row_weights: Tensor, row_budget: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Sample about `row_budget` rows at most, with probabilities proportional to `row_weights`.

    Returns:
        The indices of the sampled rows, and their weights divided by their probabilities, which keeps sums unbiased.
    """
    probabilities = (row_weights > 0).float()
    if probabilities.sum() > row_budget:
        probabilities = (row_weights * (row_budget / row_weights.sum())).clamp(max=1)
    random_keys = torch.rand(len(row_weights), generator=generator).to(row_weights.device)
    row_indices = (random_keys < probabilities).nonzero()[:, 0]
    return row_indices, row_weights[row_indices] / probabilities[row_indices]


class Moments:
    """The sums X'DX and X'DY for rows X, targets Y and a diagonal matrix D of row weights.

    Args:
        origin: For a layer with an intercept, a point near the mean of the rows, and otherwise None. X is then
            shifted by it, so that a large offset causes no cancellation, and receives a final column of ones.

    Attributes:
        cross_products: X'DY, or 0.0 if no targets were added.
        weight_sum: The trace of D.
    """

    def __init__(self, origin: Tensor | None) -> None:
        self.origin = origin
        self.cross_products: Tensor | float = 0.0
        self.weight_sum = 0.0
        self._squared_weight_sum = 0.0
        self._gram: Tensor | None = None

    def add_rows(self, rows: Tensor, row_weights: Tensor, targets: Tensor | None = None) -> None:
        """Accumulate `rows` and their `targets`, weighted by `row_weights`."""
        root_weights = row_weights.sqrt()[:, None].to(rows)
        if self.origin is None:
            weighted_rows = rows * root_weights
        else:
            weighted_rows = torch.cat([(rows - self.origin).mul_(root_weights), root_weights], 1)
        column_count = weighted_rows.shape[1]
        if self._gram is None:
            self._gram = weighted_rows.new_zeros(column_count, column_count)
        for start in range(0, column_count, _BLOCK_SIZE):
            block = slice(start, start + _BLOCK_SIZE)
            self._gram[block, start:].addmm_(weighted_rows[:, block].T, weighted_rows[:, start:])
        if targets is not None:
            self.cross_products = self.cross_products + weighted_rows.T @ (targets * root_weights)
        self.weight_sum += float(row_weights.sum())
        self._squared_weight_sum += float(cast_to_float64(row_weights).square().sum())

    @property
    def effective_row_count(self) -> float:
        """The effective sample size of the weighted rows."""
        return self.weight_sum**2 / self._squared_weight_sum

    def get_gram_matrix(self) -> Tensor:
        """Return X'DX. It is the accumulator itself, so that a wide layer's matrix is in memory only once."""
        assert self._gram is not None
        for start in range(_BLOCK_SIZE, len(self._gram), _BLOCK_SIZE):
            block = slice(start - _BLOCK_SIZE, start)
            self._gram[start:, block] = self._gram[block, start:].T
        return self._gram


def compute_damping_scale(variances: Tensor) -> Tensor:
    """Return the value by which a ridge coefficient is multiplied for each input: its variance plus a floor."""
    nonzero_variances = variances[variances > 1e-10 * variances.max()]
    return variances.clamp_min(0) + (_VARIANCE_FLOOR * nonzero_variances.median() if len(nonzero_variances) else 1.0)


def compute_damped_cholesky(gram: Tensor, damping: Tensor) -> Tensor:
    """Return the Cholesky factor of `gram` with `damping` added to its diagonal, in the dtype of `damping`.

    If rounding makes the factorization fail, it is retried with ten times the damping.
    """
    factor = damping.new_empty(gram.shape).mT  # LAPACK factorizes a column-major matrix in place.
    for _ in range(_MAX_CHOLESKY_ATTEMPTS):
        factor.mT.copy_(gram.to(factor.device)).diagonal()[: len(damping)].add_(damping)
        _, error_code = torch.linalg.cholesky_ex(factor, out=(factor, factor.new_empty((), dtype=torch.int32)))
        if not error_code:
            return factor
        damping = 10 * damping
    raise InputError("The model's activations on this data are not all finite, or their squares overflow.")
