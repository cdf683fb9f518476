"""Declare the energy-based generation and continual learning experiments of Tables 3.17 and 3.18 of the thesis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from unalike.jobs.tuning import FIRST_FINAL_SEED
from unalike.models.networks import build_dense_layers, build_mlp
from unalike.reproductions.baselines import Baseline
from unalike.reproductions.classification import ACCURACY_METRIC, ClassificationJob, extract_features
from unalike.reproductions.datasets import DatasetSpec, DatasetSplits, Split
from unalike.reproductions.experiment import Claim, Design, Experiment, Measurements, Plot, create_table_claims
from unalike.reproductions.experiments.energy_regression import ALL_ENERGY_METHODS, PUBLISHED_ENERGY_METHODS
from unalike.reproductions.jobs import ExperimentContext, RunMetrics, TrainingJob, build_job_grid
from unalike.reproductions.methods import BASELINE_METHOD, Factory, create_adam_schedule
from unalike.reproductions.networks import prepend_normalization
from unalike.seeding import use_seed
from unalike.systems import Classifier, IncrementalClassifier, Schedule, class_stream, image_generator

_DISTANCE_METRIC = "Fréchet distance in a digit classifier's features (not Inception's FID)"
_RELATIVE_DISTANCE_METRIC = "Fréchet distance against uniform noise's, %"
_NLL_METRIC = "NLL of a test image against a sample"
_PLOTTED_STEP_COUNTS = (1, 4, 16, 64, 256)
_PLOTTED_SAMPLE_COUNT = 16


def compute_frechet_distance(features: Tensor, reference_features: Tensor) -> float:
    """Return the squared Wasserstein distance between Gaussians that are fitted to two (rows, units) matrices."""
    if not (features.isfinite().all() and reference_features.isfinite().all()):
        return math.nan
    covariance, reference_covariance = features.double().T.cov(), reference_features.double().T.cov()
    cross_trace = torch.linalg.eigvals(covariance @ reference_covariance).real.clamp_min(0).sqrt().sum()
    squared_mean_distance = (features.mean(0) - reference_features.mean(0)).square().sum()
    return float(squared_mean_distance + covariance.trace() + reference_covariance.trace() - 2 * cross_trace)


def compute_pairwise_nll(data_energies: Tensor, sample_energies: Tensor) -> float:
    """Return the mean NLL of identifying the data row in each (data, sample) pair. Equal energies yield log 2."""
    pair_count = min(len(data_energies), len(sample_energies))
    return float(nn.functional.softplus(data_energies[:pair_count] - sample_energies[:pair_count]).mean())


@dataclass(frozen=True)
class GenerationJob(TrainingJob):
    """A job that trains an image generator and compares `sample_count` generated images with the test images."""

    sample_count: int

    def run_seed(self, context: ExperimentContext, seed: int) -> RunMetrics:
        splits = context.get_splits(self.dataset)
        train_images, test_images = (torch.from_numpy(split.x) / 255 for split in (splits.train, splits.test))
        system = context.build_model(self.network, seed, train_images.shape[1:])
        (history,) = context.fit_systems([system], [train_images], [seed], self.schedule, self.method)
        step_counts = [context.clamp_count(step_count, 4) for step_count in _PLOTTED_STEP_COUNTS]
        chains = system.sample(context.clamp_count(self.sample_count, _PLOTTED_SAMPLE_COUNT), step_counts, seed)
        samples = chains[-1]
        extractor = Classifier(context.build_model(build_mlp, 0, train_images.shape[1:], splits.class_count))
        context.fit_systems([extractor], [train_images, splits.train.y], [0], Schedule(2, 128))
        test_features = extract_features(extractor, test_images)
        with use_seed(0):
            noise_features = extract_features(extractor, torch.rand_like(samples))
        distance = compute_frechet_distance(extract_features(extractor, samples), test_features)
        metrics = {
            _DISTANCE_METRIC: distance,
            _RELATIVE_DISTANCE_METRIC: 100 * distance / compute_frechet_distance(noise_features, test_features),
            "diverged": history.diverged,
        }
        if not history.diverged:
            metrics[_NLL_METRIC] = compute_pairwise_nll(system.each(system, test_images), system.each(system, samples))
        return metrics | ({"chains": chains[:, :_PLOTTED_SAMPLE_COUNT]} if seed == FIRST_FINAL_SEED else {})


def _create_chain_plots(measurements: Measurements) -> list[Plot]:
    chains_by_method = measurements.compute_mean_arrays("chains", [BASELINE_METHOD, "beta 1e-13"])["MNIST"]
    panels = {
        method: {f"{step_count} steps": images for step_count, images in zip(_PLOTTED_STEP_COUNTS, chains, strict=True)}
        for method, chains in chains_by_method.items()
    }
    return [Plot("samples", "Figure 3.8: chains from noise, by number of Langevin steps", "images", panels)]


_GENERATION_JOB = GenerationJob(
    DatasetSpec("mnist", 60_000),
    Factory(image_generator),
    replace(create_adam_schedule(epochs=60, batch_size=128, learning_rate=1e-4), momentum=0.0),
    sample_count=10_000,
)
_PUBLISHED_NLL = (0.7112, 0.7109, 0.7105, 0.7108)
GENERATION_EXPERIMENT = Experiment(
    "ebm-generation",
    "Feature spread improves an energy-based model's samples",
    "Table 3.17, Figure 3.8",
    Design(
        build_job_grid({"MNIST": _GENERATION_JOB}, ALL_ENERGY_METHODS),
        "The thesis refers to earlier work for the sampler, which is `Langevin()` here. The published FIDs are not on "
        "a standard scale and the feature extractor here is an MLP, so only the direction is tested. The thesis does "
        "not define its NLL, and such a model has no tractable likelihood. The published values are just above log 2, "
        "so the NLL is interpreted as the loss of distinguishing a test image from a sample by their energies.",
    ),
    [
        *(
            Claim("Table 3.17", "MNIST", _DISTANCE_METRIC, method, direction=-1)
            for method in PUBLISHED_ENERGY_METHODS
            if method != BASELINE_METHOD
        ),
        *create_table_claims("Table 3.17", _NLL_METRIC, PUBLISHED_ENERGY_METHODS, {"MNIST": _PUBLISHED_NLL}),
    ],
    [Baseline("MNIST", _RELATIVE_DISTANCE_METRIC, 20, is_published=False, random_guess_score=100)],
    create_plots=_create_chain_plots,
)


def _build_conv_encoder(input_shape: Sequence[int]) -> tuple[nn.Module, int]:
    """Build an encoder of four convolutions and a linear layer, and return it with its output width."""
    layers: list[nn.Module] = []
    map_size = input_shape[-1]
    for in_channels, out_channels in ((3, 32), (32, 64)):
        layers += [nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.ReLU()]
        layers += [nn.Conv2d(out_channels, out_channels, 3), nn.ReLU(), nn.MaxPool2d(2)]
        map_size = (map_size - 2) // 2
    return prepend_normalization(*layers, nn.Flatten(), nn.Linear(64 * map_size**2, 1024)), 1024


def _build_dense_encoder(input_shape: Sequence[int]) -> tuple[nn.Module, int]:
    """Build an encoder of two dense layers for frozen features, and return it with its output width."""
    return nn.Sequential(*build_dense_layers([input_shape[0], 2000, 2000])), 2000


def _build_pretraining_cnn(input_shape: Sequence[int], class_count: int) -> nn.Sequential:
    """Build a classifier of five convolutions, whose head reads 256 feature maps at 1/16 of the image size."""
    layers: list[nn.Module] = []
    for in_channels, out_channels in pairwise((3, 16, 32, 64, 128, 256)):
        stride = 1 if in_channels == 3 else 2
        layers += [nn.Conv2d(in_channels, out_channels, 3, stride, 1), nn.BatchNorm2d(out_channels), nn.ReLU()]
    return prepend_normalization(*layers, nn.Flatten(), nn.Linear(256 * (input_shape[-1] // 16) ** 2, class_count))


@dataclass(frozen=True)
class IncrementalJob(TrainingJob):
    """A job that learns the classes in index order, divided into one task per epoch of `schedule`.

    Args:
        steps_per_task: The number of batches in each task.
        is_boundary_aware: Whether the learner knows the task boundaries. Otherwise the classes change gradually.
        pretraining_job: If set, the inputs are the frozen features of this job's classifier instead of the images.
    """

    steps_per_task: int
    is_boundary_aware: bool
    pretraining_job: ClassificationJob | None = None

    def list_datasets(self) -> list[DatasetSpec]:
        return [self.dataset, *(self.pretraining_job.list_datasets() if self.pretraining_job else ())]

    def _prepare_splits(self, context: ExperimentContext, seed: int) -> DatasetSplits:
        splits = context.get_splits(self.dataset)
        if self.pretraining_job is None:
            return splits
        extractor, *_ = self.pretraining_job.train_classifier(context, seed)
        train, test = (Split(extract_features(extractor, x).numpy(), y) for x, y in (splits.train, splits.test))
        return replace(splits, train=train, test=test)

    def run_seed(self, context: ExperimentContext, seed: int) -> RunMetrics:
        splits = self._prepare_splits(context, seed)
        schedule = replace(self.schedule, epochs=context.clamp_count(self.schedule.epochs, 2))
        tasks = np.arange(splits.class_count).reshape(schedule.epochs, -1).tolist()
        with use_seed(seed):
            encoder, width = self.network(splits.row_shape)
            system = IncrementalClassifier(
                encoder, width, splits.class_count, tasks if self.is_boundary_aware else None
            )
        system.to(context.device)
        batch_size, step_count = (
            context.clamp_count(schedule.batch_size, 16),
            context.clamp_count(self.steps_per_task, 2),
        )
        batches = class_stream(
            splits.train.y, tasks, step_count, batch_size, gradual=not self.is_boundary_aware, seed=seed
        )
        trained_classes: list[int] = []

        def measure_accuracy(system: IncrementalClassifier) -> dict[str, float]:
            trained_classes.extend(tasks[len(trained_classes) // len(tasks[0])])
            row_mask = np.isin(splits.test.y, trained_classes)
            predictions = system.predict(splits.test.x[row_mask]).numpy()
            return {ACCURACY_METRIC: 100 * np.mean(predictions == splits.test.y[row_mask])}

        # A checkpoint would not restore `trained_classes`, so an interrupted run restarts from the first task.
        options = {"batches": batches, "track": measure_accuracy, "checkpoint": None}
        (history,) = context.fit_systems([system], splits.train, [seed], schedule, self.method, **options)
        accuracies = history.tracked.get(ACCURACY_METRIC, []) + [math.nan] * (schedule.epochs - len(history.train_loss))
        return {ACCURACY_METRIC: accuracies[-1], "by task": accuracies, "diverged": history.diverged}


_PRETRAINING_JOB = ClassificationJob(
    DatasetSpec("cifar10", 50_000),
    Factory(_build_pretraining_cnn),
    create_adam_schedule(epochs=30, batch_size=256, learning_rate=1e-3),
)
_CIFAR10_JOB = IncrementalJob(
    DatasetSpec("cifar10", 50_000),
    Factory(_build_conv_encoder),
    create_adam_schedule(epochs=5, batch_size=128, learning_rate=1e-4),
    steps_per_task=5000,
    is_boundary_aware=False,
)
_CIFAR100_JOB = replace(
    _CIFAR10_JOB,
    dataset=DatasetSpec("cifar100", 50_000),
    network=Factory(_build_dense_encoder),
    schedule=create_adam_schedule(epochs=10, batch_size=128, learning_rate=1e-4),
    pretraining_job=_PRETRAINING_JOB,
)
_INCREMENTAL_JOBS = {
    "CIFAR-10, boundary-aware": replace(_CIFAR10_JOB, is_boundary_aware=True, steps_per_task=2000),
    "CIFAR-10, boundary-agnostic": _CIFAR10_JOB,
    "CIFAR-100, boundary-aware": replace(_CIFAR100_JOB, is_boundary_aware=True),
    "CIFAR-100, boundary-agnostic": _CIFAR100_JOB,
}


def _create_task_plots(measurements: Measurements) -> list[Plot]:
    title = "Figure 3.9: accuracy on the tasks so far"
    return [Plot("tasks", title, "lines", measurements.compute_mean_curves("by task"), "tasks", ACCURACY_METRIC)]


_PUBLISHED_ACCURACIES = {
    "CIFAR-10, boundary-aware": (39.15, 39.61, 40.64, 40.15),
    "CIFAR-10, boundary-agnostic": (48.40, 49.63, 50.25, 50.20),
    "CIFAR-100, boundary-aware": (29.02, 29.15, 29.38, 29.28),
    "CIFAR-100, boundary-agnostic": (34.78, 34.86, 35.20, 35.03),
}
CONTINUAL_EXPERIMENT = Experiment(
    "ebm-continual",
    "Feature spread improves class-incremental learning",
    "Table 3.18, Figure 3.9",
    Design(
        build_job_grid(_INCREMENTAL_JOBS, ALL_ENERGY_METHODS),
        "The thesis refers to Li et al. for the protocol. The encoder sizes and the class order follow their code, as "
        "do the 5,000 steps per task, or 2,000 on CIFAR-10 with boundaries. The convolutions for CIFAR-100 are "
        "pretrained here on CIFAR-10 and frozen. The label gates only the last layer, and no image is augmented. "
        "Without boundaries, each class's frequency rises and falls linearly over the length of two tasks.",
        seed_count=10,
    ),
    create_table_claims("Table 3.18", ACCURACY_METRIC, PUBLISHED_ENERGY_METHODS, _PUBLISHED_ACCURACIES),
    [
        Baseline(
            setting,
            ACCURACY_METRIC,
            accuracies[0],
            is_error=False,
            random_guess_score=100 - _INCREMENTAL_JOBS[setting].dataset.random_guess_error,
        )
        for setting, accuracies in _PUBLISHED_ACCURACIES.items()
    ],
    create_plots=_create_task_plots,
)
