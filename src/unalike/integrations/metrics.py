"""The redundancy metrics of `inspect`, computed on an attached layer's latest features for a trainer's log."""

import torch
from torch import Tensor, nn

from unalike.diagnostics.redundancy import compute_correlation, effective_rank
from unalike.regularization import attachments
from unalike.regularization.feature_history import FeatureHistory
from unalike.regularization.gradient_regularizer import MIN_ROW_COUNT

# These limits bound the cost of the metrics for any batch size and layer width.
_METRIC_ROW_COUNT = 256
_MAX_CORRELATION_UNIT_COUNT = 1024


def enable_feature_history(model: nn.Module) -> None:
    """Make each attached layer of `model` record its latest features, keeping any existing history."""
    for attachment in attachments(model):
        for regularizer in attachment._regularizers:
            regularizer.feature_history = regularizer.feature_history or FeatureHistory(_METRIC_ROW_COUNT)


def disable_feature_history(model: nn.Module) -> None:
    """Stop recording the features of the attached layers of `model`, and discard their histories."""
    for attachment in attachments(model):
        for regularizer in attachment._regularizers:
            regularizer.feature_history = None


def _sample_rows(values: Tensor, max_row_count: int) -> Tensor:
    """Return at most `max_row_count` rows of `values`, drawn with a fixed seed from a local generator."""
    permutation = torch.randperm(len(values), generator=torch.Generator().manual_seed(0), device="cpu")
    return values[permutation[:max_row_count]]


def compute_feature_metrics(history: FeatureHistory) -> dict[str, float]:
    """Return the `effective_rank`, the mean absolute `correlation` and the `measured_rows` count of `history`."""
    features = _sample_rows(history.get_valid_rows(), _METRIC_ROW_COUNT).double()
    if len(features) < MIN_ROW_COUNT:
        return {}
    gram_matrix = features @ features.T if len(features) < features.shape[1] else features.T @ features
    metrics = {"effective_rank": effective_rank(gram_matrix), "measured_rows": len(features)}
    varying_units = _sample_rows(features.T[features.amax(0) > features.amin(0)], _MAX_CORRELATION_UNIT_COUNT)
    if (unit_count := len(varying_units)) > 1:
        absolute_correlations = compute_correlation(torch.cov(varying_units)).abs_().fill_diagonal_(0)
        metrics["correlation"] = float(absolute_correlations.sum()) / (unit_count * (unit_count - 1))
    return metrics
