"""Declare the WLD-Reg experiments of sections 3.2.1 and 3.4.1 of the thesis and of Publication II."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

from unalike import penalties
from unalike.reproductions.baselines import Baseline
from unalike.reproductions.classification import ERROR_METRIC, GAP_METRIC, ClassificationJob, TransferJob
from unalike.reproductions.datasets import DatasetSpec
from unalike.reproductions.experiment import Claim, Design, Experiment, Measurements, Plot, create_table_claims
from unalike.reproductions.jobs import build_job_grid
from unalike.reproductions.methods import (
    ATTACH_METHOD,
    ATTACHED_LOGDET,
    BASELINE_METHOD,
    NO_PENALTY,
    Factory,
    Method,
    create_adam_schedule,
)
from unalike.reproductions.networks import build_cifar_resnet, build_mixer, build_small_cnn, build_timm_resnet
from unalike.systems import Jitter, Schedule

_VARIANTS = ("direct", "det", "logdet")
#: The columns of the published tables.
_PUBLISHED_METHODS = (BASELINE_METHOD, "DeCov", *_VARIANTS)
_NORM_METHOD = "norm term alone"
#: The method name suffix of each reduction of the norm term. The paper prints a sum, but probably ran a mean.
_SUFFIXES_BY_REDUCTION = {"sum": "", "mean": ", norm averaged"}
_WEIGHT_GRID = (1e-4, 1e-3, 1e-2, 1e-1)
_WEIGHT_DIVERSITY_METHODS = {
    "Yu et al.": [Method(Factory(penalties.WeightCosine), 1e-3)],
    "Ayinde et al.": [Method(Factory(penalties.WeightRedundancy), 1e-3)],
    "Rodriguez et al.": [Method(Factory(penalties.OrthoReg), 1e-3)],
    "Xie et al.": [Method(Factory(penalties.WeightAngles), 1e-3)],
}


def create_wld_method(
    variant: str, diversity_weight: float = 1e-3, norm_weight: float = 1e-3, gamma: float = 10.0, reduction: str = "sum"
) -> Method:
    """Return the method that adds Equation 3.8 to the loss. With `reduction="sum"`, it is exactly as printed."""
    options = {"diversity_weight": diversity_weight, "norm_weight": norm_weight, "gamma": gamma, "as_printed": True}
    return Method(Factory(penalties.WLDLoss, variant, reduction=reduction, **options), 1.0)


def _create_paper_methods(use_grid: bool = False) -> dict[str, list[Method]]:
    """Return each method's candidates: the paper's tuning grid if `use_grid`, and otherwise its recommended weights."""
    weights, gammas = (_WEIGHT_GRID, (1.0, 10.0)) if use_grid else ((1e-3,), (10.0,))
    methods = {BASELINE_METHOD: [NO_PENALTY], "DeCov": [Method(Factory(penalties.DeCov), weight) for weight in weights]}
    for reduction, suffix in _SUFFIXES_BY_REDUCTION.items():
        for variant in _VARIANTS:
            methods[variant + suffix] = [
                create_wld_method(variant, diversity_weight, norm_weight, gamma, reduction)
                for diversity_weight, norm_weight, gamma in product(weights, weights, gammas)
            ]
        methods[_NORM_METHOD + suffix] = [
            create_wld_method("direct", 0.0, weight, reduction=reduction) for weight in weights
        ]
    return methods | {ATTACH_METHOD: [ATTACHED_LOGDET]}


def _create_cpu_methods(weights: Sequence[float], smoothing_values: Sequence[float]) -> dict[str, list[Method]]:
    """Return the candidates of logdet and its controls. The summed norm term has the smallest weight of the grid."""
    methods = {BASELINE_METHOD: [NO_PENALTY], "DeCov": [Method(Factory(penalties.DeCov), weight) for weight in weights]}
    for reduction, norm_weight in {"sum": 1e-4, "mean": 1e-3}.items():
        suffix = _SUFFIXES_BY_REDUCTION[reduction]
        methods["logdet" + suffix] = [
            create_wld_method("logdet", weight, norm_weight, reduction=reduction) for weight in weights
        ]
        methods[_NORM_METHOD + suffix] = [create_wld_method("direct", 0.0, norm_weight, reduction=reduction)]
    methods["label smoothing"] = [Method(label_smoothing=smoothing) for smoothing in smoothing_values]
    return methods | {ATTACH_METHOD: [ATTACHED_LOGDET]}


def _create_claims(
    source: str,
    metric: str,
    values_by_setting: Mapping[str, Sequence[float]],
    methods: Sequence[str] = _PUBLISHED_METHODS,
) -> list[Claim]:
    """Return a published table's claims for both reductions, and comparisons of logdet with the norm term alone."""
    sum_claims = create_table_claims(source, metric, methods, values_by_setting)
    mean_claims = [
        replace(claim, method=claim.method + _SUFFIXES_BY_REDUCTION["mean"])
        for claim in sum_claims
        if claim.method in _VARIANTS
    ]
    control_claims = [
        Claim("", setting, metric, "logdet" + suffix, _NORM_METHOD + suffix)
        for setting, suffix in product(values_by_setting, _SUFFIXES_BY_REDUCTION.values())
    ]
    return sum_claims + mean_claims + control_claims


