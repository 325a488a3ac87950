"""The compiled CPU kernel: the sum of a batch's clipped gradients for a ReLU network, in one pass over its rows.

Every row goes through the same instructions, wherever it stands in the batch, and each unit's gradient is rounded to
integers before it meets another's. So a unit's contribution depends on that unit alone, bit for bit. A BLAS library
promises neither.

Rows are processed in tiles. All matrices of a tile live in one flat array, `memory`, at the offsets in `layers`.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpxfin.models.sgd.accumulation import LANE_COUNT, MAX_SQUARED_NORM, TILE_ROW_COUNT, UNDERFLOW_MARGIN
from dpxfin.models.sgd.simd import (
    accumulate_vector,
    broadcast_scalar,
    compile_entry_point,
    compile_inline,
    keep_lanes,
    load_vector,
    mask_non_positive,
    multiply_add,
    multiply_vectors,
    prefetch_element,
    set_lowest_bit,
    store_vector,
    subtract_vectors,
    sum_lanes,
)
from dpxfin.spec import implements

BLOCK_HEIGHT = 6  # with 16 lanes, 12 of AVX2's 16 registers hold accumulators
_PREFETCH_DISTANCE = 16  # rows

# One record per layer. `inputs` is [rows, input_count + 1] and ends in a column of ones for the bias. `gradients`
# is [rows, output_count], the loss gradient at the layer's outputs. Both are padded with zeros to their strides.
# `weights` and `transposed_weights` hold the layer's matrix in panels of 16 columns. The output layer's one column
# is a contiguous vector in `weights`.
LAYER_RECORD = np.dtype(
    [
        (name, np.intp)
        for name in (
            "input_count",
            "output_count",
            "parameters",
            "inputs",
            "input_stride",
            "gradients",
            "gradient_stride",
            "weights",
            "transposed_weights",
        )
    ]
)

type Floats = NDArray[np.floating]


@compile_inline
def _multiply_block(
    memory: Floats, left: int, row_stride: int, depth_stride: int, right: int, right_stride: int, depth: int, start: Any
) -> Any:
    """Add a 6 × 16 block of a matrix product to `start`, by one fused multiply-add for each index of `depth`."""
    sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = start
    for index in range(depth):
        vector, column = load_vector(memory, right + index * right_stride), left + index * depth_stride
        sum0 = multiply_add(broadcast_scalar(memory[np.uintp(column)]), vector, sum0)
        sum1 = multiply_add(broadcast_scalar(memory[np.uintp(column + row_stride)]), vector, sum1)
        sum2 = multiply_add(broadcast_scalar(memory[np.uintp(column + 2 * row_stride)]), vector, sum2)
        sum3 = multiply_add(broadcast_scalar(memory[np.uintp(column + 3 * row_stride)]), vector, sum3)
        sum4 = multiply_add(broadcast_scalar(memory[np.uintp(column + 4 * row_stride)]), vector, sum4)
        sum5 = multiply_add(broadcast_scalar(memory[np.uintp(column + 5 * row_stride)]), vector, sum5)
    return sum0, sum1, sum2, sum3, sum4, sum5


@compile_inline
def _compute_dot_product(memory: Floats, left: int, right: int, size: int) -> float:
    total = broadcast_scalar(memory.dtype.type(0))
    for lane in range(0, size, LANE_COUNT):
        total = multiply_add(load_vector(memory, left + lane), load_vector(memory, right + lane), total)
    return np.float64(sum_lanes(total))


@compile_inline
def _fill_zeros(memory: Floats, start: int, size: int) -> None:
    for lane in range(0, size, LANE_COUNT):
        store_vector(memory, start + lane, broadcast_scalar(memory.dtype.type(0)))


@compile_inline
def _pack_weights(memory: Floats, layer: Any, parameters: Floats, needs_transpose: bool) -> None:
    """Copy one layer's matrix into panels, so that a product reads it sequentially."""
    for column in range(0, layer.output_count, LANE_COUNT):
        panel, width = layer.weights + column * (layer.input_count + 1), min(LANE_COUNT, layer.output_count - column)
        for row in range(layer.input_count + 1):
            source, target = layer.parameters + row * layer.output_count + column, panel + row * LANE_COUNT
            if width == LANE_COUNT:
                store_vector(memory, target, load_vector(parameters, source))
            else:
                for lane in range(width):
                    memory[np.uintp(target + lane)] = parameters[np.uintp(source + lane)]
    for row in range(layer.input_count if needs_transpose else 0):
        source, lane = layer.parameters + row * layer.output_count, row % LANE_COUNT
        target = layer.transposed_weights + (row - lane) * layer.output_count + lane
        for column in range(layer.output_count):
            memory[np.uintp(target + column * LANE_COUNT)] = parameters[np.uintp(source + column)]


