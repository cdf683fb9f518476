"""Plot the figures and render the HTML report of an audit."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from unalike.auditing.result import AuditMeasurements, TrainingAuditMeasurements
from unalike.auditing.text_report import (
    MAX_SUMMARY_ROW_COUNT,
    format_bound_table,
    format_error_table,
    select_worst_rows,
    sort_by_gap,
)
from unalike.reporting import plots
from unalike.reporting.templates import render_template

_MAX_TABLE_ROW_COUNT = 200
_MAX_CURVE_COUNT = 6


def _plot_error_rates(table: pd.DataFrame) -> Figure:
    """Plot the highest test errors in `table` and their training errors, with confidence intervals."""
    percentages = 100 * select_worst_rows(table, MAX_SUMMARY_ROW_COUNT)
    figure, (axes,) = plots.create_figure(9, 1.2 + 0.36 * len(percentages))
    y = np.arange(len(percentages))
    for split_name, label, color, offset in (("test", "test", plots.RED, -0.1), ("train", "training", plots.SKY, 0.15)):
        if f"{split_name}_error" in percentages:
            low, high = percentages[f"{split_name}_low"], percentages[f"{split_name}_high"]
            axes.hlines(y + offset, low, high, color, linewidth=2)
            axes.plot(percentages[f"{split_name}_error"], y + offset, "o", color=color, label=label, clip_on=False)
    axes.set_yticks(y, [", ".join(map(plots.format_label, key)) for key in percentages.index.to_frame().to_numpy()])
    axes.set(xlabel="Error, %", xlim=(0, None), ylim=(len(percentages) - 0.5, -0.5))
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def _plot_bounds(table: pd.DataFrame) -> Figure:
    """Plot the largest gaps in `table` as bars, and their bounds as markers."""
    percentages = 100 * sort_by_gap(table.dropna())[:MAX_SUMMARY_ROW_COUNT]
    figure, (axes,) = plots.create_figure(9, 1.3 + 0.3 * len(percentages))
    y = np.arange(len(percentages))
    axes.barh(y, percentages["gap"], 0.6, color=plots.SKY, label="gap")
    axes.plot(percentages["tight"], y, "D", color=plots.RED, label="tight bound")
    axes.plot(percentages["delta_l_cmi"], y, "o", color=plots.ORANGE, label="delta-L bound")
    axes.plot(percentages["null"], y, "x", color="black", label="delta-L under permutation (null)")
    axes.set_yticks(y, [plots.format_label(name) for name in percentages.index])
    axes.invert_yaxis()
    axes.set_xlabel("Test error minus training error, %")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def _plot_size_curves(table: pd.DataFrame) -> Figure:
    """Plot the gap and the tight bound against the training set size. `table` is indexed by (size, class or group)."""
    figure, panels = plots.create_figure(9, 3.6, column_count=2, sharey=True)
    sizes = table.index.unique(0)
    names = sort_by_gap(table.loc[sizes.max()].dropna()).index
    extreme_count = _MAX_CURVE_COUNT // 2
    for name in names if len(names) <= _MAX_CURVE_COUNT else [*names[:extreme_count], *names[-extreme_count:]]:
        percentages = 100 * table.xs(name, level=1)
        for axes, column_name in zip(panels, ("gap", "tight"), strict=True):
            axes.semilogx(percentages.index, percentages[column_name], "o-", label=plots.format_label(name))
    for axes, title in zip(panels, ("Gap", "Tight bound"), strict=True):
        axes.set(title=title, xlabel="Training rows")
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
        axes.minorticks_off()
    panels[0].set_ylabel("%")
    panels[1].legend(frameon=False, fontsize=8)
    return figure


def render_audit(measurements: AuditMeasurements, title: str) -> str:
    """Return the HTML report of `measurements`, which includes the generalization bounds if models were retrained."""
    return render_template(
        "auditing/bounds.html" if isinstance(measurements, TrainingAuditMeasurements) else "auditing/report.html",
        title=title,
        measurements=measurements,
        max_row_count=_MAX_TABLE_ROW_COUNT,
        format_error_table=format_error_table,
        format_bound_table=format_bound_table,
        plot_error_rates=_plot_error_rates,
        plot_bounds=_plot_bounds,
        plot_size_curves=_plot_size_curves,
    )
