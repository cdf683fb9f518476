"""Convert the user's data set and options into the training problems of a comparison."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from unalike.arrays import Array
from unalike.comparison.methods import resolve_method_names
from unalike.comparison.transfer import MAX_REUSE_ROW_COUNT, ReuseTask
from unalike.comparison.trials import TrainingProblem
from unalike.data.dataset import Dataset
from unalike.data.images import ImageFiles
from unalike.data.preprocessing import ModelInputs, PreprocessingConfig, apply_preprocessing, configure_decoding
from unalike.data.row_hashes import TrainingDataRecord
from unalike.data.splits import Split, corrupt_labels, create_split_plan, subsample_indices
from unalike.data.targets import encode_class_labels, normalize_group_names
from unalike.errors import InputError, format_names
from unalike.inference.predictor import fit_model_preprocessing, prepare_dataset
from unalike.jobs.workers import validate_worker_device
from unalike.models.architectures import Architecture
from unalike.seeding import use_seed
from unalike.training.metrics import compute_row_scores, resolve_metric

_SPLIT_SEED, _LABEL_NOISE_SEED = 0, 1


@dataclass(frozen=True)
class ComparisonOptions:
    """The options of `compare`. `groups`, `split_by` and a string `reuse` name annotation columns of the data set."""

    methods: Sequence[str] | None = None
    seed_count: int = 5
    label_noise: float = 0.0
    metric: str | None = None
    model: str | None = None
    frozen: bool = False
    image_size: int | None = None
    groups: Sequence[str] = ()
    split_by: str | None = None
    reuse: str | Dataset | None = None
    device: str = "cpu"

    def __post_init__(self) -> None:
        resolve_method_names(self.methods, is_regression=False)
        if self.seed_count < 1:
            raise InputError(f"--seeds must be at least 1, got {self.seed_count}.")


@dataclass(frozen=True)
class Fold:
    """A training problem, with the preprocessing that was fitted to its training rows."""

    problem: TrainingProblem
    preprocessing_config: PreprocessingConfig
    #: The mean and standard deviation with which a regression target was standardized.
    target_scale: tuple[float, float]


class ComparisonSetup:
    """The preprocessed data of a comparison: one fold for each split, and `refit_fold` for the final model."""

    def __init__(self, dataset: Dataset, options: ComparisonOptions) -> None:
        self.options, self.is_regression = options, not dataset.classes
        if self.is_regression and options.label_noise:
            raise InputError("--label-noise applies to classification, but the task is regression.")
        self.metric = resolve_metric(options.metric, self.is_regression)
        self.methods = resolve_method_names(options.methods, self.is_regression)
        model_name = options.model or ("mlp" if dataset.columns else "cnn")
        self.architecture = Architecture.from_name(model_name, options.frozen)
        #: The columns of the user's table. Images have none, even after a frozen backbone converts them to features.
        self.columns = dataset.columns
        self.training_data = TrainingDataRecord.from_dataset(dataset)
        self.groups = {name: normalize_group_names(dataset.annotations[name]) for name in options.groups}

        test_start = len(dataset) - dataset.test_row_count
        corrupted_labels = corrupt_labels(dataset.labels[:test_start], options.label_noise, _LABEL_NOISE_SEED)
        self.noisy_labels = np.concatenate([corrupted_labels, dataset.labels[test_start:]])
        self.dataset, self.backbone = prepare_dataset(
            dataset, self.architecture, options.image_size, validate_worker_device(options.device)
        )
        # Duplicates are detected on the images, because a backbone's features differ by rounding between batches.
        self.split_plan = create_split_plan(dataset if self.backbone else self.dataset, options.split_by, _SPLIT_SEED)
        self.folds = [self._create_fold(split) for split in self.split_plan.splits]
        refit_indices = np.arange(test_start)
        self.refit_fold = self._create_fold(Split(refit_indices, refit_indices[:0], refit_indices[:0]))
        self.problems = [fold.problem for fold in self.folds]
        with use_seed(0):  # An invalid model raises here, before any worker starts.
            self.architecture.build(self.problems[0].inputs.shape[1:], self.problems[0].output_count)

        if isinstance(options.reuse, str):
            self.problems = [
                replace(problem, reuse_task=self._create_column_reuse_task(options.reuse, problem))
                for problem in self.problems
            ]
        elif options.reuse is not None:  # A second data set is the same for every fold, so only one fold evaluates it.
            reuse_task = self._create_dataset_reuse_task(options.reuse, self.folds[0].preprocessing_config)
            self.problems[0] = replace(self.problems[0], reuse_task=reuse_task)
        # The problems hold all training inputs, so the raw features, which take twice as much memory, are released.
        self.dataset = replace(self.dataset, features=np.empty(0))

    def _create_fold(self, split: Split) -> Fold:
        dataset, output_count = self.dataset, len(self.dataset.classes) or 1
        preprocessing_config = fit_model_preprocessing(dataset, self.architecture, self.options.image_size, split.train)
        targets = self.noisy_labels.copy()
        targets[split.test] = dataset.labels[split.test]
        target_mean, target_std = 0.0, 1.0
        if self.is_regression:
            target_mean, target_std = float(targets[split.train].mean()), float(targets[split.train].std()) or 1.0
            targets = (targets[:, None] - target_mean) / target_std
        # Scoring constant outputs raises before training if the metric is undefined on a split.
        for row_indices in filter(len, (split.validation, split.test)):
            constant_outputs = np.zeros((len(row_indices), output_count), np.float32)
            compute_row_scores(self.metric, constant_outputs, targets[row_indices])
        inputs = apply_preprocessing(dataset.features, preprocessing_config)
        problem = TrainingProblem(
            inputs, targets, output_count, split, self.metric, self.architecture, self.options.device
        )
        return Fold(problem, preprocessing_config, (target_mean, target_std))

    def _create_column_reuse_task(self, column_name: str, problem: TrainingProblem) -> ReuseTask:
        labels, _ = encode_class_labels(self.dataset.annotations[column_name], f"The column {column_name!r}")
        train_indices, test_indices = (
            indices[labels[indices] >= 0] for indices in (problem.split.train, problem.split.test)
        )
        return _create_reuse_task(problem.inputs, labels, train_indices, test_indices)

    def _create_dataset_reuse_task(
        self, reuse_dataset: Dataset, preprocessing_config: PreprocessingConfig
    ) -> ReuseTask:
        if bool(reuse_dataset.columns) != bool(self.columns):
            raise InputError(f"--reuse requires {'a table' if self.columns else 'images'}, like {self.dataset.name}.")
        features: Any = reuse_dataset.features
        if self.columns:
            input_columns = [column for column in self.columns if column.is_used]
            reuse_kinds = {column.name: column.kind for column in reuse_dataset.columns}
            mismatched_names = [column.name for column in input_columns if reuse_kinds.get(column.name) != column.kind]
            if mismatched_names:
                raise InputError(
                    f"The columns {format_names(mismatched_names)} are missing from {reuse_dataset.name}, "
                    "or have a different type there."
                )
        elif self.backbone:
            features = self.backbone(features)
        elif isinstance(features, ImageFiles):
            features = configure_decoding(features, preprocessing_config).decode_all()
        split = create_split_plan(replace(reuse_dataset, features=features), None, _SPLIT_SEED).splits[0]
        train_indices = np.concatenate([split.train, split.validation])
        inputs = apply_preprocessing(features, preprocessing_config)
        return _create_reuse_task(inputs, reuse_dataset.labels, train_indices, split.test)


def _create_reuse_task(inputs: ModelInputs, labels: Array, train_indices: Array, test_indices: Array) -> ReuseTask:
    if not (len(test_indices) and 2 <= len(np.unique(labels[train_indices])) < len(train_indices) / 2):
        raise InputError(
            "--reuse requires class labels: at least two classes, over two training rows per class on average, "
            "and a labelled test row."
        )
    return ReuseTask(
        inputs,
        labels,
        subsample_indices(train_indices, MAX_REUSE_ROW_COUNT),
        subsample_indices(test_indices, MAX_REUSE_ROW_COUNT),
    )
