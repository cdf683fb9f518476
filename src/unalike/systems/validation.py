"""Validate the inputs, targets and value ranges that are passed to a system."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from unalike.errors import InputError, get_first_line


@contextmanager
def translate_shape_errors(row_shape: Sequence[int]) -> Iterator[None]:
    """Convert a torch error inside the block to an `InputError` that names `row_shape`."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError) as error:
        raise InputError(
            f"The system does not accept rows of shape {tuple(row_shape)}. The batch axis must come first, followed "
            f"by any channel axis: {get_first_line(error)}"
        ) from error


def require_targets(system: nn.Module, y: Tensor | None) -> Tensor:
    """Return `y`, or raise an `InputError` that names the class of `system` if `y` is None."""
    if y is None:
        raise InputError(f"{type(system).__name__} requires targets: pass y.")
    return y


def validate_class_indices(system: nn.Module, y: Tensor | None, class_count: int | None = None) -> None:
    """Raise unless `y` is a vector of non-negative integers that are below `class_count`, if that is not None."""
    y = require_targets(system, y)
    if y.is_floating_point() or y.ndim != 1:
        raise InputError(f"y must contain one integer class index per row, got {y.dtype} of shape {tuple(y.shape)}.")
    if y.min() < 0 or (class_count is not None and y.max() >= class_count):
        valid_range = "non-negative" if class_count is None else f"from 0 to {class_count - 1}"
        raise InputError(f"Class indices must be {valid_range}, but y ranges from {y.min()} to {y.max()}.")


def validate_span(span: tuple[float, float]) -> tuple[float, float]:
    """Return `span` as two floats, or raise unless it is a finite interval of positive length."""
    low, high = map(float, span)
    if not -math.inf < low < high < math.inf:
        raise InputError(f"span must be a finite (low, high) pair with low < high, got {span}.")
    return low, high


def is_outside_span(values: Tensor, span: tuple[float, float]) -> Tensor:
    """Return the mask of the `values` that lie outside `span` by more than rounding error."""
    tolerance = 1e-6 * max(map(abs, span))
    return (values < span[0] - tolerance) | (values > span[1] + tolerance)


def validate_within_span(values: Tensor, span: tuple[float, float], argument_name: str) -> None:
    """Raise an `InputError` that names `argument_name` if any of `values` lies outside `span`."""
    if is_outside_span(values, span).any():
        low, high = values.aminmax()
        raise InputError(
            f"{argument_name} ranges from {low:g} to {high:g}, outside span={span}. Set span= to cover that range."
        )


def validate_feature_count(encoder_output: Tensor, feature_count: int) -> None:
    """Raise unless `encoder_output` has shape (rows, `feature_count`)."""
    if encoder_output.shape[1:] != (feature_count,):
        raise InputError(
            f"The encoder returns rows of shape {tuple(encoder_output.shape[1:])}, but features={feature_count}."
        )
