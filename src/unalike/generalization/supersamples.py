"""Supersamples: n pairs of rows, where each run trains on one member of every pair and is tested on the other."""

import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from unalike.arrays import Array
from unalike.errors import InputError

LossLike = Callable[[Array, Array], ArrayLike] | ArrayLike | None

#: With fewer runs, the estimation bias alone makes the bounds large.
MIN_RECOMMENDED_RUN_COUNT = 30
# A loss with more distinct values is quantized. Otherwise, all runs would differ and every estimate would be log 2.
_MAX_LOSS_LEVELS = 11


def balanced_masks(runs: int, pairs: int, seed: int | np.random.Generator = 0) -> Array:
    """Sample the training member of each supersample pair for each run.

    Args:
        runs: The number of training runs, which must be even.
        pairs: The number of pairs in the supersample.
        seed: A random seed or generator.

    Returns:
        A (runs, pairs) array of member indices, 0 or 1. Each column has each index in exactly half of the runs.
    """
    validate_run_count(runs)
    balanced_column = np.repeat(np.arange(2, dtype=np.int8), runs // 2)
    return np.random.default_rng(seed).permuted(np.tile(balanced_column[:, None], pairs), axis=0)


def validate_run_count(run_count: int) -> None:
    """Raise an InputError unless `run_count` is even and at least 2, which balanced masks require."""
    if run_count < 2 or run_count % 2:
        raise InputError(f"The number of runs must be even and at least 2, got {run_count}.")


def _broadcast_to_draws(name: str, values: ArrayLike, shape: tuple[int, ...]) -> Array:
    """Validate the argument `name` and broadcast it to `shape`, whose first axis indexes the draws."""
    array = np.asarray(values)
    if array.shape not in (shape, shape[1:]):
        raise InputError(f"{name} must have shape {shape[1:]}, or {shape} with draws, got {array.shape}.")
    if pd.isna(array).any():
        raise InputError(f"{name} has missing values.")
    return np.broadcast_to(array, shape)


def validate_comparable_labels(predictions: Array, labels: Array) -> None:
    """Raise an InputError if `predictions` holds scores or indices instead of labels, which would count as errors."""
    predictions_are_strings, labels_are_strings = (isinstance(array.flat[0], str) for array in (predictions, labels))
    if predictions_are_strings != labels_are_strings:
        raise InputError("predictions and labels must both be strings or both be numbers.")
    if predictions.dtype.kind == "f" and (predictions % 1).any() and not np.isin(predictions, labels).all():
        raise InputError("The 0/1 loss requires predicted labels, but predictions appears to contain scores.")


class Supersample:
    """The validated arguments of `class_bounds`, each broadcast to have a leading axis of draws.

    Attributes:
        predictions: The predicted labels, of shape (draws, runs, pairs, 2).
        labels: The true labels, of shape (draws, pairs, 2).
        groups: The groups, or the labels if there are none, of shape (draws, pairs, 2).
        masks: The index of each pair's training member, of shape (draws, runs, pairs).
        loss_levels: The distinct loss values.
        loss_codes: The index into `loss_levels` of each prediction's loss.
    """

    def __init__(
        self, predictions: ArrayLike, labels: ArrayLike, masks: ArrayLike, groups: ArrayLike | None, loss: LossLike
    ) -> None:
        predictions = np.asarray(predictions)
        if predictions.ndim not in (3, 4) or predictions.shape[-1] != 2 or not predictions.size:
            raise InputError(
                f"predictions must have shape (runs, n, 2) or (draws, runs, n, 2), got {predictions.shape}."
            )
        draw_count, run_count, pair_count, _ = shape = (1, *predictions.shape)[-4:]
        self.predictions = _broadcast_to_draws("predictions", predictions, shape)
        self.labels = _broadcast_to_draws("labels", labels, (draw_count, pair_count, 2))
        self.groups = self.labels if groups is None else _broadcast_to_draws("groups", groups, self.labels.shape)
        self.masks = _broadcast_to_draws("masks", masks, (draw_count, run_count, pair_count))
        validate_run_count(run_count)
        if not ((self.masks == 0) | (self.masks == 1)).all():
            raise InputError("masks must contain only 0 or 1, the index of each pair's training member.")
        if unbalanced_count := int((2 * self.masks.sum(1, dtype=int) != run_count).sum()):
            raise InputError(
                f"masks is unbalanced for {unbalanced_count:,} pairs, so the bounds could be lower than the gap. Each "
                "member must be in the training set of exactly half of the runs: use balanced_masks."
            )
        if run_count < MIN_RECOMMENDED_RUN_COUNT:
            warnings.warn(
                f"With only {run_count} runs, estimation bias dominates the bounds. "
                f"Use at least {MIN_RECOMMENDED_RUN_COUNT} runs.",
                stacklevel=3,
            )
        self.loss_levels, self.loss_codes = self._encode_losses(loss)

    def _encode_losses(self, loss: LossLike) -> tuple[Array, Array]:
        labels = np.broadcast_to(self.labels[:, None], self.predictions.shape)
        if loss is None:
            validate_comparable_labels(self.predictions, self.labels)
            return np.array([0.0, 1.0]), (self.predictions != labels).view(np.int8)
        values = [loss(*draw) for draw in zip(self.predictions, labels, strict=True)] if callable(loss) else loss
        values = _broadcast_to_draws("loss", np.asarray(values, float), labels.shape)
        if values.min() < 0 or values.max() > 1:
            raise InputError(
                f"loss must be within [0, 1], got values from {values.min():g} to {values.max():g}. "
                "Cross-entropy is unbounded: use the 0/1 loss."
            )
        codes, levels = pd.factorize(values.ravel())
        if len(levels) > _MAX_LOSS_LEVELS:
            warnings.warn(
                f"The loss was rounded to {_MAX_LOSS_LEVELS} levels, for both the gap and the bounds.", stacklevel=4
            )
            return np.linspace(0, 1, _MAX_LOSS_LEVELS), np.rint(values * (_MAX_LOSS_LEVELS - 1)).astype(np.int8)
        return levels, codes.reshape(values.shape).astype(np.int8)
