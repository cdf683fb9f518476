"""The files that Transformers and sentence-transformers need to load a shrunk model and its processor."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

from torch import nn

from unalike.errors import InputError, get_first_line, import_optional_module
from unalike.jobs.files import FileContent
from unalike.models.architecture_spec import get_constructor_options, get_library_name, serialize_config
from unalike.serialization.schema import CONFIG_FILE_NAME, GENERATION_CONFIG_FILE_NAME
from unalike.serialization.source_files import may_contain_paths, remove_local_paths, remove_path_fields

_TOKENIZER_CONFIG_FILE_NAME = "tokenizer_config.json"
# Without config.json, the Auto classes need the class names. Batches were padded with `pad_token`.
_REQUIRED_PROCESSOR_FIELDS = ("tokenizer_class", "image_processor_type", "pad_token")


def get_configured_module(network: nn.Module) -> tuple[str, Any]:
    """Return the name and the module that config.json describes: a sentence-transformers encoder, or `network`."""
    encoder = getattr(network, "transformers_model", None)
    return next(((name, module) for name, module in network.named_modules() if module is encoder), ("", network))


def _capture_files(write_files: Callable[[str], object], description: str) -> dict[str, bytes]:
    """Return the files that `write_files` writes to a temporary directory, without weights and config.json."""
    try:
        with TemporaryDirectory() as directory:
            write_files(directory)
            paths = {path.relative_to(directory).as_posix(): path for path in sorted(Path(directory).rglob("*"))}
            contents = {
                name: path.read_bytes()
                for name, path in paths.items()
                if path.is_file() and name != CONFIG_FILE_NAME and not name.startswith(("model.", "model-"))
            }
    except Exception as error:  # The tokenizers library reports a full disk as a plain Exception.
        raise InputError(
            f"Cannot write the {description} to the temporary directory {gettempdir()}: {get_first_line(error)}. "
            "If the disk is full, free some space or set TMPDIR."
        ) from error
    return {
        name: remove_local_paths(name, content, None) if may_contain_paths(name) else content
        for name, content in contents.items()
    }


def _load_unnamed_tokenizer(source_files: Mapping[str, FileContent], source_directory: Path | None) -> Any:
    """Return the source's tokenizer if only config.json identifies its class, and otherwise None."""
    tokenizer_config = source_files.get(_TOKENIZER_CONFIG_FILE_NAME, b"")
    has_vocabulary = any(name.startswith(("tokenizer", "vocab", "spiece", "sentencepiece")) for name in source_files)
    if has_vocabulary and isinstance(tokenizer_config, bytes) and b'"tokenizer_class"' not in tokenizer_config:
        with suppress(Exception):  # The files are then copied as they are.
            auto_class = import_optional_module("transformers", "transformers").AutoTokenizer
            return auto_class.from_pretrained(source_directory, trust_remote_code=False)
    return None


def add_processor_files(
    source_files: Mapping[str, FileContent], processor: Any, source_directory: Path | None
) -> dict[str, FileContent]:
    """Return `source_files` with what they lack to load `processor` without config.json.

    The source's files take precedence, because a tokenizer that has been called also saves its last padding settings.
    """
    if processor is None and (processor := _load_unnamed_tokenizer(source_files, source_directory)) is None:
        return dict(source_files)
    processor_files = _capture_files(processor.save_pretrained, "tokenizer or processor")
    files: dict[str, FileContent] = {**processor_files, **source_files}
    for name in processor_files.keys() & source_files.keys():
        if name.endswith("config.json") and isinstance(source_content := source_files[name], bytes):
            source_config, config = json.loads(source_content), json.loads(processor_files[name])
            missing_keys = [key for key in _REQUIRED_PROCESSOR_FIELDS if config.get(key) and not source_config.get(key)]
            if missing_keys:
                files[name] = json.dumps(source_config | {key: config[key] for key in missing_keys}, indent=2).encode()
    return files


def serialize_library_files(network: Any, is_uniform: bool) -> dict[str, bytes]:
    """Return the files that store the settings of `network` in its library's format, keyed by relative path.

    Args:
        network: The pruned network.
        is_uniform: Whether its Transformers config describes its widths. Only then is config.json included.
    """
    files = {}
    if hasattr(network, "transformers_model"):
        files = _capture_files(
            lambda directory: network.save_pretrained(directory, create_model_card=False),
            "sentence-transformers modules",
        )
    _, module = get_configured_module(network)
    # `save_pretrained` writes these same strings, but it also rejects settings that `generate` only warns about.
    if hasattr(generation_config := getattr(module, "generation_config", None), "to_json_string"):
        files[GENERATION_CONFIG_FILE_NAME] = generation_config.to_json_string().encode()  # type: ignore[union-attr]
    if is_uniform:
        config = remove_path_fields(serialize_config(module, use_diff=True))
        if module.config._attn_implementation == "eager":
            config["attn_implementation"] = "eager"
        files[CONFIG_FILE_NAME] = json.dumps(config, indent=2, sort_keys=True).encode()
    return files


def restore_generation_config(network: nn.Module, directory: Path) -> None:
    """Set the generation config of `network` to the one in `directory`, if both have one."""
    path, (_, module) = directory / GENERATION_CONFIG_FILE_NAME, get_configured_module(network)
    if path.is_file() and hasattr(getattr(module, "generation_config", None), "from_dict"):
        module.generation_config = type(module.generation_config).from_dict(json.loads(path.read_bytes()))


def load_with_library(network: Any, directory: Path) -> nn.Module:
    """Load the uniform model in `directory` as its library's users would, with the class of `network`."""
    if get_library_name(network) == "sentence_transformers":
        return type(network)(str(directory), device="cpu", local_files_only=True)
    return type(network).from_pretrained(directory, local_files_only=True, **get_constructor_options(network))
