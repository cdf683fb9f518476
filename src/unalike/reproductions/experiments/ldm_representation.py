"""Declare the experiment of section 6.2 of the LDM paper, which learns a representation and then classifies it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unalike.errors import DivergenceError
from unalike.functional import ldm_probe, rf_statistic
from unalike.jobs.tuning import FIRST_FINAL_SEED
from unalike.models.networks import build_mlp
from unalike.penalties import LDMCritics
from unalike.reproductions.baselines import Baseline
from unalike.reproductions.datasets import DatasetSpec
from unalike.reproductions.experiment import Claim, Design, Experiment, Measurements, Plot
from unalike.reproductions.figures import compute_tsne_points
from unalike.reproductions.jobs import ExperimentContext, Job, RunMetrics, TrainingJob
from unalike.reproductions.methods import (
    ATTACH_METHOD,
    ATTACHED_LOGDET,
    BASELINE_METHOD,
    Factory,
    Method,
    create_adam_schedule,
)
from unalike.seeding import use_seed
from unalike.systems import (
    BetaVAE,
    Classifier,
    InfoGAN,
    Jitter,
    Schedule,
    SupervisedContrastive,
    classify_codes,
    conv_autoencoder,
    dense_autoencoder,
)
from unalike.systems.autoencoders import Encoding

_CODE_SIZE = 100
_FEATURE_NOISE = 0.1
_MAX_EVALUATION_ROW_COUNT = 1024
_LAMBDAS = (0.0, 0.5, 1.0, 1.5, 2.0)
_COMPARED_LEARNERS = ("beta-VAE", "InfoGAN", "SCL")
_TC_METHOD = "TC alone"
#: The name suffix of the methods whose squared error is summed over the pixels, as that of beta-VAE is.
_SUMMED_ERROR_SUFFIX = ", summed error"
#: The name suffix of the settings whose critics end in a softplus, as in the paper.
_PRINTED_CRITICS_SUFFIX = ", printed critics"
_LDM_METRIC, _TC_METRIC, _CONDITIONAL_TC_METRIC = "critics' LDM", "critics' TC", "critics' conditional TC"
_PROBE_METRIC, _RF_METRIC = "probes' LDM", "RF x 100"
#: The arguments of `classify_codes` for each type of noise.
_NOISE_OPTIONS: dict[str, dict[str, Any]] = {
    "feature noise": {"feature_noise": _FEATURE_NOISE},
    "label noise": {"label_noise": 0.2},
}
_ACCURACY_METRICS = {noise_type: f"accuracy under {noise_type}, %" for noise_type in _NOISE_OPTIONS}
_GAP_METRICS = {noise_type: f"gap under {noise_type}, points" for noise_type in _NOISE_OPTIONS}
_SECOND_STAGE_METRICS = [
    names[noise_type] for noise_type in _NOISE_OPTIONS for names in (_ACCURACY_METRICS, _GAP_METRICS)
]


def _build_learner(input_shape: Sequence[int], learner_name: str, filters: Sequence[int]) -> Encoding:
    """Build the paper's autoencoder, which is dense for grayscale images, or one of `_COMPARED_LEARNERS`.

    The compared learners have the autoencoder's encoder and decoder, but their codes are always vectors.
    """
    if input_shape[0] == 1:
        autoencoder = dense_autoencoder(input_shape, _CODE_SIZE, (512, 256), bottleneck="relu", output="tanh")
        encoder, decoder = autoencoder.encoder, autoencoder.decoder
    else:
        decoder_filters = (filters[0] // 2, filters[0] // 4)
        autoencoder = conv_autoencoder(input_shape, filters, decoder_filters, output="tanh", flat=False)
        map_shape = (filters[-1], input_shape[1] // 4, input_shape[2] // 4)
        flattened_width = math.prod(map_shape)
        encoder = nn.Sequential(autoencoder.encoder, nn.Flatten(), nn.Linear(flattened_width, _CODE_SIZE), nn.ReLU())
        decoder = nn.Sequential(
            nn.Linear(_CODE_SIZE, flattened_width), nn.ReLU(), nn.Unflatten(1, map_shape), autoencoder.decoder
        )
    if generative_class := {"beta-VAE": BetaVAE, "InfoGAN": InfoGAN}.get(learner_name):
        return generative_class(encoder, _CODE_SIZE, decoder, _CODE_SIZE)
    if learner_name == "SCL":
        return SupervisedContrastive(encoder, _CODE_SIZE, Jitter(0, (0.7, 1.0), flip=input_shape[0] > 1))
    return autoencoder


def _build_classifier(
    code_shape: Sequence[int], class_count: int, hidden_widths: Sequence[int], filters: Sequence[int]
) -> Classifier:
    """Build an MLP with `hidden_widths` for vector codes, or a CNN with `filters` for feature maps."""
    if len(code_shape) == 1:
        return Classifier(build_mlp(code_shape, class_count, hidden_widths=hidden_widths))
    layers: list[nn.Module] = []
    for in_channels, out_channels in pairwise([code_shape[0], *filters]):
        layers += [nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.ReLU()]
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(filters[-1] * code_shape[1] * code_shape[2], class_count))
    return Classifier(network.to(memory_format=torch.channels_last))


def _select_center_vectors(codes: Tensor) -> Tensor:
    """Return the central position of each feature map in `codes`. Vector codes are returned unchanged."""
    return codes[..., codes.shape[2] // 2, codes.shape[3] // 2] if codes.ndim == 4 else codes


@dataclass(frozen=True)
class TwoStageJob(TrainingJob):
    """A job that learns codes of images with pixel values in [-1, 1], and then trains classifiers on the codes.

    Args:
        classifier: Creates the second-stage classifier from the code shape and the class count.
        classifier_schedule: The training schedule of the second stage.
        max_critic_rows: The maximum number of feature map positions that the critics receive per batch.
        learner_name: "autoencoder" or one of `_COMPARED_LEARNERS`.
        plot_codes: Whether to return a t-SNE embedding of the codes of noisy test images.
    """

    classifier: Factory
    classifier_schedule: Schedule
    max_critic_rows: int
    learner_name: str = "autoencoder"
    plot_codes: bool = False

    expected_metrics = _SECOND_STAGE_METRICS

    def run_seed(self, context: ExperimentContext, seed: int) -> RunMetrics:
        splits = context.get_splits(self.dataset)
        train, test = ((torch.from_numpy(x) / 127.5 - 1, torch.from_numpy(y)) for x, y in (splits.train, splits.test))
        system = context.build_model(self.network, seed, splits.row_shape, self.learner_name)
        critics = self.method.penalty(seed=seed) if self.method.penalty and self.method.weight is not None else None
        test_images, test_labels = (tensor[:_MAX_EVALUATION_ROW_COUNT] for tensor in test)

        def evaluate_critics(system: Encoding) -> dict[str, float]:
            if critics is None:
                return {}
            with torch.no_grad():
                code_vectors = _select_center_vectors(system.encode(test_images))
                critics(code_vectors.to(context.device), test_labels.to(context.device))
            marginal_tc, conditional_tc = map(float, critics.terms.values())
            ldm_estimate = marginal_tc - conditional_tc
            return {_LDM_METRIC: ldm_estimate, _TC_METRIC: marginal_tc, _CONDITIONAL_TC_METRIC: conditional_tc}

        options: dict[str, Any] = {"penalty": critics, "max_rows": self.max_critic_rows} if critics else {}
        options["track"] = evaluate_critics
        (history,) = context.fit_systems([system], train, [seed], self.schedule, self.method, **options)
        metrics: RunMetrics = {"diverged": history.diverged}
        if history.diverged:
            return metrics
        for name, values in history.tracked.items():
            metrics |= {name: values[-1], f"{name} by epoch": values}
        with use_seed(seed):
            noisy_codes = system.encode(test_images + _FEATURE_NOISE * torch.randn_like(test_images))
        metrics[_RF_METRIC] = 100 * rf_statistic(noisy_codes.flatten(1), test_labels)
        metrics[_PROBE_METRIC] = ldm_probe(_select_center_vectors(noisy_codes), test_labels)
        if self.plot_codes and seed == FIRST_FINAL_SEED:
            metrics["tsne"] = compute_tsne_points(noisy_codes, splits.test.y)
        schedule = replace(self.classifier_schedule, epochs=context.clamp_count(self.classifier_schedule.epochs, 1))
        for noise_type, noise_options in _NOISE_OPTIONS.items():
            classifier = context.build_model(self.classifier, seed, noisy_codes.shape[1:], splits.class_count)
            with suppress(DivergenceError):
                accuracies = classify_codes(
                    system, classifier, train, test, seed=seed, schedule=schedule, bf16=context.bf16, **noise_options
                )
                metrics[_ACCURACY_METRICS[noise_type]] = 100 * accuracies["test"]
                metrics[_GAP_METRICS[noise_type]] = 100 * (accuracies["train"] - accuracies["test"])
        return metrics


def _format_lambda_method(weight: float, suffix: str = "") -> str:
    return f"lambda {weight:g}{suffix}" if weight else BASELINE_METHOD


def _create_critic_jobs(job: TwoStageJob, weights: Sequence[float], *, as_printed: bool) -> dict[str, Job]:
    """Return the jobs that train with critics, at each of `weights` and for both reductions of the squared error."""
    ldm_critics = Factory(LDMCritics, 10, as_printed=as_printed)
    tc_critics = Factory(LDMCritics, 10, conditional_weight=0.0, as_printed=as_printed)
    jobs: dict[str, Job] = {BASELINE_METHOD: replace(job, method=Method(ldm_critics, 0.0))}
    # Under Adam, summing the error over an image's values is equivalent to dividing the weight by their number.
    for suffix, divisor in (("", 1), (_SUMMED_ERROR_SUFFIX, job.dataset.values_per_row)):
        for weight in weights:
            method, plot_codes = Method(ldm_critics, weight / divisor), job.plot_codes and weight == weights[-1]
            jobs[_format_lambda_method(weight, suffix)] = replace(job, method=method, plot_codes=plot_codes)
        jobs[_TC_METHOD + suffix] = replace(job, method=Method(tc_critics, 1 / divisor), plot_codes=False)
    return jobs


def _create_settings(dataset_label: str, job: TwoStageJob, weights: Sequence[float]) -> dict[str, dict[str, Job]]:
    """Return one setting for each type of critic, because their estimates are on different scales."""
    comparison_jobs = {name: replace(job, learner_name=name) for name in _COMPARED_LEARNERS}
    comparison_jobs[ATTACH_METHOD] = replace(job, method=ATTACHED_LOGDET, plot_codes=False)
    printed_critic_jobs = _create_critic_jobs(replace(job, plot_codes=False), weights, as_printed=True)
    return {
        dataset_label: _create_critic_jobs(job, weights, as_printed=False) | comparison_jobs,
        dataset_label + _PRINTED_CRITICS_SUFFIX: printed_critic_jobs,
    }


def _create_paper_job(dataset_name: str, train_count: int) -> TwoStageJob:
    """Return a job whose epoch counts approximate the paper's 5,000 first-stage and 10,000 second-stage steps."""
    learner_schedule, classifier_schedule = (
        create_adam_schedule(epochs=round(step_count * 128 / train_count), batch_size=128, learning_rate=1e-3)
        for step_count in (5_000, 10_000)
    )
    return TwoStageJob(
        DatasetSpec(dataset_name, train_count),
        network=Factory(_build_learner, filters=(128, 512)),
        schedule=learner_schedule,
        classifier=Factory(
            _build_classifier, hidden_widths=(512, 512, 512, 256, 256, 128), filters=(2048, 512, 256, 128, 64)
        ),
        classifier_schedule=classifier_schedule,
        max_critic_rows=8192,
        plot_codes=dataset_name == "mnist",
    )


