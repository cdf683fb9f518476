"""Build batches of images, table rows or arrays, with the preprocessing that the model was trained with."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from unalike.arrays import Array
from unalike.data import arrays, locations, preprocessing, sources, tables
from unalike.data.image_directories import get_class_names
from unalike.data.images import IMAGE_SUFFIXES, ImageFiles, open_image
from unalike.data.targets import encode_class_labels
from unalike.errors import InputError, create_unknown_name_error
from unalike.inference.predictor import Predictor, create_timm_preprocessing
from unalike.labels import IGNORE_INDEX
from unalike.loading.batch_sources import BatchSource, sample_indices, split_into_batches
from unalike.loading.labels import load_source_labels, read_table_labels
from unalike.loading.models import LoadedModel, load_processor

DEFAULT_IMAGE_COUNT, DEFAULT_ROW_COUNT = 1000, 10_000
# The target number of input values per batch, which is 14 RGB images of 224 x 224 pixels.
_VALUES_PER_BATCH = 2**21
_MAX_BATCH_SIZE = 256
_PROCESSOR_BATCH_SIZE = 16
# An image processor's output size is unknown, so JPEG decoding assumes this upper bound on it.
_PROCESSOR_IMAGE_SIZE = 1024
# The preprocessing of torchvision's ImageNet models, in the format of timm's `pretrained_cfg`.
_IMAGENET_CONFIG = {
    "input_size": (3, 224, 224),
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "crop_pct": 0.875,
    "crop_mode": "center",
    "interpolation": "bilinear",
}


def _sample_batches(
    build_inputs: Callable[[Array], Any], row_count: int, batch_size: int, max_samples: int | None, are_images: bool
) -> BatchSource:
    default_count, unit = (DEFAULT_IMAGE_COUNT, "images") if are_images else (DEFAULT_ROW_COUNT, "rows")
    indices, notes = sample_indices(row_count, max_samples or default_count, unit)
    description = "one image" if are_images else "one row"
    return BatchSource(
        build_inputs, split_into_batches(indices, batch_size), notes=notes, sample_description=description
    )


def create_array_batch_source(inputs: Any, max_samples: int | None, are_images: bool) -> BatchSource:
    """Create batches from `inputs`, which has a `shape` and returns a batch when indexed with row indices."""
    batch_size = min(_MAX_BATCH_SIZE, math.ceil(_VALUES_PER_BATCH / math.prod(inputs.shape[1:])))
    return _sample_batches(inputs.__getitem__, inputs.shape[0], batch_size, max_samples, are_images)


def _create_processor_batch_source(loaded_model: LoadedModel, images: Any, max_samples: int | None) -> BatchSource:
    processor = load_processor(loaded_model, "AutoImageProcessor")
    if images.dtype != np.uint8:
        raise InputError(f"The model's image processor expects uint8 images, but their dtype is {images.dtype}.")

    def load_image(index: int) -> Image.Image:
        if isinstance(images, ImageFiles):
            return open_image(images.paths[index], _PROCESSOR_IMAGE_SIZE)
        return Image.fromarray(images[index].transpose(1, 2, 0).squeeze()).convert("RGB")

    def build_inputs(indices: Array) -> dict[str, Any]:
        return dict(processor(images=[load_image(index) for index in indices], return_tensors="pt"))

    batches = _sample_batches(build_inputs, len(images), _PROCESSOR_BATCH_SIZE, max_samples, are_images=True)
    return replace(batches, processor=processor)


def read_array(path: str) -> Array:
    """Return the array of the .npy file `path`, or the features of the .npz file `path`, without preprocessing."""
    locations.check_paths_exist(Path(path))
    with sources.translate_read_errors(path):
        values = np.asarray(arrays.read_array_features(Path(path)))
    if values.dtype.kind not in "biuf" or not values.ndim or not values.size:
        raise InputError(f"{path} must contain rows of numbers, got dtype {values.dtype} and shape {values.shape}.")
    return values


def is_array_file(path: str) -> bool:
    """Return whether `path` ends in .npy or .npz."""
    return Path(path).suffix.lower() in arrays.ARRAY_SUFFIXES


def _create_table_batch_source(
    predictor: Predictor, path: Path, target: str | None, max_samples: int | None, sheet: str | None
) -> BatchSource:
    """Create batches of the data rows of the table `path`, with features and labels from the same rows."""
    locations.check_paths_exist(path)
    with sources.translate_read_errors(path):
        table = tables.read_table(path, [target] if target else tables.DEFAULT_TARGET_NAMES, predictor.columns, sheet)
    table = tables.select_data_rows(table, predictor.categories)
    rows = predictor.read(table)
    labels, classes = read_table_labels(table, target)
    batches = create_array_batch_source(rows.inputs, max_samples, are_images=False)
    return replace(batches, labels=labels, classes=classes, notes=rows.notes + batches.notes)


def _get_image_config(loaded_model: LoadedModel, preprocessing_name: str | None) -> Any:
    """Return the `pretrained_cfg` of a timm model, or else the config that `preprocessing_name` selects."""
    if (pretrained_config := getattr(loaded_model.network, "pretrained_cfg", None)) is not None:
        return pretrained_config
    if preprocessing_name is None:
        raise InputError(
            f"The image preprocessing of {loaded_model.source} is unknown. Pass its preprocessed inputs as an .npy or "
            ".npz file, or add --preprocessing imagenet if it was trained with torchvision's ImageNet preprocessing."
        )
    return _IMAGENET_CONFIG


def create_image_batch_source(
    loaded_model: LoadedModel, images: Any, max_samples: int | None, preprocessing_name: str | None
) -> BatchSource:
    """Create unlabeled batches of at most `max_samples` of `images`, with the preprocessing of `loaded_model`."""
    if loaded_model.predictor is not None:
        return create_array_batch_source(loaded_model.predictor.encode(images), max_samples, are_images=True)
    if loaded_model.is_transformers:
        return _create_processor_batch_source(loaded_model, images, max_samples)
    config = create_timm_preprocessing(_get_image_config(loaded_model, preprocessing_name))
    return create_array_batch_source(preprocessing.apply_preprocessing(images, config), max_samples, are_images=True)


def _load_labeled_images(data: str, target: str | None) -> tuple[Any, Array | None, list[str], list[str]]:
    """Return the images of `data`, their labels if any, the class names and the notes."""
    images, notes = sources.load_features(data, [])
    if not isinstance(images, ImageFiles):
        return images, *load_source_labels(data, target, len(images)), notes
    if target is not None:
        raise InputError(
            f"--target does not apply to {data}. The subdirectories of an image directory are its classes."
        )
    labels, classes = encode_class_labels(pd.Series(get_class_names(Path(data), images.paths), dtype=object), data)
    if len(classes) < 2:
        return images, None, [], notes
    return images, np.where(labels < 0, IGNORE_INDEX, labels), classes, notes


def validate_preprocessing(loaded_model: LoadedModel, preprocessing_name: str | None) -> None:
    """Raise `InputError` if `preprocessing_name` is unknown, or if `loaded_model` has its own preprocessing."""
    if preprocessing_name is None:
        return
    if preprocessing_name != "imagenet":
        raise create_unknown_name_error("--preprocessing", preprocessing_name, ["imagenet"])
    if loaded_model.predictor or loaded_model.is_transformers or hasattr(loaded_model.network, "pretrained_cfg"):
        raise InputError(f"--preprocessing does not apply, because {loaded_model.source} has its own preprocessing.")


def create_numeric_batch_source(
    loaded_model: LoadedModel,
    data: str,
    target: str | None,
    max_samples: int | None,
    sheet: str | None = None,
    preprocessing_name: str | None = None,
) -> BatchSource:
    """Create batches of at most `max_samples` rows of the non-text source `data`, labeled by `target`.

    A factory's model has no preprocessing, so it receives arrays unchanged, and images only if `preprocessing_name`
    specifies one.
    """
    predictor, network = loaded_model.predictor, loaded_model.network
    expects_images = hasattr(network, "pretrained_cfg") or getattr(network, "main_input_name", "") == "pixel_values"
    if predictor is not None and predictor.columns:
        if Path(data).is_file() and not is_array_file(data) and Path(data).suffix.lower() not in IMAGE_SUFFIXES:
            return _create_table_batch_source(predictor, Path(data), target, max_samples, sheet)
        rows = predictor.read(data)
        batches, notes = create_array_batch_source(rows.inputs, max_samples, are_images=False), rows.notes
        labels, classes = load_source_labels(data, target, len(rows.examples))
    elif predictor is None and is_array_file(data) and not (expects_images or preprocessing_name):
        values = read_array(data)
        batches, notes = create_array_batch_source(values, max_samples, are_images=False), []
        labels, classes = load_source_labels(data, target, len(values))
    else:
        images, labels, classes, notes = _load_labeled_images(data, target)
        batches = create_image_batch_source(loaded_model, images, max_samples, preprocessing_name)
    return replace(batches, labels=labels, classes=classes, notes=notes + batches.notes)
