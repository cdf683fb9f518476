"""Collect activation statistics for a model's layers in one pass over the data."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from unalike.batching.batch import Batch
from unalike.batching.feature_grids import FeatureGrid, build_feature_grid
from unalike.batching.observation import ActivationObserver, ActivationRecord, observe_activations
from unalike.batching.streaming_statistics import StreamingStatistics
from unalike.errors import InputError, format_names
from unalike.functional.validation import validate_fraction
from unalike.inspection.layers import LayersByName, LayerStatistics, compute_layer_statistics
from unalike.inspection.selection import OUTPUT_NAME, LayerRole, create_layer_selector, format_layer_name
from unalike.tracing.axis_roles import TensorRecord
from unalike.tracing.hook_points import HookPoint, LayerSelection

MAX_UNIT_COUNT = 16_384
#: The memory limit for the streaming statistics of all layers together.
MEMORY_BUDGET_BYTES = 2 * 2**30
_MIN_RESERVOIR_ROW_COUNT = 64


@dataclass(frozen=True)
class ProfileSettings:
    """The arguments of `inspect` that control row sampling and the metrics."""

    positions: int
    max_rows: int
    tau: float
    duplicate_above: float
    unit_dim: int | None

    def __post_init__(self) -> None:
        validate_fraction("tau", self.tau)
        validate_fraction("duplicate_above", self.duplicate_above)
        if min(self.positions, self.max_rows) < 1:
            raise InputError(
                f"positions and max_rows must be at least 1, got positions={self.positions}, max_rows={self.max_rows}."
            )


@dataclass
class ActivationProfile:
    """The statistics of each selected layer.

    Attributes:
        layers: The statistics by layer name, in execution order.
        notes: Warnings for the user.
        skip_reasons: For each selected layer that was not measured, the reason.
        sample_count: The number of samples in the data.
        class_names: The class names, if the labels were strings.
    """

    layers: LayersByName
    notes: list[str]
    skip_reasons: dict[str, str]
    sample_count: int
    class_names: list[str]


class _ActivationProfiler:
    """An accumulator that routes each observed activation to the streaming statistics of its layer."""

    def __init__(self, model: nn.Module, layers: LayerSelection | None, settings: ProfileSettings) -> None:
        self.settings, self.has_explicit_layers = settings, layers is not None
        self.selector = create_layer_selector(model, layers)
        self.streams: dict[str, StreamingStatistics] = {}
        self.roles: dict[str, LayerRole] = {}
        self.observed_hook_points: set[HookPoint] = set()
        self.oversized_unit_counts: dict[str, int] = {}
        self.variable_width_names: dict[str, None] = {}
        self.padded_names: dict[str, None] = {}
        self.halving_count = 0
        # The remaining attributes describe the current forward pass.
        self.batch: Batch
        self.observer: ActivationObserver
        self.tensor_records: dict[str, TensorRecord] = {}

    def process_batch(self, observer: ActivationObserver, batch: Batch) -> None:
        """Run the model on `batch`, then assign the roles that depend on the model's outputs."""
        self.observer, self.batch, self.tensor_records = observer, batch, {}
        output_records = observer.run_batch(batch)
        self.selector.finish_forward_pass()
        tracer = observer.axis_tracer
        # A head is a weighted operation whose output the model returns and no other weighted operation consumes.
        head_calls = {
            call
            for record in output_records
            if tracer.consumed_producers.isdisjoint(record.producers)
            for call in record.producers
        }
        for name, record in self.tensor_records.items():
            if record.producers and record.producers <= head_calls:
                self.roles[name] = "scores"
            elif record.producers and any(record.producers == tracer.input_producers[call] for call in head_calls):
                self.roles[name] = "features"
            elif output_records and record.identity is output_records[0].identity:
                self.roles[name] = "output"

    def record_activation(self, activation: ActivationRecord) -> None:
        """Add `activation` to its layer's statistics, if the selector selects it."""
        role = self.selector.select_activation(activation, self.observer.axis_tracer)
        if role is None:
            return
        name = format_layer_name(activation)
        self.observed_hook_points.add(activation.hook_point)
        self.roles.setdefault(name, role)
        self.tensor_records[name] = activation.tensor_record
        layout = activation.tensor_record.layout
        self._add_grid(name, build_feature_grid(activation.features, layout, self.batch, self.settings.unit_dim))
        if self.has_explicit_layers and (skip_reasons := self._get_skip_reasons()):
            raise InputError(f"Cannot measure layer {name!r}: {skip_reasons[name]}.")

    def _add_grid(self, name: str, grid: FeatureGrid) -> None:
        unit_count = grid.features.shape[-1]
        if unit_count > MAX_UNIT_COUNT:
            self.oversized_unit_counts[name] = unit_count
            return
        if name not in self.streams:
            self._open_stream(name, unit_count)
        if self.streams[name].unit_count != unit_count:
            self.variable_width_names[name] = None
            return
        self.streams[name].add_batch(grid)
        if grid.has_unmasked_padding:
            self.padded_names[name] = None

    def _open_stream(self, name: str, unit_count: int) -> None:
        """Create the statistics of layer `name`, and halve every reservoir until all fit in the memory budget."""
        self.streams[name] = StreamingStatistics(
            unit_count, self.settings.positions, self.settings.max_rows, self.selector.max_exact_unit_count
        )
        for _ in range(self.halving_count):
            self.streams[name].halve_reservoir()
        while sum(stream.max_bytes for stream in self.streams.values()) > MEMORY_BUDGET_BYTES:
            self.halving_count += 1
            if self.settings.max_rows >> self.halving_count < _MIN_RESERVOIR_ROW_COUNT:
                raise InputError(
                    f"The statistics of the first {len(self.streams):,} layers exceed the memory budget of "
                    f"{MEMORY_BUDGET_BYTES / 2**30:g} GB. Select fewer layers with layers=."
                )
            for stream in self.streams.values():
                stream.halve_reservoir()

    def _get_skip_reasons(self) -> dict[str, str]:
        reasons = dict.fromkeys(
            self.variable_width_names, "its width varies between batches, so specify the unit axis with unit_dim"
        )
        for name, unit_count in self.oversized_unit_counts.items():
            reasons[name] = f"its {unit_count:,} units exceed the limit of {MAX_UNIT_COUNT:,}"
        return reasons

    def build_profile(self, notes: list[str], sample_count: int) -> ActivationProfile:
        """Compute every layer's final statistics, and append warnings about padding and memory to `notes`."""
        self.selector.validate_coverage(self.observed_hook_points)
        skip_reasons = self._get_skip_reasons()
        statistics_by_name: dict[str, LayerStatistics] = {}
        for name in list(self.streams):
            stream = self.streams.pop(name)  # Popping frees each stream's memory once its metrics are computed.
            stream.flush_pending_rows()
            if name not in skip_reasons and stream.row_count:
                statistics_by_name[name] = compute_layer_statistics(
                    stream, self.roles[name], self.settings.tau, self.settings.duplicate_above
                )
        if not statistics_by_name:
            details = "".join(f" {name!r}: {reason}." for name, reason in skip_reasons.items())
            raise InputError(f"No layer was measured.{details or ' No layer returned a floating-point batch.'}")
        if OUTPUT_NAME in self.oversized_unit_counts:  # Vocabulary logits are never pruned, so they need no warning.
            del skip_reasons[OUTPUT_NAME]
        if self.padded_names:
            notes.append(
                f"Padding is included in {format_names(self.padded_names)}: "
                "the mask does not match the shape of the activations."
            )
        if self.halving_count:
            max_rows = self.settings.max_rows >> self.halving_count
            notes.append(
                f"To fit the memory budget of {MEMORY_BUDGET_BYTES / 2**30:g} GB, max_rows was lowered to {max_rows:,}."
            )
        layers = LayersByName(statistics_by_name, self.selector.aliases)
        return ActivationProfile(layers, notes, skip_reasons, sample_count, list(self.batch.class_names))


def profile_activations(
    model: nn.Module, batches: Iterable[Batch], layers: LayerSelection | None, settings: ProfileSettings
) -> ActivationProfile:
    """Run `model` once over `batches`, and return the statistics of `layers`, or of the default layers if None."""
    profiler = _ActivationProfiler(model, layers, settings)
    notes: dict[str, None] = {}
    sample_count = 0
    with observe_activations(model, profiler.selector.hook_points, profiler.record_activation) as observer:
        for batch in batches:
            profiler.process_batch(observer, batch)
            notes |= dict.fromkeys(batch.notes)
            sample_count += batch.size
    if sample_count < 2:
        raise InputError(f"inspect requires at least 2 samples, but data has {sample_count}.")
    return profiler.build_profile(list(notes), sample_count)
