"""Compute a verdict from test scores, and a recommended method from validation scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from unalike.arrays import Array
from unalike.comparison.statistics import ALPHA, PairedScores

BASELINE_METHOD = "plain"
# The validation gain, in standard errors, that justifies a method's additional hyperparameter.
_MIN_GAIN_IN_STANDARD_ERRORS = 2.0

Outcome = Literal["helps", "controls-match", "control-helps", "hurts", "no-difference", "too-few-seeds"]


@dataclass(frozen=True)
class Verdict:
    """The conclusion of the significance tests on the test scores.

    Attributes:
        outcome: "helps", "controls-match", "control-helps", "hurts", "no-difference" or "too-few-seeds".
        method: The method to which `outcome` refers, or None.
        intervals: The simultaneous 95% confidence interval of each method's score minus the baseline's.
        controls: The methods that a diversity method must beat in addition to the baseline.
    """

    outcome: Outcome
    method: str | None
    intervals: dict[str, tuple[float, float]]
    controls: Sequence[str]

    @property
    def text(self) -> str:
        """The verdict as a sentence."""
        gain_text = bound_text = ""
        if self.method is not None:
            low, high = self.intervals[self.method]
            interval_text = f"interval {100 * low:+.2f} to {100 * high:+.2f}"
            gain_text = f"{self.method} scores {50 * (low + high):+.2f} points against the baseline ({interval_text})"
        if upper_bounds := [high for name, (_, high) in self.intervals.items() if name not in self.controls]:
            bound_text = f" A gain from diversity of over {100 * max(upper_bounds):.2f} points is unlikely."
        return {
            "helps": f"Diversity helps: {gain_text}, and also beats every control.",
            "controls-match": (
                f"Diversity beats the baseline, but not the best control: {gain_text}, "
                "with no significant gain over that control."
            ),
            "control-helps": f"No detectable difference in favour of diversity, but a control helps: {gain_text}.",
            "hurts": f"Diversity hurts: every diversity method is below the baseline. At best, {gain_text}.",
            "no-difference": f"No detectable difference: no method significantly beats the tuned baseline.{bound_text}",
            "too-few-seeds": "No verdict: one seed gives no estimate of the seed variance. Use --seeds 2 or more.",
        }[self.outcome]


def compute_verdict(
    scores: Mapping[str, Array],
    controls: Sequence[str],
    folds: Array | None = None,
    clusters: Array | None = None,
    score_resolution: float = 1.0,
) -> Verdict:
    """Test each method's (seeds, rows) `scores` against those of the first method and of `controls`.

    `folds`, `clusters` and `score_resolution` are passed to `PairedScores`.
    """
    baseline, *methods = scores
    if len(scores[baseline]) < 2:
        return Verdict("too-few-seeds", None, {}, controls)
    paired_scores = PairedScores(scores, folds, clusters, score_resolution)
    methods.sort(key=lambda name: -scores[name].mean())
    intervals = {
        name: paired_scores.estimate_difference(name, baseline).compute_interval(len(methods)) for name in methods
    }
    diversity_methods = [name for name in methods if name not in controls]
    significant_methods = [name for name in methods if intervals[name][0] > 0]

    def is_better_than_controls(name: str) -> bool:
        # All of these tests must pass, so they need no correction for the number of controls.
        estimates = (paired_scores.estimate_difference(name, control) for control in controls)
        return all(estimate.mean > estimate.compute_margin(ALPHA / len(diversity_methods)) for estimate in estimates)

    significant_diversity_methods = [name for name in significant_methods if name in diversity_methods]
    methods_by_outcome: list[tuple[Outcome, list[str]]] = [
        ("helps", [name for name in significant_diversity_methods if is_better_than_controls(name)]),
        ("controls-match", significant_diversity_methods),
        ("control-helps", significant_methods),
        ("hurts", diversity_methods if all(intervals[name][1] < 0 for name in diversity_methods) else []),
    ]
    for outcome, matching_methods in methods_by_outcome:
        if matching_methods:
            return Verdict(outcome, matching_methods[0], intervals, controls)
    return Verdict("no-difference", None, intervals, controls)


def recommend_method(scores: Mapping[str, Array], folds: Array | None = None, clusters: Array | None = None) -> str:
    """Return the best method in (seeds, rows) validation `scores` that beats the baseline by two standard errors.

    If there is no such method, or only one seed, return the baseline.
    """
    if len(scores[BASELINE_METHOD]) < 2:
        return BASELINE_METHOD
    paired_scores = PairedScores(scores, folds, clusters)
    gains = {
        name: paired_scores.estimate_difference(name, BASELINE_METHOD) for name in scores if name != BASELINE_METHOD
    }
    eligible_methods = [
        name for name, gain in gains.items() if gain.mean > _MIN_GAIN_IN_STANDARD_ERRORS * gain.standard_error
    ]
    return max(eligible_methods, key=lambda name: gains[name].mean, default=BASELINE_METHOD)
