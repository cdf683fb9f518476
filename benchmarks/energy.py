"""Time the energy-based models' steps against plain PyTorch loops and torchebm."""

from dataclasses import replace
from functools import partial

import torch
from measure import compare_speed, print_speedup, time_calls
from torch import nn
from torchebm.core import BaseModel
from torchebm.samplers import LangevinDynamics

from unalike.models.networks import build_dense_layers
from unalike.systems import EnergyRegressor, Langevin, image_generator

LANGEVIN_SETTINGS = Langevin(20, step_size=1e-3, noise=2e-3**0.5, clip=None)


def compute_reference_nce_loss(system, x, y):
    """Return the NCE loss by passing every candidate through all layers of the scorer."""
    scorer, proposal_deviations = system.scorer, torch.tensor([0.1, 0.8])
    offsets = torch.cat([torch.zeros(1), torch.randn(1024) * proposal_deviations[torch.randint(2, (1024,))]])
    proposal_log_density = torch.distributions.Normal(0, proposal_deviations).log_prob(offsets[:, None]).logsumexp(1)
    target_embeddings = scorer.embed((y[:, None] + offsets)[..., None]).relu()
    h = scorer.join(torch.cat([system.encoder(x)[:, None].expand(-1, 1025, -1), target_embeddings], 2)).relu()
    for layer in scorer.layers:
        h = layer(h).relu()
    return -(scorer.read(h)[..., 0] - proposal_log_density).log_softmax(1)[:, 0].mean()


def benchmark_nce(width):
    system = EnergyRegressor(
        nn.Sequential(*build_dense_layers([1, width, width])), width, (-3, 3), width=width, sigma=0.1
    )
    optimizer, x, y = torch.optim.Adam(system.parameters(), fused=True), torch.randn(32, 1), torch.randn(32)

    def run_step(loss):
        optimizer.zero_grad()
        loss(x, y).backward()
        optimizer.step()

    name = f"NCE step, 32 rows x 1,024 candidates, width {width}"
    compare_speed(
        name,
        "Plain PyTorch",
        partial(run_step, system.loss),
        partial(run_step, partial(compute_reference_nce_loss, system)),
    )


class TorchEBMAdapter(BaseModel):
    def __init__(self, energy):
        super().__init__()
        self.energy = energy

    def forward(self, x):
        return self.energy(x)[:, 0]


def run_reference_chain(energy, x):
    for _ in range(LANGEVIN_SETTINGS.steps):
        x = (x + LANGEVIN_SETTINGS.noise * torch.randn_like(x)).requires_grad_()
        (gradient,) = torch.autograd.grad(energy(x).sum(), x)
        x = (x.detach() - LANGEVIN_SETTINGS.step_size * gradient).clamp(-1, 1)
    return x


def benchmark_langevin(name, energy, x):
    sampler = LangevinDynamics(TorchEBMAdapter(energy), step_size=LANGEVIN_SETTINGS.step_size, clamp=(-1, 1))
    quartiles = time_calls(
        partial(run_reference_chain, energy, x),
        partial(sampler.sample, x, n_steps=LANGEVIN_SETTINGS.steps),
        *(
            lambda settings=settings: list(settings.chain(energy, x))
            for settings in (LANGEVIN_SETTINGS, replace(LANGEVIN_SETTINGS, compiled=True))
        ),
    )
    peer_name, peer_quartiles = min(
        zip(("Plain PyTorch", "torchebm"), quartiles[:2], strict=True), key=lambda timing: timing[1][1]
    )
    for suffix, variant_quartiles in zip(("", ", `compiled=True`"), quartiles[2:], strict=True):
        print_speedup(f"20 Langevin steps, {name}{suffix}", peer_name, variant_quartiles, peer_quartiles)


def benchmark_energy_models():
    for width in (10, 128):
        benchmark_nce(width)
    mlp = nn.Sequential(nn.Linear(8, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 1))
    benchmark_langevin("MLP on 64 x 8", mlp, torch.rand(64, 8))
    cnn = image_generator((1, 28, 28))
    benchmark_langevin("CNN on 128 digits", nn.Sequential(cnn.encoder, cnn.head), torch.rand(128, 1, 28, 28))
