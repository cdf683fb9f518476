"""Define the score that a baseline must reach before the claims of its setting are evaluated."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from unalike.arrays import Array
from unalike.reproductions.methods import BASELINE_METHOD

#: The value of each seed in one setting, by method and metric.
MethodScores = Mapping[str, Mapping[str, list[float]]]

#: The maximum ratio of a valid baseline's error to the published error.
MAX_ERROR_RATIO = 1.25


def get_seed_values(scores: MethodScores, method: str, metric: str) -> Array:
    """Return each seed's value of `metric` for `method`. A missing metric and a JSON null become NaN."""
    return np.array(scores.get(method, {}).get(metric, [None]), float)


def count_diverged_seeds(scores: MethodScores, method: str) -> int:
    """Return the number of seeds on which the training of `method` diverged."""
    return int(sum(scores.get(method, {}).get("diverged", [])))


@dataclass(frozen=True)
class Baseline:
    """A method whose mean test score shows whether `setting` was trained about as well as in the paper.

    Args:
        setting: The name of the setting.
        metric: The name of the metric.
        reference_score: The published score if `is_published`, and otherwise the threshold for validity.
        is_published: Whether `reference_score` comes from the paper.
        is_error: Whether lower is better. A published score that is not an error must be an accuracy in percent.
        method: The name of the method.
        random_guess_score: The score of a model that ignores its input, or None if that is unknown.
    """

    setting: str
    metric: str
    reference_score: float
    is_published: bool = True
    is_error: bool = True
    method: str = BASELINE_METHOD
    random_guess_score: float | None = None

    @property
    def threshold(self) -> float:
        """The worst mean score at which the baseline is valid."""
        if not self.is_published:
            return self.reference_score
        if self.is_error:
            return MAX_ERROR_RATIO * self.reference_score
        # A limit on the error alone would let a published accuracy of 29% fall to 11%.
        return max(100 - MAX_ERROR_RATIO * (100 - self.reference_score), self.reference_score / MAX_ERROR_RATIO)

    def compute_mean_score(self, scores: MethodScores) -> float:
        """Return the mean of `metric` over the seeds, which is NaN if any seed lacks it."""
        return float(get_seed_values(scores, self.method, self.metric).mean())

    def is_valid(self, scores: MethodScores) -> bool:
        """Return whether the mean score meets `threshold` and no seed diverged."""
        mean_score = self.compute_mean_score(scores)
        meets_threshold = mean_score <= self.threshold if self.is_error else mean_score >= self.threshold
        return meets_threshold and not count_diverged_seeds(scores, self.method)

    def has_collapsed(self, scores: MethodScores, method: str) -> bool:
        """Return whether the mean score of `method` is closer to `random_guess_score` than to this baseline's."""
        if self.random_guess_score is None:
            return False
        method_margin = float(get_seed_values(scores, method, self.metric).mean()) - self.random_guess_score
        return method_margin / (self.compute_mean_score(scores) - self.random_guess_score) < 0.5
