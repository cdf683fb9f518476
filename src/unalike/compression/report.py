"""`Shrunk`, the result of `shrink`, with its text summary and its serialization."""

import json
from copy import copy
from math import ceil, isfinite, log
from os import PathLike
from typing import Any

import pandas as pd

from unalike.compression.metric_text import format_metrics
from unalike.compression.result import BeforeAfter, CompressionMeasurements
from unalike.compression.saving import prepare_model_files
from unalike.compression.verdict import Status, assess_compression
from unalike.errors import format_names
from unalike.jobs.output_directories import OutputDirectory, lock_output_directory
from unalike.reporting.result import JobResult
from unalike.serialization.shrunk_model import ShrunkModel

# More data is recommended if the interval's upper bound exceeds the change by more than this factor.
_MAX_INTERVAL_RATIO = 1.5
_MAX_REASON_COUNT = 3


def _format_count(count: float) -> str:
    suffixes = ((1e9, "G"), (1e6, "M"), (1e3, "k"))
    scale, suffix = next(((scale, suffix) for scale, suffix in suffixes if count >= scale), (1, ""))
    return f"{count / scale:.{0 if count >= 100 * scale else 1}f}{suffix}".replace(".0", "")


def _format_milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.3g}" if seconds < 1 else f"{1000 * seconds:,.0f}"


def _format_range(counts: pd.Series) -> str:
    return str(counts.min()) if counts.min() == counts.max() else f"{counts.min()}-{counts.max()}"


def _format_latency(median: float, quartiles: tuple[float, float]) -> str:
    lower, upper = map(_format_milliseconds, quartiles)
    return f"{_format_milliseconds(median)} ms (quartiles {lower} to {upper})"


def _format_costs(result: CompressionMeasurements) -> list[str]:
    size_text = (
        f"It has {_format_count(result.parameters.after)} of the {_format_count(result.parameters.before)} parameters "
        f"and {result.flops_kept:.0%} of the FLOPs."
    )
    head_rows = result.table[result.table.kind == "heads"]
    if head_rows.after.sum() < head_rows.before.sum():
        before_text, after_text = _format_range(head_rows.before), _format_range(head_rows.after)
        size_text += f" Attention heads per layer went from {before_text} to {after_text}."
    teacher_latency, student_latency = map(_format_latency, result.latency, result.latency_quartiles)
    lower_bound, upper_bound = result.speedup_interval
    latency_text = (
        f"Latency for {result.timed_samples} samples went from {teacher_latency} to {student_latency} over "
        f"{result.timed_runs:,} runs: {result.speedup:.1f}x as fast (95% interval {lower_bound:.1f} to "
        f"{upper_bound:.1f})."
    )
    return [size_text, latency_text]


def _format_change(result: CompressionMeasurements) -> str:
    lower_bound, upper_bound = result.interval
    output_text = f"output {result.output!r}" if len(result.metrics) > 1 else "output"
    sample_text = "cross-fitted" if result.measured_samples > result.held_out else "held-out"
    text = (
        f"On {result.measured_samples:,} {sample_text} samples its {output_text} changed by {result.change:.2g} "
        f"(95% interval {lower_bound:.2g} to {upper_bound:.2g}). {result.change_definition}"
    )
    if result.unhealed_change is not None:
        text += f" Before distillation it was {result.unhealed_change:.2g}."
    return text


def _format_unpruned_layers(layers: pd.DataFrame) -> list[str]:
    """Return one paragraph for each of the reasons that account for the most FLOPs in the table `layers`."""
    groups = sorted(layers.groupby("reason", sort=False), key=lambda group: -group[1].flops_fraction.sum())
    paragraphs = []
    for reason, group in groups[:_MAX_REASON_COUNT]:
        suffix = f" and {len(group) - 2} more" if len(group) > 2 else ""
        flops_fraction = group.flops_fraction.sum()
        cost_text = f"{flops_fraction:.1%} of the original's FLOPs"
        if flops_fraction < 0.0005:
            cost_text = f"{_format_count(group.parameters.sum())} parameters"
        subject = "Output width not pruned" if group.inputs_pruned.all() else "Not pruned"
        paragraphs.append(f"{subject}, because {reason}: {format_names(group.index[:2])}{suffix} ({cost_text}).")
    if len(groups) > _MAX_REASON_COUNT:
        paragraphs.append("The HTML report and `left_alone` list the other layers that were not pruned.")
    return paragraphs