@compile_inline
def _gather_rows(memory: Floats, layer: Any, features: Floats, rows: NDArray[np.intp], start: int, end: int) -> None:
    """Copy the features of `rows[start:end]` into the first layer's inputs."""
    width, inputs, stride = layer.input_count, layer.inputs, layer.input_stride
    for index in range(start, end):
        later_source = rows[min(index + _PREFETCH_DISTANCE, len(rows) - 1)] * width
        source, target = rows[index] * width, inputs + (index - start) * stride
        for column in range(0, width + LANE_COUNT - 1, LANE_COUNT):
            prefetch_element(features, later_source + min(column, width - 1))
        if source + width + LANE_COUNT <= features.size:
            for column in range(0, width, LANE_COUNT):
                store_vector(
                    memory, target + column, keep_lanes(load_vector(features, source + column), width - column)
                )
        else:
            for column in range(width):
                memory[np.uintp(target + column)] = features[rows[index], column]


@compile_inline
def _write_bias_inputs(memory: Floats, layer: Any, row_count: int) -> None:
    start, stride = layer.inputs + layer.input_count, layer.input_stride
    for row in range(row_count):
        memory[np.uintp(start + row * stride)] = 1


@compile_inline
def _propagate_forward(memory: Floats, layer: Any, following: Any, row_count: int) -> None:
    """Write the activations of a hidden `layer` to the inputs of the `following` one."""
    zeros, depth = broadcast_scalar(memory.dtype.type(0)), layer.input_count + 1
    inputs, stride, target, target_stride = layer.inputs, layer.input_stride, following.inputs, following.input_stride
    for column in range(0, layer.output_count, LANE_COUNT):
        right = layer.weights + column * depth
        for row in range(0, row_count, BLOCK_HEIGHT):
            block = _multiply_block(memory, inputs + row * stride, stride, 1, right, LANE_COUNT, depth, zeros)
            for index in range(BLOCK_HEIGHT):
                outputs = mask_non_positive(block[index], block[index])
                store_vector(memory, target + (row + index) * target_stride + column, outputs)


@compile_inline
def _propagate_backward(memory: Floats, layer: Any, previous: Any, row_count: int) -> None:
    """Compute the gradients at the outputs of `previous` from those of `layer`."""
    zeros, depth = broadcast_scalar(memory.dtype.type(0)), layer.output_count
    inputs, input_stride, gradients, stride = layer.inputs, layer.input_stride, layer.gradients, layer.gradient_stride
    target, target_stride = previous.gradients, previous.gradient_stride
    for column in range(0, layer.input_count, LANE_COUNT):
        right = layer.transposed_weights + column * depth
        for row in range(0, row_count, BLOCK_HEIGHT):
            block = _multiply_block(memory, gradients + row * stride, stride, 1, right, LANE_COUNT, depth, zeros)
            for index in range(BLOCK_HEIGHT):
                activations = load_vector(memory, inputs + (row + index) * input_stride + column)
                masked = mask_non_positive(block[index], activations)
                store_vector(memory, target + (row + index) * target_stride + column, masked)