def _create_baselines(
    errors_by_setting: Mapping[str, Sequence[float]], jobs: Mapping[str, ClassificationJob]
) -> list[Baseline]:
    """Return a baseline for each setting, from the first of its published errors."""
    return [
        Baseline(setting, ERROR_METRIC, errors[0], random_guess_score=jobs[setting].dataset.random_guess_error)
        for setting, errors in errors_by_setting.items()
    ]


_CIFAR_DATASETS = {"CIFAR-10": "cifar10", "CIFAR-100": "cifar100"}
_SGD_SCHEDULE = Schedule(epochs=200, batch_size=128, learning_rate=0.1, weight_decay=1e-4, optimizer="sgd")
_CIFAR_RESNET = Factory(build_cifar_resnet, blocks_per_stage=8)
_REDUCTION_NOTE = "Each variant runs with the norm term summed over the batch, as printed, and with it averaged."
_CIFAR_RESNET_NOTE = "ResNet-50 is the CIFAR variant with 64 features, as in the first author's code for another paper."
_IMAGENET_NOTE = "ImageNet images are center-cropped to a square first, and augmented with square crops and flips."
_SINGLE_RUN_NOTE = "The paper reports one run, but a confidence interval requires several."
IMAGENET_REQUIREMENTS = "ImageNet and a GPU"
IMAGENET_MODELS = {
    "ResNet-50": "resnet50",
    "Wide-ResNet-50": "wide_resnet50_2",
    "ResNeXt-50": "resnext50_32x4d",
    "ResNet-101": "resnet101",
}


def create_cifar_job(dataset_name: str, network: Factory = _CIFAR_RESNET) -> ClassificationJob:
    """Return a job with the CIFAR protocol of Publication II."""
    dataset, schedule = DatasetSpec(dataset_name, 40_000, 10_000), replace(_SGD_SCHEDULE, drops=(60, 120, 160), drop=5)
    return ClassificationJob(dataset, network, schedule, augment=Jitter(4), restore_best_epoch=True)


def _create_cpu_cifar_job(validation_count: int, epochs: int, weight_decay: float, shift: int) -> ClassificationJob:
    """Return a CIFAR-100 job that takes a few minutes on one core."""
    dataset = DatasetSpec("cifar100", 50_000 - validation_count, validation_count)
    network, schedule = Factory(build_small_cnn), Schedule(epochs, 128, 0.2, weight_decay, "nesterov")
    return ClassificationJob(dataset, network, schedule, augment=Jitter(shift), restore_best_epoch=True)


def create_imagenet_job(model_name: str = "resnet50") -> ClassificationJob:
    """Return a job that trains the timm model `model_name` with the ImageNet protocol of Publication II."""
    schedule = replace(_SGD_SCHEDULE, epochs=100, batch_size=256, optimizer="nesterov", drops=(30, 60, 90))
    dataset, network = DatasetSpec("imagenet", 1_281_167), Factory(build_timm_resnet, name=model_name)
    return ClassificationJob(dataset, network, schedule, augment=Jitter(zoom=(0.3, 1.0)))


