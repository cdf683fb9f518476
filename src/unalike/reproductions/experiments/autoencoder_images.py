"""Declare the image compression and denoising experiments of section 3.2.3 of the thesis and of Publication IV."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from unalike.reproductions.baselines import Baseline
from unalike.reproductions.datasets import DatasetSpec
from unalike.reproductions.experiment import Claim, Design, Experiment, Measurements, Plot
from unalike.reproductions.jobs import JobGrid
from unalike.reproductions.methods import ATTACH_METHOD, ATTACHED_LOGDET, BASELINE_METHOD, Factory, create_adam_schedule
from unalike.reproductions.networks import apply_glorot_init
from unalike.reproductions.reconstruction import (
    ALPHAS,
    CENTERING_NOTE,
    ReconstructionJob,
    create_alpha_claims,
    create_method_jobs,
)
from unalike.systems import Autoencoder, Schedule, conv_autoencoder, dense_autoencoder

_MNIST, _CIFAR, _FASHION_MNIST = "MNIST", "CIFAR-10", "Fashion-MNIST"
_MEAN_IMAGE_RMSE = {_MNIST: 0.26, _CIFAR: 0.25, _FASHION_MNIST: 0.29}
_DATASETS = {
    _MNIST: DatasetSpec("mnist", 40_000, validation_count=10_000),
    _CIFAR: DatasetSpec("cifar10", 50_000),
    _FASHION_MNIST: DatasetSpec("fashion-mnist", 60_000),
}
_LEARNING_RATES = {_MNIST: 1e-2, _CIFAR: 1e-2, _FASHION_MNIST: 1e-3}


def _build_mnist_autoencoder(input_shape: Sequence[int], code_size: int) -> Autoencoder:
    return apply_glorot_init(dense_autoencoder(input_shape, code_size, bottleneck="relu", output="sigmoid"))


@dataclass(frozen=True)
class _Setting:
    """A dataset with a code size and an input noise level. Its `str` is the name of the setting."""

    dataset_label: str
    code_size: int
    noise: float = 0.0

    def __str__(self) -> str:
        return f"{self.dataset_label}, " + (f"noise {self.noise}" if self.noise else f"{self.code_size} units")

    @property
    def alphas(self) -> Sequence[float]:
        return (0.01, 0.005, 0.001, 0.0005, 0.0001) if self.dataset_label == _CIFAR else ALPHAS

    @property
    def network(self) -> Factory:
        if self.dataset_label == _MNIST:
            return Factory(_build_mnist_autoencoder, code_size=self.code_size)
        if self.dataset_label == _CIFAR:
            return Factory(
                dense_autoencoder, code=self.code_size, hidden=(512, 256), bottleneck="relu", noise=self.noise
            )
        return Factory(conv_autoencoder, output="sigmoid", noise=self.noise)


#: The RMSE, PSNR and SSIM of the baseline and of each alpha. The papers' column headings swap PSNR and SSIM.
_PublishedScores = Mapping[_Setting, Sequence[Sequence[float]]]
_COMPRESSION_SCORES: _PublishedScores = {
    _Setting(_MNIST, code_size=256): (
        (0.0518, 0.0508, 0.0508, 0.0513, 0.0506),
        (26.43, 26.57, 26.58, 26.49, 26.61),
        (0.9631, 0.9641, 0.9636, 0.9647, 0.9635),
    ),
    _Setting(_MNIST, code_size=64): (
        (0.0596, 0.0584, 0.0588, 0.0593, 0.0588),
        (25.25, 25.42, 25.38, 25.30, 25.35),
        (0.9597, 0.9607, 0.9604, 0.9599, 0.9602),
    ),
    _Setting(_CIFAR, code_size=256): (
        (0.0888, 0.0882, 0.0882, 0.0882, 0.0877, 0.0885),
        (21.5547, 21.6168, 21.6271, 21.6347, 21.6829, 21.5927),
        (0.6601, 0.6637, 0.6628, 0.6613, 0.6642, 0.6610),
    ),
    _Setting(_CIFAR, code_size=128): (
        (0.0929, 0.0920, 0.0927, 0.0917, 0.0923, 0.0926),
        (21.2830, 21.3765, 21.3093, 21.4150, 21.3436, 21.3184),
        (0.6151, 0.6210, 0.6144, 0.6246, 0.6190, 0.6182),
    ),
}
_DENOISING_SCORES: _PublishedScores = {
    _Setting(_FASHION_MNIST, code_size=196, noise=0.1): (
        (0.0796, 0.0786, 0.0772, 0.0779, 0.0774),
        (22.51, 22.64, 22.84, 22.77, 22.82),
        (0.7980, 0.8018, 0.8049, 0.8047, 0.8058),
    ),
    _Setting(_FASHION_MNIST, code_size=196, noise=0.2): (
        (0.0941, 0.0934, 0.0933, 0.0975, 0.0922),
        (20.95, 21.03, 21.04, 20.63, 21.14),
        (0.7283, 0.7301, 0.7290, 0.7143, 0.7357),
    ),
    _Setting(_FASHION_MNIST, code_size=196, noise=0.4): (
        (0.1262, 0.1258, 0.1260, 0.1266, 0.1260),
        (18.27, 18.30, 18.28, 18.22, 18.28),
        (0.5901, 0.5954, 0.5946, 0.5865, 0.5911),
    ),
    _Setting(_CIFAR, code_size=256, noise=0.1): (
        (0.0954, 0.0948, 0.0940, 0.0952, 0.0943, 0.09489),
        (20.9243, 20.9703, 21.0411, 20.9325, 21.0238, 20.9644),
        (0.6098, 0.6172, 0.6227, 0.6129, 0.6190, 0.6157),
    ),
    _Setting(_CIFAR, code_size=256, noise=0.2): (
        (0.1001, 0.0996, 0.1000, 0.0999, 0.0997, 0.0992),
        (20.4497, 20.4900, 20.4597, 20.4626, 20.4881, 20.5186),
        (0.5798, 0.5846, 0.5806, 0.5824, 0.5814, 0.5884),
    ),
}


def _create_paper_jobs(published_scores: _PublishedScores) -> dict[str, dict[str, ReconstructionJob]]:
    jobs = {}
    for setting in published_scores:
        schedule = create_adam_schedule(epochs=50, batch_size=128, learning_rate=_LEARNING_RATES[setting.dataset_label])
        job = ReconstructionJob(_DATASETS[setting.dataset_label], setting.network, schedule, setting.code_size)
        jobs[str(setting)] = create_method_jobs(job, setting.alphas, {ATTACH_METHOD: ATTACHED_LOGDET})
    return jobs


def _create_cpu_jobs(setting: _Setting, train_count: int, schedule: Schedule, alphas: Sequence[float]) -> JobGrid:
    dataset = replace(_DATASETS[setting.dataset_label], train_count=train_count, validation_count=0)
    job = ReconstructionJob(dataset, setting.network, schedule, setting.code_size)
    return {str(setting): create_method_jobs(job, alphas, {ATTACH_METHOD: ATTACHED_LOGDET})}


def _create_claims(published_scores: _PublishedScores, source: str, *, cifar_source: str) -> list[Claim]:
    claims = []
    for setting, values_per_metric in published_scores.items():
        setting_source = cifar_source if setting.dataset_label == _CIFAR else source
        for metric, values in zip(("RMSE", "PSNR", "SSIM"), values_per_metric, strict=True):
            claims += create_alpha_claims(setting_source, str(setting), metric, setting.alphas, values)
    return claims


def _create_baselines(published_scores: _PublishedScores) -> list[Baseline]:
    return [
        Baseline(str(setting), "RMSE", rmse_values[0], random_guess_score=_MEAN_IMAGE_RMSE[setting.dataset_label])
        for setting, (rmse_values, *_) in published_scores.items()
    ]


def _create_plots(title: str, setting: str, reference_names: Sequence[str], measurements: Measurements) -> list[Plot]:
    """Return a plot of the image arrays `reference_names`, followed by each method's reconstructions."""
    images = {name: measurements.compute_mean_arrays(name)[setting][BASELINE_METHOD] for name in reference_names}
    return [Plot("images", title, "images", {setting: images | measurements.compute_mean_arrays("output")[setting]})]


