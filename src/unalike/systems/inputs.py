"""Convert arrays, tensors and DataFrames to batches for a system."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from unalike.arrays import Array
from unalike.data.images import ImageFiles
from unalike.devices import cast_like
from unalike.errors import InputError, format_names


class TensorSource:
    """Validated numeric rows. Indexing with row indices returns a batch with the device and dtype of `reference`.

    Args:
        values: An array, tensor, DataFrame or `ImageFiles`.
        argument_name: "x" for inputs, whose uint8 values are pixels and are divided by 255, or "y" for targets, whose
            integers become int64.
        reference: The tensor whose device and floating-point dtype the batches get.
    """

    def __init__(self, values: Any, argument_name: str, reference: Tensor) -> None:
        self.is_target, self.reference = argument_name == "y", reference
        if isinstance(values, Tensor):
            values = values.detach().cpu()
            values = values.float() if values.dtype == torch.bfloat16 else values
        if isinstance(values, pd.DataFrame) and all(map(pd.api.types.is_numeric_dtype, values.dtypes)):
            # A mix of numeric and boolean columns would otherwise convert to an object array.
            values = values if self.is_target else values.astype(float)
        self.values = values if isinstance(values, ImageFiles) else np.asarray(values)
        if self.values.dtype.kind not in "biuf" or not self.values.shape or not len(self.values):
            raise InputError(
                f"{argument_name} must contain rows of numbers, got {self.values.dtype} of shape {self.values.shape}."
            )
        if isinstance(self.values, np.ndarray) and self.values.dtype.kind == "f":
            is_finite_row = np.isfinite(self.values).reshape(len(self), -1).all(1)
            if not is_finite_row.all():
                raise InputError(f"{argument_name} is not finite: row {is_finite_row.argmin()} has NaN or infinity.")

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one row."""
        return self.values.shape[1:]

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, row_indices: Array) -> Tensor:
        batch = cast_like(torch.from_numpy(self.values[row_indices]), self.reference)
        if self.is_target and not batch.is_floating_point():
            return batch.long()
        return batch.to(self.reference).div_(255) if batch.dtype == torch.uint8 else batch.to(self.reference)


def get_column_names(x: Any) -> list[str] | None:
    """Return the column names of `x` as strings, or None if `x` is not a DataFrame."""
    return list(map(str, x.columns)) if isinstance(x, pd.DataFrame) else None


def select_columns(x: Any, expected_names: list[str] | None) -> Any:
    """Return the columns `expected_names` of the DataFrame `x`, in that order. Any other `x` is returned unchanged."""
    actual_names = get_column_names(x)
    if actual_names is None or expected_names is None or actual_names == expected_names:
        return x
    name_counts = Counter(actual_names)
    if missing_names := [name for name in expected_names if name not in name_counts]:
        raise InputError(f"x lacks the columns {format_names(missing_names)}, which the system was trained on.")
    if len(set(expected_names)) < len(expected_names) or any(name_counts[name] > 1 for name in expected_names):
        raise InputError("Some column names are duplicated, so x must have exactly the training columns, in order.")
    return x.set_axis(actual_names, axis=1)[expected_names]


def add_batch_axis(row: Any) -> Any:
    """Return `row` as a batch of size 1. A Series becomes a DataFrame."""
    if isinstance(row, pd.Series):
        return pd.DataFrame([row.to_list()], columns=row.index)
    return row[None] if isinstance(row, Tensor) else np.asarray(row)[None]


def create_tensor_sources(model: nn.Module, x: Any, y: Any = None) -> list[TensorSource]:
    """Return a source for `x` and, unless `y` is None, one for `y`, with the device and dtype of `model`."""
    reference = next(model.parameters())
    sources = [TensorSource(x, "x", reference)]
    if y is not None:
        sources.append(TensorSource(y, "y", reference))
    if len(sources[0]) != len(sources[-1]):
        raise InputError(f"x has {len(sources[0]):,} rows, but y has {len(sources[-1]):,}.")
    return sources
