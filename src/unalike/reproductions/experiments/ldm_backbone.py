"""Declare the experiment of section 6.3 of the LDM paper, which regularizes a classifier on a pretrained backbone."""

from dataclasses import dataclass

from torch import nn

from unalike.jobs.tuning import TUNING_SEED
from unalike.models.networks import AveragePool
from unalike.penalties import LDMCritics
from unalike.penalties.weights import WeightPenalty
from unalike.reproductions.baselines import Baseline
from unalike.reproductions.classification import ACCURACY_METRIC, GAP_METRIC
from unalike.reproductions.datasets import DatasetSpec
from unalike.reproductions.experiment import Claim, Design, Experiment
from unalike.reproductions.jobs import ExperimentContext, RunMetrics, TrainingJob, build_job_grid
from unalike.reproductions.methods import (
    ATTACH_METHOD,
    ATTACHED_LOGDET,
    BASELINE_METHOD,
    NO_PENALTY,
    Factory,
    Method,
    create_adam_schedule,
)
from unalike.reproductions.pretrained import PretrainedBackbone, compute_frozen_features
from unalike.systems import Classifier

_TEST_NOISE = 0.01


def _create_norm_penalty(power: int) -> WeightPenalty:
    return WeightPenalty(lambda weight: weight.abs().pow(power).sum())


def _build_head(channel_count: int, class_count: int, filter_count: int) -> Classifier:
    layers = [nn.Conv2d(channel_count, filter_count, 1), nn.ReLU(), AveragePool(), nn.Linear(filter_count, class_count)]
    return Classifier(nn.Sequential(*layers), layer="1")


@dataclass(frozen=True)
class FrozenBackboneJob(TrainingJob):
    """A job that trains a head on the frozen feature maps of `backbone`. Tuning holds out 20% of the training rows."""

    backbone: PretrainedBackbone

    def run_seed(self, context: ExperimentContext, seed: int) -> RunMetrics:
        (x, y), test = compute_frozen_features(self.backbone, self.dataset, context)
        validation_count = len(y) // 5 if seed == TUNING_SEED else 0
        system = context.build_model(self.network, seed, x.shape[1], context.get_splits(self.dataset).class_count)
        training_data = [x[validation_count:], y[validation_count:]]
        (history,) = context.fit_systems([system], training_data, [seed], self.schedule, self.method)
        if validation_count:
            return {"validation": system.accuracy(x[:validation_count], y[:validation_count])}
        test_accuracy = 100 * system.accuracy(*test)
        gap = 100 * system.accuracy(x, y) - test_accuracy
        return {ACCURACY_METRIC: test_accuracy, GAP_METRIC: gap, "diverged": history.diverged}


def _create_job(model_name: str) -> FrozenBackboneJob:
    return FrozenBackboneJob(
        DatasetSpec("mini-imagenet", 50_000),
        Factory(_build_head, filter_count=1024),
        create_adam_schedule(epochs=25, batch_size=128, learning_rate=1e-3),
        PretrainedBackbone(model_name, image_size=84, test_noise=_TEST_NOISE),
    )


_METHODS = {
    BASELINE_METHOD: [NO_PENALTY],
    "LDM": [Method(Factory(LDMCritics, 100), 0.1)],
    "TC": [Method(Factory(LDMCritics, 100, conditional_weight=0.0), 0.1)],
    **{
        f"L{power}": [Method(Factory(_create_norm_penalty, power), weight) for weight in (1e-5, 1e-4, 1e-3)]
        for power in (1, 2)
    },
    ATTACH_METHOD: [ATTACHED_LOGDET],
}
_MODEL_NAMES = {
    "ResNet-50": "resnet50.a1_in1k",
    "Inception": "inception_v3.tv_in1k",
    "MobileNet": "mobilenetv1_100.ra4_e3600_r224_in1k",
}
BACKBONE_EXPERIMENT = Experiment(
    "ldm-backbone",
    "LDM regularizes a classifier on a pretrained backbone",
    "The LDM paper's Table 3",
    Design(
        build_job_grid({setting: _create_job(name) for setting, name in _MODEL_NAMES.items()}, _METHODS),
        "At 84 pixels, Inception's last feature map has one position. The available copy of the paper lacks its "
        "numbers, so only directions are tested. The paper states neither the training length nor whether the "
        "backbone is frozen, as it is here. The added convolution is 1 x 1. L1 and L2 act on the weights, with a "
        "coefficient that is selected on the validation set.",
        seed_count=5,
    ),
    [
        Claim("Table 3", setting, metric, "LDM", baseline, direction, guard_metric=guard_metric)
        for setting in _MODEL_NAMES
        for metric, direction, guard_metric in ((ACCURACY_METRIC, 1, None), (GAP_METRIC, -1, ACCURACY_METRIC))
        for baseline in (BASELINE_METHOD, "TC", "L1", "L2")
    ],
    [
        Baseline(setting, ACCURACY_METRIC, 50, is_published=False, is_error=False, random_guess_score=1)
        for setting in _MODEL_NAMES
    ],
    requirements="mini-ImageNet and a GPU",
)
