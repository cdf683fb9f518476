"""Re-iterable batches over a seeded random sample of a dataset."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unalike.arrays import Array
from unalike.errors import InputError

#: The float32 logits for this many tokens occupy 200 MB at a vocabulary size of 50,000.
TOKENS_PER_BATCH = 1024


@dataclass
class BatchSource:
    """A re-iterable of lazily built batches. It yields `(inputs, labels)`, or only `inputs` if `labels` is None."""

    #: A function from row indices to the model's inputs.
    build_inputs: Callable[[Array], Any]
    #: The row indices of each batch.
    batch_indices: list[Array]
    #: The index into `classes` of every row of the dataset, sampled or not.
    labels: Array | None = None
    classes: list[str] = field(default_factory=list)
    processor: Any = None
    notes: list[str] = field(default_factory=list)
    #: What one sample is, as in "a sample is one row".
    sample_description: str = "one row"

    def __iter__(self) -> Iterator[Any]:
        for indices in self.batch_indices:
            yield (
                self.build_inputs(indices)
                if self.labels is None
                else (self.build_inputs(indices), self.labels[indices])
            )

    def __len__(self) -> int:
        return len(self.batch_indices)


def validate_sample_limit(max_samples: int | None) -> None:
    """Raise `InputError` if `max_samples`, the value of --samples, is below 2."""
    if max_samples is not None and max_samples < 2:
        raise InputError(f"--samples must be at least 2, got {max_samples}.")


def sample_indices(row_count: int, max_count: int, unit: str) -> tuple[Array, list[str]]:
    """Return at most `max_count` indices below `row_count`, and a note in terms of `unit` if any were omitted.

    The indices are always shuffled, because files are often sorted by label.
    """
    indices = np.random.default_rng(0).permutation(row_count)[:max_count]
    note = f"Sampled {max_count:,} of the {row_count:,} {unit} at random. --samples sets the sample size."
    return indices, [note] if row_count > max_count else []


def split_into_batches(indices: Array, batch_size: int) -> list[Array]:
    """Split `indices` into consecutive batches of `batch_size`. The last batch may be smaller."""
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]
