"""The two bounded sums that compare a network's scores with the labels. A row's score depends on no other row."""

import math

import numpy as np
from numba import njit
from numpy.typing import NDArray

from dpxfin.datasets.features.encoding import Encoding
from dpxfin.models.sgd.network import Network
from dpxfin.spec import implements
from dpxfin.spec.arrays import Indices, Vector

SCORE_STEPS = 2.0**20  # scores are rounded to multiples of its inverse, so that their sums are exact
_BLOCK_FLOAT_COUNT, _MAX_BLOCK_SIZE = 1 << 19, 512


@implements("TRN-16")
def compute_score_steps(
    network: Network, parameters: Vector, encoding: Encoding, values: NDArray[np.float32]
) -> Vector:
    """Score rows in a fixed order of operations. A BLAS product may round a row differently at another index.

    Args:
        network: The network's shape.
        parameters: Its flat parameters.
        encoding: The encoding of the raw features.
        values: Raw features, shape [row_count, input_count].

    Returns:
        Integers in [0, `SCORE_STEPS`], shape [row_count]. A row whose margin is NaN gets 0.
    """
    return np.asarray(_round_scores(compute_margins(network, parameters, encoding, values)))


def compute_margins(network: Network, parameters: Vector, encoding: Encoding, values: NDArray[np.float32]) -> Vector:
    """Encode rows and compute the network's output in float32. The arguments are those of `compute_score_steps`.

    Raises:
        ValueError: `encoding` or `parameters` do not fit `values` and `network`.
    """
    if encoding.sources.max() >= values.shape[1] or (encoding.width, len(parameters)) != (network.inputs, network.size):
        raise ValueError(f"encoding and parameters must fit {network} and rows of {values.shape[1]} raw features")
    widths = np.array([network.inputs, *network.hidden, 1])
    margins, block_size = np.empty(len(values)), min(max(16, _BLOCK_FLOAT_COUNT // int(widths.max())), _MAX_BLOCK_SIZE)
    with np.errstate(over="ignore"):
        weights, shapes = parameters.astype(np.float32), np.array(encoding.shapes, np.float32, order="C")
    sources = np.array(encoding.sources)  # copies, so that one compiled signature serves read-only arrays too
    for start in range(0, len(values), block_size):
        columns = np.array(values[start : start + block_size].T, np.float32, order="C")
        _score_block(_encode_block(columns, sources, shapes), weights, widths, margins[start : start + block_size])
    return margins


@implements("TRN-16")
def sum_capped_units(
    score_steps: Vector, labels: NDArray[np.bool_], unit_starts: Indices | None, max_positive_count: int
) -> Vector:
    """Sum the units' labels and scores. Each unit adds a value in [0, 1] to each sum, without rounding error.

    Args:
        score_steps: The result of `compute_score_steps`.
        labels: The label of each row.
        unit_starts: The index of each unit's first row, or None if each row is a unit.
        max_positive_count: The number of positive rows that counts for one unit, a power of 2.

    Returns:
        The number of positives divided by `max_positive_count`, and the sum of the scores.

    >>> sum_capped_units(np.full(3, 0.75 * SCORE_STEPS), np.array([True, True, False]), np.array([0, 2]), 4)
    array([0.5 , 1.75])
    """
    positive_counts = labels.astype(np.int64)
    if unit_starts is not None:
        positive_counts, score_steps = (np.add.reduceat(terms, unit_starts) for terms in (positive_counts, score_steps))
    positive_sum = np.minimum(positive_counts, max_positive_count).sum() / max_positive_count
    return np.array([positive_sum, np.minimum(score_steps, SCORE_STEPS).sum() / SCORE_STEPS])


@njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def _encode_block(columns: NDArray[np.float32], sources: Indices, shapes: NDArray[np.float32]) -> NDArray[np.float32]:
    """Compute `Encoding.compute_features`, transposed, in one pass."""
    features, zero, one = np.empty((len(sources), columns.shape[1]), np.float32), np.float32(0), np.float32(1)
    for index in range(len(sources)):
        start, slope, stop, center, scale = shapes[:, index]
        column, outputs = columns[sources[index]], features[index]
        for row in range(len(column)):
            segment = min(max((column[row] - start) * slope, zero), one)
            outputs[row] = ((segment if column[row] < stop else zero) - center) * scale
    return features


@njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def _score_block(features: NDArray[np.float32], weights: NDArray[np.float32], widths: Indices, margins: Vector) -> None:
    """Score all rows at once, layer by layer. Each row is one SIMD lane, and no operation is fused or reordered."""
    activations, offset = features, 0
    for depth in range(len(widths) - 1):
        input_count, output_count = widths[depth], widths[depth + 1]
        outputs = np.empty((output_count, len(margins)), np.float32)
        for output_index in range(output_count):
            sums = outputs[output_index]
            sums[:] = weights[offset + input_count * output_count + output_index]
            for input_index in range(input_count):
                inputs, weight = activations[input_index], weights[offset + input_index * output_count + output_index]
                for row in range(len(sums)):
                    sums[row] += weight * inputs[row]
        activations = np.maximum(outputs, np.float32(0)) if depth < len(widths) - 2 else outputs
        offset += (input_count + 1) * output_count
    for row in range(len(margins)):
        margins[row] = activations[0, row]


@njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def _round_scores(margins: Vector) -> Vector:
    steps = np.empty(len(margins))
    for row in range(len(margins)):
        score = 1 / (1 + math.exp(-margins[row]))
        steps[row] = 0 if math.isnan(score) else np.rint(score * SCORE_STEPS)
    return steps