@implements("TRN-5", "UNI-4")
@compile_inline
def _bound_squared_norms(
    memory: Floats, layers: Any, unit_count: int, rows_per_unit: int, margin: float, diagonals: Floats, norms: Floats
) -> None:
    """Write a bound on the squared norm of each unit's gradient to `norms`, from inner products between its rows."""
    for unit in range(unit_count):
        diagonals[unit] = norms[unit] = 0.0
    for depth in range(len(layers)):
        layer = layers[depth]
        inputs, input_stride, height = layer.inputs, layer.input_stride, layer.input_count + 1
        gradients, gradient_stride, width = layer.gradients, layer.gradient_stride, layer.output_count
        for slot in range(rows_per_unit):
            for other_slot in range(slot + 1):
                totals = diagonals if other_slot == slot else norms
                factor, addend = (1.0, UNDERFLOW_MARGIN) if other_slot == slot else (2.0, 0.0)
                for unit in range(unit_count):
                    row, other_row = unit * rows_per_unit + slot, unit * rows_per_unit + other_slot
                    left, right = inputs + row * input_stride, inputs + other_row * input_stride
                    input_product = _compute_dot_product(memory, left, right, height)
                    left, right = gradients + row * gradient_stride, gradients + other_row * gradient_stride
                    gradient_product = _compute_dot_product(memory, left, right, width)
                    totals[np.uintp(unit)] += factor * input_product * (gradient_product + addend)
    for unit in range(unit_count):
        norms[unit] = abs(norms[unit] + diagonals[unit]) + margin * diagonals[unit]


@compile_inline
def _scale_rows(memory: Floats, layer: Any, unit_count: int, rows_per_unit: int, factors: Floats) -> None:
    """Scale a layer's output gradients. Odd significands rule out ties when products are rounded to the grid."""
    gradients, stride, width = layer.gradients, layer.gradient_stride, layer.output_count
    for slot in range(rows_per_unit):
        for lane in range(0, width, LANE_COUNT):
            for unit in range(unit_count):
                factor = broadcast_scalar(memory.dtype.type(factors[np.uintp(unit)]))
                start = gradients + (unit * rows_per_unit + slot) * stride + lane
                store_vector(memory, start, set_lowest_bit(multiply_vectors(load_vector(memory, start), factor)))


@compile_inline
def _discard_row(memory: Floats, layers: Any, row: int) -> None:
    for depth in range(len(layers)):
        layer = layers[depth]
        _fill_zeros(memory, layer.inputs + row * layer.input_stride, layer.input_stride)
        _fill_zeros(memory, layer.gradients + row * layer.gradient_stride, layer.gradient_stride)


@implements("TRN-15")
@compile_inline
def _accumulate_layer(memory: Floats, layer: Any, row_count: int, group_size: int, offset: float, sums: Any) -> None:
    """Add the rows' outer products to `sums`, `group_size` rows at a time, in accumulators that start at `offset`."""
    offsets, height, width = broadcast_scalar(memory.dtype.type(offset)), layer.input_count + 1, layer.output_count
    inputs, input_stride, gradients, stride = layer.inputs, layer.input_stride, layer.gradients, layer.gradient_stride
    parameters = layer.parameters
    for top in range(0, height, BLOCK_HEIGHT):
        for column in range(0, width, LANE_COUNT):
            for row in range(0, row_count, group_size):
                left, right = inputs + row * input_stride + top, gradients + row * stride + column
                depth = min(group_size, row_count - row)
                block = _multiply_block(memory, left, 1, input_stride, right, stride, depth, offsets)
                for index in range(BLOCK_HEIGHT):
                    if top + index < height:
                        target = parameters + (top + index) * width + column
                        accumulate_vector(sums, target, subtract_vectors(block[index], offsets))


@implements("TRN-15")
@compile_inline
def _accumulate_output_layer(
    memory: Floats, layer: Any, row_count: int, group_size: int, offset: float, sums: Any
) -> None:
    """Do as `_accumulate_layer` for a layer with one output, with its inputs in the lanes."""
    offsets = broadcast_scalar(memory.dtype.type(offset))
    for top in range(0, layer.input_count + 1, LANE_COUNT):
        for row in range(0, row_count, group_size):
            left, right = layer.gradients + row * layer.gradient_stride, layer.inputs + row * layer.input_stride + top
            depth = min(group_size, row_count - row)
            block = _multiply_block(memory, left, 0, layer.gradient_stride, right, layer.input_stride, depth, offsets)
            accumulate_vector(sums, layer.parameters + top, subtract_vectors(block[0], offsets))