_CIFAR_NETWORKS = {"ResNet-50": _CIFAR_RESNET, "ResNeXt-29": Factory(build_timm_resnet, name="resnext29_8x16")}
_CIFAR_JOBS = {
    f"{dataset_label}, {network_label}": create_cifar_job(dataset_name, network)
    for dataset_label, dataset_name in _CIFAR_DATASETS.items()
    for network_label, network in _CIFAR_NETWORKS.items()
}
_CIFAR_ERRORS = {
    "CIFAR-10, ResNet-50": (8.28, 8.03, 7.77, 7.75, 7.65),
    "CIFAR-100, ResNet-50": (33.39, 32.26, 32.09, 32.14, 31.99),
    "CIFAR-10, ResNeXt-29": (6.93, 6.82, 6.28, 6.51, 6.38),
    "CIFAR-100, ResNeXt-29": (26.73, 26.70, 26.20, 26.35, 25.88),
}
_SMALL_CNN_NOTE = (
    "The ResNet-50 is replaced by a CNN on whitened patches, with three convolutions and a dense layer of 256 "
    "features. It trains with Nesterov momentum and cosine decay from a learning rate of 0.2. Logdet is the only "
    "variant, and gamma is 10. The norm term has weight 0.0001 where it is summed over the batch, as printed, and "
    "0.001 where it is averaged."
)
_UNTUNED_METHODS = {
    name: candidates for name, candidates in _create_cpu_methods([1e-3], [0.1]).items() if name != _NORM_METHOD
}
_CPU_CIFAR_JOB = _create_cpu_cifar_job(2_000, epochs=13, weight_decay=1e-3, shift=1)
CIFAR_EXPERIMENT = Experiment(
    "wld-cifar",
    "WLD-Reg lowers the error on CIFAR",
    "Table 3.1",
    Design(
        build_job_grid(_CIFAR_JOBS, _create_paper_methods(use_grid=True)), f"{_CIFAR_RESNET_NOTE} {_REDUCTION_NOTE}"
    ),
    _create_claims("Table 3.1", ERROR_METRIC, _CIFAR_ERRORS),
    _create_baselines(_CIFAR_ERRORS, _CIFAR_JOBS),
    cpu_design=Design(
        build_job_grid({"CIFAR-100, ResNet-50": _CPU_CIFAR_JOB}, _UNTUNED_METHODS),
        f"Only CIFAR-100 runs, for 13 epochs with one-pixel shifts and a weight decay of 0.001. {_SMALL_CNN_NOTE} No "
        "method is tuned: logdet and DeCov have the weight 0.001 that the paper uses elsewhere, and label smoothing is "
        "0.1.",
    ),
)


def _create_class_gap_plots(measurements: Measurements) -> list[Plot]:
    gaps = measurements.compute_mean_arrays("class gaps")["ResNet-50"]
    panels = {
        method: {BASELINE_METHOD: gaps[BASELINE_METHOD], method: gaps[method]} for method in (*_VARIANTS, _NORM_METHOD)
    }
    title = "Figure 3.10: per-class generalization gaps, for one seed"
    return [Plot("class-gaps", title, "histograms", panels, "test error minus training error, points", "classes")]


_IMAGENET_JOBS = {
    label: replace(create_imagenet_job(name), measure_gaps=True) for label, name in IMAGENET_MODELS.items()
}
IMAGENET_ERRORS = {
    "ResNet-50": (23.84, 23.62, 23.24, 23.34, 23.32, 23.87, 23.95, 24.23, 23.79),
    "Wide-ResNet-50": (22.42, 22.68, 21.95, 21.75, 21.96, 22.48, 22.41, 22.70, 22.66),
    "ResNeXt-50": (22.70, 22.57, 22.25, 22.44, 22.40, 22.57, 22.67, 22.80, 22.64),
    "ResNet-101": (22.33, 22.31, 22.14, 21.87, 22.04, 22.23, 22.36, 23.10, 22.71),
}
_IMAGENET_GAPS = {
    "ResNet-50": (2.87, 2.70, 1.15, 1.23, 1.21),
    "Wide-ResNet-50": (6.33, 6.34, 4.44, 4.34, 4.58),
    "ResNeXt-50": (5.99, 5.85, 4.41, 4.59, 4.48),
    "ResNet-101": (4.64, 4.61, 3.68, 3.38, 3.71),
}
_CLASS_GAPS = {
    "variance of class gaps x 100": (1.27, 1.25, 1.21, 1.18),
    "worst 25% of class gaps": (18.53, 17.45, 16.93, 16.77),
    "worst 10% of class gaps": (25.82, 24.78, 23.94, 23.31),
    "worst 5% of class gaps": (30.87, 29.32, 28.80, 27.97),
}
_GAP_CLAIMS = _create_claims("Table 3.3", GAP_METRIC, _IMAGENET_GAPS) + [
    claim
    for metric, values in _CLASS_GAPS.items()
    for claim in _create_claims("Table 3.19", metric, {"ResNet-50": values}, (BASELINE_METHOD, *_VARIANTS))
]
IMAGENET_EXPERIMENT = Experiment(
    "wld-imagenet",
    "WLD-Reg lowers the error, the gap and the class-wise gaps on ImageNet",
    "Tables 3.2, 3.3 and 3.19, Figure 3.10, Publication II's Table 2",
    Design(
        build_job_grid(_IMAGENET_JOBS, _create_paper_methods() | _WEIGHT_DIVERSITY_METHODS),
        f"{_SINGLE_RUN_NOTE} {_IMAGENET_NOTE} {_REDUCTION_NOTE} The weight-diversity penalties act on every layer, "
        "with weight 0.001.",
    ),
    [
        *_create_claims("Table 3.2", ERROR_METRIC, IMAGENET_ERRORS, (*_PUBLISHED_METHODS, *_WEIGHT_DIVERSITY_METHODS)),
        *(replace(claim, guard_metric=ERROR_METRIC) if claim.direction < 0 else claim for claim in _GAP_CLAIMS),
    ],
    _create_baselines(IMAGENET_ERRORS, _IMAGENET_JOBS),
    requirements=IMAGENET_REQUIREMENTS,
    create_plots=_create_class_gap_plots,
)