def format_findings(result: CompressionMeasurements) -> list[str]:
    """Return the paragraphs on the task metrics, the change and the savings. An unpruned copy has none."""
    if result.flops_kept == 1:
        return []
    paragraphs = format_metrics(result)
    if result.score:
        paragraphs.append(f"Your score went from {result.score.before:.4g} to {result.score.after:.4g}.")
    return [*paragraphs, _format_change(result), *_format_costs(result)]


def format_warnings(result: CompressionMeasurements) -> list[str]:
    """Return the paragraphs on what the measurements do not cover, with a remedy for each."""
    paragraphs = []
    is_measurable = isfinite(result.interval[1]) and result.change > 1e-4
    if is_measurable and (interval_ratio := result.interval[1] / result.change) > _MAX_INTERVAL_RATIO:
        required_count = (result.samples + result.held_out) * (log(interval_ratio) / log(_MAX_INTERVAL_RATIO)) ** 2
        paragraphs.append(
            f"The interval of the change is wide. About {ceil(required_count / 100) * 100:,} samples would narrow it "
            f"to a factor of {_MAX_INTERVAL_RATIO}."
        )
    return [*paragraphs, *_format_unpruned_layers(result.left_alone_costs), *result.notes]


def _replace_non_finite(value: Any) -> Any:
    """Return `value` with each NaN or infinity in it replaced by None, since JSON cannot represent them."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_replace_non_finite, value))
    return None if isinstance(value, float) and not isfinite(value) else value


class Shrunk(CompressionMeasurements, JobResult):
    """The result of `shrink`: the compressed `model` and its measurements.

    Printing it shows a summary, and `save` writes a directory that `unalike.load` and `unalike.export` accept.
    `CompressionMeasurements` documents the attributes.
    """

    command_name = "shrink"
    _paragraph_separator = "\n"

    @property
    def status(self) -> Status:
        """The verdict as a code, which is "ok" or names the most serious problem.

        The problems are "collapsed", "exceeds_limit", "not_smaller", "degraded", "unverified" and "not_faster".
        """
        return assess_compression(self).status

    @property
    def verdict(self) -> str:
        """One sentence that states `status` and the measurements that support it."""
        return assess_compression(self).text

    @property
    def next_step(self) -> str:
        """What to do with the model, given its `status`."""
        return assess_compression(self).next_step

    def format_summary(self) -> list[str]:
        """Return the verdict, the next step, the findings and the warnings."""
        return [self.verdict, f"Next step: {self.next_step}", *format_findings(self), *format_warnings(self)]

    def render_html(self) -> str:
        """Return the report as a self-contained HTML page."""
        from unalike.compression.html_report import render_html

        return render_html(self, assess_compression(self), format_findings(self), format_warnings(self))

    def to_dict(self) -> dict[str, Any]:
        """Return the measurements and tables as JSON-compatible values, as in results.json."""
        values: dict[str, Any] = {"format": 1}
        values |= {"status": self.status, "verdict": self.verdict, "next_step": self.next_step}
        for name, value in vars(self).items():
            if isinstance(value, pd.DataFrame):
                values[name] = json.loads(value.reset_index().to_json(orient="records", double_precision=15))
            elif name not in ("model", "signature", "save_context"):
                values[name] = value._asdict() if isinstance(value, BeforeAfter) else value
        return {name: _replace_non_finite(value) for name, value in values.items()}

    def save(self, folder: str | PathLike[str], overwrite: bool = False) -> None:
        """Write the model, the report and the original directory's other files, after verifying that the model reloads.

        Args:
            folder: The output directory. It is created if it does not exist, and must not be the original's.
            overwrite: Whether to replace a result that the directory already contains.

        Raises:
            InputError: The reloaded model's outputs differ on calibration samples. Nothing is written.
        """
        inputs = [self.save_context.source_directory]
        with lock_output_directory(folder, self.command_name, overwrite=overwrite, inputs=inputs) as output_directory:
            self.publish(output_directory, warn=True)

    def publish(self, output_directory: OutputDirectory, warn: bool) -> None:
        """Save to a locked directory. `warn` issues a warning if a library's model can be loaded only with `model=`."""
        model = ShrunkModel(self.model, self.signature)
        files, verify_directory, notes = prepare_model_files(
            model, self.is_uniform, self.save_context, output_directory, warn
        )
        self.notes += [note for note in notes if note not in self.notes]
        # The directory is deployed or shared with the model, and a generation quotes a calibration sample.
        redacted_result = copy(self)
        redacted_result.metrics = {
            output_name: {name: value for name, value in metrics.items() if name != "generation"}
            for output_name, metrics in self.metrics.items()
        }
        report_files = redacted_result.serialize_files()
        output_directory.publish({**files, **report_files}, redacted_result.serialize_results(), verify_directory)
