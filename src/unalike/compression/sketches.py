"""Short vectors whose distances approximate the distances between samples, ignoring their padding."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from zlib import crc32

import torch
from torch import Tensor
from torch.nn import functional

from unalike.batching.batch import Batch
from unalike.batching.masks import find_mask_prefix

_SKETCH_WIDTH = 128
# A longer input is folded to this width before it is projected, which bounds the size of the projection matrix.
_FOLDED_WIDTH = 4093
_TOKEN_TABLE_SIZE = 16_381
# The multiplier that combines two integers into one hash.
_HASH_MULTIPLIER = 1_000_003
# These inputs describe the padding and the positions, not the content.
_LAYOUT_INPUT_PATTERN = re.compile(r"mask$|position_ids$|token_type_ids$|lengths$|lens$|seq_len$")
# A column's scale is at least this fraction of the median scale, so that noise in a constant column is not amplified.
_MIN_RELATIVE_SCALE = 0.5


class Sketches(NamedTuple):
    """Matrices with one row per sample, or per unsplittable batch.

    Attributes:
        views: For tokens, one matrix that is insensitive to a substitution and one that is insensitive to an insertion.
            Otherwise one matrix. Samples without content have NaN.
        is_text: Whether all inputs are token IDs or other integer codes.
    """

    views: list[Tensor]
    is_text: bool


class _Block(NamedTuple):
    """One input of the consecutive samples from `start_index`, with the sample axis first, and its padding mask."""

    start_index: int
    values: Tensor
    mask: Tensor | None


def _iter_inputs(batch: Batch) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and the value of each dense input of `batch` that has content."""
    for name, array in batch.inputs:
        is_dense = isinstance(array, Tensor) and array.layout == torch.strided and array.ndim and array.numel()
        if is_dense and not _LAYOUT_INPUT_PATTERN.search(name):
            array = array.detach().movedim(batch.get_sample_axis(name, array), 0)
            yield name, torch.view_as_real(array) if array.is_complex() else array


def _collect_blocks(batches: Sequence[Batch], is_splittable: bool) -> tuple[dict[str, list[_Block]], int]:
    """Return the blocks of each input, and the number of samples or of unsplittable batches."""
    blocks_by_input: dict[str, list[_Block]] = defaultdict(list)
    start_index = 0
    for batch in batches:
        size, inputs = batch.size, list(_iter_inputs(batch))
        if is_splittable and not batch.is_image_list and all(len(values) == size for _, values in inputs):
            masks = batch.masks
            for index, (name, values) in enumerate(inputs):
                mask = masks.get(prefix) if (prefix := find_mask_prefix(name, masks)) is not None else None
                mask = mask.cpu() if mask is not None and mask.shape == values.shape[:2] else None
                blocks_by_input[f"{name} {index}"].append(_Block(start_index, values, mask))
            start_index += size
            continue
        for item in [batch.slice_samples([index]) for index in range(size)] if is_splittable else [batch]:
            for index, (name, values) in enumerate(_iter_inputs(item)):
                shape = (1, -1, 1) if values.is_floating_point() else (1, -1)
                blocks_by_input[f"{name} {index}"].append(_Block(start_index, values.reshape(shape), None))
            start_index += 1
    return blocks_by_input, start_index


def _draw_normal(name: str, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(crc32(name.encode())))


def _remove_padding(values: Tensor, mask: Tensor) -> Tensor:
    """Return `values` with the positions in `mask` moved to the front, and zeros after them."""
    position_order = mask.byte().argsort(dim=1, descending=True, stable=True)
    masked_values = values * mask.reshape(*mask.shape, *[1] * (values.ndim - 2))
    return masked_values[torch.arange(len(values))[:, None], position_order]


