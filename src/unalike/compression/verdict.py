"""The verdict on a compressed model, and the step that the user should take next."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import isfinite
from typing import Any, Literal, NamedTuple

from unalike.compression.metric_text import format_headline
from unalike.compression.result import CompressionMeasurements

Status = Literal["ok", "collapsed", "exceeds_limit", "not_smaller", "degraded", "unverified", "not_faster"]

_TITLES: dict[Status, str] = {
    "ok": "is smaller and faster",
    "collapsed": "collapsed",
    "exceeds_limit": "exceeds the limit",
    "not_smaller": "is no smaller",
    "degraded": "is degraded",
    "unverified": "is unverified",
    "not_faster": "is no faster",
}
_MAX_FLOPS_FRACTION = 0.95
# A constant prediction is a collapse only if the teacher predicts other classes for at least this many rows.
_MIN_MINORITY_ROW_COUNT = 3
# Generations are repetitive if this fraction of their bigrams is repeated, and the teacher's is lower by the margin.
_MAX_REPETITION, _REPETITION_MARGIN = 0.5, 0.25


@dataclass(frozen=True)
class _Thresholds:
    """The worst acceptable value of each metric."""

    min_agreement: float
    min_token_agreement: float
    min_positive_agreement: float
    min_accuracy_ratio: float
    max_perplexity_ratio: float
    min_cosine: float
    min_neighbor_overlap: float
    min_rank_correlation: float
    max_change: float


_COLLAPSE_THRESHOLDS = _Thresholds(0.6, 0.4, 0.4, 0.7, 2.0, 0.5, 0.35, 0.5, 0.5)
_DEGRADATION_THRESHOLDS = _Thresholds(0.85, 0.6, 0.75, 0.93, 1.25, 0.85, 0.6, 0.9, 0.25)


class Verdict(NamedTuple):
    """The assessment of a compressed model.

    Attributes:
        status: "ok", or the most serious problem: "collapsed", "exceeds_limit", "not_smaller", "degraded",
            "unverified" or "not_faster".
        title: A heading that names the model's class and its status.
        text: The verdict, with the measurements that support it.
        next_step: What to do with the model.
    """

    status: Status
    title: str
    text: str
    next_step: str


def _find_collapse_symptoms(metrics: dict[str, Any]) -> Iterator[str]:
    """Yield a clause for constant predictions and for repetitive generations."""
    if metrics["task"] != "unknown" and (fractions := metrics.get("majority_fraction")) and fractions["after"] == 1:
        minority_row_count = round((1 - fractions["before"]) * metrics["rows"])
        if minority_row_count >= _MIN_MINORITY_ROW_COUNT:
            class_name = metrics.get("student_majority_class")
            prediction = "makes the same prediction" if class_name is None else f"predicts the class {class_name!r}"
            yield f"it {prediction} for every held-out row"
    if (repetition := metrics.get("repetition")) and repetition["after"] >= max(
        _MAX_REPETITION, repetition["before"] + _REPETITION_MARGIN
    ):
        # Greedy decoding from a few prompts can loop by chance, so a model that predicts as well as before is exempt.
        perplexity = metrics.get("perplexity")
        if perplexity is None or perplexity["after"] > 1.1 * perplexity["before"]:
            yield "its generations are repetitive"


def _find_violations(metrics: dict[str, Any], thresholds: _Thresholds) -> Iterator[str]:
    """Yield a clause for each of one output's `metrics` that is worse than its threshold."""
    if metrics["task"] == "unknown":  # These metrics are conditional on the type, so only the change is assessed.
        return
    perplexity, accuracy = metrics.get("perplexity"), metrics.get("accuracy")
    if perplexity and perplexity["after"] > thresholds.max_perplexity_ratio * perplexity["before"]:
        yield f"its perplexity rose from {perplexity['before']:,.1f} to {perplexity['after']:,.1f}"
    # The accuracy of a teacher that is mostly wrong varies by chance.
    if (
        accuracy
        and accuracy["before"] >= 0.5
        and accuracy["after"] < thresholds.min_accuracy_ratio * accuracy["before"]
    ):
        yield f"its accuracy fell from {accuracy['before']:.1%} to {accuracy['after']:.1%}"
    is_language_model = metrics["task"] == "language_modeling"
    min_agreement = thresholds.min_token_agreement if is_language_model else thresholds.min_agreement
    for name, min_value, template in (
        ("top1_agreement", min_agreement, "its top-1 agreement is only {:.1%}"),
        ("non_background_agreement", thresholds.min_positive_agreement, "its non-background agreement is only {:.1%}"),
        ("positive_agreement", thresholds.min_positive_agreement, "its agreement on positive labels is only {:.1%}"),
        ("cosine", thresholds.min_cosine, "its cosine similarity to the original is only {:.2f}"),
        ("neighbor_overlap", thresholds.min_neighbor_overlap, "its neighbour overlap is only {:.1%}"),
        ("rank_correlation", thresholds.min_rank_correlation, "its rank correlation is only {:.2f}"),
    ):
        if (value := metrics.get(name)) is not None and value < min_value:
            yield template.format(value)


