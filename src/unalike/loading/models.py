"""Load a model from a saved directory, from timm or Hugging Face, or from a factory and a weights file."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import safetensors.torch
import torch
from torch import nn

from unalike.devices import validate_device
from unalike.errors import InputError, get_first_line, import_optional_module
from unalike.inference.predictor import Predictor
from unalike.loading.checkpoint_validation import validate_loaded_weights, validate_tokenizer_files
from unalike.models.architectures import Architecture, import_factory
from unalike.serialization.schema import CONFIG_FILE_NAME, METADATA_FILE_NAME
from unalike.serialization.source_files import (
    STALE_DIRECTORY_PATTERNS,
    STALE_FILE_PATTERNS,
    find_checkpoint_directory,
    list_module_directories,
)
from unalike.serialization.storage import load


@dataclass
class LoadedModel:
    """A network, with its source and any saved preprocessing."""

    network: nn.Module
    #: The hub name or the directory from which a tokenizer or an image processor is loaded.
    source: str
    predictor: Predictor | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def is_transformers(self) -> bool:
        return hasattr(self.network, "main_input_name") and hasattr(self.network, "config")

    @property
    def classes(self) -> list[str]:
        """The class name of each output, or an empty list if the model stores none."""
        if self.predictor is not None:
            return self.predictor.classes
        network: Any = self.network
        if self.is_transformers and "Classification" in type(network).__name__:
            return [name for _, name in sorted(network.config.id2label.items())]
        label_names = getattr(network, "pretrained_cfg", {}).get("label_names")
        return list(map(str, label_names)) if isinstance(label_names, list | tuple) else []


def _load_saved_model(directory: str, factory: str | None, device: str) -> LoadedModel:
    # A command that loads two models passes both the same factory, so it is used only if loading fails without it.
    try:
        saved_model: Any = load(directory, None, device)
    except InputError:
        if factory is None:
            raise
        saved_model = load(directory, factory, device)
    predictor = saved_model if isinstance(saved_model, Predictor) else getattr(saved_model, "predictor", None)
    return LoadedModel(saved_model.network, directory, predictor)


def _load_factory_model(name: str, weights: Path | None) -> LoadedModel:
    if weights is None:
        raise InputError(f"Pass the weights for {name} with --weights, as a .safetensors file or a saved state dict.")
    factory = import_factory(name)
    try:
        network = factory()
    except TypeError as error:
        raise InputError(f"{name} must build the model without arguments: {get_first_line(error)}") from error
    if not isinstance(network, nn.Module):
        raise InputError(f"{name} must return a torch.nn.Module, but returned {type(network).__name__}.")
    try:
        if weights.suffix == ".safetensors":
            safetensors.torch.load_model(network, weights)
        else:
            network.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
    except UnpicklingError as error:
        raise InputError(f"{weights} is not a state dict. Save model.state_dict() instead of the model.") from error
    except (OSError, RuntimeError, TypeError, EOFError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot load {weights} into {name}: {' '.join(str(error).split())[:300]}") from error
    return LoadedModel(network, name)


def _load_timm_model(name: str) -> LoadedModel:
    # timm's registry is used instead of `hf-hub:`, because it also resolves names without a pretrained tag.
    architecture = Architecture.from_name(name)
    input_shape = architecture.get_pretrained_config()["input_size"]
    return LoadedModel(architecture.create_timm_model(input_shape, None, pretrained=True), name)


def _load_timm_directory(directory: Path) -> LoadedModel:
    weights_path = directory / "model.safetensors"
    if not weights_path.is_file():
        raise InputError(f"{directory} has no model.safetensors. Pickled weights can execute code and are not loaded.")
    timm = import_optional_module("timm", "images")
    try:
        network = timm.create_model(f"local-dir:{directory}", checkpoint_path=str(weights_path))
        return LoadedModel(network, str(directory))
    except (OSError, ValueError, KeyError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot load the model in {directory}: {get_first_line(error)}") from error


def _load_transformers_model(name: str) -> LoadedModel:
    transformers = import_optional_module("transformers", "transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        model_class: Any = getattr(transformers, (config.architectures or ["AutoModel"])[0], None)
        if config.architectures and transformers.PreTrainedModel not in getattr(model_class, "__mro__", ()):
            raise ValueError(f"Transformers has no model class {config.architectures[0]}, and remote code is not run.")
        # Half precision is slow on a CPU, and too imprecise for reconstruction and distillation.
        options = {"dtype": torch.float32, "use_safetensors": True, "trust_remote_code": False}
        network, loading_info = model_class.from_pretrained(name, output_loading_info=True, **options)
    except Exception as error:  # The Hugging Face Hub's exceptions have no common base class.
        raise InputError(
            f"Cannot load {name!r} as a saved model, a timm model or a Hugging Face model: {get_first_line(error)}"
        ) from error
    missing_names = set(loading_info["missing_keys"])
    pooler_names = {key for key in missing_names if key.startswith("pooler.")}
    if pooler_names and "add_pooling_layer" in signature(type(network)).parameters:
        network.pooler = (
            None  # The checkpoint was saved with add_pooling_layer=False, which config.json does not record.
        )
        missing_names -= pooler_names
    validate_loaded_weights(name, network, missing_names, loading_info["unexpected_keys"])
    notes = []
    if config.dtype in (torch.float16, torch.bfloat16):
        notes.append(f"The {str(config.dtype).removeprefix('torch.')} weights were converted to float32.")
    return LoadedModel(network.float(), name, notes=notes)


def download_auxiliary_files(name: str) -> Path | None:
    """Return the directory of the checkpoint `name`. For a hub repository, first download its files except weights."""
    directory = find_checkpoint_directory(name)
    if directory is not None and not Path(name).exists():
        hub = import_optional_module("huggingface_hub", "transformers")
        stale_patterns = [*STALE_FILE_PATTERNS, *(f"{pattern}/*" for pattern in STALE_DIRECTORY_PATTERNS)]
        with suppress(Exception):  # Offline, the cached files are used. The hub's exceptions have no common base class.
            hub.snapshot_download(name, ignore_patterns=stale_patterns)
            if module_patterns := [f"{path}/*" for path in list_module_directories(directory)]:
                hub.snapshot_download(name, allow_patterns=module_patterns, ignore_patterns=["*.bin", "*.ot"])
    return directory


def _is_timm_name(name: str) -> bool:
    if name.startswith("timm/"):
        return True
    return find_spec("timm") is not None and import_optional_module("timm", "images").is_model(name)


def _is_timm_directory(directory: Path) -> bool:
    try:
        return "pretrained_cfg" in json.loads((directory / CONFIG_FILE_NAME).read_bytes())
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"There is no model in {directory}: it has no {METADATA_FILE_NAME} or readable {CONFIG_FILE_NAME}."
        ) from error


def load_model(name: str, factory: str | None, weights: Path | None, device: str) -> LoadedModel:
    """Load the model `name` onto `device`, in eval mode.

    `weights` applies if `name` is a `module:factory`, and `factory` if it is a saved model's directory. A factory is
    the only user code that loading executes.
    """
    path, torch_device = Path(name), validate_device(device)
    is_factory = ":" in name and not path.exists()
    if weights is not None and not is_factory:
        raise InputError(f"--weights requires a module:factory model, but {name} already includes its weights.")
    if is_factory:
        loaded_model = _load_factory_model(name, weights)
    elif (path / METADATA_FILE_NAME).exists():
        loaded_model = _load_saved_model(name, factory, device)
    elif path.is_dir():
        loaded_model = _load_timm_directory(path) if _is_timm_directory(path) else _load_transformers_model(name)
    elif path.exists():
        raise InputError(f"{name} is a file. Pass the model's directory, or its module:factory and --weights {name}.")
    else:
        loaded_model = _load_timm_model(name) if _is_timm_name(name) else _load_transformers_model(name)
    loaded_model.network.eval().to(torch_device)
    return loaded_model


def load_processor(loaded_model: LoadedModel, class_name: str) -> Any:
    """Load the processor of a Transformers model. `class_name` is "AutoTokenizer" or "AutoImageProcessor"."""
    auto_class = getattr(import_optional_module("transformers", "transformers"), class_name)
    try:
        processor = auto_class.from_pretrained(loaded_model.source, trust_remote_code=False)
    except Exception as error:  # The Hugging Face Hub's exceptions have no common base class.
        raise InputError(
            f"Cannot load the {class_name.removeprefix('Auto')} of {loaded_model.source}: {get_first_line(error)}"
        ) from error
    if class_name == "AutoTokenizer":
        validate_tokenizer_files(loaded_model.source, processor)
    return processor
