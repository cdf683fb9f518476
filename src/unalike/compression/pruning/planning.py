"""The analysis that precedes pruning: trace the teacher, rank its units, and list the plans by decreasing size."""

from collections.abc import Collection
from dataclasses import dataclass
from math import ceil, floor, log10

import numpy as np
import pandas as pd

from unalike.compression.config import PruningConfig
from unalike.compression.pipeline import CompressionState
from unalike.compression.pruning.allocation import FlopModel, PruningPlan, allocate_widths, insert_target_plan
from unalike.compression.pruning.elimination import list_candidate_widths
from unalike.compression.pruning.groups import PruningGroup
from unalike.compression.pruning.importance import ImportanceRanking, rank_units
from unalike.compression.pruning.model_structure import ModelStructure
from unalike.compression.pruning.uniform import ConfigBinding, find_config_bindings, is_valid_width
from unalike.compression.pruning.unpruned_layers import OUTPUT_REASON, tabulate_unpruned_layers
from unalike.compression.pruning.width import KeptUnits
from unalike.errors import InputError

_MAX_REASON_COUNT = 2


@dataclass(frozen=True)
class PlanSequence:
    """The plans of one teacher, and what is needed to build the student of any of them.

    Attributes:
        plans: The plans in order of decreasing size, starting with the unpruned model.
        structure: The traced structure of the teacher.
        ranking: The order of each group's units, and each layer's sensitivity.
        flop_model: The FLOPs as a function of the widths of the plans' groups.
        config_bindings: The config fields that express the widths. The list is empty unless `uniform` is set.
        unprunable_layers: The table from `tabulate_unpruned_layers`.
    """

    plans: list[PruningPlan]
    structure: ModelStructure
    ranking: ImportanceRanking
    flop_model: FlopModel
    config_bindings: list[ConfigBinding]
    unprunable_layers: pd.DataFrame

    def get_kept_units(self, plan: PruningPlan) -> KeptUnits:
        """Return the most important units of each group, as many as `plan` keeps."""
        return {group: self.ranking.curves[group].unit_order[:width] for group, width in plan.widths.items()}


def _format_unprunable_examples(unprunable_layers: pd.DataFrame) -> str:
    """Return a sentence for each of the first distinct reasons, each preceded by a space."""
    sentences = []
    for reason, layers in list(unprunable_layers.groupby("reason", sort=False))[:_MAX_REASON_COUNT]:
        subject = (
            f"{layers.index[0]!r} is" if len(layers) == 1 else f"{layers.index[0]!r} and {len(layers) - 1} more are"
        )
        sentences.append(f" {subject} not pruned, because {reason} ({layers.flops_fraction.sum():.1%} of the FLOPs).")
    return "".join(sentences)


def _format_minimum(fraction: float) -> str:
    """Return `fraction` rounded up, so that it is reachable, with enough digits to distinguish it from 0 and 1."""
    digit_count = max(3, 1 - floor(log10(max(1e-9, min(fraction, 1 - fraction)))))
    return f"{ceil(fraction * 10**digit_count) / 10**digit_count:.10g}"


