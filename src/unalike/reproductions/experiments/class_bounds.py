"""Declare the experiment on class-wise generalization bounds of Figures 3.11 and 3.12 of the thesis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from unalike.arrays import Array
from unalike.data.splits import corrupt_labels
from unalike.generalization import balanced_masks, class_bounds
from unalike.models.networks import build_mlp
from unalike.reproductions.baselines import Baseline
from unalike.reproductions.classification import ERROR_METRIC
from unalike.reproductions.datasets import DatasetSpec
from unalike.reproductions.experiment import Claim, Design, Experiment, Measurements, Plot
from unalike.reproductions.jobs import ExperimentContext, Job, RunMetrics
from unalike.reproductions.pretrained import PretrainedBackbone, compute_frozen_features
from unalike.systems import Classifier, Schedule

#: The array name of each column that `class_bounds` returns.
_ARRAY_NAMES = {"gap": "gap", "delta_l_cmi": "delta-L bound", "f_cmi": "f-CMI bound", "null": "null"}
_PLOTTED_CLASS_INDICES = {"cat": 3, "truck": 9}
_LABEL_NOISE_BY_SETTING = {"CIFAR-10": 0.0, "noisy CIFAR-10": 0.05}
_CORRELATION_METRIC = "correlation with the gap"
_MEAN_METRIC = "mean over classes and sizes"
_GAP_CHANGE_METRIC = "change in the gap with n"


@dataclass(frozen=True)
class SupersampleJob(Job):
    """A job that draws `pair_count` pairs of rows, and trains `model_count` models on one row of each pair.

    If `is_frozen`, each model is an MLP on the frozen features of `backbone`. Otherwise all layers are fine-tuned.
    """

    dataset: DatasetSpec
    backbone: PretrainedBackbone
    is_frozen: bool
    schedule: Schedule
    model_count: int
    pair_count: int = 0
    label_noise: float = 0.0

    def _train_and_predict(
        self, context: ExperimentContext, x: Array, y: Array, train_indices: Array, seeds: list[int]
    ) -> list[Array]:
        """Train one model per seed on its row of `train_indices`, and return each model's predictions for all `x`."""
        class_count = context.get_splits(self.dataset).class_count
        if self.is_frozen:
            heads = [
                Classifier(context.build_model(build_mlp, seed, x.shape[1:], class_count, 0.0, [64])) for seed in seeds
            ]
            context.fit_systems(heads, [x, y], seeds, self.schedule, rows=train_indices)
            return [head.predict(x).numpy() for head in heads]
        predictions = []
        for seed, row_indices in zip(seeds, train_indices, strict=True):
            network = self.backbone.build_network(context)
            system = Classifier(
                network.append(context.build_model(nn.Linear, seed, network[1].num_features, class_count))
            )
            context.fit_systems([system], [x, y], [seed], self.schedule, rows=[row_indices])
            predictions.append(system.predict(x).numpy())
        return predictions

    def run_seed(self, context: ExperimentContext, seed: int) -> RunMetrics:
        if self.is_frozen:
            (x, y), _ = compute_frozen_features(self.backbone, self.dataset, context)
        else:
            x, y = context.get_splits(self.dataset).train
        pair_count, model_count = min(self.pair_count, len(y) // 2), context.clamp_count(self.model_count, 4)
        rng = np.random.default_rng([seed, self.pair_count])
        supersample_indices = rng.permutation(len(y))[: 2 * pair_count]
        masks = balanced_masks(model_count, pair_count, rng)
        labels = corrupt_labels(y[supersample_indices], self.label_noise, seed)
        model_seeds = rng.integers(2**31, size=model_count).tolist()
        train_indices, test_indices = 2 * np.arange(pair_count) + masks, 2 * np.arange(pair_count) + 1 - masks
        predictions = self._train_and_predict(context, x[supersample_indices], labels, train_indices, model_seeds)
        bounds = class_bounds(
            np.reshape(predictions, (model_count, pair_count, 2)), labels.reshape(pair_count, 2), masks
        )
        error = 100 * np.mean(np.take_along_axis(np.array(predictions) != y[supersample_indices], test_indices, 1))
        return {ERROR_METRIC: error} | {name: bounds[column].to_numpy() for column, name in _ARRAY_NAMES.items()}


def _create_jobs(job: SupersampleJob, pair_counts: Sequence[int]) -> dict[str, dict[str, Job]]:
    return {
        setting: {f"n = {count}": replace(job, label_noise=label_noise, pair_count=count) for count in pair_counts}
        for setting, label_noise in _LABEL_NOISE_BY_SETTING.items()
    }


def _stack_class_arrays(measurements: Measurements, setting: str, array_name: str) -> Array:
    """Return the per-class array `array_name` of `setting` with shape (seeds, pair counts, classes)."""
    return np.stack([arrays[array_name] for arrays in measurements.arrays[setting].values()], 1)


def _derive_bound_scores(measurements: Measurements) -> None:
    for setting in measurements.arrays:
        gaps = _stack_class_arrays(measurements, setting, "gap")
        method_scores = measurements.scores.setdefault(setting, {})
        for bound_name in list(_ARRAY_NAMES.values())[1:]:
            bounds = _stack_class_arrays(measurements, setting, bound_name)
            with np.errstate(invalid="ignore", divide="ignore"):
                correlations = [
                    np.corrcoef(seed_bounds.ravel(), seed_gaps.ravel())[0, 1]
                    for seed_bounds, seed_gaps in zip(bounds, gaps, strict=True)
                ]
            method_scores[bound_name] = {_CORRELATION_METRIC: correlations, _MEAN_METRIC: bounds.mean((1, 2)).tolist()}
        for class_name, class_index in _PLOTTED_CLASS_INDICES.items():
            gap_changes = (gaps[:, -1] - gaps[:, 0]).take(class_index, 1, mode="clip")
            method_scores[class_name] = {_GAP_CHANGE_METRIC: gap_changes.tolist()}


def _create_plots(measurements: Measurements) -> list[Plot]:
    line_panels, scatter_panels = {}, {}
    for setting, arrays_by_method in measurements.arrays.items():
        pair_counts = [job.pair_count for job in measurements.jobs[setting].values()]
        means = {name: _stack_class_arrays(measurements, setting, name).mean(0) for name in _ARRAY_NAMES.values()}
        scatter_panels[setting] = {
            method: (means["gap"][i], means["delta-L bound"][i]) for i, method in enumerate(arrays_by_method)
        }
        for class_name, class_index in _PLOTTED_CLASS_INDICES.items():
            line_panels[f"{setting}, {class_name}"] = {
                name: (pair_counts, mean.take(class_index, 1, mode="clip")) for name, mean in means.items()
            }
    line_title = "Figure 3.11: the gaps and bounds of two classes"
    return [
        Plot("classes", line_title, "lines", line_panels, "training rows", use_log_x=True),
        Plot("scatter", "Figure 3.12: each class at each size", "scatter", scatter_panels, "gap", "delta-L bound"),
    ]


def _create_claims(setting: str, *, is_noisy: bool) -> list[Claim]:
    return [
        Claim("Figure 3.11", setting, _MEAN_METRIC, "delta-L bound", "f-CMI bound", -1),
        Claim("Figure 3.11", setting, _GAP_CHANGE_METRIC, "truck", 0.0, 1 if is_noisy else -1),
        Claim("" if is_noisy else "Figure 3.11", setting, _GAP_CHANGE_METRIC, "cat", 0.0, 0 if is_noisy else -1),
        Claim("Figure 3.12", setting, _CORRELATION_METRIC, "delta-L bound", 0.0, 1),
        Claim("", setting, _CORRELATION_METRIC, "delta-L bound", "null"),
    ]


_FROZEN_FEATURE_JOB = SupersampleJob(
    DatasetSpec("cifar10", 4_000, test_count=1),
    PretrainedBackbone("resnet50.a1_in1k", image_size=128, is_pooled=True),
    is_frozen=True,
    schedule=Schedule(epochs=10, batch_size=64),
    model_count=30,
)
_FINE_TUNING_JOB = SupersampleJob(
    DatasetSpec("cifar10", 50_000),
    PretrainedBackbone("resnet50.a1_in1k", image_size=224, is_pooled=True),
    is_frozen=False,
    schedule=Schedule(epochs=40, batch_size=64, learning_rate=0.01, weight_decay=0.0, optimizer="sgd", drops=()),
    model_count=40,
)
_SEED_NOTE = "Each seed draws one supersample of pairs."
CLASS_BOUNDS_EXPERIMENT = Experiment(
    "class-bounds",
    "The class-wise bounds follow the classes' gaps",
    "Figures 3.11 and 3.12",
    Design(
        _create_jobs(_FINE_TUNING_JOB, pair_counts=(1000, 5000, 20_000)),
        "As in the thesis, a pretrained ResNet-50 is fine-tuned, and the noisy setting has 5% wrong labels. The 40 "
        f"epochs of SGD are not from the thesis. {_SEED_NOTE}",
    ),
    _create_claims("CIFAR-10", is_noisy=False) + _create_claims("noisy CIFAR-10", is_noisy=True),
    [Baseline(setting, ERROR_METRIC, 30, is_published=False, method="n = 1000") for setting in _LABEL_NOISE_BY_SETTING],
    cpu_design=Design(
        _create_jobs(_FROZEN_FEATURE_JOB, pair_counts=(250, 1000, 2000)),
        "An MLP trains on frozen ResNet-50 features at 128 pixels, with 30 models per supersample and up to 2,000 "
        f"training rows. {_SEED_NOTE}",
    ),
    create_plots=_create_plots,
    derive_scores=_derive_bound_scores,
)
