"""Write a compressed model with the files of its source directory, after verifying that it reloads."""

import json
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from unalike.batching.batch import Batch
from unalike.errors import InputError, format_names
from unalike.inference.predictor import Predictor
from unalike.jobs.files import FileContent
from unalike.jobs.output_directories import OutputDirectory
from unalike.models.architecture_spec import get_library_name, list_architecture_specs
from unalike.regularization import detach
from unalike.serialization.library_files import add_processor_files, load_with_library, serialize_library_files
from unalike.serialization.metadata import validate_metadata
from unalike.serialization.schema import CONFIG_FILE_NAME, METADATA_FILE_NAME, WEIGHTS_FILE_NAME, Metadata
from unalike.serialization.shrunk_model import (
    ShrunkModel,
    copy_without_weights,
    deserialize_shrunk_model,
    serialize_metadata,
    serialize_shrunk_model,
)
from unalike.serialization.source_files import collect_source_files, find_source_directory, remove_path_fields
from unalike.serialization.storage import load, serialize_predictor
from unalike.serialization.verification import ReloadVerifier, get_module_types

_TOKENIZER_FILE_PREFIXES = ("tokenizer", "vocab", "merges", "added_tokens", "special_tokens", "spiece", "sentencepiece")


@dataclass(frozen=True)
class SaveContext:
    """What saving needs in addition to the compressed model. None of it is written to disk.

    Attributes:
        architecture: A copy of the original model without its weights, which verifies `load(model=original)`.
        batches: The calibration samples on which the reloaded model is verified.
        select_output: The user's `output` function.
        source_directory: The directory from which the original was loaded, if it is known.
        processor: The tokenizer or processor that prepared the data.
        predictor: The predictor whose network was compressed, if `compare` saved the original.
    """

    architecture: nn.Module
    batches: list[Batch] = field(repr=False)
    select_output: Callable[[Any], Any] | None = None
    source_directory: Path | None = None
    processor: Any = None
    predictor: Predictor | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Omit the user's functions, which pickle may reject, and the batches that cannot run without them."""
        return vars(self) | {"batches": [batch for batch in self.batches if not batch.forward], "select_output": None}


class ModelFiles(NamedTuple):
    """The files of a compressed model, the check to run on them once they are staged, and messages for the user."""

    files: dict[str, FileContent]
    verify_directory: Callable[[Path], None]
    notes: list[str]


def create_save_context(
    model: nn.Module, batch: Batch, select_output: Callable[[Any], Any] | None, tokenizer: Any
) -> SaveContext:
    """Return the context for saving a student of the user's `model`, to be verified on `batch`."""
    architecture = copy_without_weights(model)
    detach(architecture)
    processor = tokenizer if hasattr(tokenizer, "save_pretrained") else None
    return SaveContext(architecture, [batch], select_output, find_source_directory(model), processor)


