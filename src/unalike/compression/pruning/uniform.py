"""Uniform pruning, which allows only the widths that a Transformers config can express."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from unalike.compression.pruning.groups import PruningGroup
from unalike.compression.pruning.width import HEAD_SIZE_PATTERN, prune_model
from unalike.errors import InputError
from unalike.models.architecture_spec import get_constructor_options
from unalike.serialization.edits import Edit, SetConfigField
from unalike.serialization.library_files import get_configured_module


@dataclass(frozen=True)
class ConfigBinding:
    """Config fields that determine the common width of `groups`. Each field is the width times its multiplier."""

    multipliers_by_field: dict[str, int]
    groups: list[PruningGroup]


def _get_parameter_shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in model.named_parameters()}


def _list_candidate_fields(config: Any, width: int) -> list[dict[str, int]]:
    """Return the sets of fields of `config` that may determine `width`, each with its multipliers."""
    # Halving the head size gives the same shapes as halving the head count, but another model.
    values = {
        name: value
        for name, value in vars(config).items()
        if not name.startswith("_") and not HEAD_SIZE_PATTERN.search(name)
    }
    width_fields = [
        {name: 1} for name, value in values.items() if value == width or (value is None and "inner" in name)
    ]
    head_fields = {
        name: value // width for name, value in values.items() if name.endswith("heads") and type(value) is int
    }
    return [*width_fields, head_fields] if len(head_fields) > 1 else width_fields


def _resize_config(config: Any, multipliers_by_field: Mapping[str, int], width: int) -> Any:
    resized_config = deepcopy(config)
    for field_name, multiplier in multipliers_by_field.items():
        setattr(resized_config, field_name, multiplier * width)
    return resized_config


def is_valid_width(config: Any, binding: ConfigBinding, width: int) -> bool:
    """Return whether `config` can be reloaded with `width`. Llama's head count must divide its `hidden_size`."""
    try:
        type(config).from_dict(_resize_config(config, binding.multipliers_by_field, width).to_dict())
    except Exception:  # A config's validation can raise any exception type.
        return False
    return True


def find_config_bindings(model: Any, groups: Sequence[PruningGroup]) -> list[ConfigBinding]:
    """Return the bindings that resize some of `groups` and nothing else, verified by building on the meta device."""
    encoder_name, encoder = get_configured_module(model)
    if not hasattr(encoder, "save_pretrained") or not hasattr(encoder, "config_class"):
        raise InputError(f"uniform=True requires a Transformers model with a config, got {type(model).__name__}.")
    original_shapes = _get_parameter_shapes(model)
    bindings: list[ConfigBinding] = []
    for width in sorted({group.width for group in groups}):
        trial_width = width // 2
        for multipliers_by_field in _list_candidate_fields(model.config, width):
            try:
                trial_config = _resize_config(model.config, multipliers_by_field, trial_width)
                with torch.device("meta"):
                    trial_encoder = type(encoder)(trial_config, **get_constructor_options(encoder))
            except Exception:  # A model's validation of its config can raise any exception type.
                continue
            trial_shapes = original_shapes | {
                name: parameter.shape for name, parameter in trial_encoder.named_parameters(prefix=encoder_name)
            }
            resized_names = {name for name, shape in original_shapes.items() if trial_shapes.get(name) != shape}
            resized_groups = [
                group
                for group in groups
                if group.width == width
                and not any(group in binding.groups for binding in bindings)
                and any(name in resized_names for name, _ in group.tensor_indices)
            ]
            if resized_groups:
                pruned_model, _ = prune_model(model, {group: torch.arange(trial_width) for group in resized_groups})
                if _get_parameter_shapes(pruned_model) == trial_shapes:
                    bindings.append(ConfigBinding(multipliers_by_field, resized_groups))
    if not bindings:
        raise InputError("No field of this model's config determines a prunable width. Remove uniform=True.")
    return bindings


def create_config_edits(
    model: nn.Module, bindings: Sequence[ConfigBinding], widths: Mapping[PruningGroup, int]
) -> list[Edit]:
    """Return the edits that write `widths` and the class of `model` to its config, or none without `bindings`."""
    if not bindings:
        return []
    width_edits = [
        SetConfigField(field_name, multiplier * widths[binding.groups[0]])
        for binding in bindings
        for field_name, multiplier in binding.multipliers_by_field.items()
    ]
    return [*width_edits, SetConfigField("architectures", [type(get_configured_module(model)[1]).__name__])]
