"""Numba kernels that pool each node's messages in one pass, and their derivatives.

All kernels process a range of receiving nodes, and share these arguments:

    pointers        node v receives the messages in [pointers[v], pointers[v + 1])
    sources         message m comes from row sources[m] of source_terms
    edge_terms      one row per message; a backward kernel overwrites it with its gradient
    source_terms    one row per node of the batch
    receiver_terms  one row per receiving node
    output          one row per receiving node, initially 0
    output_grad     the gradient with respect to output
    source_grad, receiver_grad    accumulate the gradients with respect to source_terms and receiver_terms
"""

import math
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float32]
type IndexArray = NDArray[np.uint64]  # unsigned, so that Numba emits no check for negative indices
_ZERO, _ONE = np.float32(0), np.float32(1)
MIN_VARIANCE = 1e-5  # PNA's standard deviation is 0 up to this variance, which keeps its gradient finite


def _compile_kernel[Kernel: Callable[..., None]](kernel: Kernel) -> Kernel:
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
    try:
        return cast(Kernel, numba.njit(cache=True, **options)(kernel))
    except RuntimeError:  # no writable cache directory
        return cast(Kernel, numba.njit(**options)(kernel))


@_compile_kernel
def add_rows(rows: FloatArray, indices: IndexArray, output: FloatArray) -> None:
    """Add row m of `rows` to row `indices[m]` of `output`."""
    for m in range(len(rows)):
        index = indices[m]
        for j in range(rows.shape[1]):
            output[index, j] += rows[m, j]


@_compile_kernel
def _compute_moments(
    start: int, stop: int, sources: IndexArray, edge_terms: FloatArray, source_terms: FloatArray, moments: FloatArray
) -> None:
    """Add each message's source term to its row of `edge_terms`, and write the four statistics to `moments`."""
    width, reciprocal = edge_terms.shape[1], _ONE / np.float32(stop - start)
    for j in range(width):
        moments[0, j], moments[1, j], moments[2, j], moments[3, j] = 0, np.inf, -np.inf, 0
    for m in range(start, stop):
        u = sources[m]
        for j in range(width):
            edge_terms[m, j] += source_terms[u, j]
        for j in range(width):
            moments[0, j] += edge_terms[m, j] * reciprocal
        for j in range(width):
            moments[1, j] = min(moments[1, j], edge_terms[m, j])
        for j in range(width):
            moments[2, j] = max(moments[2, j], edge_terms[m, j])
    for m in range(start, stop):
        for j in range(width):
            deviation = edge_terms[m, j] - moments[0, j]
            moments[3, j] += deviation * deviation * reciprocal
    for j in range(width):
        moments[3, j] = np.sqrt(moments[3, j]) * np.float32(moments[3, j] > np.float32(MIN_VARIANCE))


@_compile_kernel
def pool_statistics(
    pointers: IndexArray,
    sources: IndexArray,
    edge_terms: FloatArray,
    source_terms: FloatArray,
    receiver_terms: FloatArray,
    output: FloatArray,
) -> None:
    """Write the mean, minimum, maximum and standard deviation of receiver + source + edge terms, concatenated."""
    width = edge_terms.shape[1]
    for v in range(len(output)):
        if pointers[v] < pointers[v + 1]:
            moments = output[v].reshape(4, width)
            _compute_moments(pointers[v], pointers[v + 1], sources, edge_terms, source_terms, moments)
            for k in range(3):
                for j in range(width):
                    moments[k, j] += receiver_terms[v, j]


@_compile_kernel
def backpropagate_statistics(
    pointers: IndexArray,
    sources: IndexArray,
    edge_terms: FloatArray,
    source_terms: FloatArray,
    receiver_terms: FloatArray,
    output_grad: FloatArray,
    source_grad: FloatArray,
    receiver_grad: FloatArray,
) -> None:
    """Compute the gradients of `pool_statistics`."""
    width = edge_terms.shape[1]
    moments, factors = np.empty((4, width), np.float32), np.empty((4, width), np.float32)
    for v in range(len(output_grad)):
        start, stop = pointers[v], pointers[v + 1]
        if start == stop:
            continue
        _compute_moments(start, stop, sources, edge_terms, source_terms, moments)
        node_grad, count = output_grad[v].reshape(4, width), np.float32(stop - start)
        for j in range(width):
            receiver_grad[v, j] = node_grad[0, j] + node_grad[1, j] + node_grad[2, j]
        for j in range(width):
            factors[0, j], factors[1, j], factors[2, j] = count, 0, 0
            factors[3, j] = count * moments[3, j] if moments[3, j] > 0 else np.float32(np.inf)
        for k in range(1, 3):  # tied messages divide an extreme's gradient equally
            for m in range(start, stop):
                for j in range(width):
                    factors[k, j] += np.float32(edge_terms[m, j] == moments[k, j])
        for k in range(4):
            for j in range(width):
                factors[k, j] = node_grad[k, j] / factors[k, j]
        for m in range(start, stop):
            u = sources[m]
            for j in range(width):
                value = edge_terms[m, j]
                extremes = factors[1, j] * np.float32(value == moments[1, j]) + factors[2, j] * np.float32(
                    value == moments[2, j]
                )
                edge_terms[m, j] = factors[0, j] + extremes + factors[3, j] * (value - moments[0, j])
            for j in range(width):
                source_grad[u, j] += edge_terms[m, j]


