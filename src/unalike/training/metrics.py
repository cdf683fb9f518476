"""Evaluation metrics, expressed as the mean of per-row scores.

A row's score is the metric plus the row's influence on it, so the variance of the scores yields the standard error.
"""

from collections.abc import Callable

import numpy as np
import torch

from unalike.arrays import Array
from unalike.errors import InputError
from unalike.training.metric_names import normalize_metric_name


def _compute_log_softmax(outputs: Array) -> Array:
    return torch.tensor(outputs).log_softmax(1).numpy()


def _score_accuracy(outputs: Array, targets: Array) -> Array:
    return (outputs.argmax(1) == targets).astype(float)


def _score_balanced_accuracy(outputs: Array, targets: Array) -> Array:
    is_correct = _score_accuracy(outputs, targets)
    _, class_indices, class_counts = np.unique(targets, return_inverse=True, return_counts=True)
    recalls = np.bincount(class_indices, is_correct) / class_counts
    row_weights = len(targets) / (len(class_counts) * class_counts[class_indices])
    return recalls.mean() + row_weights * (is_correct - recalls[class_indices])


def _score_auc(outputs: Array, targets: Array) -> Array:
    """Return the per-row scores of the macro-averaged one-vs-rest AUC, from DeLong's placement values."""
    # Imported lazily, because importing scipy.stats takes longer than a prediction with a saved model.
    from scipy.stats import rankdata

    classes = np.unique(targets)
    if len(classes) < 2:
        raise InputError("AUC requires at least two classes in both the validation rows and the test rows.")
    log_probabilities = _compute_log_softmax(outputs.astype(float))
    scores = np.zeros(len(targets))
    for label in classes:
        is_positive, class_scores = targets == label, log_probabilities[:, label]
        is_negative, ranks = ~is_positive, rankdata(class_scores)
        positive_placements = (ranks[is_positive] - rankdata(class_scores[is_positive])) / is_negative.sum()
        negative_placements = 1 - (ranks[is_negative] - rankdata(class_scores[is_negative])) / is_positive.sum()
        auc = positive_placements.mean()
        scores[is_positive] += auc + (positive_placements - auc) / is_positive.mean()
        scores[is_negative] += auc + (negative_placements - auc) / is_negative.mean()
    return scores / len(classes)


def _score_r2(outputs: Array, targets: Array) -> Array:
    targets = targets.reshape(outputs.shape).astype(float)
    variance = targets.var(0)
    return 1 - (np.square(outputs - targets) / np.where(variance > 0, variance, 1)).mean(1)


METRICS: dict[str, Callable[[Array, Array], Array]] = {
    "accuracy": _score_accuracy,
    "balanced-accuracy": _score_balanced_accuracy,
    "auc": _score_auc,
    "r2": _score_r2,
}


def resolve_metric(name: str | None, is_regression: bool) -> str:
    """Return the normalized metric `name` after checking it against the task, or the task's default for None."""
    default_name = "r2" if is_regression else "accuracy"
    name = default_name if name is None else normalize_metric_name(name)
    if (name == "r2") != is_regression:
        raise InputError(f"The metric {name} does not apply to {'regression' if is_regression else 'classification'}.")
    return name


def compute_row_scores(metric: str, outputs: Array, targets: Array) -> Array:
    """Return the per-row scores of (rows, outputs) logits or predictions. Non-finite outputs are treated as 0."""
    return METRICS[metric](np.nan_to_num(outputs, posinf=0, neginf=0), targets)


def compute_validation_score(metric: str, outputs: Array, targets: Array) -> tuple[float, float]:
    """Return the value of `metric` and a tie-breaker, which is the negative cross-entropy, or 0 for regression."""
    score = float(compute_row_scores(metric, outputs, targets).mean())
    if metric == "r2":
        return score, 0.0
    log_probabilities = _compute_log_softmax(np.nan_to_num(outputs, posinf=0, neginf=0))
    return score, float(log_probabilities[np.arange(len(targets)), targets].mean())
