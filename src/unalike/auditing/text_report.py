"""Format an audit's tables as text, in percent, for the terminal and the HTML report."""

import numpy as np
import pandas as pd

#: The maximum number of rows in a printed table or a figure.
MAX_SUMMARY_ROW_COUNT = 30


def sort_by_gap(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` in descending order of its "gap" column."""
    return table.sort_values("gap", ascending=False, kind="stable")


def select_worst_rows(table: pd.DataFrame, max_row_count: int) -> pd.DataFrame:
    """Return at most `max_row_count` rows of `table`, in descending order of test error."""
    # Rows are selected by their lower confidence limit, so that small noisy cells do not displace significant ones.
    selected_rows = table.sort_values("test_low", ascending=False, kind="stable")[:max_row_count]
    return selected_rows.sort_values("test_error", ascending=False, kind="stable")


def format_error_table(table: pd.DataFrame, max_row_count: int) -> pd.DataFrame:
    """Format the worst `max_row_count` rows of an `ErrorBreakdown` table, with each interval next to its estimate."""
    table = select_worst_rows(table, max_row_count)

    def format_estimates(column_name: str, limit_prefix: str, format_spec: str) -> list[str]:
        return [
            "n/a" if np.isnan(estimate) else f"{estimate:{format_spec}} ({low:{format_spec}} to {high:{format_spec}})"
            for estimate, low, high in table[[column_name, f"{limit_prefix}_low", f"{limit_prefix}_high"]].to_numpy()
        ]

    columns = {
        "test rows": table["test_rows"].map("{:,}".format),
        "test error": format_estimates("test_error", "test", ".1%"),
    }
    if "gap" in table:
        columns["training error"] = format_estimates("train_error", "train", ".1%")
        columns["gap"] = format_estimates("gap", "gap", "+.1%")
    return pd.DataFrame(columns, table.index)


def format_bound_table(table: pd.DataFrame) -> pd.DataFrame:
    """Format a `table` of generalization bounds, in descending order of the gap."""
    table = sort_by_gap(table)
    text_table = table.map(lambda fraction: "n/a" if np.isnan(fraction) else f"{fraction:.1%}")
    return text_table.assign(rows=table["rows"].map("{:,.0f}".format)) if "rows" in table else text_table