@_compile_kernel
def _compute_softmax(
    start: int,
    stop: int,
    sources: IndexArray,
    edge_terms: FloatArray,
    source_terms: FloatArray,
    receiver_row: FloatArray,
    weights: FloatArray,
    slopes: FloatArray,
) -> None:
    """Write each message's softmax weight in each head, and the LeakyReLU's slope at its score."""
    width, head_count = edge_terms.shape[1], weights.shape[1]
    head_width = width // head_count
    for head in range(head_count):
        max_score, total, first = np.float32(-np.inf), _ZERO, np.uint64(head * head_width)
        for m in range(start, stop):
            u, score = sources[m], receiver_row[width + head]
            for j in range(first, first + np.uint64(head_width)):
                score += receiver_row[j] * (source_terms[u, j] + edge_terms[m, j])
            slopes[m, head] = _ONE if score > 0 else receiver_row[width + head_count]
            weights[m, head] = score * slopes[m, head]
            max_score = max(max_score, weights[m, head])
        for m in range(start, stop):
            weights[m, head] = math.exp(
                max(weights[m, head] - max_score, np.float32(-60))
            )  # subnormal weights are slow
            total += weights[m, head]
        for m in range(start, stop):
            weights[m, head] /= total


@_compile_kernel
def pool_attention(
    pointers: IndexArray,
    sources: IndexArray,
    edge_terms: FloatArray,
    source_terms: FloatArray,
    receiver_terms: FloatArray,
    output: FloatArray,
) -> None:
    """Write Σ softmax(LeakyReLU(query · (key + edge) + offset)) (value + edge) for each head.

    A row of `source_terms` is the key, then the value. A row of `receiver_terms` is the query, one offset for each
    head, then the LeakyReLU's negative slope.
    """
    width = edge_terms.shape[1]
    head_count = receiver_terms.shape[1] - width - 1
    head_width, value_offset = np.uint64(width // head_count), np.uint64(width)
    weights, slopes = (
        np.empty((len(edge_terms), head_count), np.float32),
        np.empty((len(edge_terms), head_count), np.float32),
    )
    for v in range(len(output)):
        _compute_softmax(
            pointers[v], pointers[v + 1], sources, edge_terms, source_terms, receiver_terms[v], weights, slopes
        )
        for m in range(pointers[v], pointers[v + 1]):
            u = sources[m]
            for head in range(np.uint64(head_count)):
                weight = weights[m, head]
                for j in range(head * head_width, head * head_width + head_width):
                    output[v, j] += weight * (source_terms[u, value_offset + j] + edge_terms[m, j])


@_compile_kernel
def backpropagate_attention(
    pointers: IndexArray,
    sources: IndexArray,
    edge_terms: FloatArray,
    source_terms: FloatArray,
    receiver_terms: FloatArray,
    output_grad: FloatArray,
    source_grad: FloatArray,
    receiver_grad: FloatArray,
) -> None:
    """Compute the gradients of `pool_attention`."""
    width = edge_terms.shape[1]
    head_count = receiver_terms.shape[1] - width - 1
    head_width, value_offset = np.uint64(width // head_count), np.uint64(width)
    weights, slopes = (
        np.empty((len(edge_terms), head_count), np.float32),
        np.empty((len(edge_terms), head_count), np.float32),
    )
    weight_grads, broadcast = np.empty((len(edge_terms), head_count), np.float32), np.empty((2, width), np.float32)
    mean_grads = np.empty(head_count, np.float32)
    for v in range(len(output_grad)):
        start, stop = pointers[v], pointers[v + 1]
        _compute_softmax(start, stop, sources, edge_terms, source_terms, receiver_terms[v], weights, slopes)
        for head in range(np.uint64(head_count)):
            mean_grads[head] = 0
            for m in range(start, stop):
                u, weight_grad = sources[m], _ZERO
                for j in range(head * head_width, head * head_width + head_width):
                    weight_grad += output_grad[v, j] * (source_terms[u, value_offset + j] + edge_terms[m, j])
                weight_grads[m, head] = weight_grad
                mean_grads[head] += weights[m, head] * weight_grad
        for m in range(start, stop):
            u = sources[m]
            for head in range(np.uint64(head_count)):
                weight = weights[m, head]
                score_grad = weight * (weight_grads[m, head] - mean_grads[head]) * slopes[m, head]
                receiver_grad[v, value_offset + head] += score_grad
                for j in range(head * head_width, head * head_width + head_width):
                    broadcast[0, j], broadcast[1, j] = score_grad, weight
            for j in range(value_offset):
                receiver_grad[v, j] += broadcast[0, j] * (source_terms[u, j] + edge_terms[m, j])
            for j in range(value_offset):
                source_grad[u, j] += broadcast[0, j] * receiver_terms[v, j]
            for j in range(value_offset):
                source_grad[u, value_offset + j] += broadcast[1, j] * output_grad[v, j]
            for j in range(value_offset):
                edge_terms[m, j] = broadcast[0, j] * receiver_terms[v, j] + broadcast[1, j] * output_grad[v, j]
