"""The data that `inspect` measures, without its presentation."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import pandas as pd

from unalike.compression.estimate import PruningEstimate
from unalike.errors import format_names
from unalike.inspection.activation_profile import ActivationProfile
from unalike.inspection.findings import MIN_ROW_COUNT, Finding, describe_findings_by_layer, merge_findings
from unalike.inspection.layers import ADDITIONAL_COLUMNS, LABEL_COLUMNS, MAIN_COLUMNS, LayersByName
from unalike.jobs.output_directories import serialize_table

_RESULTS_FORMAT = 1


def map_to_layer_names(fractions: Mapping[str, float], aliases: Mapping[str, str]) -> dict[str, float]:
    """Re-key `fractions` from the consumer modules, by which `shrink` identifies units, to the table's layer names."""
    fractions_by_name: dict[str, float] = {}
    for consumer_name, fraction in fractions.items():
        name = f"{consumer_name} (input)"
        fractions_by_name.setdefault(aliases.get(name, name), fraction)
    return fractions_by_name


def concatenate_by_layer(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Concatenate the `tables` of several models into one that is indexed by layer and model, grouped by layer."""
    table = pd.concat(tables, names=["model"]).swaplevel()
    return table.loc[table.index.unique(0)]


def _build_table(layers: LayersByName, estimate: PruningEstimate | None) -> pd.DataFrame:
    rows = [layer.values for layer in layers.values()]
    columns = MAIN_COLUMNS + ADDITIONAL_COLUMNS + (LABEL_COLUMNS if any("ldm" in row for row in rows) else [])
    table = pd.DataFrame(rows, pd.Index(list(layers), name="layer"), columns)
    if estimate is not None and estimate.reason is None:
        unit_fractions = map_to_layer_names(estimate.unit_fraction_by_layer, layers.aliases)
        table.insert(2, "removable", pd.Series(unit_fractions, dtype=float))
    return table


def _collect_notes(profile: ActivationProfile, undersampled_names: list[str]) -> list[str]:
    notes = [f"{name!r} was skipped: {reason}." for name, reason in profile.skip_reasons.items()] + profile.notes
    if undersampled_names:
        notes.append(
            f"Layers with fewer than {MIN_ROW_COUNT} rows are not assessed: {format_names(undersampled_names)}."
        )
    elif names := [name for name, layer in profile.layers.items() if layer.values["rows"] < layer.unit_count]:
        location = repr(names[0]) if len(names) == 1 else f"{len(names)} layers"
        notes.append(f"There are fewer rows than units in {location}, so more data would increase the measured rank.")
    return notes


@dataclass(eq=False, repr=False)
class InspectionMeasurements:
    """The measurements of one model. `Inspection` documents the public fields."""

    #: The model's name in the report's title.
    name: str
    layers: LayersByName
    table: pd.DataFrame
    advice: list[Finding]
    findings: dict[str, str]
    notes: list[str]
    removable: float | None
    #: The pruning estimate, or None if none was requested.
    estimate: PruningEstimate | None
    sample_count: int
    class_names: list[str]
    #: The layers that were skipped, or that have too few rows for findings.
    unassessed_names: list[str]
    #: The code or command line that prunes this model.
    shrink_command: str = "unalike.shrink(model, data)"

    @classmethod
    def from_profile(cls, profile: ActivationProfile, name: str, estimate: PruningEstimate | None = None) -> Self:
        """Derive the table, the findings and the notes of the model `name` from `profile` and `estimate`."""
        layers = profile.layers
        undersampled_names = [key for key, layer in layers.items() if layer.values["rows"] < MIN_ROW_COUNT]
        return cls(
            name=name,
            layers=layers,
            table=_build_table(layers, estimate),
            advice=merge_findings(layers),
            findings=describe_findings_by_layer(layers),
            notes=_collect_notes(profile, undersampled_names),
            removable=estimate.flops_fraction if estimate is not None and estimate.reason is None else None,
            estimate=estimate,
            sample_count=profile.sample_count,
            class_names=profile.class_names,
            unassessed_names=[*profile.skip_reasons, *undersampled_names],
        )

    def to_dict(self) -> dict[str, Any]:
        """Return each layer's table row, `dead`, `duplicates` and `finding` as JSON values, by layer name."""
        return {
            name: row | {"dead": layer.dead, "duplicates": layer.duplicates, "finding": self.findings.get(name, "")}
            for (name, layer), row in zip(self.layers.items(), serialize_table(self.table).values(), strict=True)
        }

    def summary_dict(self) -> dict[str, Any]:
        """Return `removable`, the number of `samples`, the merged `findings` and the `notes` as JSON values."""
        findings = [asdict(finding) for finding in self.advice]
        return {"removable": self.removable, "samples": self.sample_count, "findings": findings, "notes": self.notes}


@dataclass(eq=False, repr=False)
class SideBySideMeasurements:
    """The measurements of several models. `SideBySide` documents the fields."""

    inspections: dict[str, InspectionMeasurements]
    table: pd.DataFrame

    def to_dict(self) -> dict[str, Any]:
        """Return each inspection's `to_dict()` under "models" and its `summary_dict()` under "summaries"."""
        return serialize_inspections(self.inspections)


def serialize_inspections(inspections: Mapping[str, InspectionMeasurements]) -> dict[str, Any]:
    """Return the content of results.json for `inspections`, which are keyed by model name."""
    return {
        "format": _RESULTS_FORMAT,
        "models": {name: inspection.to_dict() for name, inspection in inspections.items()},
        "summaries": {name: inspection.summary_dict() for name, inspection in inspections.items()},
    }