def _read_source_config(directory: Path | None) -> dict[str, Any]:
    try:
        return {} if directory is None else dict(json.loads((directory / CONFIG_FILE_NAME).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _collect_inherited_files(
    network: nn.Module, context: SaveContext, output_directory: OutputDirectory
) -> tuple[dict[str, FileContent], list[str]]:
    """Return the files of the source directory that remain valid, and notes on those that do not."""
    directory = context.source_directory
    if directory is None:
        return {}, []
    try:
        excluded_paths = {output_directory.path.resolve(), *output_directory.input_paths}
        files, omitted_names = collect_source_files(directory, excluded_paths)
    except OSError as error:
        return {}, [f"The original's tokenizer and other files were not copied: {error.strerror}: {directory.name}."]
    # A tokenizer that was extended in Python no longer matches the source's files.
    source_size = _read_source_config(directory).get("vocab_size")
    if source_size and source_size != getattr(getattr(network, "config", None), "vocab_size", source_size):
        omitted_names += [name for name in files if name.startswith(_TOKENIZER_FILE_PREFIXES)]
    notes = [f"Not copied, because they are valid only for the original checkpoint: {format_names(omitted_names)}."]
    return {name: files[name] for name in files if name not in omitted_names}, notes if omitted_names else []


def _select_metadata(
    network: nn.Module, metadata: Metadata, weights: bytes, context: SaveContext, verifier: ReloadVerifier
) -> tuple[bytes, str | None]:
    """Return a model.json with which `network` reloads, and why it needs `model=`, or None if it does not."""
    module_types = get_module_types(network)

    def reload_network(metadata_json: bytes, model: nn.Module | None) -> nn.Module:
        stored_metadata = validate_metadata(json.loads(metadata_json))
        reloaded_network = deserialize_shrunk_model(stored_metadata, weights, model).network
        if different_types := get_module_types(reloaded_network).items() ^ module_types.items():
            raise InputError(f"the module {min(name for name, _ in different_types)!r} has another class")
        return reloaded_network

    reason = "its class is not a Transformers or timm model"
    for spec in list_architecture_specs(network, _read_source_config(context.source_directory).get("model_args")):
        metadata_json = serialize_metadata(metadata, remove_path_fields(spec))
        if (difference := verifier.find_difference(partial(reload_network, metadata_json, None))) is None:
            return metadata_json, None
        reason = f"{spec['library']} cannot rebuild it from its config ({difference})"
    # If the user has replaced modules since `shrink` returned, `model=` must have the same replacements.
    is_modified = get_module_types(context.architecture) != module_types
    metadata_json = serialize_metadata(metadata, None)
    architecture = network if is_modified else context.architecture
    if difference := verifier.find_difference(partial(reload_network, metadata_json, architecture)):
        raise InputError(
            f"The model was not saved, because it does not reload, even with model=: {difference}. Only parameters, "
            "buffers and integer attributes are stored. To store other state, use torch.save(result.model, path)."
        )
    return metadata_json, reason


def _verify_directory(verifier: ReloadVerifier, load_network: Callable[[Path], nn.Module], directory: Path) -> None:
    if difference := verifier.find_difference(partial(load_network, directory)):
        raise InputError(f"The model was not saved, because it does not reload from its files: {difference}.")


def _prepare_predictor_files(predictor: Predictor, verifier: ReloadVerifier) -> ModelFiles:
    architecture = predictor.architecture
    factory = (architecture.factory or architecture.name) if architecture.is_factory else None
    verify_directory = partial(_verify_directory, verifier, lambda directory: load(directory, factory).network)
    return ModelFiles({**serialize_predictor(predictor)}, verify_directory, [])


def _prepare_network_files(
    model: ShrunkModel, is_uniform: bool, context: SaveContext, verifier: ReloadVerifier, warn: bool
) -> ModelFiles:
    network, library_name = model.network, get_library_name(model.network)
    metadata, weights = serialize_shrunk_model(model, is_uniform)
    metadata_json, reason = _select_metadata(network, metadata, weights, context, verifier)
    files: Mapping[str, FileContent] = serialize_library_files(network, is_uniform)
    notes = []
    if reason is not None:
        notes.append(
            f"To load the saved {type(network).__name__}, pass the original or its factory as model= (--model), "
            f"because {reason}."
        )
        is_library_model = library_name in ("transformers", "timm", "sentence_transformers")
        if warn and is_library_model and not (is_uniform and library_name == "sentence_transformers"):
            warnings.warn(notes[-1], stacklevel=5)

    def verify_directory(directory: Path) -> None:
        if is_uniform:
            _verify_directory(verifier, partial(load_with_library, network), directory)

    return ModelFiles({**files, WEIGHTS_FILE_NAME: weights, METADATA_FILE_NAME: metadata_json}, verify_directory, notes)


def prepare_model_files(
    model: ShrunkModel, is_uniform: bool, context: SaveContext, output_directory: OutputDirectory, warn: bool
) -> ModelFiles:
    """Return the files that store `model`, with those that it inherits from the source directory.

    Args:
        model: The compressed network and its input signature.
        is_uniform: Whether the model's own library must load the files.
        context: The original's architecture and directory, and the samples for the verification.
        output_directory: The destination. Neither it nor the job's inputs are copied from the source directory.
        warn: Whether to issue a warning, besides the note, if a library's model can be loaded only with `model=`.

    Raises:
        InputError: The reloaded model does not reproduce the outputs of `model`.
    """
    verifier = ReloadVerifier(model.network, context.batches, context.select_output)
    inherited_files, notes = _collect_inherited_files(model.network, context, output_directory)
    inherited_files = add_processor_files(inherited_files, context.processor, context.source_directory)
    if context.predictor is None:
        model_files = _prepare_network_files(model, is_uniform, context, verifier, warn)
    else:
        predictor = replace(context.predictor, network=model.network, is_shrunk=True)
        model_files = _prepare_predictor_files(predictor, verifier)
    files = inherited_files | model_files.files
    if "modules.json" in files:
        notes.append(
            "sentence-transformers loads the saved directory by its path."
            if is_uniform
            else "The pooling settings are saved, but sentence-transformers can load only the widths of --uniform."
        )
    return model_files._replace(files=files, notes=model_files.notes + notes)