def _describe_quality_loss(result: CompressionMeasurements, thresholds: _Thresholds) -> str:
    """Return the clauses for all metrics of `result` that violate `thresholds`, or "" if there are none."""
    clauses = []
    for output_name, metrics in result.metrics.items():
        symptoms = _find_collapse_symptoms(metrics) if thresholds is _COLLAPSE_THRESHOLDS else ()
        suffix = f" (output {output_name!r})" if len(result.metrics) > 1 else ""
        clauses += [clause + suffix for clause in (*symptoms, *_find_violations(metrics, thresholds))]
    if not isfinite(result.change):
        clauses.insert(0, "its outputs are not finite")
    elif not clauses and result.change > thresholds.max_change:
        clauses.append(f"its output changed by {result.change:.2g}")
    return ", and ".join(clauses[:2])


def _describe_missing_evidence(result: CompressionMeasurements) -> str:
    """Return a clause if the teacher predicts nothing but the background or one class on the test split, or ""."""
    for metrics in result.metrics.values():
        if metrics.get("non_background_agreement", 0) is None:
            return f"the original predicts the background class {metrics['background_class']!r} for every held-out row"
        if metrics.get("positive_agreement", 0) is None:
            return "the original predicts no positive label for any held-out row"
        if metrics["task"] == "classification" and metrics.get("majority_fraction", {}).get("before") == 1:
            return "the original predicts the same class for every held-out row"
    return ""


def _suggest_larger_model(result: CompressionMeasurements) -> str:
    if result.limit is not None:
        return f"Do not deploy it. Run shrink again with a max_change below {result.limit:g}, or with more data."
    return (
        f"Do not deploy it. Run shrink again with more data and a flops above {result.flops_kept:.2g}, or pass "
        "max_change instead of flops to let shrink select the size."
    )


def _select_verdict(result: CompressionMeasurements) -> tuple[Status, str, str]:
    """Return the status of `result`, the clause that supports it, and the next step."""
    size_text = f"it has {result.flops_kept:.0%} of the FLOPs"
    larger_target = "a smaller flops" if result.limit is None else f"more data or a max_change above {result.limit:g}"
    if result.flops_kept == 1 and result.limit is not None:
        reason = f"it is an unchanged copy. Nothing could be pruned within max_change={result.limit:g}"
        return "not_smaller", reason, f"Keep the original, or run shrink again with {larger_target}."
    if reason := _describe_quality_loss(result, _COLLAPSE_THRESHOLDS):
        return "collapsed", reason, _suggest_larger_model(result)
    if result.limit is not None and result.loss > result.limit:
        measurement = "its held-out change is" if result.score is None else "your score fell by"
        reason = f"{measurement} {result.loss:.3g}, above max_change={result.limit:g}"
        next_step = "Unless that loss is acceptable, run shrink again with more data or a smaller max_change."
        return "exceeds_limit", reason, next_step
    if result.flops_kept > _MAX_FLOPS_FRACTION:
        reason = f"{size_text} and {result.parameters.after / result.parameters.before:.0%} of the parameters"
        return "not_smaller", reason, f"Keep the original, or run shrink again with {larger_target}."
    # A model within max_change has the quality that the user requested.
    if result.limit is None and (reason := _describe_quality_loss(result, _DEGRADATION_THRESHOLDS)):
        next_step = f"Unless that loss is acceptable, run shrink again with a flops above {result.flops_kept:.2g}."
        return "degraded", reason, next_step
    if reason := _describe_missing_evidence(result):
        return "unverified", reason, "Run shrink again on data that contains the classes that the model must detect."
    headline = format_headline(result)
    if not result.is_faster:
        next_step = (
            f"Keep the original unless you need the smaller file. Or run shrink again with {larger_target}, on the "
            "device and at the batch size of your deployment."
        )
        lower_bound, upper_bound = result.speedup_interval
        speed_text = f"{result.speedup:.2f}x, 95% interval {lower_bound:.2f} to {upper_bound:.2f}"
        return "not_faster", f"{size_text} and {headline}, but no clear speed-up ({speed_text})", next_step
    reason = f"{size_text}, runs {result.speedup:.1f}x as fast, and has {headline}"
    return "ok", reason, "Evaluate it on your own test set, then export it."


def assess_compression(result: CompressionMeasurements) -> Verdict:
    """Return the verdict on `result`. If there are several problems, it names the most serious one."""
    status, reason, next_step = _select_verdict(result)
    title = f"The compressed {type(result.model).__name__} {_TITLES[status]}"
    return Verdict(status, title, f"{title}: {reason}.", next_step)