def _sketch_tokens(name: str, blocks: Sequence[_Block]) -> Iterator[Tensor]:
    """Yield for each block the sums of random vectors for its (position, token) pairs and for its bigrams."""
    table = _draw_normal(name, _TOKEN_TABLE_SIZE, _SKETCH_WIDTH)
    for block in blocks:
        tokens, mask = block.values.cpu().long().reshape(len(block.values), -1), block.mask
        if mask is None:  # Without a mask, trailing zeros are taken as padding.
            mask = (tokens != 0).flip(1).cumsum(1).flip(1) > 0
        tokens, weights = _remove_padding(tokens, mask), _remove_padding(mask.float(), mask)
        contexts = torch.arange(tokens.shape[1]), functional.pad(tokens, (1, 0))[:, :-1]
        hashes = [(tokens + _HASH_MULTIPLIER * context) % _TOKEN_TABLE_SIZE for context in contexts]
        yield torch.stack(
            [functional.embedding_bag(ids, table, mode="sum", per_sample_weights=weights) for ids in hashes]
        )


def _compute_column_scales(blocks: Sequence[_Block]) -> Tensor | float:
    """Return the standard deviation of each column of tabular `blocks`, and otherwise 1."""
    if len({block.values.shape[1:] for block in blocks}) > 1 or blocks[0].values.ndim != 2:
        return 1.0
    scales = torch.cat([block.values.cpu() for block in blocks]).float().nan_to_num_(0, 0, 0).std(0, correction=0)
    return scales.clamp_min(_MIN_RELATIVE_SCALE * scales[scales > 0].median()) if scales.any() else 1.0


def _sketch_values(name: str, blocks: Sequence[_Block]) -> Iterator[Tensor]:
    """Yield a random projection of each block, with shape (1, samples, width). Trailing zeros do not affect it."""
    max_width = max(block.values[0].numel() for block in blocks)
    multipliers = _draw_normal(f"{name} multipliers", max_width) if max_width > _FOLDED_WIDTH else None
    projection = _draw_normal(name, min(max_width, _FOLDED_WIDTH), _SKETCH_WIDTH).double()
    scales = _compute_column_scales(blocks)
    for block in blocks:
        values = block.values.cpu().double().nan_to_num(0, 0, 0) / scales
        rows = (values if block.mask is None else _remove_padding(values, block.mask)).reshape(len(values), -1)
        if multipliers is not None:
            rows = functional.pad(rows * multipliers[: rows.shape[1]], (0, -rows.shape[1] % _FOLDED_WIDTH))
            rows = rows.unflatten(1, (-1, _FOLDED_WIDTH)).sum(1)
        yield (rows @ projection[: rows.shape[1]])[None]


def _is_token_input(blocks: Sequence[_Block]) -> bool:
    return all(not block.values.is_floating_point() and block.values.ndim <= 2 for block in blocks)


def compute_sketches(batches: Sequence[Batch], is_splittable: bool) -> Sketches:
    """Return the sketches of the samples of `batches`. Each input contributes the same variance."""
    blocks_by_input, item_count = _collect_blocks(batches, is_splittable)
    is_text = all(map(_is_token_input, blocks_by_input.values()))
    views = torch.zeros(1 + is_text, item_count, _SKETCH_WIDTH, dtype=torch.float64)
    has_content = torch.zeros(item_count, dtype=torch.bool)
    for name, blocks in blocks_by_input.items():
        input_views = torch.zeros_like(views)
        sketch_blocks = _sketch_tokens if _is_token_input(blocks) else _sketch_values
        for block, sketch in zip(blocks, sketch_blocks(name, blocks), strict=True):
            sample_slice = slice(block.start_index, block.start_index + len(block.values))
            input_views[:, sample_slice], has_content[sample_slice] = sketch[: len(views)], True
        magnitude = float(input_views.abs().max())
        input_views -= input_views.mean(1, keepdim=True)
        # The deviation of a constant input is rounding error, which must not be amplified.
        if (deviation := float(input_views.square().mean().sqrt())) > 1e-12 * magnitude:
            views += input_views / deviation
    views[:, ~has_content] = torch.nan
    return Sketches(list(views), is_text)
