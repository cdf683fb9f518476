"""Short greedy generations of the teacher and the student from the same held-out prompts."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from unalike.batching.batch import Batch
from unalike.batching.nested import map_arrays
from unalike.compression.evaluation.task_metrics.accumulator import MetricContext, create_before_after

_PROMPT_COUNT = 4
_MAX_PROMPT_LENGTH = 16
_GENERATED_TOKEN_COUNT = 24
_MAX_DISPLAYED_PROMPT_LENGTH = 32


def find_token_ids(batch: Batch) -> Tensor | None:
    """Return the input tokens of `batch` to which the output's positions correspond, or None if there are none."""
    token_inputs = {
        name: array
        for name, array in batch.inputs
        if isinstance(array, Tensor) and array.ndim == 2 and not array.is_floating_point() and "mask" not in name
    }
    for suffix in ("decoder_input_ids", "tgt", "input_ids", ""):
        for name, token_ids in token_inputs.items():
            if name.endswith(suffix):
                return token_ids
    return None


def get_token_mask(batch: Batch, token_ids: Tensor) -> Tensor:
    """Return the (samples, positions) mask of `token_ids`, which is False at padding."""
    all_positions = torch.ones_like(token_ids.T if batch.time_first else token_ids, dtype=torch.bool)
    mask = batch.mask
    return mask if mask is not None and mask.shape == all_positions.shape else all_positions


def select_first_samples(batch: Batch, sample_count: int) -> Batch:
    """Return at most `sample_count` samples of `batch`, or the entire batch if it cannot be split."""
    return batch.select_samples(range(min(sample_count, batch.size))) or batch


def _generate_with_transformers(model: Any, **inputs: Any) -> list[list[int]]:
    """Return the tokens that `model.generate` adds to the prompts, up to the first end-of-sequence token."""
    from transformers.utils import logging

    prompt_length = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    position_count = getattr(model.config, "max_position_embeddings", None) or 0
    token_count = _GENERATED_TOKEN_COUNT
    if position_count > prompt_length:
        token_count = min(token_count, position_count - prompt_length)
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # Greedy decoding makes Transformers warn about each sampling option of the model.
    try:
        output = model.generate(
            **inputs, max_new_tokens=token_count, do_sample=False, num_beams=1, num_return_sequences=1, use_cache=True
        )
    finally:
        logging.set_verbosity(verbosity)
    sequences = getattr(output, "sequences", output)[:, prompt_length:]
    end_ids = model.generation_config.eos_token_id
    is_end = torch.isin(sequences, torch.tensor([] if end_ids is None else end_ids).to(sequences))
    # A decoder may start with an end-of-sequence token, as BART's does, but that token was removed with the prompt.
    is_kept = is_end.cumsum(1) - is_end.long() == 0
    return [tokens[flags].tolist() for tokens, flags in zip(sequences, is_kept, strict=True)]


def _generate_with_forward(context: MetricContext, model: nn.Module, batch: Batch, prompts: Tensor) -> list[list[int]]:
    """Return the greedy continuations of `prompts`, computed in a token buffer of the shape that `batch` has.

    The model is causal, so the tokens after the current position do not affect its prediction.
    """
    token_ids = find_token_ids(batch)
    assert token_ids is not None
    buffer = token_ids.clone()
    args, kwargs = map_arrays(lambda _, array: buffer if array is token_ids else array, (batch.args, batch.kwargs))
    batch = replace(batch, args=args, kwargs=kwargs)
    sequences, mask = buffer.T if batch.time_first else buffer, get_token_mask(batch, token_ids)
    lengths = mask.sum(1)
    first_rows, first_positions = lengths.cumsum(0) - lengths, mask.long().argmax(1)
    continuations = []
    for length in range(prompts.shape[1], min(int(lengths.min()), prompts.shape[1] + _GENERATED_TOKEN_COUNT)):
        next_ids = context.compute_rows(model, batch)[first_rows + length - 1].argmax(1)
        sequences[torch.arange(len(sequences)), first_positions + length] = next_ids.to(sequences)
        continuations.append(next_ids)
    return torch.stack(continuations, 1).tolist()


def _measure_repetition(sequences: Sequence[Sequence[int]]) -> float:
    """Return the mean fraction of each sequence's bigrams that already occurred in it."""
    bigram_lists = [list(pairwise(tokens)) for tokens in sequences]
    return fmean(1 - len(set(bigrams)) / len(bigrams) if bigrams else 0 for bigrams in bigram_lists)


def generate_samples(context: MetricContext, batch: Batch) -> dict[str, Any]:
    """Return both models' `repetition` on a few prompts from `batch`, and their `generation` for the first prompt."""
    models: tuple[Any, Any] = (context.teacher, context.student)
    has_generate = hasattr(context.teacher, "can_generate")
    # Without `generate` there is no key-value cache, and each token costs a forward pass on the entire batch.
    batch = select_first_samples(batch, _PROMPT_COUNT if has_generate else 1)
    if has_generate and models[0].config.is_encoder_decoder:
        inputs = {name: array for name, array in batch.inputs if not name.startswith("decoder_")}
        prompt_ids = inputs["input_ids"][0].tolist() if "input_ids" in inputs else []
        if prompt_ids and "attention_mask" in inputs:
            prompt_ids = inputs["input_ids"][0][inputs["attention_mask"][0].bool()].tolist()
        generations = [_generate_with_transformers(model, **inputs) for model in models]
    elif (token_ids := find_token_ids(batch)) is None:
        return {}
    else:
        mask, sequences = get_token_mask(batch, token_ids), token_ids.T if batch.time_first else token_ids
        prompt_length = min(_MAX_PROMPT_LENGTH, max(1, int(mask.sum(1).min()) // 2))
        prompts = torch.stack([tokens[flags][:prompt_length] for tokens, flags in zip(sequences, mask, strict=True)])
        prompts = prompts[:_PROMPT_COUNT]
        prompt_ids, inputs = prompts[0].tolist(), {"input_ids": prompts, "attention_mask": torch.ones_like(prompts)}
        generations = [
            _generate_with_transformers(model, **inputs)
            if has_generate
            else _generate_with_forward(context, model, batch, prompts)
            for model in models
        ]
    token_lists = (prompt_ids[:_MAX_DISPLAYED_PROMPT_LENGTH], generations[0][0], generations[1][0])
    texts = map(context.names.decode_tokens, token_lists)
    return {
        "repetition": create_before_after(*map(_measure_repetition, generations)),
        "generation": dict(zip(("prompt", "before", "after"), texts, strict=True)),
    }
