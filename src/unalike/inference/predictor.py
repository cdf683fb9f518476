"""A trained network with its preprocessing, and the functions that fit that preprocessing to an architecture."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn

from unalike.arrays import Array
from unalike.data.arrays import convert_to_features, infer_array_schema
from unalike.data.cells import fold_case
from unalike.data.column_inference import override_column_format
from unalike.data.columns import Column
from unalike.data.dataset import Dataset, Examples, Table
from unalike.data.header import find_column
from unalike.data.images import DEFAULT_IMAGE_SIZE, CropConfig, ImageFiles
from unalike.data.notes import describe_inference_rows
from unalike.data.preprocessing import (
    ModelInputs,
    PreprocessingConfig,
    apply_preprocessing,
    configure_decoding,
    fit_preprocessing,
)
from unalike.data.row_hashes import TrainingDataRecord
from unalike.data.sources import load_features
from unalike.errors import InputError, create_unknown_name_error
from unalike.models.architectures import Architecture
from unalike.training.supervised import compute_embeddings, compute_outputs

type PredictorInput = str | PathLike[str] | pd.DataFrame | Array

_TIMM_DEFAULT_CROP_FRACTION = 0.875


def create_timm_preprocessing(
    pretrained_config: Mapping[str, Any], image_size: int | None = None
) -> PreprocessingConfig:
    """Convert a timm `pretrained_config` to a preprocessing config. `image_size` overrides its height and width."""
    channel_count, height, width = pretrained_config["input_size"]
    statistics = {key: [255 * value for value in pretrained_config[key]] for key in ("mean", "std")}
    crop = CropConfig(
        share=pretrained_config.get("crop_pct") or _TIMM_DEFAULT_CROP_FRACTION,
        mode=pretrained_config.get("crop_mode") or "center",
        interpolation="bilinear" if pretrained_config.get("interpolation") == "bilinear" else "bicubic",
        fill=[round(value) for value in np.resize(statistics["mean"], 3)],
    )
    shape = [channel_count, image_size or height, image_size or width]
    return {"shape": shape, "peak": 255, "crop": asdict(crop), **statistics}


def get_pretrained_preprocessing(architecture: Architecture, image_size: int | None) -> PreprocessingConfig:
    """Return the preprocessing with which the timm `architecture` was pretrained, at `image_size` if specified."""
    return create_timm_preprocessing(architecture.get_pretrained_config(), image_size)


@dataclass
class Backbone:
    """A frozen feature extractor that maps images to a table of features."""

    network: nn.Module
    preprocessing_config: PreprocessingConfig

    def __call__(self, images: Examples) -> pd.DataFrame:
        inputs = apply_preprocessing(images, self.preprocessing_config)
        features = compute_outputs(self.network.eval(), inputs, np.arange(len(images)))
        return convert_to_features(features.numpy(), "the backbone")


def prepare_dataset(
    data: Dataset, architecture: Architecture, image_size: int | None, device: str
) -> tuple[Dataset, Backbone | None]:
    """Precompute what every epoch would repeat: decode the image files, or extract a frozen backbone's features.

    Returns:
        The dataset to train on, and the backbone if `architecture` is frozen.
    """
    if data.columns:
        if architecture.is_timm or architecture.name == "cnn":
            raise InputError(f"The model {architecture.name} requires images, but {data.name} is a table.")
        return data, None
    if image_size is not None and image_size < 1:
        raise InputError(f"--image-size must be at least 1, got {image_size}.")
    if architecture.frozen:
        config = get_pretrained_preprocessing(architecture, image_size)
        backbone = Backbone(architecture.create_timm_model(config["shape"], 0, pretrained=True).to(device), config)
        features = backbone(data.features)
        return replace(data, features=features, columns=infer_array_schema(features)), backbone
    if isinstance(data.features, ImageFiles):
        config = (
            get_pretrained_preprocessing(architecture, image_size)
            if architecture.is_timm
            else {"shape": [image_size or DEFAULT_IMAGE_SIZE] * 3}
        )
        image_files = configure_decoding(data.features, config)
        note = "Images are converted to RGB, resized and cropped to {} x {} pixels.".format(*image_files.size)
        return replace(data, features=image_files.decode_all(), notes=[*data.notes, note]), None
    return data, None


def fit_model_preprocessing(
    data: Dataset, architecture: Architecture, image_size: int | None, train_indices: Array
) -> PreprocessingConfig:
    """Return the preprocessing for the output of `prepare_dataset`, fitted to the rows at `train_indices`."""
    if architecture.is_fine_tuned:
        return get_pretrained_preprocessing(architecture, image_size)
    config = fit_preprocessing(data.features, data.columns, train_indices)
    if image_size and not data.columns:
        return config | {"shape": [config["shape"][0], image_size, image_size]}
    return config


@dataclass(frozen=True)
class EncodedRows:
    """The result of `Predictor.read`: parsed rows and their encoding as network inputs.

    Attributes:
        examples: The parsed table or the images.
        inputs: The preprocessed network inputs.
        index: The index of the input DataFrame, or a range index for other inputs.
        notes: Messages about ignored data, and the counts of missing and unseen values.
        has_unseen_values: Whether any missing or unseen value is of a kind that did not occur in training.
    """

    examples: Examples
    inputs: ModelInputs
    index: pd.Index
    notes: list[str]
    has_unseen_values: bool


@dataclass
class Predictor:
    """A trained network with its preprocessing, as returned by `unalike.load`.

    `predict`, `predict_proba` and `embed` return one row per input row, in order. Columns are matched by name, and an
    array's columns by position. These methods warn about missing or unseen values that did not occur in training.

    Attributes:
        network: The torch module, in eval mode.
        classes: The class names, or an empty list for regression.
    """

    architecture: Architecture
    network: nn.Module
    #: The parsing configuration of each table column. It is empty for images.
    columns: list[Column]
    preprocessing_config: PreprocessingConfig
    classes: list[str]
    #: The mean and the standard deviation with which the regression target was standardized.
    target_scale: tuple[float, float] = (0.0, 1.0)
    backbone: Backbone | None = None
    #: Whether `shrink` has pruned `network`, so that it is narrower than `architecture` builds it.
    is_shrunk: bool = False
    #: The data that `compare` trained the network on, which `audit` rejects as a test set.
    training_data: TrainingDataRecord | None = None

    @property
    def categories(self) -> set[str]:
        """The case-folded categories of all table columns in the training data."""
        column_configs = self.preprocessing_config.get("columns", [])
        return {fold_case(category) for config in column_configs for category in config.get("categories", [])}

    def encode(self, examples: Examples) -> ModelInputs:
        """Return the network inputs for parsed data.

        Args:
            examples: A parsed table or images, as in `EncodedRows.examples`.
        """
        return apply_preprocessing(self.backbone(examples) if self.backbone else examples, self.preprocessing_config)

    def read(
        self, data: PredictorInput | Table, *, sheet: str | None = None, columns: Mapping[str, str] | None = None
    ) -> EncodedRows:
        """Parse and encode `data` once, for reuse in `predict`, `predict_proba` and `embed`.

        Args:
            data: A path, a DataFrame or an array.
            sheet: The worksheet to read, if `data` is a workbook.
            columns: Formats for columns whose format differs from the training data, as in `{"day": "date:day-first"}`.

        Returns:
            The encoded rows, whose `notes` count the missing and unseen values.
        """
        columns_by_name = {column.name: column for column in self.columns}
        for requested_name, column_format in (columns or {}).items():
            if (name := find_column(requested_name, list(columns_by_name))) is None:
                raise create_unknown_name_error("column of the model named", requested_name, columns_by_name)
            columns_by_name[name] = override_column_format(columns_by_name[name], column_format)
        examples, loading_notes = load_features(data, list(columns_by_name.values()), sheet, self.categories)
        value_notes, has_unseen_values = (
            describe_inference_rows(self.columns, self.preprocessing_config, examples) if self.columns else ([], False)
        )
        index = data.index if isinstance(data, pd.DataFrame) else pd.RangeIndex(len(examples))
        return EncodedRows(examples, self.encode(examples), index, loading_notes + value_notes, has_unseen_values)

    def _ensure_encoded(self, data: PredictorInput | Table | EncodedRows) -> EncodedRows:
        if isinstance(data, EncodedRows):
            return data
        rows = self.read(data)
        if rows.has_unseen_values:
            warnings.warn(" ".join(rows.notes), stacklevel=3)
        return rows

    def _compute_outputs(self, rows: EncodedRows) -> Tensor:
        return compute_outputs(self.network, rows.inputs, np.arange(len(rows.index))).double()

    def predict(self, data: PredictorInput | Table | EncodedRows) -> Array:
        """Return the predicted class name of each row, or the predicted value for regression.

        Args:
            data: A path, a DataFrame, an array or the result of `read`.
        """
        outputs = self._compute_outputs(self._ensure_encoded(data)).numpy()
        target_mean, target_std = self.target_scale
        return np.array(self.classes)[outputs.argmax(1)] if self.classes else target_mean + target_std * outputs[:, 0]

    def predict_proba(self, data: PredictorInput | Table | EncodedRows) -> pd.DataFrame:
        """Return the class probabilities of each row, with one column per class name.

        Args:
            data: A path, a DataFrame, an array or the result of `read`. A DataFrame's index is preserved.
        """
        if not self.classes:
            raise InputError("This is a regression model, so it has no class probabilities.")
        rows = self._ensure_encoded(data)
        return pd.DataFrame(self._compute_outputs(rows).softmax(1).numpy(), rows.index, self.classes)

    def embed(self, data: PredictorInput | Table | EncodedRows) -> Array:
        """Return the input features of the network's head, with the shape `(rows, units)`.

        Args:
            data: A path, a DataFrame, an array or the result of `read`.
        """
        rows = self._ensure_encoded(data)
        return compute_embeddings(self.network, rows.inputs, np.arange(len(rows.index))).numpy()
