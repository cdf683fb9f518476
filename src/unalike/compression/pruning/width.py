"""Width pruning: the edits that remove units from a model, and a check that the pruned model is correct."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from unalike.compression.model_copies import copy_with_shared_parameters
from unalike.compression.pruning.groups import ModuleAttribute, PruningGroup
from unalike.serialization.edits import Edit, SetAttribute, SliceTensor, apply_edits, get_tensor
from unalike.tracing.linear_layers import (
    CONVOLUTION_TYPES,
    get_rounding_tolerance,
    get_weight_matrix,
    has_transposed_weight,
    set_weight_matrix,
)

#: The indices of the units to keep in each group. A group that is absent keeps all of its units.
KeptUnits = Mapping[PruningGroup, Tensor]

_HEAD_COUNT_PATTERN = re.compile(r"(^|_)n?heads?$")
# The name must indicate a width, because another count can equal it by coincidence. T5's number of position buckets
# does, and a short input would not expose the mistake.
_WIDTH_PATTERN = re.compile(r"(^|_)(dim|width|channels|features)$|^(all_head|split|hidden|projection)_size$")
HEAD_SIZE_PATTERN = re.compile(r"(?<!all_)head_(dim|size|width)|per_head|dim_head|d_kv|(key|value|proj)_dim")


def set_training_mode(model: nn.Module) -> nn.Module:
    """Put `model` in training mode and return it, without `train()`, which some adapters override to edit weights."""
    for module in model.modules():
        module.training = True
    return model


def _create_pruned_mask(group: PruningGroup, kept_indices: Tensor) -> Tensor:
    return torch.ones(group.width, dtype=torch.bool).index_fill(0, kept_indices, False)


def _compute_kept_indices(axis_length: int, pruned_indices: Sequence[Tensor]) -> Tensor:
    """Return the indices below `axis_length` that occur in no tensor of `pruned_indices`."""
    kept_mask = torch.ones(axis_length, dtype=torch.bool)
    for indices in pruned_indices:
        kept_mask[indices.flatten()] = False
    return kept_mask.nonzero()[:, 0]


def _infer_layer_sizes(module: Any) -> dict[str, int]:
    """Return the values that the size attributes of a standard layer must have after its tensors were sliced."""
    if isinstance(module, nn.Linear):
        return {"out_features": module.weight.shape[0], "in_features": module.weight.shape[1]}
    if has_transposed_weight(module):
        return {"nx": module.weight.shape[0], "nf": module.weight.shape[1]}
    if isinstance(module, CONVOLUTION_TYPES):
        out_channels, channels_per_group = module.weight.shape[:2]
        groups = module.groups * out_channels // module.out_channels if module.groups > 1 else 1
        return {"groups": groups, "out_channels": out_channels, "in_channels": channels_per_group * groups}
    if isinstance(module, nn.GroupNorm):
        channel_count = len(module.weight)
        return {"num_groups": module.num_groups * channel_count // module.num_channels, "num_channels": channel_count}
    if isinstance(module, nn.Embedding):
        return {"embedding_dim": module.weight.shape[1]}
    if isinstance(module, nn.PReLU):
        return {"num_parameters": len(module.weight)}
    if hasattr(module, "running_mean") and hasattr(module, "num_features"):
        return {"num_features": len(module.weight if module.running_mean is None else module.running_mean)}
    return {}


def _create_group_edits(model: nn.Module, kept_units: KeptUnits) -> list[Edit]:
    """Return the edits that scale each group's size attributes and slice its tensors."""
    attribute_values: dict[ModuleAttribute, int] = {}
    pruned_indices = defaultdict(list)
    for group, kept_indices in kept_units.items():
        if len(kept_indices) == group.width:
            continue
        for tensor_axis, indices in group.tensor_indices.items():
            pruned_indices[tensor_axis].append(indices[_create_pruned_mask(group, kept_indices)])
        for module_name, attribute in group.size_attributes:
            value = attribute_values.get((module_name, attribute), getattr(model.get_submodule(module_name), attribute))
            attribute_values[module_name, attribute] = value * len(kept_indices) // group.width
    edits: list[Edit] = [SetAttribute(*module_attribute, value) for module_attribute, value in attribute_values.items()]
    for (name, axis), axis_indices in pruned_indices.items():
        axis_length = get_tensor(model, name).shape[axis]
        edits.append(SliceTensor(name, axis, _compute_kept_indices(axis_length, axis_indices).tolist()))
    return edits


