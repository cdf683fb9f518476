"""Rearrange a layer's features to (samples, positions..., units), using their traced axis roles."""

from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from unalike.batching.batch import Batch
from unalike.batching.masks import find_mask_prefix
from unalike.tracing import layouts
from unalike.tracing.axis_roles import AxisTracer, TensorRecord
from unalike.tracing.layouts import OTHER, SAMPLE, STEP, AxisFactor, Layout

# The positions that a padding mask covers have this role, followed by the mask's prefix.
_POSITION_ROLE_PREFIX = "position of "


@dataclass
class FeatureGrid:
    """The features of one module call, with the padding mask and the labels aligned to them."""

    #: Shape (samples, positions..., units). Without a traced sample axis, as for a graph's edges, each row is a sample.
    features: Tensor
    #: Shape (samples, first position axis). It is False at padding.
    mask: Tensor | None = None
    #: Shape (samples,) or (samples, positions...).
    labels: Tensor | None = None
    #: Whether the features include padding that no mask matches, for example after a sequence was downsampled.
    has_unmasked_padding: bool = False


def mark_input_axes(axis_tracer: AxisTracer, batch: Batch) -> None:
    """Record in `axis_tracer` the sample axis of each input of `batch`, and its position axis if it has a mask."""
    masks, sample_count = batch.masks, batch.size
    for name, array in batch.inputs:
        if not isinstance(array, Tensor) or not array.ndim or batch.is_image_list:
            continue
        sample_axis = batch.get_sample_axis(name, array)
        if array.shape[sample_axis] != sample_count:
            continue
        roles = [OTHER] * array.ndim
        roles[sample_axis] = SAMPLE
        if array.ndim > 1 and (prefix := find_mask_prefix(name, masks)) is not None:
            # The last axis is a candidate because the input of a convolution has its positions there.
            position_axes = [axis for axis in (1 - sample_axis, -1) if array.shape[axis] == masks[prefix].shape[1]]
            if position_axes:
                roles[position_axes[0]] = _POSITION_ROLE_PREFIX + prefix
        axis_tracer[array] = TensorRecord(tuple(map(layouts.create_axis, roles, array.shape)))


def _flatten_factors(layout: Layout) -> list[AxisFactor]:
    """Return the factors of all axes in order, merging adjacent factors of an axis that have the same role."""
    return [
        AxisFactor(role, layouts.get_axis_size(tuple(same_role_factors)))
        for axis in layout
        for role, same_role_factors in groupby(axis, lambda factor: factor.role)
    ]


def _find_factor_mask(factor: AxisFactor, batch: Batch) -> Tensor | None:
    """Return the padding mask of `batch` that matches the role and the size of `factor`, or None."""
    if factor.role.startswith(_POSITION_ROLE_PREFIX):
        input_mask = batch.masks[factor.role.removeprefix(_POSITION_ROLE_PREFIX)]
        return input_mask if input_mask.shape[1] == factor.size else None
    mask = batch.mask
    # An unpacked sequence is truncated to the longest sequence in the batch, so it may be shorter than the mask.
    if factor.role != STEP or mask is None or mask.shape[1] < factor.size or mask[:, factor.size :].any():
        return None
    return mask[:, : factor.size]


def _align_labels(batch: Batch, shape: tuple[int, ...]) -> Tensor | None:
    """Return the labels of `batch` if there is one per sample or one per element of `shape`, and otherwise None."""
    if batch.labels is None:
        return None
    labels = batch.labels.movedim(batch.get_label_axis(batch.labels), 0)
    if len(labels) == labels.numel() == shape[0]:
        return labels.flatten()
    return labels if labels.shape == shape else None


def build_feature_grid(features: Tensor, layout: Layout, batch: Batch, unit_dim: int | None) -> FeatureGrid:
    """Return `features` as a grid that shares their memory.

    Args:
        features: A tensor from the forward pass on `batch`.
        layout: The traced layout of `features`.
        batch: The source of the padding masks and the labels.
        unit_dim: The unit axis, or None to read it from `layout`.
    """
    unit_axis = layouts.resolve_unit_axis(features, layouts.find_unit_axis(layout) if unit_dim is None else unit_dim)
    features = features.movedim(unit_axis, -1)
    factors = _flatten_factors(layout[:unit_axis] + layout[unit_axis + 1 :])
    sample_factor = AxisFactor(SAMPLE, batch.size)
    if sample_factor not in factors:  # For example, the rows were gathered by index or computed outside torch.
        batch_mask = batch.mask
        grid_mask = batch_mask if batch_mask is not None and features.shape[:-1] == batch_mask.shape else None
        return FeatureGrid(features, grid_mask, _align_labels(batch, features.shape[:-1]))

    features = features.reshape(*(factor.size for factor in factors), features.shape[-1])
    masks_by_axis = {
        axis: mask for axis, factor in enumerate(factors) if (mask := _find_factor_mask(factor, batch)) is not None
    }
    leading_axes = [factors.index(sample_factor), *list(masks_by_axis)[:1]]
    features = features.movedim(leading_axes, list(range(len(leading_axes))))
    is_padded = any(not torch.all(mask) for mask in batch.masks.values())
    is_sequence = any(role.startswith(_POSITION_ROLE_PREFIX) and size > 1 for role, size in factors)
    grid_mask = next(iter(masks_by_axis.values()), None)
    has_unmasked_padding = is_padded and is_sequence and grid_mask is None
    return FeatureGrid(features, grid_mask, _align_labels(batch, features.shape[:-1]), has_unmasked_padding)
