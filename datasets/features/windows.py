"""Compiled linear-time passes over rows that are sorted by key. A key combines a row's customer and its time.

A row's group is 2 * code + direction, where the code is below the row count. The opposite group is `group ^ 1`.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

type _Int64Array = NDArray[np.int64]


@njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def sum_windows(keys: _Int64Array, groups: _Int64Array, values: _Int64Array, window: int) -> _Int64Array:
    """Sum `values`, for each row, over the rows with a key in [key - window, key).

    Args:
        keys: Ascending keys, shape [row_count].
        groups: Each row's group.
        values: Each row's term.
        window: The window length, in seconds.

    Returns:
        The sums over the row's group and over the opposite group, shape [2, row_count].
    """
    totals, sums = np.zeros(2 * len(keys), np.int64), np.empty((2, len(keys)), np.int64)
    start = stop = 0
    for row in range(len(keys)):
        while keys[stop] < keys[row]:
            totals[groups[stop]] += values[stop]
            stop += 1
        while keys[start] < keys[row] - window:
            totals[groups[start]] -= values[start]
            start += 1
        sums[0, row], sums[1, row] = totals[groups[row]], totals[groups[row] ^ 1]
    return sums


@njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def find_latest_opposite(keys: _Int64Array, groups: _Int64Array, priorities: _Int64Array, window: int) -> _Int64Array:
    """Find, for each row, the latest row of the opposite group with a key in [key - window, key).

    Args:
        keys: Ascending keys, shape [row_count].
        groups: Each row's group.
        priorities: Among rows with equal keys, the highest priority is selected. A negative one excludes its row.
        window: The window length, in seconds.

    Returns:
        Row indices, with -1 where there is no such row.
    """
    latest, indices = np.full(2 * len(keys), -1, np.int64), np.empty(len(keys), np.int64)
    stop = 0
    for row in range(len(keys)):
        while keys[stop] < keys[row]:
            previous = latest[groups[stop]]
            if priorities[stop] >= 0 and (
                previous < 0 or keys[previous] < keys[stop] or priorities[previous] < priorities[stop]
            ):
                latest[groups[stop]] = stop
            stop += 1
        index = latest[groups[row] ^ 1]
        indices[row] = index if index >= 0 and keys[index] >= keys[row] - window else -1
    return indices
