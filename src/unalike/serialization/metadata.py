"""Validate the content of model.json, including the constraints that span several sections."""

import json
from pathlib import Path
from typing import Any

from unalike.data.columns import Column
from unalike.data.numerals import NumberFormat
from unalike.data.row_hashes import TrainingDataRecord
from unalike.errors import InputError
from unalike.jobs.output_directories import RESULTS_FILE_NAME
from unalike.serialization import schema
from unalike.serialization.format_migrations import migrate_predictor_metadata
from unalike.serialization.schema import CURRENT_FORMAT, METADATA_FILE_NAME, SHRUNK_KIND, Metadata, validate_section

_FEATURE_SCHEMAS: dict[str, type[Any]] = {
    "category": schema.CategoryFeatureSchema,
    "date": schema.DateFeatureSchema,
    "number": schema.NumberFeatureSchema,
}


def deserialize_columns(metadata: Metadata) -> list[Column]:
    """Return the parsing configuration of each table column in a predictor's validated `metadata`."""
    return [
        Column(**column | {"spelling": NumberFormat(**column["spelling"]), "words": tuple(column["words"])})
        for column in metadata["columns"]
    ]


def read_training_data_record(metadata: Metadata, directory: Path) -> TrainingDataRecord | None:
    """Return the training data record of the predictor that has `metadata` and is saved in `directory`, or None.

    Release 0.3.0 stored no record in model.json, so the name and the row counts then come from results.json.
    """
    if "training_data" in metadata:
        return validate_section(metadata["training_data"], TrainingDataRecord, "training_data")
    try:
        summary = json.loads((directory / RESULTS_FILE_NAME).read_bytes())["data"]
        return TrainingDataRecord(str(summary["name"]), (summary["rows"], summary["rows"] - summary["split"]["test"]))
    except (OSError, ValueError, KeyError, TypeError):  # The directory does not contain the results of `compare`.
        return None


def _validate_table_preprocessing(metadata: Metadata) -> None:
    """Check that `preprocessing.columns` has one entry of the matching kind for each feature of `columns`."""
    validate_section(metadata["preprocessing"], schema.TablePreprocessingSchema, "preprocessing")
    features, columns = metadata["preprocessing"]["columns"], deserialize_columns(metadata)
    kinds_by_name = {column.name: column.kind for column in columns if column.is_used}
    kinds_by_name |= {column.token_feature_name: "category" for column in columns if column.words}
    if columns and (unmatched_names := kinds_by_name.keys() ^ {feature["name"] for feature in features}):
        raise ValueError(
            f"in {METADATA_FILE_NAME}, {min(unmatched_names)!r} is in only one of columns and preprocessing.columns."
        )
    for index, feature in enumerate(features):
        path = f"preprocessing.columns[{index}]"
        validate_section(feature, _FEATURE_SCHEMAS[kinds_by_name.get(feature["name"], "number")], path)
        if feature.get("spread", 1) <= 0:
            raise ValueError(f"in {METADATA_FILE_NAME}, {path}.spread must be positive, got {feature['spread']!r}.")


def validate_metadata(metadata: Any) -> Metadata:
    """Return the parsed model.json `metadata` in the current format.

    Raises:
        ValueError: A field is missing or invalid. The message names it.
        InputError: The format version is newer than this release supports.
    """
    format_version = validate_section(metadata, schema.HeaderSchema).format
    if format_version > CURRENT_FORMAT:
        raise InputError(
            f"The model has format {format_version}, which requires a newer unalike. "
            f"This release supports formats up to {CURRENT_FORMAT}."
        )
    if metadata.get("kind") == SHRUNK_KIND:
        validate_section(metadata, schema.ShrunkModelSchema)
        return metadata
    metadata = migrate_predictor_metadata(metadata)
    validate_section(metadata, schema.PredictorSchema)
    if metadata["columns"] or metadata["backbone_preprocessing"]:
        _validate_table_preprocessing(metadata)
    else:
        validate_section(metadata["preprocessing"], schema.ImagePreprocessingSchema, "preprocessing")
    return metadata
