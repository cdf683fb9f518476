"""Extract the prediction tensors from a model's return value."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from unalike.errors import InputError

#: The exact keys under which libraries return values other than predictions.
_AUXILIARY_KEY_PATTERN = re.compile(
    r"loss|losses|loss_dict|(.*_)?past_key_values|(kv_)?cache|cache_params|encoder_last_hidden_state"
    r"|(.*_)?(attention|padding)_mask"
)
#: The keys that are auxiliary only if they hold a sequence, which has one tensor for each layer.
_PER_LAYER_KEY_PATTERN = re.compile(r"(.*_)?(hidden_states|attentions|router_logits|router_probs)|mems")
#: The inputs and intermediate values that sentence-transformers returns beside `sentence_embedding`.
_SENTENCE_TRANSFORMERS_KEY_PATTERN = re.compile(r"(cls_)?token_.*|all_layer_embeddings|pixel_values|inputs?_.*")


def _is_auxiliary(key: str, value: Any, parent: Mapping[Any, Any]) -> bool:
    return bool(
        _AUXILIARY_KEY_PATTERN.fullmatch(key)
        or (isinstance(value, tuple | list) and _PER_LAYER_KEY_PATTERN.fullmatch(key))
        or ("sentence_embedding" in parent and _SENTENCE_TRANSFORMERS_KEY_PATTERN.fullmatch(key))
    )


def _iter_tensors(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    """Yield each tensor in `value` with the keys that lead to it. A sequence appends an index to the last key."""
    if isinstance(value, Tensor):
        yield path or ("output",), value
    elif isinstance(value, tuple | list):
        *parent_keys, last_key = path or ("output",)
        for index, item in enumerate(value):
            yield from _iter_tensors(item, (*parent_keys, f"{last_key}_{index}"))
    elif isinstance(value, Mapping | SimpleNamespace) or is_dataclass(value):
        field_names = getattr(value, "__dataclass_fields__", None) or getattr(value, "__dict__", ())
        mapping = value if isinstance(value, Mapping) else {name: getattr(value, name, None) for name in field_names}
        for key, item in mapping.items():
            if not _is_auxiliary(str(key), item, mapping):
                yield from _iter_tensors(item, (*path, str(key)))


def find_named_tensors(output: Any) -> dict[str, Tensor]:
    """Return the tensors of any dtype and rank in `output` by name, excluding losses, caches and hidden states.

    A tensor's name is its key. If several tensors share that key, it is the whole path, as in "segmentation.logits".
    """
    paths_and_tensors = list(_iter_tensors(output, ()))
    key_counts = Counter(path[-1] for path, _ in paths_and_tensors)
    tensors_by_name: dict[str, Tensor] = {}
    for path, tensor in paths_and_tensors:
        name = path[-1] if key_counts[path[-1]] == 1 else ".".join(path)
        while name in tensors_by_name:  # The key "boxes_0" equals the name of the first item under the key "boxes".
            name += "_"
        tensors_by_name[name] = tensor
    return tensors_by_name


def extract_named_outputs(output: Any) -> dict[str, Tensor]:
    """Return the non-scalar floating-point tensors among those of `find_named_tensors`."""
    tensors_by_name = {
        name: tensor
        for name, tensor in find_named_tensors(output).items()
        if tensor.is_floating_point() and tensor.ndim
    }
    if not tensors_by_name:
        raise InputError(
            "The model's output contains no floating-point tensor. Select one with output=lambda result: ..."
        )
    return tensors_by_name