def prune_model(model: nn.Module, kept_units: KeptUnits) -> tuple[nn.Module, list[Edit]]:
    """Return a copy of `model` with only `kept_units`, and the edits that produced it. Unsliced weights are shared."""
    pruned_model = copy_with_shared_parameters(model)
    group_edits = _create_group_edits(model, kept_units)
    apply_edits(pruned_model, group_edits)
    sliced_modules = {edit.tensor_name.rpartition(".")[0] for edit in group_edits if isinstance(edit, SliceTensor)}
    size_edits = [
        SetAttribute(module_name, attribute, value)
        for module_name in sorted(sliced_modules)
        for attribute, value in _infer_layer_sizes(pruned_model.get_submodule(module_name)).items()
    ]
    apply_edits(pruned_model, size_edits)
    return pruned_model, [*group_edits, *size_edits]


def _mask_model(model: nn.Module, kept_units: KeptUnits) -> nn.Module:
    """Return a copy of `model` in which every consumer has zero weights for the units outside `kept_units`."""
    masked_model = copy_with_shared_parameters(model)
    for group, kept_indices in kept_units.items():
        for name, columns in group.consumers.items():
            consumer = masked_model.get_submodule(name)
            weights = get_weight_matrix(consumer)
            pruned_columns = columns[_create_pruned_mask(group, kept_indices)].flatten().to(weights.device)
            set_weight_matrix(consumer, weights.index_fill(1, pruned_columns, 0))
    return masked_model


def iter_size_attribute_candidates(model: nn.Module, group: PruningGroup) -> Iterator[list[ModuleAttribute]]:
    """Yield the candidates for `group.size_attributes`, the most likely first.

    `is_equivalent_to_masked_model` determines which candidate is correct.
    """
    feature_counts = {indices.numel() for indices in (*group.producers.values(), *group.consumers.values())}
    owner_names = {name.rpartition(".")[0] for name, _ in group.tensor_indices}
    head_attributes, width_attributes = [], []
    for module_name in (name for name in group.operating_modules if name not in group.producers):
        module = model.get_submodule(module_name)
        if module_name in owner_names and not list(module.children()):
            continue
        for attribute, value in vars(module).items():
            if type(value) is not int or not value or value % group.width or HEAD_SIZE_PATTERN.search(attribute):
                continue
            if _HEAD_COUNT_PATTERN.search(attribute):
                head_attributes.append((module_name, attribute))
            elif value in feature_counts and _WIDTH_PATTERN.search(attribute):
                width_attributes.append((module_name, attribute))
    if group.has_scalar_units:
        candidates = [[], width_attributes]
    else:
        candidates = [head_attributes + width_attributes, head_attributes, []]
    for index, candidate in enumerate(candidates):
        if candidate not in candidates[:index]:
            yield candidate


def is_equivalent_to_masked_model(
    model: nn.Module,
    kept_units: KeptUnits,
    compute_outputs: Callable[[nn.Module], list[Tensor]],
    check_training_mode: bool,
) -> bool:
    """Return whether pruning `model` gives the same outputs as zeroing the consumers' weights for the pruned units.

    Args:
        model: The unpruned model.
        kept_units: The units to keep.
        compute_outputs: A function that returns a model's outputs on a few real samples.
        check_training_mode: Whether the pruned model must also run in training mode, in which additional layers may
            consume the units.
    """
    expected_outputs = compute_outputs(_mask_model(model, kept_units))
    try:
        pruned_model, _ = prune_model(model, kept_units)
        actual_outputs = compute_outputs(pruned_model)
        if check_training_mode:
            compute_outputs(set_training_mode(pruned_model))
    except Exception:  # The user's forward code can raise any exception type.
        return False
    return all(
        actual.shape == expected.shape
        and (actual - expected).float().norm() <= get_rounding_tolerance(expected) * expected.float().norm()
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True)
    )


def compute_kept_outputs(model: nn.Module, layer_name: str, kept_units: KeptUnits) -> Tensor:
    """Return the indices of the outputs of a layer of the unpruned `model` that remain with `kept_units`."""
    weights = get_weight_matrix(model.get_submodule(layer_name))
    pruned_rows = [
        group.producers[layer_name][_create_pruned_mask(group, kept_indices)]
        for group, kept_indices in kept_units.items()
        if layer_name in group.producers
    ]
    return _compute_kept_indices(len(weights), pruned_rows).to(weights.device)
