"""Load a trained classifier of any kind for `unalike audit`, and predict the class names of parsed rows."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unalike.arrays import Array
from unalike.auditing.rows import select_top_classes
from unalike.auditing.trained_model import compute_logits
from unalike.data import limits
from unalike.data.dataset import Examples
from unalike.data.targets import encode_class_labels
from unalike.data.texts import Text
from unalike.errors import InputError, format_names, get_first_line
from unalike.inference.predictor import EncodedRows
from unalike.loading.api import is_saved_model
from unalike.loading.batch_sources import BatchSource
from unalike.loading.labels import map_classes_to_outputs
from unalike.loading.models import LoadedModel, load_model, load_processor
from unalike.loading.numeric_inputs import create_array_batch_source, create_image_batch_source, validate_preprocessing
from unalike.loading.text_inputs import batch_texts
from unalike.models.architectures import BUILT_IN_MODEL_NAMES
from unalike.training.reference_models import REFERENCE_MODEL_NAMES

# If more rows have a label that the model lacks, while one of its classes has no row, the names are mismatched.
_MAX_UNKNOWN_LABEL_FRACTION = 0.05


@dataclass(frozen=True)
class ClassifierOptions:
    """The command-line options that identify a trained classifier and its inputs."""

    name: str
    factory: str | None = None
    weights: Path | None = None
    text_columns: tuple[str, ...] = ()
    preprocessing: str | None = None
    device: str = "cpu"


def is_trained_model(name: str | None, weights: Path | None) -> bool:
    """Return whether `name` denotes trained weights: a directory, a Hugging Face name, or a factory with `weights`.

    A directory that is named like a built-in model, such as mlp, must contain a saved model.
    """
    if name is None:
        return False
    if name in (*BUILT_IN_MODEL_NAMES, *REFERENCE_MODEL_NAMES):
        return is_saved_model(name)
    is_hub_name = "/" in name and ":" not in name and not name.startswith("timm/")
    return weights is not None or is_hub_name or Path(name).is_dir()


def _load_with_required_factory(options: ClassifierOptions) -> LoadedModel:
    """Load the model, and raise `InputError` if `options.factory` is specified but has no effect."""
    try:
        loaded_model = load_model(options.name, None, options.weights, options.device)
    except InputError as error:
        if not is_saved_model(options.name):
            raise
        if options.factory is None:  # The message names the option of the other commands.
            raise InputError(str(error).replace("with --model", "with --factory")) from error
        return load_model(options.name, options.factory, options.weights, options.device)
    if options.factory is not None:
        raise InputError(f"--factory does not apply, because {options.name} loads without a factory. Omit it.")
    return loaded_model


@dataclass
class Classifier:
    """A trained classifier. Its `predict_*` methods return one class name per row, in order."""

    options: ClassifierOptions
    model: LoadedModel
    #: The name of each output. For a model that stores none, the first prediction sets them to the output indices.
    classes: list[str]
    notes: list[str] = field(default_factory=list)

    @classmethod
    def load(cls, options: ClassifierOptions) -> "Classifier":
        """Load the model, and raise `InputError` if it is not a single-label classifier or an option does not apply."""
        model = _load_with_required_factory(options)
        validate_preprocessing(model, options.preprocessing)
        network: Any = model.network
        problem_type = getattr(network.config, "problem_type", None) if model.is_transformers else None
        if problem_type == "regression" or (model.predictor is not None and not model.classes):
            raise InputError("An audit requires a classifier, but the model is a regressor.")
        if problem_type == "multi_label_classification":
            raise InputError(
                f"An audit requires one class per row, but {options.name} is a multi-label classifier. Write the "
                "predictions for one label to a column, and pass it as --predictions."
            )
        if model.is_transformers and not model.classes:
            raise InputError(f"An audit requires a classifier, but {options.name} is a {type(network).__name__}.")
        classifier = cls(options, model, model.classes, list(model.notes))
        if options.text_columns and classifier.input_name != "input_ids":
            raise InputError(f"--text-column requires a text model, but {options.name} is not one.")
        return classifier

    @property
    def input_name(self) -> str:
        """The name of the main input of a Transformers model, or ""."""
        return getattr(self.model.network, "main_input_name", "")

    @property
    def expects_images(self) -> bool:
        """Whether the model has an image preprocessing."""
        if self.model.predictor is not None:
            return not self.model.predictor.columns
        has_config = hasattr(self.model.network, "pretrained_cfg") or self.options.preprocessing is not None
        return has_config or self.input_name == "pixel_values"

    def _predict_batches(self, batches: BatchSource) -> Array:
        try:
            logits = compute_logits(self.model.network, batches)
        except InputError:
            raise
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
            raise InputError(f"{self.options.name} cannot run on the data: {get_first_line(error)}") from error
        self.classes = self.classes or [str(index) for index in range(logits.shape[1])]
        self.notes += batches.notes
        return self._select_class_names(logits[np.argsort(np.concatenate(batches.batch_indices))])

    def _select_class_names(self, scores: Array) -> Array:
        return np.array(self.classes, object)[select_top_classes(scores)]

    def predict_encoded_rows(self, rows: EncodedRows) -> Array:
        """Predict `rows`, which the predictor of a `compare` model has read."""
        assert self.model.predictor is not None
        return self._select_class_names(self.model.predictor.predict_proba(rows).to_numpy())

    def predict_texts(self, texts: list[Text]) -> Array:
        """Predict `texts`, which are strings or pairs of strings."""
        tokenizer = load_processor(self.model, "AutoTokenizer")
        return self._predict_batches(batch_texts(self.model.network, tokenizer, texts, limits.MAX_ROW_COUNT))

    def predict_images(self, images: Examples) -> Array:
        """Predict `images` with the model's preprocessing."""
        batches = create_image_batch_source(self.model, images, limits.MAX_ROW_COUNT, self.options.preprocessing)
        return self._predict_batches(batches)

    def predict_array(self, inputs: Array) -> Array:
        """Predict `inputs` without preprocessing."""
        return self._predict_batches(create_array_batch_source(inputs, limits.MAX_ROW_COUNT, are_images=False))

    def resolve_labels(self, labels: Array) -> Array:
        """Return `labels`, with output indices replaced by class names. Call it after a `predict_*` method.

        Raises:
            InputError: The labels are neither the model's class names nor its output indices.
        """
        codes, names = encode_class_labels(pd.Series(np.concatenate([labels, self.classes])), "The labels")
        label_codes, class_codes = np.split(codes, [len(labels)])
        if not (is_unknown := np.isin(label_codes, class_codes, invert=True)).any():
            return labels
        # The class order of a `compare` model is internal, and numeric class names would make an index ambiguous.
        accepts_indices = self.model.predictor is None and not all(name.isdecimal() for name in self.classes)
        used_codes, label_indices = np.unique(label_codes, return_inverse=True)
        label_names = [names[code] for code in used_codes]
        output_indices = map_classes_to_outputs(label_names, self.classes, True) if accepts_indices else None
        if output_indices is not None:
            class_names = np.array(self.classes, object)[output_indices]
            self.notes.append(f"The labels {format_names(label_names)} are the classes {format_names(class_names)}.")
            return class_names[label_indices]
        unknown_names = format_names(names[code] for code in np.unique(label_codes[is_unknown]))
        is_mismatch = is_unknown.mean() > _MAX_UNKNOWN_LABEL_FRACTION and not np.isin(class_codes, label_codes).all()
        if is_mismatch or not self.model.classes:
            alternative = f", or use the output indices 0 to {len(self.classes) - 1}" if accepts_indices else ""
            raise InputError(
                f"The labels {unknown_names} are not among the model's classes, {format_names(self.classes)}. "
                f"Rename the labels{alternative}."
            )
        self.notes.append(f"The model has no class for the labels {unknown_names}, so their rows count as errors.")
        return labels
