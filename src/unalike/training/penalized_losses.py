"""Context managers that add a penalty to a loss function, either through `attach` or as a weighted loss term."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from unalike.penalties.registry import PenaltyLike
from unalike.regularization import attach, capture
from unalike.training.finite_guard import suppress_non_finite

#: Maps a batch's inputs and optional targets to a scalar loss.
LossFunction = Callable[..., Tensor]


@contextmanager
def attach_penalty(
    loss_function: LossFunction, model: nn.Module, layer: str | None, penalty: PenaltyLike, **options: Any
) -> Iterator[LossFunction]:
    """Attach `penalty` to `model`, and yield a wrapper of `loss_function` that passes the labels to the penalty.

    `options` are passed to `attach`. An option that is None takes its default value.
    """
    attachment = attach(model, layer, penalty, **{name: value for name, value in options.items() if value is not None})

    def compute_loss(x: Tensor, y: Tensor | None = None) -> Tensor:
        if needs_labels(penalty):
            attachment.feed(labels=y)
        return loss_function(x, y)

    try:
        yield compute_loss
    finally:
        attachment.remove()


@contextmanager
def add_penalty_term(
    loss_function: LossFunction,
    model: nn.Module,
    layer: str | None,
    penalty: Callable[..., Tensor],
    *,
    weight: float = 1.0,
    max_rows: int | None = None,
) -> Iterator[LossFunction]:
    """Yield `loss_function` plus `weight` times the `penalty` of `layer`'s features, subsampled to `max_rows` rows."""
    with capture(model, layer) as features, suppress_non_finite(penalty) as guarded_penalty:
        (layer_name,) = features

        def compute_penalized_loss(x: Tensor, y: Tensor | None = None) -> Tensor:
            loss = loss_function(x, y)
            arguments = [features[layer_name]]
            if needs_labels(penalty) and y is not None:
                arguments.append(features.labels(layer_name, y))
            if max_rows is not None and len(arguments[0]) > max_rows:
                sampled_indices = torch.randperm(len(arguments[0]), device=x.device)[:max_rows]
                arguments = [argument[sampled_indices] for argument in arguments]
            return loss + weight * guarded_penalty(*arguments)

        yield compute_penalized_loss


def needs_labels(penalty: object) -> bool:
    """Return whether the penalty module or function takes class labels as its second argument."""
    return bool(getattr(penalty, "needs_labels", False))
