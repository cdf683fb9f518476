"""The sentences that state a compressed model's task metrics."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from unalike.compression.result import CompressionMeasurements

_MIN_CLASS_ROW_COUNT = 5
_MAX_LISTED_COUNT = 5
_MAX_OUTPUT_COUNT = 4


def _format_top1_agreement(metrics: dict[str, Any], by_class: pd.DataFrame | None) -> str:
    agreement = metrics["top1_agreement"]
    if metrics["task"] == "unknown":
        return f"If the output is class scores, top-1 agreement with the original is {agreement:.1%}."
    text = f"Top-1 agreement with the original is {agreement:.1%}"
    if metrics["task"] == "language_modeling":  # In a vocabulary, the lowest agreement is sampling noise.
        return f"{text} on {metrics['rows']:,} tokens."
    if by_class is not None:
        below_average = by_class[(by_class.rows >= _MIN_CLASS_ROW_COUNT) & (by_class.agreement < agreement)]
        if len(below_average):
            text += (
                f". It is lowest for the class {below_average.index.tolist()[0]!r}: "
                f"{below_average.agreement.iloc[0]:.0%} of {below_average.rows.iloc[0]:,} rows"
            )
    return f"{text}."


def _format_non_background_agreement(metrics: dict[str, Any]) -> str:
    background_name, row_counts = repr(metrics["background_class"]), metrics["non_background_rows"]
    if metrics["non_background_agreement"] is None:
        return (
            f"The original predicts the background class {background_name} for all {metrics['rows']:,} held-out rows, "
            f"so agreement on the other classes is unknown. The compressed model predicts them for "
            f"{row_counts['after']:,} rows."
        )
    return (
        f"Agreement on the non-background classes (all except {background_name}) is "
        f"{metrics['non_background_agreement']:.1%}. The original predicts them for {row_counts['before']:,} of "
        f"{metrics['rows']:,} rows, and the compressed model for {row_counts['after']:,}."
    )


def _format_worst_values(values_by_name: dict[str, float], number_format: str, *, is_descending: bool) -> str:
    items = sorted(values_by_name.items(), key=lambda item: item[1], reverse=is_descending)
    text = ", ".join(f"{value:{number_format}} for {name!r}" for name, value in items[:_MAX_LISTED_COUNT])
    return text + (f", and {len(items) - _MAX_LISTED_COUNT:,} more" if len(items) > _MAX_LISTED_COUNT else "")


def _format_label_agreement(metrics: dict[str, Any]) -> str:
    text = (
        f"Per-label agreement with the original is {metrics['label_agreement']:.1%}, and all labels agree in "
        f"{metrics['exact_match_agreement']:.1%} of the rows."
    )
    if metrics["positive_agreement"] is not None:
        text += f" Where either model predicts a positive, they agree on {metrics['positive_agreement']:.1%}."
    listing = _format_worst_values(metrics["agreement_by_label"], ".1%", is_descending=False)
    return f"{text} By label, lowest first: {listing}."


def _format_class_metrics(metrics: dict[str, Any], by_class: pd.DataFrame | None) -> Iterator[str]:
    if "background_class" in metrics:
        yield _format_non_background_agreement(metrics)
    if "top1_agreement" in metrics and metrics.get("non_background_agreement", 0) is not None:
        yield _format_top1_agreement(metrics, by_class)
    if accuracy := metrics.get("accuracy"):
        is_partly_labeled = metrics["labeled_rows"] < metrics["rows"]
        rows_text = f"the {metrics['labeled_rows']:,} labelled rows" if is_partly_labeled else "those samples"
        yield f"Accuracy on {rows_text} went from {accuracy['before']:.1%} to {accuracy['after']:.1%}."
    if "label_agreement" in metrics:
        yield _format_label_agreement(metrics)
    if accuracy := metrics.get("label_accuracy"):
        yield f"Per-label accuracy went from {accuracy['before']:.1%} to {accuracy['after']:.1%}."


def _format_output_metrics(metrics: dict[str, Any], by_class: pd.DataFrame | None) -> Iterator[str]:
    if perplexity := metrics.get("perplexity"):
        yield f"Perplexity went from {perplexity['before']:,.1f} to {perplexity['after']:,.1f}."
    yield from _format_class_metrics(metrics, by_class)
    if generation := metrics.get("generation"):
        yield f"Greedy generation from the prompt {generation['prompt']!r}:" if generation["prompt"] else "Generation:"
        yield f"  Original:   {generation['before']!r}"
        yield f"  Compressed: {generation['after']!r}"
    if "cosine" in metrics:
        yield f"The mean cosine similarity to the original's embeddings is {metrics['cosine']:.3f}."
    if "neighbor_overlap" in metrics:
        yield (
            f"The top-{metrics['neighbor_count']} neighbour overlap among {metrics['rows']:,} held-out samples is "
            f"{metrics['neighbor_overlap']:.1%}."
        )
    if "rank_correlation" in metrics:
        yield (
            f"The Spearman rank correlation with the original's scores is {metrics['rank_correlation']:.3f} over "
            f"{metrics['rows']:,} held-out samples."
        )
    if fractions := metrics.get("unexplained_variance"):
        subject = "If the output is real values, the" if metrics["task"] == "unknown" else "The"
        if len(fractions) == 1:
            yield f"{subject} unexplained variance is {max(fractions.values()):.2%}."
        else:
            listing = _format_worst_values(fractions, ".2%", is_descending=True)
            yield f"{subject} unexplained variance by column, highest first, is {listing}."


def format_metrics(result: CompressionMeasurements) -> list[str]:
    """Return the paragraphs on the task metrics of `result`, labelled by output name if there are several outputs."""
    paragraphs = []
    for index, (output_name, metrics) in enumerate(list(result.metrics.items())[:_MAX_OUTPUT_COUNT]):
        sentences = list(_format_output_metrics(metrics, None if index else result.by_class))
        if sentences and len(result.metrics) > 1:
            sentences[0] = f"Output {output_name!r}: {sentences[0]}"
        paragraphs += sentences
    if len(result.metrics) > _MAX_OUTPUT_COUNT:
        paragraphs.append(f"`metrics` has the other {len(result.metrics) - _MAX_OUTPUT_COUNT} outputs.")
    return paragraphs


def format_headline(result: CompressionMeasurements) -> str:
    """Return a noun phrase with the main task metric of the output that changed most, or else with the change."""
    metrics = result.metrics.get(result.output, {"task": "unknown"})
    if perplexity := metrics.get("perplexity"):
        return f"a perplexity of {perplexity['after']:,.1f} against the original's {perplexity['before']:,.1f}"
    for name, template in (
        ("non_background_agreement", "{:.1%} agreement on the non-background classes"),
        ("top1_agreement", "{:.1%} top-1 agreement"),
        ("label_agreement", "{:.1%} per-label agreement"),
        ("neighbor_overlap", "{:.1%} neighbour overlap"),
        ("rank_correlation", "a rank correlation of {:.3f}"),
    ):
        if metrics["task"] != "unknown" and metrics.get(name) is not None:
            return template.format(metrics[name])
    return f"a change of {result.change:.2g}"
