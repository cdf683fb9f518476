"""Seed torch's random number generators without changing the caller's RNG state.

`torch.manual_seed` also queues its seed for an uninitialized GPU, which irreversibly replaces the caller's seed. Only
initialized devices are therefore seeded by `use_seed`. Initialize one with `validate_device` or by moving a model to
it. Around the user's code, which may initialize a GPU itself, use `use_seed_on_all_devices`.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

_LAZILY_INITIALIZED_DEVICE_TYPES = ("cuda", "xpu")


def _get_initialized_gpus() -> dict[str, Any]:
    """Return the backend module, such as `torch.cuda`, of each initialized GPU, keyed by device name."""
    backends: dict[str, Any] = {"mps": torch.mps} if torch.backends.mps.is_available() else {}
    for device_type in _LAZILY_INITIALIZED_DEVICE_TYPES:
        backend = getattr(torch, device_type)
        if backend.is_initialized():
            backends |= {f"{device_type}:{index}": backend for index in range(backend.device_count())}
    return backends


def get_rng_states() -> dict[str, Tensor]:
    """Return the RNG state of the CPU and of each initialized GPU, keyed by device name."""
    return {"cpu": torch.get_rng_state()} | {
        device: backend.get_rng_state(device) for device, backend in _get_initialized_gpus().items()
    }


def set_rng_states(states: Mapping[str, Tensor]) -> None:
    """Restore the `states` that `get_rng_states` returned, skipping devices that this process has not initialized."""
    torch.set_rng_state(states["cpu"])
    for device, backend in _get_initialized_gpus().items():
        if device in states:
            backend.set_rng_state(states[device], device)


def set_seed(seed: int) -> None:
    """Seed the CPU and each initialized GPU. Call it inside a `use_seed` block, which restores the caller's state."""
    torch.default_generator.manual_seed(int(seed))
    for backend in set(_get_initialized_gpus().values()):
        if backend is torch.mps:
            backend.manual_seed(int(seed))
        else:
            backend.manual_seed_all(int(seed))


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed torch within the block, and restore the previous RNG states on exit."""
    previous_states = get_rng_states()
    try:
        set_seed(seed)
        yield
    finally:
        set_rng_states(previous_states)


@contextmanager
def _queue_seed(backend: Any, seed: int) -> Iterator[None]:
    """Queue `seed` for the uninitialized `backend` within the block, and restore the caller's queued seeds on exit."""
    seed_queue = backend._lazy_seed_tracker  # torch has no public function that reads or clears this queue.
    previous_attributes = dict(vars(seed_queue))
    backend.manual_seed_all(int(seed))
    try:
        yield
    finally:
        vars(seed_queue).update(previous_attributes)
        if backend.is_initialized():
            # These calls produce the state that initialization would have produced without the block.
            backend.seed_all()
            for apply_seed, _ in filter(None, seed_queue.get_calls()):
                apply_seed()


@contextmanager
def use_seed_on_all_devices(seed: int) -> Iterator[None]:
    """Seed torch as `use_seed` does, including a GPU that is first initialized within the block."""
    with use_seed(seed), ExitStack() as queued_seeds:
        for device_type in _LAZILY_INITIALIZED_DEVICE_TYPES:
            if not (backend := getattr(torch, device_type)).is_initialized():
                queued_seeds.enter_context(_queue_seed(backend, seed))
        yield
