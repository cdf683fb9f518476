"""Evaluate each claim against the measured scores and assign it a verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unalike.arrays import Array
from unalike.comparison.statistics import DifferenceEstimate
from unalike.reproductions.baselines import Baseline, MethodScores, count_diverged_seeds, get_seed_values
from unalike.reproductions.experiment import Claim, Experiment, Scores
from unalike.reproductions.methods import BASELINE_METHOD

REPRODUCED, NOT_REPRODUCED, INCONCLUSIVE = "reproduced", "not reproduced", "inconclusive"
COLLAPSED, DIVERGED, NOT_TESTED = "collapsed", "diverged", "not tested"
VERDICTS = (REPRODUCED, NOT_REPRODUCED, INCONCLUSIVE, COLLAPSED, DIVERGED, NOT_TESTED)
#: The verdict of a comparison that is not in the paper.
EXTRA = "extra"


@dataclass(frozen=True)
class ClaimResult:
    """A claim with the measured means and the paired 95% confidence interval of the method minus the baseline.

    A value that cannot be computed is NaN. `diverged_count` is the number of seeds on which the method diverged.
    """

    claim: Claim
    baseline_mean: float
    method_mean: float
    interval_low: float
    interval_high: float
    diverged_count: int
    verdict: str


def classify_interval(claim: Claim, low: float, high: float) -> str:
    """Return the verdict of `claim` that follows from the confidence interval [`low`, `high`] alone.

    The claim is reproduced if the interval excludes zero in the claimed direction. It is not reproduced if the interval
    excludes the published effect or, without published values, every effect in the claimed direction.
    """
    if not claim.direction:
        return EXTRA
    min_effect, max_effect = sorted((claim.direction * low, claim.direction * high))
    if min_effect > 0:
        return REPRODUCED
    if claim.published is None:
        return NOT_REPRODUCED if max_effect <= 0 else INCONCLUSIVE
    return NOT_REPRODUCED if max_effect < abs(claim.published[1] - claim.published[0]) else INCONCLUSIVE


def _compute_paired_interval(values: Array, baseline_values: Array) -> tuple[float, float]:
    """Return Student's 95% confidence interval of the mean of `values - baseline_values`, or NaN if it is undefined."""
    if len(values) < 2 or baseline_values.shape not in ((), values.shape):
        return math.nan, math.nan
    differences = values - baseline_values
    if not np.isfinite(differences).all():
        return math.nan, math.nan
    standard_error = float(differences.std(ddof=1)) / math.sqrt(len(values))
    return DifferenceEstimate(float(differences.mean()), standard_error, len(values) - 1).compute_interval(1)


def _detect_training_failure(method: str, scores: MethodScores, baselines: Sequence[Baseline]) -> str | None:
    """Return `DIVERGED` or `COLLAPSED` if `method` failed to train, and None otherwise."""
    if count_diverged_seeds(scores, method):
        return DIVERGED
    return COLLAPSED if any(baseline.has_collapsed(scores, method) for baseline in baselines) else None


def _evaluate_guard_metric(claim: Claim, scores: MethodScores, baselines: Sequence[Baseline]) -> str:
    """Return the verdict of a claim whose gap decreased. Underfitting decreases it too, so the error must not rise."""
    guard_baseline = next(baseline for baseline in baselines if baseline.metric == claim.guard_metric)
    sign = 1 if guard_baseline.is_error else -1
    method_errors, baseline_errors = (
        sign * get_seed_values(scores, str(name), guard_baseline.metric) for name in (claim.method, claim.baseline)
    )
    if method_errors.mean() <= baseline_errors.mean():
        return REPRODUCED
    min_increase, _ = _compute_paired_interval(method_errors, baseline_errors)
    return NOT_REPRODUCED if min_increase > 0 else INCONCLUSIVE


def _determine_verdict(
    claim: Claim, low: float, high: float, scores: MethodScores, baselines: Sequence[Baseline]
) -> str:
    has_valid_baselines = bool(baselines) and all(baseline.is_valid(scores) for baseline in baselines)
    if not has_valid_baselines or (
        isinstance(claim.baseline, str) and _detect_training_failure(claim.baseline, scores, baselines)
    ):
        return NOT_TESTED if claim.direction else EXTRA
    verdict = _detect_training_failure(claim.method, scores, baselines) or classify_interval(claim, low, high)
    return _evaluate_guard_metric(claim, scores, baselines) if verdict == REPRODUCED and claim.guard_metric else verdict


def _evaluate_claim(claim: Claim, scores: MethodScores, experiment: Experiment) -> ClaimResult:
    values = get_seed_values(scores, claim.method, claim.metric)
    if isinstance(claim.baseline, str):
        baseline_values = get_seed_values(scores, claim.baseline, claim.metric)
    else:
        baseline_values = np.array(claim.baseline)
    low, high = _compute_paired_interval(values, baseline_values)
    baselines = [baseline for baseline in experiment.baselines if baseline.setting == claim.setting]
    verdict = _determine_verdict(claim, low, high, scores, baselines)
    diverged_count = count_diverged_seeds(scores, claim.method)
    return ClaimResult(claim, float(baseline_values.mean()), float(values.mean()), low, high, diverged_count, verdict)


def evaluate_claims(experiment: Experiment, scores: Scores) -> list[ClaimResult]:
    """Return a result for each claim whose methods are in `scores`, grouped by setting and metric.

    A method that occurs in no directional claim is additionally compared with `BASELINE_METHOD`.
    """
    scored_keys = {(setting, method) for setting, method_scores in scores.items() for method in method_scores}
    scored_claims = [
        claim
        for claim in experiment.claims
        if all((claim.setting, name) in scored_keys for name in (claim.method, claim.baseline) if isinstance(name, str))
    ]
    claimed_methods = {
        name for claim in experiment.claims for name in (claim.method, claim.baseline) if claim.direction
    }
    ordered_claims = []
    for setting, metric in dict.fromkeys((claim.setting, claim.metric) for claim in scored_claims):
        group = [claim for claim in scored_claims if (claim.setting, claim.metric) == (setting, metric)]
        ordered_claims += [claim for claim in group if claim.direction]
        if BASELINE_METHOD in scores[setting]:
            ordered_claims += [
                Claim("", setting, metric, method)
                for method, metric_scores in scores[setting].items()
                if method not in {*claimed_methods, BASELINE_METHOD} and metric in metric_scores
            ]
        ordered_claims += [claim for claim in group if not claim.direction]
    return [_evaluate_claim(claim, scores[claim.setting], experiment) for claim in ordered_claims]
