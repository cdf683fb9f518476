"""Prevent a loss term with a non-finite value or gradient from reaching the weights."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class _NonFiniteTracker:
    """Records whether the penalty was ever non-finite. The flags remain on the device, to avoid synchronization."""

    has_non_finite_penalty: Tensor | bool = False
    #: If the penalty's input is non-finite, the model has diverged and the penalty is not the cause.
    is_input_finite: Tensor | bool = True

    def replace_non_finite(self, tensor: Tensor, is_stacked: bool) -> Tensor:
        """Return `tensor`, or zeros if any element is non-finite. Members of a stack are checked independently."""
        rows = tensor.reshape(len(tensor) if is_stacked else 1, -1)
        is_finite = rows.isfinite().all(1, keepdim=True)
        self.has_non_finite_penalty = self.has_non_finite_penalty | (~is_finite.all() & self.is_input_finite)
        return torch.where(is_finite, rows, 0).view(tensor.shape)


class _FiniteGuard(torch.autograd.Function):
    """An identity function that zeroes a non-finite gradient, and also a non-finite value if `is_output` is True."""

    @staticmethod
    def forward(tensor: Tensor, tracker: _NonFiniteTracker, is_output: bool, is_stacked: bool) -> Tensor:
        if is_output:
            return tracker.replace_non_finite(tensor, is_stacked)
        tracker.is_input_finite = tensor.isfinite().all()
        return tensor.view_as(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _, ctx.tracker, _, ctx.is_stacked = inputs

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        return ctx.tracker.replace_non_finite(grad_output, ctx.is_stacked), None, None, None

    @staticmethod
    def vmap(info: Any, in_dims: Any, tensor: Tensor, tracker: _NonFiniteTracker, is_output: bool, _: bool) -> Any:
        return _FiniteGuard.apply(tensor.movedim(in_dims[0], 0), tracker, is_output, True), 0


@contextmanager
def suppress_non_finite(penalty: Callable[..., Tensor]) -> Iterator[Callable[..., Tensor]]:
    """Yield a wrapper of `penalty` that zeroes a non-finite value or gradient, and warn on exit if that happened."""
    tracker = _NonFiniteTracker()

    def compute_guarded_penalty(tensor: Tensor, *labels: Tensor) -> Tensor:
        value = penalty(_FiniteGuard.apply(tensor, tracker, False, False), *labels)
        return _FiniteGuard.apply(value, tracker, True, False)

    yield compute_guarded_penalty
    if tracker.has_non_finite_penalty:
        name = getattr(penalty, "__name__", type(penalty).__name__)
        warnings.warn(
            f"The penalty {name} or its gradient was not finite in some steps, which were trained without the penalty.",
            stacklevel=2,
        )
