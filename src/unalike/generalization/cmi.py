"""Class-wise conditional mutual information (CMI) bounds (Laakom, Bu and Gabbouj; section 3.4 of Laakom's thesis).

The mutual information of each pair is estimated over the runs of one supersample draw. Estimates are averaged only
after the square root is taken.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from unalike.arrays import Array
from unalike.errors import InputError, format_names
from unalike.generalization.supersamples import LossLike, Supersample

BOUND_COLUMNS = ["gap", "tight", "delta_l_cmi", "e_cmi", "f_cmi", "null"]
_NULL_PERMUTATION_COUNT = 3


def _compute_pair_bounds(values: Array, masks: Array) -> Array:
    """Return sqrt(2 I(V; U)) for each row of the (pairs, runs) non-negative integers V and the balanced masks U."""
    pair_count, run_count = values.shape
    if not pair_count:
        return np.zeros(0)
    keys = values.astype(np.int32 if values.max() < 2**30 else np.int64) * 2 + masks
    keys.sort(axis=1)
    sorted_values = keys >> 1
    is_new_value = np.ones(keys.shape, bool)
    is_new_value[:, 1:] = sorted_values[:, 1:] != sorted_values[:, :-1]
    starts = np.flatnonzero(is_new_value)
    value_counts, mask_one_counts = np.diff(starts, append=keys.size), np.add.reduceat(keys.ravel() & 1, starts)
    # In log-ratio form, a value that is equally frequent under both mask values contributes exactly zero.
    terms = sum(
        joint_counts * np.log(np.maximum(2 * joint_counts, 1) / value_counts)
        for joint_counts in (mask_one_counts, value_counts - mask_one_counts)
    )
    return np.sqrt(2 * np.bincount(starts // run_count, terms, pair_count).clip(0) / run_count)


def _sum_bounds_by_group(
    prediction_codes: Array, loss_codes: Array, loss_levels: Array, masks: Array, groups: Array, group_count: int
) -> Array:
    """Return the (groups, `BOUND_COLUMNS`) sums over the pairs of one draw, before division by the group sizes."""
    first_codes, second_codes = (np.ascontiguousarray(loss_codes[..., member].T, np.int32) for member in range(2))
    masks = np.ascontiguousarray(masks.T, np.int8)
    is_same_group = groups[:, 0] == groups[:, 1]
    is_mixed = ~is_same_group
    # A pair within one group contributes one term, from the difference of its losses. A mixed pair contributes one
    # term to the group of each member.
    loss_differences = (loss_levels[:, None] - loss_levels).round(12)
    difference_codes = np.unique(loss_differences, return_inverse=True)[1].reshape(len(loss_levels), -1)
    same_group_values = difference_codes[first_codes[is_same_group], second_codes[is_same_group]]
    values = np.concatenate([same_group_values, first_codes[is_mixed], second_codes[is_mixed]])
    pair_indices = np.concatenate([np.flatnonzero(selection) for selection in (is_same_group, is_mixed, is_mixed)])
    group_indices = np.concatenate([groups[is_same_group, 0], groups[is_mixed, 0], groups[is_mixed, 1]])

    signs = 2.0 * masks - 1
    first_gaps, second_gaps = (signs * loss_levels[first_codes]).mean(1), -(signs * loss_levels[second_codes]).mean(1)
    gaps = np.concatenate([(first_gaps + second_gaps)[is_same_group], first_gaps[is_mixed], second_gaps[is_mixed]])
    delta_l_cmi = _compute_pair_bounds(values, masks[pair_indices])
    joint_loss_codes = first_codes * len(loss_levels) + second_codes
    joint_prediction_codes = prediction_codes[..., 0].T * (prediction_codes.max() + 1) + prediction_codes[..., 1].T
    output_codes = joint_prediction_codes * len(loss_levels) ** 2 + joint_loss_codes
    rng = np.random.default_rng(0)
    permuted_bounds = [
        _compute_pair_bounds(values, masks[:, rng.permutation(masks.shape[1])][pair_indices])
        for _ in range(_NULL_PERMUTATION_COUNT)
    ]
    tight_bounds = np.where(is_same_group[pair_indices], delta_l_cmi, delta_l_cmi / 2)
    e_cmi = _compute_pair_bounds(joint_loss_codes, masks)[pair_indices]
    f_cmi = _compute_pair_bounds(np.ascontiguousarray(output_codes), masks)[pair_indices]
    columns = [gaps, tight_bounds, delta_l_cmi, e_cmi, f_cmi, np.mean(permuted_bounds, 0)]
    return np.stack([np.bincount(group_indices, column, group_count) for column in columns], 1)


def _aggregate_draws(sums: Array, member_counts: Array, group_sizes: Array, index: pd.Index) -> pd.DataFrame:
    """Divide the (draws, groups, columns) `sums` by `group_sizes`, and average over the draws with a nonzero size."""
    bounds_by_draw = sums / np.where(group_sizes > 0, group_sizes, np.nan)[..., None]
    table = pd.DataFrame(np.ma.masked_invalid(bounds_by_draw).mean(0).filled(np.nan), index, BOUND_COLUMNS)
    table["rows"] = member_counts.mean(0)
    return table


def _compute_group_bounds(
    supersample: Supersample, groups: Array, index: pd.Index, probabilities: Array | None = None
) -> pd.DataFrame:
    """Return the bounds of each group in `index`, normalized by its observed size or by its `probabilities` entry."""
    group_codes = index.get_indexer(groups.ravel()).reshape(groups.shape)
    prediction_codes = pd.factorize(supersample.predictions.ravel())[0].reshape(supersample.predictions.shape)
    draws = zip(prediction_codes, supersample.loss_codes, supersample.masks, group_codes, strict=True)
    sums = np.stack(
        [
            _sum_bounds_by_group(predictions, loss_codes, supersample.loss_levels, masks, draw_groups, len(index))
            for predictions, loss_codes, masks, draw_groups in draws
        ]
    )
    member_counts = np.stack([np.bincount(draw_groups.ravel(), minlength=len(index)) for draw_groups in group_codes])
    if probabilities is None:
        return _aggregate_draws(sums, member_counts, member_counts / 2, index)
    expected_sizes = np.where(member_counts.any(0), group_codes.shape[1] * probabilities, 0)
    return _aggregate_draws(sums, member_counts, expected_sizes[None], index)


def _build_sorted_index(name: str, *arrays: Array) -> pd.Index:
    return pd.Index(np.concatenate([pd.unique(array.ravel()) for array in arrays]), name=name).unique().sort_values()


def class_bounds(
    predictions: ArrayLike,
    labels: ArrayLike,
    masks: ArrayLike,
    groups: ArrayLike | None = None,
    loss: LossLike = None,
    *,
    shares: Mapping[Any, float] | None = None,
) -> pd.DataFrame:
    """Compute the generalization gap of each class or group, and four CMI bounds on its absolute value.

    The gap is the test loss minus the training loss. Under the 0/1 loss, the gap of a class is its training recall
    minus its test recall. On the same runs, |gap| <= tight <= delta_l_cmi <= e_cmi <= f_cmi always holds.

    Args:
        predictions: Predicted labels of shape (runs, n, 2). Every array may have an additional leading axis of draws.
        labels: True labels of shape (n, 2).
        masks: The index, 0 or 1, of each pair's training member, of shape (runs, n). Each index must occur in exactly
            half of the runs, as in `balanced_masks`.
        groups: Group values of shape (n, 2), such as a sensitive attribute. If provided, the result is indexed by
            group instead of by class (Theorem 9 of Laakom's thesis).
        loss: An element-wise function `loss(predictions, labels)` with values in [0, 1], or an array of such losses.
            The default is the 0/1 loss. A loss with more than 11 distinct values is rounded to multiples of 0.1.
        shares: The true probability of each class or group, if known. The default is its frequency in the supersample.

    Returns:
        A table with one row per class or group and the columns `gap`, `tight`, `delta_l_cmi`, `e_cmi`, `f_cmi`, `null`
        and `rows`. `null` is `delta_l_cmi` with the runs permuted relative to their masks, which estimates its bias.
        `rows` is the member count. A class without members has NaN in the other columns.

    Example:
        >>> labels = np.array([[0, 0], [1, 1]])
        >>> masks = np.tile([[0, 1], [1, 0]], (15, 1))
        >>> predictions = np.where(masks[..., None] == np.arange(2), labels, 1 - labels)  # Correct only if trained on.
        >>> class_bounds(predictions, labels, masks)[["gap", "tight"]].round(3).values.tolist()
        [[1.0, 1.177], [1.0, 1.177]]
    """
    supersample = Supersample(predictions, labels, masks, groups, loss)
    index_sources = [supersample.groups]
    if groups is None and loss is None:  # A class that occurs only in the predictions also gets a row.
        index_sources.append(supersample.predictions)
    if shares:
        index_sources.append(np.array(list(shares)))
    index = _build_sorted_index("class" if groups is None else "group", *index_sources)
    if shares is None:
        return _compute_group_bounds(supersample, supersample.groups, index)
    probabilities = pd.Series(shares, dtype=float).reindex(index, fill_value=0)
    observed_groups = pd.unique(supersample.groups.ravel())
    if not math.isclose(probabilities.sum(), 1, abs_tol=1e-6) or (probabilities[observed_groups] <= 0).any():
        raise InputError("shares must sum to 1, and must be positive for every class or group in the supersample.")
    return _compute_group_bounds(supersample, supersample.groups, index, probabilities.to_numpy())


def overall_bounds(
    predictions: ArrayLike, labels: ArrayLike, masks: ArrayLike, groups: ArrayLike | None = None, loss: LossLike = None
) -> pd.DataFrame:
    """Bound the gap over all rows, both directly and from the class-wise bounds (Corollary 1 of Laakom's thesis).

    Args:
        predictions: Predicted labels of shape (runs, n, 2). Every array may have an additional leading axis of draws.
        labels: True labels of shape (n, 2).
        masks: The index, 0 or 1, of each pair's training member, of shape (runs, n).
        groups: Group values of shape (n, 2), to use instead of the classes.
        loss: The loss, as in `class_bounds`. The default is the 0/1 loss.

    Returns:
        A table with the rows "direct" and "by class" (or "by group"), and the columns of `class_bounds` except `rows`.
    """
    supersample = Supersample(predictions, labels, masks, groups, loss)
    direct_bounds = _compute_group_bounds(supersample, np.zeros(supersample.groups.shape, int), pd.Index([0])).iloc[0]
    index = _build_sorted_index("group", supersample.groups)
    frequencies = np.bincount(index.get_indexer(supersample.groups.ravel())) / supersample.groups.size
    averaged_bounds = (
        frequencies @ _compute_group_bounds(supersample, supersample.groups, index, frequencies)[BOUND_COLUMNS]
    )
    row_label = "by class" if groups is None else "by group"
    return pd.DataFrame({"direct": direct_bounds[BOUND_COLUMNS], row_label: averaged_bounds}).T


def specificity_bounds(predictions: ArrayLike, labels: ArrayLike, masks: ArrayLike) -> pd.DataFrame:
    """Bound each class's training specificity minus its test specificity.

    For a class c, this is the gap of the rows of all other classes under the loss "the prediction equals c".

    Args:
        predictions: Predicted labels of shape (runs, n, 2). Every array may have an additional leading axis of draws.
        labels: True labels of shape (n, 2).
        masks: The index, 0 or 1, of each pair's training member, of shape (runs, n).

    Returns:
        A table with one row per class and the columns of `class_bounds`.
    """
    supersample = Supersample(predictions, labels, masks, None, None)
    index = _build_sorted_index("class", supersample.labels)
    sums = np.zeros((len(supersample.masks), len(index), len(BOUND_COLUMNS)))
    member_counts = np.zeros(sums.shape[:2])
    for draw, class_index in np.ndindex(member_counts.shape):
        is_predicted = supersample.predictions[draw] == index[class_index]
        is_negative = supersample.labels[draw] != index[class_index]
        member_counts[draw, class_index] = is_negative.sum()
        # A pair that is never predicted as this class contributes zero.
        if (pair_mask := is_predicted.any(0).any(1)).any():
            losses = is_predicted[:, pair_mask].astype(np.int64)
            masks, groups = supersample.masks[draw][:, pair_mask], is_negative[pair_mask].astype(int)
            group_sums = _sum_bounds_by_group(losses, losses, supersample.loss_levels, masks, groups, group_count=2)
            sums[draw, class_index] = group_sums[1]
    return _aggregate_draws(sums, member_counts, member_counts / 2, index)


def subtask_bound(bounds: pd.DataFrame, classes: Sequence[Hashable] | Mapping[Any, float]) -> pd.Series:
    """Bound the gap on a subset of the classes, or under other class proportions (Theorem 8 of Laakom's thesis).

    The bound holds if the class-conditional distributions equal those in training, and the training loss uses the same
    class weights.

    Args:
        bounds: The result of `class_bounds`.
        classes: A mapping from class to weight, or a list of classes, which are weighted by their row counts.

    Returns:
        The weighted average of the columns of `bounds`, except `rows`.
    """
    if missing_classes := [str(name) for name in classes if name not in bounds.index or not bounds.loc[name, "rows"]]:
        raise InputError(
            f"There is no bound for {format_names(missing_classes)}: the supersample has no rows of that class."
        )
    weights = pd.Series(classes, dtype=float) if isinstance(classes, Mapping) else bounds.loc[list(classes), "rows"]
    if (weights < 0).any() or not weights.sum() > 0:
        raise InputError("The weights in classes must be non-negative and must have a positive sum.")
    return (weights / weights.sum()) @ bounds.loc[weights.index, BOUND_COLUMNS]
