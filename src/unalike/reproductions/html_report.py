"""Build the output files of a reproduction: results.json, the HTML report and the figures."""

import math
from collections.abc import Mapping
from io import BytesIO
from typing import Any

from matplotlib.figure import Figure

from unalike.jobs.output_directories import REPORT_FILE_NAME
from unalike.reporting.templates import render_template
from unalike.reproductions.experiment import Experiment, Measurements
from unalike.reproductions.figures import draw_plot
from unalike.reproductions.report import build_tables, describe_setup, format_summary
from unalike.reproductions.verdicts import ClaimResult, evaluate_claims


def _sanitize_floats(value: Any) -> Any:
    """Round the floats in `value` to 7 significant digits, and replace non-finite ones, which JSON lacks, by None."""
    if isinstance(value, Mapping):
        return {key: _sanitize_floats(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_sanitize_floats, value))
    if isinstance(value, float):
        return float(f"{value:.7g}") if math.isfinite(value) else None
    return value


def _serialize_claim_result(result: ClaimResult) -> dict[str, Any]:
    claim = result.claim
    return {
        "source": claim.source,
        "setting": claim.setting,
        "measure": claim.metric,
        "method": claim.method,
        "baseline": claim.baseline,
        "direction": claim.direction,
        "published": claim.published,
        "at_no_cost_in": claim.guard_metric,
        "ours": {
            "baseline": result.baseline_mean,
            "method": result.method_mean,
            "low": result.interval_low,
            "high": result.interval_high,
            "diverged": result.diverged_count,
            "verdict": result.verdict,
        },
    }


def build_results(
    experiment: Experiment, scale: str, measurements: Measurements, run_metadata: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the content of results.json. Its "claims" list is empty if `scale` is "smoke"."""
    scores = _sanitize_floats(measurements.scores)
    claim_results = [] if scale == "smoke" else evaluate_claims(experiment, scores)
    claims = _sanitize_floats(list(map(_serialize_claim_result, claim_results)))
    return {
        "format": 1,
        "experiment": experiment.name,
        "scale": scale,
        **run_metadata,
        "scores": scores,
        "claims": claims,
    }


def render_files(
    experiment: Experiment, measurements: Measurements, results: Mapping[str, Any]
) -> dict[str, str | bytes]:
    """Return the content of the HTML report and of each PNG figure, by file name."""
    figures: dict[str, Figure] = {}
    files: dict[str, str | bytes] = {}
    for plot in experiment.create_plots(measurements):
        if plot.panels:  # A plot has no panels if its runs diverged.
            figures[plot.title] = draw_plot(plot)
            figures[plot.title].savefig(png_buffer := BytesIO(), format="png", dpi=100)
            files[f"{plot.file_stem}.png"] = png_buffer.getvalue()
    files[REPORT_FILE_NAME] = render_template(
        "reproductions/report.html",
        experiment=experiment,
        summary=format_summary(experiment, results),
        setup_lines=describe_setup(experiment, results),
        tables=build_tables(experiment, results),
        figures=figures,
    ).replace("`", "")  # The backticks are Markdown syntax.
    return files
