"""Greedy allocation of widths to the pruning groups, by the lowest error per FLOP saved."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unalike.compression.pruning.elimination import PruningErrorCurve
from unalike.compression.pruning.groups import PruningGroup
from unalike.tracing.coupled_units import CouplingTrace

FloatArray = NDArray[np.float64]


class FlopModel:
    """The fraction of `total_flops` that remains, as a function of the fraction of units that each group keeps."""

    def __init__(self, trace: CouplingTrace, groups: Sequence[PruningGroup], total_flops: int) -> None:
        def compute_group_fractions(tags: Tensor) -> list[float]:
            units = trace.union_find.find_roots(tags)
            return [float(torch.isin(units, group.unit_ids).double().mean()) for group in groups]

        layers, other_operations = trace.linear_layers.values(), trace.unit_dependent_flops
        operation_flops = [layer.flops for layer in layers] + [flops for flops, _ in other_operations]
        self._operation_fractions = np.array(operation_flops) / total_flops
        # Entry (i, j) of each matrix is the fraction of operation i's inputs or outputs that belongs to group j.
        self._input_fractions = np.array(
            [compute_group_fractions(layer.input_units) for layer in layers]
            + [[0.0] * len(groups) for _ in other_operations]
        )
        self._output_fractions = np.array(
            [compute_group_fractions(layer.output_units) for layer in layers]
            + [compute_group_fractions(tags) for _, tags in other_operations]
        )

    def _compute_kept_dimensions(self, kept_fractions: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the fractions of its inputs and of its outputs that each operation keeps."""
        pruned_fractions = 1 - kept_fractions
        return 1 - self._input_fractions @ pruned_fractions, 1 - self._output_fractions @ pruned_fractions

    def compute_fraction(self, kept_fractions: FloatArray) -> float:
        """Return the fraction of the FLOPs that remains when the groups keep `kept_fractions` of their units."""
        kept_inputs, kept_outputs = self._compute_kept_dimensions(kept_fractions)
        return float(1 - self._operation_fractions @ (1 - kept_inputs * kept_outputs))

    def compute_gradient(self, kept_fractions: FloatArray) -> FloatArray:
        """Return the gradient of `compute_fraction` at `kept_fractions`."""
        kept_inputs, kept_outputs = self._compute_kept_dimensions(kept_fractions)
        input_gradient = (self._operation_fractions * kept_outputs) @ self._input_fractions
        return input_gradient + (self._operation_fractions * kept_inputs) @ self._output_fractions


@dataclass(frozen=True)
class PruningPlan:
    """A width for each group, the fraction of the FLOPs that the widths keep, and their predicted squared error."""

    widths: Mapping[PruningGroup, int]
    flops_fraction: float
    cost: float


def allocate_widths(
    curves: Mapping[PruningGroup, PruningErrorCurve], flop_model: FlopModel, tied_sets: Sequence[Sequence[PruningGroup]]
) -> list[PruningPlan]:
    """Return the plans from the unpruned model to the smallest, each one step narrower than its predecessor.

    Args:
        curves: The error curve of each group, in the order of the groups in `flop_model`.
        flop_model: The FLOPs as a function of the widths.
        tied_sets: The sets of groups that must have equal widths. Each group is in exactly one set.
    """
    groups = list(curves)
    group_indices = [[groups.index(group) for group in tied_groups] for tied_groups in tied_sets]
    costs = [np.sum([curves[group].costs for group in tied_groups], axis=0) for tied_groups in tied_sets]
    width_fractions = [np.array(curves[tied_groups[0]].widths) / tied_groups[0].width for tied_groups in tied_sets]
    width_indices = [0] * len(tied_sets)

    def compute_marginal_cost(set_index: int) -> float:
        """Return the lowest cost per fraction of units over all narrower widths, as a curve need not be convex."""
        width_index, set_costs, fractions = width_indices[set_index], costs[set_index], width_fractions[set_index]
        added_costs = set_costs[width_index + 1 :] - set_costs[width_index]
        return (added_costs / (fractions[width_index] - fractions[width_index + 1 :])).min(initial=np.inf)

    marginal_costs = np.array([compute_marginal_cost(set_index) for set_index in range(len(tied_sets))])
    kept_fractions = np.ones(len(groups))
    plans = [PruningPlan({group: group.width for group in groups}, 1.0, 0.0)]
    while np.isfinite(marginal_costs).any():
        gradient = flop_model.compute_gradient(kept_fractions)
        set_index = int(np.argmin(marginal_costs / [max(gradient[indices].sum(), 1e-12) for indices in group_indices]))
        width_indices[set_index] += 1
        marginal_costs[set_index] = compute_marginal_cost(set_index)
        kept_fractions[group_indices[set_index]] = width_fractions[set_index][width_indices[set_index]]
        new_widths = {group: curves[group].widths[width_indices[set_index]] for group in tied_sets[set_index]}
        total_cost = sum(set_costs[index] for set_costs, index in zip(costs, width_indices, strict=True))
        widths = {**plans[-1].widths, **new_widths}
        plans.append(PruningPlan(widths, flop_model.compute_fraction(kept_fractions), total_cost))
    return plans


