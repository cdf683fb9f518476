"""Regroup the samples of several batches into new batches."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unalike.batching.batch import Batch


def describe_layout(batch: Batch) -> str:
    """Return a key that is equal for splittable batches that differ only in their samples."""

    def describe_column(column: Any, axis: int) -> str:
        if not isinstance(column, Tensor):
            return "list"
        return f"{column.dtype} {column.device} {axis} {column.shape[:axis]} {column.shape[axis + 1 :]}"

    layout = batch.transform_columns(describe_column)
    return repr((layout.args, layout.kwargs, layout.labels))


def _list_columns(batch: Batch) -> list[Any]:
    columns: list[Any] = []
    batch.transform_columns(lambda column, _: columns.append(column))
    return columns


def concatenate_batches(batches: Sequence[Batch]) -> Batch:
    """Return one batch with the samples of `batches`, in order. They must have the same `describe_layout`."""
    if len(batches) == 1:
        return batches[0]
    parts_by_column = zip(*map(_list_columns, batches), strict=True)

    def concatenate_column(column: Any, axis: int) -> Any:
        parts = next(parts_by_column)
        if isinstance(column, Tensor):
            return torch.cat(parts, axis)
        return np.concatenate(parts, axis) if isinstance(column, np.ndarray) else list(chain.from_iterable(parts))

    class_names = max((batch.class_names for batch in batches), key=len)
    return replace(batches[0].transform_columns(concatenate_column), class_names=class_names)
