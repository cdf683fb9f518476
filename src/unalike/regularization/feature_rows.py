"""Alignment of labels and masks with the rows of a feature map or a sequence.

`row_shape` is the shape of the features without their unit axis, such as (batch, time).
"""

import torch
from torch import Tensor

from unalike.errors import InputError


def _broadcast_to_rows(values: Tensor, row_shape: tuple[int, ...]) -> Tensor | None:
    """Return `values` broadcast to `row_shape`, or None if the shapes are incompatible."""
    shape = tuple(values.shape)
    if shape == row_shape[: len(shape)]:
        return values.reshape(shape + (1,) * (len(row_shape) - len(shape))).expand(row_shape)
    if len(row_shape) == 2 and shape in (row_shape[1:], row_shape[::-1]):  # The features are (time, batch).
        return values.t().expand(row_shape)
    is_column = shape[-1:] == (1,) and len(shape) > 1
    if is_column and row_shape != (values.numel(),):
        return _broadcast_to_rows(values[..., 0], row_shape)
    return values.reshape(row_shape) if row_shape == (values.numel(),) else None


def broadcast_labels(labels: Tensor, row_shape: tuple[int, ...]) -> Tensor:
    """Return `labels` broadcast to `row_shape`, or raise InputError if the shapes are incompatible."""
    row_labels = _broadcast_to_rows(labels, row_shape)
    if row_labels is None:
        raise InputError(
            f"The labels of shape {tuple(labels.shape)} cannot be broadcast to the features' row shape {row_shape}."
        )
    return row_labels


def broadcast_mask(mask: Tensor | None, row_shape: tuple[int, ...], *, is_explicit: bool) -> Tensor | None:
    """Return `mask` as a boolean tensor of `row_shape`, or None if it does not apply to the features.

    An incompatible mask raises InputError if the user passed it explicitly, unless the features are pooled.
    """
    if mask is None:
        return None
    row_mask = _broadcast_to_rows(mask, row_shape)
    if row_mask is None and is_explicit and row_shape != mask.shape[:1]:
        raise InputError(
            f"The mask of shape {tuple(mask.shape)} cannot be broadcast to the features' row shape {row_shape}."
        )
    return None if row_mask is None else row_mask != 0


class SequenceOrientation:
    """The axis order of labels and masks, for batches whose sequence length equals their batch size.

    The shapes of such a batch are ambiguous, so it uses the order of the latest unambiguous batch. Until there is one,
    masks and per-sample labels are transposed if the layer is time-first.
    """

    def __init__(self, is_time_first: bool) -> None:
        self.needs_transpose = {"position labels": False}
        self.set_time_first(is_time_first)

    def set_time_first(self, is_time_first: bool) -> None:
        """Set whether the features are (time, batch) rather than (batch, time)."""
        self.needs_transpose |= {"mask": is_time_first, "sample labels": is_time_first}

    def align_axes(self, values: Tensor | None, row_shape: tuple[int, ...], is_mask: bool = False) -> Tensor | None:
        """Return `values` in the features' axis order if `row_shape` is square. Otherwise record their order."""
        if values is None or len(row_shape) != 2:
            return values
        if tuple(values.shape) not in (row_shape, row_shape[::-1], row_shape[:1], row_shape[1:]):
            return values
        input_type = "mask" if is_mask else "sample labels" if values.ndim == 1 else "position labels"
        if row_shape[0] == row_shape[1]:
            return values.t().expand(row_shape) if self.needs_transpose[input_type] else values
        if not torch.compiler.is_compiling():
            self.needs_transpose[input_type] = len(values) == row_shape[1]
        return values
