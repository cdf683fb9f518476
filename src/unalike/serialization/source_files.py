"""Locate the directory from which a model was loaded, and select the files that a shrunk model inherits from it."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from unalike.errors import InputError, import_optional_module
from unalike.jobs.input_protection import resolve_input_paths
from unalike.jobs.output_directories import JOURNAL_DIRECTORY_NAME, REPORT_FILE_NAME, RESULTS_FILE_NAME
from unalike.serialization.schema import CONFIG_FILE_NAME, METADATA_FILE_NAME, WEIGHTS_FILE_NAME

_WEIGHT_SUFFIXES = "safetensors bin pt pth ckpt h5 keras msgpack ot onnx ort pt2 gguf tflite mlmodel pb engine"
#: The files that hold, index or export the original weights, and the state of the run that trained them.
STALE_FILE_PATTERNS = (
    *(f"*.{suffix}" for suffix in _WEIGHT_SUFFIXES.split()),
    *("*.index.json", "*.onnx_data", "*.onnx.data", "*.ckpt.*", "openvino_*", "*.tfevents.*"),
    *("adapter_config.json", "trainer_state.json"),
)
#: The directories that hold exports or earlier checkpoints of the original.
STALE_DIRECTORY_PATTERNS = ("onnx", "openvino", "coreml", "*.mlpackage", "*.mlmodelc", "checkpoint-*")
# Saving writes new versions of these, or has no use for them.
_REPLACED_NAMES = (CONFIG_FILE_NAME, METADATA_FILE_NAME, WEIGHTS_FILE_NAME, RESULTS_FILE_NAME, REPORT_FILE_NAME)
_IGNORED_NAMES = (JOURNAL_DIRECTORY_NAME, "__pycache__")
# A subdirectory that contains one of these is another saved model or a virtual environment.
_FOREIGN_DIRECTORY_MARKERS = (METADATA_FILE_NAME, WEIGHTS_FILE_NAME, "pytorch_model.bin", "pyvenv.cfg")
# Transformers stores the n-gram model of a speech decoder here, as a .bin file that pruning does not affect.
_DECODER_DIRECTORY_NAME = "language_model"
_PATH_KEY_PATTERN = re.compile(r"(path|file|dir|directory|folder|checkpoint|base_model)$")

_source_directories: WeakKeyDictionary[nn.Module, Path] = WeakKeyDictionary()


def register_source_directory(network: nn.Module, directory: Path) -> None:
    """Record that `network` was loaded from `directory`, for `find_source_directory`."""
    _source_directories[network] = directory.resolve()


def find_checkpoint_directory(name: str, revision: str | None = None) -> Path | None:
    """Return the directory `name`, or the cached snapshot of the hub repository `name`. Nothing is downloaded."""
    for path in resolve_input_paths([name]):
        return path if path.is_dir() else None
    with suppress(InputError, ValueError):  # The hub's client is not installed, or `name` is not a repository ID.
        hub = import_optional_module("huggingface_hub", "transformers")
        if isinstance(config_path := hub.try_to_load_from_cache(name, CONFIG_FILE_NAME, revision=revision), str):
            return Path(config_path).parent
    return None


def find_source_directory(model: nn.Module) -> Path | None:
    """Return the directory from which unalike, Transformers or timm loaded `model` or its first pretrained module."""
    for module in model.modules():
        if module in _source_directories:
            return _source_directories[module]
        config = getattr(module, "config", None)
        if isinstance(name := getattr(config, "name_or_path", None), str) and name:
            return find_checkpoint_directory(name, getattr(config, "_commit_hash", None))
        timm_config = getattr(module, "pretrained_cfg", None)
        if isinstance(timm_config, dict) and timm_config.get("source") == "local-dir":
            return find_checkpoint_directory(timm_config["file"])
    return None


def _is_absolute_path(value: Any) -> bool:
    return isinstance(value, str) and (PurePosixPath(value).is_absolute() or PureWindowsPath(value).is_absolute())


def remove_path_fields(value: Any) -> Any:
    """Return the parsed JSON `value` without the fields that record a local path, at any depth."""
    if isinstance(value, list):
        return [remove_path_fields(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: remove_path_fields(item)
        for key, item in value.items()
        if key.lstrip("_") != "name_or_path" and not (_PATH_KEY_PATTERN.search(key) and _is_absolute_path(item))
    }


def remove_local_paths(file_name: str, content: bytes, source_directory: Path | None) -> bytes:
    """Return `content` without local paths if it is a config or a model card. Other content is returned as is."""
    if fnmatch(file_name, "*.json"):
        with suppress(ValueError):
            if (new_config := remove_path_fields(config := json.loads(content))) != config:
                return json.dumps(new_config, indent=2, ensure_ascii=False).encode()
        return content
    parent_directories = [*([source_directory.parent] if source_directory else []), Path.cwd(), Path.home()]
    for directory in sorted(parent_directories, key=lambda path: len(path.parts), reverse=True):
        if len(directory.parts) > 1:
            content = re.sub(rb"(?<![\w/.])" + re.escape(bytes(directory)) + rb"[/\\]", b"", content)
    return content


def may_contain_paths(file_name: str) -> bool:
    """Return whether `file_name` is a config or a model card. Vocabularies are excluded, since tokens can be paths."""
    return _matches_any(file_name, ("*config*.json", "*args*.json", "*.md", "*.yaml", "*.yml"))


def _matches_any(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatch(name.lower(), pattern) for pattern in patterns)


def list_module_directories(directory: Path) -> list[str]:
    """Return the subdirectories that modules.json lists for the modules of a sentence-transformers model."""
    try:
        return [entry["path"] for entry in json.loads((directory / "modules.json").read_bytes()) if entry["path"]]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def collect_source_files(
    directory: Path, excluded_paths: Collection[Path]
) -> tuple[dict[str, bytes | Path], list[str]]:
    """Select the files of `directory` that remain valid for a pruned model.

    Args:
        directory: The directory of the original model.
        excluded_paths: The resolved paths that must not be copied, such as the data and the output directory.

    Returns:
        The content or the source path of each file, keyed by relative path, and the relative paths that were omitted
        because they hold the original's weights, exports or training state.
    """
    files: dict[str, bytes | Path] = {}
    omitted_names = []
    # Later modules, such as a projection, have their own weights, which the pruned encoder still needs.
    intact_directory_names = {*list_module_directories(directory), _DECODER_DIRECTORY_NAME}
    pending_paths, visited_directories = sorted(directory.iterdir()), {directory.resolve(), *directory.parents}
    while pending_paths:
        path = pending_paths.pop(0)
        relative_path, resolved_path = path.relative_to(directory), path.resolve()
        name, is_intact = relative_path.as_posix(), relative_path.parts[0] in intact_directory_names
        is_hidden = path.name.startswith(".") and path.name != ".gitattributes"
        if is_hidden or name in _REPLACED_NAMES or path.name in _IGNORED_NAMES or resolved_path in excluded_paths:
            continue
        if path.is_dir():
            is_foreign = any((path / marker).exists() for marker in _FOREIGN_DIRECTORY_MARKERS)
            if not is_intact and (is_foreign or _matches_any(path.name, STALE_DIRECTORY_PATTERNS)):
                omitted_names.append(f"{name}/")
            elif resolved_path not in visited_directories:  # Symbolic links can form a cycle.
                visited_directories.add(resolved_path)
                pending_paths += sorted(path.iterdir())
        elif not is_intact and _matches_any(path.name, STALE_FILE_PATTERNS):
            omitted_names.append(name)
        elif path.is_file():
            is_rewritten = may_contain_paths(path.name)
            files[name] = remove_local_paths(name, path.read_bytes(), directory) if is_rewritten else path
    return files, omitted_names
