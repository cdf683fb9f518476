"""Compute test errors and generalization gaps by class, by group, and by cell (a class within a group)."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from unalike.arrays import Array
from unalike.auditing.rates import ALPHA, CellRanking, ErrorRates, identify_worst_cells
from unalike.jobs.output_directories import serialize_table

_MAX_LISTED_CANDIDATE_COUNT = 4


@dataclass(frozen=True)
class PredictionOutcomes:
    """The predictions on the training or the test split, as parallel arrays with one entry per prediction."""

    row_indices: Array
    run_indices: Array
    is_error: Array


def _compute_error_rates(
    outcomes: PredictionOutcomes, cell_indices: Array, clusters: Array, cell_count: int
) -> tuple[ErrorRates, Array]:
    """Return each cell's error rate and distinct row count. `cell_indices` and `clusters` have one entry per row."""
    frame = pd.DataFrame(
        {"cell": cell_indices[outcomes.row_indices], "cluster": clusters[outcomes.row_indices], **vars(outcomes)}
    )
    frame_by_cell = frame.groupby("cell")
    error_rates = frame_by_cell["is_error"].mean()
    # Kish's effective sample size assumes that all predictions in one cluster are perfectly correlated.
    cluster_sizes = frame.groupby(["cell", "cluster"]).size()
    effective_sizes = frame_by_cell.size() ** 2 / (cluster_sizes**2).groupby("cell").sum()
    run_errors = frame.groupby(["cell", "run_indices"])["is_error"].mean().groupby("cell")
    relative_run_variance = (run_errors.var() / run_errors.size() / (error_rates * (1 - error_rates))).fillna(0)
    effective_sizes = 1 / (1 / effective_sizes + relative_run_variance)
    error_rates, effective_sizes, row_counts = (
        series.reindex(range(cell_count))
        for series in (error_rates, effective_sizes, frame_by_cell["row_indices"].nunique())
    )
    return ErrorRates(error_rates.to_numpy(), effective_sizes.to_numpy()), row_counts.fillna(0).to_numpy(int)


def _format_cell_name(table: pd.DataFrame, cell_index: int) -> str:
    key = table.index.to_frame().astype(object).iloc[cell_index]
    return " with ".join(f"{name} {str(value)!r}" for name, value in key.items())


def _format_test_error(row: pd.Series) -> str:
    return "{test_error:.1%} ({test_low:.1%} to {test_high:.1%}) on {test_rows:,.0f} test rows".format(**row)


def _format_gap(row: pd.Series) -> str:
    return f"{row['gap']:+.1%} ({row['gap_low']:+.1%} to {row['gap_high']:+.1%})"


def _format_error_finding(table: pd.DataFrame, ranking: CellRanking) -> str:
    tested_count, candidate_count = table["test_error"].count(), len(ranking.candidate_indices)
    cell_noun = "classes" if table.index.nlevels == 1 else f"cells of class by {table.index.names[1]}"
    cell_text = f"{tested_count:,} {cell_noun}"
    if ranking.worst_index is not None:
        cell_name = _format_cell_name(table, ranking.worst_index)
        error_text = _format_test_error(table.iloc[ranking.worst_index])
        return f"The worst of the {cell_text} is {cell_name}, with an error of {error_text}."
    if candidate_count <= _MAX_LISTED_CANDIDATE_COUNT and candidate_count < tested_count:
        candidate_names = ", or ".join(_format_cell_name(table, index) for index in ranking.candidate_indices)
        return f"None of the {cell_text} is significantly the worst. It could be {candidate_names}."
    candidate_classes = table.index.get_level_values(0)[ranking.candidate_indices].unique()
    class_clause = f", all of class {str(candidate_classes[0])!r}" if len(candidate_classes) == 1 else ""
    return (
        f"None of the {cell_text} is significantly the worst: there are {candidate_count:,} candidates{class_clause}."
    )


def _format_gap_finding(table: pd.DataFrame, ranking: CellRanking) -> str:
    if ranking.most_overfit_index is None:
        return "None is significantly the most overfit."
    cell_name = _format_cell_name(table, ranking.most_overfit_index)
    return f"The most overfit is {cell_name}, with a gap of {_format_gap(table.iloc[ranking.most_overfit_index])}."


def _serialize_cell_key(key: Any) -> list[str] | None:
    return None if key is None else list(map(str, key if isinstance(key, tuple) else [key]))


