"""The results that `compare` and `compare_runs` return, which can be printed, rendered and saved."""

import pandas as pd

from unalike.comparison.html_report import render_comparison, render_run_comparison
from unalike.comparison.result import ComparisonMeasurements
from unalike.comparison.text_report import format_conclusions
from unalike.comparison.user_run_result import RunComparisonMeasurements
from unalike.reporting.result import JobResult
from unalike.serialization.storage import serialize_predictor


class Comparison(ComparisonMeasurements, JobResult):
    """The result of `compare`. Printing it shows the verdict, the recommendation and `table`.

    Attributes:
        verdict: The conclusion from the test scores, with `outcome`, `method` and `text`.
        recommended: The name of the method that the validation scores select.
        model: The retrained model of the recommended method, with `predict`, `predict_proba` and `embed`.
        table: One row per method, with its `role`, mean `validation` and `test` scores, `difference` from the
            baseline, confidence interval (`low`, `high`), `effective_rank` and `dead_units`.
        notes: Notes on how the data was read and split.
        runs: The training problems (`runs.setup.problems`) and the record of every trial (`runs.trial_records`).
    """

    command_name = "compare"

    def format_summary(self) -> list[str]:
        return [self.verdict.text, *format_conclusions(self._results)]

    def get_summary_tables(self) -> list[pd.DataFrame]:
        return [self.table]

    def render_html(self) -> str:
        return render_comparison(self)

    def serialize_files(self) -> dict[str, str | bytes]:
        return {**serialize_predictor(self.model), **super().serialize_files()}


class RunComparison(RunComparisonMeasurements, JobResult):
    """The result of `compare_runs`. Printing it shows the verdict, the notes and `table`.

    Attributes:
        verdict: The conclusion from the scores, with `outcome`, `method` and `text`.
        table: One row per method, with its `role`, mean `test` score, `difference` from the baseline, and confidence
            interval (`low`, `high`).
        scores: Each method's (seeds, rows) scores, as the training function returned them.
        notes: Notes on the runs and on the sources of variance that the intervals cover.
    """

    command_name = "compare_runs"

    def format_summary(self) -> list[str]:
        return [self.verdict.text, " ".join(self.notes)]

    def get_summary_tables(self) -> list[pd.DataFrame]:
        return [self.table]

    def render_html(self) -> str:
        return render_run_comparison(self)
