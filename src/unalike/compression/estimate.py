"""An estimate, from a bounded sample, of how much `shrink` would prune at its default limit."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

from unalike.batching.batch import Batch
from unalike.batching.eval_mode import use_eval_mode
from unalike.compression.config import DEFAULT_MAX_CHANGE, PruningConfig
from unalike.compression.model_copies import create_teacher
from unalike.compression.pipeline import create_initial_state
from unalike.compression.progress import show_progress
from unalike.compression.pruning.allocation import PruningPlan
from unalike.compression.pruning.stage import PruningReport, PruningStage
from unalike.compression.search import estimate_losses
from unalike.errors import InputError
from unalike.tracing.linear_layers import get_weight_matrix

_MAX_TRIAL_COUNT = 3


@dataclass(frozen=True)
class PruningEstimate:
    """The expected result of pruning, or the reason why it could not be estimated.

    Attributes:
        flops_fraction: The fraction of the model's total FLOPs that would be removed.
        unit_fraction_by_layer: For each layer that consumes prunable units, the fraction of its inputs that would be
            removed.
        flops_fraction_by_layer: The contribution of each of those layers to `flops_fraction`.
        sample_count: The number of samples that the estimate used.
        reason: Why there is no estimate, or None if there is one.
    """

    flops_fraction: float = float("nan")
    unit_fraction_by_layer: dict[str, float] = field(default_factory=dict)
    flops_fraction_by_layer: dict[str, float] = field(default_factory=dict)
    sample_count: int = 0
    reason: str | None = None


def _interpolate_plan(report: PruningReport) -> PruningPlan:
    """Return the smallest plan whose estimated change is within the limit, which the few trials may not reach."""
    failing_indices = [index for index, loss in report.selection_losses.items() if loss > DEFAULT_MAX_CHANGE]
    changes = estimate_losses(report.plans, report.selection_losses, report.cost_exponent)
    changes = changes[: min(failing_indices, default=len(report.plans))]
    return report.plans[max([report.plan_index, *np.flatnonzero((changes <= DEFAULT_MAX_CHANGE) & (changes > 0))])]


def estimate_pruning(model: nn.Module, batches: Iterable[Batch], progress: bool = True) -> PruningEstimate:
    """Run the pruning stage with fewer trials than `shrink`, at the cost of about 12 forward passes over `batches`."""
    try:
        with (
            torch.inference_mode(False),
            use_eval_mode(teacher := create_teacher(model)),
            show_progress(progress) as report_progress,
        ):
            stage = PruningStage(PruningConfig(max_trial_count=_MAX_TRIAL_COUNT, refit_selected_plan=False))
            state = stage.run(create_initial_state(teacher, batches, report_progress))
    except InputError as error:
        return PruningEstimate(reason=str(error))
    report = state.get_report(PruningReport)
    plan = _interpolate_plan(report)
    kept_fractions = np.array([width / group.width for group, width in plan.widths.items()])
    # FLOPs are bilinear in the widths, so the gradient at the midpoint attributes the saving to the groups exactly.
    savings = report.flop_model.compute_gradient((1 + kept_fractions) / 2) * (1 - kept_fractions)
    unit_fractions: dict[str, float] = {}
    flops_fractions: dict[str, float] = {}
    for group, kept_fraction, saving in zip(plan.widths, kept_fractions, savings, strict=True):
        for name, columns in group.consumers.items():
            column_fraction = columns.numel() / get_weight_matrix(teacher.get_submodule(name)).shape[1]
            unit_fractions[name] = unit_fractions.get(name, 0.0) + float(1 - kept_fraction) * column_fraction
            flops_fractions[name] = flops_fractions.get(name, 0.0) + float(saving) / len(group.consumers)
    return PruningEstimate(1 - plan.flops_fraction, unit_fractions, flops_fractions, state.splits.sample_count)
