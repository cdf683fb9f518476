"""Compare the diversity bound of Publication I with the generalization gap."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from unalike.arrays import Array
from unalike.reproductions.baselines import Baseline
from unalike.reproductions.classification import GAP_METRIC, ClassificationJob, extract_features
from unalike.reproductions.datasets import DatasetSpec
from unalike.reproductions.experiment import Claim, Design, Experiment, Measurements, Plot
from unalike.reproductions.jobs import ExperimentContext, JobGrid, RunMetrics
from unalike.reproductions.methods import Factory
from unalike.reproductions.networks import build_glorot_mlp
from unalike.systems import Schedule

SGD_SCHEDULE = Schedule(
    epochs=100, batch_size=256, learning_rate=0.1, weight_decay=0.0, optimizer="sgd", momentum=0.0, drops=()
)
_CORRELATION_METRIC = "correlation with the gap"
_BOUND_TERM = "(C5^2 - d^2) / sqrt(N)"
_SAMPLE_SIZE_TERM = "1 / sqrt(N) alone"
_NO_DIVERSITY_TERM = "C5^2 / sqrt(N)"
_PUBLISHED_CORRELATIONS_BY_WIDTH = {128: 0.9948, 256: 0.9939, 512: 0.9953}


@dataclass(frozen=True)
class BoundJob(ClassificationJob):
    """A job that measures the gap of a network with one hidden layer, the term of Theorem 1, and two ablations of it.

    In the theorem, C1 bounds the input norm, C5 is C1 times the largest weight norm of a hidden unit, d^2 is the
    minimum variance of the features across units, and N is the training set size.
    """

    def run_seed(self, context: ExperimentContext, seed: int, system: object = None) -> RunMetrics:
        splits = context.get_splits(self.dataset)
        classifier, history, _ = self.train_classifier(context, seed)
        hidden_layer = next(module for module in classifier.modules() if isinstance(module, torch.nn.Linear))
        # The bias is treated as the weight of an additional input whose value is 1.
        c1_squared = float(classifier.each(lambda x: x.flatten(1).square().sum(1), splits.train.x).max()) + 1
        squared_weight_norms = hidden_layer.weight.square().sum(1) + hidden_layer.bias.square()
        c5_squared = c1_squared * float(squared_weight_norms.detach().max())
        d_squared = float(extract_features(classifier, splits.train.x).var(1).min())
        inverse_sqrt_n = self.dataset.train_count**-0.5
        return {
            GAP_METRIC: 100 * (classifier.accuracy(*splits.train) - classifier.accuracy(*splits.test)),
            _BOUND_TERM: (c5_squared - d_squared) * inverse_sqrt_n,
            _NO_DIVERSITY_TERM: c5_squared * inverse_sqrt_n,
            _SAMPLE_SIZE_TERM: inverse_sqrt_n,
            "diverged": history.diverged,
        }


def _create_jobs(train_counts: Sequence[int]) -> JobGrid:
    jobs = {}
    for width in _PUBLISHED_CORRELATIONS_BY_WIDTH:
        network = Factory(build_glorot_mlp, hidden_widths=[width])
        jobs[f"{width} units"] = {
            f"N = {train_count}": BoundJob(DatasetSpec("mnist", train_count), network, SGD_SCHEDULE)
            for train_count in train_counts
        }
    return jobs


def compute_jackknife_correlations(x: Array, y: Array) -> list[float]:
    """Correlate the (seeds, points) curves `x` and `y` after averaging over the seeds, as the papers do.

    The result has one value per seed. Their mean is that correlation, and their standard error is the jackknife's.
    """

    def compute_correlation(seed_indices: Array) -> float:
        return np.corrcoef(x[seed_indices].mean(0), y[seed_indices].mean(0))[0, 1]

    all_indices = np.arange(len(x))
    with np.errstate(invalid="ignore", divide="ignore"):
        leave_one_out = np.array([compute_correlation(all_indices[all_indices != index]) for index in all_indices])
        return (compute_correlation(all_indices) + (len(x) - 1) * (leave_one_out.mean() - leave_one_out)).tolist()


def _derive_correlations(measurements: Measurements) -> None:
    for setting, method_scores in measurements.scores.items():
        gaps = measurements.stack_sweep_scores(setting, GAP_METRIC)
        for term in (_BOUND_TERM, _SAMPLE_SIZE_TERM, _NO_DIVERSITY_TERM):
            term_values = measurements.stack_sweep_scores(setting, term)
            method_scores[term] = {_CORRELATION_METRIC: compute_jackknife_correlations(term_values, gaps)}


def _create_plots(measurements: Measurements) -> list[Plot]:
    panels = {}
    for setting, jobs in measurements.jobs.items():
        train_counts = [job.dataset.train_count for job in jobs.values()]
        gaps = measurements.stack_sweep_scores(setting, GAP_METRIC).mean(0)
        panels[setting] = {"gap": (train_counts, gaps)}
        for term in (_BOUND_TERM, _SAMPLE_SIZE_TERM):
            values = measurements.stack_sweep_scores(setting, term).mean(0)
            panels[setting][term] = train_counts, gaps.min() + np.ptp(gaps) * (values - values.min()) / np.ptp(values)
    title = "Figure 3.2: the gap, and the terms scaled to its range"
    return [Plot("bound", title, "lines", panels, "training rows", GAP_METRIC, use_log_x=True)]


def _create_claims(setting: str, published_correlation: float) -> list[Claim]:
    published = (0.0, published_correlation)
    return [
        Claim("Figure 3.2", setting, _CORRELATION_METRIC, _BOUND_TERM, 0.0, direction=1, published=published),
        Claim("", setting, _CORRELATION_METRIC, _BOUND_TERM, _SAMPLE_SIZE_TERM),
        Claim("", setting, _CORRELATION_METRIC, _BOUND_TERM, _NO_DIVERSITY_TERM),
    ]


def _create_baselines(setting: str) -> list[Baseline]:
    """Return baselines that require the network to overfit 100 rows and to generalize from 1,000."""
    return [
        Baseline(setting, GAP_METRIC, 15, is_published=False, is_error=False, method="N = 100"),
        Baseline(setting, GAP_METRIC, 15, is_published=False, method="N = 1000"),
    ]


_TRAIN_COUNTS = (100, 250, 500, 1000, 2000, 5000)
_ASSUMPTIONS_NOTE = "The paper states neither the loss nor the training set sizes. This run uses cross-entropy and"
BOUND_EXPERIMENT = Experiment(
    "bound-mnist",
    "The diversity bound follows the generalization gap",
    "Figure 3.2",
    Design(_create_jobs(_TRAIN_COUNTS), f"{_ASSUMPTIONS_NOTE} 100 to 5,000 rows.", seed_count=5),
    [
        claim
        for width, correlation in _PUBLISHED_CORRELATIONS_BY_WIDTH.items()
        for claim in _create_claims(f"{width} units", correlation)
    ],
    [baseline for width in _PUBLISHED_CORRELATIONS_BY_WIDTH for baseline in _create_baselines(f"{width} units")],
    cpu_design=Design(_create_jobs(_TRAIN_COUNTS[:4]), f"There are 3 seeds. {_ASSUMPTIONS_NOTE} 100 to 1,000 rows."),
    create_plots=_create_plots,
    derive_scores=_derive_correlations,
)
