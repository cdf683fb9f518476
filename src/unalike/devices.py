"""Validate device names and move batches to a model's device."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unalike.arrays import Array
from unalike.errors import InputError, get_first_line

# On these device types, batch norm has wrong gradients for channels-last or permuted input (pytorch#175189).
_DEVICES_WITH_BATCH_NORM_BUG = ("mps",)


def validate_device(device: str) -> str:
    """Return `device` if a tensor can be allocated on it, and raise an InputError otherwise."""
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"Cannot use the device {device!r}: {get_first_line(error)}") from error
    return device


def cast_like(batch: Tensor, reference: Tensor) -> Tensor:
    """Return `batch` on the device of `reference`. A floating-point batch is also cast to its dtype."""
    if batch.is_floating_point():
        batch = batch.to(reference.dtype)  # The cast precedes the move because MPS does not support float64.
    return batch.to(reference.device)


def convert_to_numpy(values: Any) -> Array:
    """Return `values` as an array. It may be a tensor, or a list of tensors, on any device and of any real dtype."""
    if isinstance(values, Tensor):
        tensor = values.detach().cpu()
        is_low_precision = tensor.is_floating_point() and tensor.itemsize < 4  # NumPy has no bfloat16 or float8.
        return (tensor.float() if is_low_precision else tensor).numpy()
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        return np.asarray([convert_to_numpy(value) for value in values])
    return np.asarray(values)


def _make_inputs_contiguous(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(x.contiguous() for x in inputs)


@contextmanager
def ensure_contiguous_batch_norm_inputs(model: nn.Module) -> Iterator[None]:
    """Make the inputs of the batch norms in `model` contiguous within the block, if its device requires that."""
    with ExitStack() as hooks:
        if next(model.parameters()).device.type in _DEVICES_WITH_BATCH_NORM_BUG:
            for module in model.modules():
                if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
                    hooks.enter_context(module.register_forward_pre_hook(_make_inputs_contiguous))
        yield
