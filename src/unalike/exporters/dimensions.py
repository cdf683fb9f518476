"""Find the input dimensions whose size a model allows to vary, by running the model at other sizes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from os.path import commonprefix

from unalike.serialization.signatures import InputSignature

#: The index of an input in the signature, and the index of one of its axes.
InputAxis = tuple[int, int]
#: The shape of each input.
Shapes = tuple[tuple[int, ...], ...]

# torch.export treats the sizes 0 and 1 as constants, and its size ranges start at 2.
_TRACING_SAMPLE_COUNT = 3
_PER_TOKEN_NAME_SUFFIXES = ("mask", "token_type_ids", "position_ids")
# The search over subsets is exponential, so a larger set of axes is only varied in ones, in pairs and as a whole.
_MAX_EXHAUSTIVE_AXIS_COUNT = 6


@dataclass(frozen=True)
class Dimension:
    """A set of input axes that have one size, which the model allows to vary.

    Attributes:
        axes: The axes whose sizes change together.
        size: The size at which the model is traced.
        is_batch: Whether the axes are sample axes.
    """

    axes: tuple[InputAxis, ...]
    size: int
    is_batch: bool


def get_shapes[Size](signature: InputSignature, sizes: Mapping[Dimension, Size]) -> tuple[tuple[int | Size, ...], ...]:
    """Return the shapes in `signature`, with the axes of each dimension in `sizes` set to its size."""
    sizes_by_axis = {axis: size for dimension, size in sizes.items() for axis in dimension.axes}
    return tuple(
        tuple(sizes_by_axis.get((input_index, axis), size) for axis, size in enumerate(entry["shape"]))
        for input_index, entry in enumerate(signature)
    )


def _find_sequence_input(signature: InputSignature, input_index: int) -> int:
    """Return the index of the input whose tokens the input at `input_index` annotates, or else `input_index`."""
    entry = signature[input_index]
    if len(entry["shape"]) != 2 or not entry["name"].endswith(_PER_TOKEN_NAME_SUFFIXES):
        return input_index
    prefix_lengths = {
        index: len(commonprefix([entry["name"], other["name"]]))  # noqa: RUF071
        for index, other in enumerate(signature)
        if not other["name"].endswith(_PER_TOKEN_NAME_SUFFIXES)
        and (other["shape"][:2], other["vary"][:1]) == (entry["shape"], entry["vary"][:1])
        and other["name"].startswith("decoder_") == entry["name"].startswith("decoder_")
    }
    return max(prefix_lengths, key=prefix_lengths.__getitem__, default=input_index)


def _group_axes(signature: InputSignature) -> dict[tuple[bool, int], list[tuple[InputAxis, ...]]]:
    """Return the groups of axes that may vary, keyed by whether they are sample axes and by their stored size.

    A mask is grouped with its sequence, because models slice or broadcast a mask of another shape without an error.
    """
    axes_by_leader: dict[InputAxis, list[InputAxis]] = defaultdict(list)
    for input_index, entry in enumerate(signature):
        for axis in range(len(entry["shape"])):
            axes_by_leader[_find_sequence_input(signature, input_index), axis].append((input_index, axis))
    groups = defaultdict(list)
    for (input_index, axis), axes in axes_by_leader.items():
        entry = signature[input_index]
        if entry["shape"][axis] > 1 or axis in (entry["vary"] or [0]):
            groups[axis in entry["vary"][:1], entry["shape"][axis]].append(tuple(axes))
    return dict(sorted(groups.items(), reverse=True))


def _list_subsets(groups: Sequence[tuple[InputAxis, ...]]) -> Iterable[tuple[InputAxis, ...]]:
    """Yield the axes of each subset of `groups`, the smallest subsets first."""
    group_count = len(groups)
    for subset_size in range(1, group_count + 1) if group_count <= _MAX_EXHAUSTIVE_AXIS_COUNT else (1, 2, group_count):
        for subset in combinations(groups, subset_size):
            yield tuple(axis for group in subset for axis in group)


def find_dynamic_dimensions(signature: InputSignature, accepts_shapes: Callable[[Shapes], bool]) -> list[Dimension]:
    """Return the smallest sets of equally sized axes that the model accepts at half or at twice their size.

    Args:
        signature: The description of the inputs.
        accepts_shapes: A function that returns whether the model runs on inputs of the given shapes.
    """
    dimensions: list[Dimension] = []
    for (is_batch, stored_size), groups in _group_axes(signature).items():
        if is_batch:
            # One common size is valid even for a model that would broadcast one input's single sample over the others.
            batch = Dimension(tuple(axis for group in groups for axis in group), _TRACING_SAMPLE_COUNT, is_batch=True)
            if not accepts_shapes(get_shapes(signature, {batch: batch.size})):
                continue
            base_sizes, size = {batch: batch.size}, batch.size
        else:
            base_sizes, size = {dimension: dimension.size for dimension in dimensions}, max(2, stored_size)
        for axes in _list_subsets(groups):
            if any(set(axes) & set(dimension.axes) for dimension in dimensions):
                continue
            candidate = Dimension(axes, size, is_batch)
            trial_sizes = [size // 2, 2 * size] if size >= 4 else [2 * size]
            if any(accepts_shapes(get_shapes(signature, base_sizes | {candidate: trial})) for trial in trial_sizes):
                dimensions.append(candidate)
    return dimensions
