"""Tests that `compare_runs` seeds a GPU that a run initializes. CPU generators receive the seeds in torch's queue."""

from contextlib import suppress

import pytest
import torch

import unalike
from unalike.seeding import use_seed_on_all_devices

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="The GPU may already be initialized.")


@pytest.fixture
def generator(monkeypatch):
    """Return the generator of a simulated GPU, which `torch.cuda.init` initializes from the seed queue."""
    generator = torch.Generator()

    def initialize_gpu():
        if not torch.cuda.is_initialized():
            for apply_seed, _ in filter(None, torch.cuda._lazy_seed_tracker.get_calls()):
                apply_seed()
            monkeypatch.setattr(torch.cuda, "_initialized", True)

    monkeypatch.setattr(torch.cuda, "_lazy_seed_tracker", type(torch.cuda._lazy_seed_tracker)())
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    monkeypatch.setattr(torch.cuda, "init", initialize_gpu)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda _: generator.get_state())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, _: generator.set_state(state))
    for module in (torch.cuda, torch.cuda.random):
        monkeypatch.setattr(module, "device_count", lambda: 1)
    torch.manual_seed(1234)
    return generator


def test_run_that_initializes_the_gpu_is_seeded(generator):
    def compute_seed_difference(seed):
        torch.cuda.init()
        return generator.initial_seed() - seed

    result = unalike.compare_runs(dict.fromkeys(("plain", "other"), compute_seed_difference), seeds=2)
    assert not any(scores.any() for scores in result.scores.values())
    assert generator.initial_seed() == 1234


def test_queued_seed_of_the_caller_is_restored(generator):
    with suppress(KeyError), use_seed_on_all_devices(5):
        raise KeyError
    torch.cuda.init()
    assert generator.initial_seed() == 1234
