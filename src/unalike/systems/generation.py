"""Define a generative energy-based model with contrastive divergence, Langevin sampling and a replay buffer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor, nn

from unalike.errors import InputError
from unalike.seeding import use_seed
from unalike.systems.system import System, use_eval_mode
from unalike.systems.validation import validate_feature_count, validate_span, validate_within_span

# The probability that a training chain starts from uniform noise instead of the replay buffer.
_REINITIALIZATION_PROBABILITY = 0.05


@dataclass(frozen=True)
class Langevin:
    """A Langevin sampler whose steps add Gaussian noise and then descend the energy. The defaults suit images.

    Args:
        steps: The number of steps per training batch.
        step_size: The factor of the energy's gradient in each step.
        noise: The standard deviation of the noise. With sqrt(2 `step_size`) and no clipping, the chain samples exp(-E).
        clip: The maximum absolute value of a gradient entry, or None for no clipping.
        span: The interval to which samples are clamped, or None for no clamping.
        compiled: Whether to run each step through `torch.compile`, which is faster after some seconds of compilation.
    """

    steps: int = 60
    step_size: float = 10.0
    noise: float = 0.005
    clip: float | None = 0.03
    span: tuple[float, float] | None = (-1.0, 1.0)
    compiled: bool = False

    def chain(self, energy: Callable[[Tensor], Tensor], x: Tensor, steps: int | None = None) -> Iterator[Tensor]:
        """Run one Markov chain per row of `x`.

        Args:
            energy: Maps a batch to one energy per row.
            x: The initial samples.
            steps: The number of steps. The default is `self.steps`.

        Yields:
            The samples after each step.
        """
        run_step = _compile_step() if self.compiled else Langevin._run_step
        for _ in range(self.steps if steps is None else steps):
            with torch.no_grad():
                x = run_step(self, energy, x, torch.randn_like(x))
            yield x

    def _run_step(self, energy: Callable[[Tensor], Tensor], x: Tensor, noise: Tensor) -> Tensor:
        x = torch.add(x, noise, alpha=self.noise)
        if torch.compiler.is_compiling():
            gradient = torch.func.grad(lambda samples: energy(samples).sum())(x)
        else:
            with torch.enable_grad():
                samples = x.detach().requires_grad_()
                (gradient,) = torch.autograd.grad(energy(samples).sum(), samples)
        x = x.sub(gradient if self.clip is None else gradient.clamp(-self.clip, self.clip), alpha=self.step_size)
        return x if self.span is None else x.clamp_(*self.span)


@cache
def _compile_step() -> Callable[..., Tensor]:
    return torch.compile(Langevin._run_step, dynamic=False)


# The low-temperature, clipped steps that suit images miss the modes of low-dimensional data.
_VECTOR_SAMPLER = Langevin(20, step_size=1e-3, noise=2e-3**0.5, clip=None)


class EnergyGenerator(System):
    """The energy E(x) = head(encoder(x)), trained to be low on the data and high on the model's own samples.

    Args:
        encoder: Maps rows that are rescaled to [-1, 1] to a tensor of shape (rows, `features`).
        features: The width of the encoder's output.
        shape: The shape of one row.
        span: The minimum and maximum possible value of the data.
        sampler: The sampler. The default is `Langevin()` for images, and 20 small steps that sample exp(-E) for
            vectors.
        buffer: The capacity of the replay buffer, which holds earlier samples for chains to start from.
        energy_weight: The loss weight of the squared energies, which keeps the energies near zero. The default is
            0.1 for images and 0.001 for vectors.
    """

    #: The replay buffer, which is overwritten cyclically.
    replay: Tensor
    #: The total number of samples that have been written to `replay`.
    filled: Tensor

    def __init__(
        self,
        encoder: nn.Module,
        features: int,
        shape: Sequence[int],
        *,
        span: tuple[float, float] = (0.0, 1.0),
        sampler: Langevin | None = None,
        buffer: int = 8192,
        energy_weight: float | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(features, 1)
        default_sampler, default_weight = (_VECTOR_SAMPLER, 1e-3) if len(shape) == 1 else (Langevin(), 0.1)
        self.span, self.sampler = validate_span(span), sampler or default_sampler
        self.energy_weight = default_weight if energy_weight is None else energy_weight
        self.register_buffer("replay", torch.zeros(buffer, *shape))
        self.register_buffer("filled", torch.tensor(0))

    def _compute_energy(self, normalized_inputs: Tensor) -> Tensor:
        return self.head(self.encoder(normalized_inputs))[:, 0].to(normalized_inputs.dtype)

    def _normalize_inputs(self, x: Tensor) -> Tensor:
        return (x - self.span[0]) * (2 / (self.span[1] - self.span[0])) - 1

    def _sample_uniform_noise(self, sample_count: int) -> Tensor:
        return self.replay.new_empty(sample_count, *self.replay.shape[1:]).uniform_(-1, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Return the energy of each row of `x`. A lower energy means a higher likelihood."""
        return self._compute_energy(self._normalize_inputs(x))

    def check(self, x: Tensor, y: Tensor | None) -> None:
        if x.shape[1:] != self.replay.shape[1:]:
            raise InputError(f"x must have rows of shape {tuple(self.replay.shape[1:])}, got {tuple(x.shape[1:])}.")
        validate_feature_count(self.encoder(x), self.head.in_features)

    def _sample_negatives(self, sample_count: int) -> Tensor:
        """Return `sample_count` samples of the model and, in training mode, add them to the replay buffer."""
        samples, written_count, capacity = self._sample_uniform_noise(sample_count), int(self.filled), len(self.replay)
        device = samples.device
        if written_count and capacity:
            is_replayed = torch.rand(sample_count, device=device) >= _REINITIALIZATION_PROBABILITY
            replay_indices = torch.randint(min(written_count, capacity), (sample_count,), device=device)
            samples[is_replayed] = self.replay[replay_indices[is_replayed]]
        # Eval mode deactivates any attachment, whose penalty gradient would distort the Langevin steps.
        with use_eval_mode(self):
            for samples in self.sampler.chain(self._compute_energy, samples):  # noqa: B007, B020
                pass
        if self.training and capacity:
            write_count = min(sample_count, capacity)
            write_indices = torch.arange(written_count, written_count + write_count, device=device) % capacity
            self.replay[write_indices] = samples[:capacity]
            self.filled += write_count
        return samples

    def loss(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        validate_within_span(x, self.span, "x")
        sample_energies = self._compute_energy(self._sample_negatives(len(x)))
        # The data is encoded last, because `capture` keeps the features of the latest forward pass.
        noisy_inputs = torch.add(self._normalize_inputs(x), torch.randn_like(x), alpha=self.sampler.noise)
        data_energies = self._compute_energy(noisy_inputs)
        contrastive_loss = (data_energies - sample_energies).mean()
        return contrastive_loss + self.energy_weight * (data_energies.square() + sample_energies.square()).mean()

    def sample(self, count: int, steps: int | Sequence[int] = 256, seed: int = 0) -> Tensor:
        """Generate rows with Langevin chains that start from uniform noise.

        Args:
            count: The number of rows.
            steps: The number of Langevin steps, or several step counts at which to record the chains.
            seed: The seed of the noise.

        Returns:
            The rows on the CPU, in the range of `span`. If `steps` is a sequence, they have a leading axis with one
            entry per step count.
        """
        step_counts = [steps] if isinstance(steps, int) else list(steps)
        if count < 1 or not step_counts or min(step_counts) < 1:
            raise InputError(f"count and steps must be at least 1, got count={count} and steps={steps}.")
        with use_seed(seed), use_eval_mode(self):
            chain = self.sampler.chain(self._compute_energy, self._sample_uniform_noise(count), max(step_counts))
            samples_by_step = {step: samples.cpu() for step, samples in enumerate(chain, 1) if step in step_counts}
        low, high = self.span
        samples = (torch.stack([samples_by_step[step] for step in step_counts]) + 1) * ((high - low) / 2) + low
        return samples[0] if isinstance(steps, int) else samples


def image_generator(
    shape: Sequence[int],
    filters: Sequence[int] = (16, 32, 64, 64),
    *,
    span: tuple[float, float] = (0.0, 1.0),
    sampler: Langevin | None = None,
    buffer: int = 8192,
    energy_weight: float | None = None,
) -> EnergyGenerator:
    """Build an `EnergyGenerator` whose encoder is the CNN of Table 3.16 of the thesis.

    Args:
        shape: The shape of one image, (channels, height, width).
        filters: The filter count of each convolution. All have stride 2.
        span: The minimum and maximum possible pixel value.
        sampler: The sampler. The default is `Langevin()`.
        buffer: The capacity of the replay buffer.
        energy_weight: The loss weight of the squared energies. The default is 0.1.

    Returns:
        The untrained generator.
    """
    if len(shape) != 3:
        raise InputError(f"shape must be (channels, height, width), got {tuple(shape)}.")
    layers: list[nn.Module] = [nn.Conv2d(shape[0], filters[0], 5, 2, 4), nn.SiLU()]
    for in_channels, out_channels in pairwise(filters):
        layers += [nn.Conv2d(in_channels, out_channels, 3, 2, 1), nn.SiLU()]
    encoder = nn.Sequential(*layers, nn.Flatten()).to(memory_format=torch.channels_last)
    flattened_width = encoder(torch.zeros(1, *shape)).shape[1]
    encoder.extend([nn.Linear(flattened_width, 64), nn.SiLU()])
    return EnergyGenerator(encoder, 64, shape, span=span, sampler=sampler, buffer=buffer, energy_weight=energy_weight)
