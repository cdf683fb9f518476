"""The compression pipeline: a list of stages, each of which maps one `CompressionState` to the next."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol, Self

import numpy as np
from torch import nn

from unalike.batching.batch import Batch
from unalike.compression.calibration import (
    CalibrationSplits,
    IndexedBatches,
    count_samples,
    select_example,
    split_batches,
)
from unalike.compression.config import DEFAULT_LIMITS, ResourceLimits
from unalike.compression.cross_fitting import Refitter, cross_fit, should_cross_fit
from unalike.compression.evaluation.divergence import Evaluation, OutputEvaluator
from unalike.compression.evaluation.outputs import OutputSelector, create_output_reader
from unalike.compression.profiling import measure_activation_bytes
from unalike.compression.progress import ProgressCallback
from unalike.compression.sampling import sample_data
from unalike.serialization.edits import Edit

# The result mentions duplicates if the number of groups is below this fraction of the number of samples.
_MAX_NOTED_GROUP_FRACTION = 0.8


@dataclass(frozen=True)
class StageReport:
    """The outcome of one stage. A stage may subclass it to report details.

    Attributes:
        name: The name of the stage.
        status: "applied" if the stage replaced the student, "reverted" if its result was discarded, or "skipped".
        change: The change of `student`, or None if the stage was skipped. A stage measures it on the validation split,
            and `run_pipeline` replaces it by the change on the test split.
        reason: Why the stage was skipped or reverted.
        student: The model that the stage produced, or None if it was skipped.
    """

    name: str
    status: Literal["applied", "reverted", "skipped"]
    change: float | None = None
    reason: str = ""
    student: nn.Module | None = field(default=None, repr=False)


@dataclass(frozen=True)
class CompressionState:
    """The input and output of a stage. A stage returns a new state, and modifies neither model of the old one.

    Attributes:
        teacher: A copy of the user's model, in eval mode.
        student: The compressed model. It is initially `teacher`, and later shares its unchanged weights with it.
        splits: The calibration data.
        example: A small batch of typical samples, for tracing and for counting FLOPs.
        evaluator: The evaluator of students on the validation split, and on the test split in the final state.
        limits: The resource limits.
        seed: The seed of each stage's random draws.
        report_progress: The callback that receives each step.
        evaluation: The evaluation of `student` by `evaluator`, or None before the first stage.
        flops_fraction: The estimated FLOPs of `student`, as a fraction of the teacher's.
        trainable_layers: The names of the linear and convolutional layers that gradients from the output reach.
        edits: The edits that turn the architecture of `teacher` into that of `student`.
        reports: One report for each stage that has run.
        is_validation_fitted: Whether `student` was fitted to the validation split, which then cannot select.
        refitter: The means to fit `student` again on other splits, or None if that is not possible.
        notes: Messages for the user on how the samples were drawn and used.
    """

    teacher: nn.Module
    student: nn.Module
    splits: CalibrationSplits
    example: Batch
    evaluator: OutputEvaluator
    limits: ResourceLimits
    seed: int
    report_progress: ProgressCallback
    evaluation: Evaluation | None = None
    flops_fraction: float = 1.0
    trainable_layers: tuple[str, ...] = ()
    edits: tuple[Edit, ...] = ()
    reports: tuple[StageReport, ...] = ()
    is_validation_fitted: bool = False
    refitter: Refitter | None = None
    notes: tuple[str, ...] = ()

    def create_evaluator(self, batches: IndexedBatches) -> OutputEvaluator:
        """Return an evaluator of `batches`, which are one of the `splits`."""
        return self.evaluator.copy_for_batches(batches, self.splits.get_group_ids(batches))

    def append_report(self, report: StageReport) -> Self:
        """Return a copy of the state that also contains `report`."""
        return replace(self, reports=(*self.reports, report))

    def get_report[ReportType: StageReport](self, report_type: type[ReportType]) -> ReportType:
        """Return the most recent report that is an instance of `report_type`."""
        return next(report for report in reversed(self.reports) if isinstance(report, report_type))


class Stage(Protocol):
    """One step of the compression pipeline."""

    def validate(self) -> None:
        """Raise `InputError` if the stage's settings are invalid. This is called before any stage runs."""

    def run(self, state: CompressionState) -> CompressionState:
        """Return the next state with one more report, which gives the reason if the stage was skipped."""


