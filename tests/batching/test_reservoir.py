"""Reservoir sampling of samples and of batches."""

import torch

from unalike.batching.batch import Batch
from unalike.batching.reservoir import ReservoirSampler


def sample_values(sampler, batch_size):
    """Stream the values 0 to 999 through `sampler`, at 4 bytes per sample, and return those that it keeps."""
    for values in torch.arange(1000.0)[:, None].split(batch_size):
        sampler.add_batch(Batch((values,)))
    return torch.cat([batch.args[0] for batch in sampler.get_batches()]).flatten().tolist()


def test_sample_is_independent_of_the_batch_size():
    expected = sample_values(ReservoirSampler(100, 2**20), 1000)
    assert len(expected) == 100
    assert expected == sorted(expected)
    assert sample_values(ReservoirSampler(100, 2**20), 37) == expected


def test_max_bytes_limits_the_sample():
    sampler = ReservoirSampler(10_000, 800)
    assert len(sample_values(sampler, 10)) == 200
    assert sampler.read_sample_count == 1000


def test_eight_unsplittable_batches_are_kept_above_the_limits():
    sampler = ReservoirSampler(100, 2**20)
    for values in torch.randn(20, 50, 1):
        sampler.add_batch(Batch((values,), forward=lambda model, batch: model(batch)))
    assert [batch.size for batch in sampler.get_batches()] == [50] * 8
