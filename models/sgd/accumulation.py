"""The constants and the rounding scheme that the CPU and GPU kernels of the built-in network share."""

import math

import numpy as np

from dpxfin.models.sgd.model import Clipping, Precision
from dpxfin.spec import implements

LANE_COUNT = 16  # the number of running sums in a dot product, and of floats in a vector
TILE_ROW_COUNT = 96
UNDERFLOW_MARGIN = 1e-30  # added to squared norms, so that one which underflows is never understated
MAX_SQUARED_NORM = 1e60  # a unit beyond it, or with a NaN, contributes nothing


@implements("TRN-15")
def choose_accumulation(clipping: Clipping, precision: Precision) -> tuple[int, float]:
    """Choose a kernel's `group_size` and `offset`, so that each unit is rounded to the grid on its own.

    Args:
        clipping: How each unit's gradient enters the sum.
        precision: The floating-point type of the accumulators.

    Returns:
        The number of rows that one accumulator takes, and the value at which it starts.

    Raises:
        ValueError: If a unit could span two tiles.
    """
    if TILE_ROW_COUNT % clipping.rows_per_unit:
        raise ValueError(f"rows_per_unit must divide {TILE_ROW_COUNT}, got {clipping.rows_per_unit}")
    if clipping.grid is None:
        return TILE_ROW_COUNT, 0.0
    if clipping.rows_per_unit > 1:  # a unit's rows are summed from zero, and that sum is rounded
        return clipping.rows_per_unit, 0.0
    # The floats from 2**p to 2**(p + 1) are exactly the integers there. Accumulators start in the middle of them.
    half_range = 2.0 ** (np.finfo(precision).nmant - 1)
    return min(TILE_ROW_COUNT, int((half_range - 1) // clipping.grid.sensitivity)), 3 * half_range


def round_up(value: int, multiple: int) -> int:
    """Return the smallest positive multiple of `multiple` that is at least `value`."""
    return max(1, math.ceil(value / multiple)) * multiple
