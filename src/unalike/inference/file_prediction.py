"""Run a predictor on an input file, and write the results to an output file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import pandas as pd

from unalike.data.images import ImageFiles
from unalike.data.writing import infer_output_format, serialize_output_table
from unalike.errors import InputError
from unalike.inference.predictor import EncodedRows, Predictor
from unalike.jobs.files import write_atomically
from unalike.jobs.output_directories import create_writable_directory

OutputType = Literal["predictions", "probabilities", "embeddings"]


def _compute_output_table(predictor: Predictor, rows: EncodedRows, output_type: OutputType) -> pd.DataFrame:
    if output_type == "embeddings":
        return pd.DataFrame(predictor.embed(rows)).add_prefix("feature_")
    if output_type == "predictions":
        return pd.DataFrame({"prediction": predictor.predict(rows)})
    probabilities = predictor.predict_proba(rows)
    predictions = probabilities.idxmax(axis=1).rename("prediction")
    return pd.concat([predictions, probabilities.add_prefix("probability_")], axis=1)


def predict_file(
    predictor: Predictor,
    input_path: str,
    output_path: Path,
    output_type: OutputType,
    *,
    sheet: str | None,
    column_formats: Mapping[str, str],
    overwrite: bool,
) -> list[str]:
    """Write one row to `output_path` for each row of `input_path`, and return the messages for the user."""
    infer_output_format(output_path)  # Rejects an unsupported suffix before the data is read.
    if output_path.is_dir() or output_path.resolve() == Path(input_path).resolve():
        raise InputError(f"--out must be a file other than the input, got {output_path}.")
    if output_path.exists() and output_path.stat().st_size and not overwrite:
        raise InputError(f"{output_path} already exists. Choose another --out, or add --overwrite.")
    rows = predictor.read(input_path, sheet=sheet, columns=column_formats)
    create_writable_directory(output_path.parent)
    table = _compute_output_table(predictor, rows, output_type)
    if isinstance(rows.examples, ImageFiles):
        table["file"] = list(map(str, rows.examples.paths))
    write_atomically(output_path, serialize_output_table(table, output_path))
    return [*rows.notes, f"Wrote {len(table):,} rows to {output_path}."]
