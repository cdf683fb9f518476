"""A one-dimensional fast Gauss transform, which sums the RBF kernel over one sample's unit pairs in linear time.

Units are binned along sqrt(gamma) * h. Each bin stores the power sums (moments) of its units' offsets from the bin
center. A table of Taylor coefficients translates them into a local polynomial for the kernel sum in each nearby bin.
"""

import math

import numpy as np
from numpy.polynomial.hermite import hermval
from numpy.typing import NDArray

from unalike.kernels.jit import compile_kernel
from unalike.kernels.simd import load_vector, make_zero_vector, reduce_sum, store_vector

# Eight terms at this bin width have an error of about 2e-9 per pair, and fill one float64 vector.
_BIN_WIDTH = 0.25
_TERM_COUNT = 8
# Beyond this distance in bins, the kernel is below 2e-10.
_MAX_BIN_DISTANCE = 19
# A sample that spans more bins per unit falls back to the pairwise kernel.
_MAX_BINS_PER_UNIT = 64
# A sample with a lower kernel sum per unit falls back too: subtracting the diagonal terms would cause cancellation.
_MIN_SUM_PER_UNIT = 0.25


def _build_translation_table() -> NDArray[np.float64]:
    """Return the table whose entry [k, q, p] is the coefficient of u^p v^q in the kernel between two bins.

    That kernel is exp(-(_BIN_WIDTH * (k - _MAX_BIN_DISTANCE + u - v))^2).
    """
    distances = _BIN_WIDTH * np.arange(-_MAX_BIN_DISTANCE, _MAX_BIN_DISTANCE + 1)
    table = np.empty((len(distances), _TERM_COUNT, _TERM_COUNT))
    for q, p in np.ndindex(_TERM_COUNT, _TERM_COUNT):
        hermite = hermval(distances, [0] * (p + q) + [1]) * np.exp(-(distances**2))
        table[:, q, p] = (-1) ** p * _BIN_WIDTH ** (p + q) * hermite / (math.factorial(p) * math.factorial(q))
    return table


_TRANSLATION_TABLE = _build_translation_table()
# Row b marks the exponents 0 to 7 that have bit b set, so that a product of three vectors yields all eight powers.
_SET_BITS = ((np.arange(_TERM_COUNT) >> np.arange(3)[:, None]) & 1).astype(np.float64)
_CLEAR_BITS = 1.0 - _SET_BITS


@compile_kernel(fastmath={"contract"})
def transform_samples(
    h: NDArray[np.float32],
    gamma: float,
    scale: float,
    kernel_sums: NDArray[np.float32],
    grad: NDArray[np.float32],
    start: int,
    stop: int,
) -> None:
    """Compute `pairs.compute_sums_and_gradient` with uniform weights for the finite samples `start` to `stop`.

    A sample that needs the pairwise kernel is skipped, and its entry of `kernel_sums` is set to -1.
    """
    unit_count = h.shape[1]
    bin_scale = math.sqrt(gamma) / _BIN_WIDTH
    grad_scale = scale * bin_scale
    slot_by_bin = np.empty(_MAX_BINS_PER_UNIT * unit_count + 2, np.int32)
    bin_by_unit = np.empty(unit_count, np.uint32)
    occupied_bins = np.empty(unit_count, np.int64)
    offsets = np.empty(unit_count)
    moments = np.empty((unit_count, _TERM_COUNT))
    grad_coefficients = np.empty((unit_count, _TERM_COUNT))
    for j in range(start, stop):
        row = h[j]
        kernel_sums[j] = -1.0
        row_min = row_max = row[0]
        for n in range(unit_count):
            row_min = row[n] if row[n] < row_min else row_min
            row_max = row[n] if row[n] > row_max else row_max
        # The first bin is centered on the minimum, so that the zeros of a ReLU have no truncation error.
        origin = np.float64(row_min)
        span = (row_max - origin) * bin_scale
        if not span < _MAX_BINS_PER_UNIT * unit_count:
            continue
        for n in range(unit_count):
            position = (row[n] - origin) * bin_scale
            nearest_bin = np.int32(position + 0.5)
            bin_by_unit[n] = nearest_bin
            offsets[n] = position - nearest_bin

        bin_count = int(span) + 2
        for b in range(bin_count):
            slot_by_bin[b] = 0
        for n in range(unit_count):
            slot_by_bin[bin_by_unit[n]] = 1
        slot_count = 0
        for b in range(bin_count):
            if slot_by_bin[b]:
                slot_by_bin[b] = slot_count
                occupied_bins[slot_count] = b
                store_vector(moments, slot_count * _TERM_COUNT, make_zero_vector(moments))
                slot_count += 1

        for n in range(unit_count):
            u = offsets[n]
            u2 = u * u
            powers = (
                (load_vector(_SET_BITS, 0) * u + load_vector(_CLEAR_BITS, 0))
                * (load_vector(_SET_BITS, _TERM_COUNT) * u2 + load_vector(_CLEAR_BITS, _TERM_COUNT))
                * (load_vector(_SET_BITS, 2 * _TERM_COUNT) * (u2 * u2) + load_vector(_CLEAR_BITS, 2 * _TERM_COUNT))
            )
            moment_offset = slot_by_bin[bin_by_unit[n]] * _TERM_COUNT
            store_vector(moments, moment_offset, load_vector(moments, moment_offset) + powers)

        kernel_sum = 0.0
        window_start = 0
        for target in range(slot_count):
            while occupied_bins[target] - occupied_bins[window_start] > _MAX_BIN_DISTANCE:
                window_start += 1
            local_expansion = make_zero_vector(moments)
            for source in range(window_start, slot_count):
                bin_distance = occupied_bins[target] - occupied_bins[source]
                if bin_distance < -_MAX_BIN_DISTANCE:
                    break
                contribution = make_zero_vector(moments)
                for q in range(_TERM_COUNT):
                    table_offset = ((bin_distance + _MAX_BIN_DISTANCE) * _TERM_COUNT + q) * _TERM_COUNT
                    contribution = contribution + load_vector(_TRANSLATION_TABLE, table_offset) * moments[source, q]
                local_expansion = local_expansion + contribution
            kernel_sum += reduce_sum(local_expansion * load_vector(moments, target * _TERM_COUNT))
            store_vector(grad_coefficients, target * _TERM_COUNT, local_expansion)
            for p in range(1, _TERM_COUNT):
                grad_coefficients[target, p] *= p * grad_scale
        if kernel_sum - unit_count < _MIN_SUM_PER_UNIT * unit_count:
            continue

        kernel_sums[j] = 0.5 * (kernel_sum - unit_count)
        for n in range(unit_count):
            slot = np.uint32(slot_by_bin[bin_by_unit[n]])
            derivative = grad_coefficients[slot, _TERM_COUNT - 1]
            for p in range(_TERM_COUNT - 2, 0, -1):
                derivative = derivative * offsets[n] + grad_coefficients[slot, p]
            grad[j, n] = derivative
