"""The layers whose width is not pruned, each with its fraction of the FLOPs and the reason."""

from collections.abc import Mapping, Sequence

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from unalike.compression.pruning.groups import PruningGroup
from unalike.compression.pruning.model_structure import ModelStructure
from unalike.tracing.linear_layers import CONVOLUTION_TYPES, has_transposed_weight
from unalike.tracing.unit_union_find import FIXED_UNIT

OUTPUT_REASON = "its units are outputs of the model"

_ROOT_NAME = "(model)"
_RESIDUAL_REASON = "its outputs form the residual width, which is normalized or shared with unprunable layers"
_REASONS_BY_TYPE: dict[tuple[type[nn.Module], ...], str] = {
    (nn.RNNBase, nn.RNNCellBase): "recurrent layers have no pruning rule",
    (nn.MultiheadAttention,): "the heads of nn.MultiheadAttention have no pruning rule",
    (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d): "transposed convolutions have no pruning rule",
    (nn.Bilinear,): "bilinear layers have no pruning rule",
    (nn.Embedding, nn.EmbeddingBag): "it is an embedding table, whose width the later layers require",
}
_LAYER_TYPES = (nn.Linear, *CONVOLUTION_TYPES, *(layer_type for types in _REASONS_BY_TYPE for layer_type in types))
# A module without weight matrices, such as an attention block or a rotary embedding, is listed from this FLOP fraction.
_MIN_WEIGHTLESS_FRACTION = 0.01
# An output layer whose inputs are pruned has lost all that it can lose, so it is listed only from this FLOP fraction.
_MIN_OUTPUT_FRACTION = 0.05


def _get_layer_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Return the parameters of `module`, including those of submodules that are only containers of its weights."""
    return list(module.parameters(recurse=isinstance(module, nn.MultiheadAttention) or is_parametrized(module)))


def _list_layers(model: nn.Module, flops_by_layer: Mapping[str, int]) -> dict[str, nn.Module]:
    """Return the modules that are standard layers with weights, or that have FLOPs of their own."""
    projections = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    return {
        name: module
        for name, module in model.named_modules()
        if flops_by_layer.get(name)
        or (isinstance(module, _LAYER_TYPES) and module not in projections)
        or has_transposed_weight(module)
    }


def _list_resized_layers(group: PruningGroup) -> set[str]:
    """Return the names of the modules whose output width `group` determines."""
    owner_names = {name.rpartition(".")[0] for name, _ in group.tensor_indices}
    return (owner_names - group.consumers.keys()) | group.producers.keys()


def _explain_fixed_units(structure: ModelStructure, output_units: Tensor) -> str:
    """Return why the traced `output_units` of a layer form no group."""
    union_find = structure.trace.union_find
    reason = next((reason for units, reason in union_find.fixed_reasons if torch.isin(output_units, units).any()), None)
    if reason is not None:
        return reason or OUTPUT_REASON
    roots = union_find.find_roots(output_units).unique()
    if roots[0] == FIXED_UNIT:
        return "its units are coupled to unprunable units"
    if len(output_units) == 1:
        return "it has only one unit"
    if len(roots) < len(output_units):
        return "its units are normalized or mixed together"
    return "no linear or convolutional layer consumes its units"


def _explain_layer(structure: ModelStructure, name: str, module: nn.Module) -> str:
    """Return why the layer `name`, which belongs to no group, keeps its width."""
    if name not in structure.flops_by_layer:
        return "it did not run on the traced samples"
    for layer_types, reason in _REASONS_BY_TYPE.items():
        if isinstance(module, layer_types):
            return reason
    if record := structure.trace.linear_layers.get(name):
        reason = _explain_fixed_units(structure, record.output_units)
        is_residual = any(torch.isin(record.output_units, units).any() for units in structure.trace.residual_units)
        return _RESIDUAL_REASON if is_residual else reason
    for tensor_name, tags in structure.trace.state_tags:
        if tensor_name == f"{name}.weight" and isinstance(module, CONVOLUTION_TYPES):
            return _explain_fixed_units(structure, tags.flatten())
    parameters = _get_layer_parameters(module)
    if any(term in f"{name} {type(module).__name__}".lower() for term in ("expert", "moe", "router")):
        return "the experts and the router of a mixture of experts have no pruning rule"
    if is_parametrized(module) or hasattr(module, "weight_g") or hasattr(module, "weight_orig"):
        return "its weight is parametrized"
    if "quantized" in type(module).__module__ or not all(parameter.is_floating_point() for parameter in parameters):
        return "its weight is quantized"
    owned_ids = [id(parameter) for _, parameter in structure.model.named_parameters(remove_duplicate=False)]
    if any(owned_ids.count(id(parameter)) > 1 for parameter in parameters):
        return "its weight is tied to another layer's"
    if any(parameter.ndim > 1 for parameter in parameters):
        return "its weights are applied by custom code, not by a linear or convolutional layer"
    return "it multiplies activations whose heads or units are not pruned"


def tabulate_unpruned_layers(
    structure: ModelStructure, groups: Sequence[PruningGroup], reasons_by_group: Mapping[PruningGroup, str]
) -> pd.DataFrame:
    """Return one row for each layer whose output width none of `groups` determines.

    Args:
        structure: The traced model.
        groups: The groups that can be pruned.
        reasons_by_group: The reason why each other group cannot be pruned.

    Returns:
        A table with the columns `flops_fraction`, `parameters`, `inputs_pruned` and `reason`, indexed by layer name.
        The layers whose inputs cannot be pruned either come first, in order of decreasing FLOPs.
    """
    resized_names = {name for group in groups for name in _list_resized_layers(group)}
    consumer_names = {name for group in groups for name in group.consumers}
    operating_names = {name for group in groups for name in group.operating_modules}
    reasons_by_layer = {
        name: reason for group, reason in reasons_by_group.items() for name in _list_resized_layers(group)
    }
    rows = {}
    for name, module in _list_layers(structure.model, structure.flops_by_layer).items():
        flops_fraction = structure.flops_by_layer.get(name, 0) / max(1, structure.flops)
        parameters = _get_layer_parameters(module)
        is_weightless = all(parameter.ndim < 2 for parameter in parameters)
        if name in resized_names or (
            is_weightless and (name in operating_names or flops_fraction < _MIN_WEIGHTLESS_FRACTION)
        ):
            continue
        reason = reasons_by_layer.get(name) or _explain_layer(structure, name, module)
        if reason != OUTPUT_REASON or name not in consumer_names or flops_fraction >= _MIN_OUTPUT_FRACTION:
            parameter_count = sum(parameter.numel() for parameter in parameters)
            rows[name or _ROOT_NAME] = flops_fraction, parameter_count, name in consumer_names, reason
    dtypes = {"flops_fraction": float, "parameters": int, "inputs_pruned": bool, "reason": str}
    table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="layer"), list(dtypes)).astype(dtypes)
    return table.sort_values(["inputs_pruned", "flops_fraction"], ascending=[True, False])
