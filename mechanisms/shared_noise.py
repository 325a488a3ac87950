"""A bank's share of noise that several banks add together. Only the sum of the shares may be revealed."""

import math

import numpy as np
from numpy.typing import NDArray

from dpxfin.mechanisms.grid import NoiseGrid
from dpxfin.mechanisms.noise_source import NoiseStream
from dpxfin.spec import implements

FIXED_POINT_STEP = 2.0**-20  # every value of a share is a multiple of it
MIN_LOG2_SCALE = 10  # in grid steps: from there on, a sum of discrete Gaussians is as private as a continuous one
_SMOOTHING_MARGIN = 2.0**-10


@implements("DDP-1")
def compute_share_std(noise_std: float, min_honest_banks: int) -> float:
    """Return the noise that each bank adds, so that `min_honest_banks` of them add at least `noise_std` together.

    >>> round(compute_share_std(10.0, 25), 2)
    2.0
    """
    return noise_std * (1 + _SMOOTHING_MARGIN) / math.sqrt(min_honest_banks)


@implements("DDP-1")
def add_noise_share(
    stream: NoiseStream, values: NDArray[np.number], *, noise_std: float, sensitivity: float, min_honest_banks: int
) -> NDArray[np.float64]:
    """Add one bank's share of discrete Gaussian noise to exact values.

    Args:
        stream: The source of the noise.
        values: A vector of multiples of `FIXED_POINT_STEP`.
        noise_std: The standard deviation that the shares of `min_honest_banks` banks must reach together.
        sensitivity: The most that one unit moves `values`, in the L2 norm.
        min_honest_banks: The number of banks that are assumed to add their share and keep it secret.

    Returns:
        Noised multiples of `FIXED_POINT_STEP`.

    Raises:
        ValueError: If a value is not a multiple of `FIXED_POINT_STEP`, since rounding it would add to the sensitivity.
    """
    integers = to_fixed_point(values)
    if (from_fixed_point(integers) != values).any():
        raise ValueError("values must be multiples of 2**-20 to receive a share of noise")
    scale = max(compute_share_std(noise_std, min_honest_banks) / FIXED_POINT_STEP, 2.0**MIN_LOG2_SCALE)
    noised = stream.add_discrete_noise(integers, scale=math.ceil(scale), sensitivity=sensitivity / FIXED_POINT_STEP)
    return from_fixed_point(noised)


@implements("DDP-1")
def add_grid_noise_share(stream: NoiseStream, sums: NDArray[np.int64], grid: NoiseGrid) -> NDArray[np.float64]:
    """Add discrete Gaussian noise to integer `sums`, on a `grid` that was chosen for `compute_share_std`.

    Returns:
        The noised sums times `FIXED_POINT_STEP`.
    """
    scale = 2 ** max(grid.log2_std, MIN_LOG2_SCALE)
    return from_fixed_point(stream.add_discrete_noise(sums, scale=scale, sensitivity=grid.sensitivity))


def to_fixed_point(values: NDArray[np.number]) -> NDArray[np.int64]:
    """Return `values` in steps of `FIXED_POINT_STEP`, rounded. NaN becomes 0, and the magnitude is capped at 2**53."""
    steps = np.nan_to_num(values / FIXED_POINT_STEP).clip(-(2.0**53), 2.0**53)
    return np.asarray(np.rint(steps), dtype=np.int64)


def from_fixed_point(integers: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return the values that `integers` count in steps of `FIXED_POINT_STEP`."""
    return np.asarray(integers * FIXED_POINT_STEP, dtype=np.float64)
