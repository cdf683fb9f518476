"""The conversion of the pipeline's final state into the result, with the student's measured costs."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from unalike.compression.calibration import count_samples
from unalike.compression.evaluation.divergence import Component
from unalike.compression.evaluation.readings import READINGS
from unalike.compression.evaluation.task_metrics.accumulator import OutputMetrics
from unalike.compression.evaluation.task_metrics.measurement import measure_task_metrics
from unalike.compression.evaluation.task_metrics.names import NameResolver
from unalike.compression.pipeline import CompressionState, StageReport
from unalike.compression.profiling import compare_latencies, count_flops, count_parameters
from unalike.compression.pruning.allocation import PruningPlan
from unalike.compression.pruning.stage import PruningReport
from unalike.compression.report import Shrunk
from unalike.compression.result import BeforeAfter
from unalike.compression.search import estimate_losses
from unalike.errors import format_names
from unalike.serialization.signatures import infer_input_signature

_CURVE_POINT_COUNT = 60


def _build_width_table(plan: PruningPlan) -> pd.DataFrame:
    rows = {
        group.name: (
            group.unit_type,
            group.width * group.heads_per_unit,
            width * group.heads_per_unit,
            width / group.width,
        )
        for group, width in plan.widths.items()
    }
    return pd.DataFrame(list(rows.values()), pd.Index(rows, name="layer"), ["kind", "before", "after", "kept"])


def _build_loss_curve(report: PruningReport) -> pd.DataFrame:
    plans, measured_losses = report.plans, report.measured_losses
    if report.plan_index and report.change is not None and not report.config.has_user_score:
        measured_losses = measured_losses | {report.plan_index: report.change}
    # Errors compound under heavy pruning, so the change can grow linearly in the cost. The curve shows the worse case.
    estimated_losses = np.maximum(
        *(estimate_losses(plans, measured_losses, exponent) for exponent in (report.cost_exponent, 1.0))
    )
    flops_fractions = np.array([plan.flops_fraction for plan in plans])
    grid_indices = np.searchsorted(-flops_fractions, -np.linspace(1, flops_fractions[-1], _CURVE_POINT_COUNT))
    plan_indices = sorted({*grid_indices.clip(max=len(plans) - 1).tolist(), *measured_losses})
    columns = {
        "estimated": estimated_losses[plan_indices],
        "measured": [measured_losses.get(index, np.nan) for index in plan_indices],
    }
    return pd.DataFrame(columns, pd.Index(flops_fractions[plan_indices], name="flops"))


def _build_stage_table(reports: Sequence[StageReport]) -> pd.DataFrame:
    rows = [(report.status, np.nan if report.change is None else report.change, report.reason) for report in reports]
    return pd.DataFrame(
        rows, pd.Index([report.name for report in reports], name="stage"), ["status", "change", "reason"]
    )


def _describe_change(component: Component) -> str:
    spec, definition = component.spec, READINGS[component.reading].description
    if component.column is not None and spec.column_count > 1:
        definition += f" (column {component.column})"
    if spec.kind == "unknown":
        return (
            f"The output's type is unknown ({spec.evidence}), so the change is the largest under the readings "
            f"{format_names(spec.readings)}: {definition}. kind= sets the type."
        )
    text = f"The change is {definition}. The output was read as {spec.kind!r}, because {spec.evidence}."
    return f"{text} The readings {format_names(spec.readings)} were checked." if len(spec.readings) > 1 else text


def _measure_task_metrics(state: CompressionState, names: NameResolver) -> dict[str, OutputMetrics]:
    state.report_progress("Computing task metrics", 0, 1)
    evaluator = state.evaluator
    return measure_task_metrics(
        state.teacher,
        state.student,
        evaluator.output_reader,
        state.splits.test,
        evaluator.teacher_cache.get_outputs,
        names,
    )


def summarize_compression(state: CompressionState, names: NameResolver) -> Shrunk:
    """Profile and evaluate the student of the final `state`, and return the result of `shrink`."""
    task_metrics = _measure_task_metrics(state, names)
    first_metrics = next(iter(task_metrics.values()))
    accuracy = next((item.values["accuracy"] for item in task_metrics.values() if "accuracy" in item.values), None)
    assert state.evaluation is not None
    state.report_progress("Timing", 0, 1)
    teacher, student, example, splits = state.teacher, state.student, state.example, state.splits
    pruning_report, divergence = state.get_report(PruningReport), state.evaluation.divergence
    timed_batch = sorted(splits.test.values(), key=lambda batch: batch.nbytes)[len(splits.test) // 2]
    latencies = compare_latencies(teacher, student, timed_batch)
    teacher_score = state.evaluator.score_teacher()
    notes = [*first_metrics.notes, *example.notes, *state.notes]
    return Shrunk(
        model=student,
        change=divergence.change,
        interval=divergence.interval,
        kind=divergence.output_spec.kind,
        output=divergence.output_spec.name,
        limit=pruning_report.config.max_loss,
        unhealed_change=pruning_report.change if pruning_report.change != divergence.change else None,
        flops=BeforeAfter(pruning_report.teacher_flops / example.size, count_flops(student, example) / example.size),
        parameters=BeforeAfter(count_parameters(teacher), count_parameters(student)),
        latency=BeforeAfter(*latencies.medians),
        latency_quartiles=latencies.quartiles,
        speedup_interval=latencies.speedup_interval,
        timed_runs=latencies.run_count,
        timed_samples=timed_batch.size,
        accuracy=None if accuracy is None else BeforeAfter(**accuracy),
        score=None if teacher_score is None else BeforeAfter(teacher_score, teacher_score - state.evaluation.loss),
        samples=count_samples(splits.train_and_validation.values()),
        held_out=count_samples(splits.test.values()),
        measured_samples=len(divergence.errors),
        table=_build_width_table(pruning_report.plans[pruning_report.plan_index]),
        curve=_build_loss_curve(pruning_report),
        left_alone=dict(pruning_report.unprunable_layers.reason.items()),
        left_alone_costs=pruning_report.unprunable_layers,
        by_class=first_metrics.by_class,
        notes=notes,
        stages=_build_stage_table(state.reports),
        signature=infer_input_signature(example),
        is_uniform=bool(pruning_report.config.uniform),
        change_definition=_describe_change(divergence.worst_component),
        metrics={name: metrics.values for name, metrics in task_metrics.items()},
    )
