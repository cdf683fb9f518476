"""Upgrade the model.json of an earlier format version to the current one."""

from typing import Any

from msgspec import Struct, field

from unalike.serialization.schema import Metadata, validate_section

# If a column's median is at least this large, "8.200" in a semicolon-separated file means 8200 and not 8.2.
_MIN_COARSE_MEDIAN = 1000


class _Format1ColumnSchema(Struct):
    name: str


class _Format1FeatureSchema(Struct):
    name: Any = None
    centre: float | bool = 0.0


class _Format1PreprocessingSchema(Struct):
    columns: list[_Format1FeatureSchema] = field(default_factory=list)


class _Format1Schema(Struct):
    """The fields of format 1 that the migration reads. The current schema validates the others afterwards."""

    columns: list[_Format1ColumnSchema]
    preprocessing: _Format1PreprocessingSchema


def _migrate_format_1(metadata: Metadata) -> Metadata:
    """Return `metadata` in format 2. Format 1 stored no number or date formats, so they are inferred from each file."""
    features = validate_section(metadata, _Format1Schema).preprocessing.columns
    coarse_names = {feature.name for feature in features if abs(feature.centre) >= _MIN_COARSE_MEDIAN}
    columns = []
    for column in metadata["columns"]:
        number_format = {"decimal": "", "thousands": "", "is_coarse": column["name"] in coarse_names, "unit": ""}
        columns.append(column | {"first_year": None, "spelling": number_format, "words": [], "follows_file": True})
    return metadata | {"format": 2, "columns": columns}


def migrate_predictor_metadata(metadata: Metadata) -> Metadata:
    """Return a predictor's `metadata` in the current format. Metadata that needs no migration is returned as is."""
    return _migrate_format_1(metadata) if metadata["format"] == 1 else metadata
