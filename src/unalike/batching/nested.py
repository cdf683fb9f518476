"""Find and transform the arrays inside nested tuples, lists, mappings and objects."""

from collections.abc import Callable, Mapping, MutableMapping
from copy import copy
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

# Objects may contain reference cycles, so their attributes are traversed only to this depth.
_MAX_OBJECT_DEPTH = 2


def is_array(value: Any) -> bool:
    """Return whether `value` is a tensor, a NumPy array, a data frame or a series."""
    return isinstance(value, Tensor | np.ndarray) or hasattr(type(value), "to_numpy")


def is_tuple_or_list(value: Any) -> bool:
    """Return whether `value` is a tuple or a list, excluding the named tuple `PackedSequence`."""
    return isinstance(value, tuple | list) and not isinstance(value, PackedSequence)


def is_text_column(value: Any) -> bool:
    """Return whether `value` is a tuple, a list or a one-dimensional array whose first element is a string."""
    is_column = is_tuple_or_list(value) or (is_array(value) and not isinstance(value, Tensor) and np.ndim(value) == 1)
    return is_column and isinstance(next(iter(value), None), str)


def _get_attributes(value: Any) -> dict[str, Any]:
    if callable(value) or isinstance(value, nn.Module):
        return {}
    if is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    return getattr(value, "__dict__", {})


def map_arrays(transform: Callable[[str, Any], Any], value: Any, name: str = "", depth: int = 0) -> Any:
    """Return a copy of `value` with each array replaced by `transform(name, array)`. `value` is not modified.

    Args:
        transform: Receives each array with the innermost key or attribute name that leads to it.
        value: An array, or any nesting of tuples, lists, mappings and objects.
        name: The name of `value` in its parent container.
        depth: The number of objects that enclose `value`.
    """
    if is_array(value):
        return transform(name, value)
    if isinstance(value, Mapping):
        mapping = copy(value) if isinstance(value, MutableMapping) else dict(value)
        for key, item in value.items():
            mapping[key] = map_arrays(transform, item, str(key), depth)
        return mapping
    if isinstance(value, PackedSequence):  # Its `batch_sizes` must remain on the CPU.
        packed_data = transform(name, value.data)
        return value.to(packed_data.device)._replace(data=packed_data)
    if is_tuple_or_list(value):
        if hasattr(value, "_fields"):
            return type(value)(*map_arrays(transform, value._asdict(), name, depth).values())
        items = [map_arrays(transform, item, name, depth) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if depth == _MAX_OBJECT_DEPTH or not find_arrays(_get_attributes(value), depth + 1):
        return value
    object_copy = copy(value)
    for key, item in _get_attributes(object_copy).copy().items():
        object.__setattr__(object_copy, key, map_arrays(transform, item, key, depth + 1))
    return object_copy


def find_arrays(value: Any, depth: int = 0) -> list[tuple[str, Any]]:
    """Return the (name, array) pair of each array that `map_arrays` visits in `value`."""
    named_arrays = []

    def collect_array(name: str, array: Any) -> Any:
        named_arrays.append((name, array))
        return array

    map_arrays(collect_array, value, depth=depth)
    return named_arrays


def move_to_model_device(value: Any, model: nn.Module) -> Any:
    """Return a copy of `value` whose numeric arrays are tensors on the device of `model`, with floats in its dtype."""
    state_tensors = (tensor for tensors in (model.parameters(), model.buffers()) for tensor in tensors)
    weight = next((tensor for tensor in state_tensors if tensor.is_floating_point()), torch.zeros(()))

    def move_array(_: str, array: Any) -> Any:
        if not isinstance(array, Tensor):
            if is_text_column(array):
                return list(array)
            array = np.array(array)  # This copies, because torch does not support read-only arrays or negative strides.
            if array.dtype.kind == "O" and array.ndim == 2:  # A data frame with mixed column types has dtype object.
                array = array.astype(float)
            if array.dtype.kind not in "biufc":
                return array
        tensor = torch.as_tensor(array)
        return tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else None)

    return map_arrays(move_array, value)
