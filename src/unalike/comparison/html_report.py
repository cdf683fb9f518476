"""Plot the figures and render the HTML reports of `compare` and `compare_runs`."""

from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from unalike.comparison import text_report
from unalike.comparison.protocol import ComparisonRuns
from unalike.comparison.result import ComparisonMeasurements, SerializedComparison
from unalike.comparison.training_snippet import generate_training_code
from unalike.comparison.transfer import REUSE_MEASURES
from unalike.comparison.user_run_result import RunComparisonMeasurements
from unalike.comparison.verdict import BASELINE_METHOD
from unalike.diagnostics.redundancy import compute_cluster_order
from unalike.reporting import plots
from unalike.reporting.templates import render_template

_ROLE_COLORS = {"baseline": plots.GREY, "control": plots.ORANGE, "diversity": plots.BLUE}


def _plot_differences(results_by_method: dict[str, Any], axis_label: str, scale: float) -> Figure:
    """Plot each method's difference from the first method, per seed and with its interval, multiplied by `scale`."""
    baseline_name, *method_names = results_by_method
    figure, (axes,) = plots.create_figure(9, 0.9 + 0.36 * len(method_names))
    baseline_scores = np.array(results_by_method[baseline_name]["test_scores"])
    for y, name in enumerate(method_names):
        method = results_by_method[name]
        color = _ROLE_COLORS[method["role"]]
        seed_differences = scale * (method["test_scores"] - baseline_scores)
        axes.plot(seed_differences, np.full(len(baseline_scores), y + 0.22), ".", color=color, alpha=0.5)
        if method["interval"]:
            axes.plot(scale * np.array(method["interval"]), [y, y], color=color, linewidth=2.5)
        axes.plot(scale * method["difference"], y, "o", color=color)
    axes.axvline(0, color=plots.GREY, linewidth=1)
    axes.set_yticks(range(len(method_names)), list(map(plots.format_label, method_names)))
    axes.invert_yaxis()
    axes.set_xlabel(axis_label, parse_math=False)
    return figure


def _plot_differences_in_points(results_by_method: dict[str, Any], metric_label: str) -> Figure:
    axis_label = f"{metric_label} minus the baseline, in points (orange: controls; blue: diversity)"
    return _plot_differences(results_by_method, axis_label, scale=100)