def insert_target_plan(
    plans: Sequence[PruningPlan],
    curves: Mapping[PruningGroup, PruningErrorCurve],
    flop_model: FlopModel,
    allowed_widths: Mapping[tuple[PruningGroup, ...], Sequence[int]],
    target_fraction: float,
) -> list[PruningPlan]:
    """Return `plans` with the cheapest plan found between `target_fraction` and the first plan that meets it.

    One step of `allocate_widths` can overshoot the target by far, since it removes a twelfth of a width, or a head,
    from all tied groups at once. The alternatives are to restore units after that step, or to replace the step by one
    that narrows a single set of groups no more than necessary.

    Args:
        plans: The result of `allocate_widths`, whose last plan meets the target.
        curves: The error curve of each group, in the order of the groups in `flop_model`.
        flop_model: The FLOPs as a function of the widths.
        allowed_widths: The increasing widths that each set of tied groups may have.
        target_fraction: The maximum fraction of the FLOPs to keep.
    """

    def compute_fraction(widths: Mapping[PruningGroup, int]) -> float:
        return flop_model.compute_fraction(np.array([widths[group] / group.width for group in curves]))

    def create_plan(widths: Mapping[PruningGroup, int]) -> PruningPlan:
        costs = (np.interp(widths[group], curve.widths[::-1], curve.costs[::-1]) for group, curve in curves.items())
        return PruningPlan(widths, compute_fraction(widths), float(sum(costs)))

    def fit_width(widths: Mapping[PruningGroup, int], groups: tuple[PruningGroup, ...]) -> dict[PruningGroup, int]:
        """Return `widths` with `groups` at their largest width that meets the target, or else at their smallest."""

        def set_width(width: int) -> dict[PruningGroup, int]:
            return {**widths, **dict.fromkeys(groups, width)}

        feasible_count = bisect_right(
            allowed_widths[groups], target_fraction, key=lambda width: compute_fraction(set_width(width))
        )
        return set_width(allowed_widths[groups][max(0, feasible_count - 1)])

    plan_index = next(index for index, plan in enumerate(plans) if plan.flops_fraction <= target_fraction)
    narrowed_sets = [
        next(groups for groups in allowed_widths if wider.widths[groups[0]] != narrower.widths[groups[0]])
        for wider, narrower in pairwise(plans[: plan_index + 1])
    ]
    restored_widths = plans[plan_index].widths
    for groups in dict.fromkeys(reversed(narrowed_sets)):  # The latest steps had the highest error per FLOP.
        restored_widths = fit_width(restored_widths, groups)
    alternatives = [restored_widths, *(fit_width(plans[plan_index - 1].widths, groups) for groups in allowed_widths)]
    min_fraction = plans[plan_index].flops_fraction
    candidates = [
        plan for plan in map(create_plan, alternatives) if min_fraction < plan.flops_fraction <= target_fraction
    ]
    max_cost = create_plan(plans[plan_index].widths).cost
    cheaper_plans = sorted((plan for plan in candidates if plan.cost <= max_cost), key=lambda plan: plan.cost)
    return [*plans[:plan_index], *cheaper_plans[:1], *plans[plan_index:]]
