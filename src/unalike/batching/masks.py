"""Find the padding masks among a model's inputs, and the input that each mask applies to."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_DECODER_PREFIXES = ("decoder_", "tgt_")


def find_padding_masks(inputs: Iterable[tuple[str, Any]]) -> dict[str, Tensor]:
    """Return the padding masks among the (name, array) pairs `inputs`, keyed by name prefix, such as "" or "src_".

    Each mask has shape (samples, positions) and is False at padding.
    """
    masks = {}
    for name, mask in inputs:
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            continue
        if name.endswith("attention_mask"):
            masks[name.removesuffix("attention_mask")] = mask != 0
        elif name.endswith("key_padding_mask"):  # The masks of torch's layers are True at padding.
            masks[name.removesuffix("key_padding_mask")] = mask == 0
        elif name in ("mask", "input_mask", "padding_mask") and _is_right_padding_mask(mask):
            masks.setdefault("", mask != 0)
    return masks


def create_mask_from_lengths(inputs: Sequence[tuple[str, Any]], time_first: bool) -> Tensor | None:
    """Return the padding mask of the first of `inputs` if another input holds its sequence lengths, else None."""
    lengths = next((array for name, array in inputs if name.endswith(("lengths", "lens", "seq_len"))), None)
    if not isinstance(lengths, Tensor) or lengths.is_floating_point() or inputs[0][1].ndim < 2:
        return None
    sample_count, position_count = inputs[0][1].shape[1::-1] if time_first else inputs[0][1].shape[:2]
    if lengths.shape != (sample_count,) or lengths.max() > position_count:
        return None
    return torch.arange(position_count, device=lengths.device) < lengths[:, None]


def _is_right_padding_mask(mask: Tensor) -> bool:
    """Return whether each row of `mask` is ones followed by zeros, and `mask` is not a causal mask.

    A generic name such as `mask` does not specify which value denotes padding, so only this pattern is accepted.
    """
    is_token = mask == 1
    is_causal = len(mask) == mask.shape[1] > 2 and torch.equal(is_token, torch.ones_like(is_token).tril())
    is_binary = bool((is_token | (mask == 0)).all())
    return is_binary and not is_causal and bool(is_token[:, :1].all() and (is_token[:, 1:] <= is_token[:, :-1]).all())


def find_mask_prefix(name: str, masks: Mapping[str, Tensor]) -> str | None:
    """Return the key in `masks` of the mask for the input `name`. Encoder and decoder inputs never share a mask."""
    is_decoder = f"{name}_".startswith(_DECODER_PREFIXES)
    candidate_prefixes = [prefix for prefix in masks if prefix.startswith(_DECODER_PREFIXES) == is_decoder]
    matching_prefixes = [prefix for prefix in candidate_prefixes if f"{name}_".startswith(prefix)]
    return max(matching_prefixes, key=len, default="src_" if "src_" in candidate_prefixes else None)
