"""Fit preprocessing on the training rows, and apply it to convert features into network inputs.

A `PreprocessingConfig` is a JSON-serializable dictionary. Its keys and the arithmetic that applies it are part of the
saved model format.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from unalike.arrays import Array
from unalike.data import limits
from unalike.data.columns import Column
from unalike.data.dataset import Examples
from unalike.data.images import CropConfig, ImageFiles, compute_center_offset
from unalike.data.memory_maps import allocate_temporary_array
from unalike.errors import InputError

PreprocessingConfig = dict[str, Any]

#: The number of one-hot encoded categories per column. Rarer and unseen categories encode as all zeros.
MAX_CATEGORY_COUNT = 100
# Statistics are computed on a sample of at most this many rows or images.
_ROW_SAMPLE_SIZE = 100_000
_IMAGE_SAMPLE_SIZE = 2_000
_TRUE_TOKENS, _FALSE_TOKENS = {"1", "true", "t", "yes", "y"}, {"0", "false", "f", "no", "n"}
_PERIODS_IN_DAYS = (1.0, 7.0, 365.2425)


def _apply_arcsinh(values: Array, center: float, spread: float) -> Array:
    """Compress outliers in `values`: the result is nearly linear within 3 * `spread` of `center`, then logarithmic."""
    return np.arcsinh((values - center) / (3 * spread))


def _fit_number_scaling(values: Array) -> PreprocessingConfig:
    observed_values = values[~np.isnan(values)]
    config: PreprocessingConfig = {"missing": len(observed_values) < len(values)}
    if not len(observed_values) or observed_values.min() == observed_values.max():
        return config | {"centre": 0.0, "spread": 1.0, "mean": 0.0, "scale": 0.0}
    lower_quartile, median, upper_quartile = np.quantile(observed_values, [0.25, 0.5, 0.75])
    spread = float(upper_quartile - lower_quartile) or float(np.abs(observed_values - median).mean())
    transformed_values = _apply_arcsinh(observed_values, median, spread)
    return config | {
        "centre": float(median),
        "spread": spread,
        "mean": transformed_values.mean(),
        "scale": 1 / transformed_values.std(),
    }


def _fit_column(column: Column, values: pd.Series) -> PreprocessingConfig:
    config: PreprocessingConfig = {"name": column.name}
    if column.kind == "category":
        counts = values.value_counts()
        top_counts = counts[counts > 0].sort_index().sort_values(ascending=False, kind="stable")[:MAX_CATEGORY_COUNT]
        return config | {"categories": sorted(top_counts.index), "missing": bool(values.isna().any())}
    numbers = values.to_numpy(float)
    if column.kind == "date":
        config["cycles"] = [period for period in _PERIODS_IN_DAYS if (values % period).nunique() > 1]
    return config | _fit_number_scaling(numbers)


def _normalize_numeric_category(category: str) -> str:
    """Return `category` as a spreadsheet or pandas would rewrite it as an integer: `01`, `1.0` and `true` are `1`."""
    if (digits := category.removesuffix(".0")).isdigit():
        return digits.lstrip("0") or "0"
    return {"true": "1", "false": "0"}.get(category, category)


def compute_category_indices(column_config: PreprocessingConfig, values: pd.Series) -> Array:
    """Return the index of each of `values` in the categories of `column_config`, or -1 if it has none."""
    index_by_name = {name: index for index, name in enumerate(column_config["categories"])}
    index_by_alias = {_normalize_numeric_category(name): index for name, index in index_by_name.items()}
    if len(index_by_name) == 2 and index_by_name.keys() & _TRUE_TOKENS and index_by_name.keys() & _FALSE_TOKENS:
        index_by_alias |= {
            token: index
            for name, index in index_by_name.items()
            for token in (_TRUE_TOKENS if name in _TRUE_TOKENS else _FALSE_TOKENS)
        }
    index_by_alias |= index_by_name
    indices = [
        index_by_alias.get(name, index_by_alias.get(_normalize_numeric_category(name), -1))
        for name in values.cat.categories
    ]
    return np.array([*indices, -1])[values.cat.codes]


def get_feature(features: pd.DataFrame, name: str) -> pd.Series:
    """Return `features[name]`, or an all-missing column if it is absent, as a token feature is if no row has tokens."""
    return features[name] if name in features else pd.Series(None, features.index, "category")


def _encode_column(column_config: PreprocessingConfig, values: pd.Series) -> list[Array]:
    if "categories" in column_config:
        codes = compute_category_indices(column_config, values)
        encodings = [codes == index for index in range(len(column_config["categories"]))]
    else:
        numbers = values.to_numpy(float)
        transformed_values = _apply_arcsinh(numbers, column_config["centre"], column_config["spread"])
        encodings = [(transformed_values - column_config["mean"]) * column_config["scale"]]
        encodings += [
            sinusoid(2 * np.pi * numbers / period)
            for period in column_config.get("cycles", [])
            for sinusoid in (np.sin, np.cos)
        ]
        encodings = [np.nan_to_num(encoding, copy=False) for encoding in encodings]
    return [*encodings, values.isna().to_numpy()] if column_config["missing"] else encodings


def _sample_evenly(indices: Array, max_count: int) -> Array:
    return indices[:: -(-len(indices) // max_count)]


def _infer_peak_value(pixels: Array | ImageFiles) -> int | None:
    """Return 1 if `pixels` range over [0, 1], 255 if they range over [0, 255], and None otherwise."""
    if pixels.dtype == np.uint8:
        return 255
    sample = pixels[_sample_evenly(np.arange(len(pixels)), _IMAGE_SAMPLE_SIZE)]
    if sample.min() < 0 or sample.max() > 255:
        return None
    return 1 if sample.max() <= 1 else 255


def fit_preprocessing(features: Examples, schema: list[Column], train_indices: Array) -> PreprocessingConfig:
    """Compute the scaling statistics and the categories of `features` on the rows in `train_indices`."""
    if isinstance(features, pd.DataFrame):
        indices = _sample_evenly(train_indices, _ROW_SAMPLE_SIZE)
        value_configs = [
            _fit_column(column, features[column.name].iloc[indices]) for column in schema if column.is_used
        ]
        token_configs = [
            {"name": column.token_feature_name, "categories": list(column.words), "missing": False}
            for column in schema
            if column.words
        ]
        return {"columns": value_configs + token_configs}
    images = features[_sample_evenly(train_indices, _IMAGE_SAMPLE_SIZE)]
    mean, std = images.mean((0, 2, 3), dtype=float), images.std((0, 2, 3), dtype=float)
    statistics = {"mean": mean.tolist(), "std": np.where(std > 0, std, 1).tolist()}
    return {"shape": list(images.shape[1:]), "peak": _infer_peak_value(images), **statistics}


def configure_decoding(files: ImageFiles, config: PreprocessingConfig) -> ImageFiles:
    """Return a copy of `files` that decodes to the image size and the crop in `config`."""
    crop = CropConfig(**config["crop"]) if "crop" in config else None
    return replace(files, size=tuple(config["shape"][1:]), crop=crop)


class ImageInputs:
    """Network inputs that store `pixels` in their original dtype, and resize and standardize each batch on access."""

    def __init__(self, pixels: Array | ImageFiles, config: PreprocessingConfig) -> None:
        channel_count, *size = config["shape"]
        if pixels.shape[1] != channel_count and {pixels.shape[1], channel_count} != {1, 3}:
            raise InputError(f"The model expects images of {channel_count} channels, but these have {pixels.shape[1]}.")
        self.pixels = configure_decoding(pixels, config) if isinstance(pixels, ImageFiles) else pixels
        self.shape = len(pixels), channel_count, *size
        self.crop = CropConfig(**config["crop"]) if "crop" in config else None
        input_peak, training_peak = _infer_peak_value(pixels), config["peak"]
        # Only uint8 pixels and floats in [0, 1] have a range that is certain enough to rescale.
        can_rescale = pixels.dtype == np.uint8 or input_peak == 1
        factor = input_peak / training_peak if input_peak and training_peak and can_rescale else 1.0
        self.mean, self.std = (factor * np.array(config[key], np.float32)[:, None, None] for key in ("mean", "std"))

    def _resize_batch(self, batch: Tensor) -> Tensor:
        height, width = self.shape[2:]
        if self.crop is None:
            return torch.nn.functional.interpolate(batch, (height, width), mode="bilinear", antialias=True)
        scaled_size = self.crop.compute_scaled_size((batch.shape[2], batch.shape[3]), (height, width))
        batch = torch.nn.functional.interpolate(batch, scaled_size, mode=self.crop.interpolation, antialias=True)
        top, left = compute_center_offset(scaled_size, (height, width))
        # Negative padding crops. Subtracting the mean first makes positive padding use the mean color.
        padding = (-left, left + width - scaled_size[1], -top, top + height - scaled_size[0])
        mean = torch.tensor(self.mean)
        return torch.nn.functional.pad(batch - mean, padding) + mean

    def __getitem__(self, indices: Array) -> Tensor:
        batch = torch.from_numpy(np.asarray(self.pixels[indices], np.float32))
        if batch.shape[1] > self.shape[1]:
            batch = batch.mean(1, keepdim=True)
        if batch.shape[2:] != self.shape[2:]:
            batch = self._resize_batch(batch)
        standardized_batch = (batch - torch.tensor(self.mean)) / torch.tensor(self.std)
        return standardized_batch.contiguous(memory_format=torch.channels_last)


class MatrixInputs:
    """Network inputs that are stored fully preprocessed in the array `values`, with one row per example."""

    def __init__(self, values: Array) -> None:
        self.values = values
        self.shape = values.shape

    def __getitem__(self, indices: Array) -> Tensor:
        return torch.from_numpy(self.values[indices])


ModelInputs = ImageInputs | MatrixInputs


def _compute_encoded_width(column_config: PreprocessingConfig) -> int:
    if "categories" in column_config:
        return len(column_config["categories"]) + column_config["missing"]
    return 1 + 2 * len(column_config.get("cycles", [])) + column_config["missing"]


def get_input_shape(config: PreprocessingConfig) -> list[int]:
    """Return the shape of one network input under `config`, without the batch axis."""
    return [sum(map(_compute_encoded_width, config["columns"]))] if "columns" in config else config["shape"]


def apply_preprocessing(features: Examples, config: PreprocessingConfig) -> ModelInputs:
    """Apply `config` to all rows of `features`. Indexing the result with row indices returns a batch tensor."""
    if not isinstance(features, pd.DataFrame):
        return ImageInputs(features, config)
    widths = list(map(_compute_encoded_width, config["columns"]))
    limits.check_limit(
        "The table", "values after one-hot encoding", len(features) * sum(widths), limits.MAX_VALUE_COUNT
    )
    values = allocate_temporary_array((len(features), sum(widths)), np.float32)
    for column_config, start in zip(config["columns"], np.cumsum(widths) - widths, strict=True):
        for offset, encoding in enumerate(_encode_column(column_config, get_feature(features, column_config["name"]))):
            values[:, start + offset] = encoding
    return MatrixInputs(values)
