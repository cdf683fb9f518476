"""The log entries and the checkpoint state of a model's attachments, shared by the trainer callbacks."""

import warnings
from typing import Any

from torch import nn

from unalike.errors import InputError
from unalike.integrations.metrics import compute_feature_metrics
from unalike.regularization import attachments


def collect_attachment_stats(model: nn.Module) -> dict[str, float]:
    """Return the `stats` of the attachments of `model` as `unalike/KEY`, or `unalike/LAYER/KEY` for several layers."""
    model_attachments = attachments(model)
    stats: dict[str, float] = {}
    for attachment in model_attachments:
        prefix = f"{attachment.layers[0]}/" if len(model_attachments) > 1 and len(attachment.layers) == 1 else ""
        stats |= {f"unalike/{prefix}{key}": float(value) for key, value in attachment.stats.items()}
    return stats


def collect_feature_metrics(model: nn.Module) -> dict[str, float]:
    """Return the feature metrics of the attached layers of `model`, keyed as in `collect_attachment_stats`.

    The metrics are too expensive to compute at every step.
    """
    layers = [
        (layer_name, regularizer)
        for attachment in attachments(model)
        for layer_name, regularizer in zip(attachment.layers, attachment._regularizers, strict=True)
    ]
    metrics: dict[str, float] = {}
    for layer_name, regularizer in layers:
        if regularizer.feature_history is not None:
            prefix = f"{layer_name}/" if len(layers) > 1 else ""
            layer_metrics = compute_feature_metrics(regularizer.feature_history)
            metrics |= {f"unalike/{prefix}{key}": float(value) for key, value in layer_metrics.items()}
    return metrics


def load_attachment_states(model: nn.Module, states: list[dict[str, Any]]) -> None:
    """Load the `states` of a checkpoint into the attachments of `model`, in order."""
    model_attachments = attachments(model)
    if not states:  # A regularized run may resume from the checkpoint of an unregularized run.
        if model_attachments:
            warnings.warn(
                "The checkpoint contains no attachment state, so the attachments keep their initial state.",
                stacklevel=2,
            )
        return
    if len(model_attachments) != len(states):
        raise InputError(
            f"The checkpoint has {len(states)} attachments, but the model has {len(model_attachments)}. "
            "Call attach before resuming."
        )
    for attachment, state in zip(model_attachments, states, strict=True):
        attachment.load_state_dict(state)
