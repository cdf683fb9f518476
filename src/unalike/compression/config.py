"""The settings of each compression stage, and the resource limits that all stages respect."""

from dataclasses import dataclass
from numbers import Integral, Real

from unalike.errors import InputError

DEFAULT_MAX_CHANGE = 0.02

_MIB = 2**20


@dataclass(frozen=True)
class ResourceLimits:
    """Bounds on the data and the memory that compression uses.

    Attributes:
        max_sample_count: The maximum number of calibration samples. Larger data is subsampled at random.
        max_data_bytes: The maximum size of the calibration samples.
        max_stream_sample_count: The number of samples after which a stream without a length is no longer read.
        max_stream_batch_count: The same limit in batches.
        max_stream_bytes: The same limit in bytes.
        batch_activation_bytes: The maximum size of the tensors that one forward pass allocates, which determines the
            batch size. A backward pass retains about half of them.
        teacher_cache_bytes: The maximum size of one cache of teacher outputs.
        max_layer_columns: The maximum number of input columns of a layer that is ranked or reconstructed. A layer's
            covariance and its inverse need about 22 bytes per pair of columns, or 6 GB at the default limit.
        covariance_bytes: The maximum size of the covariances that one ranking pass accumulates, in addition to half
            of the model's size.
        reconstruction_bytes: The maximum size of the activations of the suspended forward passes.
        distillation_bytes: The memory that default distillation may use in addition to twice the teacher's size.
        cross_fitting_flops: The maximum estimated FLOPs of cross-fitting. The default is a few seconds on one core.
    """

    max_sample_count: int = 8192
    max_data_bytes: int = 400 * _MIB
    max_stream_sample_count: int = 2_000_000
    max_stream_batch_count: int = 200_000
    max_stream_bytes: int = 20 * 1024 * _MIB
    batch_activation_bytes: int = 800 * _MIB
    teacher_cache_bytes: int = 200 * _MIB
    max_layer_columns: int = 16_384
    covariance_bytes: int = 1000 * _MIB
    reconstruction_bytes: int = 1100 * _MIB
    distillation_bytes: int = 1024 * _MIB
    cross_fitting_flops: float = 2e11


DEFAULT_LIMITS = ResourceLimits()


@dataclass(frozen=True)
class PruningConfig:
    """The settings of the pruning stage.

    Attributes:
        flops: The maximum fraction of the teacher's FLOPs to keep, or None to search for a size within `max_change`.
        max_change: The limit on the loss, or None for `DEFAULT_MAX_CHANGE`.
        has_user_score: Whether the loss is the decrease in the user's score, whose scale is arbitrary.
        multiple: The number of which pruned widths are multiples.
        uniform: Whether to allow only widths that a Transformers config can express.
        max_trial_count: The maximum number of sizes that the search reconstructs and evaluates.
        refit_selected_plan: Whether the validation split may join the fit after it has selected the size.
    """

    flops: float | None = None
    max_change: float | None = None
    has_user_score: bool = False
    multiple: int = 8
    uniform: bool = False
    max_trial_count: int = 6
    refit_selected_plan: bool = True

    @property
    def max_loss(self) -> float | None:
        """The limit that the search applies, or None if the target is `flops`."""
        return (self.max_change or DEFAULT_MAX_CHANGE) if self.flops is None else None

    def validate(self) -> None:
        """Raise `InputError` if a setting is out of range or two settings conflict."""
        flops, max_change = self.flops, self.max_change
        if flops is not None and max_change is not None:
            raise InputError(f"Pass flops or max_change, not both: got flops={flops!r} and max_change={max_change!r}.")
        if flops is not None and not (isinstance(flops, Real) and 0 < flops < 1):
            raise InputError(f"flops is the fraction of the FLOPs to keep, so it must be in (0, 1), got {flops!r}.")
        if max_change is not None and not (isinstance(max_change, Real) and max_change > 0):
            raise InputError(f"max_change must be greater than 0, got {max_change!r}.")
        if max_change is not None and max_change >= 1 and not self.has_user_score:
            raise InputError(f"max_change is a fraction below 1 (2% is 0.02), got {max_change!r}.")
        if not isinstance(self.multiple, Integral) or self.multiple < 1:
            raise InputError(f"multiple must be a positive integer, got {self.multiple!r}.")


@dataclass(frozen=True)
class DistillationConfig:
    """The settings of the distillation stage.

    Attributes:
        epochs: The number of epochs, True to choose it from the data and the resource limits, or False to skip
            the stage.
        max_default_epochs: The maximum epoch count that `epochs=True` chooses. Longer training overfits.
        max_teacher_passes: The compute budget of `epochs=True`, in forward passes of the teacher over the data.
        min_row_count: The minimum number of output rows (samples, tokens or pixels) with which `epochs=True` trains.
            On fewer rows, gradient steps only overfit the data that reconstruction has already fitted.
        relative_learning_rate: The peak learning rate, as a multiple of the median layer's root mean square weight.
        temperature: The softmax temperature. A softmax over few classes is often nearly one-hot, and is more
            informative when softened.
        max_softened_class_count: The maximum number of classes to which `temperature` applies.
    """

    epochs: bool | int = True
    max_default_epochs: int = 2
    max_teacher_passes: int = 6
    min_row_count: int = 1000
    relative_learning_rate: float = 1.5e-3
    temperature: float = 4.0
    max_softened_class_count: int = 100

    def validate(self) -> None:
        """Raise `InputError` if `epochs`, which users pass as `distill`, is invalid."""
        if not isinstance(self.epochs, Integral) or self.epochs < 0:
            raise InputError(f"distill must be True, False or a non-negative epoch count, got {self.epochs!r}.")