def _plot_learning_curves(runs: ComparisonRuns, results: SerializedComparison) -> Figure:
    figure, (score_axes, loss_axes) = plots.create_figure(9, 3.8, column_count=2)
    colors = cycle([plots.ORANGE, plots.RED, plots.PINK, plots.BLUE, plots.SKY, plots.GREEN])
    late_epoch_scores = []
    for name, method in results["methods"].items():
        records = runs.get_final_records(name).values()
        style = {"color": "black", "zorder": 3} if name == BASELINE_METHOD else {"color": next(colors)}
        style["linestyle"] = "--" if method["role"] == "control" else "-"
        # Each epoch's mean covers the runs that had not diverged by that epoch.
        scores = 100 * pd.DataFrame([record["validation_score"] for record in records]).mean().to_numpy()
        losses = pd.DataFrame([record["train_loss"] for record in records]).mean().to_numpy()
        score_axes.plot(range(1, len(scores) + 1), scores, label=name, **style)
        loss_axes.plot(range(1, len(losses) + 1), losses, **style)
        late_epoch_scores.extend(scores[len(scores) // 6 :])
    if late_epoch_scores:  # The y-axis ignores the early epochs, whose low scores would compress the later ones.
        margin = 0.1 * np.ptp(late_epoch_scores) + 0.05
        score_axes.set_ylim(min(late_epoch_scores) - margin, max(late_epoch_scores) + margin)
    score_axes.set(xlabel="Epoch", ylabel=f"Validation {results['metric']}, %")
    loss_axes.set(xlabel="Epoch", ylabel="Training loss")
    for axes in (score_axes, loss_axes):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def _plot_effective_ranks(results: SerializedComparison) -> Figure:
    methods = results["methods"].values()
    figure, (axes,) = plots.create_figure(9, 0.7 + 0.3 * len(methods))
    colors = [_ROLE_COLORS[method["role"]] for method in methods]
    bars = axes.barh(list(results["methods"]), [method["effective_rank"] for method in methods], color=colors)
    axes.bar_label(bars, [f" {method['effective_rank']:.1f} ({method['dead_units']:.0f} dead)" for method in methods])
    axes.invert_yaxis()
    axes.margins(x=0.18)
    axes.set_xlabel("Effective rank")
    return figure


def _plot_correlation_heatmaps(runs: ComparisonRuns) -> Figure:
    figure, panels = plots.create_panels(runs.setup.methods)
    for axes, name in zip(panels, runs.setup.methods, strict=True):
        correlation = np.abs(next(iter(runs.get_final_records(name).values()))["correlation"])
        unit_order = compute_cluster_order(correlation)
        heatmap = correlation[np.ix_(unit_order, unit_order)] if len(unit_order) else [[0]]
        image = axes.imshow(heatmap, vmin=0, vmax=1, cmap="Blues")
    figure.colorbar(image, ax=panels, label="|correlation|", shrink=0.6)
    return figure


def _deserialize_gap_table(rows_by_group: dict[str, Any]) -> pd.DataFrame:
    table = pd.DataFrame.from_dict(rows_by_group, orient="index", dtype=float)
    return table.sort_values("gap", ascending=False, kind="stable") if "gap" in table else table


def _select_snippet_headings(results: SerializedComparison) -> dict[str, str]:
    """Return a heading for each method whose training code the report shows."""
    methods, recommended_method = results["methods"], results["recommended"]
    headings = {recommended_method: f"Training code for the recommended method, {recommended_method}:"}
    if (verdict_method := results["verdict"]["method"]) and methods[verdict_method]["difference"] > 0:
        headings.setdefault(verdict_method, f"Training code for the method in the verdict, {verdict_method}:")
    diversity_methods = [name for name, method in methods.items() if method["role"] == "diversity"]
    if diversity_methods and not set(diversity_methods) & set(headings):
        best_method = max(diversity_methods, key=lambda name: sum(methods[name]["validation_scores"]))
        headings[best_method] = f"Training code for the diversity method with the best validation score, {best_method}:"
    return headings


def render_comparison(measurements: ComparisonMeasurements) -> str:
    """Return the HTML report of `compare`."""
    results = measurements.to_dict()
    return render_template(
        "comparison/report.html",
        results=results,
        snippet_headings=_select_snippet_headings(results),
        learning_curve_figure=_plot_learning_curves(measurements.runs, results),
        effective_rank_figure=_plot_effective_ranks(results),
        correlation_figure=_plot_correlation_heatmaps(measurements.runs),
        reuse_measures=REUSE_MEASURES,
        text_report=text_report,
        plot_differences=_plot_differences_in_points,
        deserialize_gap_table=_deserialize_gap_table,
        generate_training_code=partial(generate_training_code, is_regression=not results["data"]["classes"]),
    )


def render_run_comparison(measurements: RunComparisonMeasurements) -> str:
    """Return the HTML report of `compare_runs`."""
    results_by_method = measurements.to_dict()["methods"]
    axis_label = f"{measurements.metric} minus that of {measurements.verdict.baseline}"
    scores_by_seed = pd.DataFrame({name: method["test_scores"] for name, method in results_by_method.items()})
    scores_by_seed.index = pd.RangeIndex(1, len(scores_by_seed) + 1, name="seed")
    return render_template(
        "comparison/user_run_report.html",
        measurements=measurements,
        difference_figure=_plot_differences(results_by_method, axis_label, scale=1),
        scores_by_seed=scores_by_seed,
    )
