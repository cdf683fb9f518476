"""The structure of a model as traced on a few samples: its layers, and the groups that are verified to be prunable."""

from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from unalike.batching.batch import Batch
from unalike.compression.evaluation.outputs import OutputReader
from unalike.compression.model_copies import copy_with_shared_parameters
from unalike.compression.pruning.groups import PruningGroup, find_pruning_groups
from unalike.compression.pruning.width import (
    KeptUnits,
    is_equivalent_to_masked_model,
    iter_size_attribute_candidates,
    set_training_mode,
)
from unalike.tracing.coupled_units import trace_coupled_units
from unalike.tracing.flops import count_layer_flops
from unalike.tracing.interceptor import register_output_hook, remove_hooks_on_exit
from unalike.tracing.structure import find_refittable_layers


def _draw_kept_units(groups: Sequence[PruningGroup]) -> KeptUnits:
    """Return a random 50% to 80% of each group's units. The irregular selection exposes any incorrect coupling."""
    generator = torch.Generator().manual_seed(0)
    kept_fractions = torch.rand(len(groups), generator=generator) * 0.3 + 0.5
    return {
        group: torch.randperm(group.width, generator=generator)[: max(1, int(fraction * group.width))]
        for group, fraction in zip(groups, kept_fractions, strict=True)
    }


class ModelStructure:
    """The prunable structure of a model.

    Args:
        model: The model, in eval mode.
        example: A small batch on which the model is traced.
        output_reader: The reader of the outputs that pruning must preserve.
        max_layer_columns: The maximum number of input columns of a layer that consumes a prunable group.

    Attributes:
        model: The traced model.
        flops_by_layer: The FLOPs on `example` of each module that ran, excluding those of its submodules.
        flops: The model's FLOPs on `example`.
        layers: The layers that can be reconstructed, in execution order.
        trace: The couplings between the units.
        groups: The groups that passed a trial pruning.
        unprunable_groups: The reason why each other group cannot be pruned.
    """

    def __init__(self, model: nn.Module, example: Batch, output_reader: OutputReader, max_layer_columns: int) -> None:
        self.model, self._example, self._output_reader = model, example, output_reader
        self.flops_by_layer = count_layer_flops(model, example)
        self.flops = sum(self.flops_by_layer.values())
        self.layers = find_refittable_layers(model, example)
        self.trace = trace_coupled_units(model, example, self.layers, output_reader.select_tensors)
        groups, self.unprunable_groups = find_pruning_groups(model, self.trace, max_layer_columns)
        for group in groups:
            group.size_attributes = next(iter_size_attribute_candidates(model, group))
        self.groups = groups if self.can_prune(_draw_kept_units(groups)) else self._filter_prunable_groups(groups)

    def can_prune(self, kept_units: KeptUnits) -> bool:
        """Return whether pruning to `kept_units` gives the same outputs as masking the other units."""
        return is_equivalent_to_masked_model(
            self.model, kept_units, self._compute_outputs, self._supports_training_mode
        )

    def find_groups_with_gradients(self, groups: Sequence[PruningGroup]) -> list[PruningGroup]:
        """Return the members of `groups` with a consumer that a gradient from the outputs reaches on the example."""
        probes: dict[str, Tensor] = {}

        def add_probe(name: str, _: Tensor, output: Tensor) -> Tensor:
            probes[name] = torch.zeros_like(output, requires_grad=True)
            return output + probes[name]

        consumer_names = {name for group in groups for name in group.consumers}
        handles = [
            register_output_hook(self.model.get_submodule(name), partial(add_probe, name)) for name in consumer_names
        ]
        with remove_hooks_on_exit(handles), torch.enable_grad():
            outputs = self._output_reader.select_tensors(self._example.run_model(self.model))
            outputs = [output for output in outputs if output.requires_grad]
            # A random direction is used, because a sum of probabilities has no gradient.
            generator = torch.Generator().manual_seed(0)
            directions = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
            torch.autograd.backward(outputs, directions)
        reached_names = {name for name, probe in probes.items() if probe.grad is not None and probe.grad.any()}
        return [group for group in groups if reached_names & group.consumers.keys()]

    @torch.no_grad()
    def _compute_outputs(self, model: nn.Module) -> list[Tensor]:
        model_output = self._example.run_model(model)
        return [] if model.training else self._output_reader.select_tensors(model_output)

    @cached_property
    def _supports_training_mode(self) -> bool:
        try:
            self._compute_outputs(set_training_mode(copy_with_shared_parameters(self.model)))
        except Exception:  # Training mode may require labels or a larger batch.
            return False
        return True

    def _filter_prunable_groups(self, groups: list[PruningGroup]) -> list[PruningGroup]:
        """Return the prunable members of `groups`, which failed jointly, by bisecting on unit type and position."""
        if len(groups) == 1:
            (group,) = groups
            for size_attributes in iter_size_attribute_candidates(self.model, group):
                group.size_attributes = size_attributes
                if self.can_prune(_draw_kept_units(groups)):
                    return groups
            self.unprunable_groups[group] = f"the model's forward code does not support fewer {group.unit_type}"
            return []
        first_subset = [group for group in groups if group.unit_type == groups[0].unit_type]
        if len(first_subset) == len(groups):
            first_subset = groups[: len(groups) // 2]
        prunable_groups = []
        for subset in (first_subset, [group for group in groups if group not in first_subset]):
            is_prunable = len(subset) > 1 and self.can_prune(_draw_kept_units(subset))
            prunable_groups += subset if is_prunable else self._filter_prunable_groups(subset)
        return [group for group in groups if group in prunable_groups]
