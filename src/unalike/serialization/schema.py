"""The msgspec schemas of model.json."""

import re
import sys
from typing import Annotated, Any, Literal

import msgspec
import torch
from msgspec import UNSET, Meta, Struct, UnsetType, field

from unalike.data.columns import ColumnKind

CURRENT_FORMAT = 2
METADATA_FILE_NAME, WEIGHTS_FILE_NAME = "model.json", "model.safetensors"
CONFIG_FILE_NAME, GENERATION_CONFIG_FILE_NAME = "config.json", "generation_config.json"
#: The "kind" of a network that `shrink` saved without preprocessing. A predictor's metadata has no "kind".
SHRUNK_KIND = "shrunk"

Metadata = dict[str, Any]

# Python's JSON parser accepts NaN and Infinity, which these bounds reject.
FiniteFloat = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
_FINITE_BOUND_PATTERN = re.compile(rf"`float` [<>]= -?{re.escape(repr(sys.float_info.max))}")
_Separator = Literal["", ".", ","]


def validate_section[T](value: Any, schema: type[T], path: str = "") -> T:
    """Return `value` converted to `schema`, or raise a ValueError that names the invalid field.

    Args:
        value: Parsed JSON.
        schema: A type that msgspec supports.
        path: The location of `value` in model.json, such as "preprocessing.columns[0]". Empty for the root.
    """
    try:
        return msgspec.convert(value, schema)
    except msgspec.ValidationError as error:
        message, _, relative_path = str(error).partition(" - at `$")
        location = (path + relative_path.removesuffix("`")).lstrip(".") or "the root object"
        message = _FINITE_BOUND_PATTERN.sub("a finite `float`", message)
        raise ValueError(f"in {METADATA_FILE_NAME}, {location} is invalid: {message}.") from error


def _validate_dtype_name(name: Any) -> None:
    if not (isinstance(name, str) and isinstance(vars(torch).get(name.removeprefix("torch.")), torch.dtype)):
        raise ValueError(f"`dtype` must name a torch dtype, such as float32, got {name!r}")


class HeaderSchema(Struct):
    """The field that every format version has."""

    format: int


class CropSchema(Struct):
    """A serialized `CropConfig`."""

    fraction: FiniteFloat = field(name="share")
    mode: Literal["center", "squash", "border"]
    interpolation: Literal["bilinear", "bicubic"]
    fill: list[int]


class ImagePreprocessingSchema(Struct):
    """The shape, white level and per-channel statistics of input images."""

    shape: Annotated[list[int], Meta(min_length=3, max_length=3)]
    peak: Any
    mean: list[FiniteFloat]
    std: list[FiniteFloat]
    crop: CropSchema | UnsetType = UNSET

    def __post_init__(self) -> None:
        if isinstance(self.peak, bool) or self.peak not in (1, 255, None):  # A `Literal` would reject 255.0.
            raise ValueError(f"`peak` must be 1, 255 or null, got {self.peak!r}")
        if not len(self.mean) == len(self.std) == self.shape[0]:
            raise ValueError(f"`mean` and `std` must each have one entry per channel, which is {self.shape[0]}")


class NumberFormatSchema(Struct, forbid_unknown_fields=True):
    """A serialized `NumberFormat`."""

    decimal: _Separator
    thousands: _Separator
    is_coarse: bool
    unit: str


class ColumnSchema(Struct, forbid_unknown_fields=True):
    """A serialized `Column`."""

    name: str
    kind: ColumnKind
    case_matters: bool
    day_first: Any
    first_year: int | None
    spelling: NumberFormatSchema
    words: list[str]
    follows_file: bool

    def __post_init__(self) -> None:
        if self.day_first not in (True, False, None):  # The type `bool` would reject 0 and 1.
            raise ValueError(f"`day_first` must be true, false or null, got {self.day_first!r}")


class FeatureSchema(Struct):
    """The fields that every entry of `preprocessing.columns` has. The others depend on the column's kind."""

    name: str
    missing: bool


class TablePreprocessingSchema(Struct):
    """The preprocessing of tabular inputs."""

    columns: list[FeatureSchema]


class CategoryFeatureSchema(Struct):
    """The one-hot encoding of a categorical feature."""

    categories: list[str]


class NumberFeatureSchema(Struct):
    """The statistics that normalize a numeric feature."""

    centre: FiniteFloat
    spread: FiniteFloat
    mean: FiniteFloat
    scale: FiniteFloat


class DateFeatureSchema(NumberFeatureSchema):
    """The statistics of a date feature, and the periods of its sinusoidal encodings in days."""

    cycles: list[FiniteFloat]


class PredictorSchema(Struct):
    """A network with its preprocessing. The schemas of both preprocessing sections depend on the input type."""

    format: Literal[2]
    architecture: str
    columns: list[ColumnSchema]
    preprocessing: dict[str, Any]
    backbone_preprocessing: ImagePreprocessingSchema | None
    classes: list[str]
    target_scale: tuple[FiniteFloat, FiniteFloat]
    weights_sha256: str
    sizes: dict[str, dict[str, int]] | UnsetType = UNSET

    def __post_init__(self) -> None:
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("`classes` must not contain duplicates")


class InputSchema(Struct):
    """One entry of an `InputSignature`."""

    name: str
    dtype: str
    shape: list[int]
    dynamic_axes: list[int] = field(name="vary")
    limit: int | None
    argument_index: int | None = field(name="place")
    in_mapping: bool

    def __post_init__(self) -> None:
        _validate_dtype_name(self.dtype)


class ShrunkModelSchema(Struct):
    """A pruned network without preprocessing. Release 0.3.0 did not write the fields that have defaults."""

    class_name: str = field(name="class")
    origin: dict[str, Any] | None
    inputs: list[InputSchema] | None
    sizes: dict[str, dict[str, int]]
    weights_sha256: str
    architecture_sha256: str = ""
    tied_names: dict[str, str] = {}
    encoder_name: str = ""
    config_sizes: dict[str, int] = {}
    buffer_dtypes: dict[str, str] = {}

    def __post_init__(self) -> None:
        config = (self.origin or {}).get("config")
        for name in (*self.buffer_dtypes.values(), config.get("dtype") if isinstance(config, dict) else None):
            if name is not None:
                _validate_dtype_name(name)
