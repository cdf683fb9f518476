from contextlib import suppress

import pytest
import torch

from unalike.seeding import set_seed, use_seed
from unalike.sklearn import DiverseClassifier
from unalike.systems import Schedule, dense_autoencoder, fit


def test_use_seed_restores_the_rng_state_after_an_exception(device):
    torch.manual_seed(5)
    expected_inside = torch.rand(3, device=device)
    torch.manual_seed(1234)
    expected_outside = torch.rand(3, device=device)
    torch.manual_seed(1234)
    with suppress(KeyError), use_seed(5):
        assert torch.rand(3, device=device).equal(expected_inside)
        raise KeyError
    assert torch.rand(3, device=device).equal(expected_outside)


@pytest.mark.skipif(torch.cuda.is_available(), reason="The GPU may already be initialized.")
def test_no_seed_is_queued_for_an_uninitialized_gpu(monkeypatch):
    queued_seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", queued_seeds.append)
    torch.manual_seed(1234)
    fit(dense_autoencoder(3, 2, [4]), torch.rand(8, 3), schedule=Schedule(1, 8))
    DiverseClassifier((4,), epochs=1).fit([[0], [1]], [0, 1])
    assert queued_seeds == [1234]


def test_mps_rng_is_seeded_and_restored(monkeypatch):
    generator = torch.Generator().manual_seed(1234)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "manual_seed", generator.manual_seed)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda _: generator.get_state())
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, _: generator.set_state(state))
    with use_seed(5):
        assert generator.initial_seed() == 5
        set_seed(6)
        assert generator.initial_seed() == 6
    assert generator.initial_seed() == 1234
