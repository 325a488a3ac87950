"""The Laplace and Gaussian mechanisms: round to a power-of-two grid, then add exact integer noise.

Noise computed in floating point leaves gaps that reveal the input (Mironov 2012). Here the only inexact step is
the last addition, which rounds the exact noisy value, and so is post-processing.
"""

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpxfin.mechanisms import samplers
from dpxfin.mechanisms.arguments import require_positive, require_real_array
from dpxfin.mechanisms.randomness import secure_generator
from dpxfin.spec import implements

GRID_BITS = 42  # the noise scale spans 2**41 to 2**42 grid steps, so any draw is below 2**53 and is an exact float
MIN_NOISE, MAX_NOISE = 1e-280, 1e280
_MAX_ROUNDING_STEPS = 2**35  # rounding then adds at most 1/64 to the Laplace scale
_GAUSSIAN_MARGIN = Fraction(1, 2**13)  # pays for rounding the input
_SMOOTHING_STEPS = 2**10  # pays for the noise being discrete


@implements("MEC-8")
def laplace_mechanism(
    values: ArrayLike, *, sensitivity: float, epsilon: float, rng: np.random.Generator | None = None
) -> NDArray[np.float64]:
    """Release `values` with ε-differential privacy, by adding Laplace noise.

    Args:
        values: Finite numbers that are exact in float64. Their shape is public.
        sensitivity: The most that one unit can move the whole array, in the L1 norm.
        epsilon: The privacy parameter ε.
        rng: The source of secret randomness. The default is a generator under a fresh key.

    Returns:
        Noised float64 values of the same shape. The noise scale is sensitivity / epsilon, plus a margin for rounding.

    Raises:
        ValueError: If an argument is out of range, or the number of values divided by `epsilon` is above 2**35.

    >>> laplace_mechanism([10.0, 20.0], sensitivity=1.0, epsilon=1.0).shape
    (2,)
    """
    sensitivity, epsilon = require_positive("sensitivity", sensitivity), require_positive("epsilon", epsilon)
    array = _convert_exactly("values", values)
    grid = _choose_grid_step("sensitivity / epsilon", sensitivity / epsilon)
    if array.size > epsilon * _MAX_ROUNDING_STEPS:
        raise ValueError(
            f"epsilon = {epsilon!r} is too small for {array.size} values: their number over epsilon must be at most "
            "2**35; release fewer values at a time, or use gaussian_mechanism"
        )
    scale_in_steps = math.ceil((Fraction(sensitivity) / Fraction(grid) + array.size) / Fraction(epsilon))
    return _add_noise_on_grid(array, grid, samplers.discrete_laplace, scale_in_steps, rng)


@implements("MEC-9")
def gaussian_mechanism(
    values: ArrayLike, *, noise_std: float, rng: np.random.Generator | None = None
) -> NDArray[np.float64]:
    """Release `values` at least as privately as continuous Gaussian noise would.

    This holds for any L2 sensitivity of at least noise_std * sqrt(number of values) / 2**28. A smaller sensitivity
    gets the guarantee of that bound.

    Args:
        values: Finite numbers that are exact in float64. Their shape is public.
        noise_std: The standard deviation to account for. The noise is 0.012% wider, which covers the rounding.
        rng: The source of secret randomness. The default is a generator under a fresh key.

    Returns:
        Noised float64 values of the same shape.

    Raises:
        ValueError: If a value is not finite and exact, or `noise_std` is outside [1e-280, 1e280].

    >>> gaussian_mechanism([10.0, 20.0], noise_std=3.0).shape
    (2,)
    """
    noise_std = require_positive("noise_std", noise_std)
    array = _convert_exactly("values", values)
    grid = _choose_grid_step("noise_std", noise_std)
    scale_in_steps = math.ceil(Fraction(noise_std) / Fraction(grid) * (1 + _GAUSSIAN_MARGIN)) + _SMOOTHING_STEPS
    return _add_noise_on_grid(array, grid, samplers.discrete_gaussian, scale_in_steps, rng)