def create_initial_state(
    teacher: nn.Module,
    batches: Iterable[Batch],
    report_progress: ProgressCallback,
    *,
    select_output: OutputSelector | None = None,
    output_kind: str | None = None,
    score: Callable[[nn.Module], float] | None = None,
    seed: int = 0,
    limits: ResourceLimits = DEFAULT_LIMITS,
) -> CompressionState:
    """Sample and split the calibration data, infer the output types, and return the input of the first stage.

    Args:
        teacher: The result of `create_teacher`, in eval mode.
        batches: The user's data.
        report_progress: The callback that receives each step.
        select_output: A function that selects the tensors to preserve from the model's return value.
        output_kind: The type of every output, or None to infer each one's.
        score: The user's metric, whose decrease then replaces the change as the loss.
        seed: The seed of the splits and of each stage.
        limits: The resource limits.
    """
    rng = np.random.default_rng(seed)
    sampled_batches, source_batch_size, notes = sample_data(teacher, batches, limits, rng)
    example = select_example(sampled_batches, source_batch_size)
    report_progress("Tracing", 0, 1)
    output_reader = create_output_reader(teacher, example, select_output, output_kind, sampled_batches)
    allocated_bytes, _ = measure_activation_bytes(teacher, example, [])
    max_batch_size = max(2, limits.batch_activation_bytes * example.size // max(allocated_bytes, 1))
    splits = split_batches(sampled_batches, source_batch_size, max_batch_size, rng)
    if splits.batch_size is not None and splits.group_count < _MAX_NOTED_GROUP_FRACTION * splits.sample_count:
        notes += (
            f"The {splits.sample_count:,} samples are duplicates or near-duplicates of {splits.group_count:,}. Each "
            "set of duplicates stayed in one split, and counts once in the interval.",
        )
    validation_group_ids = splits.get_group_ids(splits.validation)
    return CompressionState(
        teacher=teacher,
        student=teacher,
        splits=splits,
        example=example,
        evaluator=OutputEvaluator(
            teacher, output_reader, splits.validation, score, limits.teacher_cache_bytes, validation_group_ids
        ),
        limits=limits,
        seed=seed,
        report_progress=report_progress,
        notes=notes,
    )


def _evaluate_on_test_split(state: CompressionState) -> CompressionState:
    """Return the state with every change measured on the test split, after all selection has ended."""
    if state.evaluation is None:
        return state
    state.report_progress("Testing", 0, 1)
    splits, notes, evaluator = state.splits, state.notes, state.create_evaluator(state.splits.test)
    divergence = evaluator.measure_divergence(state.student)
    if state.refitter is not None and should_cross_fit(splits, state.refitter, state.limits.cross_fitting_flops):
        divergence = cross_fit(divergence, splits, state.refitter, evaluator, state.seed, state.report_progress)
        notes += (
            f"Only {count_samples(splits.test.values()):,} samples are held out, so the change also includes the "
            "held-out errors of two more fits with the same widths. The other metrics do not.",
        )

    def measure_change(student: nn.Module | None) -> float | None:
        if student is None:
            return None
        return (divergence if student is state.student else evaluator.measure_divergence(student)).change

    loss = divergence.change if evaluator.score_teacher() is None else state.evaluation.loss
    reports = tuple(replace(report, change=measure_change(report.student), student=None) for report in state.reports)
    return replace(state, evaluator=evaluator, evaluation=Evaluation(divergence, loss), reports=reports, notes=notes)


def run_pipeline(stages: Sequence[Stage], state: CompressionState) -> CompressionState:
    """Validate all `stages`, run them in order from `state`, and return the final state with its test results."""
    for stage in stages:
        stage.validate()
    for stage in stages:
        state = stage.run(state)
    return _evaluate_on_test_split(state)
