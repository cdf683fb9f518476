"""Format the content of a reproduction's results.json as text and tables."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from unalike.reproductions.baselines import Baseline, MethodScores
from unalike.reproductions.experiment import Experiment
from unalike.reproductions.verdicts import EXTRA, VERDICTS, ClaimResult, evaluate_claims

_CLAIM_HEADINGS = ["Source", "Method", "Baseline", "Published", "Measured", "Difference (95% CI)", "Verdict"]
_BASELINE_HEADINGS = ["Source", "Setting", "Method", "Metric", "Published", "Threshold", "Measured", "Valid"]
_SMOKE_SUMMARY = "This was a smoke test on synthetic data. It shows that the code runs, and its scores are meaningless."
#: Replaces each verdict in a smoke test.
_NOT_EVALUATED = "not evaluated"


def _format_number(value: float, decimal_count: int, sign_option: str = "") -> str:
    if not math.isfinite(value):
        return "none"
    return f"{value:{sign_option}.2g}" if abs(value) >= 1e5 else f"{value:{sign_option}.{decimal_count}f}"


def _format_claim_row(result: ClaimResult, show_verdict: bool) -> list[str]:
    claim = result.claim
    decimal_count = 2 if "%" in claim.metric or "points" in claim.metric or abs(result.baseline_mean) >= 5 else 4
    is_paired = isinstance(claim.baseline, str)

    def format_pair(baseline_value: float, method_value: float) -> str:
        values = (baseline_value, method_value) if is_paired else (method_value,)
        return " to ".join(_format_number(value, decimal_count) for value in values)

    difference, low, high = (
        _format_number(value, decimal_count, "+")
        for value in (result.method_mean - result.baseline_mean, result.interval_low, result.interval_high)
    )
    divergence_note = f" ({result.diverged_count} diverged)" if result.diverged_count else ""
    return [
        claim.source,
        claim.method,
        str(claim.baseline) if is_paired else f"{claim.baseline:g}",
        format_pair(*claim.published) if claim.published else {1: "higher", -1: "lower", 0: ""}[claim.direction],
        format_pair(result.baseline_mean, result.method_mean) + divergence_note,
        "none" if math.isnan(result.interval_low) else f"{difference} ({low} to {high})",
        result.verdict if show_verdict else _NOT_EVALUATED if claim.direction else EXTRA,
    ]


def _format_baseline_row(baseline: Baseline, scores: MethodScores, show_verdict: bool) -> list[str]:
    validity = "yes" if baseline.is_valid(scores) else "no"
    return [
        "the paper" if baseline.is_published else "sanity check",
        baseline.setting,
        baseline.method,
        baseline.metric,
        f"{baseline.reference_score:.4g}" if baseline.is_published else "",
        f"{'at most' if baseline.is_error else 'at least'} {baseline.threshold:.4g}",
        f"{baseline.compute_mean_score(scores):.4g}",
        validity if show_verdict else _NOT_EVALUATED,
    ]


def build_tables(experiment: Experiment, results: Mapping[str, Any]) -> dict[str, list[list[str]]]:
    """Return the baseline table and one claim table per setting and metric, by title. Row 0 holds the headings."""
    scores, show_verdict = results["scores"], results["scale"] != "smoke"
    baseline_rows = [
        _format_baseline_row(baseline, scores[baseline.setting], show_verdict)
        for baseline in experiment.baselines
        if baseline.setting in scores
    ]
    tables = {"Baselines": [_BASELINE_HEADINGS, *baseline_rows]}
    for claim_result in evaluate_claims(experiment, scores):
        title = f"{claim_result.claim.setting}: {claim_result.claim.metric}"
        tables.setdefault(title, [_CLAIM_HEADINGS]).append(_format_claim_row(claim_result, show_verdict))
    return tables


def _count_verdicts(experiment: Experiment, results: Mapping[str, Any]) -> dict[str, int]:
    """Return the number of directional claims with each verdict, and the number that were not run."""
    claim_results = evaluate_claims(experiment, results["scores"])
    counter = Counter(result.verdict for result in claim_results if result.claim.direction)
    verdict_counts = {verdict: counter[verdict] for verdict in VERDICTS}
    claim_count = sum(bool(claim.direction) for claim in experiment.claims)
    return verdict_counts | {"not run": claim_count - sum(verdict_counts.values())}


def format_summary(experiment: Experiment, results: Mapping[str, Any]) -> str:
    """Return a sentence that states how many claims received each verdict."""
    if results["scale"] == "smoke":
        return _SMOKE_SUMMARY
    phrases = [f"{count} {verdict}" for verdict, count in _count_verdicts(experiment, results).items() if count]
    return f"Claims: {', '.join(phrases)}."


def describe_setup(experiment: Experiment, results: Mapping[str, Any]) -> Sequence[str]:
    """Return lines that state the scale, the deviations from the paper, the data and the tuned hyperparameters."""
    precision = ", under bfloat16 autocast" if results["bf16"] else ""
    time_unit = "minutes of one core" if results["device"] == "cpu" else f"minutes on {results['device']}"
    lines = [
        f"Scale `{results['scale']}`: {results['seeds']} seeds, {results['minutes']:g} {time_unit}{precision}.",
        f"Deviations from the paper: {experiment.get_design(results['scale']).deviations}",
    ]
    items_by_label = {"Data": results["data"], "Selected on the validation set": results["chosen"]}
    return lines + [f"{label}: {'; '.join(items)}." for label, items in items_by_label.items() if items]