@implements("MEC-9")
def require_resolvable_sensitivity(*, sensitivity: float, noise_std: float, value_count: int) -> None:
    """Check that the margin of `gaussian_mechanism` covers its rounding for this sensitivity.

    Args:
        sensitivity: The L2 sensitivity that the caller accounts for.
        noise_std: The standard deviation of the noise.
        value_count: The number of released values.

    Raises:
        ValueError: If `sensitivity` is below noise_std * sqrt(value_count) / 2**28.
    """
    if sensitivity * 2**28 < noise_std * math.sqrt(value_count):
        raise ValueError(
            f"noise_std / sensitivity = {noise_std / sensitivity:g} is too large for {value_count:,} values: the limit "
            f"is {2**28 / math.sqrt(value_count):g}. Use less noise or release fewer values."
        )


@implements("MEC-10")
def noisy_counts(counts: ArrayLike, *, noise_std: float, rng: np.random.Generator | None = None) -> NDArray[np.int64]:
    """Add discrete Gaussian noise to integer counts.

    Account it as `DiscreteGaussian`, which can cost slightly more than the continuous Gaussian.

    Args:
        counts: Integers below 2**53. Their shape is public.
        noise_std: The scale of the noise, which is used exactly.
        rng: The source of secret randomness. The default is a generator under a fresh key.

    Returns:
        Noised int64 counts of the same shape. They may be negative.

    Raises:
        ValueError: If a count is not an integer in range, or `noise_std` is not positive.

    >>> noisy_counts([5120, 7], noise_std=40.0).dtype
    dtype('int64')
    """
    noise_std = require_positive("noise_std", noise_std)
    array = _convert_exactly("counts", counts)
    if (array != np.rint(array)).any() or (np.abs(array) >= 2.0**53).any():
        raise ValueError("counts must be integers below 2**53; use gaussian_mechanism for other values")
    noise = samplers.discrete_gaussian(noise_std, array.size, secure_generator() if rng is None else rng)
    return (array.ravel().astype(np.int64) + noise).reshape(array.shape)


def _convert_exactly(name: str, values: ArrayLike) -> NDArray[np.float64]:
    """Convert without rounding, which could move two neighbours further apart than their sensitivity."""
    array = require_real_array(name, values)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite; clip_l1 and clip_l2 turn a vector with NaN or infinity into zeros")
    original = np.asarray(values)
    may_round = original.dtype.kind in "iu" or not np.can_cast(original.dtype, np.float64)
    if may_round and np.any(original.astype(object) != array.astype(object)):
        raise ValueError(f"{name} must be exact in float64; convert them, and count that in the sensitivity")
    return array


@implements("MEC-7")
def _choose_grid_step(name: str, noise_scale: float) -> float:
    """Choose the power of two that divides the noise scale into 2**41 to 2**42 steps, whatever the values."""
    if not MIN_NOISE <= noise_scale <= MAX_NOISE:
        raise ValueError(f"{name} must lie between {MIN_NOISE} and {MAX_NOISE}, got {noise_scale!r}; change the units")
    return math.ldexp(1.0, math.frexp(noise_scale)[1] - GRID_BITS)


@implements("MEC-7")
def _add_noise_on_grid(
    array: NDArray[np.float64],
    grid: float,
    sampler: Callable[[float, int, np.random.Generator], NDArray[np.int64]],
    scale_in_steps: int,
    rng: np.random.Generator | None,
) -> NDArray[np.float64]:
    """Round to the grid, and add noise whose scale is `scale_in_steps` grid steps."""
    rounded = array.flatten()
    needs_rounding = np.abs(rounded) < 2.0**52 * grid  # larger floats are on the grid already
    with np.errstate(under="ignore"):
        rounded[needs_rounding] = np.rint(rounded[needs_rounding] / grid) * grid
    noise = sampler(scale_in_steps, array.size, secure_generator() if rng is None else rng)
    return (rounded + noise * grid).reshape(array.shape)
