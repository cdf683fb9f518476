"""Sample fixed-length windows of tokens from a corpus, for a causal language model."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from unalike.errors import InputError
from unalike.loading.batch_sources import TOKENS_PER_BATCH, BatchSource, sample_indices, split_into_batches

DEFAULT_WINDOW_COUNT = 128
WINDOW_TOKEN_COUNT = 256
# To bound tokenization time, a long file is sampled as one passage of this many characters per requested window.
_PASSAGE_CHARACTER_COUNT = 20_000


def _get_prefix_ids(tokenizer: Any) -> list[int]:
    """Return the special tokens, such as BOS, that `tokenizer` adds before every text."""
    token_ids = tokenizer("a")["input_ids"]
    text_ids = tokenizer("a", add_special_tokens=False)["input_ids"]
    return token_ids[: token_ids.index(text_ids[0])] if text_ids else []


def _sample_spans(corpus: str, max_passage_count: int) -> list[str]:
    """Return a uniform sample of the passages of `corpus`, with adjacent passages joined."""
    passage_count = -(-len(corpus) // _PASSAGE_CHARACTER_COUNT)
    indices = np.sort(sample_indices(passage_count, max_passage_count, "passages")[0])
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    return [corpus[run[0] * _PASSAGE_CHARACTER_COUNT : (run[-1] + 1) * _PASSAGE_CHARACTER_COUNT] for run in runs]


def _split_into_windows(token_ids: list[int], window_length: int) -> Tensor:
    full_length = len(token_ids) // window_length * window_length
    return torch.tensor(token_ids[:full_length], dtype=torch.long).view(-1, window_length)


def create_window_batch_source(corpus: str, tokenizer: Any, max_length: int, max_samples: int | None) -> BatchSource:
    """Sample at most `max_samples` unpadded windows of `corpus`. Each starts with the tokenizer's BOS token, if any."""
    if not corpus.strip():
        raise InputError("There is no text in the data file.")
    max_samples = max_samples or DEFAULT_WINDOW_COUNT
    window_length, prefix_ids = min(WINDOW_TOKEN_COUNT, max_length), _get_prefix_ids(tokenizer)
    spans = _sample_spans(corpus, max_samples)
    ids_by_span = tokenizer(spans, add_special_tokens=False, verbose=False)["input_ids"]
    windows = torch.cat([_split_into_windows(ids, window_length - len(prefix_ids)) for ids in ids_by_span])
    sample_description = f"a window of {window_length} tokens"
    if len(windows) < 2:
        raise InputError(
            f"The text has {sum(map(len, ids_by_span)):,} tokens, and a sample is {sample_description}. Pass a longer "
            "text, or a table with one text per row."
        )
    windows = torch.cat([windows.new_tensor(prefix_ids).expand(len(windows), -1), windows], dim=1)
    window_indices, _ = sample_indices(len(windows), max_samples, "windows")
    note = f"The text was split into windows of {window_length} tokens."
    if len(window_indices) < len(windows):
        note += f" Sampled {len(window_indices):,} of them at random. --samples sets the sample size."
    return BatchSource(
        lambda indices: {"input_ids": windows[indices]},
        split_into_batches(window_indices, max(1, TOKENS_PER_BATCH // window_length)),
        processor=tokenizer,
        notes=[note],
        sample_description=sample_description,
    )