_LABEL_NOISE_JOBS = {
    f"{dataset_label}, {noise_fraction:.0%} noise": replace(create_cifar_job(dataset_name), label_noise=noise_fraction)
    for noise_fraction in (0.2, 0.4)
    for dataset_label, dataset_name in _CIFAR_DATASETS.items()
}
_LABEL_NOISE_NOTE = "A noisy label is changed to another class. Validation labels are as noisy as training labels."
_LABEL_NOISE_ERRORS = {
    "CIFAR-10, 20% noise": (14.38, 13.75, 13.31, 13.21, 13.01),
    "CIFAR-100, 20% noise": (45.11, 41.93, 40.10, 40.35, 39.97),
    "CIFAR-10, 40% noise": (19.40, 17.60, 16.96, 17.49, 17.24),
    "CIFAR-100, 40% noise": (48.81, 48.23, 46.73, 46.93, 46.52),
}
_CPU_LABEL_NOISE_JOB = replace(_create_cpu_cifar_job(4_000, epochs=8, weight_decay=1e-4, shift=0), label_noise=0.2)
LABEL_NOISE_EXPERIMENT = Experiment(
    "wld-label-noise",
    "WLD-Reg helps more under label noise",
    "Table 3.4",
    Design(
        build_job_grid(_LABEL_NOISE_JOBS, _create_paper_methods(use_grid=True)),
        f"{_CIFAR_RESNET_NOTE} {_REDUCTION_NOTE} {_LABEL_NOISE_NOTE}",
    ),
    _create_claims("Table 3.4", ERROR_METRIC, _LABEL_NOISE_ERRORS),
    _create_baselines(_LABEL_NOISE_ERRORS, _LABEL_NOISE_JOBS),
    cpu_design=Design(
        build_job_grid({"CIFAR-100, 20% noise": _CPU_LABEL_NOISE_JOB}, _create_cpu_methods([1e-3, 1e-2], [0.1, 0.3])),
        f"Only CIFAR-100 with 20% noise runs, for 8 epochs without shifts. {_SMALL_CNN_NOTE} Tuning selects a weight "
        f"of 0.001 or 0.01 for logdet and DeCov, and a label smoothing of 0.1 or 0.3. {_LABEL_NOISE_NOTE}",
    ),
)

_TRANSFER_DATASETS = {label: DatasetSpec(name, 50_000) for label, name in _CIFAR_DATASETS.items()}
_TRANSFER_ERRORS = {"CIFAR-10": (6.14, 5.92, 5.89, 5.51, 5.20), "CIFAR-100": (22.99, 21.91, 21.48, 22.01, 21.72)}


def _create_transfer_job(method: Method) -> TransferJob:
    pretraining_job = replace(create_imagenet_job(), method=method)
    schedule = create_adam_schedule(epochs=20, batch_size=128, learning_rate=1e-4)
    fine_tuning_jobs = tuple(
        (label, replace(pretraining_job, dataset=dataset, schedule=schedule, augment=Jitter(4)))
        for label, dataset in _TRANSFER_DATASETS.items()
    )
    return TransferJob(pretraining_job, fine_tuning_jobs, image_size=96)


TRANSFER_EXPERIMENT = Experiment(
    "wld-transfer",
    "WLD-Reg helps in transfer learning",
    "Table 3.5",
    Design(
        {"ResNet-50": {name: _create_transfer_job(method) for name, (method,) in _create_paper_methods().items()}},
        f"{_SINGLE_RUN_NOTE} {_IMAGENET_NOTE} {_REDUCTION_NOTE}",
    ),
    [
        claim
        for label, errors in _TRANSFER_ERRORS.items()
        for claim in _create_claims("Table 3.5", f"{label} {ERROR_METRIC}", {"ResNet-50": errors})
    ],
    [
        Baseline(
            "ResNet-50",
            f"{label} {ERROR_METRIC}",
            errors[0],
            random_guess_score=_TRANSFER_DATASETS[label].random_guess_error,
        )
        for label, errors in _TRANSFER_ERRORS.items()
    ],
    requirements=IMAGENET_REQUIREMENTS,
)


