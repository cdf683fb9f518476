"""Addition of a penalty gradient p, scaled relative to the task gradient g, at the features h of one layer."""

import math
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from itertools import count
from numbers import Real
from typing import Any

import torch
from torch import Tensor, distributed
from torch.linalg import vector_norm

from unalike.errors import InputError
from unalike.functional.validation import validate_positive
from unalike.kernels.precision import move_to_device, promote_to_float32
from unalike.labels import IGNORE_INDEX
from unalike.penalties import WLDBlocks, WLDDirect, WLDLogDet
from unalike.regularization.feature_history import FeatureHistory
from unalike.regularization.feature_rows import broadcast_labels
from unalike.regularization.inactivity import NotPushedWarning
from unalike.regularization.penalty_gradient import compute_penalty_gradient
from unalike.regularization.row_sampling import RowSample

# The statistics of fewer rows are mostly noise, and regularizing on them reduces accuracy.
MIN_ROW_COUNT = 4
DEFAULT_MAX_ROWS = 1024

_registry_ids = count()
#: A compiled graph can hold an integer but not an object, so it looks its regularizer up by `registry_id`.
REGULARIZER_REGISTRY: weakref.WeakValueDictionary[int, "GradientRegularizer"] = weakref.WeakValueDictionary()


def validate_strength(strength: float) -> float:
    """Return `strength`, or raise InputError unless it is a finite, non-negative number."""
    if not isinstance(strength, Real):
        raise InputError(f"strength must be a number, got {strength!r}.")
    return validate_positive("strength", strength, allow_zero=True)


def describe_penalty(penalty: Callable[..., Tensor]) -> str:
    """Return the name of a penalty function, or the class name and settings of a penalty module."""
    return str(getattr(penalty, "__name__", penalty))


def _is_gradient_always_finite(penalty: Callable[..., Tensor]) -> bool:
    """Return whether `penalty` has a finite gradient on all finite features, so that no host-side check is needed."""
    return type(penalty) in (WLDBlocks, WLDDirect) or (type(penalty) is WLDLogDet and penalty.settings["eps"] > 0)


