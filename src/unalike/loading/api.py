"""Load a model together with a sample of data in the model's input format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from unalike.batching.eval_mode import use_eval_mode
from unalike.batching.iteration import iter_batches
from unalike.data.images import AUDIO_HINT
from unalike.data.sources import validate_sheet_option
from unalike.errors import InputError, format_names, get_first_line
from unalike.inference.predictor import Predictor
from unalike.labels import IGNORE_INDEX
from unalike.loading.batch_sources import BatchSource, validate_sample_limit
from unalike.loading.labels import map_classes_to_outputs
from unalike.loading.models import load_model
from unalike.loading.numeric_inputs import create_numeric_batch_source, is_array_file, validate_preprocessing
from unalike.loading.text_inputs import create_text_batch_source
from unalike.serialization.schema import METADATA_FILE_NAME

_AUDIO_INPUT_NAMES = ("input_values", "input_features")


@dataclass
class ModelWithData:
    """A model, and a sample of data in the model's input format."""

    name: str
    model: nn.Module
    #: Re-iterable shuffled batches, with labels if the data has any.
    batches: BatchSource
    #: The class name of each model output, or an empty list if the model stores none.
    model_classes: list[str]
    #: Whether the labels are indices of the model's outputs, which accuracy requires.
    labels_index_outputs: bool
    #: The predictor if `compare` saved the model, and otherwise None.
    predictor: Predictor | None
    notes: list[str]

    @property
    def unlabeled_batches(self) -> BatchSource:
        """The batches without their labels."""
        return replace(self.batches, labels=None, classes=[])

    @property
    def classes(self) -> list[str]:
        """The class names that the labels index."""
        return self.batches.classes

    @property
    def processor(self) -> Any:
        """The tokenizer or image processor of a Transformers model, or None."""
        return self.batches.processor

    @property
    def sample_count(self) -> int:
        return sum(map(len, self.batches.batch_indices))

    def check_sample_count(self, min_count: int) -> None:
        """Raise `InputError` if there are fewer than `min_count` samples."""
        if self.sample_count < min_count:
            raise InputError(
                f"The data must have at least {min_count} samples, got {self.sample_count}. A sample is "
                f"{self.batches.sample_description}. A few hundred are recommended."
            )

    def check_accuracy_labels(self, target: str | None) -> None:
        """Add a note if the labels cannot measure accuracy, or raise `InputError` if `target` requested them."""
        if self.labels_index_outputs or not self.classes:
            return
        output_names = format_names(self.model_classes) or "class indices from 0"
        cause = f"the labels {format_names(self.classes)} do not match the model's outputs ({output_names})"
        if target is not None:
            raise InputError(
                f"--target {target} cannot measure accuracy: {cause}. Rename the labels, or omit --target."
            )
        if self.model_classes:
            self.notes.append(f"Accuracy was not measured, because {cause}.")


def is_saved_model(name: str) -> bool:
    """Return whether `name` is a directory that unalike saved a model to."""
    return (Path(name) / METADATA_FILE_NAME).exists()


def _run_forward_pass(model: nn.Module, batches: BatchSource, model_name: str, data: str) -> Any:
    """Return the output of `model` on two samples. Incompatible data raises `InputError` instead of a traceback."""
    inputs = batches.build_inputs(batches.batch_indices[0][:2])
    with use_eval_mode(model), torch.no_grad():
        try:
            return next(iter_batches([inputs], model, 2)).run_model(model)
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
            raise InputError(f"{model_name} cannot run on {data}: {get_first_line(error)}") from error


def _get_output_names(model_classes: list[str], output: Any, classes: list[str], target: str | None) -> list[str]:
    """Return `model_classes`, or the column indices of `output` for a model that stores no class names.

    Such a model may return embeddings, so its column count must equal the class count unless `target` is specified.
    """
    if model_classes or not isinstance(output, torch.Tensor) or output.ndim != 2:
        return model_classes
    is_classifier = output.shape[1] > 1 and (target is not None or output.shape[1] == len(classes))
    return [str(index) for index in range(output.shape[1])] if is_classifier else []


def load_model_with_data(
    model: str,
    data: str,
    *,
    factory: str | None = None,
    weights: Path | None = None,
    column: str | Sequence[str] | None = None,
    target: str | None = None,
    device: str = "cpu",
    max_samples: int | None = None,
    sheet: str | None = None,
    preprocessing: str | None = None,
) -> ModelWithData:
    """Load `model`, and prepare a sample of `data` as its input batches.

    Args:
        model: The directory of a saved or shrunk model, a timm or Hugging Face name or directory, or `module:factory`.
        data: An image directory, a text file, a table, an array file, or the name of a public dataset.
        factory: The `module:factory` that builds the architecture of a saved model.
        weights: The weights file, if `model` is a `module:factory`.
        column: The name of the table column that contains the texts, or two names for text pairs.
        target: The name of the column or array that contains the labels.
        device: The device to move the model to.
        max_samples: The size of the seeded random sample. The default is 1,000 images, 2,000 texts, 128 token windows
            or 10,000 rows.
        sheet: The worksheet to read, if `data` is a workbook.
        preprocessing: "imagenet", for the images of a model that has no preprocessing of its own.

    Returns:
        The model in eval mode, with its batches.
    """
    validate_sample_limit(max_samples)
    if factory is not None and not is_saved_model(model):
        raise InputError(f"--model applies only to a directory that shrink or compare saved, and {model} is not one.")
    validate_sheet_option(data, sheet)
    loaded_model = load_model(model, factory, weights, device)
    validate_preprocessing(loaded_model, preprocessing)
    input_name = getattr(loaded_model.network, "main_input_name", "")
    if input_name in _AUDIO_INPUT_NAMES and not is_array_file(data):
        raise InputError(f"{model} expects audio features, which {data} does not contain. {AUDIO_HINT}")
    if input_name == "input_ids" and not is_array_file(data):
        if Path(data).is_dir():
            raise InputError(f"{model} expects text, but {data} is a directory. Pass a text file or a table.")
        batches = create_text_batch_source(loaded_model, data, column, target, max_samples, sheet)
    elif column:
        cause = f"{data} contains arrays" if input_name == "input_ids" else f"{model} is not one"
        raise InputError(f"--text-column requires a table and a text model, but {cause}.")
    else:
        batches = create_numeric_batch_source(loaded_model, data, target, max_samples, sheet, preprocessing)
    output = _run_forward_pass(loaded_model.network, batches, model, data)
    output_names = _get_output_names(loaded_model.classes, output, batches.classes, target)
    output_indices = map_classes_to_outputs(batches.classes, output_names, is_requested=target is not None)
    if output_indices is not None and batches.labels is not None:
        labels = np.where(batches.labels == IGNORE_INDEX, IGNORE_INDEX, output_indices[batches.labels.clip(0)])
        batches = replace(batches, labels=labels, classes=output_names)
    return ModelWithData(
        name=model,
        model=loaded_model.network,
        batches=batches,
        model_classes=loaded_model.classes,
        labels_index_outputs=output_indices is not None,
        predictor=loaded_model.predictor,
        notes=loaded_model.notes + batches.notes,
    )
