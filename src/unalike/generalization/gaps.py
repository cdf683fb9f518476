"""The generalization gap of one trained model, by class or by group."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from unalike.arrays import Array
from unalike.errors import InputError
from unalike.generalization.supersamples import validate_comparable_labels

_Z_95 = 1.959964
_TAIL_PERCENTAGES = (25, 10, 5)
_SIMULATION_COUNT = 1000


@dataclass(frozen=True)
class Gaps:
    """The test error minus the training error, by class or by group.

    Attributes:
        table: One row per class or group, with the row count and error rate in each split, the `gap`, and its 95%
            confidence interval from `low` to `high`. A class that is missing from one split has NaN and is excluded
            from `summary`.
        summary: The `mean` and `variance` of the gaps, and the mean of the `worst 25%`, `10%` and `5%`. The column
            `observed` holds the measured values, and `noise_alone` their expected values if all true gaps were equal.
    """

    table: pd.DataFrame
    summary: pd.DataFrame

    @property
    def noise_share(self) -> float:
        """The fraction of the variance between the gaps that sampling noise explains, or NaN if the variance is 0."""
        observed_variance, noise_variance = self.summary.loc["variance"]
        return float(min(1.0, noise_variance / observed_variance)) if observed_variance > 0 else math.nan

    def __str__(self) -> str:
        tables = f"{self.table.round(4)}\n\n{self.summary.round(5)}"
        if math.isnan(self.noise_share):
            return tables
        return f"{tables}\n\nSampling noise explains {self.noise_share:.0%} of the variance."


def _compute_error_rates(
    split: str, predictions: ArrayLike, labels: ArrayLike, groups: ArrayLike | None
) -> pd.DataFrame:
    predictions, labels = np.asarray(predictions), np.asarray(labels)
    group_keys = labels if groups is None else np.asarray(groups)
    if labels.ndim != 1 or not len(labels) or not predictions.shape == labels.shape == group_keys.shape:
        raise InputError(
            f"{split}_predictions, {split}_labels and {split}_groups must be non-empty one-dimensional arrays of equal "
            f"length, got shapes {predictions.shape}, {labels.shape} and {group_keys.shape}."
        )
    if pd.isna(predictions).any() or pd.isna(labels).any():
        raise InputError(f"{split}_predictions or {split}_labels has missing values.")
    validate_comparable_labels(predictions, labels)
    errors_by_group = pd.Series(predictions != labels).groupby(group_keys, dropna=False)
    return pd.DataFrame({f"{split}_rows": errors_by_group.size(), f"{split}_error": errors_by_group.mean()})


def _compute_wilson_margins(rates: pd.Series, row_counts: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Return the distances from `rates` to the lower and upper limits of their 95% Wilson score intervals."""
    center = (rates * row_counts + _Z_95**2 / 2) / (row_counts + _Z_95**2)
    half_width = _Z_95 * np.sqrt(rates * (1 - rates) * row_counts + _Z_95**2 / 4) / (row_counts + _Z_95**2)
    return rates - center + half_width, center + half_width - rates


def _summarize_gaps(gaps: Array) -> dict[str, float]:
    """Return the summary statistics of the (replicates, classes) `gaps`, averaged over the replicates."""
    class_count = gaps.shape[1]
    descending_gaps = -np.sort(-gaps, axis=1)
    tail_means = {
        f"worst {percentage}%": float(descending_gaps[:, : math.ceil(class_count * percentage / 100)].mean())
        for percentage in _TAIL_PERCENTAGES
    }
    return {"mean": float(gaps.mean()), "variance": float(gaps.var(1).mean()), **tail_means}


def class_gaps(
    train_predictions: ArrayLike,
    train_labels: ArrayLike,
    test_predictions: ArrayLike,
    test_labels: ArrayLike,
    train_groups: ArrayLike | None = None,
    test_groups: ArrayLike | None = None,
) -> Gaps:
    """Compute the generalization gap of each class or group under the 0/1 loss, as in Table 3.19 of Laakom's thesis.

    Args:
        train_predictions: The predicted labels of the training rows.
        train_labels: The true labels of the training rows.
        test_predictions: The predicted labels of the test rows.
        test_labels: The true labels of the test rows.
        train_groups: The group of each training row, to report gaps by group instead of by class.
        test_groups: The group of each test row. It is required if and only if `train_groups` is provided.

    Returns:
        The gaps with their summary statistics. The intervals are Newcombe's for a difference of two proportions.
    """
    if (train_groups is None) != (test_groups is None):
        raise InputError("Pass groups for both splits (train_groups and test_groups), or for neither.")
    train_table = _compute_error_rates("train", train_predictions, train_labels, train_groups)
    table = train_table.join(_compute_error_rates("test", test_predictions, test_labels, test_groups), how="outer")
    table = table.fillna({"train_rows": 0, "test_rows": 0}).astype({"train_rows": int, "test_rows": int})
    table.index.name = "class" if train_groups is None else "group"
    table["gap"] = table["test_error"] - table["train_error"]
    train_lower_margin, train_upper_margin = _compute_wilson_margins(table["train_error"], table["train_rows"])
    test_lower_margin, test_upper_margin = _compute_wilson_margins(table["test_error"], table["test_rows"])
    table["low"] = table["gap"] - np.hypot(test_lower_margin, train_upper_margin)
    table["high"] = table["gap"] + np.hypot(test_upper_margin, train_lower_margin)

    complete_rows = table.dropna()
    if complete_rows.empty:
        raise InputError(f"No {table.index.name} occurs in both splits.")
    variance = 0.0
    for split in ("train", "test"):
        rates, row_counts = complete_rows[f"{split}_error"].to_numpy(), complete_rows[f"{split}_rows"].to_numpy()
        # The variance cannot be estimated from a single row, so the overall error rate of the split is used instead.
        rates = np.where(row_counts > 1, rates, np.average(rates, weights=row_counts))
        variance = variance + rates * (1 - rates) / np.maximum(row_counts - 1, 1)
    noise = np.random.default_rng(0).normal(0, np.sqrt(variance), (_SIMULATION_COUNT, len(complete_rows)))
    simulated_gaps = complete_rows["gap"].mean() + np.concatenate([noise, -noise])
    observed_statistics = _summarize_gaps(complete_rows["gap"].to_numpy()[None])
    summary = pd.DataFrame({"observed": observed_statistics, "noise_alone": _summarize_gaps(simulated_gaps)})
    return Gaps(table, summary)
