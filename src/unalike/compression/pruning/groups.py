"""Pruning groups: sets of interchangeable units, with every tensor slice that is removed with each unit."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from unalike.tracing.coupled_units import CouplingTrace
from unalike.tracing.linear_layers import CONVOLUTION_TYPES, get_weight_matrix
from unalike.tracing.unit_union_find import FIXED_UNIT, compact_tags

#: The name of a parameter or buffer, and one of its axes.
TensorAxis = tuple[str, int]
#: The name of a module, and one of its attributes.
ModuleAttribute = tuple[str, str]


@dataclass(eq=False)
class PruningGroup:
    """The hidden units of an MLP, the channels of a convolution, or the heads of an attention layer.

    Attributes:
        name: The name under which the group is reported.
        unit_type: "units", "channels", "heads" or "groups".
        width: The number of units.
        tensor_indices: For each tensor axis, the indices that belong to each unit, with shape (width, indices).
        consumers: For each layer that reads the units, their weight matrix columns, with shape (width, columns).
        producers: For each layer that computes the units, their weight matrix rows, with shape (width, rows).
        unit_ids: The identifier of each unit in the trace.
        operating_modules: The names of the modules whose forward code operates on the units.
        size_attributes: The integer attributes that are proportional to the width.
        heads_per_unit: The number of query heads in one unit. It exceeds 1 in grouped-query attention, where a unit
            is a key-value head with its query heads.
    """

    name: str
    unit_type: str
    width: int
    tensor_indices: dict[TensorAxis, Tensor]
    consumers: dict[str, Tensor]
    producers: dict[str, Tensor]
    unit_ids: Tensor
    operating_modules: list[str] = field(default_factory=list)
    size_attributes: list[ModuleAttribute] = field(default_factory=list)
    heads_per_unit: int = 1

    @property
    def has_scalar_units(self) -> bool:
        """Whether a unit is one feature or channel, as opposed to a head or a group of channels."""
        return self.unit_type in ("units", "channels")


def _find_units_by_axis(trace: CouplingTrace) -> dict[TensorAxis, Tensor]:
    """Return the unit of each index along each tensor axis that spans several units. Ambiguous axes become fixed."""
    units_by_axis: dict[TensorAxis, Tensor] = {}
    for name, tags in trace.state_tags:
        units = compact_tags(trace.union_find.find_roots(tags))
        axes = [axis for axis, length in enumerate(units.shape) if length > 1]
        if len(axes) > 1 or (axes and (name, axes[0]) in units_by_axis):
            ambiguous_units = torch.cat([units.flatten(), units_by_axis.get((name, axes[0]), units.flatten())])
            trace.union_find.mark_fixed(ambiguous_units, f"its units do not map to one axis of {name}")
        elif axes:
            units_by_axis[name, axes[0]] = units.flatten()
    return {tensor_axis: trace.union_find.find_roots(units) for tensor_axis, units in units_by_axis.items()}


def _locate_units(units: Tensor, unit_ids: Tensor) -> Tensor:
    """Return the indices in `units` of each of the sorted `unit_ids`, all of which occur equally often."""
    indices = torch.isin(units, unit_ids).nonzero()[:, 0]
    return indices[units[indices].argsort(stable=True)].reshape(len(unit_ids), -1)


def _format_group_name(layer_names: list[str]) -> str:
    """Return the only layer's name, the parent module that contains all the layers, or the first name and a count."""
    if len(layer_names) == 1:
        return layer_names[0]
    parent_name = layer_names[0].rpartition(".")[0]
    if parent_name and all(name.startswith(f"{parent_name}.") for name in layer_names):
        return parent_name
    return f"{layer_names[0]} and {len(layer_names) - 1} more"


def _has_producer(model: nn.Module, group: PruningGroup) -> bool:
    """Return whether a layer or an embedding table computes the units, as opposed to a scale on the model's input."""
    owner_modules = (model.get_submodule(name.rpartition(".")[0]) for name, _ in group.tensor_indices)
    return bool(group.producers) or any(isinstance(module, nn.Embedding) for module in owner_modules)


def _count_heads_per_unit(trace: CouplingTrace, unit_ids: Tensor) -> int:
    """Return the number of attention maps that each of `unit_ids` has for one sample."""
    head_counts = [
        int((compact_tags(trace.union_find.find_roots(tags)) == unit_ids[0]).sum())
        for _, tags in trace.unit_dependent_flops
        if tags.ndim > 3  # With three axes, the first one may combine the samples and the heads.
    ]
    return max([1, *head_counts])


