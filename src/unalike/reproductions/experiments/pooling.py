"""Declare the Bag-of-Features pooling experiment of section 3.2.2 of the thesis."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from unalike.penalties import CodebookCorrelation
from unalike.reproductions.baselines import Baseline
from unalike.reproductions.classification import ERROR_METRIC, ClassificationJob
from unalike.reproductions.datasets import DatasetSpec
from unalike.reproductions.experiment import Claim, Design, Experiment, create_table_claims
from unalike.reproductions.methods import (
    ATTACH_METHOD,
    ATTACHED_LOGDET,
    NO_PENALTY,
    Factory,
    Method,
    create_adam_schedule,
)
from unalike.reproductions.networks import apply_glorot_init
from unalike.systems import Classifier, Jitter, pooled_cnn

_BOF_METHOD, _PENALIZED_BOF_METHOD = "BoF", "BoF with the penalty"
_MAX_POOLING_METHOD, _AVERAGE_POOLING_METHOD = "max pooling", "average pooling"
_AS_PRINTED_SUFFIX = ", as printed"
#: Whether the histogram sums to 1, by method name suffix.
_AS_PRINTED_BY_SUFFIX = {"": False, _AS_PRINTED_SUFFIX: True}
_DATASET_NAMES = {"MNIST": "mnist", "Fashion-MNIST": "fashion-mnist", "CIFAR-10": "cifar10"}
#: The errors of BoF, penalized BoF, max pooling and average pooling, by (source, dataset) and filter count.
_PUBLISHED_ERRORS = {
    ("Table 3.6", "MNIST"): {
        16: (1.03, 1.00, 3.63, 4.67),
        32: (0.97, 0.98, 1.97, 2.01),
        64: (1.00, 0.87, 1.39, 1.31),
        128: (1.03, 0.98, 1.09, 1.06),
    },
    ("Table 3.7", "Fashion-MNIST"): {
        16: (9.55, 9.52, 14.94, 15.09),
        32: (9.44, 9.14, 12.13, 12.30),
        64: (9.04, 8.98, 10.46, 10.91),
        128: (9.02, 8.77, 9.48, 9.97),
    },
    ("Table 3.8", "CIFAR-10"): {
        32: (17.15, 17.21, 22.31, 20.94),
        64: (17.05, 16.57, 20.33, 20.08),
        128: (16.10, 15.93, 18.80, 17.61),
    },
}


def _build_network(input_shape: Sequence[int], class_count: int, **options: Any) -> Classifier:
    options.setdefault("trunk", (32, 32, "pool") if input_shape[0] == 1 else (128, 128, "pool", 64, 64, "pool"))
    return apply_glorot_init(pooled_cnn(input_shape[0], class_count, **options))


def _create_method_jobs(
    job: ClassificationJob, filter_count: int, codeword_counts: Sequence[int], betas: Sequence[float]
) -> dict[str, Any]:
    """Return the candidates of each pooling method. `betas` are the weights of the codebook penalty."""

    def create_job(method: Method = NO_PENALTY, **options: Any) -> ClassificationJob:
        network = Factory(_build_network, filters=filter_count, **job.network.keywords, **options)
        return replace(job, network=network, method=method)

    penalized_methods = [Method(Factory(CodebookCorrelation), beta) for beta in betas]
    jobs: dict[str, Any] = {
        _MAX_POOLING_METHOD: create_job(pooling="max"),
        _AVERAGE_POOLING_METHOD: create_job(pooling="average"),
    }
    for suffix, as_printed in _AS_PRINTED_BY_SUFFIX.items():
        layer_options = [{"codewords": count, "as_printed": as_printed} for count in codeword_counts]
        jobs[_BOF_METHOD + suffix] = [create_job(NO_PENALTY, **options) for options in layer_options]
        jobs[_PENALIZED_BOF_METHOD + suffix] = [
            create_job(method, **options) for options in layer_options for method in penalized_methods
        ]
    return jobs | {ATTACH_METHOD: [create_job(ATTACHED_LOGDET, codewords=count) for count in codeword_counts]}


def _create_cpu_jobs() -> dict[str, dict[str, Any]]:
    jobs = {}
    schedule = create_adam_schedule(epochs=10, batch_size=64, learning_rate=4e-3, use_cosine_decay=True)
    for dataset_label in ("MNIST", "Fashion-MNIST"):
        dataset = DatasetSpec(_DATASET_NAMES[dataset_label], 40_000, validation_count=10_000)
        job = ClassificationJob(dataset, Factory(_build_network, trunk=(16, "pool", 32)), schedule)
        jobs_by_method = _create_method_jobs(job, filter_count=16, codeword_counts=[64], betas=(0.01, 0.0001))
        del jobs_by_method[_PENALIZED_BOF_METHOD + _AS_PRINTED_SUFFIX], jobs_by_method[ATTACH_METHOD]
        jobs[f"{dataset_label}, 16 filters"] = jobs_by_method
    return jobs


def _create_paper_jobs() -> dict[str, dict[str, Any]]:
    jobs = {}
    for (_, dataset_label), errors_by_filter_count in _PUBLISHED_ERRORS.items():
        dataset = DatasetSpec(_DATASET_NAMES[dataset_label], 40_000, validation_count=10_000)
        schedule = create_adam_schedule(epochs=50, batch_size=128, learning_rate=1e-3)
        job = ClassificationJob(dataset, Factory(_build_network), schedule, restore_best_epoch=True)
        codeword_counts: Sequence[int] = (8, 16, 32, 64, 128)
        if dataset.name == "cifar10":
            schedule = create_adam_schedule(epochs=200, batch_size=128, learning_rate=1e-4)
            job = replace(job, schedule=schedule, augment=Jitter(4))
            codeword_counts = (32, 64, 128, 256)
        for filter_count in errors_by_filter_count:
            jobs[f"{dataset_label}, {filter_count} filters"] = _create_method_jobs(
                job, filter_count, codeword_counts, betas=(0.1, 0.01, 0.001, 0.0001)
            )
    return jobs


def _iter_claims() -> Iterator[Claim]:
    for (source, dataset_label), errors_by_filter_count in _PUBLISHED_ERRORS.items():
        for filter_count, (bof_error, penalized_error, max_error, average_error) in errors_by_filter_count.items():
            setting = f"{dataset_label}, {filter_count} filters"
            for suffix in _AS_PRINTED_BY_SUFFIX:
                errors_by_pair = {
                    (_MAX_POOLING_METHOD, _BOF_METHOD + suffix): (max_error, bof_error),
                    (_AVERAGE_POOLING_METHOD, _BOF_METHOD + suffix): (average_error, bof_error),
                    (_BOF_METHOD + suffix, _PENALIZED_BOF_METHOD + suffix): (bof_error, penalized_error),
                }
                for methods, errors in errors_by_pair.items():
                    yield from create_table_claims(source, ERROR_METRIC, methods, {setting: errors})
            yield Claim("", setting, ERROR_METRIC, ATTACH_METHOD, _BOF_METHOD)


def _iter_baselines() -> Iterator[Baseline]:
    for (_, dataset_label), errors_by_filter_count in _PUBLISHED_ERRORS.items():
        for filter_count, (bof_error, _, max_error, average_error) in errors_by_filter_count.items():
            setting = f"{dataset_label}, {filter_count} filters"
            errors = {_BOF_METHOD: bof_error, _MAX_POOLING_METHOD: max_error, _AVERAGE_POOLING_METHOD: average_error}
            for method, error in errors.items():
                yield Baseline(setting, ERROR_METRIC, error, method=method, random_guess_score=90)


_LAYER_NOTE = (
    "The convolutions are padded and use Glorot initialization. The histogram runs both multiplied by the number of "
    "codewords, which is unalike's default, and as printed."
)
POOLING_EXPERIMENT = Experiment(
    "bag-of-features",
    "A Bag of Features beats global pooling, and a codebook penalty improves it",
    "Tables 3.6, 3.7 and 3.8",
    Design(_create_paper_jobs(), f"CIFAR-10 has 5 seeds instead of 3. {_LAYER_NOTE}", seed_count=5),
    list(_iter_claims()),
    list(_iter_baselines()),
    cpu_design=Design(
        _create_cpu_jobs(),
        "Only 16 filters and 64 codewords run, with two of the four betas. The trunk has 16 filters, pooling and 32 "
        "filters, and trains for 10 epochs with batch size 64 and cosine decay from a learning rate of 0.004. "
        f"{_LAYER_NOTE}",
    ),
)