_SCALAR_MEAN_NOTE = f"{CENTERING_NOTE} For convolutional networks, the mean is a scalar."
_NOISE_NOTE = "The noise is resampled for each batch."
_GLOROT_NOTE = "The MNIST network uses Glorot initialization."
COMPRESSION_EXPERIMENT = Experiment(
    "autoencoder-compression",
    "A covariance penalty improves image compression",
    "Table 3.12, Publication IV's Table 4 and Figure 3",
    Design(
        _create_paper_jobs(_COMPRESSION_SCORES),
        "The paper does not state the epoch count and batch size for MNIST, so they follow those for CIFAR-10. "
        f"{_GLOROT_NOTE} {CENTERING_NOTE}",
        seed_count=5,
    ),
    _create_claims(_COMPRESSION_SCORES, "Publication IV's Table 4", cifar_source="Table 3.12"),
    _create_baselines(_COMPRESSION_SCORES),
    cpu_design=Design(
        _create_cpu_jobs(
            _Setting(_MNIST, code_size=64),
            train_count=40_000,
            schedule=create_adam_schedule(epochs=16, batch_size=128, learning_rate=3e-3, use_cosine_decay=True),
            alphas=(0.1, 0.005),
        ),
        "Only MNIST with 64 units runs, at the paper's largest and smallest alpha, for 16 epochs with cosine decay "
        f"from a learning rate of 0.003. {_GLOROT_NOTE} {CENTERING_NOTE}",
    ),
    smoke_settings=["MNIST, 64 units"],
    create_plots=partial(_create_plots, "Publication IV's Figure 3", "MNIST, 64 units", ["original"]),
)
DENOISING_EXPERIMENT = Experiment(
    "autoencoder-denoising",
    "A covariance penalty improves denoising",
    "Table 3.13, Publication IV's Table 6 and Figure 5",
    Design(
        _create_paper_jobs(_DENOISING_SCORES),
        f"The paper does not state the learning rate for Fashion-MNIST, which is 0.001 here. {_NOISE_NOTE} The "
        f"CIFAR-10 code has 256 units, and the convolutions have stride 2. {_SCALAR_MEAN_NOTE}",
        seed_count=5,
    ),
    _create_claims(_DENOISING_SCORES, "Publication IV's Table 6", cifar_source="Table 3.13"),
    _create_baselines(_DENOISING_SCORES),
    cpu_design=Design(
        _create_cpu_jobs(
            _Setting(_FASHION_MNIST, code_size=196, noise=0.2),
            train_count=25_000,
            schedule=create_adam_schedule(epochs=4, batch_size=32, learning_rate=1e-2, use_cosine_decay=True),
            alphas=(0.005,),
        ),
        "Only Fashion-MNIST with noise 0.2 runs, at the paper's best alpha, for 4 epochs with batch size 32 and cosine "
        f"decay from a learning rate of 0.01. {_NOISE_NOTE} {_SCALAR_MEAN_NOTE}",
    ),
    smoke_settings=["Fashion-MNIST, noise 0.2"],
    create_plots=partial(_create_plots, "Publication IV's Figure 5", "Fashion-MNIST, noise 0.2", ["original", "input"]),
)
