"""The arguments, padding masks and labels of one forward pass."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from unalike.batching.collation import is_sample
from unalike.batching.masks import create_mask_from_lengths, find_padding_masks
from unalike.batching.nested import find_arrays, is_array, is_tuple_or_list, map_arrays
from unalike.labels import IGNORE_INDEX

ForwardFunction = Callable[[Any, Any], Any]


@dataclass
class Batch:
    """The arguments of one call of a model, with their labels.

    A column is an array or a list, in the arguments or the labels, that is expected to have one entry per sample.

    Attributes:
        args: The positional arguments. If `forward` is set, the only element is the user's batch.
        kwargs: The keyword arguments.
        labels: The labels, or None if the data has none.
        forward: The user's `forward(model, batch)` function, which replaces the direct call of the model.
        parameter_names: The names of the parameters of the model's `forward`, to which `args` bind in order.
        time_first: Whether sequences have shape (positions, samples, ...), as in torch's layers without `batch_first`.
        is_image_list: Whether the first argument is a list with one image per sample.
        class_names: For string labels, the names that have occurred so far, ordered by class index.
        notes: Messages for the user about how the data was bound to the model's parameters.
        is_forward_per_sample: Whether `forward` was verified to process each sample independently of the others.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    labels: Tensor | None = None
    forward: ForwardFunction | None = None
    parameter_names: Sequence[str] = ()
    time_first: bool = False
    is_image_list: bool = False
    class_names: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    is_forward_per_sample: bool = False

    def run_model(self, model: nn.Module) -> Any:
        """Return the output of `model` on this batch. Tensors are cloned, so the model may modify its arguments."""
        args, kwargs = map_arrays(lambda _, x: x.clone() if isinstance(x, Tensor) else x, (self.args, self.kwargs))
        return model(*args, **kwargs) if self.forward is None else self.forward(model, *args)

    @property
    def inputs(self) -> list[tuple[str, Any]]:
        """The (name, array) pair of each array in the arguments."""
        return find_arrays(self._get_named_arguments())

    @property
    def size(self) -> int:
        """The number of samples. For a graph, it is the row count of the first array."""
        first_argument = next(iter(self._get_named_arguments().values()), None)
        if isinstance(first_argument, PackedSequence):
            return int(first_argument.batch_sizes[0])
        return next(iter(self.get_column_lengths()), 1)

    @property
    def nbytes(self) -> int:
        """The total size in bytes of the arrays in the arguments."""
        return sum(array.nbytes for _, array in self.inputs)

    @property
    def masks(self) -> dict[str, Tensor]:
        """The padding masks of the inputs, keyed by the prefix of their names, such as "" or "decoder_"."""
        masks = find_padding_masks(self.inputs)
        if not masks and (mask := create_mask_from_lengths(self.inputs, self.time_first)) is not None:
            masks[""] = mask
        decoder_ids = self.kwargs.get("decoder_input_ids")
        if decoder_ids is not None and self.labels is not None and self.labels.shape == decoder_ids.shape:
            masks.setdefault("decoder_", (self.labels != IGNORE_INDEX).to(decoder_ids.device))
        return masks

    @property
    def mask(self) -> Tensor | None:
        """The (samples, positions) mask of the output, False at padding. An encoder-decoder uses its decoder's."""
        masks = self.masks
        for name, prefix in (("decoder_input_ids", "decoder_"), ("tgt", "tgt_")):
            if name in self._get_named_arguments():
                return masks.get(prefix)
        return masks.get("", masks.get("src_"))

    def get_sample_axis(self, name: str, array: Any) -> int:
        """Return the sample axis of the input `name`. Padding masks are batch-first even if `time_first` is set."""
        return int(self.time_first and np.ndim(array) > 1 and not name.endswith(("padding_mask", "attention_mask")))

    def get_label_axis(self, labels: Tensor) -> int:
        """Return the sample axis of `labels`."""
        return int(self.time_first and labels.shape[:2] == np.shape(self.inputs[0][1])[:2])

    def get_column_lengths(self) -> list[int]:
        """Return the sample count of each column, with the labels last.

        If the arguments have no columns, as for a graph object, return the length of each array inside them.
        """
        lengths = []

        def record_length(column: Any, axis: int) -> Any:
            lengths.append(np.shape(column)[axis] if axis else len(column))
            return column

        self._map_columns(record_length)
        if len(lengths) > (self.labels is not None):
            return lengths
        return [len(array) for _, array in self.inputs if np.ndim(array)]

    def is_splittable(self) -> bool:
        """Return whether every array has one entry per sample and none relates samples, as a graph's edges do."""
        non_column_values = self._map_columns(lambda *_: None)
        if any(np.ndim(array) for _, array in find_arrays(non_column_values)):  # An object contains arrays.
            return False
        sample_count = self.size
        for name, array in self.inputs:
            is_adjacency = (
                "edge" in name or "adj" in name or (isinstance(array, Tensor) and array.layout != torch.strided)
            )
            is_square_mask = name.endswith("mask") and np.shape(array) == (sample_count, sample_count)
            if is_adjacency or (is_square_mask and not find_padding_masks([(name, array)])):
                return False
        return set(self.get_column_lengths()) == {sample_count}

    def select_samples(self, indices: Sequence[int]) -> "Batch | None":
        """Return a batch of the samples at `indices`, or None if this batch cannot be split safely."""
        is_per_sample = self.forward is None or self.is_forward_per_sample
        return self.slice_samples(list(indices)) if is_per_sample and self.is_splittable() else None

    def slice_samples(self, sample_indices: slice | list[int]) -> "Batch":
        """Return a batch of the samples at `sample_indices`, without checking `is_splittable`."""

        def slice_column(column: Any, axis: int) -> Any:
            if not is_tuple_or_list(column):
                return column[:, sample_indices] if axis else getattr(column, "iloc", column)[sample_indices]
            if isinstance(sample_indices, slice):
                return column[sample_indices]
            return [column[index] for index in sample_indices]

        return self.transform_columns(slice_column)

    def transform_columns(self, transform: Callable[[Any, int], Any]) -> "Batch":
        """Return a batch in which each column is replaced by `transform(column, sample_axis)`."""
        args, kwargs, labels = self._map_columns(transform)
        return replace(self, args=args, kwargs=kwargs, labels=labels)

    def _get_named_arguments(self) -> dict[str, Any]:
        names = [*self.parameter_names, *(f"argument {index}" for index in range(len(self.args)))]
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    def _map_columns(self, transform: Callable[[Any, int], Any]) -> tuple[Any, Any, Any]:
        """Return (args, kwargs, labels) with each column replaced by `transform(column, sample_axis)`."""

        def map_value(name: str, value: Any, is_sample_list: bool = False) -> Any:
            if is_array(value):
                return transform(value, self.get_sample_axis(name, value)) if np.ndim(value) else value
            if isinstance(value, Mapping):
                return _replace_values(value, {key: map_value(str(key), item) for key, item in value.items()})
            if not is_tuple_or_list(value) or not value:
                return value
            if is_sample_list or is_sample(value[0]) or np.isscalar(value[0]) or "boxes" in _get_keys(value[0]):
                return transform(value, 0)
            items = [map_value(name, item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)

        values = [
            map_value(name, value, self.is_image_list and index == 0)
            for index, (name, value) in enumerate(self._get_named_arguments().items())
        ]
        positional_count = len(self.args)
        labels = None if self.labels is None else transform(self.labels, self.get_label_axis(self.labels))
        return tuple(values[:positional_count]), dict(zip(self.kwargs, values[positional_count:], strict=True)), labels


def _get_keys(value: Any) -> Iterable[Any]:
    return value if isinstance(value, Mapping) else ()


def _replace_values(mapping: Mapping[Any, Any], new_values: dict[Any, Any]) -> Mapping[Any, Any]:
    """Return a copy of `mapping` updated with `new_values`. It keeps its class, on which a model may depend."""
    mapping_copy = map_arrays(lambda _, array: array, mapping)
    mapping_copy.update(new_values)
    return mapping_copy
