"""Define the jobs that train a classifier."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unalike.data.splits import corrupt_labels
from unalike.diagnostics.redundancy import effective_rank
from unalike.generalization import class_gaps
from unalike.jobs.tuning import FIRST_FINAL_SEED, TUNING_SEED
from unalike.regularization import capture
from unalike.regularization.head_detection import find_default_hook_point
from unalike.reproductions.datasets import DatasetSpec, Split
from unalike.reproductions.jobs import ExperimentContext, Job, RunMetrics, TrainingJob
from unalike.reproductions.networks import InputNormalization
from unalike.seeding import use_seed
from unalike.systems import Classifier, Jitter
from unalike.training.loop import History

ERROR_METRIC = "error, %"
ACCURACY_METRIC = "accuracy, %"
GAP_METRIC = "gap, points"
_MAX_DIVERSITY_ROW_COUNT = 1000


def extract_features(system: Classifier, x: Any) -> Tensor:
    """Return the input of the head of `system` for each row of `x`."""
    with capture(system) as features_by_layer:
        (layer_name,) = features_by_layer
        return system.each(lambda batch: (system(batch), features_by_layer[layer_name])[1], x)


@dataclass(frozen=True)
class ClassificationJob(TrainingJob):
    """A job that trains a classifier and measures its test error.

    Args:
        network: Creates the network from the input shape and the class count.
        augment: The augmentation of the training images.
        label_noise: The fraction of the training and validation labels that are changed to another class.
        restore_best_epoch: Whether to restore the weights of the epoch with the best validation accuracy.
        measure_gaps: Whether to measure the generalization gap, overall and per class.
        track_diversity: Whether to record, after each epoch, the effective rank of the features and the diversity of
            Publication I, which is their variance across units.
    """

    augment: Jitter | None = None
    label_noise: float = 0.0
    restore_best_epoch: bool = False
    measure_gaps: bool = False
    track_diversity: bool = False

    def describe_hyperparameters(self) -> str:
        codeword_count = self.network.keywords.get("codewords")
        return f"{codeword_count} codewords, {self.method}" if codeword_count else str(self.method)

    def train_classifier(
        self, context: ExperimentContext, seed: int, system: Classifier | None = None
    ) -> tuple[Classifier, History, Split]:
        """Train `system`, or a new classifier, and return it with its history and the noisy validation split."""
        splits = context.get_splits(self.dataset)
        if system is None:
            network = context.build_model(self.network, seed, splits.row_shape, splits.class_count)
            system = network if isinstance(network, Classifier) else Classifier(network)
        system.augment, system.label_smoothing = self.augment, self.method.label_smoothing
        train, validation = (
            Split(x, corrupt_labels(y, self.label_noise, seed) if len(y) else y)
            for x, y in (splits.train, splits.validation)
        )

        def measure_diversity(system: Classifier) -> dict[str, float]:
            row_indices = np.arange(min(len(train.y), _MAX_DIVERSITY_ROW_COUNT))
            features = extract_features(system, train.x[row_indices]).double()
            # Both Gram matrices have the same non-zero eigenvalues, so the smaller one is used.
            gram = features @ features.T if len(features) < features.shape[1] else features.T @ features
            return {"diversity": float(features.var(1).mean()), "effective rank": effective_rank(gram)}

        options: dict[str, Any] = {"track": measure_diversity if self.track_diversity else None}
        if self.restore_best_epoch:
            options["validate"] = lambda system: system.accuracy(*validation)
        (history,) = context.fit_systems([system], train, [seed], self.schedule, self.method, **options)
        return system, history, validation

    def run_seed(self, context: ExperimentContext, seed: int, system: Classifier | None = None) -> RunMetrics:
        splits = context.get_splits(self.dataset)
        system, history, validation = self.train_classifier(context, seed, system)
        test_predictions = system.predict(splits.test.x).numpy()
        test_error = 100 * np.mean(test_predictions != splits.test.y)
        metrics: RunMetrics = {ERROR_METRIC: test_error, "diverged": history.diverged}
        if seed == TUNING_SEED:
            metrics["validation"] = system.accuracy(*validation)
        for name, values in history.tracked.items():
            metrics |= {name: values[-1], f"{name} by epoch": values}
        if self.measure_gaps:
            train_predictions = system.predict(splits.train.x).numpy()
            gaps = class_gaps(train_predictions, splits.train.y, test_predictions, splits.test.y)
            summary = 100 * gaps.summary["observed"]
            metrics |= {
                GAP_METRIC: test_error - 100 * np.mean(train_predictions != splits.train.y),
                "variance of class gaps x 100": summary["variance"],
                **{f"{name} of class gaps": value for name, value in summary.items() if name.startswith("worst")},
            }
            if seed == FIRST_FINAL_SEED:
                metrics["class gaps"] = 100 * gaps.table["gap"].dropna().to_numpy()
        return metrics


@dataclass(frozen=True)
class TransferJob(Job):
    """A job that pretrains once, and then fine-tunes all layers with a new head on each target dataset.

    Args:
        pretraining_job: The job that trains the source network.
        fine_tuning_jobs: A (name, job) pair for each target dataset.
        image_size: The size to which the target images are resized.
    """

    pretraining_job: ClassificationJob
    fine_tuning_jobs: tuple[tuple[str, ClassificationJob], ...]
    image_size: int

    def list_datasets(self) -> list[DatasetSpec]:
        return [self.pretraining_job.dataset, *(job.dataset for _, job in self.fine_tuning_jobs)]

    def run_seed(self, context: ExperimentContext, seed: int) -> RunMetrics:
        pretrained_system, history, _ = self.pretraining_job.train_classifier(context, seed)
        metrics: RunMetrics = {"diverged": history.diverged}
        for target_name, job in self.fine_tuning_jobs:
            system, splits = deepcopy(pretrained_system), context.get_splits(job.dataset)
            head_name = find_default_hook_point(system).name
            with use_seed(seed), torch.device(context.device):
                width = system.get_submodule(head_name).in_features
                system.set_submodule(head_name, nn.Linear(width, splits.class_count))  # type: ignore[arg-type]
                image_size = context.clamp_count(self.image_size, splits.row_shape[-1])
                system.set_submodule("network.0", InputNormalization(image_size))
            metrics[f"{target_name} {ERROR_METRIC}"] = job.run_seed(context, seed, system)[ERROR_METRIC]
        return metrics
