"""Reject a Transformers checkpoint whose weights do not match its architecture, or that has no tokenizer."""

import re
from collections.abc import Collection
from typing import Any

from unalike.errors import InputError, format_names
from unalike.serialization.source_files import find_checkpoint_directory

# No prediction depends on these tensors, which serve training or an encoder-decoder's unused pooler. Transformers has
# already removed those that it declares ignorable.
_INERT_TENSOR_PATTERN = re.compile(r"(^|\.)(num_batches_tracked|masked_spec_embed)$|^encoder\.pooler\.")
# Published encoders keep their pretraining heads and their pooler, and old decoders keep constant attention masks.
_IGNORABLE_UNUSED_PATTERN = re.compile(
    r"^(cls\.(predictions|seq_relationship)|lm_head\.(dense|layer_norm|decoder|bias)|lm_predictions|mask_predictions"
    r"|vocab_(transform|layer_norm|projector)|discriminator_predictions|predictions|sop_classifier"
    r"|quantizer|project_q|project_hid)(\.|$)|(^|\.)pooler\.|\.(attn|attention)\.(masked_)?bias$"
)
# A tokenizer class can be built from any of these, besides the files that it declares.
_VOCABULARY_FILE_PATTERNS = ("tokenizer*.model", "tokenizer.json", "tekken.json", "tiktoken.model")


def validate_loaded_weights(
    name: str, network: Any, missing_names: Collection[str], unused_names: Collection[str]
) -> None:
    """Raise `InputError` if the checkpoint `name` lacks weights of `network`, or has weights that it does not use."""
    class_name = type(network).__name__
    remedy = 'Set "architectures" in its config.json to the class that was trained, or save the trained model again.'
    if missing_names := sorted(key for key in missing_names if not _INERT_TENSOR_PATTERN.search(key)):
        raise InputError(
            f"{name} is missing weights of {class_name}, which would be randomly initialized: "
            f"{format_names(missing_names)}. {remedy}"
        )
    patterns = (_INERT_TENSOR_PATTERN, _IGNORABLE_UNUSED_PATTERN)
    if unused_names := sorted(key for key in unused_names if not any(pattern.search(key) for pattern in patterns)):
        raise InputError(
            f"{name} has weights that are unused by {class_name}, and would be lost: {format_names(unused_names)}. "
            f"{remedy}"
        )


def validate_tokenizer_files(name: str, tokenizer: Any) -> None:
    """Raise `InputError` if `name` has no vocabulary file. Transformers then builds `tokenizer` without any words."""
    directory = find_checkpoint_directory(name)
    file_names = [value for value in tokenizer.vocab_files_names.values() if not value.endswith("config.json")]
    if directory is None or not file_names:  # Byte-level tokenizers have no vocabulary file.
        return
    if not any(any(directory.glob(pattern)) for pattern in (*file_names, *_VOCABULARY_FILE_PATTERNS)):
        raise InputError(
            f"{name} has no tokenizer files ({format_names(file_names)}), so every word would be an unknown token. "
            "Save the model's tokenizer there with tokenizer.save_pretrained."
        )
