"""Recognize the pairs of texts that a cross-encoder scores, in the containers that users store them in."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from unalike.batching.nested import is_text_column, is_tuple_or_list
from unalike.batching.signatures import BatchBinding
from unalike.errors import InputError

_LABEL_NAMES = ("labels", "label", "scores", "score")


def is_cross_encoder(model: nn.Module) -> bool:
    """Return whether `model` is a `CrossEncoder`, without importing sentence-transformers."""
    return any(base_class.__name__ == "CrossEncoder" for base_class in type(model).__mro__)


def is_text_pair(item: Any) -> bool:
    """Return whether `item` is one sample of two texts, optionally followed by a numeric label."""
    if not (is_tuple_or_list(item) and is_text_column(item) and len(item) in (2, 3)):
        return False
    return isinstance(item[1], str) and not any(isinstance(label, str) for label in item[2:])


def _contains_text_pairs(value: Any) -> bool:
    return is_tuple_or_list(value) and bool(value) and is_text_pair(value[0])


def _split_into_columns(batch: Any) -> list[Any]:
    """Return the text columns of `batch`, followed by its labels if it has any."""
    if isinstance(batch, Mapping) or hasattr(batch, "columns"):
        label_names = [name for name in _LABEL_NAMES if name in batch][:1]
        text_names = [name for name in batch if name not in label_names and is_text_column(batch[name])]
        return [batch[name] for name in text_names + label_names]
    if isinstance(batch, np.ndarray) and batch.ndim == 2:
        return list(batch.T)
    if not is_tuple_or_list(batch) or not batch:
        return []
    if len(batch) == 2 and _contains_text_pairs(batch[0]):  # The batch is (pairs, labels).
        return [*zip(*batch[0], strict=True), batch[1]]
    # A list holds samples and a tuple holds columns. Their shapes coincide in a batch of two samples.
    if isinstance(batch, list) and all(map(is_text_pair, batch)):
        return list(zip(*batch, strict=True))
    return list(batch)


def bind_text_pairs(batch: Any) -> BatchBinding | None:
    """Return `batch` as one argument of two text columns, or None if it contains no texts, as after tokenization."""
    columns = _split_into_columns(batch)
    is_text_flags = [is_text_column(column) or isinstance(column, str) for column in columns]
    if not any(is_text_flags):
        return None
    if is_text_flags not in ([True, True], [True, True, False]) or isinstance(columns[0], str):
        raise InputError(
            "A CrossEncoder requires pairs of texts. Pass data as a list of (query, document) tuples, or as two "
            "text columns with optional labels."
        )
    return BatchBinding(((list(columns[0]), list(columns[1])),), labels=columns[2] if columns[2:] else None)
