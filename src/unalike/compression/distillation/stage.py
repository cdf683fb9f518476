"""The distillation stage, which trains the pruned student and keeps the result only if its loss is lower."""

from dataclasses import dataclass, replace

from unalike.compression.calibration import count_samples
from unalike.compression.config import DistillationConfig
from unalike.compression.distillation.trainer import distill_model
from unalike.compression.pipeline import CompressionState, StageReport

_STAGE_NAME = "distillation"
# Training stores the reconstructed weights, the trained weights, their gradients and Adam's two moments.
_WEIGHT_COPY_COUNT = 5
# If the validation split has been fitted, this fraction of the test groups replaces it.
_SELECTION_FRACTION = 1 / 3
# A forward and a backward pass together cost about this many forward passes.
_PASSES_PER_STEP = 3


def _prepare_splits(state: CompressionState) -> CompressionState:
    """Return the state with a validation split to which neither the pruned nor the distilled student is fitted.

    If the pruned student was fitted to the validation split, that split joins the train split, and part of the test
    split replaces it. A score function selects without samples, and a single test batch cannot be divided.
    """
    splits = state.splits
    if state.evaluator.score_teacher() is not None:
        return replace(state, splits=replace(splits, train=splits.train_and_validation, validation={}))
    if not state.is_validation_fitted or splits.count_groups(splits.test) < 2:
        return state
    splits, (validation, test) = splits.divide_split(splits.test, _SELECTION_FRACTION, state.seed)
    state = replace(state, splits=replace(splits, train=splits.train_and_validation, validation=validation, test=test))
    evaluator = state.create_evaluator(validation)
    return replace(state, evaluator=evaluator, evaluation=evaluator.evaluate(state.student), is_validation_fitted=False)


def _compute_train_to_validation_ratio(state: CompressionState) -> float:
    """Return the number of samples to train on for each sample that `state.evaluator` has evaluated."""
    return count_samples(state.splits.train_and_validation.values()) / count_samples(state.splits.validation.values())


@dataclass(frozen=True)
class DistillationStage:
    """Distills the teacher into the student on the train split, and selects on the validation split."""

    config: DistillationConfig

    def validate(self) -> None:
        """Raise `InputError` if the settings are invalid."""
        self.config.validate()

    def run(self, state: CompressionState) -> CompressionState:
        """Return the state with the distilled student, or with the same student and the reason."""
        if skip_reason := self._find_skip_reason(state):
            return state.append_report(StageReport(_STAGE_NAME, "skipped", reason=skip_reason))
        epoch_count = self._choose_epoch_count(state)
        state = replace(_prepare_splits(state), refitter=None)
        assert state.evaluation is not None
        student = distill_model(state, self.config, epoch_count)
        evaluation = state.evaluator.evaluate(student)
        change = evaluation.divergence.change
        if evaluation.loss < state.evaluation.loss:
            report = StageReport(_STAGE_NAME, "applied", change, student=student)
            return replace(state, student=student, evaluation=evaluation).append_report(report)
        reason = f"the validation loss after training, {evaluation.loss:.3g}, was not below {state.evaluation.loss:.3g}"
        return state.append_report(StageReport(_STAGE_NAME, "reverted", change, reason, student))

    def _find_skip_reason(self, state: CompressionState) -> str | None:
        """Return why the stage should not train, or None. An explicit epoch count overrides the default's checks."""
        if not self.config.epochs:
            return f"distill={self.config.epochs} was passed"
        if state.evaluation is None or state.flops_fraction == 1:
            return "nothing was pruned"
        if self.config.epochs is not True:
            return None
        row_count = state.evaluation.divergence.row_count * _compute_train_to_validation_ratio(state)
        if row_count < self.config.min_row_count:
            return f"the default requires {self.config.min_row_count:,} output rows to train on, got {row_count:,.0f}"
        parameters = [
            parameter for name in state.trainable_layers for parameter in state.student.get_submodule(name).parameters()
        ]
        if any(parameter.element_size() < 4 for parameter in parameters):
            return "the default requires float32 or float64 weights"
        required_bytes = _WEIGHT_COPY_COUNT * sum(parameter.nbytes for parameter in parameters)
        teacher_bytes = sum(parameter.nbytes for parameter in state.teacher.parameters())
        max_bytes = 2 * teacher_bytes + state.limits.distillation_bytes
        if required_bytes > max_bytes:
            return f"training requires {required_bytes / 1e9:.1f} GB, and the default allows {max_bytes / 1e9:.1f} GB"
        if not self._choose_epoch_count(state):
            return f"one epoch costs more than {self.config.max_teacher_passes} forward passes of the teacher"
        return None

    def _choose_epoch_count(self, state: CompressionState) -> int:
        """Return the requested epoch count, or for `epochs=True` the largest count within the compute budget."""
        if self.config.epochs is not True:
            return int(self.config.epochs)
        train_cache_bytes = _compute_train_to_validation_ratio(state) * state.evaluator.teacher_cache.computed_bytes
        is_teacher_cached = train_cache_bytes <= state.limits.teacher_cache_bytes
        passes_per_epoch = _PASSES_PER_STEP * state.flops_fraction + (0 if is_teacher_cached else 1)
        train_sample_count = count_samples(state.splits.train_and_validation.values())
        pass_budget = self.config.max_teacher_passes * state.splits.sample_count / train_sample_count
        return min(self.config.max_default_epochs, int(pass_budget / passes_per_epoch))
