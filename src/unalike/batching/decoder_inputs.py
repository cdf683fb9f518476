"""Derive the decoder inputs of an encoder-decoder, if a batch has only the encoder's inputs."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from unalike.batching.batch import Batch
from unalike.batching.eval_mode import use_eval_mode
from unalike.batching.nested import move_to_model_device
from unalike.labels import IGNORE_INDEX

#: The maximum length of a generated decoder input. Generation time is proportional to it.
MAX_GENERATED_TOKEN_COUNT = 20


def is_sequence_to_sequence(model: Any) -> bool:
    """Return whether `model` is a Transformers encoder-decoder that generates text."""
    is_encoder_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return bool(is_encoder_decoder and hasattr(model, "can_generate") and model.can_generate())


def shift_labels(model: Any, labels: Tensor) -> Tensor:
    """Return the decoder input IDs from which `model` predicts the token IDs `labels`."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels=labels)
    token_ids = torch.nn.functional.pad(labels[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
    return token_ids.masked_fill(token_ids == IGNORE_INDEX, model.config.pad_token_id)


def _generate_decoder_inputs(model: Any, input_ids: Tensor, attention_mask: Tensor | None) -> dict[str, Tensor]:
    """Return the greedy generation of `model` as decoder inputs, masked from each end-of-sequence token onward."""
    position_count = getattr(model.config, "max_position_embeddings", None) or MAX_GENERATED_TOKEN_COUNT
    with use_eval_mode(model), torch.no_grad():
        sequences = model.generate(
            input_ids=input_ids,
            attention_mask=attention_mask,
            max_length=min(MAX_GENERATED_TOKEN_COUNT, position_count) + 1,
            max_new_tokens=None,
            min_length=0,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            return_dict_in_generate=False,
        )
    token_ids, end_ids = sequences[:, :-1], model.generation_config.eos_token_id
    is_end = torch.isin(token_ids, token_ids.new_tensor([] if end_ids is None else end_ids))
    is_end[:, 0] = False  # BART's decoder starts with its end-of-sequence token.
    return {"decoder_input_ids": token_ids.clone(), "decoder_attention_mask": (is_end.cumsum(1) == 0).long()}


def add_decoder_inputs(model: Any, batch: Batch, can_generate: bool = True) -> Batch:
    """Return `batch` with decoder inputs, if `model` is an encoder-decoder and `batch` has none.

    They are the shifted labels if those are token sequences. Otherwise, if `can_generate` is true, they are the model's
    own greedy generation.
    """
    if batch.forward is not None or not is_sequence_to_sequence(model):
        return batch
    arguments = dict(zip(batch.parameter_names, batch.args, strict=False)) | batch.kwargs
    if "decoder_input_ids" in arguments or "decoder_inputs_embeds" in arguments:
        return batch
    if batch.labels is not None and batch.labels.ndim == 2:
        decoder_inputs = {"decoder_input_ids": shift_labels(model, move_to_model_device(batch.labels, model))}
    elif can_generate and "input_ids" in arguments:
        decoder_inputs = _generate_decoder_inputs(model, arguments["input_ids"], arguments.get("attention_mask"))
    else:
        return batch
    return replace(batch, kwargs=batch.kwargs | decoder_inputs)
