"""The LDM estimator of the paper, which trains two Jensen-Shannon critics adversarially against the encoder."""

import math
import warnings
from collections.abc import Sequence
from copy import deepcopy
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from unalike.errors import InputError
from unalike.functional import js_divergence, shuffled
from unalike.functional.validation import validate_features, validate_labels
from unalike.kernels.gaussian import encode_labels
from unalike.kernels.operators import disable_compilation
from unalike.kernels.precision import disable_autocast
from unalike.labels import IGNORE_INDEX
from unalike.migrations import migrate_state
from unalike.penalties.penalty import Penalty

# Both divergences are bounded by log 2 = 0.693. Near that bound, their difference is uninformative.
_SATURATION_THRESHOLD = 0.65


class _Critic(nn.Module):
    """An MLP that outputs the logit that a row is unshuffled. A final softplus bounds the divergence by 0.35."""

    def __init__(self, unit_count: int, hidden_widths: Sequence[int], class_count: int, ends_in_softplus: bool) -> None:
        super().__init__()
        self.ends_in_softplus = ends_in_softplus
        self.layers = nn.ModuleList(nn.Linear(*widths) for widths in pairwise([unit_count, *hidden_widths, 1]))
        # The embedding is equivalent to a one-hot label input to the first layer.
        self.label = nn.Embedding(class_count, hidden_widths[0]) if class_count else None

    def forward(self, h: Tensor, labels: Tensor) -> Tensor:
        x = self.layers[0](h) if self.label is None else self.layers[0](h) + self.label(labels)
        for layer in self.layers[1:]:
            x = layer(nn.functional.softplus(x))
        return nn.functional.softplus(x) if self.ends_in_softplus else x


