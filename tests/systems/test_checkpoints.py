"""Test which checkpoints `fit` resumes from and which it rejects."""

import pytest
import torch
from torch import nn

from unalike import InputError, penalties, seeding
from unalike.nn import BagOfFeatures
from unalike.systems import Autoencoder, Classifier, EnergyRegressor, Jitter, Schedule, System, dense_autoencoder, fit
from unalike.training import checkpoints

X, Y = torch.rand(12, 4, generator=torch.Generator().manual_seed(0)), torch.arange(12) % 2


@pytest.fixture
def fit_with_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_SAVE_INTERVAL_SECONDS", -1)
    return lambda system, **options: fit(
        system, X, Y, schedule=Schedule(2, 6), checkpoint=tmp_path / "state.pt", **options
    )


class ClassWeightedSystem(System):
    def __init__(self, weight=1.0):
        super().__init__()
        self.encoder = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 2)), nn.BatchNorm1d(2))
        self.criterion, self.step_count = nn.CrossEntropyLoss(torch.tensor([1.0, weight])), 0

    def loss(self, x, y=None):
        self.step_count += 1
        return self.criterion(self.encoder(x), y)


def create_autoencoder_with_loss(loss):
    return type("CustomAutoencoder", (Autoencoder,), {"loss": loss, "__module__": __name__})(
        nn.Linear(4, 2), nn.Linear(2, 4)
    )


def create_frozen_trunk_classifier(value):
    trunk = nn.Linear(4, 4, bias=False).requires_grad_(False)
    trunk.weight.fill_(value)
    return Classifier(nn.Sequential(trunk, nn.Linear(4, 2)))


def create_augmented_classifier(shift):
    jitter = Jitter(shift)
    return Classifier(nn.Linear(4, 2), augment=lambda x: jitter(x.view(-1, 1, 2, 2)).flatten(1))


LOSS_FUNCTIONS = [lambda self, x, y: (self(x) - x).abs().mean(), lambda self, x, y: (self(x) - x).square().mean()]
SYSTEM_FACTORIES = {
    "noise": lambda i: dense_autoencoder(4, 2, [4], noise=5.0 * i),
    "__class__": lambda i: create_autoencoder_with_loss(LOSS_FUNCTIONS[i]),
    "criterion.weight": lambda i: ClassWeightedSystem(1.0 + i),
    "network.0.weight": create_frozen_trunk_classifier,
    "augment": create_augmented_classifier,
    "_centre": lambda i: EnergyRegressor(nn.Linear(4, 2), 2, (0, 1), candidates=4, rescale=bool(i)),
}


@pytest.mark.parametrize("name", SYSTEM_FACTORIES)
def test_checkpoint_resumes_only_an_identically_configured_system(fit_with_checkpoint, name):
    system, identical_system, different_system = (SYSTEM_FACTORIES[name](i) for i in (0, 0, 1))
    history = fit_with_checkpoint(system)
    assert fit_with_checkpoint(identical_system) == history
    assert fit_with_checkpoint(system) == history
    torch.testing.assert_close(identical_system.state_dict(), system.state_dict(), rtol=0, atol=0)
    with pytest.raises(InputError, match=f"differs in '{name} of system 0'"):
        fit_with_checkpoint(different_system)


@pytest.mark.parametrize(
    "build_layers",
    [
        lambda: [nn.Unflatten(1, (1, 2, 2)), BagOfFeatures(1, 3), nn.Linear(3, 2)],
        lambda: [nn.LazyLinear(3), nn.Linear(3, 2)],
    ],
)
def test_lazily_initialized_layers_resume_without_a_seed(fit_with_checkpoint, build_layers):
    history = fit_with_checkpoint(Classifier(nn.Sequential(*build_layers())))
    assert fit_with_checkpoint(Classifier(nn.Sequential(*build_layers()))) == history


def create_scaled_penalty(factor):
    return lambda features: factor * features.square().mean()


@pytest.mark.parametrize(
    ("saved_options", "changed_options"),
    [
        ({}, {"max_rows": 4}),
        ({}, {"bf16": True}),
        ({}, {"seed": 1}),
        ({"validate": lambda system: 1.0}, {"validate": lambda system: -1.0}),
        ({"penalty": create_scaled_penalty(1)}, {"penalty": create_scaled_penalty(2)}),
        ({"penalty": penalties.WLDLogDet(gamma=1)}, {"penalty": penalties.WLDLogDet(gamma=2)}),
    ],
)
def test_checkpoint_with_different_options_raises(fit_with_checkpoint, saved_options, changed_options):
    fit_with_checkpoint(dense_autoencoder(4, 2, [4]), **saved_options)
    with pytest.raises(InputError, match=f"differs in .*{next(iter(changed_options))}"):
        fit_with_checkpoint(dense_autoencoder(4, 2, [4]), **changed_options)


@pytest.mark.parametrize("content", [b"", b"my notes", b"PK\x03\x04 cut short"])
def test_non_checkpoint_file_raises_and_is_not_overwritten(fit_with_checkpoint, tmp_path, content):
    (tmp_path / "state.pt").write_bytes(content)
    with pytest.raises(InputError, match="Name another file"):
        fit_with_checkpoint(ClassWeightedSystem())
    assert (tmp_path / "state.pt").read_bytes() == content


def test_failed_fsync_preserves_the_previous_checkpoint(fit_with_checkpoint, tmp_path, monkeypatch):
    fit_with_checkpoint(ClassWeightedSystem())
    original_content = (tmp_path / "state.pt").read_bytes()

    def raise_disk_full(_):
        raise OSError("No space left")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises((OSError, InputError), match="No space left"):
        checkpoints.Checkpoint(tmp_path / "state.pt", dict).save({})
    assert (tmp_path / "state.pt").read_bytes() == original_content


class FakeCudaModule:
    def __init__(self, gpu_count):
        self.states = {f"cuda:{index}": torch.tensor(10 * gpu_count + index) for index in range(gpu_count)}

    def get_rng_state(self, name):
        return self.states[name]

    def set_rng_state(self, state, name):
        self.states[name] = state


@pytest.mark.parametrize(("gpu_count", "expected"), [(0, []), (1, [20]), (3, [20, 21, 32])])
def test_checkpoint_from_two_gpus_loads_with_any_gpu_count(tmp_path, monkeypatch, gpu_count, expected):
    cuda_module = FakeCudaModule(2)
    monkeypatch.setattr(seeding, "_get_initialized_gpus", lambda: dict.fromkeys(cuda_module.states, cuda_module))
    checkpoints.Checkpoint(tmp_path / "state.pt", dict).save({"epochs": 3})
    cuda_module = FakeCudaModule(gpu_count)
    assert checkpoints.Checkpoint(tmp_path / "state.pt", dict).load() == {"epochs": 3}
    assert list(map(int, cuda_module.states.values())) == expected