def _create_cpu_jobs() -> dict[str, dict[str, Job]]:
    """Return jobs with few rows and many epochs, so that the classifier still memorizes wrong labels."""
    job = replace(
        _create_paper_job("mnist", 12_000),
        schedule=create_adam_schedule(epochs=16, batch_size=128, learning_rate=1e-3),
        classifier=Factory(_build_classifier, hidden_widths=(256, 256, 128), filters=()),
        classifier_schedule=create_adam_schedule(epochs=60, batch_size=128, learning_rate=1e-3),
    )
    jobs = _create_settings("MNIST", job, weights=(1.0, 2.0))
    del jobs["MNIST"][_TC_METHOD + _SUMMED_ERROR_SUFFIX]
    printed_setting = "MNIST" + _PRINTED_CRITICS_SUFFIX
    kept_methods = (BASELINE_METHOD, _format_lambda_method(1), _format_lambda_method(1, _SUMMED_ERROR_SUFFIX))
    return jobs | {printed_setting: {method: jobs[printed_setting][method] for method in kept_methods}}


def _create_claims(setting: str, suffix: str) -> list[Claim]:
    ldm_methods = [_format_lambda_method(weight, suffix) for weight in _LAMBDAS[1:]]
    lambda_1_method, lambda_2_method = _format_lambda_method(1, suffix), _format_lambda_method(2, suffix)
    learners = () if setting.endswith(_PRINTED_CRITICS_SUFFIX) else _COMPARED_LEARNERS
    claims = [
        *(Claim("Figure 3", setting, _LDM_METRIC, method, direction=-1) for method in ldm_methods),
        Claim("Figure 3", setting, _LDM_METRIC, lambda_2_method, lambda_1_method, direction=-1),
        Claim("Figure 4", setting, _CONDITIONAL_TC_METRIC, _TC_METHOD + suffix, direction=-1),
        Claim("Figure 4", setting, _LDM_METRIC, lambda_1_method, _TC_METHOD + suffix, direction=-1),
        Claim("", setting, _PROBE_METRIC, lambda_1_method),
        *(
            Claim("Table 1", setting, _RF_METRIC, lambda_2_method, learner, direction=1 if learner == "SCL" else -1)
            for learner in learners
        ),
    ]
    for noise_type, accuracy_metric in _ACCURACY_METRICS.items():
        claims += [Claim("Figure 7", setting, accuracy_metric, method, direction=1) for method in ldm_methods]
        claims += [
            Claim("Table 2", setting, accuracy_metric, lambda_1_method, learner, direction=1) for learner in learners
        ]
        claims += [
            Claim("Figure 7", setting, _GAP_METRICS[noise_type], method, direction=-1, guard_metric=accuracy_metric)
            for method in ldm_methods
        ]
    return claims