@implements("TRN-4", "TRN-15")
@compile_entry_point
def accumulate_gradients(
    memory: Floats,
    layers: Any,
    parameters: Floats,
    features: Floats,
    labels: NDArray[np.bool_],
    row_weights: Floats,
    rows: NDArray[np.intp],
    sums: Any,
    rows_per_unit: int,
    cancellation_margin: float,
    clip_bound: float,
    max_scale: float,
    group_size: int,
    offset: float,
) -> None:
    """Add the gradient of each unit, times min(max_scale, clip_bound / its norm), to `sums`.

    Args:
        memory: The working memory, with zeros in all padding.
        layers: A `LAYER_RECORD` for each layer.
        parameters: The flat float64 parameters.
        features: Model inputs, shape [table rows, input count], in the precision of `memory`.
        labels: The label of each row of `features`.
        row_weights: The weight of each entry of `rows`, or an empty array for weights of 1.
        rows: The batch, as indices into `features`. A unit's rows are consecutive.
        sums: int64 or float64 sums, with `LANE_COUNT` spare entries at the end.
        rows_per_unit: The number of rows in each unit. It divides `TILE_ROW_COUNT`.
        cancellation_margin: The fraction of its rows' squared norms that is added to a unit's squared norm.
        clip_bound: The clip norm in the scale of `sums`, or infinity for no clipping.
        max_scale: The factor from a gradient to the scale of `sums`.
        group_size: The number of rows that are summed in floating point before they are added to `sums`.
        offset: The start value of each group's accumulators. Where floats near it are integers, each product is
            rounded to an integer as it is added.
    """
    hidden_count = len(layers) - 1
    last, scratch = layers[hidden_count], np.empty((2, TILE_ROW_COUNT))
    values, factors = scratch[0], scratch[1]  # one float64 for each row or unit of a tile
    for depth in range(hidden_count):
        _pack_weights(memory, layers[depth], parameters, depth > 0)
    for row in range(last.input_count + 1):
        memory[last.weights + row] = parameters[last.parameters + row]
    for row in range(last.input_count if hidden_count else 0):
        memory[last.transposed_weights + row] = parameters[last.parameters + row]

    for start in range(0, len(rows), TILE_ROW_COUNT):
        row_count = min(TILE_ROW_COUNT, len(rows) - start)
        _gather_rows(memory, layers[0], features, rows, start, start + row_count)
        for depth in range(len(layers)):
            _write_bias_inputs(memory, layers[depth], row_count)
            if depth < hidden_count:
                _propagate_forward(memory, layers[depth], layers[depth + 1], row_count)
        for row in range(row_count):
            left = last.inputs + row * last.input_stride
            values[row] = _compute_dot_product(memory, left, last.weights, last.input_count + 1)
        for row in range(row_count):
            values[row] = math.exp(-values[row])
        for row in range(row_count):
            error = 1 / (1 + values[row]) - labels[rows[start + row]]
            weight = row_weights[start + row] if len(row_weights) else 1.0
            memory[np.uintp(last.gradients + row * last.gradient_stride)] = error * weight
        for depth in range(hidden_count, 0, -1):
            _propagate_backward(memory, layers[depth], layers[depth - 1], row_count)

        if clip_bound < math.inf:
            unit_count = row_count // rows_per_unit
            _bound_squared_norms(memory, layers, unit_count, rows_per_unit, cancellation_margin, factors, values)
            for unit in range(unit_count):
                factors[unit] = min(max_scale, clip_bound / math.sqrt(values[unit]))
            for depth in range(len(layers)):
                _scale_rows(memory, layers[depth], unit_count, rows_per_unit, factors)
            for unit in range(unit_count):
                if not values[unit] <= MAX_SQUARED_NORM:
                    for row in range(unit * rows_per_unit, (unit + 1) * rows_per_unit):
                        _discard_row(memory, layers, row)
        for depth in range(hidden_count):
            _accumulate_layer(memory, layers[depth], row_count, group_size, offset, sums)
        _accumulate_output_layer(memory, last, row_count, group_size, offset, sums)
