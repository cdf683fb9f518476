"""Describe the differences between two inspections in sentences."""

from collections.abc import Iterator

from unalike.errors import format_names
from unalike.inspection.layers import LayerStatistics
from unalike.inspection.result import InspectionMeasurements

_LayerPairs = dict[str, tuple[LayerStatistics, LayerStatistics]]

# Differences below these thresholds are not reported.
_MIN_RELATIVE_CHANGE = 0.1
_MIN_UNIT_FRACTION_CHANGE = 0.02
_MIN_ABSOLUTE_CHANGE = 0.05
_MIN_REMOVABLE_CHANGE = 0.03


def _compute_relative_change(column: str, baseline: LayerStatistics, candidate: LayerStatistics) -> float:
    baseline_value, candidate_value = baseline.values[column], candidate.values[column]
    change = (candidate_value - baseline_value) / max(baseline_value, candidate_value, 1)
    return change if abs(change) >= _MIN_RELATIVE_CHANGE and abs(candidate_value - baseline_value) > 1 else 0


def _compute_unit_fraction_change(column: str, baseline: LayerStatistics, candidate: LayerStatistics) -> float:
    change = candidate.values[column] / candidate.unit_count - baseline.values[column] / baseline.unit_count
    return change if abs(change) >= _MIN_UNIT_FRACTION_CHANGE else 0


def _compute_absolute_change(column: str, baseline: LayerStatistics, candidate: LayerStatistics) -> float:
    change = candidate.values.get(column, 0) - baseline.values.get(column, 0)
    return change if abs(change) >= _MIN_ABSOLUTE_CHANGE else 0


# Each entry has a column, a function that returns its change (0 below the threshold), and the phrases for an
# increase and a decrease.
_COMPARED_METRICS = [
    ("directions", _compute_relative_change, "uses more directions", "uses fewer directions"),
    ("dead_units", _compute_unit_fraction_change, "has more dead units", "has fewer dead units"),
    ("duplicate_units", _compute_unit_fraction_change, "has more duplicate units", "has fewer duplicate units"),
    ("correlation", _compute_absolute_change, "has a higher unit correlation", "has a lower unit correlation"),
    ("mean_cosine", _compute_absolute_change, "has a higher cosine similarity", "has a lower cosine similarity"),
]


def _find_final_feature_layer(inspection: InspectionMeasurements) -> str | None:
    names = [name for name, layer in inspection.layers.items() if layer.role in ("features", "output", "matrix")]
    return names[-1] if names else None


def _match_layers(baseline: InspectionMeasurements, candidate: InspectionMeasurements) -> _LayerPairs:
    """Pair the finite layers by name. If under half of the names match, pair only the final feature layers."""
    pairs = {
        repr(name): (layer, candidate.layers[name])
        for name, layer in baseline.layers.items()
        if name in candidate.layers
    }
    baseline_name, candidate_name = _find_final_feature_layer(baseline), _find_final_feature_layer(candidate)
    is_different_architecture = len(pairs) < min(len(baseline.layers), len(candidate.layers)) / 2
    if is_different_architecture and baseline_name is not None and candidate_name is not None:
        pairs = {"the final features": (baseline.layers[baseline_name], candidate.layers[candidate_name])}
    return {name: pair for name, pair in pairs.items() if all("directions" in layer.values for layer in pair)}


def _describe_layer_differences(pairs: _LayerPairs, baseline_name: str, candidate_name: str) -> Iterator[str]:
    if resized_names := [name for name, pair in pairs.items() if pair[0].unit_count != pair[1].unit_count]:
        baseline_count, candidate_count = (sum(pairs[name][i].unit_count for name in resized_names) for i in (0, 1))
        location = resized_names[0] if len(resized_names) == 1 else f"{len(resized_names)} layers"
        yield (
            f"In {location}, {candidate_name} has {candidate_count:,} units and {baseline_name} has {baseline_count:,}."
        )
    for column, compute_change, increase_phrase, decrease_phrase in _COMPARED_METRICS:
        changes = {name: compute_change(column, *pair) for name, pair in pairs.items()}
        for sign, phrase in ((1, increase_phrase), (-1, decrease_phrase)):
            if names := [name for name, change in changes.items() if sign * change > 0]:
                top_name = max(names, key=lambda name: abs(changes[name]))
                baseline_value, candidate_value = (round(layer.values[column], 2) for layer in pairs[top_name])
                location = top_name if len(names) == 1 else f"{len(names)} of {len(pairs)} layers, most in {top_name}"
                yield (
                    f"{candidate_name} {phrase} than {baseline_name} in {location}: "
                    f"{candidate_value:,g} versus {baseline_value:,g}."
                )


def describe_differences(
    baseline_name: str, baseline: InspectionMeasurements, candidate_name: str, candidate: InspectionMeasurements
) -> list[str]:
    """Return one sentence for each notable difference between `candidate` and `baseline`."""
    sentences = []
    if (
        baseline.removable is not None
        and candidate.removable is not None
        and abs(baseline.removable - candidate.removable) >= _MIN_REMOVABLE_CHANGE
    ):
        sentences.append(
            f"About {candidate.removable:.0%} of the FLOPs of {candidate_name} are redundant, "
            f"versus {baseline.removable:.0%} for {baseline_name}."
        )
    pairs = _match_layers(baseline, candidate)
    sentences += _describe_layer_differences(pairs, baseline_name, candidate_name)
    baseline_titles, candidate_titles = (
        {finding.title.lower() for finding in inspection.advice} for inspection in (baseline, candidate)
    )
    for name, exclusive_titles in (
        (baseline_name, baseline_titles - candidate_titles),
        (candidate_name, candidate_titles - baseline_titles),
    ):
        if exclusive_titles:
            sentences.append(f"Findings only in {name}: {format_names(sorted(exclusive_titles))}.")
    if not pairs:
        return [*sentences, f"{baseline_name} and {candidate_name} have no measured layer in common."]
    if baseline.sample_count != candidate.sample_count:
        sentences.append(
            f"The sample counts differ ({baseline.sample_count:,} and {candidate.sample_count:,}), "
            "and the measured rank grows with the sample count."
        )
    return sentences or [f"{baseline_name} and {candidate_name} have similar metrics in every common layer."]