def _serialize_cell_table(table: pd.DataFrame) -> list[dict[str, Any]]:
    rows = serialize_table(table.reset_index(drop=True)).values()
    return [{"cell": _serialize_cell_key(key), **row} for key, row in zip(table.index, rows, strict=True)]


class ErrorBreakdown:
    """Tables of error rates, as fractions with 95% confidence intervals, and the findings that they support.

    Args:
        row_keys: Each row's class, in the column "class", followed by its group under each attribute.
        clusters: Each row's cluster index. Rows with the same index are not independent.
        test_outcomes: The outcomes on the test rows.
        train_outcomes: The outcomes on the training rows, or None to omit the generalization gaps.
    """

    def __init__(
        self,
        row_keys: pd.DataFrame,
        clusters: Array,
        test_outcomes: PredictionOutcomes,
        train_outcomes: PredictionOutcomes | None,
    ) -> None:
        self._clusters, self._test_outcomes, self._train_outcomes = clusters, test_outcomes, train_outcomes
        self.overall = self._compute_table(pd.DataFrame({"rows": "all"}, row_keys.index))[0]
        self.marginals = {name: self._compute_table(row_keys[[name]])[0] for name in row_keys}
        self.cells: dict[str, pd.DataFrame] = {}
        self.worst: dict[str, Any] = {}
        self.most_overfit: dict[str, Any] = {}
        overall_row = self.overall.iloc[0]
        gap_sentence = f" Test error minus training error is {_format_gap(overall_row)}." if train_outcomes else ""
        self.findings = [f"Overall, the error is {_format_test_error(overall_row)}.{gap_sentence}"]
        key_columns_by_name = {name: ["class", name] for name in row_keys.columns[1:]} or {"class": ["class"]}
        for name, key_columns in key_columns_by_name.items():
            table, test_rates, train_rates = self._compute_table(row_keys[key_columns])
            # ALPHA bounds the family-wise error rate over all claims of the audit.
            ranking = identify_worst_cells(test_rates, train_rates, ALPHA / len(key_columns_by_name))
            worst_index, most_overfit_index = ranking.worst_index, ranking.most_overfit_index
            self.cells[name] = table
            self.worst[name] = None if worst_index is None else table.index[worst_index]
            self.most_overfit[name] = None if most_overfit_index is None else table.index[most_overfit_index]
            if len(ranking.candidate_indices):
                gap_sentence = f" {_format_gap_finding(table, ranking)}" if train_outcomes else ""
                self.findings.append(_format_error_finding(table, ranking) + gap_sentence)

    def _compute_table(self, row_keys: pd.DataFrame) -> tuple[pd.DataFrame, ErrorRates, ErrorRates | None]:
        """Return the table grouped by all columns of `row_keys`, with its test and training error rates."""
        keys_by_cell = row_keys.groupby(list(row_keys), dropna=False)
        cell_keys, cell_indices = keys_by_cell.size().index, keys_by_cell.ngroup().to_numpy()
        cell_count = len(cell_keys)
        test_rates, row_counts = _compute_error_rates(self._test_outcomes, cell_indices, self._clusters, cell_count)
        test_intervals, train_rates = test_rates.compute_intervals(ALPHA / 2), None
        columns = {"test_rows": row_counts, **test_intervals.to_columns("test_error", "test_")}
        if train_outcomes := self._train_outcomes:
            train_rates, row_counts = _compute_error_rates(train_outcomes, cell_indices, self._clusters, cell_count)
            train_intervals = train_rates.compute_intervals(ALPHA / 2)
            columns |= {"train_rows": row_counts, **train_intervals.to_columns("train_error", "train_")}
            columns |= (test_intervals - train_intervals).to_columns("gap", "gap_")
        return pd.DataFrame(columns, cell_keys), test_rates, train_rates

    def to_dict(self) -> dict[str, Any]:
        """Return the findings, the tables and the worst cells as JSON-compatible values."""
        return {
            "findings": list(self.findings),
            "overall_error": serialize_table(self.overall)["all"],
            "errors": {name: serialize_table(table) for name, table in self.marginals.items()},
            "cells": {name: _serialize_cell_table(table) for name, table in self.cells.items()},
            "worst": {name: _serialize_cell_key(key) for name, key in self.worst.items()},
            "most_overfit": {name: _serialize_cell_key(key) for name, key in self.most_overfit.items()},
        }
