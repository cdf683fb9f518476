"""Measure feature diversity over training epochs and over network depth, as in Publication I."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy import stats

from unalike.reproductions.baselines import Baseline
from unalike.reproductions.classification import ERROR_METRIC, ClassificationJob
from unalike.reproductions.datasets import DatasetSpec
from unalike.reproductions.experiment import Claim, Design, Experiment, Measurements, Plot
from unalike.reproductions.experiments import wld
from unalike.reproductions.experiments.bound import SGD_SCHEDULE
from unalike.reproductions.jobs import Job
from unalike.reproductions.methods import BASELINE_METHOD, Factory
from unalike.reproductions.networks import build_glorot_mlp, build_timm_resnet
from unalike.systems import Schedule

#: The name of the trend metric of each tracked metric.
_TREND_METRICS = {"diversity": "diversity's trend", "effective rank": "effective rank's trend"}


def _compute_trend(values: Sequence[float] | np.ndarray) -> float:
    """Return Spearman's correlation between `values` and their indices."""
    return float(stats.spearmanr(np.arange(len(values)), values).statistic)


def _derive_epoch_trends(measurements: Measurements) -> None:
    for setting, arrays_by_method in measurements.arrays.items():
        for metric, trend_metric in _TREND_METRICS.items():
            curves = arrays_by_method[BASELINE_METHOD][f"{metric} by epoch"]
            measurements.scores[setting][BASELINE_METHOD][trend_metric] = list(map(_compute_trend, curves))


def _create_trend_claims(source: str, settings: Sequence[str]) -> list[Claim]:
    """Return the paper's claim that diversity increases, and an extra comparison for the effective rank."""
    claims = []
    for setting in settings:
        claims.append(Claim(source, setting, _TREND_METRICS["diversity"], BASELINE_METHOD, baseline=0.0, direction=1))
        claims.append(Claim("", setting, _TREND_METRICS["effective rank"], BASELINE_METHOD, baseline=0.0))
    return claims


def _create_training_plots(measurements: Measurements) -> list[Plot]:
    panels = {
        metric: {
            setting: curves_by_method[BASELINE_METHOD]
            for setting, curves_by_method in measurements.compute_mean_curves(f"{metric} by epoch").items()
        }
        for metric in _TREND_METRICS
    }
    return [Plot("training", "The last hidden layer during training", "lines", panels, "epoch")]


def _enable_diversity_tracking(jobs: Mapping[str, ClassificationJob]) -> dict[str, dict[str, Job]]:
    return {setting: {BASELINE_METHOD: replace(job, track_diversity=True)} for setting, job in jobs.items()}


_CIFAR_JOBS = {
    f"CIFAR-10, ResNet-{depth}": wld.create_cifar_job("cifar10", Factory(build_timm_resnet, name=f"resnet{depth}"))
    for depth in (18, 34, 50)
}
_IMAGENET_JOBS = {f"ImageNet, {label}": wld.create_imagenet_job(name) for label, name in wld.IMAGENET_MODELS.items()}
_TREND_NOTE = "A trend is Spearman's correlation with the"
TRAINING_EXPERIMENT = Experiment(
    "diversity-training",
    "Diversity grows during training",
    "Publication I's Figures 1 and 3 (a, b)",
    Design(
        _enable_diversity_tracking(_CIFAR_JOBS | _IMAGENET_JOBS),
        "The paper does not name the CIFAR models. Diversity is measured on 1,000 training images. "
        f"{_TREND_NOTE} epoch.",
    ),
    _create_trend_claims("Figure 1", list(_CIFAR_JOBS)) + _create_trend_claims("Figure 3", list(_IMAGENET_JOBS)),
    [
        *(Baseline(setting, ERROR_METRIC, 10, is_published=False) for setting in _CIFAR_JOBS),
        *(Baseline(f"ImageNet, {label}", ERROR_METRIC, errors[0]) for label, errors in wld.IMAGENET_ERRORS.items()),
    ],
    requirements=wld.IMAGENET_REQUIREMENTS,
    create_plots=_create_training_plots,
    derive_scores=_derive_epoch_trends,
)


_WIDTHS = {f"FCN-{width}": width for width in (256, 512, 1024)}
_DEPTHS = {f"depth {depth}": depth for depth in range(1, 13)}
_SHORT_SGD_SCHEDULE = Schedule(epochs=8, batch_size=256, learning_rate=0.05, weight_decay=0.0, optimizer="sgd")


def _create_depth_jobs(width: int, schedule: Schedule) -> dict[str, Job]:
    dataset = DatasetSpec("mnist", 50_000)
    networks = {name: Factory(build_glorot_mlp, hidden_widths=[width] * depth) for name, depth in _DEPTHS.items()}
    return {
        name: ClassificationJob(dataset, network, schedule, track_diversity=True) for name, network in networks.items()
    }


def _derive_depth_trends(measurements: Measurements) -> None:
    for setting, method_scores in measurements.scores.items():
        method_scores[BASELINE_METHOD] = {
            trend_metric: list(map(_compute_trend, measurements.stack_sweep_scores(setting, metric)))
            for metric, trend_metric in _TREND_METRICS.items()
        }


def _create_depth_plots(measurements: Measurements) -> list[Plot]:
    depths = list(_DEPTHS.values())
    panels = {
        metric: {
            setting: (depths, measurements.stack_sweep_scores(setting, metric).mean(0)) for setting in measurements.jobs
        }
        for metric in _TREND_METRICS
    }
    return [Plot("depth", "The last hidden layer after training", "lines", panels, "hidden layers")]


DEPTH_EXPERIMENT = Experiment(
    "diversity-depth",
    "Diversity grows with depth",
    "Publication I's Figure 3 (c)",
    Design(
        {setting: _create_depth_jobs(width, SGD_SCHEDULE) for setting, width in _WIDTHS.items()},
        f"The paper does not state the training protocol, so it follows that of Figure 3.2. {_TREND_NOTE} depth.",
        seed_count=5,
    ),
    _create_trend_claims("Figure 3", list(_WIDTHS)),
    # Every depth has a baseline, because a trend over depth is meaningless if the deep networks fail to train.
    [
        Baseline(setting, ERROR_METRIC, 5, is_published=False, method=method)
        for setting in _WIDTHS
        for method in _DEPTHS
    ],
    cpu_design=Design(
        {"FCN-256": _create_depth_jobs(256, _SHORT_SGD_SCHEDULE)},
        "Only the smallest of the three widths runs, for 8 epochs of SGD with momentum and cosine decay. "
        f"{_TREND_NOTE} depth.",
    ),
    create_plots=_create_depth_plots,
    derive_scores=_derive_depth_trends,
)
