"""Run the training trials of a comparison and record their scores and diagnostics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import nn

from unalike.arrays import Array
from unalike.comparison.methods import TrialSettings
from unalike.comparison.transfer import ReuseTask, compute_reuse_scores
from unalike.data.preprocessing import ModelInputs
from unalike.data.splits import Split
from unalike.devices import validate_device
from unalike.diagnostics.redundancy import compute_correlation, effective_rank
from unalike.jobs.journal import TaskRecord
from unalike.jobs.tuning import FIRST_FINAL_SEED
from unalike.models.architectures import Architecture
from unalike.seeding import set_seed, use_seed
from unalike.training.loop import History
from unalike.training.metrics import compute_row_scores
from unalike.training.perceptrons import choose_stack_size
from unalike.training.supervised import compute_embeddings, compute_outputs, fit_networks, score_model
from unalike.training.supervised_run import SupervisedRun

_MAX_DIAGNOSTIC_ROW_COUNT = 5_000
_MAX_HEATMAP_UNIT_COUNT = 256


@dataclass(frozen=True)
class TrainingProblem:
    """The preprocessed inputs and targets of one split, with the architecture to train on them."""

    inputs: ModelInputs
    #: Class indices, or standardized regression targets of shape (rows, 1). Only test rows never have label noise.
    targets: Array
    output_count: int
    split: Split
    metric: str
    architecture: Architecture
    device: str
    reuse_task: ReuseTask | None = None


@dataclass(frozen=True)
class Trial:
    """One training run. `stage` is "tuning" or "final", and only final trials are scored on test rows."""

    fold_index: int
    method: str
    settings: TrialSettings
    seed: int
    stage: str


def split_into_stacks(problem: TrainingProblem, trials: Sequence[Trial]) -> list[Sequence[Trial]]:
    """Split `trials` into stacks that each train as one batched model, independently of the worker count."""
    is_mlp = problem.architecture.name == "mlp" and len(problem.inputs.shape) == 2
    stack_size = choose_stack_size(problem.inputs.shape[1], trials[0].settings.schedule.batch_size) if is_mlp else 1
    stack_count = math.ceil(len(trials) / stack_size)
    return [trials[len(trials) * i // stack_count : len(trials) * (i + 1) // stack_count] for i in range(stack_count)]


def create_supervised_run(problem: TrainingProblem, settings: TrialSettings, seed: int) -> SupervisedRun:
    """Return a run with a newly initialized network. This sets the global seed, so call it inside `use_seed`."""
    set_seed(seed)
    model = problem.architecture.build(problem.inputs.shape[1:], problem.output_count, settings.regularizers.dropout)
    return SupervisedRun(
        model.to(problem.device),
        inputs=problem.inputs,
        targets=problem.targets,
        row_indices=problem.split.train,
        schedule=settings.schedule,
        regularizers=settings.regularizers,
        seed=seed,
        validate=partial(score_model, problem.metric, model, problem.inputs, problem.targets, problem.split.validation),
    )


def run_trials(problem: TrainingProblem, trials: Sequence[Trial]) -> list[TaskRecord]:
    """Train one stack of `trials`. Trials with the same seed share their initial weights and batch order."""
    validate_device(problem.device)  # This initializes a GPU, so that `use_seed` seeds it too.
    with use_seed(0):
        runs = [create_supervised_run(problem, trial.settings, trial.seed) for trial in trials]
        fit_networks(runs)
    return [_create_record(problem, trial, run.model, run.history) for trial, run in zip(trials, runs, strict=True)]


def _create_record(problem: TrainingProblem, trial: Trial, model: nn.Module, history: History) -> TaskRecord:
    inputs, targets, split = problem.inputs, problem.targets, problem.split
    record = {
        "train_loss": np.array(history.train_loss),
        "validation_score": np.array(history.validation_score),
        "best_epoch": np.array(history.best_epoch),
        "diverged": np.array(history.diverged),
        "best_score": np.array(score_model(problem.metric, model, inputs, targets, split.validation)),
    }
    if trial.stage == "tuning":
        return record
    stores_predictions = trial.seed == FIRST_FINAL_SEED  # The generalization gaps use only this seed.
    for split_name, row_indices in (("train", split.train), ("validation", split.validation), ("test", split.test)):
        if split_name == "train" and not stores_predictions:
            continue
        outputs = compute_outputs(model, inputs, row_indices).numpy()
        if split_name != "train":
            record[split_name] = compute_row_scores(problem.metric, outputs, targets[row_indices])
        if stores_predictions:
            predictions = outputs[:, 0] if problem.metric == "r2" else outputs.argmax(1).astype(np.int32)
            record[f"{split_name}_predictions"] = predictions
    record |= _compute_feature_diagnostics(problem, model)
    return record if problem.reuse_task is None else record | compute_reuse_scores(model, problem.reuse_task)


def _compute_feature_diagnostics(problem: TrainingProblem, model: nn.Module) -> TaskRecord:
    """Return the effective rank, dead unit count and correlations of the last hidden layer on validation rows."""
    validation_indices = problem.split.validation
    sample_indices = validation_indices[:: math.ceil(len(validation_indices) / _MAX_DIAGNOSTIC_ROW_COUNT)]
    features = compute_embeddings(model, problem.inputs, sample_indices).double().nan_to_num(0, 0, 0)
    active_features = features[:, features.amax(0) > features.amin(0)]
    heatmap_features = active_features[:, :: max(1, math.ceil(active_features.shape[1] / _MAX_HEATMAP_UNIT_COUNT))]
    centered_features = heatmap_features - heatmap_features.mean(0)
    return {
        "effective_rank": np.array(effective_rank(features.T @ features)),
        "dead_units": np.array(features.shape[1] - active_features.shape[1]),
        "correlation": compute_correlation(centered_features.T @ centered_features).float().numpy(),
    }