class _SearchSpace:
    """The sets of groups that are pruned to a common width, and the reason why each other group is not pruned."""

    def __init__(self, structure: ModelStructure, config: PruningConfig) -> None:
        self.structure, self.config = structure, config
        self.reasons_by_group = dict(structure.unprunable_groups)
        self.tied_sets: list[tuple[PruningGroup, ...]] = [(group,) for group in structure.groups]
        self.validate_groups()
        self.bindings = find_config_bindings(structure.model, structure.groups) if config.uniform else []
        if config.uniform:
            self.tied_sets = [tuple(binding.groups) for binding in self.bindings]
            unbound_groups = set(structure.groups) - set(self.groups)
            self.reasons_by_group |= dict.fromkeys(unbound_groups, "the config cannot express its width")

    @property
    def groups(self) -> list[PruningGroup]:
        """The members of `tied_sets`, in execution order."""
        members = {group for tied_groups in self.tied_sets for group in tied_groups}
        return [group for group in self.structure.groups if group in members]

    def list_widths(self, group: PruningGroup, multiple: int) -> list[int]:
        """Return the decreasing widths at which the error of `group` is measured."""
        widths = list_candidate_widths(group.width, multiple if group.has_scalar_units else 1)
        binding = next((binding for binding in self.bindings if group in binding.groups), None)
        if binding is None or group.has_scalar_units:
            return widths
        model_config = self.structure.model.config
        narrower_widths = range(group.width - 1, 0, -1)
        return [group.width, *(width for width in narrower_widths if is_valid_width(model_config, binding, width))]

    def list_allowed_widths(self, group: PruningGroup) -> list[int]:
        """Return the increasing widths that a plan may assign to `group`, including those between the measured ones."""
        widths = self.list_widths(group, self.config.multiple)
        return [*range(widths[-1], group.width, widths[-1]), group.width] if group.has_scalar_units else widths[::-1]

    def compute_min_fraction(self, multiple: int) -> float:
        """Return the fraction of the FLOPs that remains when every group has its smallest width."""
        kept_fractions: dict[PruningGroup, float] = {}
        for tied_groups in self.tied_sets:
            min_width = self.list_widths(tied_groups[0], multiple)[-1]
            kept_fractions |= {group: min_width / group.width for group in tied_groups}
        flop_model = FlopModel(self.structure.trace, self.groups, self.structure.flops)
        return flop_model.compute_fraction(np.array([kept_fractions[group] for group in self.groups]))

    def exclude_groups_without_gradients(self, reached_groups: Collection[PruningGroup]) -> None:
        """Remove each tied set, and its config binding, that has a member outside `reached_groups`."""
        for tied_groups in list(self.tied_sets):
            if unreached_groups := [group for group in tied_groups if group not in reached_groups]:
                reason = f"the config ties its width to {unreached_groups[0].name}, which no gradient reaches"
                self.reasons_by_group |= dict.fromkeys(tied_groups, reason)
                self.reasons_by_group |= dict.fromkeys(unreached_groups, "no gradient reaches it from the output")
                self.tied_sets.remove(tied_groups)
        self.bindings = [binding for binding in self.bindings if tuple(binding.groups) in self.tied_sets]
        self.validate_groups()

    def tabulate_unpruned_layers(self) -> pd.DataFrame:
        return tabulate_unpruned_layers(self.structure, self.groups, self.reasons_by_group)

    def validate_groups(self) -> None:
        if not self.tied_sets:
            layers = self.tabulate_unpruned_layers()
            cause = _format_unprunable_examples(layers[layers.reason != OUTPUT_REASON])
            raise InputError(
                f"No units of this model can be pruned.{cause or ' No linear or convolutional layer feeds another.'}"
            )

    def is_target_reachable(self) -> bool:
        return self.config.flops is None or self.compute_min_fraction(self.config.multiple) <= self.config.flops

    def validate_target(self) -> None:
        """Raise `InputError` with the minimum and the remedies if `config.flops` is unreachable."""
        if self.is_target_reachable():
            return
        minimum = _format_minimum(self.compute_min_fraction(self.config.multiple))
        unaligned_minimum = _format_minimum(self.compute_min_fraction(1))
        fixed_layers = self.tabulate_unpruned_layers().query("not inputs_pruned and flops_fraction > 0")
        raise InputError(
            f"flops={self.config.flops:g} is unreachable: the minimum is {minimum}, at which every prunable layer has "
            f"its smallest width.{_format_unprunable_examples(fixed_layers)} Pass a larger flops, or max_change."
            + (f" With multiple=1 the minimum is {unaligned_minimum}." if unaligned_minimum != minimum else "")
        )


def create_plan_sequence(state: CompressionState, config: PruningConfig) -> PlanSequence:
    """Return the plans for `state.teacher`. An unreachable `config.flops` raises before the expensive ranking pass."""
    structure = ModelStructure(
        state.teacher, state.example, state.evaluator.output_reader, state.limits.max_layer_columns
    )
    space = _SearchSpace(structure, config)
    if not space.is_target_reachable():  # The stated minimum must exclude the groups that ranking would exclude.
        space.exclude_groups_without_gradients(structure.find_groups_with_gradients(space.groups))
        space.validate_target()
    state.evaluator.validate_teacher_outputs()

    widths_by_set = {tied_groups: space.list_widths(tied_groups[0], config.multiple) for tied_groups in space.tied_sets}
    widths_by_group = {group: widths for tied_groups, widths in widths_by_set.items() for group in tied_groups}
    ranking = rank_units(state, structure.layers, {group: widths_by_group[group] for group in space.groups})
    space.exclude_groups_without_gradients(ranking.curves)
    space.validate_target()
    curves = {group: ranking.curves[group] for group in space.groups}
    flop_model = FlopModel(structure.trace, list(curves), structure.flops)
    plans = allocate_widths(curves, flop_model, space.tied_sets)
    if config.flops is not None:
        allowed_widths = {tied_groups: space.list_allowed_widths(tied_groups[0]) for tied_groups in space.tied_sets}
        plans = insert_target_plan(plans, curves, flop_model, allowed_widths, config.flops)
    return PlanSequence(plans, structure, ranking, flop_model, space.bindings, space.tabulate_unpruned_layers())
