"""Dtype and autocast helpers that keep penalties in float32 or float64, regardless of the model's precision."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def promote_to_float32(tensor: Tensor) -> Tensor:
    """Return `tensor` cast to float32, or unchanged if it is float64."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def _supports_float64(device: torch.device) -> bool:
    """Return whether `device` supports float64. Apple's MPS and some other accelerators do not."""
    return device.type in ("cpu", "cuda")


def cast_to_float64(tensor: Tensor) -> Tensor:
    """Return `tensor` cast to float64, on the CPU if its device does not support float64."""
    return (tensor if _supports_float64(tensor.device) else tensor.cpu()).double()


def move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`, cast from float64 to float32 if `device` does not support float64."""
    needs_downcast = tensor.dtype == torch.float64 and not _supports_float64(device)
    return (tensor.float() if needs_downcast else tensor).to(device)


def disable_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    """Return a context that disables autocast on the device of `tensor`, so that matrix products keep its dtype."""
    device_type = "cpu" if tensor.is_cpu else tensor.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return nullcontext()
