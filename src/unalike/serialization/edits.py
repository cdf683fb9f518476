"""Structural edits to a model, which pruning applies and loading replays.

An edit addresses its target by name, and no edit renames anything. A list of edits therefore turns any instance of the
teacher's architecture into the student's, and each remaining module keeps the name that it has in the teacher.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn

from unalike.errors import InputError, format_names

#: The integer attributes of each module, keyed by module name and then by attribute name.
ModuleSizes = dict[str, dict[str, int]]

_KEY_PROJECTION_PATTERN = re.compile(r"(^|[._])(k|key|kv|qkv|c_attn|wk|Wqkv)[._]")


def _disable_cache_preallocation(model: nn.Module) -> None:
    """Make Transformers size a static cache from the first keys of each layer, not from the config's head count.

    `generate` preallocates the cache for chunked prefill unless this method returns None. `NoneType` is a callable
    that does so, and that can be copied and unpickled without unalike.
    """
    for module in model.modules():
        if hasattr(type(module), "_get_static_cache_init_shape"):
            vars(module)["_get_static_cache_init_shape"] = NoneType


def get_tensor(model: nn.Module, tensor_name: str) -> Tensor:
    """Return the parameter or buffer of `model` that has the qualified name `tensor_name`."""
    module_name, _, attribute = tensor_name.rpartition(".")
    return getattr(model.get_submodule(module_name), attribute)


@dataclass(frozen=True)
class SliceTensor:
    """Keep only `kept_indices` along `axis` of a parameter or buffer.

    The tensor object receives new storage. Tied weights therefore stay tied, and a model that shares the old storage
    is unaffected.
    """

    tensor_name: str
    axis: int
    kept_indices: list[int]

    def apply(self, model: nn.Module) -> None:
        tensor = get_tensor(model, self.tensor_name)
        indices = torch.tensor(self.kept_indices, dtype=torch.long, device=tensor.device)
        tensor.data = tensor.data.index_select(self.axis, indices).contiguous()
        if _KEY_PROJECTION_PATTERN.search(self.tensor_name):
            _disable_cache_preallocation(model)


@dataclass(frozen=True)
class SetAttribute:
    """Set an integer attribute of a module, such as `out_features` or `num_heads`."""

    module_name: str
    attribute: str
    value: int

    def apply(self, model: nn.Module) -> None:
        setattr(model.get_submodule(self.module_name), self.attribute, self.value)


@dataclass(frozen=True)
class SetConfigField:
    """Set a field of a Transformers model's `config` to a JSON-compatible value."""

    field_name: str
    value: Any

    def apply(self, model: nn.Module) -> None:
        setattr(model.config, self.field_name, self.value)


Edit = SliceTensor | SetAttribute | SetConfigField


def apply_edits(model: nn.Module, edits: Iterable[Edit]) -> None:
    """Apply `edits` to `model` in order and in place."""
    for edit in edits:
        edit.apply(model)


def get_module_sizes(network: nn.Module) -> ModuleSizes:
    """Return the public integer attributes of each module of `network`, such as its head count."""
    sizes_by_module = {
        name: {key: value for key, value in vars(module).items() if type(value) is int and not key.startswith("_")}
        for name, module in network.named_modules()
    }
    return {name: sizes for name, sizes in sizes_by_module.items() if sizes}


def _get_named_tensors(network: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers of `network` by name. A tied tensor appears once."""
    return dict((*network.named_parameters(), *network.named_buffers()))


def get_stored_tensors(network: nn.Module, persistent_only: bool = False) -> dict[str, Tensor]:
    """Return dense CPU copies of the tensors of `network`. `persistent_only` omits buffers outside the state dict."""
    state_dict = network.state_dict()
    return {
        name: tensor.detach().cpu().to_dense().contiguous().clone()
        for name, tensor in _get_named_tensors(network).items()
        if name in state_dict or not persistent_only
    }


def get_tied_names(network: nn.Module) -> dict[str, str]:
    """Return the name under which each tied parameter is stored, keyed by each of its other names."""
    stored_names = {parameter: name for name, parameter in network.named_parameters()}
    return {
        name: stored_names[parameter]
        for name, parameter in network.named_parameters(remove_duplicate=False)
        if name != stored_names[parameter]
    }


def restore_ties(network: nn.Module, tied_names: Mapping[str, str], stored_names: Collection[str]) -> None:
    """Untie the parameters of `network` that are stored separately, and tie those in `tied_names`.

    A constructor ties what its config states, whereas a checkpoint such as flan-t5 has a separate output layer.
    """
    parameters = dict(network.named_parameters(remove_duplicate=False))
    untied_names = [name for name in get_tied_names(network) if name in stored_names]
    parameters |= {
        name: nn.Parameter(parameters[name].detach(), parameters[name].requires_grad) for name in untied_names
    }
    for name in (*untied_names, *tied_names):
        if name in parameters and (stored_name := tied_names.get(name, name)) in parameters:
            module_name, _, attribute = name.rpartition(".")
            setattr(network.get_submodule(module_name), attribute, parameters[stored_name])


def derive_edits(network: nn.Module, sizes: ModuleSizes, weights: Mapping[str, Tensor]) -> list[Edit]:
    """Return the edits that give `network` the stored `sizes` and the shapes of the stored `weights`.

    Format 2 does not record which indices were kept. The slices keep the leading ones, whose values the stored
    weights then replace. Stored sizes can set only attributes that are already integers.
    """
    tensors = _get_named_tensors(network)
    edits: list[Edit] = []
    for name, stored_tensor in weights.items():
        shape = tensors[name].size()  # Unlike `shape`, this also works on the parameters of lazy modules.
        if tensors[name].layout == torch.strided and len(shape) == stored_tensor.ndim:
            edits += [
                SliceTensor(name, axis, list(range(stored_length)))
                for axis, stored_length in enumerate(stored_tensor.shape)
                if stored_length < shape[axis]
            ]
    for module_name, stored_sizes in sizes.items():
        attributes = vars(network.get_submodule(module_name))
        edits += [
            SetAttribute(module_name, attribute, int(value))
            for attribute, value in stored_sizes.items()
            if type(attributes.get(attribute)) is int and attributes[attribute] != value
        ]
    return edits


def load_resized_weights(network: nn.Module, sizes: ModuleSizes, weights: Mapping[str, Tensor]) -> None:
    """Replay the edits that `sizes` and `weights` imply on a newly built `network`, and load `weights` into it."""
    tensors, state_dict = _get_named_tensors(network), network.state_dict()
    missing_names = {name for name in tensors if name in state_dict and name not in weights}
    unexpected_names = (weights.keys() - tensors.keys()) | (sizes.keys() - dict(network.named_modules()).keys())
    if mismatched_names := sorted(missing_names | unexpected_names):
        raise InputError(
            f"The saved network and this {type(network).__name__} differ in {format_names(mismatched_names)}. "
            "Pass the model that was shrunk, or a function that builds it."
        )
    apply_edits(network, derive_edits(network, sizes, weights))
    for name, stored_tensor in weights.items():
        tensor = tensors[name]
        is_sparse = tensor.is_sparse or tensor.is_sparse_csr
        # Assignment, unlike a copy, also restores the stored dtype.
        tensor.data = stored_tensor.to_sparse(layout=tensor.layout) if is_sparse else stored_tensor
