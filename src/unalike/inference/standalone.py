"""Combine a predictor's numeric preprocessing and its network into one exportable torch module."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from unalike.data.preprocessing import PreprocessingConfig
from unalike.inference.predictor import Predictor

#: The code of a missing value in `categories`. Any other code that is not a category index, such as -1, means unseen.
MISSING_CODE = -2


def _partition_columns(config: PreprocessingConfig) -> tuple[list[PreprocessingConfig], list[PreprocessingConfig]]:
    """Return the column configs of the input `numbers`, and those of the input `categories`."""
    numeric_columns = [column for column in config["columns"] if "categories" not in column]
    return numeric_columns, [column for column in config["columns"] if "categories" in column]


def _create_float64_buffer(values: Any) -> nn.Buffer:
    return nn.Buffer(torch.tensor(values, dtype=torch.float64))


def _describe_input(name: str, dtype: str, sample_shape: list[int]) -> dict[str, Any]:
    """Return the `InputSignature` entry of a keyword argument whose only dynamic axis is the batch axis."""
    return {
        "name": name,
        "dtype": dtype,
        "shape": [1, *sample_shape],
        "limit": 2 if dtype == "int64" else None,
        "vary": [0],
        "place": None,
        "in_mapping": False,
    }


class _NumberEncoder(nn.Module):
    """Concatenates all normalized values, then all missing-value indicators, then the dates' sinusoidal features."""

    def __init__(self, columns: list[PreprocessingConfig]) -> None:
        super().__init__()
        self.center, self.mean, self.scale = (
            _create_float64_buffer([column[key] for column in columns]) for key in ("centre", "mean", "scale")
        )
        self.divisor = _create_float64_buffer([3 * column["spread"] for column in columns])
        # The cosine is a phase-shifted sine, because ONNX Runtime's float64 support for Cos is much newer than for Sin.
        sinusoids = [
            (index, 2 * math.pi / period_days, phase)
            for index, column in enumerate(columns)
            for period_days in column.get("cycles", [])
            for phase in (0.0, math.pi / 2)
        ]
        self.date_indices = nn.Buffer(torch.tensor([index for index, _, _ in sinusoids], dtype=torch.int64))
        self.frequency = _create_float64_buffer([frequency for _, frequency, _ in sinusoids])
        self.phase = _create_float64_buffer([phase for _, _, phase in sinusoids])

    def forward(self, numbers: Tensor) -> Tensor:
        z_scores = (numbers - self.center) / self.divisor
        # ONNX Runtime has no float64 Asinh.
        arcsinh_values = z_scores.sign() * (z_scores.abs() + (z_scores * z_scores + 1).sqrt()).log()
        blocks = [(arcsinh_values - self.mean) * self.scale, numbers.isnan()]
        if len(self.date_indices):
            blocks.append((numbers.index_select(1, self.date_indices) * self.frequency + self.phase).sin())
        features = torch.cat([block.float() for block in blocks], 1)
        return features.masked_fill(features.isnan(), 0.0)


class _TableEncoder(nn.Module):
    """A vectorized equivalent of `apply_preprocessing` for tables."""

    def __init__(self, config: PreprocessingConfig) -> None:
        super().__init__()
        numeric_columns, categorical_columns = _partition_columns(config)
        self.number_encoder = _NumberEncoder(numeric_columns) if numeric_columns else None
        numeric_count = len(numeric_columns)
        # The indices refer to the number encoder's output, followed by the one-hot encodings.
        feature_indices, next_index = {}, 2 * numeric_count
        for index, column in enumerate(numeric_columns):
            sinusoid_indices = range(next_index, next_index + 2 * len(column.get("cycles", [])))
            next_index = sinusoid_indices.stop
            indicator_indices = [numeric_count + index] if column["missing"] else []
            feature_indices[column["name"]] = [index, *sinusoid_indices, *indicator_indices]
        one_hot_pairs: list[tuple[int, int]] = []
        for index, column in enumerate(categorical_columns):
            codes = [*range(len(column["categories"])), *([MISSING_CODE] if column["missing"] else [])]
            feature_indices[column["name"]] = [next_index + len(one_hot_pairs) + i for i in range(len(codes))]
            one_hot_pairs += [(index, code) for code in codes]
        self.one_hot_columns, self.one_hot_codes = (
            nn.Buffer(row.clone()) for row in torch.tensor(one_hot_pairs, dtype=torch.int64).view(-1, 2).T
        )
        self.feature_order = nn.Buffer(
            torch.tensor([index for column in config["columns"] for index in feature_indices[column["name"]]])
        )

    def forward(self, numbers: Tensor | None, categories: Tensor | None) -> Tensor:
        blocks = [] if self.number_encoder is None else [self.number_encoder(numbers)]
        if categories is not None:
            blocks.append((categories.index_select(1, self.one_hot_columns) == self.one_hot_codes).float())
        return torch.cat(blocks, 1).index_select(1, self.feature_order)


class _ImageNormalizer(nn.Module):
    def __init__(self, config: PreprocessingConfig) -> None:
        super().__init__()
        self.mean, self.std = (nn.Buffer(torch.tensor(config[key]).float()[:, None, None]) for key in ("mean", "std"))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class StandaloneModel(nn.Module):
    """A module that maps `numbers` and `categories`, or `images`, to `probabilities` or a regression `prediction`.

    Args:
        predictor: The predictor whose preprocessing and networks the module contains.

    Attributes:
        signature: The `InputSignature` of the inputs.
        legend: The meaning of the input columns, the category codes and the output columns.
    """

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        backbone, config = predictor.backbone, predictor.preprocessing_config
        image_config = None if predictor.columns else config if backbone is None else backbone.preprocessing_config
        self.image_normalizer = None if image_config is None else _ImageNormalizer(image_config)
        self.backbone = None if backbone is None else backbone.network
        self.table_encoder = _TableEncoder(config) if "columns" in config else None
        self.network, self.is_regression = predictor.network, not predictor.classes
        self.target_mean, self.target_std = (_create_float64_buffer([value]) for value in predictor.target_scale)
        self.legend: dict[str, Any] = {"classes": predictor.classes}
        if image_config is None:
            numeric_columns, categorical_columns = _partition_columns(config)
            self.legend["numbers"] = [column["name"] for column in numeric_columns]
            self.legend["categories"] = {column["name"]: column["categories"] for column in categorical_columns}
            signature = [
                _describe_input("numbers", "float64", [len(numeric_columns)]),
                _describe_input("categories", "int64", [len(categorical_columns)]),
            ]
        else:
            self.legend["images"] = {key: image_config[key] for key in ("shape", "peak", "crop") if key in image_config}
            signature = [_describe_input("images", "float32", image_config["shape"])]
        self.signature = [entry for entry in signature if all(entry["shape"])]

    def forward(
        self, numbers: Tensor | None = None, categories: Tensor | None = None, images: Tensor | None = None
    ) -> dict[str, Tensor]:
        x = numbers if self.image_normalizer is None else self.image_normalizer(images)
        if self.backbone is not None:
            x = self.backbone(x).double()
        outputs = self.network(x if self.table_encoder is None else self.table_encoder(x, categories))
        if self.is_regression:
            return {"prediction": self.target_mean + self.target_std * outputs[:, 0].double()}
        return {"probabilities": outputs.softmax(1)}
