"""The pruning stage, which ranks the units, selects a plan, prunes the teacher and reconstructs the later layers."""

from dataclasses import dataclass, replace
from functools import partial
from math import isfinite

import pandas as pd
from torch import nn

from unalike.compression.calibration import CalibrationSplits
from unalike.compression.config import PruningConfig
from unalike.compression.cross_fitting import Refitter
from unalike.compression.evaluation.divergence import Evaluation
from unalike.compression.evaluation.intervals import predict_upper_change
from unalike.compression.model_copies import copy_with_shared_parameters
from unalike.compression.pipeline import CompressionState, StageReport
from unalike.compression.pruning.allocation import FlopModel, PruningPlan
from unalike.compression.pruning.importance import rank_units
from unalike.compression.pruning.planning import PlanSequence, create_plan_sequence
from unalike.compression.pruning.reconstruction import reconstruct_layers, should_include_validation
from unalike.compression.pruning.uniform import create_config_edits
from unalike.compression.pruning.width import prune_model
from unalike.compression.search import search_plans
from unalike.errors import InputError
from unalike.serialization.edits import Edit, apply_edits
from unalike.tracing.linear_layers import get_weight_matrix

# Ranking and one reconstruction cost about this many forward passes, and this multiple of each layer's columns cubed.
_PASSES_PER_FIT, _SOLVER_FLOPS_FACTOR = 8, 10


@dataclass(frozen=True)
class PrunedCandidate:
    """The reconstructed student of the plan at `plan_index`, the edits that produced it, and its validation result."""

    plan_index: int
    student: nn.Module
    edits: list[Edit]
    evaluation: Evaluation


@dataclass(frozen=True, kw_only=True)
class PruningReport(StageReport):
    """The outcome of the pruning stage.

    Attributes:
        config: The stage's settings.
        plans: All plans, in order of decreasing size.
        plan_index: The index of the selected plan. It is 0 if nothing was pruned.
        measured_losses: The validation loss of each plan that was evaluated, keyed by plan index.
        selection_losses: The same losses with the margin that the search added before it applied the limit.
        cost_exponent: The approximate exponent with which the change grows in a plan's cost.
        flop_model: The FLOPs as a function of the widths of the plans' groups.
        teacher_flops: The teacher's FLOPs on the example batch.
        unprunable_layers: The table from `tabulate_unpruned_layers`.
    """

    config: PruningConfig
    plans: list[PruningPlan]
    plan_index: int
    measured_losses: dict[int, float]
    selection_losses: dict[int, float]
    cost_exponent: float
    flop_model: FlopModel
    teacher_flops: int
    unprunable_layers: pd.DataFrame


def _should_fit_validation(state: CompressionState, sequence: PlanSequence, plan_index: int) -> bool:
    return should_include_validation(state, sequence.ranking, sequence.get_kept_units(sequence.plans[plan_index]))


def _fit_student(
    state: CompressionState, sequence: PlanSequence, plan_index: int, may_fit_validation: bool
) -> tuple[nn.Module, list[Edit]]:
    """Prune the teacher to the plan at `plan_index`, and return the reconstructed student and its edits."""
    plan = sequence.plans[plan_index]
    kept_units = sequence.get_kept_units(plan)
    if not sequence.structure.can_prune(kept_units):
        raise InputError(
            f"The model's forward code fails or returns incorrect outputs at the widths selected for "
            f"{plan.flops_fraction:.0%} of its FLOPs. Try another value of multiple=."
        )
    student, edits = prune_model(state.teacher, kept_units)
    report_progress = partial(state.report_progress, f"Reconstructing at {plan.flops_fraction:.0%} of the FLOPs")
    include_validation = may_fit_validation and _should_fit_validation(state, sequence, plan_index)
    reconstruct_layers(state, student, kept_units, sequence.ranking, report_progress, include_validation)
    return student, edits


def _build_candidate(
    state: CompressionState, sequence: PlanSequence, plan_index: int, may_fit_validation: bool
) -> PrunedCandidate:
    student, edits = _fit_student(state, sequence, plan_index, may_fit_validation)
    return PrunedCandidate(plan_index, student, edits, state.evaluator.evaluate(student))


def _create_refitter(state: CompressionState, sequence: PlanSequence, plan_index: int) -> Refitter:
    """Return the means to rank and reconstruct again on other splits, at the widths of the plan at `plan_index`."""
    curves = sequence.ranking.curves

    def fit_student(splits: CalibrationSplits) -> nn.Module:
        fold_state = replace(state, splits=splits)
        ranking = rank_units(fold_state, sequence.ranking.layers, {group: curves[group].widths for group in curves})
        # A group that no gradient reaches on this fold, such as a rarely used expert, keeps its original order.
        fold_sequence = replace(sequence, ranking=replace(ranking, curves=curves | ranking.curves))
        return _fit_student(fold_state, fold_sequence, plan_index, may_fit_validation=True)[0]

    forward_flops = sequence.structure.flops * state.splits.sample_count / state.example.size
    column_counts = [get_weight_matrix(state.teacher.get_submodule(name)).shape[1] for name in sequence.ranking.layers]
    solver_flops = _SOLVER_FLOPS_FACTOR * sum(column_count**3 for column_count in column_counts)
    return Refitter(fit_student, _PASSES_PER_FIT * forward_flops + solver_flops)


