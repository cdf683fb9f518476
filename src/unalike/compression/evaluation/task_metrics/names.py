"""The names of an output's classes, columns or tokens, from the model and its tokenizer. Nothing is downloaded."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from unalike.compression.evaluation.outputs import OutputSpec
from unalike.errors import InputError


def _get_timm_class_names(model: Any, class_count: int) -> list[str]:
    config = getattr(model, "pretrained_cfg", None)
    if not isinstance(config, dict) or "timm" not in sys.modules:
        return []
    if label_names := config.get("label_names"):
        return [name for _, name in sorted(label_names.items())] if isinstance(label_names, dict) else list(label_names)
    from timm.data import ImageNetInfo, infer_imagenet_subset

    # If the class counts differ, the pretrained head was replaced, and its names no longer apply.
    subset = infer_imagenet_subset(config) if config.get("num_classes") == class_count else None
    return [] if subset is None else [text.split(",")[0] for text in ImageNetInfo(subset).label_descriptions()]


def _get_config_class_names(model: Any) -> list[str]:
    names_by_index = getattr(getattr(model, "config", None), "id2label", None) or {}
    return [name for _, name in sorted((int(index), name) for index, name in names_by_index.items())]


def make_names_unique(names: Sequence[str], indices: Sequence[int]) -> list[str]:
    """Return `names`, with the corresponding element of `indices` appended to each name that occurs more than once."""
    counts = Counter(names)
    return [f"{name} ({index})" if counts[name] > 1 else name for name, index in zip(names, indices, strict=True)]


@dataclass(frozen=True)
class NameResolver:
    """Looks up names in the user's `class_names` and `tokenizer`, and otherwise in `model` and its submodules."""

    model: nn.Module
    tokenizer: Any = None
    class_names: Sequence[str] = ()

    def validate(self, specs: Sequence[OutputSpec]) -> None:
        """Raise `InputError` if `tokenizer` cannot decode, or if `class_names` matches none of the outputs `specs`."""
        if self.tokenizer is not None and (not hasattr(self.tokenizer, "decode")):
            raise InputError(
                f"tokenizer must have a decode(token_ids) method, got {type(self.tokenizer).__name__}. "
                "Pass the loaded tokenizer."
            )
        # One logit represents two classes.
        class_counts = [max(spec.column_count, 2 if spec.has_classes else 1) for spec in specs]
        if self.class_names and len(self.class_names) not in class_counts:
            raise InputError(
                f"class_names has {len(self.class_names)} names, but the model's output has {class_counts[0]} classes "
                "or columns. Pass one name for each, in the order of the output."
            )

    def find_class_names(self, class_count: int) -> list[str]:
        """Return the name of each of `class_count` columns, or an empty list if no source has that many names."""
        if len(self.class_names) == class_count:
            return make_names_unique([str(name) for name in self.class_names], range(class_count))
        for module in (self.model, *self.model.children()):
            for names in (_get_config_class_names(module), _get_timm_class_names(module, class_count)):
                if len(names) == class_count:
                    return make_names_unique([str(name) for name in names], range(class_count))
        return []

    def decode_tokens(self, token_ids: Sequence[int]) -> str:
        """Return the text of `token_ids`, or the space-separated IDs if there is no tokenizer."""
        tokenizer = self.find_tokenizer()
        return " ".join(map(str, token_ids)) if tokenizer is None else str(tokenizer.decode(list(token_ids)))

    def find_tokenizer(self) -> Any:
        """Return the user's tokenizer or the model's `tokenizer` attribute, or None if neither can decode."""
        candidates = (self.tokenizer, getattr(self.model, "tokenizer", None))
        return next((candidate for candidate in candidates if hasattr(candidate, "decode")), None)
