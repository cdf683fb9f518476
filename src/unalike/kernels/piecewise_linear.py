"""Score many targets with a ReLU network by evaluating it once per linear segment.

For one sample, the network is piecewise linear in a scalar target, and so is its gradient with respect to the weights.
A thousand candidate targets fall on a few dozen segments, so the network runs once per segment, not per candidate.

`network` holds each layer as an (inputs + 1, outputs) matrix whose last row is the bias, with the outputs padded to a
multiple of the vector length. Row 0 of the first layer embeds the target, the hidden layers follow, and output 0 of
the last layer is the score. Each sample's `context` is added to the first hidden layer. The buffer `linearizations`
holds, for each segment and layer, the outputs at the start of the segment followed by their slopes.
"""

import math

import numpy as np
from numpy.typing import NDArray

from unalike.kernels.jit import compile_kernel
from unalike.kernels.pairs import LANE_COUNT, LOG2_E, Float32Array
from unalike.kernels.simd import (
    apply_relu_mask,
    compute_exp2,
    compute_maximum,
    load_vector,
    make_zero_vector,
    reduce_max,
    reduce_sum,
    store_vector,
)

# A pre-activation of exactly zero is treated as -_EPS.
_EPS = 1e-30


@compile_kernel(inline="always")
def _linearize_network(
    network: Float32Array, context: Float32Array, y: np.float32, linearizations: Float32Array, segment_offset: int
) -> np.floating:
    """Write each layer's outputs and slopes at `y` to `linearizations`, and return the distance to the segment end."""
    layer_count, row_count, width = network.shape
    inverse_distances = make_zero_vector(network)
    for layer in range(layer_count):
        weight_offset, output_offset = layer * row_count * width, segment_offset + 2 * layer * width
        for column in range(0, width, LANE_COUNT):
            value = load_vector(network, weight_offset + (row_count - 1) * width + column)
            slope = make_zero_vector(network)
            if layer == 0:
                slope = load_vector(network, column)
                value = value + slope * y
            else:
                if layer == 1:
                    value = value + load_vector(context, column)
                for i in range(row_count - 1):
                    weight_row = load_vector(network, weight_offset + i * width + column)
                    value = value + weight_row * linearizations[output_offset - 2 * width + i]
                    slope = slope + weight_row * linearizations[output_offset - width + i]
            if layer < layer_count - 1:
                inverse_distances = compute_maximum(inverse_distances, slope / (value * -1 + _EPS))
                value, slope = apply_relu_mask(value, value), apply_relu_mask(value, slope)
            store_vector(linearizations, output_offset + column, value)
            store_vector(linearizations, output_offset + width + column, slope)
    return np.float32(1) / max(reduce_max(inverse_distances), np.float32(_EPS))


@compile_kernel()
def _score_segments(
    network: Float32Array,
    context: Float32Array,
    y: np.float32,
    offsets: Float32Array,
    out: Float32Array,
    segment_ends: NDArray[np.int64],
    linearizations: Float32Array,
) -> int:
    """Write the scores at y + `offsets` to `out`, record each segment's end and linearization, and return their count.

    `offsets` must be ascending. `offsets` and `out` have one vector of padding at the end, and `segment_ends` has none.
    """
    target_count, stride = len(segment_ends), 2 * len(network) * len(context)
    start = segment_count = 0
    while start < target_count:
        lower_limit, segment_offset = offsets[start], segment_count * stride
        upper_limit = lower_limit + _linearize_network(
            network, context, y + lower_limit, linearizations, segment_offset
        )
        value = linearizations[segment_offset + stride - 2 * len(context)]
        slope = linearizations[segment_offset + stride - len(context)]
        end, step = start, 1 << int(math.log2(target_count))
        while step:  # The binary search is branchless, to avoid mispredictions.
            end += step * ((end + step < target_count) & (offsets[min(end + step, target_count)] < upper_limit))
            step >>= 1
        for j in range(start, end + 1, LANE_COUNT):  # The next segment overwrites the lanes beyond `end`.
            store_vector(out, j, (load_vector(offsets, j) - lower_limit) * slope + value)
        segment_ends[segment_count] = start = end + 1
        segment_count += 1
    return segment_count


@compile_kernel()
def _allocate_buffers(
    network: Float32Array, offsets: Float32Array
) -> tuple[Float32Array, Float32Array, NDArray[np.int64], Float32Array]:
    """Return the `offsets`, `out`, `segment_ends` and `linearizations` arguments of `_score_segments`."""
    target_count = len(offsets)
    padded_offsets = np.concatenate((offsets, np.zeros(LANE_COUNT, np.float32)))
    linearizations = np.empty(target_count * 2 * len(network) * network.shape[2], np.float32)
    return padded_offsets, np.zeros_like(padded_offsets), np.empty(target_count, np.int64), linearizations


@compile_kernel()
def compute_scores(
    network: Float32Array, context: Float32Array, targets: Float32Array, out: Float32Array, start: int, stop: int
) -> None:
    """Write rows `start` to `stop` of the (samples, targets) score matrix `out`. `targets` must be ascending."""
    padded_targets, row_scores, segment_ends, linearizations = _allocate_buffers(network, targets)
    for row in range(start, stop):
        _score_segments(network, context[row], np.float32(0), padded_targets, row_scores, segment_ends, linearizations)
        for j in range(len(targets)):
            out[row, j] = row_scores[j]


