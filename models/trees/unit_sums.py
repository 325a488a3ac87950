"""Leaf sums to which one account or customer adds a vector of L2 norm at most 1, however many rows it has."""

import math

import numpy as np
from numba import njit
from numpy.typing import NDArray

from dpxfin.models.trees.bins import MAX_BINS
from dpxfin.spec import implements
from dpxfin.spec.arrays import Matrix

MAX_NORM = 2**20  # a norm of 1, in grid steps


@implements("UNI-8")
def sum_clipped_units(leaves: NDArray[np.integer], pairs: Matrix, unit_indices: NDArray[np.integer]) -> Matrix:
    """Clip each unit's leaf sums of one tree to an L2 norm of 1, and add them exactly.

    Args:
        leaves: Each row's leaf, in [0, MAX_BINS), shape [row_count].
        pairs: Each row's gradient and Hessian, multiples of 1 / MAX_NORM in [-1, 1], shape [2, row_count].
        unit_indices: Each row's unit, ascending, shape [row_count].

    Returns:
        Gradient and Hessian sums, shape [2, MAX_BINS].

    >>> sum_clipped_units(np.array([0, 0, 1]), np.array([[1.0, 1.0, 0.5], [0, 0, 0]]), np.array([0, 0, 1]))[0, :2]
    array([1. , 0.5])
    """
    sums = _sum_clipped_steps(leaves.astype(np.uint8, copy=False), np.ascontiguousarray(pairs), unit_indices)
    return np.asarray(sums / MAX_NORM)


@njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def _sum_clipped_steps(
    leaves: NDArray[np.uint8], pairs: Matrix, unit_indices: NDArray[np.integer]
) -> NDArray[np.int64]:
    sums, unit_sums = np.zeros((2, MAX_BINS), np.int64), np.zeros((2, MAX_BINS), np.int64)
    is_reached, reached_leaves = np.zeros(MAX_BINS, np.bool_), np.empty(MAX_BINS, np.int64)
    reached_count = 0
    for row in range(len(leaves)):
        leaf = leaves[row]
        if not is_reached[leaf]:
            is_reached[leaf], reached_leaves[reached_count] = True, leaf
            reached_count += 1
        for term in range(2):
            unit_sums[term, leaf] += int(pairs[term, row] * MAX_NORM)
        if row + 1 < len(leaves) and unit_indices[row + 1] == unit_indices[row]:
            continue

        # Floating point only proposes the scale. The test that ends the loop is in integers.
        estimate = 0.0
        for index in range(reached_count):
            for term in range(2):
                estimate += float(unit_sums[term, reached_leaves[index]]) ** 2
        scale = MAX_NORM / math.sqrt(estimate) if estimate > MAX_NORM**2 else 1.0
        while True:
            squared_norm = 0
            for index in range(reached_count):
                for term in range(2):
                    clipped = int(unit_sums[term, reached_leaves[index]] * scale)  # truncates toward zero
                    unit_sums[term, reached_leaves[index]] = clipped
                    squared_norm += clipped * clipped
            if squared_norm <= MAX_NORM**2:
                break
            scale = 1 - 1 / MAX_NORM

        for index in range(reached_count):
            leaf_index = reached_leaves[index]
            is_reached[leaf_index] = False
            for term in range(2):
                sums[term, leaf_index] += unit_sums[term, leaf_index]
                unit_sums[term, leaf_index] = 0
        reached_count = 0
    return sums