def _create_mixer_job(*, is_gated: bool) -> ClassificationJob:
    dataset = DatasetSpec("cifar10", 45_000, validation_count=5_000)
    network = Factory(build_mixer, is_gated=is_gated, image_size=72, width=256, block_count=4)
    schedule = Schedule(epochs=100, batch_size=256, learning_rate=2e-3, weight_decay=1e-4, drops=(), drop=2, patience=5)
    return ClassificationJob(dataset, network, schedule, augment=Jitter(zoom=(0.8, 1.2)), restore_best_epoch=True)


_MIXER_JOBS = {"MLP-Mixer": _create_mixer_job(is_gated=False), "gMLP": _create_mixer_job(is_gated=True)}
_MIXER_ERRORS = {"MLP-Mixer": (23.93, 24.10, 22.78, 22.66, 22.84), "gMLP": (22.26, 22.00, 21.95, 21.62, 21.56)}
MIXER_EXPERIMENT = Experiment(
    "wld-mlps",
    "WLD-Reg helps MLP-Mixer and gMLP",
    "Publication II's Table 4",
    Design(
        build_job_grid(_MIXER_JOBS, _create_paper_methods()),
        "The blocks come from timm. Learning-rate reduction and early stopping monitor the validation accuracy. All "
        f"penalty weights are 0.001. {_REDUCTION_NOTE}",
        seed_count=10,
    ),
    _create_claims("Table 4", ERROR_METRIC, _MIXER_ERRORS),
    _create_baselines(_MIXER_ERRORS, _MIXER_JOBS),
)

_CONTROL_METHODS = {
    name: _create_paper_methods()[name]
    for name in (BASELINE_METHOD, _NORM_METHOD, _NORM_METHOD + _SUFFIXES_BY_REDUCTION["mean"], ATTACH_METHOD)
}
#: The (diversity weight, norm weight) pairs. One weight varies while the other is 0.001.
_WEIGHT_PAIRS = list(
    dict.fromkeys(pair for weight in (1e-4, 5e-4, 1e-3, 5e-3, 1e-2) for pair in ((weight, 1e-3), (1e-3, weight)))
)
_BASELINE_ERROR = IMAGENET_ERRORS["ResNet-50"][0]
_PUBLISHED_BEST_ERRORS = {
    ("direct", (5e-3, 1e-3)): 23.13,
    ("det", (1e-3, 5e-4)): 23.09,
    ("logdet", (1e-3, 5e-4)): 23.09,
}


def _iter_sensitivity_grid() -> Iterator[tuple[Claim, Method]]:
    """Yield the claim and the method of each variant, for each pair of weights and each reduction."""
    for (reduction, suffix), variant, weights in product(_SUFFIXES_BY_REDUCTION.items(), _VARIANTS, _WEIGHT_PAIRS):
        name, error = (
            f"{variant} ({weights[0]:g}, {weights[1]:g}){suffix}",
            _PUBLISHED_BEST_ERRORS.get((variant, weights)),
        )
        published = None if error is None else (_BASELINE_ERROR, error)
        claim = Claim("Figure 1", "ResNet-50", ERROR_METRIC, name, BASELINE_METHOD, -1, published)
        yield claim, create_wld_method(variant, *weights, reduction=reduction)


_SENSITIVITY_JOBS = {"ResNet-50": create_imagenet_job()}
_SENSITIVITY_METHODS = _CONTROL_METHODS | {claim.method: [method] for claim, method in _iter_sensitivity_grid()}
SENSITIVITY_EXPERIMENT = Experiment(
    "wld-sensitivity",
    "WLD-Reg helps over a range of (lambda 1, lambda 2)",
    "Publication II's Figure 1",
    Design(
        build_job_grid(_SENSITIVITY_JOBS, _SENSITIVITY_METHODS),
        f"The paper does not list its grid, so this one spans 0.0001 to 0.01. {_IMAGENET_NOTE} {_REDUCTION_NOTE}",
    ),
    [claim for claim, _ in _iter_sensitivity_grid()],
    _create_baselines({"ResNet-50": [_BASELINE_ERROR]}, _SENSITIVITY_JOBS),
    requirements=IMAGENET_REQUIREMENTS,
)