@compile_kernel(inline="always")
def _accumulate_segment_gradient(
    transposed_network: Float32Array,
    linearizations: Float32Array,
    segment_offset: int,
    y: float,
    weight_sum: float,
    first_moment: float,
    grad: Float32Array,
    context_grad: Float32Array,
    deltas: Float32Array,
) -> None:
    """Add the gradient of a weighted sum of one segment's scores to `grad` and `context_grad`.

    `weight_sum` and `first_moment` are the zeroth and first moments of the weights about `y`, the segment's start.
    `deltas` is a double buffer for the backpropagated errors.
    """
    layer_count, row_count, width = grad.shape
    deltas[:width] = 0
    deltas[0] = 1
    read_offset, write_offset = 0, width
    for layer in range(layer_count - 1, -1, -1):
        weight_offset, input_offset = layer * row_count * width, segment_offset + 2 * (layer - 1) * width
        for column in range(0, width, LANE_COUNT):
            delta = load_vector(deltas, read_offset + column)
            bias_offset = weight_offset + (row_count - 1) * width + column
            store_vector(grad, bias_offset, load_vector(grad, bias_offset) + delta * weight_sum)
            if layer == 0:
                store_vector(grad, column, load_vector(grad, column) + delta * (weight_sum * y + first_moment))
                continue
            if layer == 1:
                store_vector(context_grad, column, load_vector(context_grad, column) + delta * weight_sum)
            input_delta = make_zero_vector(grad)
            for i in range(row_count - 1):
                row_offset = weight_offset + i * width + column
                row_grad = load_vector(grad, row_offset)
                weighted_input = (
                    weight_sum * linearizations[input_offset + i]
                    + first_moment * linearizations[input_offset + width + i]
                )
                store_vector(grad, row_offset, row_grad + delta * weighted_input)
                input_delta = input_delta + load_vector(transposed_network, row_offset) * deltas[read_offset + i]
            inputs = load_vector(linearizations, input_offset + column)
            store_vector(deltas, write_offset + column, apply_relu_mask(inputs, input_delta))
        read_offset, write_offset = write_offset, read_offset


@compile_kernel(fastmath={"reassoc", "contract"}, error_model="numpy")
def compute_contrastive_loss(
    network: Float32Array,
    context: Float32Array,
    y: Float32Array,
    offsets: Float32Array,
    log_noise: Float32Array,
    true_index: int,
) -> tuple[float, Float32Array, Float32Array]:
    """Return the summed cross-entropy of candidate `true_index`, and its gradients for `network` and `context`.

    The candidates are y + `offsets`, which must be ascending. Their logits are the scores minus `log_noise`.
    """
    candidate_count, (layer_count, row_count, width) = len(offsets), network.shape
    padded_offsets, logits, segment_ends, linearizations = _allocate_buffers(network, offsets)
    padded_noise = np.concatenate((log_noise, np.full(LANE_COUNT, 1e30, np.float32)))
    grad, context_grad, deltas = np.zeros_like(network), np.zeros_like(context), np.empty(2 * width, np.float32)
    transposed_network, loss = np.zeros_like(network), 0.0
    for layer in range(layer_count):
        for i in range(row_count - 1):
            for j in range(row_count - 1):
                transposed_network[layer, i, j] = network[layer, j, i]
    for row in range(len(y)):
        segment_count = _score_segments(
            network, context[row], y[row], padded_offsets, logits, segment_ends, linearizations
        )
        true_logit = logits[true_index] - padded_noise[true_index]
        lane_maxima, lane_sums = make_zero_vector(logits) + true_logit, make_zero_vector(logits)
        for j in range(0, candidate_count, LANE_COUNT):
            lane_maxima = compute_maximum(lane_maxima, load_vector(logits, j) - load_vector(padded_noise, j))
        max_logit = reduce_max(lane_maxima)
        for j in range(0, candidate_count, LANE_COUNT):
            exponentials = compute_exp2(load_vector(logits, j) - load_vector(padded_noise, j) - max_logit, LOG2_E)
            store_vector(logits, j, exponentials)
            lane_sums = lane_sums + exponentials
        normalizer, start = reduce_sum(lane_sums), 0
        loss += max_logit - true_logit + np.log(normalizer)
        logits[true_index] -= normalizer
        for segment in range(segment_count):
            weights = logits[start : segment_ends[segment]]
            candidate_offsets, lower_limit = padded_offsets[start : segment_ends[segment]], padded_offsets[start]
            weight_sum = first_moment = np.float32(0)
            for j in range(len(weights)):
                weight_sum += weights[j]
                first_moment += weights[j] * (candidate_offsets[j] - lower_limit)
            segment_offset = segment * 2 * layer_count * width
            _accumulate_segment_gradient(
                transposed_network,
                linearizations,
                segment_offset,
                y[row] + lower_limit,
                weight_sum / normalizer,
                first_moment / normalizer,
                grad,
                context_grad[row],
                deltas,
            )
            start = segment_ends[segment]
    return loss, grad, context_grad
