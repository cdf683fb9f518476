"""Format the sentences and tables that the printed report and the HTML report have in common."""

import math
from dataclasses import dataclass

import pandas as pd

from unalike.errors import format_names
from unalike.inspection.layers import MAIN_COLUMNS
from unalike.inspection.result import InspectionMeasurements, map_to_layer_names
from unalike.reporting.plots import strip_common_prefix

# Below this fraction of the FLOPs, the report does not recommend `shrink`.
_MIN_PRUNABLE_FRACTION = 0.01
_MAX_LISTED_LAYERS = 3
_HEADINGS = {"dead_units": "dead", "duplicate_units": "duplicates", "directions_allowed": "allowed"}
_COMPACT_HEADINGS = _HEADINGS | {"duplicate_units": "copies", "mean_cosine": "cosine"}


@dataclass(frozen=True)
class EstimateSummary:
    """The pruning estimate as text.

    Attributes:
        headline: The prunable fraction of the FLOPs, or the statement that there is no estimate.
        detail: The layers that contribute most, or the reason why there is no estimate.
        recommends_shrink: Whether the prunable fraction is large enough to recommend `shrink`.
    """

    headline: str
    detail: str = ""
    recommends_shrink: bool = False


def _format_percent(fraction: float) -> str:
    """Format `fraction` as an integer percentage. A fraction below 1 is never rounded up to 100%."""
    return f"{min(fraction, 0.99) if fraction < 1 else fraction:.0%}"


def summarize_estimate(inspection: InspectionMeasurements) -> EstimateSummary | None:
    """Return the text for the pruning estimate of `inspection`, or None if no estimate was requested."""
    estimate, aliases = inspection.estimate, inspection.layers.aliases
    if estimate is None:
        return None
    if estimate.reason is not None:
        return EstimateSummary("There is no estimate of the redundant FLOPs.", estimate.reason)
    if estimate.flops_fraction < _MIN_PRUNABLE_FRACTION:
        return EstimateSummary(
            f"Less than {_MIN_PRUNABLE_FRACTION:.0%} of this model's FLOPs are redundant on this data."
        )
    unit_fractions = map_to_layer_names(estimate.unit_fraction_by_layer, aliases)
    flops_fractions = map_to_layer_names(estimate.flops_fraction_by_layer, aliases)
    names = sorted(
        (name for name, fraction in flops_fractions.items() if fraction > 0),
        key=flops_fractions.__getitem__,
        reverse=True,
    )
    layer_list = ", ".join(
        f"{name!r} ({_format_percent(unit_fractions[name])} of its units)" for name in names[:_MAX_LISTED_LAYERS]
    )
    count_phrase = f"{len(names)} layers, mainly " if len(names) > _MAX_LISTED_LAYERS else ""
    headline = f"About {_format_percent(estimate.flops_fraction)} of this model's FLOPs are redundant on this data."
    return EstimateSummary(headline, f"The prunable units are in {count_phrase}{layer_list}.", recommends_shrink=True)


def format_no_findings_message(inspection: InspectionMeasurements) -> str:
    """Return the sentence for an inspection without findings, which is conclusive if every layer was assessed."""
    if inspection.unassessed_names:
        return f"The result is inconclusive: {format_names(inspection.unassessed_names)} could not be assessed."
    return "No measured layer is collapsed or has dead or duplicate units on this data."


def format_main_table(inspection: InspectionMeasurements, compact: bool = False) -> pd.DataFrame:
    """Return the main columns of the table, formatted for display. With `compact`, the table fits a terminal."""
    columns = [column for column in inspection.table if column in MAIN_COLUMNS or column == "removable"]
    table = inspection.table[columns].astype(object)
    table["mean_cosine"] = ["n/a" if math.isnan(value) else f"{value:.3f}" for value in table["mean_cosine"]]
    if "removable" in table:
        table["removable"] = ["" if math.isnan(value) else _format_percent(value) for value in table["removable"]]
    if compact:
        table = table.drop(columns="rows").rename(index=strip_common_prefix(list(table.index)))
    return table.rename(columns=_COMPACT_HEADINGS if compact else _HEADINGS)
