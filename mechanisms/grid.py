"""The public grid on which a sum of clipped vectors is held in integers, and the noise that goes with it."""

import math
from dataclasses import dataclass

from dpxfin.mechanisms.arguments import require_count, require_non_negative, require_positive
from dpxfin.mechanisms.rounded_gaussian import MAX_LOG2_STD
from dpxfin.spec import implements


@dataclass(frozen=True)
class NoiseGrid:
    """A grid and its noise. Each unit's vector is clipped, rounded to the grid and summed exactly.

    Attributes:
        step: The value of one grid step, in the units of the clip norm.
        clip_bound: The clip norm, in grid steps.
        sensitivity: The largest L2 norm of one unit's integer vector, in grid steps.
        log2_std: The noise has a standard deviation of 2**log2_std grid steps.
    """

    step: float
    clip_bound: float
    sensitivity: float
    log2_std: int

    @property
    def noise_multiplier(self) -> float:
        """The standard deviation of the noise divided by the sensitivity."""
        return math.ldexp(1, self.log2_std) / self.sensitivity


@implements("MEC-13")
def choose_noise_grid(
    *, clip_norm: float, noise_multiplier: float, dimension: int, relative_error: float, max_sensitivity: float
) -> NoiseGrid:
    """Choose the finest grid within `max_sensitivity` on which the noise's standard deviation is a power of two.

    Args:
        clip_norm: The L2 norm C to which each unit's vector is clipped.
        noise_multiplier: The smallest permitted ratio of the noise's standard deviation to the sensitivity.
        dimension: The number d of entries in a vector. Rounding lengthens a vector by at most √d / 2 grid steps.
        relative_error: A bound on the fraction by which a vector clipped in floating point can exceed C.
        max_sensitivity: The largest sensitivity, in grid steps, that the caller's arithmetic can sum exactly.

    Returns:
        A grid whose sensitivity covers the clip norm, the floating-point error and the rounding.

    Raises:
        ValueError: If an argument is out of range, or the noise is so large that no grid is fine enough.

    >>> grid = choose_noise_grid(
    ...     clip_norm=1.0, noise_multiplier=2.0, dimension=64, relative_error=0.0, max_sensitivity=1500
    ... )
    >>> grid.log2_std, grid.sensitivity, round(grid.clip_bound)
    (11, 1024.0, 1020)
    """
    clip_norm = require_positive("clip_norm", clip_norm)
    noise_multiplier = require_positive("noise_multiplier", noise_multiplier)
    max_std = min(noise_multiplier * require_positive("max_sensitivity", max_sensitivity), 2.0**MAX_LOG2_STD)
    log2_std = math.floor(math.log2(max(max_std, 1)))
    sensitivity = min(math.ldexp(1, log2_std) / noise_multiplier, max_sensitivity)

    rounding_norm = math.sqrt(require_count("dimension", dimension)) / 2
    # 2**-48 covers the rounding of this function's own arithmetic.
    error_factor = 1 + require_non_negative("relative_error", relative_error) + 2.0**-48
    clip_bound = (sensitivity - rounding_norm) / error_factor
    if clip_bound < rounding_norm:
        raise ValueError(
            f"noise_multiplier = {noise_multiplier:g} is too large for {dimension:,} parameters: rounding would take "
            "most of the sensitivity. Use less noise or a smaller model."
        )
    return NoiseGrid(clip_norm / clip_bound, clip_bound, sensitivity, log2_std)
