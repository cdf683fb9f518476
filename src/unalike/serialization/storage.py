"""Save and load models as safetensors weights with versioned JSON metadata, without executing stored code."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from hashlib import sha256
from os import PathLike
from pathlib import Path

import safetensors.torch
from torch import nn

from unalike.data.preprocessing import get_input_shape
from unalike.devices import validate_device
from unalike.errors import InputError
from unalike.inference.predictor import Backbone, Predictor
from unalike.models.architectures import Architecture
from unalike.seeding import use_seed
from unalike.serialization.edits import get_module_sizes, load_resized_weights
from unalike.serialization.library_files import restore_generation_config
from unalike.serialization.metadata import deserialize_columns, read_training_data_record, validate_metadata
from unalike.serialization.schema import CURRENT_FORMAT, METADATA_FILE_NAME, SHRUNK_KIND, WEIGHTS_FILE_NAME, Metadata
from unalike.serialization.shrunk_model import ShrunkModel, deserialize_shrunk_model
from unalike.serialization.source_files import register_source_directory

_MAX_ERROR_LENGTH = 300


def _collect_modules(predictor: Predictor) -> nn.ModuleDict:
    """Return the modules of `predictor`, keyed by their prefixes in model.safetensors."""
    backbone_modules = {} if predictor.backbone is None else {"backbone": predictor.backbone.network}
    return nn.ModuleDict({"network": predictor.network, **backbone_modules})


def serialize_predictor(predictor: Predictor) -> dict[str, bytes]:
    """Return the content of each file of `predictor`, keyed by file name."""
    state_dict = _collect_modules(predictor).state_dict()
    weights = safetensors.torch.save({name: tensor.cpu().contiguous().clone() for name, tensor in state_dict.items()})
    metadata = {
        "format": CURRENT_FORMAT,
        "architecture": predictor.architecture.name,
        "columns": [asdict(column) for column in predictor.columns],
        "preprocessing": predictor.preprocessing_config,
        "backbone_preprocessing": predictor.backbone and predictor.backbone.preprocessing_config,
        "classes": predictor.classes,
        "target_scale": predictor.target_scale,
        "weights_sha256": sha256(weights).hexdigest(),
    }
    if predictor.training_data is not None:
        metadata["training_data"] = asdict(predictor.training_data)
    if predictor.is_shrunk:
        metadata["sizes"] = get_module_sizes(_collect_modules(predictor))
    metadata_json = json.dumps(metadata, ensure_ascii=False, allow_nan=False)
    return {WEIGHTS_FILE_NAME: weights, METADATA_FILE_NAME: metadata_json.encode()}


def _resolve_architecture(metadata: Metadata, model: str | Callable[..., nn.Module] | None) -> Architecture:
    """Return the architecture in `metadata`. A factory comes from `model`, and is never imported by its stored name."""
    architecture = Architecture.from_name(metadata["architecture"], metadata["backbone_preprocessing"] is not None)
    if not architecture.is_factory:
        if model is not None and str(model).removeprefix("timm/") != architecture.name:
            raise InputError(f"The saved architecture is {architecture.name!r}, which needs no factory. Omit --model.")
        return architecture
    if callable(model):
        return replace(architecture, factory=model)
    if model is None or ":" not in model:
        raise InputError(
            f"This model was built by the factory {architecture.name!r}, and loading imports nothing that the files "
            "name. Pass the factory with --model, or as model= in Python."
        )
    return Architecture(model)


def _deserialize_predictor(
    metadata: Metadata, weights: bytes, model: str | Callable[..., nn.Module] | None
) -> Predictor:
    architecture = _resolve_architecture(metadata, model)
    preprocessing_config, classes = metadata["preprocessing"], metadata["classes"]
    network = architecture.build(get_input_shape(preprocessing_config), len(classes) or 1, pretrained=False)
    backbone = None
    if image_config := metadata["backbone_preprocessing"]:
        backbone = Backbone(architecture.create_timm_model(image_config["shape"], 0, pretrained=False), image_config)
    columns, target_scale = deserialize_columns(metadata), tuple(metadata["target_scale"])
    predictor = Predictor(architecture, network, columns, preprocessing_config, classes, target_scale, backbone)
    predictor.is_shrunk = "sizes" in metadata
    modules, state_dict = _collect_modules(predictor).eval(), safetensors.torch.load(weights)
    if predictor.is_shrunk:
        load_resized_weights(modules, metadata["sizes"], state_dict)
    else:
        modules.load_state_dict(state_dict)
    return predictor


def load(
    folder: str | PathLike[str], model: str | Callable[..., nn.Module] | None = None, device: str = "cpu"
) -> Predictor | ShrunkModel:
    """Load a model that `compare` or `shrink` saved. No module that the files name is imported.

    Args:
        folder: The directory that was passed as `--out`, or to a result's `save`.
        model: For a model built by a custom factory, the factory or its `module:factory` name. For a shrunk model of
            a custom class, the original model is also accepted.
        device: The device to move the model to, such as "cpu" or "cuda".

    Returns:
        A `Predictor`, which has `predict`, `predict_proba`, `embed` and the torch module `network`. For a network that
        was shrunk without preprocessing, a `ShrunkModel`, which has `network` but no prediction methods.

    Raises:
        InputError: A file is missing or corrupted, or `model` is required and missing.
    """
    try:
        metadata = validate_metadata(json.loads(Path(folder, METADATA_FILE_NAME).read_bytes()))
        weights = Path(folder, WEIGHTS_FILE_NAME).read_bytes()
        if metadata["weights_sha256"] != sha256(weights).hexdigest():
            raise InputError(
                f"{WEIGHTS_FILE_NAME} in {folder} is corrupted or belongs to another model: its checksum does not "
                f"match weights_sha256 in {METADATA_FILE_NAME}."
            )
        deserialize_model = deserialize_shrunk_model if metadata.get("kind") == SHRUNK_KIND else _deserialize_predictor
        with use_seed(0):
            loaded_model = deserialize_model(metadata, weights, model)
        if isinstance(loaded_model, Predictor):
            loaded_model.training_data = read_training_data_record(metadata, Path(folder))
        restore_generation_config(loaded_model.network, Path(folder))
    except FileNotFoundError as error:
        raise InputError(f"There is no saved model in {folder}: {Path(error.filename).name} is missing.") from error
    except InputError:
        raise
    except (OSError, ValueError, TypeError, RuntimeError, KeyError, AttributeError) as error:
        message = " ".join(str(error).split())[:_MAX_ERROR_LENGTH]
        raise InputError(f"Cannot load the model in {folder}: {message}") from error
    modules = _collect_modules(loaded_model) if isinstance(loaded_model, Predictor) else loaded_model.network
    modules.to(validate_device(device))
    register_source_directory(loaded_model.network, Path(folder))
    return loaded_model


def load_predictor(directory: str | PathLike[str], model: str | None = None, device: str = "cpu") -> Predictor:
    """Load a model as `load` does, and raise `InputError` if it has no preprocessing."""
    loaded_model = load(directory, model, device)
    if not isinstance(loaded_model, Predictor):
        raise InputError(
            f"{directory} contains a bare network without preprocessing. Use unalike.load(directory).network in "
            "Python, or export it."
        )
    return loaded_model
