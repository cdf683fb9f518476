"""Argument validation for the penalty formulas."""

import math

import torch
from torch import Tensor

from unalike.errors import InputError, create_unknown_name_error
from unalike.kernels.precision import move_to_device, promote_to_float32

# A float32 units x units matrix of this size occupies 4 GB.
MAX_PAIRWISE_UNIT_COUNT = 32_768


def validate_features(h: Tensor, *, pairwise: bool = False) -> Tensor:
    """Validate the (samples, units) tensor `h` and return it in float32 or float64.

    Set `pairwise` if the caller allocates a units x units matrix, which limits the unit count.
    """
    if not isinstance(h, Tensor):
        raise InputError(f"Expected a (samples, units) tensor, got {type(h).__name__}.")
    if h.ndim != 2 or h.numel() == 0:
        raise InputError(
            f"Expected a (samples, units) tensor with at least one sample and one unit, got shape {tuple(h.shape)}."
        )
    if not h.is_floating_point():
        raise InputError(f"Expected floating-point features, got {h.dtype}.")
    if pairwise and h.shape[1] > MAX_PAIRWISE_UNIT_COUNT:
        raise InputError(
            f"The features have {h.shape[1]:,} units, which exceeds the limit of {MAX_PAIRWISE_UNIT_COUNT:,} for a "
            "units x units matrix. Pool the layer, or use wld-direct or decov."
        )
    return promote_to_float32(h)


def validate_positive(name: str, value: float, *, allow_zero: bool = False) -> float:
    """Return `value` as a float, or raise an InputError for the parameter `name` unless it is finite and positive."""
    if not (0 < value < math.inf or (allow_zero and value == 0)):
        raise InputError(f"{name} must be finite and {'at least' if allow_zero else 'above'} 0, got {value!r}.")
    return float(value)


def validate_fraction(name: str, value: float) -> float:
    """Return `value` as a float, or raise an InputError for the parameter `name` unless it is in [0, 1]."""
    if not 0 <= value <= 1:
        raise InputError(f"{name} must be from 0 to 1, got {value!r}.")
    return float(value)


def validate_labels(labels: Tensor, h: Tensor) -> Tensor:
    """Check that `labels` has one entry per row of `h`, and return it as a tensor on the device of `h`."""
    labels = move_to_device(torch.as_tensor(labels), h.device)
    if labels.shape != h.shape[:1]:
        raise InputError(f"Expected {len(h)} labels, one per row of the features, got shape {tuple(labels.shape)}.")
    return labels


def validate_row_mask(mask: Tensor | None, h: Tensor) -> Tensor | None:
    """Check that `mask` has one entry per row of `h`, and return it as a boolean tensor on the device of `h`."""
    if mask is not None and mask.shape != h.shape[:1]:
        raise InputError(
            f"Expected a mask of {len(h)} entries, one per row of the features, got shape {tuple(mask.shape)}."
        )
    return None if mask is None else mask.to(h.device, torch.bool)


def is_mean_reduction(reduction: str) -> bool:
    """Return True for "mean" and False for "sum", and raise an InputError for any other `reduction`."""
    if reduction not in ("sum", "mean"):
        raise create_unknown_name_error("reduction", reduction, ["sum", "mean"])
    return reduction == "mean"
