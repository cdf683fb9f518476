"""Serialize a pruned network without preprocessing: its weights, module sizes and architecture specification."""

import json
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from unalike.errors import InputError
from unalike.models.architecture_spec import build_from_spec
from unalike.models.architectures import import_factory
from unalike.serialization.edits import (
    SetConfigField,
    apply_edits,
    get_module_sizes,
    get_stored_tensors,
    get_tied_names,
    load_resized_weights,
    restore_ties,
)
from unalike.serialization.library_files import get_configured_module
from unalike.serialization.schema import CURRENT_FORMAT, METADATA_FILE_NAME, SHRUNK_KIND, WEIGHTS_FILE_NAME, Metadata
from unalike.serialization.signatures import InputSignature

# The fields of model.json that determine the function that the weights compute.
_ARCHITECTURE_FIELDS = ("origin", "sizes", "tied_names", "config_sizes", "encoder_name", "buffer_dtypes")


@dataclass
class ShrunkModel:
    """The result of `unalike.load` for a network that `shrink` saved without preprocessing.

    Attributes:
        network: The torch module, in eval mode.
        signature: The names, dtypes and shapes of its inputs, or None if an input is not a tensor.
    """

    network: nn.Module
    signature: InputSignature | None


def copy_module(model: nn.Module, convert_parameter: Callable[[nn.Parameter], nn.Parameter]) -> nn.Module:
    """Return a deep copy of `model` in which `convert_parameter` has replaced each parameter."""
    memo: dict[int, Any] = {id(parameter): convert_parameter(parameter) for parameter in model.parameters()}
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # weight_norm creates these, and deepcopy rejects them.
                memo[id(value)] = value.detach()
    return deepcopy(model, memo)


def copy_without_weights(model: nn.Module) -> nn.Module:
    """Return a copy of `model` whose parameters are broadcast zeros, which have their shapes and use no memory."""

    def create_placeholder(parameter: nn.Parameter) -> nn.Parameter:
        if type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
            return deepcopy(parameter)
        return nn.Parameter(torch.zeros((), dtype=parameter.dtype).expand(parameter.shape), parameter.requires_grad)

    return copy_module(model, create_placeholder)


def _compute_architecture_checksum(metadata: Metadata) -> str:
    # The first conversion turns integer keys into strings, which sort differently.
    fields = json.loads(json.dumps([metadata.get(name) for name in _ARCHITECTURE_FIELDS]))
    return sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def serialize_shrunk_model(model: ShrunkModel, is_uniform: bool) -> tuple[Metadata, bytes]:
    """Return the metadata of `model`, which `serialize_metadata` completes, and the content of model.safetensors.

    Args:
        model: The pruned network and its input signature.
        is_uniform: Whether the network's Transformers config describes its widths. If so, the weights have the names
            that `from_pretrained` expects, and buffers outside the state dict are omitted.
    """
    network = model.network
    tensors = get_stored_tensors(network, persistent_only=is_uniform)
    metadata: Metadata = {
        "format": CURRENT_FORMAT,
        "kind": SHRUNK_KIND,
        "class": type(network).__name__,
        "origin": None,
        "inputs": model.signature,
        "sizes": get_module_sizes(network),
        "tied_names": get_tied_names(network),
    }
    if is_uniform:
        encoder_name, encoder = get_configured_module(network)
        metadata["encoder_name"] = encoder_name
        metadata["config_sizes"] = {key: value for key, value in vars(encoder.config).items() if type(value) is int}
        metadata["buffer_dtypes"] = {
            name: str(buffer.dtype).removeprefix("torch.")
            for name, buffer in network.named_buffers()
            if name not in tensors
        }
        tensors = {name.removeprefix(f"{encoder_name}."): tensor for name, tensor in tensors.items()}
    weights = safetensors.torch.save(tensors, metadata={"format": "pt"})
    return metadata | {"weights_sha256": sha256(weights).hexdigest()}, weights


def serialize_metadata(metadata: Metadata, origin: dict[str, Any] | None) -> bytes:
    """Return the content of model.json, with the architecture specification `origin` and its checksum."""
    metadata = metadata | {"origin": origin}
    checksum = _compute_architecture_checksum(metadata)
    return json.dumps(metadata | {"architecture_sha256": checksum}, ensure_ascii=False).encode()


def _build_network(metadata: Metadata, model: str | nn.Module | Callable[..., nn.Module] | None) -> nn.Module:
    if isinstance(model, nn.Module):
        return copy_without_weights(model)
    if model is not None:
        return (import_factory(model) if isinstance(model, str) else model)()
    if metadata["origin"]:
        return build_from_spec(metadata["origin"])
    raise InputError(
        f"This is a shrunk {metadata['class']}, and loading imports nothing that the files name. Pass the original "
        "model or its factory as model= in Python, or name the factory with --model."
    )


def _restore_uniform_settings(network: nn.Module, metadata: Metadata) -> None:
    """Set the config's widths, which the user's original lacks, and the dtypes of the buffers that are not stored."""
    config = getattr(network, "config", None)
    config_edits = [
        SetConfigField(name, value)
        for name, value in metadata.get("config_sizes", {}).items()
        if hasattr(config, name) and type(getattr(config, name)) in (int, type(None))
    ]
    apply_edits(network, config_edits)
    for name, buffer in network.named_buffers():
        if dtype_name := metadata.get("buffer_dtypes", {}).get(name):
            buffer.data = buffer.data.to(getattr(torch, dtype_name))


def deserialize_shrunk_model(
    metadata: Metadata, weights: bytes, model: str | nn.Module | Callable[..., nn.Module] | None
) -> ShrunkModel:
    """Build the unpruned architecture, resize it as `metadata` specifies, and load `weights` into it.

    Args:
        metadata: The validated content of model.json.
        weights: The content of model.safetensors.
        model: The original module, which is copied; a factory without arguments; the factory's `module:factory` name;
            or None to build the architecture from `metadata["origin"]`.

    Raises:
        ValueError: The architecture in `metadata` was edited. Release 0.3.0 stored no checksum that would show this.
    """
    checksum = _compute_architecture_checksum(metadata)
    if metadata.get("architecture_sha256", checksum) != checksum:
        raise ValueError(
            f"the config or the sizes in {METADATA_FILE_NAME} were edited, so they no longer describe "
            f"{WEIGHTS_FILE_NAME} (architecture_sha256 differs). Restore the file, or save the model again."
        )
    network, tensors = _build_network(metadata, model), safetensors.torch.load(weights)
    if encoder_name := metadata.get("encoder_name"):
        child_names = dict(network.named_children())
        tensors = {
            name if name.partition(".")[0] in child_names else f"{encoder_name}.{name}": tensor
            for name, tensor in tensors.items()
        }
    if "tied_names" in metadata:
        restore_ties(network, metadata["tied_names"], tensors.keys())
    load_resized_weights(network, metadata["sizes"], tensors)
    _restore_uniform_settings(network, metadata)
    return ShrunkModel(network.eval(), metadata["inputs"])