#: The minimum accuracies of a valid baseline. The available copy of the paper lacks the published ones.
_MIN_ACCURACIES = {
    "MNIST": {"feature noise": 95, "label noise": 75},
    "CIFAR-10": {"feature noise": 55, "label noise": 40},
}
_MIN_ACCURACIES |= {setting + _PRINTED_CRITICS_SUFFIX: thresholds for setting, thresholds in _MIN_ACCURACIES.items()}


def _create_plots(measurements: Measurements) -> list[Plot]:
    curves = {
        metric: measurements.compute_mean_curves(f"{metric} by epoch")
        for metric in (_LDM_METRIC, _TC_METRIC, _CONDITIONAL_TC_METRIC)
    }
    tc_panels = {
        setting: {metric: curves[metric][setting][_TC_METHOD] for metric in curves}
        for setting, curves_by_method in curves[_LDM_METRIC].items()
        if _TC_METHOD in curves_by_method
    }
    points_by_method = measurements.compute_mean_arrays("tsne").get("MNIST", {})
    tsne_panels = {method: {"": points} for method, points in points_by_method.items()}
    accuracy_panels = {}
    for setting, method_scores in measurements.scores.items():
        weights = [weight for weight in _LAMBDAS if _format_lambda_method(weight) in method_scores]
        for noise_type in _NOISE_OPTIONS:
            test_accuracies, gaps = (
                np.mean([method_scores[_format_lambda_method(weight)][metric] for weight in weights], 1)
                for metric in (_ACCURACY_METRICS[noise_type], _GAP_METRICS[noise_type])
            )
            accuracy_panels[f"{setting}, {noise_type}"] = {
                "test": (weights, test_accuracies),
                "training": (weights, test_accuracies + gaps),
            }
    return [
        Plot("ldm", "Figure 3: the critics' LDM on held-out images", "lines", curves[_LDM_METRIC], "epoch"),
        Plot("total-correlation", "Figure 4: penalizing only the total correlation", "lines", tc_panels, "epoch"),
        Plot("codes", "Figure 5: t-SNE of the codes of noisy digits", "class_scatter", tsne_panels),
        Plot("accuracy", "Figure 7: the second stage", "lines", accuracy_panels, "lambda", "accuracy, %"),
    ]


