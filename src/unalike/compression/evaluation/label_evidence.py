"""What the labels show about the type of each output."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from unalike.batching.batch import Batch
from unalike.labels import IGNORE_INDEX

LabelType = Literal["classes", "multi_hot", "values"]

# The labels are read from at most this many batches, which are spread evenly because the data may be sorted.
_MAX_BATCH_COUNT = 256
# The model's predictions are compared with the labels on at most this many small batches.
_PROBE_BATCH_COUNT, _PROBE_BATCH_SIZE = 8, 8
# Top-1 accuracy shows a classifier if it exceeds chance by this many standard errors and by this margin.
_MIN_Z_SCORE, _MIN_ACCURACY_MARGIN = 3.0, 0.2


def _select_evenly(item_count: int, max_count: int) -> list[int]:
    return [int(index) for index in np.linspace(0, item_count - 1, min(item_count, max_count)).round()]


def _get_row_shape(tensor: Tensor, axis: int) -> torch.Size:
    """Return the shape of the labels that assign one class to each row of `tensor`."""
    return tensor.shape if tensor.ndim == 1 else tensor.select(axis, 0).shape


def _have_same_layout(first_shape: Sequence[int], second_shape: Sequence[int]) -> bool:
    return [size for size in first_shape if size != 1] == [size for size in second_shape if size != 1]


def _classify_dense_labels(label_tensors: Sequence[Tensor], axis: int, column_count: int) -> LabelType | None:
    """Return the type of labels that have one entry for each element of the output."""
    values = torch.cat([labels.flatten() for labels in label_tensors]).float()
    values = values[values.isfinite() & (values != IGNORE_INDEX)]
    if not len(values):
        return None
    if ((values == 0) | (values == 1)).all():
        is_one_hot = all(labels.ndim >= -axis and (labels.sum(axis) == 1).all() for labels in label_tensors)
        return "classes" if column_count == 1 or is_one_hot else "multi_hot"
    if not label_tensors[0].is_floating_point() and len(values.unique()) <= 2:  # Such as the classes -1 and 1.
        return None
    # Fractions may be soft class labels as well as normalized regression targets.
    return None if ((values >= 0) & (values <= 1)).all() else "values"


def _find_accurate_outputs(
    axes_by_name: Mapping[str, int], batches: Sequence[Batch], run_model: Callable[[Batch], Mapping[str, Tensor]]
) -> list[str]:
    """Return the outputs whose top-1 column matches the labels of a few samples far more often than by chance."""
    pairs_by_name: dict[str, list[Tensor]] = {name: [] for name in axes_by_name}
    for batch in (batches[index] for index in _select_evenly(len(batches), _PROBE_BATCH_COUNT)):
        sample_indices = _select_evenly(batch.size, _PROBE_BATCH_SIZE * max(1, _PROBE_BATCH_COUNT // len(batches)))
        for start in range(0, len(sample_indices), _PROBE_BATCH_SIZE):
            probe = batch.select_samples(sample_indices[start : start + _PROBE_BATCH_SIZE]) or batch
            assert probe.labels is not None
            labels, tensors = probe.labels.flatten().long().cpu(), run_model(probe)
            for name, axis in axes_by_name.items():
                predictions = tensors[name].argmax(axis).flatten().cpu()
                if len(predictions) == len(labels):
                    pairs_by_name[name].append(torch.stack([predictions, labels])[:, labels >= 0])
            if probe is batch:
                break
    return [name for name, pairs in pairs_by_name.items() if pairs and _is_above_random_accuracy(*torch.cat(pairs, 1))]


def _is_above_random_accuracy(predictions: Tensor, labels: Tensor) -> bool:
    if not len(labels):
        return False
    class_count = int(max(predictions.max(), labels.max())) + 1
    frequencies = [torch.bincount(values, minlength=class_count) / len(labels) for values in (predictions, labels)]
    random_accuracy = float(frequencies[0] @ frequencies[1])
    standard_error = math.sqrt(max(0, random_accuracy * (1 - random_accuracy)) / len(labels))
    margin = max(_MIN_Z_SCORE * standard_error, _MIN_ACCURACY_MARGIN * (1 - random_accuracy))
    return float((predictions == labels).float().mean()) > random_accuracy + margin


def infer_label_types(
    outputs: Mapping[str, tuple[Tensor, int]],
    example: Batch,
    batches: Sequence[Batch],
    run_model: Callable[[Batch], Mapping[str, Tensor]] | None,
) -> dict[str, LabelType]:
    """Return the type of the labels for each output that they are shown to describe.

    Args:
        outputs: Each output on `example` with the axis of its columns, keyed by name.
        example: The batch whose labels are compared with the outputs' shapes.
        batches: The batches whose label values are examined.
        run_model: A function that returns the outputs on a batch, or None to use no predictions. It is called only if
            the number of classes in the labels does not identify an output.
    """
    batches = [batch for batch in batches if batch.labels is not None and batch.labels.numel()]
    if example.labels is None or not batches:
        return {}
    label_shape = example.labels.shape
    selected_labels = (batches[index].labels for index in _select_evenly(len(batches), _MAX_BATCH_COUNT))
    label_tensors = [labels for labels in selected_labels if labels is not None]
    column_counts = {name: tensor.shape[axis] if tensor.ndim > 1 else 1 for name, (tensor, axis) in outputs.items()}
    label_types: dict[str, LabelType] = {}
    max_label = max(float(labels.max()) for labels in label_tensors)
    if all(not labels.is_floating_point() or torch.equal(labels, labels.round()) for labels in label_tensors):
        axes_by_name = {
            name: axis
            for name, (tensor, axis) in outputs.items()
            if column_counts[name] > 1 and _have_same_layout(_get_row_shape(tensor, axis), label_shape)
        }
        names = [name for name in axes_by_name if column_counts[name] == max_label + 1]
        # The labels may lack some classes or contain a void index, and an embedding model may have class labels too.
        if len(names) != 1 or example.labels.is_floating_point():
            names = _find_accurate_outputs(axes_by_name, batches, run_model) if axes_by_name and run_model else []
        label_types = dict.fromkeys(names, "classes")
    names = [name for name, (tensor, _) in outputs.items() if _have_same_layout(tensor.shape, label_shape)]
    if len(names) == 1 and not label_types:
        name = names[0]
        if label_type := _classify_dense_labels(label_tensors, outputs[name][1], column_counts[name]):
            label_types[name] = label_type
    return label_types
