"""Rebuild a Transformers or timm architecture from JSON data, without downloads or stored code."""

import json
import re
from inspect import signature
from typing import Any

from torch import nn

from unalike.errors import InputError, import_optional_module

# Config keys that contain these substrings make Transformers fetch weights, kernels or code, or record the source path.
_UNSAFE_KEY_SUBSTRINGS = (
    "attn_implementation",
    "experts_implementation",
    "use_pretrained_backbone",
    "auto_map",
    "name_or_path",
)
_TIMM_IMAGE_KEYS = ("input_size", "mean", "std", "crop_pct", "crop_mode", "interpolation")
_TIMM_LABEL_KEYS = ("label_names", "label_descriptions")
# The arguments of `timm.create_model` that read or download files.
_UNSAFE_TIMM_OPTION_PATTERN = re.compile("pretrained|checkpoint|cache|path|file")


def _sanitize_config(config: Any) -> Any:
    """Return `config` without the unsafe keys, at any depth of nested dictionaries."""
    if not isinstance(config, dict):
        return config
    return {
        key: _sanitize_config(value)
        for key, value in config.items()
        if not any(substring in key for substring in _UNSAFE_KEY_SUBSTRINGS)
    }


def get_library_name(network: nn.Module) -> str:
    """Return the name of the top-level package that defines the class of `network`."""
    return type(network).__module__.partition(".")[0]


def _set_dtype_fields(config: dict[str, Any], dtype_name: str) -> dict[str, Any]:
    """Return `config` with `dtype_name` in place of each dtype that it or a nested config states."""
    return {
        key: _set_dtype_fields(value, dtype_name) if isinstance(value, dict) else value for key, value in config.items()
    } | ({"dtype": dtype_name} if "model_type" in config and config.get("dtype") else {})


def serialize_config(network: Any, use_diff: bool) -> dict[str, Any]:
    """Return the config of a Transformers model as JSON data. It states the weights' dtype, even after a cast."""
    dtype_name = str(network.dtype).removeprefix("torch.")
    config = json.loads(network.config.to_json_string(use_diff=use_diff))
    return _set_dtype_fields(config, dtype_name) | {"dtype": dtype_name}


def get_constructor_options(network: nn.Module) -> dict[str, bool]:
    """Return the keyword arguments, besides the config, with which a Transformers model was built."""
    has_optional_pooler = "add_pooling_layer" in signature(type(network)).parameters
    return {"add_pooling_layer": False} if has_optional_pooler and getattr(network, "pooler", True) is None else {}


def _get_transformers_spec(network: Any) -> dict[str, Any]:
    configs = {"": network.config} | {name: getattr(network.config, name, None) for name in network.config.sub_configs}
    return {
        "library": "transformers",
        "class": type(network).__name__,
        "config": _sanitize_config(serialize_config(network, use_diff=False)),
        "options": get_constructor_options(network),
        # The name of an implementation is never stored, because it can refer to a kernel on the hub.
        "eager_attention": [
            name for name, config in configs.items() if getattr(config, "_attn_implementation", None) == "eager"
        ],
    }


def _list_timm_specs(network: Any, model_args: dict[str, Any]) -> list[dict[str, Any]]:
    pretrained_config = network.pretrained_cfg
    options = model_args | {"num_classes": getattr(network, "num_classes", None)}
    if pretrained_config.get("fixed_input_size") and (
        image_size := getattr(getattr(network, "patch_embed", None), "img_size", None)
    ):
        options["img_size"] = image_size
    inferred_options: dict[str, Any] = {}
    pooling = getattr(network, "global_pool", None)
    if isinstance(pooling_type := getattr(pooling, "pool_type", pooling), str):
        inferred_options["global_pool"] = pooling_type
    if hasattr(network, "fc_norm"):
        inferred_options["fc_norm"] = not isinstance(network.fc_norm, nn.Identity)
    if type(channel_count := getattr(network, "in_chans", None)) is int:
        inferred_options["in_chans"] = channel_count
    image_config = {
        key: pretrained_config[key] for key in (*_TIMM_IMAGE_KEYS, *_TIMM_LABEL_KEYS) if key in pretrained_config
    }
    spec = {"library": "timm", "name": pretrained_config["architecture"], "images": image_config}
    return [spec | {"options": options | inferred_options}, spec | {"options": options}]


def list_architecture_specs(network: Any, timm_model_args: dict[str, Any] | None = None) -> list[dict[str, Any]]:
    """Return the specifications from which `build_from_spec` may rebuild `network`, or none for a custom class.

    A timm model does not record its constructor's arguments, so the caller must verify each candidate.

    Args:
        network: The model to describe.
        timm_model_args: The field `model_args` of the config.json from which a timm model was loaded.
    """
    library_name = get_library_name(network)
    if library_name == "transformers" and hasattr(network, "config_class"):
        return [_get_transformers_spec(network)]
    if library_name == "timm" and "architecture" in getattr(network, "pretrained_cfg", {}):
        return _list_timm_specs(network, timm_model_args or {})
    return []


def _build_transformers_model(spec: dict[str, Any]) -> nn.Module:
    transformers = import_optional_module("transformers", "transformers")
    model_class: Any = getattr(transformers, spec["class"], None)
    is_model_class = isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)
    if not is_model_class:
        raise InputError(f"Transformers has no model class {spec['class']!r}.")
    config = model_class.config_class.from_dict(_sanitize_config(spec["config"]))
    if eager_names := spec.get("eager_attention"):
        config._attn_implementation = dict.fromkeys(eager_names, "eager")
    return model_class(config, **{key: False for key in spec.get("options", {}) if key == "add_pooling_layer"})


def _build_timm_model(spec: dict[str, Any]) -> nn.Module:
    timm = import_optional_module("timm", "images")
    if spec["name"] not in timm.list_models():
        raise InputError(f"timm has no model {spec['name']!r}.")
    options = {key: value for key, value in spec["options"].items() if not _UNSAFE_TIMM_OPTION_PATTERN.search(key)}
    network = timm.create_model(spec["name"], pretrained=False, **options)
    network.pretrained_cfg.update(spec["images"])
    return network


def build_from_spec(spec: dict[str, Any]) -> nn.Module:
    """Return the architecture that `spec` describes, at its unpruned widths and with random weights."""
    return {"transformers": _build_transformers_model, "timm": _build_timm_model}[spec["library"]](spec)
