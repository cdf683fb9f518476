"""Confidence intervals for error rates and their differences, and the test for the highest of several rates."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

from unalike.arrays import Array

ALPHA = 0.05


@dataclass(frozen=True)
class ConfidenceIntervals:
    """Independent estimates, each with the distances to the lower and upper limits of its interval."""

    estimates: Array
    lower_margins: Array
    upper_margins: Array

    def __sub__(self, other: "ConfidenceIntervals") -> "ConfidenceIntervals":
        """Return Zou and Donner's intervals for the differences, which preserve the skew of both operands."""
        return ConfidenceIntervals(
            self.estimates - other.estimates,
            np.hypot(self.lower_margins, other.upper_margins),
            np.hypot(self.upper_margins, other.lower_margins),
        )

    def to_columns(self, estimate_name: str, limit_prefix: str) -> dict[str, Array]:
        """Return the table columns `estimate_name`, `limit_prefix` + "low" and `limit_prefix` + "high"."""
        return {
            estimate_name: self.estimates,
            f"{limit_prefix}low": self.estimates - self.lower_margins,
            f"{limit_prefix}high": self.estimates + self.upper_margins,
        }


@dataclass(frozen=True)
class ErrorRates:
    """Each cell's error rate and effective sample size. Both are NaN for a cell without rows."""

    rates: Array
    effective_sizes: Array

    def compute_intervals(self, tail_probability: float) -> ConfidenceIntervals:
        """Return Clopper-Pearson intervals, whose miss rate per tail is at most `tail_probability` at any size."""
        error_counts, correct_counts = self.rates * self.effective_sizes, (1 - self.rates) * self.effective_sizes
        low = np.where(error_counts == 0, 0, betaincinv(error_counts, correct_counts + 1, tail_probability))
        high = np.where(correct_counts == 0, 1, 1 - betaincinv(correct_counts, error_counts + 1, tail_probability))
        return ConfidenceIntervals(self.rates, self.rates - low, high - self.rates)


@dataclass(frozen=True)
class CellRanking:
    """The cells with the highest test error and the largest gap. An index is None if no cell is significant."""

    #: The cells that could have the highest test error, in descending order of their lower confidence limit.
    candidate_indices: Array
    worst_index: int | None
    most_overfit_index: int | None


def _find_maximum_candidates(intervals: ConfidenceIntervals) -> Array:
    """Return the indices of the cells that are not significantly below the cell with the highest lower limit.

    Ranking by the lower limit prevents a small cell with a high but noisy estimate from being the reference.
    """
    valid_indices = np.flatnonzero(~np.isnan(intervals.estimates))
    negated_lower_limits = (intervals.lower_margins - intervals.estimates)[valid_indices]
    ranked_indices = valid_indices[np.argsort(negated_lower_limits, kind="stable")]
    if len(ranked_indices) < 2:
        return ranked_indices[:0]  # A single cell cannot be compared.
    top_index = ranked_indices[0]
    top_interval = ConfidenceIntervals(
        intervals.estimates[top_index], intervals.lower_margins[top_index], intervals.upper_margins[top_index]
    )
    differences = top_interval - intervals
    return ranked_indices[(differences.estimates <= differences.lower_margins)[ranked_indices]]


def identify_worst_cells(test_rates: ErrorRates, train_rates: ErrorRates | None, alpha: float) -> CellRanking:
    """Find the cells whose test error or gap significantly exceeds that of every other cell.

    A Bonferroni correction divides `alpha` among the cells and, if `train_rates` is passed, the two claims.
    """
    tail_probability = alpha / len(test_rates.rates) / (2 if train_rates else 1)
    test_intervals, most_overfit_index = test_rates.compute_intervals(tail_probability), None
    if train_rates:
        gaps = test_intervals - train_rates.compute_intervals(tail_probability)
        gap_candidates = _find_maximum_candidates(gaps)
        if len(gap_candidates) == 1 and (gaps.estimates > gaps.lower_margins)[gap_candidates[0]]:
            most_overfit_index = int(gap_candidates[0])
    error_candidates = _find_maximum_candidates(test_intervals)
    worst_index = int(error_candidates[0]) if len(error_candidates) == 1 else None
    return CellRanking(error_candidates, worst_index, most_overfit_index)
