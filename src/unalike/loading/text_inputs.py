"""Build batches of tokenized text for a Transformers model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from unalike.arrays import Array
from unalike.batching.decoder_inputs import MAX_GENERATED_TOKEN_COUNT, is_sequence_to_sequence, shift_labels
from unalike.data.dataset import Table
from unalike.data.tables import get_column
from unalike.data.texts import Text, extract_texts, is_text_table, read_corpus, read_text_rows
from unalike.errors import InputError
from unalike.labels import IGNORE_INDEX
from unalike.loading.batch_sources import TOKENS_PER_BATCH, BatchSource, sample_indices
from unalike.loading.labels import read_table_labels
from unalike.loading.models import LoadedModel, load_processor
from unalike.loading.token_windows import create_window_batch_source

DEFAULT_TEXT_COUNT = 2000
# The maximum sequence length if neither the tokenizer nor the model config specifies one.
_DEFAULT_MAX_LENGTH = 512


def _get_max_length(tokenizer: Any, config: Any) -> int:
    """Return the maximum sequence length that both `tokenizer` and the model's `config` allow."""
    position_count = getattr(config, "max_position_embeddings", None) or 0
    # A tokenizer without a limit reports a sentinel above 10**9.
    limits = [limit for limit in (tokenizer.model_max_length, position_count) if 0 < limit < 10**9]
    return min(limits, default=_DEFAULT_MAX_LENGTH)


def _group_by_length(row_indices: Array, lengths: list[int]) -> list[Array]:
    """Group `row_indices` into batches of similar `lengths` to minimize padding, and shuffle the batches."""
    batches: list[list[int]] = [[]]
    for index in np.argsort(lengths, kind="stable"):
        if batches[-1] and (len(batches[-1]) + 1) * lengths[index] > TOKENS_PER_BATCH:
            batches.append([])
        batches[-1].append(row_indices[index])
    return [np.array(batches[index]) for index in np.random.default_rng(0).permutation(len(batches))]


def _configure_padding(model: Any, tokenizer: Any, token_ids: list[list[int]]) -> list[str]:
    """Set a padding token where `tokenizer` or a classifier's config lacks one, and return a note on a config change.

    A decoder's classifier pools the last token that is not padding, so no sequence in `token_ids` may end with it.
    """
    config_pad_id = getattr(model.config, "pad_token_id", None)
    if tokenizer.pad_token is None:
        last_ids = {ids[-1] for ids in token_ids if ids}
        special_ids = (config_pad_id, tokenizer.eos_token_id, *tokenizer.all_special_ids)
        valid_ids = [token_id for token_id in special_ids if token_id is not None and 0 <= token_id < len(tokenizer)]
        if not valid_ids:
            raise InputError("The tokenizer has no special token to pad with. Set its pad_token, and save it again.")
        pad_id = min(valid_ids, key=lambda token_id: token_id != config_pad_id and token_id in last_ids)
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_id)
    if config_pad_id is not None or "SequenceClassification" not in type(model).__name__:
        return []
    model.config.pad_token_id = tokenizer.pad_token_id
    return [f"The model's config has no pad_token_id, so it was set to the token {tokenizer.pad_token!r}."]


def _read_target_texts(table: Table, target: str) -> list[str]:
    column = extract_texts(get_column(table, target), table.source).str.strip()
    if (is_empty := column == "").any():
        raise InputError(f"Row {is_empty.idxmax()} of {table.source} has no target text in the column {column.name!r}.")
    return column.tolist()


def _create_input_builder(
    model: Any, tokenizer: Any, texts: list[Text], target_texts: list[str] | None, max_length: int
) -> Callable[[Array], Any]:
    # Left padding would shift the positions of a model with absolute position embeddings.
    options = {"padding": True, "padding_side": "right", "truncation": True, "max_length": max_length}

    def build_inputs(indices: Array) -> dict[str, Any]:
        inputs = dict(tokenizer([texts[index] for index in indices], return_tensors="pt", **options))
        if target_texts is not None:
            targets = tokenizer(text_target=[target_texts[index] for index in indices], return_tensors="pt", **options)
            labels = targets["input_ids"].masked_fill(targets["attention_mask"] == 0, IGNORE_INDEX)
            inputs["decoder_input_ids"] = shift_labels(model, labels)
            inputs["decoder_attention_mask"] = targets["attention_mask"]
        return inputs

    return build_inputs


def batch_texts(
    model: Any, tokenizer: Any, texts: list[Text], max_samples: int, target_texts: list[str] | None = None
) -> BatchSource:
    """Create unlabeled batches of at most `max_samples` of `texts`. A decoder receives their `target_texts`."""
    max_length = _get_max_length(tokenizer, model.config)
    indices, notes = sample_indices(len(texts), max_samples, "texts")
    token_ids = tokenizer([texts[index] for index in indices], verbose=False)["input_ids"]
    notes += _configure_padding(model, tokenizer, token_ids)
    if truncated_count := sum(len(ids) > max_length for ids in token_ids):
        notes.append(f"{truncated_count:,} of the texts were truncated to the model's limit of {max_length:,} tokens.")
    batch_indices = _group_by_length(indices, [min(len(ids), max_length) for ids in token_ids])
    build_inputs = _create_input_builder(model, tokenizer, texts, target_texts, max_length)
    return BatchSource(build_inputs, batch_indices, processor=tokenizer, notes=notes)


def create_text_batch_source(
    loaded_model: LoadedModel,
    data: str,
    column: str | Sequence[str] | None,
    target: str | None,
    max_samples: int | None,
    sheet: str | None = None,
) -> BatchSource:
    """Create batches of at most `max_samples` lines of the file `data`, or cells of its `column`, labeled by `target`.

    A causal language model receives a text file as fixed-length token windows instead of as lines. For a
    sequence-to-sequence model, `target` is the column of texts that the decoder receives.
    """
    model: Any = loaded_model.network
    tokenizer = load_processor(loaded_model, "AutoTokenizer")
    max_length = _get_max_length(tokenizer, model.config)
    is_causal = model.can_generate() and not model.config.is_encoder_decoder
    if is_causal and not (column or target or sheet or is_text_table(data)):
        return create_window_batch_source(read_corpus(data), tokenizer, max_length, max_samples)

    texts, table = read_text_rows(data, column, target=target, sheet=sheet, keep_whitespace=is_causal)
    notes = []
    if table is not None and target is not None and is_sequence_to_sequence(model):
        target_texts, labels, classes = _read_target_texts(table, target), None, list[str]()
        notes.append(f"The decoder receives the texts of the column {target!r}.")
    else:
        target_texts = None
        labels, classes = (None, []) if table is None else read_table_labels(table, target)
        if is_sequence_to_sequence(model):
            notes.append(
                f"The decoder receives the first {MAX_GENERATED_TOKEN_COUNT} tokens that the model generates for each "
                "text. --target names a column of target texts to use instead."
            )
    batches = batch_texts(model, tokenizer, texts, max_samples or DEFAULT_TEXT_COUNT, target_texts)
    notes = [*(table.notes if table else ()), *batches.notes, *notes]
    sample_description = "one non-empty line" if table is None else "one row with a text"
    return replace(batches, labels=labels, classes=classes, notes=notes, sample_description=sample_description)
