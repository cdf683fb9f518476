"""The HTML report of a compressed model."""

from collections.abc import Sequence
from math import isfinite

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from unalike.compression.result import CompressionMeasurements
from unalike.compression.verdict import Verdict
from unalike.reporting import plots
from unalike.reporting.templates import render_template

_MAX_CLASS_COUNT = 20


def _plot_loss_curve(result: CompressionMeasurements) -> Figure:
    figure, (axes,) = plots.create_figure(8, 3.4)
    curve = result.curve
    axes.plot(curve.index, curve.estimated, color=plots.GREY, linestyle=":", label="Estimated, before distillation")
    axes.plot(curve.index, curve.measured, "o", color=plots.BLUE, label="Measured, before distillation")
    final_loss = result.loss if isfinite(result.loss) else 1.0
    axes.plot(result.flops_kept, final_loss, "*", color=plots.RED, markersize=14, label="This model")
    if result.limit is not None:
        axes.axhline(result.limit, color=plots.ORANGE, linewidth=1, label="max_change")
    max_loss = max(final_loss, result.limit or 0, *curve.measured.dropna(), 1e-9)
    axes.set(xlabel="FLOPs kept", ylabel="Change" if result.score is None else "Decrease in score", xlim=(0, 1.02))
    axes.set_ylim(min(0, final_loss), min(2 * max_loss, 1 if result.score is None else 2 * max_loss))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)
    return figure


def _plot_widths(table: pd.DataFrame) -> Figure:
    figure, (axes,) = plots.create_figure(8, 0.9 + 0.2 * len(table))
    positions = range(len(table))
    axes.barh(positions, 1, color="#dddddd", label="Pruned")
    axes.barh(positions, table.kept, color=plots.BLUE, label="Kept")
    for position, row in enumerate(table.itertuples()):
        axes.text(1.01, position, f"{row.after:,} of {row.before:,} {row.kind}", va="center", fontsize=8)
    tick_labels = [plots.format_label(name, 48) for name in plots.strip_common_prefix(list(table.index)).values()]
    axes.set_yticks(positions, tick_labels, fontsize=8)
    axes.set(xlim=(0, 1), ylim=(len(table) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def _format_cost(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def render_html(
    result: CompressionMeasurements, verdict: Verdict, findings: Sequence[str], warnings: Sequence[str]
) -> str:
    """Return the report of `result` as a self-contained page that starts with `verdict`, `findings` and `warnings`."""
    task = next((metrics["task"] for metrics in result.metrics.values()), "unknown")
    agreement_table = result.by_class
    if agreement_table is not None and task == "language_modeling":  # Most tokens occur too rarely to be measured.
        agreement_table = agreement_table.nlargest(_MAX_CLASS_COUNT, "rows").rename(index=repr).rename_axis("token")
    costs = {
        "FLOPs per sample": result.flops,
        "Parameters": result.parameters,
        f"Median latency for {result.timed_samples} samples, ms": [1000 * seconds for seconds in result.latency],
    }
    return render_template(
        "compression/report.html",
        verdict=verdict,
        task=task,
        findings=findings,
        warnings=warnings,
        cost_rows=[["", "Before", "After"], *([name, *map(_format_cost, values)] for name, values in costs.items())],
        stages=list(result.stages.itertuples()),
        curve_figure=_plot_loss_curve(result),
        width_figure=_plot_widths(result.table),
        width_table=result.table.drop(columns="kind"),
        agreement_table=None if agreement_table is None else agreement_table.head(_MAX_CLASS_COUNT),
        unprunable_layers=list(result.left_alone_costs.itertuples()),
    )
