"""Iterate over the user's data, in any supported container, as batches for a model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import Dataset, default_collate

from unalike.batching.batch import Batch as Batch
from unalike.batching.batch import ForwardFunction as ForwardFunction
from unalike.batching.collation import collate_samples, is_sample, iter_collated_batches, pad_token_columns
from unalike.batching.decoder_inputs import add_decoder_inputs
from unalike.batching.nested import find_arrays, is_array, is_text_column, is_tuple_or_list, move_to_model_device
from unalike.batching.probes import can_run, detect_sample_axis, is_single_image
from unalike.batching.signatures import CALLBACK_HINT, BatchBinding, ForwardSignature
from unalike.batching.text_pairs import bind_text_pairs, is_cross_encoder, is_text_pair
from unalike.errors import InputError, format_names

LabelFunction = Callable[[Any], Any]

_PROBE_SAMPLE_COUNT = 3


def _is_full_batch(data: Any) -> bool:
    """Return whether `data` holds the inputs and labels of all samples as columns, and is not a sequence of batches."""
    if is_array(data) or isinstance(data, Mapping | PackedSequence):
        return True
    if not is_tuple_or_list(data) or not data:
        return False
    if isinstance(data, list):
        return len(data) == 2 and all(map(is_array, data)) and np.ndim(data[1]) == 1 and np.ndim(data[0]) > 1
    first_item, last_item = data[0], data[-1]
    return is_array(first_item) or (
        len(data) == 2 and (is_array(last_item) or not find_arrays(last_item) or is_text_column(first_item))
    )


def _is_single_object(data: Any) -> bool:
    """Return whether `data` is one batch object, such as a graph. A PyG graph is iterable, but over its attributes."""
    if hasattr(data, "edge_index"):
        return True
    return not isinstance(data, Iterable) and not hasattr(data, "__getitem__") and bool(find_arrays(data))


def _remove_labels(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in batch.items() if key not in ("label", "labels")}


class _BatchReader:
    """Converts data to batches for one model. Ambiguities are resolved once, by running the model on a small probe."""

    def __init__(self, model: nn.Module, forward: ForwardFunction | None, get_labels: LabelFunction | None) -> None:
        self.model, self.forward, self.get_labels = model, forward, get_labels
        self.signature = ForwardSignature(model)
        self.accepts_pairs = forward is None and is_cross_encoder(model)
        #: Whether an array with three axes is one image. It is None until the first such array occurs.
        self.is_3d_array_image: bool | None = None
        #: Maps a raw batch's type and candidate count to the selected candidate's index and its `time_first` flag.
        self.probe_results: dict[tuple[type, int], tuple[int, bool]] = {}
        self.class_indices: dict[Any, int] = {}

    def read_batches(self, data: Any, batch_size: int) -> Iterator[Batch]:
        """Yield the batches of `data`, which are not yet on the model's device."""
        if isinstance(data, Mapping) and any(hasattr(split, "column_names") for split in data.values()):
            raise InputError(f"data contains the splits {format_names(data)}. Pass one split.")
        has_pair_columns = self.accepts_pairs and isinstance(data, tuple) and len(data) == 3 and is_text_column(data[1])
        if not (_is_full_batch(data) or has_pair_columns):
            yield from map(self.create_batch, self.iter_raw_batches(data, batch_size))
            return
        full_batch = self.create_batch(data)
        lengths = full_batch.get_column_lengths()
        if full_batch.is_splittable():
            for start in range(0, full_batch.size, batch_size):
                yield full_batch.slice_samples(slice(start, start + batch_size))
        elif full_batch.labels is not None and len(set(lengths[:-1])) == 1 and lengths[0] != lengths[-1]:
            axis_hint = " The model expects samples along axis 1." if full_batch.time_first else ""
            raise InputError(
                f"The inputs and labels in data differ in length: {lengths}.{axis_hint} Pass a single batch as [batch]."
            )
        else:
            yield full_batch

    def iter_raw_batches(self, data: Any, batch_size: int) -> Iterable[Any]:
        """Return the batches in the form that a training loop would receive, collating individual samples."""
        is_indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
        is_dataset = isinstance(data, Dataset) or hasattr(data, "column_names")
        if not (is_dataset or is_tuple_or_list(data) or isinstance(data, Iterator)) and _is_single_object(data):
            return [data]
        if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or is_indexable):
            raise InputError(f"data must be a tensor, an (x, y) pair, a Dataset or batches, got {type(data).__name__}.")
        items = iter(data) if isinstance(data, Iterable) else (data[index] for index in range(len(data)))
        if self.accepts_pairs and getattr(data, "collate_fn", None) is default_collate:
            # The loader returns two columns in a list, which would be read as two pairs in a batch of two samples.
            items = (tuple(item) if isinstance(item, list) else item for item in items)
        for first_item in items:
            needs_collation = is_dataset or not isinstance(data, Iterable) or self.is_sample(first_item)
            all_items = chain([first_item], items)
            return iter_collated_batches(all_items, batch_size, self.model) if needs_collation else all_items
        return []

    def is_sample(self, item: Any) -> bool:
        """Return whether the model treats `item`, an element of the user's data, as one sample and not as a batch."""
        if self.is_image(item) or (self.accepts_pairs and is_text_pair(item)):
            return True
        if not is_sample(item):
            return False
        # The scalar in (x, scalar) is either one sample's field or an input of a whole batch, such as a timestep.
        has_scalar_input = self.forward is None and self.signature.min_input_count == 2 and is_tuple_or_list(item)
        if has_scalar_input and is_array(item[0]) and np.ndim(item[0]) > 1 and not self.is_image(item[0]):
            return not self.is_runnable(Batch(tuple(item)))
        return True

    def is_image(self, value: Any) -> bool:
        """Return whether `value` is an array that the model treats as one unbatched image."""
        if self.forward is not None or not is_array(value) or np.ndim(value) != 3:
            return False
        if self.is_3d_array_image is None:
            self.is_3d_array_image = self.signature.accepts_list or is_single_image(
                self.model, move_to_model_device(value, self.model)
            )
        return self.is_3d_array_image

    def create_batch(self, raw_batch: Any) -> Batch:
        """Bind `raw_batch` to the model's parameters, using the first candidate binding on which the model runs."""
        labels = None if self.get_labels is None else self.get_labels(raw_batch)
        if self.forward is not None:
            candidates = [Batch((raw_batch,), forward=self.forward)]
            candidate_labels = [None]
        else:
            bindings = self.find_bindings(raw_batch)
            candidates = [self.convert_binding(binding) for binding in bindings]
            candidate_labels = [binding.labels for binding in bindings]
        cache_key = type(raw_batch), len(candidates)
        if cache_key not in self.probe_results:
            runnable_flags = (self.is_runnable(candidate) for candidate in candidates) if len(candidates) > 1 else ()
            index = next((index for index, is_runnable in enumerate(runnable_flags) if is_runnable), 0)
            self.probe_results[cache_key] = index, self.is_time_first(candidates[index])
        index, time_first = self.probe_results[cache_key]
        labels = self.encode_labels(candidate_labels[index] if self.get_labels is None else labels)
        class_names = tuple(map(str, self.class_indices))
        return replace(candidates[index], labels=labels, time_first=time_first, class_names=class_names)

    def find_bindings(self, raw_batch: Any) -> list[BatchBinding]:
        """Return the candidate bindings of `raw_batch`, after handling image lists, ragged token IDs and raw text."""
        if self.accepts_pairs and (pair_binding := bind_text_pairs(raw_batch)):
            return [pair_binding]
        is_sequence = is_tuple_or_list(raw_batch) and bool(raw_batch)
        if is_sequence and self.signature.min_input_count == 1 and all(map(self.is_image, raw_batch)):
            return [BatchBinding((raw_batch,))]
        if isinstance(raw_batch, Mapping) and is_tuple_or_list(raw_batch.get("input_ids")):
            raw_batch = pad_token_columns(raw_batch, self.model)
        elif is_sequence and isinstance(raw_batch[0], Mapping) and is_tuple_or_list(raw_batch[0].get("input_ids")):
            raw_batch = (pad_token_columns(raw_batch[0], self.model), *raw_batch[1:])
        if isinstance(raw_batch, Mapping) and not find_arrays(inputs := _remove_labels(raw_batch)):
            text_keys = [key for key, column in inputs.items() if is_text_column(column)]
            if len(text_keys) == 1 and len(inputs) == 1:
                labels = raw_batch.get("labels", raw_batch.get("label"))
                return [BatchBinding((raw_batch[text_keys[0]],), labels=labels)]
        return self.signature.find_bindings(raw_batch, self.get_labels)

    def convert_binding(self, binding: BatchBinding) -> Batch:
        """Return `binding` as a batch without labels, unstacking images if the model accepts a list."""
        args, kwargs = binding.args, binding.kwargs
        if self.signature.accepts_list and args and is_array(args[0]) and np.ndim(args[0]) == 4:
            args = (list(args[0]), *args[1:])
        is_image_list = (
            bool(args) and is_tuple_or_list(args[0]) and len(args[0]) > 0 and all(map(self.is_image, args[0]))
        )
        if is_image_list and is_array(binding.labels):
            is_image_list = len(binding.labels) == len(args[0])
        parameter_names = self.signature.parameter_names
        return Batch(args, kwargs, parameter_names=parameter_names, is_image_list=is_image_list, notes=binding.notes)

    def create_probe_batch(self, batch: Batch) -> Batch:
        """Return the first `_PROBE_SAMPLE_COUNT` samples of `batch`, or all if its column lengths differ."""
        can_truncate = batch.size > _PROBE_SAMPLE_COUNT and set(batch.get_column_lengths()) == {batch.size}
        return self.prepare_batch(batch.slice_samples(slice(_PROBE_SAMPLE_COUNT)) if can_truncate else batch)

    def is_time_first(self, batch: Batch) -> bool:
        """Return whether the model's sequence layers treat axis 1 of its input as the sample axis."""
        if any(
            getattr(module, "batch_first", True) is False or isinstance(module, nn.RNNCellBase)
            for module in self.model.modules()
        ):
            # A model that requires all positions fails if the probe truncates them, so both axes are tried.
            for time_first in (False, True):
                probe_batch = self.create_probe_batch(replace(batch, time_first=time_first))
                if (sample_axis := detect_sample_axis(self.model, probe_batch)) is not None:
                    return sample_axis == 1
        return False

    def is_runnable(self, batch: Batch) -> bool:
        return can_run(self.model, lambda: self.create_probe_batch(batch).run_model(self.model))

    def encode_labels(self, labels: Any) -> Tensor | None:
        """Return `labels` as a CPU tensor, or None for structured targets such as bounding boxes.

        String labels become class indices in order of first occurrence.
        """
        if is_tuple_or_list(labels) and labels:
            labels = collate_samples(list(labels))
        if isinstance(labels, Tensor):
            return labels.detach().cpu().reshape(labels.shape or (1,))
        if is_text_column(labels) or (is_array(labels) and np.asarray(labels).dtype.kind in "OSU"):
            class_indices = self.class_indices
            return torch.tensor([class_indices.setdefault(name, len(class_indices)) for name in np.ravel(labels)])
        return torch.as_tensor(np.array(labels)) if is_array(labels) else None

    def prepare_batch(self, batch: Batch, can_generate: bool = True) -> Batch:
        """Tokenize the texts of `batch`, move it to the model's device, and derive missing decoder inputs."""
        model: Any = self.model
        args, kwargs = batch.args, batch.kwargs
        # A sentence-transformers model includes its tokenizer.
        if self.accepts_pairs and args and is_tuple_or_list(args[0]) and is_text_column(args[0][0]):
            args = (model.preprocess(list(zip(*args[0], strict=True))), *args[1:])
        elif self.forward is None and args and is_text_column(args[0]) and hasattr(model, "tokenize"):
            args = (getattr(model, "preprocess", model.tokenize)(list(args[0])), *args[1:])
        args, kwargs = move_to_model_device((args, kwargs), model)
        if self.forward is None and not find_arrays((args, kwargs)) and hasattr(model, "main_input_name"):
            raise InputError(
                f"data contains no tensors. Apply the model's tokenizer or processor first. {CALLBACK_HINT}"
            )
        return add_decoder_inputs(model, replace(batch, args=args, kwargs=kwargs), can_generate)


def iter_batches(
    data: Any,
    model: nn.Module,
    batch_size: int,
    forward: ForwardFunction | None = None,
    labels: LabelFunction | None = None,
    can_generate: bool = True,
) -> Iterator[Batch]:
    """Iterate once over `data`, and yield batches on the device and in the dtype of `model`. Labels stay on the CPU.

    Args:
        data: An array, a tuple or mapping of arrays, a dataset, or any iterable of samples or of batches.
        model: The model whose signature determines which fields of a batch are inputs.
        batch_size: The number of samples per batch, if `data` is not already batched.
        forward: A function `forward(model, batch)` that runs the model. It replaces the binding by signature.
        labels: A function `labels(batch)` that returns the labels.
        can_generate: Whether to generate missing decoder inputs. A caller that discards most samples passes False, and
            calls `add_decoder_inputs` on the rest.
    """
    if batch_size < 1:
        raise InputError(f"batch_size must be at least 1, got {batch_size}.")
    reader = _BatchReader(model, forward, labels)
    for batch in reader.read_batches(data, batch_size):
        if batch.size:
            yield reader.prepare_batch(batch, can_generate)
