"""The mean and the variance of each column of the teacher's output, against which squared errors are measured."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

# A column is constant if its standard deviation is at most this many rounding errors of its mean.
_ROUNDING_ERROR_COUNT = 8
# A probability that stays within the margin of 0 or 1 is measured against at least this variance.
_SATURATION_MARGIN, _MIN_PROBABILITY_VARIANCE = 0.01, 1e-6
# The variance against which a constant column is measured is at least this multiple of that of its rounding errors.
_CONSTANT_VARIANCE_FACTOR = 1e4


@dataclass(frozen=True)
class ColumnStatistics:
    """The teacher's statistics for each column of an output. With a variable column count, each has one entry.

    Attributes:
        mean: The mean of each column.
        variance: The variance of each column.
        variance_offset: The amount that is added to the variance of a constant column or of a saturated probability.
    """

    mean: Tensor
    variance: Tensor
    variance_offset: Tensor

    @property
    def adjusted_variance(self) -> Tensor:
        """The positive variance against which each column's squared error is measured."""
        return self.variance + self.variance_offset

    def fit_column_count(self, column_count: int) -> "ColumnStatistics":
        """Return statistics that apply to `column_count` columns: these, or their average if the count differs."""
        if len(self.mean) == column_count:
            return self
        return ColumnStatistics(
            *(values.mean(0, keepdim=True) for values in (self.mean, self.variance, self.variance_offset))
        )


def _compute_column_moments(rows_by_batch: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance of each column, or of all columns if the batches differ in column count."""
    batch_moments = [(len(rows), *torch.var_mean(rows, 0, correction=0)) for rows in rows_by_batch if len(rows)]
    row_counts = torch.cat([torch.full_like(mean, row_count) for row_count, _, mean in batch_moments])
    variances = torch.cat([variance for _, variance, _ in batch_moments])
    means = torch.cat([mean for _, _, mean in batch_moments])
    column_counts = {len(mean) for _, _, mean in batch_moments}
    shape = (-1, column_counts.pop() if len(column_counts) == 1 else 1)
    row_counts, variances, means = row_counts.view(shape), variances.view(shape), means.view(shape)
    weights = row_counts / row_counts.sum(0)
    mean = means[0] + (weights * (means - means[0])).sum(0)
    return mean, (weights * (variances + (means - mean).square())).sum(0)


def compute_column_statistics(rows_by_batch: Iterable[Tensor], has_probability_columns: bool) -> ColumnStatistics:
    """Return the statistics of the rows, with a positive `adjusted_variance` for every column.

    A constant column has no scale of its own, so it takes the smallest variance among the other columns. If
    `has_probability_columns` is set, the same applies with a fixed variance to a class that never or always occurs.
    """
    mean, variance = _compute_column_moments(rows_by_batch)
    rounding_variance = (_ROUNDING_ERROR_COUNT * torch.finfo(mean.dtype).eps * mean).square()
    is_constant = variance <= rounding_variance
    fallback_variance = (mean.square().mean() or 1.0) if is_constant.all() else variance[~is_constant].min()
    min_variance = (_CONSTANT_VARIANCE_FACTOR * rounding_variance).clamp_min(fallback_variance) * is_constant
    if has_probability_columns:
        is_saturated = (mean >= 0) & (mean <= 1) & (torch.minimum(mean, 1 - mean) < _SATURATION_MARGIN)
        min_variance = torch.where(is_saturated, _MIN_PROBABILITY_VARIANCE, min_variance)
    return ColumnStatistics(mean, variance, (min_variance - variance).clamp_min(0))
