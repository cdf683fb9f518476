"""Format a serialized comparison as the tables and sentences that the terminal and the HTML report share."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from unalike.comparison.reference_models import MAX_REFERENCE_ROW_COUNT
from unalike.comparison.result import SerializedComparison
from unalike.comparison.transfer import REUSE_MEASURES
from unalike.comparison.verdict import BASELINE_METHOD

_REFERENCE_DISPLAY_NAMES = {"linear": "a linear model", "boosting": "gradient boosting"}


def format_settings(settings: dict[str, Any]) -> str:
    """Format the tuned hyperparameters in `settings` as a comma-separated list."""
    return ", ".join(
        f"{name.replace('_', ' ')} {value:g}"
        for name, value in settings.items()
        if name not in ("epochs", "batch_size", "penalty")
    )


def _format_interval(interval: Sequence[float] | None) -> str:
    return f"{100 * interval[0]:+.2f} to {100 * interval[1]:+.2f}" if interval else ""


def format_score_table(results: SerializedComparison) -> list[list[str]]:
    """Return a header row and one row per method and reference model, with scores in percent."""
    rows = [["Method", "Validation", "Test", "vs plain", "95% interval", "Eff. rank"]]
    for name, method in results["methods"].items():
        scores = [f"{100 * fmean(method[key]):.2f}" for key in ("validation_scores", "test_scores")]
        difference = "" if method["role"] == "baseline" else f"{100 * method['difference']:+.2f}"
        interval = _format_interval(method["interval"])
        rows.append([name, *scores, difference, interval, f"{method['effective_rank']:.1f}"])
    for name, reference in results["references"].items():
        scores = [f"{100 * reference[key]:.2f}" for key in ("validation_score", "test_score")]
        rows.append([f"({name})", *scores, "", "", ""])
    return rows


def format_reuse_table(results: SerializedComparison) -> list[list[str]]:
    """Return a header row and one row per method, with its accuracy in percent under each reuse measure."""
    measures = results["reuse"]["measures"]
    rows = [["Reuse", *(REUSE_MEASURES[key].capitalize() for key in measures)]]
    for name in results["methods"]:
        accuracies = [fmean(measure["methods"][name]["test_scores"]) for measure in measures.values()]
        rows.append([name, *(f"{100 * accuracy:.2f}" for accuracy in accuracies)])
    return rows


def _is_no_better_than_constant(results: SerializedComparison) -> bool:
    return results["constant"]["interval"][0] <= 0


def _format_constant_warning(results: SerializedComparison) -> str:
    constant = results["constant"]
    prediction = "majority class" if results["data"]["classes"] else "mean"
    return (
        "The model is no better than a constant predictor, within the precision of the test set. Do not rely on its "
        f"predictions: always predicting the {prediction} scores {100 * constant['test_score']:.2f}, and the model "
        f"scores {100 * constant['lead']:+.2f} points against that (interval {_format_interval(constant['interval'])})."
    )


def _format_recommendation(results: SerializedComparison) -> str:
    name = results["recommended"]
    status = "Saved despite the warning" if _is_no_better_than_constant(results) else "Recommended and saved"
    reason = "it has the largest significant gain over the baseline"
    if name == BASELINE_METHOD:
        reason = "no method significantly beats this baseline"
    leakage_note = "Test rows do not influence this selection."
    if results["data"]["folds"] > 1:
        leakage_note = (
            "The validation rows of one fold are test rows in another, which can bias its test score optimistically."
        )
    settings = format_settings(results["methods"][name]["settings"])
    return f"{status}: {name} ({settings}), because {reason} on the validation rows. {leakage_note}"


def _format_refit_summary(results: SerializedComparison) -> str:
    saved_model = results["saved_model"]
    row_scope = "rows" if saved_model["rows"] == results["data"]["rows"] else "rows outside the test set"
    noise_clause = ", with input noise" if saved_model["input_noise"] else ""
    return (
        f"After scoring, the saved model was retrained from scratch on all {saved_model['rows']:,} {row_scope}, for "
        f"{saved_model['epochs']} epochs{noise_clause}. The scores are those of the compared runs, which used fewer "
        "training rows."
    )


def format_conclusions(results: SerializedComparison) -> list[str]:
    """Return the paragraphs that follow the verdict: warnings, reuse verdicts and the recommendation."""
    paragraphs = [_format_constant_warning(results)] if _is_no_better_than_constant(results) else []
    if reuse := results["reuse"]:
        for measure in ("probe", "neighbour"):
            verdict_text = reuse["measures"][measure]["verdict"]["text"]
            paragraphs.append(f"Reuse on {reuse['name']}, by {REUSE_MEASURES[measure]}. {verdict_text}")
    paragraphs += [_format_recommendation(results), _format_refit_summary(results)]
    for name, reference in results["references"].items():
        if reference["interval"] and reference["interval"][0] > 0:
            paragraphs.append(
                f"A neural network may not suit this data: {_REFERENCE_DISPLAY_NAMES[name]} scores "
                f"{100 * reference['difference']:+.2f} points against the recommended network "
                f"(interval {_format_interval(reference['interval'])})."
            )
    return paragraphs


def format_protocol(results: SerializedComparison) -> list[str]:
    """Return the sentences that describe the splits, the model, the controls and any diverged runs."""
    data_summary, settings = results["data"], results["methods"][BASELINE_METHOD]["settings"]
    split_text = "{train:,} training, {validation:,} validation and {test:,} test rows".format(**data_summary["split"])
    if data_summary["folds"] > 1:
        split_text = f"{data_summary['folds']}-fold cross-validation, tuned per fold, with about {split_text}"
    controls = [name for name, method in results["methods"].items() if method["role"] == "control"]
    lines = [
        f"{data_summary['rows']:,} rows: {split_text}.",
        f"Model: {results['model']}, {settings['epochs']} epochs of AdamW at batch size {settings['batch_size']}, "
        f"{results['seeds']} final seeds. Scores are {results['metric']} in percent.",
        f"Baseline: {BASELINE_METHOD}. Controls, which a diversity method must also beat: {', '.join(controls)}.",
    ]
    if results["references"]:
        is_subsampled = data_summary["split"]["train"] > MAX_REFERENCE_ROW_COUNT
        sample_clause = f", trained on a sample of {MAX_REFERENCE_ROW_COUNT:,} rows" if is_subsampled else ""
        lines.append(
            "Reference models, in parentheses: a linear model and gradient boosting, each the best of three "
            f"settings{sample_clause}."
        )
    if results["label_noise"]:
        lines.append(f"Label noise corrupted {results['label_noise']:.0%} of the training and validation labels.")
    if diverged_count := sum(trial["diverged"] for trial in results["trials"]):
        lines.append(f"{diverged_count} runs diverged. Each is scored at its best epoch before divergence.")
    return lines
