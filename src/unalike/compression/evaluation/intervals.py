"""Confidence intervals of the change, which is the maximum over components of a ratio of sums over samples."""

from math import inf, sqrt

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from unalike.arrays import Array

_TAIL_PROBABILITY = 0.025
# With fewer groups, as in a few unsplittable batches, their variance cannot be estimated, so the samples are used.
_MIN_GROUP_COUNT = 3
# Up to this many groups, the unobserved error is twice the largest observed one. The factor then tends to 1.
_SMALL_GROUP_COUNT = 50
# A candidate is selected if its predicted test change is this many standard errors within the limit.
_MARGIN_STANDARD_ERRORS = 1.65
# The margin is at most this factor, because a noisier validation split would otherwise prevent any pruning.
_MAX_MARGIN_FACTOR = 3.0


def _sum_by_group(errors: Tensor, normalizers: Tensor, group_ids: Array | None) -> tuple[Array, Array]:
    """Return the errors and the normalizers of each group that has output rows, with shape (groups, components)."""
    sums = torch.stack([errors, normalizers]).double()
    if group_ids is not None:
        distinct_ids, group_indices = np.unique(group_ids, return_inverse=True)
        if len(distinct_ids) >= _MIN_GROUP_COUNT:
            group_sums = sums.new_zeros(2, len(distinct_ids), sums.shape[2])
            sums = group_sums.index_add_(1, torch.from_numpy(group_indices), sums)
    group_errors, group_normalizers = sums[:, sums.ne(0).any(2).any(0)].numpy()
    is_changed = group_errors.any(0) & group_normalizers.any(0)
    return group_errors[:, is_changed], group_normalizers[:, is_changed]


def _estimate_ratios(errors: Array, normalizers: Array) -> tuple[Array, Array]:
    """Return each component's ratio of sums, and the standard error of its logarithm by the delta method."""
    error_sums = errors.sum(0)
    ratios = error_sums / normalizers.sum(0)
    variances = np.square(errors - ratios * normalizers).sum(0) * len(errors) / max(1, len(errors) - 1)
    return ratios, np.sqrt(variances) / np.where(error_sums > 0, error_sums, 1)


def estimate_interval(errors: Tensor, normalizers: Tensor, group_ids: Array | None = None) -> tuple[float, float]:
    """Return the 95% confidence interval of the maximum over components of `errors.sum(0) / normalizers.sum(0)`.

    Each component has a Student's t interval on the log scale. Errors are skewed, so the few largest ones dominate the
    estimates of both the mean and the variance, and a sample may have too few or too many of them. As in the exact
    interval of a count, the upper bound therefore adds one unobserved error, at least as large as the largest, and the
    lower bound omits the largest. The upper bound of the maximum is the largest upper bound. Its lower bound is the
    largest lower bound after a Bonferroni correction.

    Args:
        errors: The errors, with shape (samples, components).
        normalizers: The normalizers, with the same shape.
        group_ids: The ID of each sample's group of duplicates. Groups are the independent observations.
    """
    if not errors.isfinite().all():
        return inf, inf
    group_errors, group_normalizers = _sum_by_group(errors, normalizers, group_ids)
    group_count, component_count = group_errors.shape
    if not component_count:
        return 0.0, 0.0
    degrees_of_freedom = max(1, group_count - 1)
    reduced_errors = group_errors.copy()
    reduced_errors[group_errors.argmax(0), np.arange(component_count)] = 0
    ratios, standard_errors = _estimate_ratios(reduced_errors, group_normalizers)
    lower_bounds = ratios * np.exp(stdtrit(degrees_of_freedom, _TAIL_PROBABILITY / component_count) * standard_errors)
    unobserved_errors = group_errors.max(0) * (1 + min(1, _SMALL_GROUP_COUNT / group_count))
    ratios, standard_errors = _estimate_ratios(
        np.vstack([group_errors, unobserved_errors]), np.vstack([group_normalizers, np.median(group_normalizers, 0)])
    )
    upper_bounds = ratios * np.exp(stdtrit(degrees_of_freedom, 1 - _TAIL_PROBABILITY) * standard_errors)
    change = (group_errors.sum(0) / group_normalizers.sum(0)).max()
    return float(lower_bounds.max()), float(max(upper_bounds.max(), change))


def predict_upper_change(errors: Tensor, normalizers: Tensor, group_ids: Array | None, size_ratio: float) -> float:
    """Return a change that another sample, with `size_ratio` times as many groups, is unlikely to exceed."""
    if not errors.isfinite().all():
        return inf
    group_errors, group_normalizers = _sum_by_group(errors, normalizers, group_ids)
    if not group_errors.size:
        return 0.0
    ratios, standard_errors = _estimate_ratios(group_errors, group_normalizers)
    margins = np.exp(_MARGIN_STANDARD_ERRORS * sqrt(1 + 1 / size_ratio) * standard_errors)
    return float((ratios * np.minimum(margins, _MAX_MARGIN_FACTOR)).max())
