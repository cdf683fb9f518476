"""The results that `audit` returns, which can be printed, rendered and saved."""

from os import PathLike
from pathlib import Path

import pandas as pd

from unalike.auditing.html_report import render_audit
from unalike.auditing.result import AuditMeasurements, ModelAuditMeasurements, TrainingAuditMeasurements
from unalike.auditing.text_report import MAX_SUMMARY_ROW_COUNT, format_bound_table, format_error_table
from unalike.jobs.files import write_atomically
from unalike.reporting.result import JobResult


class Audit(AuditMeasurements, JobResult):
    """The base class of both audit results. Tables hold fractions; `print` and the HTML report show percentages.

    Attributes:
        findings: The conclusions, as sentences.
        cells: For each group attribute, a table indexed by class and group. Without attributes, one table under the
            key "class". A table has the row count and error rate of each split, and the `gap`, with the `low` and
            `high` limits of each 95% confidence interval.
        worst: For each table in `cells`, the cell with the significantly highest test error, or None.
        most_overfit: For each table in `cells`, the cell with the significantly largest gap, or None.
        notes: Notes on the data and the runs.
        title: The default title of the HTML report.
    """

    command_name = "audit"
    title = "Audit of a trained model"

    def format_summary(self) -> list[str]:
        return self.findings

    def get_summary_tables(self) -> list[pd.DataFrame]:
        tables = (format_error_table(table, MAX_SUMMARY_ROW_COUNT) for table in self.cells.values())
        # The training error is omitted, so that the tables fit the width of a terminal.
        return [table.drop(columns="training error", errors="ignore") for table in tables]

    def render_html(self) -> str:
        return render_audit(self, self.title)

    def to_html(self, path: str | PathLike[str] | None = None, title: str | None = None) -> str:
        """Return the report as a self-contained HTML page.

        Args:
            path: A file to which the page is also written.
            title: The title of the page. Defaults to the `title` attribute.
        """
        html = render_audit(self, title or self.title)
        if path is not None:
            write_atomically(Path(path), html)
        return html


class ModelAudit(ModelAuditMeasurements, Audit):
    """The audit of a trained model, which adds these tables, with the columns of `cells`, to those of `Audit`.

    Attributes:
        table: The first table in `cells`.
        classes: The error rates by class.
        groups: For each group attribute, the error rates by group.
        overall: The error rates over all rows.
    """


class TrainingAudit(TrainingAuditMeasurements, Audit):
    """The audit of a training algorithm, which adds tables as from `generalization.class_bounds` to those of `Audit`.

    Attributes:
        classes: The bounds by class, at the largest training set size.
        groups: For each group attribute, the bounds by group, at the largest training set size.
        table: The first table in `groups`, or `classes` if there is no group attribute.
        overall: The bounds over all rows.
        specificity: The bounds on the gap in each class's specificity. Those in `classes` are on the gap in recall.
        curves: For "class" and each group attribute, the bounds at every training set size.
    """

    title = "Audit of a training algorithm"

    def get_summary_tables(self) -> list[pd.DataFrame]:
        bound_tables = (format_bound_table(table) for table in (self.classes, *self.groups.values()))
        return [*super().get_summary_tables(), *(table[:MAX_SUMMARY_ROW_COUNT] for table in bound_tables)]
