"""Confidence intervals for the differences between methods that were scored on the same seeds and rows.

A difference varies with the seed and with the sample of test rows. All seeds share the rows, so more seeds do not
reduce the second component. docs/guides/compare.md gives the formulas.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import stats

from unalike.arrays import Array

ALPHA = 0.05
# The significance level of the F-test that excludes a high-variance method from the pooled variance.
_OUTLIER_ALPHA = 0.01


@dataclass(frozen=True)
class DifferenceEstimate:
    """A mean difference with its standard error and degrees of freedom."""

    mean: float
    standard_error: float
    degrees_of_freedom: float

    def compute_margin(self, tail_probability: float) -> float:
        """Return the one-sided margin of error that the sampling error exceeds with `tail_probability`."""
        return float(stats.t.isf(tail_probability, self.degrees_of_freedom)) * self.standard_error

    def compute_interval(self, comparison_count: int) -> tuple[float, float]:
        """Return the 95% confidence interval, Bonferroni-corrected for `comparison_count` simultaneous intervals."""
        margin = self.compute_margin(ALPHA / (2 * comparison_count))
        return self.mean - margin, self.mean + margin


class _PooledVariance:
    """The variance of differences between (methods, replicates) scores, pooled over methods.

    Five seeds give one pair of methods only four degrees of freedom, and so little power. The other methods estimate
    the same variance, unless one method of the pair is unstable.
    """

    def __init__(self, scores: Array) -> None:
        self.scores = scores
        method_count, replicate_count = scores.shape
        self.stable_indices = list(range(method_count))
        while len(self.stable_indices) > 2:
            subsets = combinations(self.stable_indices, len(self.stable_indices) - 1)
            remaining_indices = min(subsets, key=self.compute_pooled_variance)
            remaining_count = len(remaining_indices)
            (outlier_index,) = set(self.stable_indices) - set(remaining_indices)
            residuals = scores[outlier_index] - scores[list(remaining_indices)].mean(0)
            outlier_variance = np.var(residuals, ddof=1) / (1 + 1 / remaining_count)
            critical_value = stats.f.isf(
                _OUTLIER_ALPHA / method_count, replicate_count - 1, (remaining_count - 1) * (replicate_count - 1)
            )
            if outlier_variance <= critical_value * self.compute_pooled_variance(remaining_indices) / 2:
                break
            self.stable_indices = list(remaining_indices)

    def compute_pooled_variance(self, method_indices: tuple[int, ...]) -> float:
        """Return the variance of one replicate's difference, averaged over all pairs in `method_indices`."""
        scores = self.scores[list(method_indices)]
        return float(2 * (scores - scores.mean(0)).var(1, ddof=1).sum() / (len(method_indices) - 1))

    def get_pooled_indices(self, i: int, j: int) -> tuple[int, ...]:
        """Return all stable methods if methods `i` and `j` are both stable, and otherwise only that pair."""
        return tuple(self.stable_indices) if i in self.stable_indices and j in self.stable_indices else (i, j)

    def estimate_variance(self, i: int, j: int) -> tuple[float, int]:
        """Return the variance of the mean difference between methods `i` and `j`, and its degrees of freedom."""
        pooled_indices, replicate_count = self.get_pooled_indices(i, j), self.scores.shape[1]
        degrees_of_freedom = (len(pooled_indices) - 1) * (replicate_count - 1)
        return self.compute_pooled_variance(pooled_indices) / replicate_count, degrees_of_freedom


class PairedScores:
    """The scores of several methods on the same seeds and rows.

    Args:
        scores: Each method's (seeds, rows) scores, such as 1 for a correct prediction, with at least two seeds. With
            one row, the scores are scalars and only the seed variance is estimated.
        folds: Each row's fold index, if the rows were scored by cross-validation.
        clusters: Each row's cluster index, if rows within a cluster are not independent.
        score_resolution: The smallest possible difference between two unequal scores.
    """

    def __init__(
        self,
        scores: Mapping[str, Array],
        folds: Array | None = None,
        clusters: Array | None = None,
        score_resolution: float = 1.0,
    ) -> None:
        self.method_indices = {name: i for i, name in enumerate(scores)}
        self.scores = np.stack(list(scores.values()), dtype=float)
        self.score_resolution, self.has_row_scores = score_resolution, self.scores.shape[2] > 1
        self.row_means = self.scores.mean(1)
        self.seed_variance = _PooledVariance(self.scores.mean(2))
        self.fold_variance = None
        if folds is not None:
            fold_means = [self.row_means[:, folds == fold_index].mean(1) for fold_index in np.unique(folds)]
            self.fold_variance = _PooledVariance(np.stack(fold_means, 1))
        if clusters is not None:  # Each cluster is replaced by one row that has the summed influence of its rows.
            row_order = np.argsort(clusters, kind="stable")
            cluster_starts = np.unique(clusters[row_order], return_index=True)[1]
            seed_means = self.scores.mean(2, keepdims=True)
            influence = np.add.reduceat((self.scores - seed_means)[..., row_order], cluster_starts, 2)
            self.scores = seed_means + influence * len(cluster_starts) / len(row_order)
            self.row_means = self.scores.mean(1)

    def _compute_interaction_variance(self, method_indices: tuple[int, ...]) -> float:
        """Return the seed-by-row variance component, which both the seed and the row estimate include."""
        residuals = self.scores[list(method_indices)]
        method_count, seed_count, row_count = residuals.shape
        for axis in range(3):
            residuals -= residuals.mean(axis, keepdims=True)
        degrees_of_freedom = (method_count - 1) * (seed_count - 1) * max(row_count - 1, 1)
        return float(2 * np.square(residuals).sum() / (degrees_of_freedom * seed_count * row_count))

    def estimate_difference(self, method: str, baseline: str) -> DifferenceEstimate:
        """Estimate the mean score of `method` minus that of `baseline`."""
        i, j = self.method_indices[method], self.method_indices[baseline]
        row_differences = self.row_means[i] - self.row_means[j]
        seed_variance, seed_dof = self.seed_variance.estimate_variance(i, j)
        seed_count, row_count = self.scores.shape[1:]
        if not self.has_row_scores:
            # The variance has a floor, because agreement on all sampled seeds does not exclude disagreement on another.
            min_variance = self.score_resolution**2 / (seed_count * (seed_count - 1))
            return DifferenceEstimate(float(row_differences[0]), math.sqrt(max(seed_variance, min_variance)), seed_dof)
        row_dof = max(row_count - 1, 1)
        # The variance has a floor, because agreement on all sampled rows does not exclude disagreement on another.
        row_variance = max(float(row_differences.var()) * row_count, self.score_resolution**2) / (row_count * row_dof)
        if self.fold_variance is not None:
            row_variance, row_dof = max((row_variance, row_dof), self.fold_variance.estimate_variance(i, j))
            fold_count = self.fold_variance.scores.shape[1]
            # Nadeau and Bengio's correction accounts for the overlap between the training sets of the folds.
            row_variance *= 1 + fold_count / (fold_count - 1)
        interaction_variance = self._compute_interaction_variance(self.seed_variance.get_pooled_indices(i, j))
        variance = row_variance + max(0.0, seed_variance - interaction_variance)
        satterthwaite_dof = 1 / (
            (row_variance / variance) ** 2 / row_dof + min(seed_variance / variance, 1) ** 2 / seed_dof
        )
        return DifferenceEstimate(float(row_differences.mean()), math.sqrt(variance), max(satterthwaite_dof, 1.0))