class LDMCritics(Penalty):
    """The penalty D_JS = JS(h, shuffled h) - JS(h, h shuffled within each class), with one critic per term.

    In training mode, a call takes one Adam step per critic on the detached features h, and then returns D_JS with the
    critics frozen. In eval mode or with gradients disabled, it only evaluates D_JS. The critics are not registered as
    parameters, so the model's optimizer and DDP ignore them, but `state_dict` includes them.

    Args:
        classes: The number of classes. Labels must be in [0, `classes`), or -100 to exclude a row.
        hidden: The widths of the critics' hidden layers.
        learning_rate: The learning rate of the critics' Adam optimizer.
        memory: The minimum mean number of rows per class. A smaller batch is extended with rows of previous batches,
            because shuffling within a very small class preserves its correlations.
        seed: The seed of the critics' initial weights and of the shuffles. The global generator is not used.
        conditional_weight: The weight of the second term. With 0, the penalty is the total correlation.
        as_printed: Whether each critic ends in a softplus, as in the paper. Its logits are then always positive, so
            it cannot classify a row as shuffled.

    Attributes:
        terms: The latest values of the two terms, under the keys `js_marginal` and `js_conditional`.
    """

    needs_labels = True

    def __init__(
        self,
        classes: int = 1000,
        hidden: Sequence[int] = (512, 256),
        learning_rate: float = 1e-3,
        memory: int = 8,
        seed: int = 0,
        conditional_weight: float = 1.0,
        as_printed: bool = False,
    ) -> None:
        super().__init__(
            js_divergence,
            classes=classes,
            hidden=hidden,
            learning_rate=learning_rate,
            memory=memory,
            seed=seed,
            conditional_weight=conditional_weight,
            as_printed=as_printed,
        )
        self.terms: dict[str, Tensor] = {}
        self._step_count = 0
        self._has_warned = False
        self._replay_buffer: tuple[Tensor, Tensor] | None = None
        self._critics_and_optimizer: tuple[nn.ModuleList, torch.optim.Adam] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrate_state(LDMCritics, state))

    def _validate_setting(self, name: str, value: Any) -> None:
        super()._validate_setting(name, value)
        is_built = getattr(self, "_critics_and_optimizer", None) is not None
        if is_built and name in ("classes", "hidden", "seed", "as_printed") and value != self.settings[name]:
            raise InputError(
                f"{name} cannot change from {self.settings[name]!r} to {value!r} once the critics are built. "
                "Create a new LDMCritics."
            )

    def _prepare_critics(self, unit_count: int, reference: Tensor) -> tuple[nn.ModuleList, torch.optim.Adam]:
        """Return the critics and their optimizer on the device and dtype of `reference`, building them on first use."""
        hidden_widths, learning_rate = self.settings["hidden"], self.settings["learning_rate"]
        if self._critics_and_optimizer is None:
            with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False):
                torch.default_generator.manual_seed(self.settings["seed"])
                critics = nn.ModuleList(
                    _Critic(unit_count, hidden_widths, class_count, self.as_printed)
                    for class_count in (0, self.settings["classes"])
                )
            self._critics_and_optimizer = critics, torch.optim.Adam(critics.parameters(), learning_rate, fused=True)
        critics, optimizer = self._critics_and_optimizer
        weight = next(critics.parameters())
        if weight.shape[1] != unit_count:
            raise InputError(f"The critics were built for {weight.shape[1]} units, but h has {unit_count} units.")
        if (weight.device, weight.dtype) != (reference.device, reference.dtype):
            with torch.inference_mode(False):
                critics.to(reference)
                optimizer.load_state_dict(optimizer.state_dict())  # This casts the state to match the parameters.
        return self._critics_and_optimizer

    @disable_compilation
    def forward(self, h: Tensor, labels: Tensor) -> Tensor:  # type: ignore[override]
        """Update the critics if the module is training, and compute D_JS.

        Args:
            h: The (samples, units) features.
            labels: The class index of each sample.

        Returns:
            D_JS as a scalar tensor.
        """
        h = validate_features(h)
        labels = validate_labels(labels, h)
        h, labels = h[labels != IGNORE_INDEX], labels[labels != IGNORE_INDEX]
        if not len(h):
            return h.sum()
        encode_labels(labels)  # This raises an error if a label is not an integer.
        if labels.min() < 0 or labels.max() >= self.settings["classes"]:
            raise InputError(
                f"labels must be from 0 to {self.settings['classes'] - 1}, got values from {labels.min()} to "
                f"{labels.max()}. Set classes= to the number of classes."
            )
        critics, optimizer = self._prepare_critics(h.shape[1], h)
        # An overflow under a loss scaler must not corrupt the critics' weights permanently.
        should_update = self.training and torch.is_grad_enabled() and bool(h.isfinite().all())
        batch_size = len(h)
        h, labels = self._extend_from_replay_buffer(h, labels.long()) if should_update else (h, labels.long())
        generator = torch.Generator(h.device).manual_seed(self.settings["seed"] + self._step_count)
        class_indices, class_sizes = encode_labels(labels)
        non_singleton_mask = class_sizes[class_indices] > 1
        critic_inputs = [(critics[0], h, shuffled(h, None, generator), labels)]
        if non_singleton_mask.any():
            real_rows, real_labels = h[non_singleton_mask], labels[non_singleton_mask]
            shuffled_rows = shuffled(h[non_singleton_mask], real_labels, generator)
            critic_inputs.append((critics[1], real_rows, shuffled_rows, real_labels))
        with disable_autocast(h):
            if should_update:
                # Each critic maximizes its own term. Maximizing the difference would drive the second term to -inf.
                divergences = [
                    js_divergence(critic(real_rows.detach(), y), critic(shuffled_rows.detach(), y))
                    for critic, real_rows, shuffled_rows, y in critic_inputs
                ]
                torch.stack(divergences).sum().neg().backward()
                optimizer.param_groups[0]["lr"] = self.settings["learning_rate"]
                optimizer.step()
                optimizer.zero_grad()
                self._step_count += 1
            terms = [_compute_frozen_divergence(*arguments) for arguments in critic_inputs] + [h.new_zeros(())]
        self.terms = {"js_marginal": terms[0].detach(), "js_conditional": terms[1].detach()}
        self._warn_if_saturated()
        value = terms[0] - self.conditional_weight * terms[1]
        # Replayed rows have no gradient, so the gradient of the current batch is scaled up to compensate.
        return value + (len(h) / batch_size - 1) * (value - value.detach())

    def _extend_from_replay_buffer(self, h: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Append rows of previous batches to `h` and `labels`, up to a mean of `memory` rows per class."""
        batch_size = len(h)
        if self._replay_buffer is not None:
            previous_h, previous_labels = self._replay_buffer
            h, labels = torch.cat([h, previous_h.to(h)]), torch.cat([labels, previous_labels.to(labels)])
        row_count = max(batch_size, self.settings["memory"] * len(labels.unique()))
        h, labels = h[:row_count], labels[:row_count]
        self._replay_buffer = h.detach(), labels
        return h, labels

    def _warn_if_saturated(self) -> None:
        if not self._has_warned and min(self.terms.values()) > _SATURATION_THRESHOLD:
            self._has_warned = True
            warnings.warn(
                f"Both LDM critics are near their upper bound of {math.log(2):.3f}, so their difference is "
                'uninformative. This is common beyond a few dozen units. Train with penalty="ldm", and measure with '
                "ldm_probe.",
                stacklevel=3,
            )

    def get_extra_state(self) -> dict[str, Any]:
        if self._critics_and_optimizer is None:
            return {}
        critics, optimizer = self._critics_and_optimizer
        state = {"critics": critics.state_dict(), "optimizer": optimizer.state_dict()}
        return state | {"steps": self._step_count, "recent": self._replay_buffer}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._critics_and_optimizer = None
        self._step_count, self._replay_buffer = state.get("steps", 0), state.get("recent")
        if state:
            weight = state["critics"]["0.layers.0.weight"]
            critics, optimizer = self._prepare_critics(weight.shape[1], weight)
            critics.load_state_dict(state["critics"])
            optimizer.load_state_dict(deepcopy(state["optimizer"]))


def _compute_frozen_divergence(critic: nn.Module, real_rows: Tensor, shuffled_rows: Tensor, labels: Tensor) -> Tensor:
    """Return the divergence under a frozen `critic`, differentiable with respect to both sets of rows.

    Without the gradient through `shuffled_rows`, the penalty would only rescale the features.
    """
    # The weights are cloned because the next call updates them in place, possibly before this call's backward pass.
    weights = {name: weight.detach().clone() for name, weight in critic.named_parameters()}
    logits = (torch.func.functional_call(critic, weights, (rows, labels)) for rows in (real_rows, shuffled_rows))
    return js_divergence(*logits)
