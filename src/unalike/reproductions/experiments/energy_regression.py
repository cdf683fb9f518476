"""Declare the energy-based regression experiments of Tables 3.14 and 3.15 of the thesis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import nn

from unalike.arrays import Array
from unalike.jobs.tuning import FIRST_FINAL_SEED
from unalike.models.networks import build_dense_layers
from unalike.penalties import EBMSpread
from unalike.reproductions.baselines import Baseline
from unalike.reproductions.datasets import DatasetSpec, Split
from unalike.reproductions.experiment import Design, Experiment, Measurements, Plot, create_table_claims
from unalike.reproductions.jobs import ExperimentContext, Job, JobGrid, RunMetrics, TrainingJob, build_job_grid
from unalike.reproductions.methods import (
    ATTACH_METHOD,
    ATTACHED_LOGDET,
    BASELINE_METHOD,
    NO_PENALTY,
    Factory,
    Method,
    create_adam_schedule,
)
from unalike.reproductions.networks import apply_glorot_init
from unalike.reproductions.pretrained import PretrainedBackbone
from unalike.systems import EnergyRegressor, Schedule

#: The columns of the published tables: the baseline, and Equation 3.22 at each of the thesis's weights.
PUBLISHED_ENERGY_METHODS = {
    BASELINE_METHOD: [NO_PENALTY],
    **{f"beta {beta:g}": [Method(Factory(EBMSpread, as_printed=True), beta)] for beta in (1e-11, 1e-12, 1e-13)},
}
ALL_ENERGY_METHODS = PUBLISHED_ENERGY_METHODS | {ATTACH_METHOD: [ATTACHED_LOGDET]}
_SCHEDULE = create_adam_schedule(epochs=75, batch_size=32, learning_rate=1e-3)


def sample_dataset_a() -> Split:
    """Sample the dataset of Gustafsson et al.: a mixture of two Gaussians for x < 0, and a shifted log-normal else."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, 2000)
    mixture_samples = np.where(rng.random(len(x)) < 0.8, 1, -1) * np.sin(x) + rng.normal(0, 0.075, len(x))
    return Split(x[:, None], np.where(x < 0, mixture_samples, rng.lognormal(0, 0.25, len(x)) - 1))


def compute_density_a(x: Array, y: Array) -> Array:
    """Return the true p(y | x) of dataset A, with shape (len(`x`), len(`y`))."""
    mixture_means = np.sin(x[x < 0, None])
    density = np.tile(stats.lognorm.pdf(y + 1, 0.25), (len(x), 1))
    density[x < 0] = 0.8 * stats.norm.pdf(y, mixture_means, 0.075) + 0.2 * stats.norm.pdf(y, -mixture_means, 0.075)
    return density


def sample_dataset_b() -> tuple[Split, Split]:
    """Sample the training and test splits of the dataset of Brando et al., whose four segments differ in noise."""
    rng = np.random.default_rng(0)
    gaussian_means = 3 * np.cos(np.linspace(0, 5, 1000)) - 2
    segments = [
        0.5 + 5 * rng.beta(0.5, 1, 800),
        rng.normal(gaussian_means, np.abs(gaussian_means) / 4),
        rng.uniform(np.linspace(-2, -4.5, 500), np.linspace(-0.5, 9, 500)),
        rng.permutation(rng.uniform([8, 1, -4.5], [8.5, 4, -3], (500, 3)).ravel()),
    ]
    x, y = np.linspace(0, 1, 3800)[:, None], np.concatenate(segments)
    train_indices, _, test_indices = np.split(rng.permutation(3800), [1710, 1900])
    return Split(x[train_indices], y[train_indices]), Split(x[test_indices], y[test_indices])


def build_1d_regressor(max_target: float, sigma: float) -> EnergyRegressor:
    """Build the network of the 1-D regression experiments, for targets from -`max_target` to `max_target`."""
    encoder = nn.Sequential(*build_dense_layers([1, 10, 10]))
    span = (-max_target, max_target)
    return apply_glorot_init(EnergyRegressor(encoder, 10, span, width=10, sigma=sigma, rescale=False))


@dataclass(frozen=True)
class Regression1DJob(Job):
    """A job that measures the KL divergence from the true density on dataset "A", or the test NLL on dataset "B"."""

    is_stacked = True

    dataset_name: str
    sigma: float
    schedule: Schedule
    method: Method = NO_PENALTY

    def run_seeds(self, context: ExperimentContext, seeds: Sequence[int]) -> list[RunMetrics]:
        train, test = (sample_dataset_a(), None) if self.dataset_name == "A" else sample_dataset_b()
        max_target, point_count = (3.0, 2048) if test is None else (12.5, 8192)
        point_count, row_count = context.clamp_count(point_count, 64), context.clamp_count(len(train.y), 32)
        systems = [context.build_model(build_1d_regressor, seed, max_target, self.sigma) for seed in seeds]
        training_data = [train.x[:row_count], train.y[:row_count]]
        histories = context.fit_systems(systems, training_data, seeds, self.schedule, self.method)
        if test is None:
            grid = np.linspace(-max_target, max_target, point_count)
            true_density = torch.from_numpy(compute_density_a(grid, grid))
            true_probabilities = (true_density / true_density.sum(1, keepdim=True)).float()
            true_entropy = torch.special.entr(true_probabilities).sum(1).mean() + math.log(grid[1] - grid[0])
        metrics_per_seed = []
        for seed, system, history in zip(seeds, systems, histories, strict=True):
            metrics: RunMetrics = {"diverged": history.diverged}
            if test is None:
                cross_entropy = -(true_probabilities * system.log_density(grid[:, None], point_count)).sum(1).mean()
                metrics["KL"] = cross_entropy - true_entropy
            else:
                metrics["NLL"] = -system.log_likelihood(*test, point_count).mean()
            if seed == FIRST_FINAL_SEED:
                metrics["density"] = system.density(np.linspace(train.x.min(), train.x.max(), 192)[:, None], 144)
            metrics_per_seed.append(metrics)
        return metrics_per_seed


