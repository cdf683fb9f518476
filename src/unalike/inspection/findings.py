"""Detect problems in the layer statistics, and attach a severity and a remedy to each."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from unalike.diagnostics.redundancy import count_principal_components, estimate_null_component_count
from unalike.inspection import assessments
from unalike.inspection.assessments import SEVERITY_LABELS, Assessment, Severity
from unalike.inspection.layers import EXPLAINED_VARIANCE_FRACTION, LayersByName, LayerStatistics
from unalike.inspection.selection import OUTPUT_NAME

#: With fewer rows, sampling noise alone makes units appear dead, duplicated or collapsed.
MIN_ROW_COUNT = 10
# Each test is a fraction of the variance and a maximum rank ratio. A layer is collapsed if the ratio of its principal
# component count to that of independent units is within the maximum. The second test tolerates noise that spreads a
# tenth of the variance over all directions.
_COLLAPSE_TESTS = ((EXPLAINED_VARIANCE_FRACTION, 0.25), (0.85, 0.15))
_MIN_DIRECTION_COUNT = 8
_MAX_MEAN_COSINE = 0.95
_MIN_WITHIN_CLASS_FRACTION = 0.05
# Dead or duplicate units are negligible unless they reach this fraction of some layer.
_MIN_NOTABLE_UNIT_FRACTION = 0.01
# Conventional names of a classification head, whose logits are inherently similar and of low rank.
_CLASSIFIER_NAMES = {"classifier", "fc", "head", "lm_head", "score"}
# With fewer rows, a unit that is active on 1% of the rows often appears dead.
_MIN_ROW_COUNT_FOR_DEAD_UNITS = 200

# The order of the kinds breaks ties between findings of equal severity.
_TITLES_BY_KIND = {
    "not finite": "NaN or infinity",
    "constant": "Constant output",
    "collapse": "Low rank",
    "cone": "High cosine similarity",
    "dead": "Dead units",
    "duplicates": "Duplicate units",
    "labels only": "Within-class collapse",
}


@dataclass(frozen=True)
class Finding:
    """A condition that was detected in one layer, or with the same assessment in several layers.

    Attributes:
        kind: "not finite", "constant", "collapse", "cone", "dead", "duplicates" or "labels only".
        layers: The names of the affected layers, starting with the most affected.
        what: A description of the measurement.
        weight: The severity: "matters", "depends", "wasteful" or "normal".
        why: The reason for that severity.
        advice: The recommended action.
    """

    kind: str
    layers: tuple[str, ...]
    what: str
    weight: Severity
    why: str
    advice: str

    @property
    def title(self) -> str:
        """The display name of `kind`."""
        return _TITLES_BY_KIND[self.kind]

    @property
    def severity_text(self) -> str:
        """The severity and its reason, as a sentence."""
        return f"{SEVERITY_LABELS[self.weight]}: {self.why}"

    def __str__(self) -> str:
        return f"{self.what} {self.severity_text} {self.advice}"


@dataclass(frozen=True)
class _LayerFinding:
    """A finding in one layer. `magnitude` ranks it among findings of the same `kind`."""

    kind: str
    description: str
    magnitude: float
    assessment: Assessment


@dataclass(frozen=True)
class _LayerContext:
    """The properties of a layer that depend on its position in the model."""

    #: Whether the layer is in the last third of a model that has a head.
    is_near_head: bool
    #: The number of outputs of that head, or 0.
    head_output_count: int
    is_class_logits: bool


def _format_indices(indices: list[Any]) -> str:
    """Format the first four entries of `indices`, which may be nested lists."""
    texts = [f"[{_format_indices(entry)}]" if isinstance(entry, list) else str(entry) for entry in indices[:4]]
    return ", ".join([*texts, "..."] if len(indices) > 4 else texts)


def _has_outlier_units(layer: LayerStatistics) -> bool:
    """Return whether 1% of the units account for more than half of the variance."""
    variances = np.sort(layer.sample.var(0).numpy())
    return bool(variances[-math.ceil(layer.unit_count / 100) :].sum() > variances.sum() / 2)


def _classify_collapse(layer: LayerStatistics, context: _LayerContext, direction_count: int) -> Assessment:
    class_count = layer.class_count
    if layer.role in ("matrix", "output", "scores"):
        if class_count and direction_count >= class_count - 1 and layer.values["within_class"] < 0.5:
            return assessments.EXPLAINED_BY_CLASSES
        return assessments.LOW_RANK_OUTPUT if layer.role == "scores" else assessments.LOW_RANK_EMBEDDINGS
    if layer.role == "features":
        is_rank_too_low = layer.values["directions"] < math.log2(max(1, class_count or context.head_output_count)) - 1
        return assessments.RANK_TOO_LOW_FOR_CLASSES if is_rank_too_low else assessments.TASK_SPECIFIC_FEATURES
    if layer.role == "block":
        if _has_outlier_units(layer):
            return assessments.OUTLIER_UNITS
        return assessments.TASK_SPECIFIC_FEATURES if context.is_near_head else assessments.LOW_RANK_BLOCK_OUTPUT
    return assessments.EXCESS_WIDTH


def _detect_collapse(layer: LayerStatistics, context: _LayerContext) -> Iterator[_LayerFinding]:
    for variance_fraction, max_rank_ratio in _COLLAPSE_TESTS:
        direction_count = count_principal_components(variance_fraction, layer.variances)
        null_count = estimate_null_component_count(variance_fraction, layer.spectrum_row_count, layer.unit_count)
        if null_count >= _MIN_DIRECTION_COUNT and direction_count <= max_rank_ratio * null_count:
            description = (
                f"its {layer.unit_count:,} units have collapsed onto {direction_count:,} "
                f"direction{'s' * (direction_count != 1)} for {variance_fraction:.0%} of the variance, whereas "
                f"independent units would need {null_count:,} at this row count."
            )
            assessment = _classify_collapse(layer, context, direction_count)
            yield _LayerFinding("collapse", description, -direction_count / null_count, assessment)
            return


def _detect_redundant_units(layer: LayerStatistics) -> Iterator[_LayerFinding]:
    unit_count, is_matrix = layer.unit_count, layer.role == "matrix"
    if dead_count := len(layer.dead):
        assessment = assessments.REDUNDANT_COLUMNS if is_matrix else assessments.DEAD_UNITS
        if layer.values["rows"] < _MIN_ROW_COUNT_FOR_DEAD_UNITS:
            assessment = assessments.POSSIBLY_SPARSE_UNITS
        verb = "is" if dead_count == 1 else "are"
        description = (
            f"{dead_count:,} of its {unit_count:,} units {verb} constant on this data ({_format_indices(layer.dead)})."
        )
        yield _LayerFinding("dead", description, dead_count / unit_count, assessment)
    if duplicate_count := int(layer.values["duplicate_units"]):
        assessment = assessments.REDUNDANT_COLUMNS if is_matrix else assessments.DUPLICATE_UNITS
        verb = "duplicates" if duplicate_count == 1 else "duplicate"
        description = (
            f"{duplicate_count:,} of its {unit_count:,} units nearly {verb} another unit "
            f"({_format_indices(layer.duplicates)})."
        )
        yield _LayerFinding("duplicates", description, duplicate_count / unit_count, assessment)


def _detect_layer_findings(layer: LayerStatistics, context: _LayerContext) -> Iterator[_LayerFinding]:
    values = layer.values
    if "directions" not in values:
        yield _LayerFinding("not finite", "its activations contain NaN or infinity.", 0, assessments.NON_FINITE)
        return
    if values["rows"] < MIN_ROW_COUNT:
        return
    if len(layer.dead) == layer.unit_count:
        yield _LayerFinding("constant", "its activations are equal for every input.", 0, assessments.CONSTANT_OUTPUT)
        return
    if context.is_class_logits:
        return
    yield from _detect_collapse(layer, context)
    if layer.unit_count >= _MIN_DIRECTION_COUNT and (mean_cosine := values["mean_cosine"]) > _MAX_MEAN_COSINE:
        assessment = {
            "matrix": assessments.ANISOTROPIC_EMBEDDINGS,
            "output": assessments.ANISOTROPIC_EMBEDDINGS,
            "scores": assessments.ANISOTROPIC_OUTPUT,
        }.get(layer.role, assessments.COMMON_OFFSET)
        description = f"its samples have collapsed into a narrow cone, with a mean cosine of {mean_cosine:.3f}."
        yield _LayerFinding("cone", description, mean_cosine, assessment)
    yield from _detect_redundant_units(layer)
    if layer.role != "scores" and (within_fraction := values.get("within_class", 1)) < _MIN_WITHIN_CLASS_FRACTION:
        assessment = assessments.EXPLAINED_BY_CLASSES if layer.role == "matrix" else assessments.TASK_SPECIFIC_FEATURES
        description = f"only {within_fraction:.1%} of its variance is within classes."
        yield _LayerFinding("labels only", description, -within_fraction, assessment)


def _detect_findings(layers: LayersByName) -> list[tuple[str, _LayerFinding]]:
    """Return every finding with the name of its layer, in execution order."""
    head_widths = [layer.unit_count for layer in layers.values() if layer.role == "scores"]
    has_head = bool(head_widths) or any(layer.role == "features" for layer in layers.values())
    output_path_segments = {
        segment for alias, name in layers.aliases.items() if name == OUTPUT_NAME for segment in alias.split(".")
    }
    has_classifier = bool(output_path_segments & _CLASSIFIER_NAMES)
    named_findings = []
    for index, (name, layer) in enumerate(layers.items()):
        context = _LayerContext(
            is_near_head=has_head and index >= len(layers) * 2 / 3 - 1,
            head_output_count=min(head_widths, default=0),
            is_class_logits=name == OUTPUT_NAME and layer.role == "scores" and has_classifier,
        )
        named_findings += [(name, finding) for finding in _detect_layer_findings(layer, context)]
    notable_kinds = {
        finding.kind
        for _, finding in named_findings
        if finding.kind not in ("dead", "duplicates") or finding.magnitude >= _MIN_NOTABLE_UNIT_FRACTION
    }
    return [
        (name, finding if finding.kind in notable_kinds else replace(finding, assessment=assessments.NEGLIGIBLE_COST))
        for name, finding in named_findings
    ]


def merge_findings(layers: LayersByName) -> list[Finding]:
    """Return the findings in `layers`, merged by kind and assessment and sorted by descending severity."""
    groups = defaultdict(list)
    for name, layer_finding in _detect_findings(layers):
        groups[layer_finding.kind, layer_finding.assessment].append((name, layer_finding))
    findings = []
    for (kind, assessment), named_findings in groups.items():
        named_findings.sort(key=lambda pair: -pair[1].magnitude)
        names = tuple(name for name, _ in named_findings)
        location = repr(names[0]) if len(names) == 1 else f"{len(names)} layers, most pronounced in {names[0]!r}"
        description = f"{_TITLES_BY_KIND[kind]} in {location}: {named_findings[0][1].description}"
        findings.append(Finding(kind, names, description, assessment.severity, assessment.reason, assessment.remedy))
    severities, kinds = list(SEVERITY_LABELS), list(_TITLES_BY_KIND)
    return sorted(findings, key=lambda finding: (severities.index(finding.weight), kinds.index(finding.kind)))


def describe_findings_by_layer(layers: LayersByName) -> dict[str, str]:
    """Return the findings in `layers` as text, keyed by the names of the layers that have any."""
    sentences_by_name = defaultdict(list)
    for name, finding in _detect_findings(layers):
        assessment = finding.assessment
        description = finding.description[0].upper() + finding.description[1:]
        sentences_by_name[name].append(
            f"{description} {SEVERITY_LABELS[assessment.severity]}: {assessment.reason} {assessment.remedy}"
        )
    return {name: " ".join(sentences) for name, sentences in sentences_by_name.items()}
