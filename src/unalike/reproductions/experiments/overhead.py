"""Measure the training time overhead that sections 3.2.1 and 3.3.2 of the thesis and Publication IV report."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from unalike import penalties
from unalike.arrays import Array
from unalike.regularization import capture
from unalike.reproductions.baselines import Baseline
from unalike.reproductions.experiment import Claim, Design, Experiment, Measurements
from unalike.reproductions.experiments.energy_regression import build_1d_regressor
from unalike.reproductions.experiments.wld import create_imagenet_job, create_wld_method
from unalike.reproductions.jobs import ExperimentContext, Job, JobGrid, RunMetrics
from unalike.reproductions.methods import BASELINE_METHOD, Factory, Method, create_adam_schedule
from unalike.reproductions.networks import build_timm_resnet
from unalike.seeding import use_seed
from unalike.systems import Classifier, Schedule, System, dense_autoencoder, image_generator

_OVERHEAD_METRIC, _TIMING_NOISE_METRIC = "extra time, %", "median step over the fastest"
_SMOKE_BATCH_SIZE = 2


def _time_calls(function: Callable[[], object], device: torch.device, repeat_count: int) -> Array:
    """Return the duration in seconds of each of `repeat_count` calls of `function`, after one warm-up call."""
    get_time = time.process_time if device.type == "cpu" else time.perf_counter
    timestamps = []
    for _ in range(repeat_count + 1):
        function()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        timestamps.append(get_time())
    return np.diff(timestamps)


def _time_penalty(method: Method, features: Tensor, repeat_count: int) -> float:
    """Return the median duration in seconds of the forward and backward pass of the penalty of `method`."""
    assert method.penalty is not None
    penalty, features = method.penalty(), features.requires_grad_()
    durations = _time_calls(lambda: torch.autograd.grad(penalty(features), features), features.device, repeat_count)
    return float(np.median(durations))


@dataclass(frozen=True)
class TimingJob(Job):
    """A job that times an unregularized training step on random inputs, and each penalty on that batch's features.

    The penalty is timed separately, because timing noise would hide a difference of under 1% between two full steps.

    Args:
        system: Creates the system.
        row_shape: The shape of one input row.
        schedule: The batch size and the optimizer.
        methods: The methods to time, by name.
        repeat_count: The number of timed calls.
        micro_batch_count: For a batch that does not fit in memory, the number of micro-batches. One is timed, and its
            duration is multiplied by this count.
    """

    system: Factory
    row_shape: tuple[int, ...]
    schedule: Schedule
    methods: Mapping[str, Method]
    repeat_count: int
    micro_batch_count: int = 1

    def run_seed(self, context: ExperimentContext, seed: int) -> RunMetrics:
        system: System = context.build_model(self.system, seed)
        batch_size = context.clamp_count(self.schedule.batch_size // self.micro_batch_count, _SMOKE_BATCH_SIZE)
        batch_count = context.clamp_count(self.micro_batch_count, 1)
        repeat_count = context.clamp_count(self.repeat_count, 1)
        with use_seed(seed):
            batches = torch.rand(batch_count, batch_size, *self.row_shape).to(context.device)
            y = batches.new_zeros(batch_size, dtype=torch.long if isinstance(system, Classifier) else batches.dtype)
            with capture(system, system.layer) as features_by_layer, torch.no_grad():
                (layer_name,) = features_by_layer
                features = torch.cat([(system.loss(x, y), features_by_layer[layer_name])[1] for x in batches])
            optimizer = self.schedule.build([{"params": system.parameters()}])

            def compute_gradients() -> None:
                optimizer.zero_grad()
                system.loss(batches[0], y).backward()

            step_seconds = self.micro_batch_count * _time_calls(compute_gradients, y.device, repeat_count)
        step_seconds += _time_calls(optimizer.step, y.device, repeat_count)
        median_seconds = np.median(step_seconds)
        overheads = {
            name: 100 * _time_penalty(method, features, repeat_count) / median_seconds
            for name, method in self.methods.items()
        }
        return {_TIMING_NOISE_METRIC: median_seconds / step_seconds.min(), **overheads}


def _derive_method_scores(measurements: Measurements) -> None:
    """Move each overhead from the metrics of the timing job to the scores of the method that it belongs to."""
    for setting, method_scores in measurements.scores.items():
        for method in measurements.jobs[setting][BASELINE_METHOD].methods:
            method_scores[method] = {_OVERHEAD_METRIC: method_scores[BASELINE_METHOD].pop(method)}


def _build_resnet50() -> Classifier:
    return Classifier(build_timm_resnet((3, 224, 224), 1000, "resnet50"))


_RESNET, _REGRESSOR, _GENERATOR, _DENOISER = "ResNet-50", "1-D energy regressor", "energy generator", "denoiser"
#: The source of each setting's claims, and each method's published overhead in percent.
_PUBLISHED_OVERHEADS = {
    _RESNET: ("Section 3.2.1", {"direct": 0.29, "det": 0.39, "logdet": 0.49}),
    _REGRESSOR: ("Section 3.3.2", {"spread": 1.0}),
    _GENERATOR: ("Section 3.3.2", {"spread": 1.0}),
    _DENOISER: ("Publication IV", {"covariance": 0.33}),
}


def _create_jobs(resnet_micro_batch_count: int) -> JobGrid:
    wld_methods = {variant: create_wld_method(variant) for variant in _PUBLISHED_OVERHEADS[_RESNET][1]}
    spread_methods = {"spread": Method(Factory(penalties.EBMSpread, as_printed=True))}
    covariance_methods = {"covariance": Method(Factory(penalties.AECovariance, as_printed=True))}
    regressor, generator = Factory(build_1d_regressor, 3.0, 0.1), Factory(image_generator, (1, 28, 28))
    denoiser = Factory(dense_autoencoder, (3, 32, 32), 256, (512, 256), bottleneck="relu", noise=0.1)
    schedules = {size: create_adam_schedule(epochs=1, batch_size=size, learning_rate=1e-3) for size in (32, 128)}
    jobs = {
        _RESNET: TimingJob(
            Factory(_build_resnet50),
            (3, 224, 224),
            create_imagenet_job().schedule,
            wld_methods,
            repeat_count=3,
            micro_batch_count=resnet_micro_batch_count,
        ),
        _REGRESSOR: TimingJob(regressor, (1,), schedules[32], spread_methods, repeat_count=100),
        _GENERATOR: TimingJob(generator, (1, 28, 28), schedules[128], spread_methods, repeat_count=5),
        _DENOISER: TimingJob(denoiser, (3, 32, 32), schedules[128], covariance_methods, repeat_count=50),
    }
    return {setting: {BASELINE_METHOD: job} for setting, job in jobs.items()}


_DEVICE_NOTE = (
    "The timings are of unalike's implementations on this run's device, and overheads differ between a CPU and a GPU. "
    "The networks are untrained, their inputs are random, and data loading is excluded. A claim holds if the measured "
    "overhead is below the published one."
)
OVERHEAD_EXPERIMENT = Experiment(
    "overhead",
    "The penalties add under 1% to the training time",
    "Sections 3.2.1 and 3.3.2, Publication IV",
    Design(_create_jobs(resnet_micro_batch_count=1), _DEVICE_NOTE, seed_count=5),
    [
        Claim(source, setting, _OVERHEAD_METRIC, method, baseline=overhead, direction=-1)
        for setting, (source, overheads) in _PUBLISHED_OVERHEADS.items()
        for method, overhead in overheads.items()
    ],
    # Timings from a machine under load are too noisy to test a claim.
    [Baseline(setting, _TIMING_NOISE_METRIC, 1.25, is_published=False) for setting in _PUBLISHED_OVERHEADS],
    cpu_design=Design(
        _create_jobs(resnet_micro_batch_count=32),
        f"ResNet-50's time for 256 images is estimated as 32 times its time for 8. {_DEVICE_NOTE}",
    ),
    smoke_settings=[_DENOISER],
    derive_scores=_derive_method_scores,
)