class GradientRegularizer:
    """A callable that maps the task gradient g at one layer to g + strength * (|g| / |p|) * p."""

    #: A trainer callback sets this for the duration of training, in order to log feature metrics.
    feature_history: FeatureHistory | None = None

    def __init__(self, penalty: Callable[..., Tensor], strength: float, max_rows: int, sync: bool) -> None:
        if not isinstance(max_rows, int) or max_rows < MIN_ROW_COUNT:
            raise InputError(f"max_rows must be an integer of at least {MIN_ROW_COUNT}, got {max_rows!r}.")
        self.penalty, self.strength = penalty, validate_strength(strength)
        self.max_rows, self.sync = max_rows, sync
        self.needs_labels = bool(getattr(penalty, "needs_labels", False))
        self.is_paused = False
        self.step_count = 0
        self.skip_reason: str | None = None
        self.last_stats: dict[str, Tensor | float] = {}
        self._add_to_registry()

    def _add_to_registry(self) -> None:
        registry_id = next(_registry_ids)
        REGULARIZER_REGISTRY[registry_id] = self
        # As a tensor, the id is a graph input and not a constant, so models of one class share their compiled code.
        self.registry_id = torch.tensor(registry_id, device="cpu")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"feature_history": None}  # A saved model must not contain training data.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._add_to_registry()

    def state_dict(self) -> dict[str, Any]:
        penalty_state = self.penalty.state_dict() if isinstance(self.penalty, torch.nn.Module) else None
        return {"pushes": self.step_count, "penalty": penalty_state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        penalty_state = state["penalty"] or {}
        if bool(penalty_state) != bool(self.state_dict()["penalty"]):
            raise InputError(f"The state was saved with a different penalty than {describe_penalty(self.penalty)}.")
        self.step_count = state["pushes"]
        if isinstance(self.penalty, torch.nn.Module):
            self.penalty.load_state_dict(penalty_state)

    def __call__(self, g: Tensor, h: Tensor, labels: Tensor | None, mask: Tensor | None) -> Tensor:
        """Return the regularized gradient as a new tensor.

        The last axis of `g` and `h` is the unit axis, and `mask` has the shape of their other axes.
        """
        if self.is_paused or not self.strength:
            return g.clone()
        row_norms = vector_norm(promote_to_float32(g), dim=-1)
        row_mask = row_norms != 0
        if mask is not None:
            row_mask &= mask.to(row_mask.device)
        if not self.needs_labels:
            labels = None
        elif labels is None:
            raise InputError(
                "This penalty needs labels. Call the model with labels=, or call feed(labels=...) before each forward "
                "pass. If the Transformers Trainer removes the labels from the inputs, add UnalikeCallback to it."
            )
        else:
            labels = broadcast_labels(move_to_device(labels, row_mask.device), tuple(row_mask.shape))
            row_mask &= labels != IGNORE_INDEX
        sync = self.sync and distributed.is_available() and distributed.is_initialized()
        if (
            not (g.is_cpu or sync)
            and _is_gradient_always_finite(self.penalty)
            and MIN_ROW_COUNT <= row_mask.numel() <= self.max_rows
        ):
            return self.regularize_with_mask(g, h, row_mask)
        sample = RowSample(row_mask, self.max_rows, partial(self._get_sampling_seed, h, row_mask, sync), sync)
        if sample.global_row_count < MIN_ROW_COUNT:
            self.skip_reason = f"its batches have fewer than {MIN_ROW_COUNT} rows with a non-zero gradient"
            return g.clone()
        task_gradient = promote_to_float32(sample.select_rows(g))
        features = sample.gather_rows(promote_to_float32(sample.select_rows(h)))
        label_arguments = () if labels is None else (sample.gather_rows(sample.select_rows(labels)),)
        value, p, norm, divisor = compute_penalty_gradient(
            self.penalty, features, sample.global_row_count, *label_arguments
        )
        if not math.isfinite(divisor):
            self._warn_non_finite(task_gradient, features)
            p, norm, divisor = p.zero_(), 0.0, 1.0
        self._record_step(value, sample.global_row_count, norm / divisor, features)
        local_p = sample.get_local_rows(p)
        factor = self.strength * float(sample.compute_global_norm(sample.select_rows(row_norms))) / float(divisor)
        return sample.replace_rows(g, torch.add(task_gradient, local_p, alpha=factor, out=local_p).to(g.dtype))

    def regularize_with_mask(self, g: Tensor, h: Tensor, row_mask: Tensor) -> Tensor:
        """Return the regularized gradient, masking the excluded rows instead of indexing the selected ones.

        Indexing by `row_mask` would synchronize with the device, and is invalid during CUDA graph capture.
        """
        row_mask = row_mask.flatten()
        row_count = row_mask.sum()
        task_gradient, features = (
            promote_to_float32(tensor.flatten(0, -2)).masked_fill(~row_mask[:, None], 0) for tensor in (g, h)
        )
        value, p, _, divisor = compute_penalty_gradient(
            self.penalty, features, row_count.clamp_min(1).to(task_gradient.dtype), mask=row_mask
        )
        is_valid_step = (row_count >= MIN_ROW_COUNT) & (divisor < math.inf)
        p.div_(divisor).masked_fill_(~is_valid_step, 0)
        self._record_step(value, row_count, vector_norm(p), features, row_mask)
        task_norm = vector_norm(task_gradient)
        return promote_to_float32(g).addcmul(p.view(g.shape), task_norm, value=self.strength).to(g.dtype)

    def _get_sampling_seed(self, h: Tensor, row_mask: Tensor, sync: bool) -> int:
        """Return the seed for this step's row subsampling. It must be equal on all ranks."""
        return self.step_count

    def _warn_non_finite(self, task_gradient: Tensor, features: Tensor) -> None:
        # A non-finite task gradient propagates unchanged, and the loss scaler handles it.
        if task_gradient.isfinite().all():
            cause = "" if features.isfinite().all() else ", because the layer's features are not finite"
            message = (
                f"The gradient of the penalty {describe_penalty(self.penalty)} is not finite{cause}. "
                "The affected steps use only the task gradient."
            )
            warnings.warn(message, NotPushedWarning, stacklevel=1)

    def _record_step(
        self, value: Tensor, row_count: int | Tensor, relative_norm: Any, h: Tensor, row_mask: Tensor | None = None
    ) -> None:
        if self.feature_history is not None:
            self.feature_history.add_batch(h, row_mask)
        self.step_count += 1
        self.last_stats = {"penalty": value, "rows": row_count, "relative_push": relative_norm * self.strength}
        self.last_stats |= getattr(self.penalty, "terms", {})