_ASSUMPTIONS_NOTE = (
    "The available copy of the paper lacks its numbers, so only directions are tested. The critics end in a linear "
    "layer, and in a separate setting in the printed softplus. The second critic receives the label. The first stage "
    "trains on clean labels, which favors LDM and SCL under label noise. RF is computed before t-SNE. beta-VAE, "
    "InfoGAN and SCL have the autoencoder's layers and standard hyperparameters, and none is tuned. Each lambda runs "
    "with the squared error both averaged and summed over the pixels."
)
REPRESENTATION_EXPERIMENT = Experiment(
    "ldm-representation",
    "Lowering LDM gives a better representation",
    "The LDM paper's Tables 1 and 2, and Figures 3-5 and 7",
    Design(
        _create_settings("MNIST", _create_paper_job("mnist", 60_000), _LAMBDAS[1:])
        | _create_settings("CIFAR-10", _create_paper_job("cifar10", 50_000), _LAMBDAS[1:]),
        f"The paper does not state the batch size, which is 128 here. {_ASSUMPTIONS_NOTE}",
        seed_count=5,
    ),
    [
        claim
        for setting in _MIN_ACCURACIES
        for suffix in ("", _SUMMED_ERROR_SUFFIX)
        for claim in _create_claims(setting, suffix)
    ],
    [
        Baseline(
            setting, _ACCURACY_METRICS[noise_type], threshold, is_published=False, is_error=False, random_guess_score=10
        )
        for setting, thresholds in _MIN_ACCURACIES.items()
        for noise_type, threshold in thresholds.items()
    ],
    cpu_design=Design(
        _create_cpu_jobs(),
        "Only MNIST runs, with two of the four lambdas. On 12,000 rows, the first stage trains for 1,500 steps, and a "
        f"classifier with three hidden layers for 5,600. {_ASSUMPTIONS_NOTE}",
    ),
    create_plots=_create_plots,
)
