"""Collate the individual samples of a dataset into batches."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import batched, groupby
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unalike.batching.nested import find_arrays, is_tuple_or_list
from unalike.labels import IGNORE_INDEX


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Number | np.bool_) or (isinstance(value, Tensor | np.ndarray) and value.ndim == 0)


def _is_flat_mapping(mapping: Mapping[Any, Any]) -> bool:
    """Return whether `mapping` is non-empty and contains no arrays, tuples or lists."""
    return bool(mapping) and not find_arrays(mapping) and not any(map(is_tuple_or_list, mapping.values()))


def is_sample(item: Any) -> bool:
    """Return whether `item` is unambiguously one sample: a string, an image, a labelled row or a tokenized text."""
    if isinstance(item, Mapping):
        if len(token_ids := item.get("input_ids", ())):
            return _is_scalar(token_ids[0])
        label = item.get("label", item.get("labels"))
        return _is_scalar(label) or isinstance(label, str) or _is_flat_mapping(item)
    if is_tuple_or_list(item):
        return len(item) == 2 and not isinstance(item[0], str) and (_is_scalar(item[1]) or isinstance(item[1], str))
    return isinstance(item, str) or hasattr(item, "getpixel")


def _convert_numeric_to_tensor(value: Any) -> Any:
    """Return a number, a nested list of numbers or a numeric array as a tensor, and any other `value` unchanged."""
    first_element = value
    while isinstance(first_element, list) and first_element:
        first_element = first_element[0]
    if isinstance(first_element, Number | np.bool_) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        try:
            return torch.as_tensor(np.array(value))
        except (TypeError, ValueError):  # The nested lists are ragged.
            return value
    return value


def collate_samples(samples: list[Any]) -> Any:
    """Return one batch with the nested structure of the `samples`. Fields whose shapes differ remain lists."""
    first_sample = samples[0]
    if isinstance(first_sample, Mapping):
        if "boxes" in first_sample:  # Detection models accept their targets as a list.
            return samples
        return {key: collate_samples([sample[key] for sample in samples]) for key in first_sample}
    values = [_convert_numeric_to_tensor(sample) for sample in samples]
    if all(isinstance(value, Tensor) for value in values):
        return torch.stack(values) if len({value.shape for value in values}) == 1 else values
    if is_tuple_or_list(first_sample) and len({len(sample) for sample in samples}) == 1:
        columns = [collate_samples(list(column)) for column in zip(*samples, strict=True)]
        return type(first_sample)(*columns) if hasattr(first_sample, "_fields") else tuple(columns)
    return samples


def pad_token_columns(columns: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """Right-pad the tokenized `columns`, and add an attention mask if the sequence lengths differ.

    Token IDs are padded with the `pad_token_id` of `model`, labels with `IGNORE_INDEX`, and other columns with 0.
    """
    lengths = [len(token_ids) for token_ids in columns["input_ids"]]
    padded_columns = dict(columns)
    if len(set(lengths)) > 1:
        padded_columns.setdefault("attention_mask", [[1] * length for length in lengths])
    pad_token_id = getattr(getattr(model, "config", None), "pad_token_id", None) or 0
    padding_values = {"input_ids": pad_token_id, "labels": IGNORE_INDEX, "label": IGNORE_INDEX}
    for name, column in padded_columns.items():
        if not is_tuple_or_list(column):
            continue
        rows = [_convert_numeric_to_tensor(row) for row in column]
        if all(isinstance(row, Tensor) and row.ndim > 0 for row in rows):
            padding_value = padding_values.get(name, 0)
            padded_columns[name] = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=padding_value)
    return padded_columns


def _get_input_shapes(sample: Any) -> Any:
    """Return the shapes in the first field of `sample`, which determine the samples that it can be stacked with."""
    inputs = sample[0] if isinstance(sample, tuple) else sample
    values = inputs.values() if isinstance(inputs, Mapping) else [inputs]
    return [getattr(_convert_numeric_to_tensor(value), "shape", None) for value in values]


def iter_collated_batches(samples: Iterable[Any], batch_size: int, model: nn.Module) -> Iterator[Any]:
    """Yield batches of up to `batch_size` consecutive `samples`, starting a new batch where the input shape changes.

    Tokenized texts are padded for `model` instead.
    """
    for chunk in batched(samples, batch_size):
        first_sample = chunk[0]
        if isinstance(first_sample, Mapping) and "input_ids" in first_sample:
            columns = pad_token_columns({key: [sample[key] for sample in chunk] for key in first_sample}, model)
            yield {
                key: collate_samples(column) if is_tuple_or_list(column) else column for key, column in columns.items()
            }
        elif not isinstance(first_sample, Tensor | np.ndarray | Mapping | tuple | list) and find_arrays(first_sample):
            yield from chunk  # Objects such as graphs cannot be stacked, so each object is one batch.
        else:
            for _, same_shape_samples in groupby(chunk, _get_input_shapes):
                yield collate_samples(list(same_shape_samples))