def _build_group(
    model: nn.Module, trace: CouplingTrace, unit_ids: Tensor, units_by_axis: dict[TensorAxis, Tensor]
) -> PruningGroup:
    tensor_indices = {tensor_axis: _locate_units(units, unit_ids) for tensor_axis, units in units_by_axis.items()}
    consumers, producers = {}, {}
    for name, record in trace.linear_layers.items():
        if not any(tensor_name == f"{name}.weight" for tensor_name, _ in tensor_indices):
            continue
        input_units = trace.union_find.find_roots(record.input_units)
        output_units = trace.union_find.find_roots(record.output_units)
        if unit_ids[0] in input_units:
            kernel_size = get_weight_matrix(model.get_submodule(name)).shape[1] // len(input_units)
            consumers[name] = _locate_units(input_units.repeat_interleave(kernel_size), unit_ids)
        if unit_ids[0] in output_units:
            producers[name] = _locate_units(output_units, unit_ids)
    layer_names = list(producers) or [next(iter(tensor_indices))[0].rpartition(".")[0]]
    # A unit of a fused gated MLP has two rows, and still counts as a scalar unit.
    has_vector_units = any(rows.shape[1] > 2 for rows in producers.values())
    if any(isinstance(model.get_submodule(name), CONVOLUTION_TYPES) for name in layer_names):
        unit_type = "groups" if has_vector_units else "channels"
    else:
        unit_type = "heads" if has_vector_units else "units"
    group_name = _format_group_name(layer_names)
    group = PruningGroup(group_name, unit_type, len(unit_ids), tensor_indices, consumers, producers, unit_ids)
    if unit_type == "heads":
        group.heads_per_unit = _count_heads_per_unit(trace, unit_ids)
    return group


def find_pruning_groups(
    model: nn.Module, trace: CouplingTrace, max_layer_columns: int
) -> tuple[list[PruningGroup], dict[PruningGroup, str]]:
    """Return the prunable groups in the order in which they are consumed, and the reason for each unprunable group.

    Units form a group if they own the same number of indices along the same tensor axes. A group is unprunable if one
    of its consumers has more than `max_layer_columns` input columns.
    """
    units_by_axis = _find_units_by_axis(trace)
    signatures_by_unit: dict[int, list[tuple[TensorAxis, int]]] = defaultdict(list)
    for tensor_axis, units in units_by_axis.items():
        unit_ids, index_counts = units.unique(return_counts=True)
        for unit_id, index_count in zip(unit_ids.tolist(), index_counts.tolist(), strict=True):
            signatures_by_unit[unit_id].append((tensor_axis, index_count))
    signatures_by_unit.pop(FIXED_UNIT, None)
    units_by_signature: dict[tuple[tuple[TensorAxis, int], ...], list[int]] = defaultdict(list)
    for unit_id, unit_signature in signatures_by_unit.items():
        units_by_signature[tuple(unit_signature)].append(unit_id)

    units_by_module = {
        name: trace.union_find.find_roots(torch.cat(units)).unique() for name, units in trace.units_by_module.items()
    }
    groups, oversized_groups = [], {}
    for signature, member_ids in units_by_signature.items():
        if len(member_ids) < 2:
            continue
        unit_ids = torch.tensor(sorted(member_ids), dtype=torch.int32)
        group_axes = {tensor_axis: units_by_axis[tensor_axis] for tensor_axis, _ in signature}
        group = _build_group(model, trace, unit_ids, group_axes)
        column_count = max(
            (get_weight_matrix(model.get_submodule(name)).shape[1] for name in group.consumers), default=0
        )
        if column_count > max_layer_columns:
            oversized_groups[group] = (
                f"a layer that consumes its units has {column_count:,} inputs, and the limit is {max_layer_columns:,}"
            )
        elif group.consumers and _has_producer(model, group):
            group.operating_modules = [name for name, units in units_by_module.items() if unit_ids[0] in units]
            groups.append(group)
    execution_order = list(trace.linear_layers)
    groups.sort(key=lambda group: execution_order.index(next(iter(group.consumers))))
    for index, group in enumerate(groups):
        if any(group.name == earlier_group.name for earlier_group in groups[:index]):
            group.name += f" ({index + 1})"
    return groups, oversized_groups
