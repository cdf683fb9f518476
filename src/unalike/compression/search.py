"""The search for the smallest plan whose measured loss is within a limit."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

# The search stops at a passing trial whose loss is at least this fraction of the limit.
_CONVERGED_LOSS_RATIO = 0.85
# It also stops when a failing trial has at least this fraction of the FLOPs of a passing trial.
_CONVERGED_FLOPS_RATIO = 0.97


class Plan(Protocol):
    """A candidate size, with its fraction of the teacher's FLOPs and its predicted squared error."""

    @property
    def flops_fraction(self) -> float: ...

    @property
    def cost(self) -> float: ...


def estimate_losses(
    plans: Sequence[Plan], measured_losses: Mapping[int, float], cost_exponent: float
) -> NDArray[np.float64]:
    """Return each plan's loss, estimated as `cost ** cost_exponent` and scaled to interpolate `measured_losses`."""
    log_costs = np.log(np.maximum([plan.cost for plan in plans], 1e-30))
    measured_indices = sorted(index for index, loss in measured_losses.items() if 0 < loss < np.inf)
    if not measured_indices:
        return np.zeros(len(plans))
    log_scales = [np.log(measured_losses[index]) - cost_exponent * log_costs[index] for index in measured_indices]
    return np.exp(cost_exponent * log_costs + np.interp(log_costs, log_costs[measured_indices], log_scales))


def search_plans(
    plans: Sequence[Plan],
    measure_loss: Callable[[int], float],
    max_loss: float,
    cost_exponent: float,
    max_trial_count: int,
) -> dict[int, float]:
    """Bracket the last plan whose loss is within `max_loss`, and return the measured losses by plan index.

    Each passing trial is smaller than every earlier passing trial.

    Args:
        plans: The plans in order of decreasing size, starting with the unpruned model.
        measure_loss: A function that builds the model of the plan at an index and returns its loss.
        max_loss: The limit on the loss.
        cost_exponent: The approximate exponent with which the loss grows in a plan's cost.
        max_trial_count: The maximum number of calls to `measure_loss`.
    """
    flops_fractions = np.array([plan.flops_fraction for plan in plans])
    measured_losses: dict[int, float] = {}
    passing_index, failing_index = 0, len(plans)
    while len(measured_losses) < max_trial_count and passing_index + 1 < failing_index:
        candidate_indices = np.arange(passing_index + 1, failing_index)
        bracket_losses = [measured_losses.get(index, 1) for index in (passing_index, failing_index)]
        if measured_losses and all(0 < loss < np.inf for loss in bracket_losses):
            # Until a trial passes, each target is lower than the last, so that the search ends with a usable model.
            target_loss = max_loss * (0.95 if passing_index else 0.95 * 0.8 ** (len(measured_losses) - 1))
            estimated_losses = estimate_losses(plans, measured_losses, cost_exponent)
            feasible_indices = candidate_indices[estimated_losses[candidate_indices] <= target_loss]
            plan_index = int(feasible_indices[-1] if len(feasible_indices) else candidate_indices[0])
        else:
            midpoint = (flops_fractions[passing_index] + flops_fractions[failing_index - 1]) / 2
            plan_index = int(candidate_indices[np.abs(flops_fractions[candidate_indices] - midpoint).argmin()])
        loss = measured_losses[plan_index] = measure_loss(plan_index)
        if loss <= max_loss:
            passing_index = plan_index
        else:
            failing_index = plan_index
        is_bracket_narrow = (
            passing_index > 0
            and failing_index < len(plans)
            and flops_fractions[failing_index] >= _CONVERGED_FLOPS_RATIO * flops_fractions[passing_index]
        )
        if is_bracket_narrow or _CONVERGED_LOSS_RATIO * max_loss <= loss <= max_loss:
            break
    return measured_losses
