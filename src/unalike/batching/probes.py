"""Resolve ambiguous input formats with trial forward passes, which do not modify the model."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from unalike.batching.batch import Batch
from unalike.batching.eval_mode import use_eval_mode
from unalike.tracing.axis_roles import AxisTracer, TensorRecord
from unalike.tracing.layouts import OTHER, SAMPLE, STEP, create_axis, has_role


def can_run(model: nn.Module, run_forward: Callable[[], Any]) -> bool:
    """Return whether `run_forward()` raises no exception, with `model` in eval mode and gradients disabled."""
    with use_eval_mode(model), torch.no_grad():
        try:
            run_forward()
        except Exception:  # A model may raise any exception on invalid input.
            return False
    return True


def is_single_image(model: nn.Module, value: Tensor) -> bool:
    """Return whether `model` treats the 3-D `value` as one image, not as a batch of sequences or grayscale images."""
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    if not any(convolution.in_channels == len(value) for convolution in convolutions):
        return False
    input_ranks: list[int] = []
    with ExitStack() as stack:
        for convolution in convolutions:
            stack.enter_context(convolution.register_forward_pre_hook(lambda _, args: input_ranks.append(args[0].ndim)))
        if can_run(model, lambda: model(value.clone())) and 3 not in input_ranks:
            return False
    return can_run(model, lambda: model(value[None].clone())) or can_run(model, lambda: model([value.clone()]))


def detect_sample_axis(model: nn.Module, batch: Batch) -> int | None:
    """Return the input axis, 0 or 1, that the torch sequence layers of `model` use as their sample axis, or None."""
    axis_tracer = AxisTracer(model)
    for name, array in batch.inputs:
        if isinstance(array, Tensor) and array.ndim > 1 and "mask" not in name:
            roles = [SAMPLE, STEP, *[OTHER] * (array.ndim - 2)]
            axis_tracer[array] = TensorRecord(tuple(map(create_axis, roles, array.shape)))

    def run_traced_forward() -> None:
        with axis_tracer:
            batch.run_model(model)

    can_run(model, run_traced_forward)
    for time_axis, sample_axis in axis_tracer.sequence_axes:
        if has_role(sample_axis, SAMPLE):
            return 0
        if has_role(sample_axis, STEP) and (not time_axis or has_role(time_axis, SAMPLE)):
            return 1
    return None
