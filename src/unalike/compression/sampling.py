"""A uniform sample of all of the user's data, whatever its order, batching and size."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, SequentialSampler, Subset

from unalike.batching.batch import Batch, ForwardFunction
from unalike.batching.decoder_inputs import add_decoder_inputs
from unalike.batching.iteration import LabelFunction, iter_batches
from unalike.batching.outputs import extract_named_outputs
from unalike.batching.reservoir import ReservoirSampler
from unalike.compression.config import ResourceLimits

_BATCH_SIZE = 64
_PROBE_SAMPLE_COUNT = 4
# The outputs of a batch and of its parts may differ by this fraction of their magnitude, or by their rounding error.
_PROBE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class DataStream:
    """The user's batches, and what is known about their number.

    Attributes:
        batches: The batches, which are iterated once.
        known_batch_count: The number of batches that are read regardless of the limits on a stream.
        population_size: The size of the dataset if `batches` is already a uniform sample of it, and otherwise None.
    """

    batches: Iterable[Batch]
    known_batch_count: float = 0
    population_size: int | None = None

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.batches)


class DataSample(NamedTuple):
    """The calibration samples.

    Attributes:
        batches: The samples, in the order of the data.
        max_batch_size: The size of the largest batch of the data.
        notes: A sentence on how the samples were drawn, unless they are all of the data.
    """

    batches: list[Batch]
    max_batch_size: int
    notes: tuple[str, ...]


def _get_length(data: Any) -> int:
    try:
        return len(data)
    except TypeError:
        return 0


def _is_indexable_dataset(data: Any) -> bool:
    is_dataset = isinstance(data, Dataset) or hasattr(data, "column_names")
    return is_dataset and not isinstance(data, IterableDataset | Mapping)


def _is_plain_loader(data: Any) -> bool:
    """Return whether `data` is a `DataLoader` that batches every row of an indexable dataset once."""
    return (
        type(data) is DataLoader
        and data.batch_size is not None
        and type(data.sampler) in (SequentialSampler, RandomSampler)
    )


def _select_rows(data: Any, row_indices: list[int]) -> Any:
    """Return the rows of a dataset or of a plain loader at `row_indices`, in the same form."""
    if not isinstance(data, DataLoader):
        return Subset(data, row_indices)
    return DataLoader(
        data.dataset,
        data.batch_size,
        sampler=row_indices,
        num_workers=data.num_workers,
        collate_fn=data.collate_fn,
        worker_init_fn=data.worker_init_fn,
        multiprocessing_context=data.multiprocessing_context,
        generator=torch.Generator(),  # Without its own generator, a loader advances the global one.
    )


def open_data_stream(
    data: Any,
    teacher: nn.Module,
    forward: ForwardFunction | None,
    labels: LabelFunction | None,
    limits: ResourceLimits,
    seed: int,
) -> DataStream:
    """Return the batches of `data`. A large indexable dataset is sampled by index, so only that sample is loaded."""
    dataset = data.dataset if _is_plain_loader(data) else data
    population_size = None
    if _is_indexable_dataset(dataset) and _get_length(dataset) > limits.max_sample_count:
        population_size = len(dataset)
        row_indices = np.random.default_rng(seed).choice(population_size, limits.max_sample_count, replace=False)
        data = _select_rows(data, sorted(row_indices.tolist()))
    # The length of a tuple or a mapping is its column count. Another iterable may repeat endlessly despite its length.
    known_batch_count = inf if isinstance(data, tuple | list | Mapping) else _get_length(data)
    batches = iter_batches(data, teacher, _BATCH_SIZE, forward, labels, can_generate=False)
    return DataStream(batches, known_batch_count, population_size)


def _are_close(expected: Tensor, actual: Tensor) -> bool:
    tolerance = max(_PROBE_TOLERANCE, 8 * torch.finfo(expected.dtype).eps) * expected.abs().max()
    return expected.shape == actual.shape and bool((expected - actual).abs().max() <= tolerance)


@torch.no_grad()
def _is_forward_per_sample(teacher: nn.Module, batch: Batch) -> bool:
    """Return whether the user's `forward` gives the same outputs for a few samples together and in two parts."""
    if not batch.is_splittable():
        return False
    sample_indices = list(range(min(batch.size, _PROBE_SAMPLE_COUNT)))
    try:
        joint_outputs, *part_outputs = (
            extract_named_outputs(batch.slice_samples(indices).run_model(teacher))
            for indices in (sample_indices * 2, sample_indices[:1], sample_indices[1:] + sample_indices)
        )
        return all(
            _are_close(tensor, torch.cat([outputs[name] for outputs in part_outputs]))
            for name, tensor in joint_outputs.items()
        )
    except Exception:  # The user's function may raise any exception on a partial batch.
        return False


def sample_data(
    teacher: nn.Module, batches: Iterable[Batch], limits: ResourceLimits, rng: np.random.Generator
) -> DataSample:
    """Read all of `batches`, and return a uniform sample within `limits`. Only a stream without a length may stop."""
    stream = batches if isinstance(batches, DataStream) else DataStream(batches, _get_length(batches))
    sampler = ReservoirSampler(limits.max_sample_count, limits.max_data_bytes, rng)
    read_bytes, is_truncated, is_forward_per_sample = 0, False, False
    for batch_index, batch in enumerate(stream):
        if batch_index >= stream.known_batch_count:
            is_truncated = (
                sampler.read_sample_count >= limits.max_stream_sample_count
                or batch_index >= limits.max_stream_batch_count
                or read_bytes >= limits.max_stream_bytes
            )
            if is_truncated:
                break
            read_bytes += batch.nbytes
        if batch_index == 0 and batch.forward is not None:
            is_forward_per_sample = _is_forward_per_sample(teacher, batch)
        sampler.add_batch(replace(batch, is_forward_per_sample=True) if is_forward_per_sample else batch)
    sampled_batches = [add_decoder_inputs(teacher, batch) for batch in sampler.get_batches()]
    sample_count = sum(batch.size for batch in sampled_batches)
    total_count = stream.population_size or sampler.read_sample_count
    notes = []
    if is_truncated:
        notes.append(
            f"The data has no length, and reading stopped after its first {total_count:,} samples, of which "
            f"{sample_count:,} were used. If the stream is ordered, shuffle it or pass a Dataset."
        )
    elif sample_count < total_count:
        notes.append(f"A random {sample_count:,} of all {total_count:,} samples were used.")
    return DataSample(sampled_batches, sampler.max_batch_size, tuple(notes))
