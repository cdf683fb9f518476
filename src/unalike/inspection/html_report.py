"""Render the HTML report of one inspection, or of several side by side."""

from collections.abc import Mapping, Sequence

import pandas as pd

from unalike.inspection import figures
from unalike.inspection.layers import ADDITIONAL_COLUMNS, LABEL_COLUMNS
from unalike.inspection.result import InspectionMeasurements, concatenate_by_layer
from unalike.inspection.summary import format_main_table, format_no_findings_message, summarize_estimate
from unalike.reporting.templates import render_template

_ROLE_LABELS = {"hidden": "hidden units", "features": "final features", "scores": "output", "matrix": "embeddings"}


def _format_table_with_roles(inspection: InspectionMeasurements) -> pd.DataFrame:
    table = format_main_table(inspection)
    table.insert(0, "kind", [_ROLE_LABELS.get(layer.role, layer.role) for layer in inspection.layers.values()])
    return table


def _combine_tables(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    return tables[""] if list(tables) == [""] else concatenate_by_layer(tables)


def render_inspections(
    title: str, inspections: Mapping[str, InspectionMeasurements], differences: Sequence[str] = ()
) -> str:
    """Return the HTML page for `inspections`, which are keyed by model name. A single model has the key ""."""
    main_table = _combine_tables(
        {name: _format_table_with_roles(inspection) for name, inspection in inspections.items()}
    )
    full_table = _combine_tables({name: inspection.table for name, inspection in inspections.items()})
    return render_template(
        "inspection/report.html",
        title=title,
        inspections=inspections,
        differences=differences,
        main_table=main_table.fillna(""),
        additional_table=full_table.filter(ADDITIONAL_COLUMNS + LABEL_COLUMNS),
        spectra_figure=figures.plot_spectra({name: inspection.layers for name, inspection in inspections.items()}),
        figures=figures,
        summarize_estimate=summarize_estimate,
        format_no_findings_message=format_no_findings_message,
    )
