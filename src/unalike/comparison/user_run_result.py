"""The measurements of `compare_runs`, and the verdict on scores in the user's own unit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from unalike.arrays import Array
from unalike.comparison.result import FORMAT_VERSION, serialize_scores
from unalike.comparison.verdict import Verdict, compute_verdict
from unalike.version import __version__


@dataclass(frozen=True)
class RunVerdict(Verdict):
    """A `Verdict` on user-defined methods, which are untuned and need not be diversity penalties.

    Attributes:
        baseline: The name of the method against which the others are compared.
        higher_is_better: Whether a higher score is better.
    """

    baseline: str
    higher_is_better: bool

    @property
    def text(self) -> str:
        """The verdict as a sentence."""
        if self.outcome == "too-few-seeds":
            return "No verdict: it requires at least two seeds, and scalar scores must vary with the seed."
        if self.method is None:
            intervals = [interval for name, interval in self.intervals.items() if name not in self.controls]
            max_gain = max(high if self.higher_is_better else -low for low, high in intervals)
            return (
                f"No detectable difference: no method significantly beats {self.baseline}. "
                f"A gain of over {max_gain:.3g} is unlikely."
            )
        low, high = self.intervals[self.method]
        gain_text = f"{(low + high) / 2:+.3g} against {self.baseline} (interval {low:+.3g} to {high:+.3g})"
        control_clause = ", and also beats every control" if self.controls else ""
        return {
            "helps": f"{self.method} helps: it scores {gain_text}{control_clause}.",
            "controls-match": f"{self.method} scores {gain_text}, but does not significantly beat every control.",
            "control-helps": f"Only a control helps: {self.method} scores {gain_text}.",
            "hurts": f"Every method other than the controls hurts: the best, {self.method}, scores {gain_text}.",
        }[self.outcome]


def _has_seed_variance(scores: Mapping[str, Array]) -> bool:
    return any((method_scores != method_scores[0]).any() for method_scores in scores.values())


def compute_run_verdict(
    scores: Mapping[str, Array], controls: Sequence[str], higher_is_better: bool = True, clusters: Array | None = None
) -> RunVerdict:
    """Test each method's (seeds, rows) `scores` against those of the first method. Scalar scores count as one row."""
    baseline = next(iter(scores))
    if scores[baseline].shape[1] == 1 and not _has_seed_variance(scores):
        return RunVerdict("too-few-seeds", None, {}, controls, baseline, higher_is_better)
    score_spacings = np.diff(np.unique(list(scores.values())))
    score_resolution = float(score_spacings.min()) if len(score_spacings) else 1.0
    oriented_scores = scores if higher_is_better else {name: -method_scores for name, method_scores in scores.items()}
    verdict = compute_verdict(oriented_scores, controls, clusters=clusters, score_resolution=score_resolution)
    intervals = verdict.intervals
    if not higher_is_better:
        intervals = {name: (-high, -low) for name, (low, high) in intervals.items()}
    return RunVerdict(verdict.outcome, verdict.method, intervals, controls, baseline, higher_is_better)


class RunComparisonMeasurements:
    """The data of a `RunComparison`, which documents the attributes."""

    def __init__(
        self,
        scores: dict[str, Array],
        controls: Sequence[str],
        metric: str,
        higher_is_better: bool,
        clusters: Array | None,
    ) -> None:
        self.scores, self.metric = scores, metric
        self.verdict = compute_run_verdict(scores, controls, higher_is_better, clusters)
        self._seed_count, self._row_count = scores[self.verdict.baseline].shape
        results_by_method = serialize_scores(scores, self.verdict)["methods"]
        table = pd.DataFrame.from_dict(results_by_method, orient="index").rename_axis("method")
        table["test"] = table["test_scores"].map(np.mean)
        table[["low", "high"]] = [self.verdict.intervals.get(name, (np.nan, np.nan)) for name in scores]
        self.table = table[["role", "test", "difference", "low", "high"]]
        self.notes = self._create_notes()

    def _create_notes(self) -> list[str]:
        direction = "higher" if self.verdict.higher_is_better else "lower"
        notes = [f"Each method ran on {self._seed_count} seed(s), untuned. A {direction} {self.metric} is better."]
        if self._row_count == 1:
            notes.append(
                "Each run returned a scalar, so the intervals cover only the variance between seeds, and the verdict "
                "applies to this test set. Return one score per test row to also cover the variance between rows."
            )
        else:
            notes.append(f"The intervals cover the variance between seeds and between {self._row_count:,} test rows.")
        if self._seed_count > 1 and not _has_seed_variance(self.scores):
            notes.append("Every seed gave the same scores. Check whether the training function sets a fixed seed.")
        if self.verdict.outcome == "helps" and not self.verdict.controls:
            notes.append("No control ran, so a standard regularizer such as dropout might give the same gain.")
        return notes

    def to_dict(self) -> dict[str, Any]:
        """Return the content of results.json."""
        return {
            "format": FORMAT_VERSION,
            "version": __version__,
            **serialize_scores(self.scores, self.verdict),
            "metric": self.metric,
            "higher_is_better": self.verdict.higher_is_better,
            "seeds": self._seed_count,
            "rows": self._row_count,
            "notes": list(self.notes),
        }
