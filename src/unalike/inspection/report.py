"""The result classes that users receive, which add text, figures and HTML to the measurements."""

from collections.abc import Mapping
from typing import Any, Literal

import pandas as pd
from matplotlib.figure import Figure

from unalike.errors import InputError
from unalike.inspection import figures
from unalike.inspection.differences import describe_differences
from unalike.inspection.html_report import render_inspections
from unalike.inspection.result import (
    InspectionMeasurements,
    SideBySideMeasurements,
    concatenate_by_layer,
    serialize_inspections,
)
from unalike.inspection.summary import format_main_table, format_no_findings_message, summarize_estimate
from unalike.reporting.result import JobResult


class _InspectionReport(JobResult):
    """The settings and public methods that `Inspection` and `SideBySide` have in common."""

    command_name = "inspect"
    _paragraph_separator = "\n"

    def summary(self) -> list[str]:
        """Return the lines that `print` shows above the table."""
        return self.format_summary()

    def page(self) -> str:
        """Return the report as a self-contained HTML page."""
        return self.render_html()


class Inspection(InspectionMeasurements, _InspectionReport):
    """The result of `inspect`. Printing it shows the pruning estimate, the findings and the main columns.

    Attributes:
        removable: The fraction of the model's FLOPs that `shrink` is expected to prune, or None without an estimate.
        table: The metrics, with one row per layer.
        layers: Each layer's details by name, such as `.dead`, `.duplicates`, `.spectrum` and `.correlations`.
        advice: The findings, merged across layers and sorted by severity. Each has the attributes `kind`, `layers`,
            `what`, `weight`, `why` and `advice`.
        findings: The findings as text, by layer name.
        notes: Warnings about skipped layers, unused inputs and small samples.
    """

    def format_summary(self) -> list[str]:
        """Return the pruning estimate, the findings and the notes, one per line."""
        lines = []
        if (estimate_summary := summarize_estimate(self)) is not None:
            lines.append(f"{estimate_summary.headline} {estimate_summary.detail}".strip())
            if estimate_summary.recommends_shrink:
                lines.append(f"To prune them: {self.shrink_command}")
        return [*lines, *(map(str, self.advice) if self.advice else [format_no_findings_message(self)]), *self.notes]

    def get_summary_tables(self) -> list[pd.DataFrame]:
        """Return a list with one table: the main columns of `table`, formatted for display."""
        return [format_main_table(self)]

    def render_html(self) -> str:
        """Return the report as a self-contained HTML page."""
        return render_inspections(f"Inspection of {self.name}", {"": self})

    def serialize_results(self) -> dict[str, Any]:
        """Return the content of results.json, in the format that `unalike inspect` writes."""
        return serialize_inspections({self.name: self})

    def plot_waste(self) -> Figure:
        """Return a bar chart of each layer's fractions of redundant units and of directions in use."""
        return figures.plot_redundancy(self.table)

    def plot_spectra(self) -> Figure:
        """Return a log-log plot of each layer's singular values."""
        return figures.plot_spectra({"": self.layers})

    def plot_similarity(self, kind: Literal["correlation", "wld"] = "correlation") -> Figure:
        """Return clustered heat maps of the pairwise similarity of each layer's units.

        Args:
            kind: "correlation" for the absolute correlation, or "wld" for the RBF similarity of the WLD penalties.
        """
        if kind not in ("correlation", "wld"):
            raise InputError(f'kind must be "correlation" or "wld", got {kind!r}.')
        return figures.plot_similarity_matrices(self.layers, kind)

    def plot_embedding(self) -> Figure:
        """Return scatter plots of each layer's rows along its first two principal components."""
        return figures.plot_principal_components(self.layers, self.class_names)


class SideBySide(SideBySideMeasurements, _InspectionReport):
    """A comparison of several inspections. Printing it shows how each differs from the first.

    Args:
        inspections: Results of `inspect`, keyed by display name. The first is the baseline.

    Attributes:
        inspections: The inspections by name.
        table: The metrics of all inspections, indexed by layer and name.
    """

    def __init__(self, inspections: Mapping[str, Inspection]) -> None:
        if not inspections:
            raise InputError("inspections is empty, but SideBySide requires at least one inspection.")
        table = concatenate_by_layer({name: inspection.table for name, inspection in inspections.items()})
        super().__init__(dict(inspections), table)

    def format_summary(self) -> list[str]:
        """Return one sentence for each notable difference between an inspection and the first one."""
        baseline, *candidates = self.inspections.items()
        return [sentence for candidate in candidates for sentence in describe_differences(*baseline, *candidate)]

    def get_summary_tables(self) -> list[pd.DataFrame]:
        """Return a list with one table: the main columns of `table`, formatted for display."""
        tables = {name: format_main_table(inspection) for name, inspection in self.inspections.items()}
        return [concatenate_by_layer(tables).fillna("")]

    def render_html(self) -> str:
        """Return the comparison as a self-contained HTML page."""
        return render_inspections(" versus ".join(map(str, self.inspections)), self.inspections, self.format_summary())