@dataclass(frozen=True)
class PruningStage:
    """Prunes the teacher's width to meet a FLOP target or a limit on the loss.

    The student is derived from the teacher, so no earlier stage may have changed the student.
    """

    config: PruningConfig

    def validate(self) -> None:
        """Raise `InputError` if the settings are invalid."""
        self.config.validate()

    def run(self, state: CompressionState) -> CompressionState:
        """Return the state with the pruned student, which is a copy of the teacher if no plan meets the limit."""
        sequence = create_plan_sequence(state, self.config)
        # A faulty score function fails here, before the first reconstruction.
        state.evaluator.score_teacher()
        cost_exponent = state.evaluator.output_reader.cost_exponent
        if self.config.max_loss is None:
            candidate = self._prune_to_flops(state, sequence)
            measured_losses = selection_losses = {candidate.plan_index: candidate.evaluation.loss}
        else:
            candidate, measured_losses, selection_losses = self._prune_to_loss(state, sequence, cost_exponent)
        plan = sequence.plans[candidate.plan_index]
        config_edits = create_config_edits(state.teacher, sequence.config_bindings, plan.widths)
        apply_edits(candidate.student, config_edits)
        report = PruningReport(
            name="pruning",
            status="applied" if candidate.plan_index else "reverted",
            change=candidate.evaluation.divergence.change,
            reason="" if candidate.plan_index else f"no size was within max_change={self.config.max_loss:g}",
            student=candidate.student,
            config=self.config,
            plans=sequence.plans,
            plan_index=candidate.plan_index,
            measured_losses=measured_losses,
            selection_losses=selection_losses,
            cost_exponent=cost_exponent,
            flop_model=sequence.flop_model,
            teacher_flops=sequence.structure.flops,
            unprunable_layers=sequence.unprunable_layers,
        )
        return replace(
            state,
            student=candidate.student,
            evaluation=candidate.evaluation,
            flops_fraction=plan.flops_fraction,
            trainable_layers=tuple(sequence.ranking.sensitivities),
            edits=(*state.edits, *candidate.edits, *config_edits),
            is_validation_fitted=_should_fit_validation(state, sequence, candidate.plan_index),
            refitter=_create_refitter(state, sequence, candidate.plan_index) if candidate.plan_index else None,
        ).append_report(report)

    def _prune_to_flops(self, state: CompressionState, sequence: PlanSequence) -> PrunedCandidate:
        """Return the candidate of the largest plan that keeps at most `config.flops`."""
        flops = self.config.flops
        assert flops is not None
        plan_index = next(index for index, plan in enumerate(sequence.plans) if plan.flops_fraction <= flops)
        candidate = _build_candidate(state, sequence, plan_index, may_fit_validation=True)
        if not isfinite(candidate.evaluation.divergence.change):
            raise InputError(f"At flops={flops:g} the pruned model's outputs are not finite. Pass a larger flops.")
        return candidate

    def _compute_selection_loss(self, state: CompressionState, evaluation: Evaluation) -> float:
        """Return the validation loss with a margin for the sampling error of both held-out splits."""
        if self.config.has_user_score:
            return evaluation.loss
        divergence, splits = evaluation.divergence, state.splits
        size_ratio = splits.count_groups(splits.test) / splits.count_groups(splits.validation)
        upper_change = predict_upper_change(divergence.errors, divergence.normalizers, divergence.group_ids, size_ratio)
        return max(upper_change, evaluation.loss)

    def _prune_to_loss(
        self, state: CompressionState, sequence: PlanSequence, cost_exponent: float
    ) -> tuple[PrunedCandidate, dict[int, float], dict[int, float]]:
        """Return the smallest candidate within the limit, and each trial's loss without and with the margin."""
        max_loss, has_user_score = self.config.max_loss, self.config.has_user_score
        assert max_loss is not None
        best_candidate, measured_losses = None, {}

        def measure_loss(plan_index: int) -> float:
            nonlocal best_candidate
            # The validation split selects the size unless the user's score does, so the trials are not fitted to it.
            candidate = _build_candidate(state, sequence, plan_index, may_fit_validation=has_user_score)
            measured_losses[plan_index] = candidate.evaluation.loss
            if (selection_loss := self._compute_selection_loss(state, candidate.evaluation)) <= max_loss:
                best_candidate = candidate
            return selection_loss

        selection_losses = search_plans(
            sequence.plans, measure_loss, max_loss, cost_exponent, self.config.max_trial_count
        )
        if best_candidate is None:
            student = copy_with_shared_parameters(state.teacher)
            best_candidate = PrunedCandidate(0, student, [], state.evaluator.evaluate(student))
        elif self.config.refit_selected_plan and not has_user_score:
            plan_index = best_candidate.plan_index
            if _should_fit_validation(state, sequence, plan_index):
                best_candidate = _build_candidate(state, sequence, plan_index, may_fit_validation=True)
        return best_candidate, measured_losses, selection_losses
