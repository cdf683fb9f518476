"""In-memory representations of a dataset before preprocessing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from unalike.arrays import Array
from unalike.data.columns import Column
from unalike.data.images import ImageFiles
from unalike.data.numerals import FileSeparators

#: A table of features, or images of shape (rows, channels, height, width).
type Examples = pd.DataFrame | Array | ImageFiles


@dataclass(frozen=True)
class DataRequest:
    """A data source and the user's options for loading it."""

    data: str | pd.DataFrame
    target: str | None = None
    test: Path | pd.DataFrame | None = None
    #: "classification" or "regression". None infers the task from the target.
    task: str | None = None
    #: The names of columns to return unparsed as per-row metadata, such as groups or timestamps.
    annotations: tuple[str, ...] = ()
    #: The names of annotation columns that must not be features.
    excluded_columns: tuple[str, ...] = ()
    #: The directory that stores a public dataset.
    data_dir: Path | None = None
    #: Overrides of the inferred kinds, from column name to one of `column_inference.COLUMN_KIND_OPTIONS`.
    column_kinds: Mapping[str, str] = field(default_factory=dict)
    sheet: str | None = None


@dataclass
class Table:
    """The unparsed cells of a file, indexed by their 1-based row number in the file."""

    cells: pd.DataFrame
    source: object
    notes: list[str] = field(default_factory=list)
    separators: FileSeparators = field(default_factory=FileSeparators)


@dataclass
class RawDataset:
    """A reader's output, with the target not yet encoded. The last `test_row_count` rows are the user's test set."""

    features: Examples
    target: pd.Series
    test_row_count: int = 0
    columns: list[Column] = field(default_factory=list)
    #: Messages that tell the user how the data was parsed.
    notes: list[str] = field(default_factory=list)
    annotations: dict[str, pd.Series] = field(default_factory=dict)
    class_names: Array | None = None
    #: The subject ID columns by name. A subject, such as a patient, has multiple rows.
    subjects: dict[str, pd.Series] = field(default_factory=dict)
    #: The task, if the reader had to determine it in order to parse the target.
    task: str | None = None


@dataclass
class Dataset:
    """A `RawDataset` whose target is encoded as class indices or as regression values."""

    name: str
    features: Examples
    #: Indices into `classes`, or regression targets if `classes` is empty.
    labels: Array
    classes: list[str]
    test_row_count: int = 0
    columns: list[Column] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    annotations: dict[str, pd.Series] = field(default_factory=dict)
    subjects: dict[str, pd.Series] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.labels)