def _create_1d_jobs(sigmas: Sequence[float]) -> JobGrid:
    jobs: dict[str, Any] = {}
    for dataset_name, sigma in product("AB", sigmas):
        job = Regression1DJob(dataset_name, sigma, _SCHEDULE)
        methods = ALL_ENERGY_METHODS if sigma == 0.1 else PUBLISHED_ENERGY_METHODS
        jobs |= build_job_grid({f"set {dataset_name}, sigma {sigma}": job}, methods)
    return jobs


def _create_density_plots(measurements: Measurements) -> list[Plot]:
    panels = {}
    for setting, densities in measurements.compute_mean_arrays("density", [BASELINE_METHOD, "beta 1e-12"]).items():
        if measurements.jobs[setting][BASELINE_METHOD].sigma == 0.1:
            for method, density in densities.items():
                intensity = np.sqrt(density / density.max(1, keepdims=True))
                panels[f"{setting}, {method}"] = {"": 1 - intensity.T[None, None, ::-1]}
    return [Plot("densities", "p(y | x) of the first seed, with x horizontal and y vertical", "images", panels)]


_PUBLISHED_KL = {
    "set A, sigma 0.05": (0.0445, 0.0398, 0.0409, 0.0410),
    "set A, sigma 0.1": (0.0420, 0.0345, 0.0380, 0.0332),
    "set A, sigma 0.2": (0.0374, 0.0357, 0.0343, 0.0377),
}
_PUBLISHED_NLL = {
    "set B, sigma 0.05": (2.7776, 2.6187, 2.5846, 2.7483),
    "set B, sigma 0.1": (2.5650, 2.4414, 2.3685, 2.5420),
    "set B, sigma 0.2": (1.9876, 1.8072, 1.8880, 1.9303),
}
_ASSUMPTIONS_NOTE = (
    "The datasets are resampled from their definitions. The thesis does not state the initialization: Glorot's was "
    "best for the baseline on other seeds. Nor does it state whether it averages all runs or the best ones, and this "
    "run averages all."
)
REGRESSION_EXPERIMENT = Experiment(
    "ebm-regression",
    "Feature spread improves energy-based regression",
    "Table 3.14",
    Design(_create_1d_jobs([0.05, 0.1, 0.2]), _ASSUMPTIONS_NOTE, seed_count=20),
    [
        *create_table_claims("Table 3.14", "KL", PUBLISHED_ENERGY_METHODS, _PUBLISHED_KL),
        *create_table_claims("Table 3.14", "NLL", PUBLISHED_ENERGY_METHODS, _PUBLISHED_NLL),
    ],
    [
        Baseline(setting, metric, values[0])
        for metric, values_by_setting in {"KL": _PUBLISHED_KL, "NLL": _PUBLISHED_NLL}.items()
        for setting, values in values_by_setting.items()
    ],
    cpu_design=Design(
        _create_1d_jobs([0.1]),
        f"Only one of the three noise levels runs, with 3 seeds instead of 20. {_ASSUMPTIONS_NOTE}",
    ),
    smoke_settings=["set A, sigma 0.1", "set B, sigma 0.1"],
    create_plots=_create_density_plots,
)


def _build_age_regressor(encoder: nn.Sequential) -> EnergyRegressor:
    return EnergyRegressor(encoder, encoder[1].num_features, (0, 80), width=128)  # type: ignore[arg-type]


@dataclass(frozen=True)
class ImageRegressionJob(TrainingJob):
    """A job that predicts a scalar from an image. `network` wraps the pretrained `backbone`, and all layers train."""

    backbone: PretrainedBackbone

    def run_seed(self, context: ExperimentContext, seed: int) -> RunMetrics:
        splits = context.get_splits(self.dataset)
        system: Any = context.build_model(self.network, seed, self.backbone.build_network(context))
        (history,) = context.fit_systems([system], splits.train, [seed], self.schedule, self.method)
        return {"NLL": -system.log_likelihood(*splits.test).mean(), "diverged": history.diverged}


_RESNET_18 = PretrainedBackbone("resnet18.tv_in1k", image_size=64, is_pooled=True)
_AGE_JOB = ImageRegressionJob(DatasetSpec("utkface", 11_808), Factory(_build_age_regressor), _SCHEDULE, _RESNET_18)
_PUBLISHED_AGE_NLL = (4.12, 4.04, 4.03, 3.99)
AGE_EXPERIMENT = Experiment(
    "ebm-age",
    "Feature spread improves energy-based regression from images",
    "Table 3.15",
    Design(
        build_job_grid({"age": _AGE_JOB}, ALL_ENERGY_METHODS),
        "The thesis refers to Gustafsson et al. for the protocol. As there, training starts from a pretrained "
        "ResNet-18. The images have 64 x 64 pixels, the ages range from 21 to 60, and the schedule is that of the 1-D "
        "regressions.",
        seed_count=20,
    ),
    create_table_claims("Table 3.15", "NLL", PUBLISHED_ENERGY_METHODS, {"age": _PUBLISHED_AGE_NLL}),
    [Baseline("age", "NLL", _PUBLISHED_AGE_NLL[0])],
    requirements="UTKFace and a GPU",
)
